//! The command line.

use std::path::{Path, PathBuf};
use std::time::Duration;

use capkv_api::names::{is_dns_label, is_object_name};
use capkv_runtime::process::flags::duration;
use clap::error::ErrorKind;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use clap_complete::Shell;

use crate::output::Format;

const PLUGIN: &str = "kubectl-capkv";
const NEEDS_NAMESPACE: &str = "-n is required here, since the token can read every Secret in that namespace";

/// Shows the state of Kubernetes clusters on KubeVirt, checks their setup, and makes infra credentials.
#[derive(Debug, Parser)]
#[command(name = "capkv", version)]
pub struct Arguments {
    #[command(flatten)]
    pub target: Target,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Connection")]
pub struct Target {
    /// The kubeconfig to use [default: $KUBECONFIG, else ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The context to use [default: the current one]
    #[arg(long, global = true, value_name = "NAME")]
    pub context: Option<String>,
    /// The namespace [default: the context's]
    #[arg(short, long, global = true, value_parser = namespace)]
    pub namespace: Option<String>,
    /// How long status, doctor and version wait for one answer, up to 15s
    #[arg(long, global = true, default_value = "5s", value_name = "DURATION", value_parser = duration)]
    pub request_timeout: Duration,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Show a cluster's machines, VMs, Nodes and load balancers, and what is stuck; or list clusters
    Status(Status),
    /// Check the management and infra clusters, changing nothing
    Doctor(Doctor),
    /// Show the version of each component, and which differ from the provider's
    Version(Version),
    /// Make a new namespace for VMs in an infra cluster
    #[command(subcommand)]
    Create(Credentials),
    /// Make or update a namespace for VMs in an infra cluster
    #[command(subcommand)]
    Apply(Credentials),
    /// Get the credentials for such a namespace
    #[command(subcommand)]
    Get(Get),
    /// Print a shell's completion script
    Completion { shell: Shell },
}

#[derive(Debug, Args)]
pub struct Status {
    /// The Cluster's name [default: list the namespace's clusters]
    #[arg(value_parser = object_name)]
    pub cluster: Option<String>,
    /// List the clusters of every namespace
    #[arg(short = 'A', long, conflicts_with_all = ["cluster", "host", "watch"])]
    pub all_namespaces: bool,
    /// Show instead what a drain of this host would do to each VM there, for all namespaces unless -n names one
    #[arg(long, conflicts_with_all = ["cluster", "watch"], value_name = "NAME", value_parser = object_name)]
    pub host: Option<String>,
    /// Show each change, and exit once the cluster is ready
    #[arg(short, long, requires = "cluster")]
    pub watch: bool,
    /// Fail if the cluster is not ready after this long [default: never]
    #[arg(long, requires = "watch", value_name = "DURATION", value_parser = duration)]
    pub timeout: Option<Duration>,
    /// Print for a program to read
    #[arg(short, long, value_name = "FORMAT")]
    pub output: Option<Format>,
}

#[derive(Debug, Args)]
pub struct Doctor {
    /// Check the clusters of every namespace
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
    /// Also check this infra Secret, though no cluster uses it yet; may be repeated
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    pub infra_secret: Vec<String>,
    /// Your own kubeconfig for an infra cluster, to see what its Secret may not; may be repeated
    #[arg(long, value_name = "FILE")]
    pub infra_kubeconfig: Vec<PathBuf>,
    /// Where the provider is installed
    #[arg(long, default_value = "capk-system", value_name = "NAMESPACE", value_parser = namespace)]
    pub provider_namespace: String,
    /// Print for a program to read
    #[arg(short, long, value_name = "FORMAT")]
    pub output: Option<Format>,
}

#[derive(Debug, Args)]
pub struct Version {
    /// Include the clusters of every namespace
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
    /// Show only this command's version, and ask no cluster
    #[arg(long, conflicts_with = "all_namespaces")]
    pub client: bool,
    /// Print for a program to read
    #[arg(short, long, value_name = "FORMAT")]
    pub output: Option<Format>,
}

#[derive(Debug, Subcommand)]
pub enum Credentials {
    /// The namespace, and a ServiceAccount with a token and the rights that capkv needs there
    #[command(visible_aliases = ["cred", "creds"], after_help = NEEDS_NAMESPACE)]
    Credentials,
}

#[derive(Debug, Subcommand)]
pub enum Get {
    /// A kubeconfig for the namespace's ServiceAccount. A tenant's comes from `clusterctl get kubeconfig`
    #[command(after_help = NEEDS_NAMESPACE)]
    Kubeconfig {
        /// Write it to this file, with mode 0600 [default: standard output]
        #[arg(short, long, value_name = "FILE", value_parser = file)]
        output_kubeconfig: Option<PathBuf>,
        /// Taken only to tell that this is not the command for a tenant's kubeconfig.
        #[arg(hide = true, value_parser = object_name)]
        cluster: Option<String>,
    },
}

impl Arguments {
    /// Exits if they are wrong, or ask for help.
    pub fn of_this_process() -> Self {
        let command = Self::command().bin_name(if is_plugin() { "kubectl capkv" } else { "capkv" });
        let parsed = Self::from_arg_matches(&command.get_matches());
        parsed
            .and_then(Self::complete)
            .unwrap_or_else(|error| error.exit())
    }

    /// Clap cannot require a global option for some subcommands only.
    fn complete(self) -> Result<Self, clap::Error> {
        let refuse = |message: String| Err(clap::Error::raw(ErrorKind::InvalidValue, message + "\n"));
        match (&self.command, self.target.namespace.as_deref()) {
            (
                Command::Get(Get::Kubeconfig {
                    cluster: Some(cluster),
                    ..
                }),
                namespace,
            ) => refuse(for_a_tenant(cluster, namespace)),
            (Command::Get(_), None) => refuse(format!(
                "{}. Otherwise {NEEDS_NAMESPACE}",
                for_a_tenant("CLUSTER", None)
            )),
            (Command::Create(_) | Command::Apply(_), None) => refuse(NEEDS_NAMESPACE.into()),
            _ => Ok(self),
        }
    }
}

/// For someone who has run `get kubeconfig`, and may want a tenant's.
pub fn for_a_tenant(cluster: &str, namespace: Option<&str>) -> String {
    let option = namespace
        .map(|namespace| format!(" -n {namespace}"))
        .unwrap_or_default();
    format!(
        "this gives the provider's credentials for an infra cluster. For a tenant's kubeconfig, run `clusterctl get kubeconfig {cluster}{option}`"
    )
}

pub fn completion(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "capkv", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

fn is_plugin() -> bool {
    std::env::args_os()
        .next()
        .is_some_and(|program| Path::new(&program).ends_with(PLUGIN))
}

fn namespace(text: &str) -> Result<String, &'static str> {
    is_dns_label(text)
        .then(|| text.into())
        .ok_or("it is not a valid namespace name")
}

fn object_name(text: &str) -> Result<String, &'static str> {
    is_object_name(text)
        .then(|| text.into())
        .ok_or("it is not a valid object name")
}

/// Out of habit, `-o yaml` would leave a token in a file of that name.
fn file(text: &str) -> Result<PathBuf, String> {
    match text {
        "json" | "yaml" => Err(format!(
            "here -o names a file; write ./{text} if you mean one of that name"
        )),
        _ => Ok(text.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_habits_of_kubectl_and_clusterkubevirtadm_work() {
        for (line, is_valid) in [
            ("-n a status c --context x -w --timeout 5m -o yaml", true),
            ("doctor -A -ojson --kubeconfig=f", true),
            ("create cred --namespace a", true),
            ("--kubeconfig f apply creds -n a", true),
            ("get kubeconfig -n a --output-kubeconfig f", true),
            ("get kubeconfig -n a -o ./yaml", true),
            ("get kubeconfig -n a -o yaml", false),
            ("create credentials", false),
            ("apply credentials", false),
            ("get kubeconfig", false),
            ("status c --timeout 5m", false),
            ("status --host rack1-a.example -o json", true),
            ("status", true),
            ("status -A -o json", true),
            ("status c -A", false),
            ("status --watch", false),
            ("version -A", true),
            ("get kubeconfig c -n a", false),
            ("status c --host a", false),
            ("status ../c", false),
            ("status c -n A", false),
            ("status c -o wide", false),
        ] {
            let parsed = Arguments::try_parse_from(["capkv"].into_iter().chain(line.split(' ')));
            let parsed = parsed.and_then(Arguments::complete);
            assert_eq!(parsed.is_ok(), is_valid, "{line}: {parsed:?}");
        }
    }
}
