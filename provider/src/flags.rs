//! The command line, a superset of the Go provider's.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use capkv_api::names::{is_dns_label, is_label_value, is_object_name};
use capkv_runtime::client::Key;
use capkv_runtime::process::flags::{Ignored, Listen, duration, listen, switch};
use capkv_runtime::process::leader::LeaseFlags;
use capkv_runtime::process::server::TlsVersion;
use capkv_runtime::telemetry::logging::LogFlags;
use ipnet::IpNet;

pub const IGNORED: Ignored = Ignored {
    options: "feature-gates kube-api-burst kube-api-qps metrics-bind-addr profiler-address sync-period tls-cipher-suites",
    switches: "",
};

/// Makes the nodes of Cluster API clusters as KubeVirt virtual machines
#[derive(Debug, clap::Parser)]
#[command(name = "capkv-provider", version, args_conflicts_with_subcommands = true)]
#[command(mut_arg("leader_elect", switch), mut_arg("allow_cross_namespace", switch))]
#[command(mut_arg("insecure_diagnostics", switch))]
#[expect(
    clippy::duplicated_attributes,
    reason = "it takes the uses of `switch` for attributes"
)]
pub struct Flags {
    #[command(subcommand)]
    pub command: Option<Command>,
    /// Credentials for the management cluster [default: $KUBECONFIG, the Pod's, ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// Handle only objects in this namespace
    #[arg(long, default_value = "", hide_default_value = true, value_parser = namespace)]
    namespace: String,
    /// Handle only objects whose label cluster.x-k8s.io/watch-filter has this value
    #[arg(long, default_value = "", hide_default_value = true, value_name = "VALUE")]
    pub watch_filter: String,
    /// Let objects use infra Secrets, and create VMs, in namespaces other than their own
    #[arg(long, default_value = "false")]
    pub allow_cross_namespace: bool,
    /// The routed networks in which control-plane VMs of other infra clusters may become backends
    #[arg(long, value_delimiter = ',', value_name = "CIDR")]
    pub backend_cidrs: Vec<IpNet>,
    /// Run add-ons only for clusters in these namespaces [default: all]
    #[arg(long, value_delimiter = ',', value_parser = one_namespace, value_name = "NAMESPACE")]
    pub addon_namespaces: Vec<String>,
    /// The image of the CCM and of the CSI driver's controller, for clusters that ask for those as add-ons
    /// [default: that of the Pod $POD_NAME]
    #[arg(long, env = "CAPKV_IMAGE", hide_env_values = true)]
    pub image: Option<String>,
    /// The image of the CSI driver's node part, likewise [default: the one above, with -csi after its tag]
    #[arg(long, env = "CAPKV_CSI_IMAGE", hide_env_values = true, value_name = "IMAGE")]
    pub csi_image: Option<String>,
    /// Takes the place of all before the last slash, in the add-ons' other images
    #[arg(
        long,
        env = "CAPKV_IMAGE_REPOSITORY",
        hide_env_values = true,
        value_name = "REPOSITORY"
    )]
    pub image_repository: Option<String>,
    /// The image of Cluster Autoscaler, likewise, without a tag
    #[arg(
        long,
        default_value = "registry.k8s.io/autoscaling/cluster-autoscaler",
        value_name = "IMAGE"
    )]
    pub autoscaler_image: String,
    /// How long a host drain leaves a cluster's workers alone after one of its control-plane machines has gone
    #[arg(long, default_value = "1m", value_parser = duration, value_name = "DURATION")]
    pub tenant_reconnect_time: Duration,
    /// How many objects of each kind to work on at once. A cluster whose work hangs holds up no other
    #[arg(
        long,
        visible_alias = "max-concurrent-reconciles",
        default_value = "10",
        value_name = "COUNT"
    )]
    pub concurrency: NonZeroUsize,
    /// The same for KubevirtClusters alone
    #[arg(long, value_name = "COUNT")]
    pub kubevirtcluster_concurrency: Option<NonZeroUsize>,
    /// The same for KubevirtMachines alone
    #[arg(long, value_name = "COUNT")]
    pub kubevirtmachine_concurrency: Option<NonZeroUsize>,
    /// The same for KubevirtMachineTemplates alone
    #[arg(long, value_name = "COUNT")]
    pub kubevirtmachinetemplate_concurrency: Option<NonZeroUsize>,
    /// The same for KubevirtRemediations alone
    #[arg(long, value_name = "COUNT")]
    pub kubevirtremediation_concurrency: Option<NonZeroUsize>,
    /// Where to serve /healthz and /readyz; 0 turns them off
    #[arg(long, default_value = ":9440", value_parser = listen, value_name = "ADDRESS")]
    pub health_addr: Listen,
    /// Where to serve /metrics; 0 turns it off
    #[arg(long, default_value = ":8443", value_parser = listen, value_name = "ADDRESS")]
    pub diagnostics_address: Listen,
    /// Serve it over plain HTTP to anyone, rather than over HTTPS to those whom RBAC allows
    #[arg(long, default_value = "false")]
    pub insecure_diagnostics: bool,
    /// The address of the template webhook and the resize hooks
    #[arg(long, default_value = "::", value_name = "ADDRESS")]
    pub webhook_host: IpAddr,
    /// Their port; 0 turns them off
    #[arg(long, default_value_t = 9443, value_name = "PORT")]
    pub webhook_port: u16,
    /// Where their tls.crt and tls.key are; without those they are off
    #[arg(
        long,
        default_value = "/tmp/k8s-webhook-server/serving-certs/",
        value_name = "FOLDER"
    )]
    pub webhook_cert_dir: PathBuf,
    /// The oldest TLS version to serve
    #[arg(long, value_enum, default_value = "VersionTLS12", value_name = "VERSION")]
    pub tls_min_version: TlsVersion,
    /// Work only while holding the lease, so that several replicas can run
    #[arg(long, default_value = "false")]
    pub leader_elect: bool,
    /// The lease, in the provider's own namespace unless one is given. The default is also the Go provider's
    #[arg(long, default_value = "controller-leader-election-capk", value_parser = lease, value_name = "[NAMESPACE/]NAME")]
    pub leader_election_id: Key,
    #[command(flatten)]
    pub lease: LeaseFlags,
    #[command(flatten)]
    log: LogFlags,
}

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Serve Cluster Autoscaler's externalgrpc protocol for one cluster
    Autoscaler(AutoscalerFlags),
}

#[derive(Debug, clap::Args)]
pub struct AutoscalerFlags {
    /// Credentials for the management cluster [default: $KUBECONFIG, the Pod's, ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The Cluster's namespace [default: the credentials']
    #[arg(long, value_parser = one_namespace)]
    pub namespace: Option<String>,
    /// The one Cluster that callers may scale
    #[arg(long, value_parser = cluster_name, value_name = "NAME")]
    pub cluster_name: String,
    /// Where to serve gRPC
    #[arg(long, default_value = ":8086", value_parser = address, value_name = "ADDRESS")]
    pub listen: SocketAddr,
    /// Where the server's tls.crt and tls.key are, and ca.crt, which signs its callers' certificates
    #[arg(long, value_name = "FOLDER")]
    pub cert_dir: PathBuf,
    /// How long a VM may find no host, or no quota, before it is reported as out of resources
    #[arg(long, default_value = "5m", value_parser = duration, value_name = "DURATION")]
    pub placement_timeout: Duration,
    /// Where to serve /healthz and /readyz; 0 turns them off
    #[arg(long, default_value = "0", value_parser = listen, value_name = "ADDRESS")]
    pub health_addr: Listen,
    #[command(flatten)]
    pub log: LogFlags,
}

impl Flags {
    pub fn log(&self) -> &LogFlags {
        self.command
            .as_ref()
            .map_or(&self.log, |Command::Autoscaler(flags)| &flags.log)
    }

    /// How many objects to work on at once, of a kind that may have its own flag.
    pub fn workers(&self, of_kind: Option<NonZeroUsize>) -> usize {
        of_kind.unwrap_or(self.concurrency).get()
    }

    pub fn namespace(&self) -> Option<&str> {
        Some(self.namespace.as_str()).filter(|name| !name.is_empty())
    }
}

fn namespace(text: &str) -> Result<String, &'static str> {
    (text.is_empty() || is_dns_label(text))
        .then(|| text.to_owned())
        .ok_or("not a valid namespace name")
}

fn lease(text: &str) -> Result<Key, &'static str> {
    let (namespace, name) = text.split_once('/').unwrap_or(("", text));
    ((namespace.is_empty() || is_dns_label(namespace)) && is_object_name(name))
        .then(|| Key::new(namespace, name))
        .ok_or("not a valid name")
}

fn address(text: &str) -> Result<SocketAddr, String> {
    listen(text)?
        .0
        .ok_or_else(|| "expected host:port or :port".into())
}

fn one_namespace(text: &str) -> Result<String, &'static str> {
    is_dns_label(text)
        .then(|| text.to_owned())
        .ok_or("not a valid namespace name")
}

fn cluster_name(text: &str) -> Result<String, &'static str> {
    (is_object_name(text) && is_label_value(text))
        .then(|| text.to_owned())
        .ok_or("not a valid cluster name")
}
