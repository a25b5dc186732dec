//! The command line, which accepts all of the Go driver's.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use capkv_api::names::{is_dns_label, is_label_key, is_label_value};
use capkv_runtime::process::flags::{Ignored, Listen, listen, switch};
use capkv_runtime::telemetry::logging::LogFlags;

pub const IGNORED: Ignored = Ignored {
    options: "",
    switches: "",
};

/// Gives a tenant cluster on KubeVirt its volumes
#[derive(Debug, clap::Parser)]
#[command(name = "capkv-csi", version, mut_arg("topology", switch))]
#[command(
    mut_arg("run_controller_service", switch),
    mut_arg("run_node_service", switch)
)]
#[expect(
    clippy::duplicated_attributes,
    reason = "it takes the uses of `switch` for attributes"
)]
pub struct Flags {
    /// Where to serve CSI: unix:PATH or tcp://HOST:PORT
    #[arg(long, default_value = "unix:/csi/csi.sock", value_parser = endpoint, value_name = "URL")]
    pub endpoint: Endpoint,
    /// Make, attach and delete volumes in the infra cluster
    #[arg(long, default_value = "true")]
    pub run_controller_service: bool,
    /// Format and mount volumes in this guest
    #[arg(long, default_value = "true")]
    pub run_node_service: bool,
    /// Keep each volume to the infra cluster and zone of its first Node; set it on the controller and the nodes
    #[arg(long, default_value = "false")]
    pub topology: bool,
    /// The tenant's kubeconfig; by default the Pod's ServiceAccount
    #[arg(long, default_value = "", hide_default_value = true, value_name = "FILE")]
    pub tenant_cluster_kubeconfig: String,
    /// Where to serve /healthz, /readyz and /metrics over HTTP, or 0 for nowhere
    #[arg(long, default_value = "0", value_parser = listen, value_name = "ADDRESS")]
    pub health_addr: Listen,
    #[command(flatten)]
    pub log: LogFlags,
    #[command(flatten)]
    pub controller: ControllerFlags,
    #[command(flatten)]
    pub node: NodeFlags,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Controller")]
pub struct ControllerFlags {
    /// The infra cluster's kubeconfig; by default the Pod's ServiceAccount
    #[arg(long, default_value = "", hide_default_value = true, value_name = "FILE")]
    pub infra_cluster_kubeconfig: String,
    /// The namespace of the VMs and volumes; by default that of the credentials
    #[arg(long, default_value = "", hide_default_value = true, value_name = "NAME")]
    pub infra_cluster_namespace: String,
    /// The labels that mark this tenant's volumes and snapshots
    #[arg(long, default_value = "", hide_default_value = true, value_parser = labels, value_name = "KEY=VALUE,...")]
    pub infra_cluster_labels: BTreeMap<String, String>,
    /// The Cluster's name, as its VMs are labelled; by default cluster.x-k8s.io/cluster-name among those labels
    #[arg(long, value_parser = label_value, value_name = "NAME")]
    pub cluster_name: Option<String>,
    /// What the names of this tenant's volumes begin with, before a hyphen
    #[arg(long, default_value = "pvc", value_parser = prefix, value_name = "TEXT")]
    pub volume_prefix: String,
    /// The file of storage classes and failure domains; it takes the place of INFRA_STORAGE_CLASS_ENFORCEMENT
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Node")]
pub struct NodeFlags {
    /// The Node that this runs on
    #[arg(long, default_value = "", hide_default_value = true, value_name = "NAME")]
    pub node_name: String,
    /// How many volumes the scheduler may give this Node; a VM has at most 256 disks, its own among them
    #[arg(long, default_value_t = 250, value_name = "COUNT")]
    pub max_volumes: u8,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Endpoint {
    Unix(PathBuf),
    Tcp(String),
}

/// Manifests give an empty text for no file.
pub fn file(flag: &str) -> Option<&Path> {
    (!flag.is_empty()).then(|| Path::new(flag))
}

/// Go's flags may begin with one dash.
pub fn arguments() -> impl Iterator<Item = OsString> {
    std::env::args_os().map(with_two_dashes)
}

fn with_two_dashes(argument: OsString) -> OsString {
    let name = argument
        .to_str()
        .and_then(|text| text.strip_prefix('-')?.split('=').next());
    match name {
        Some(name) if name.len() > 1 && name.starts_with(|first: char| first.is_ascii_alphabetic()) => {
            format!("-{}", argument.display()).into()
        }
        _ => argument,
    }
}

fn endpoint(text: &str) -> Result<Endpoint, String> {
    match text.split_once(':') {
        Some(("unix", path)) if !path.trim_matches('/').is_empty() => Ok(Endpoint::Unix(
            format!("/{}", path.trim_start_matches('/')).into(),
        )),
        Some(("tcp", address)) => Ok(Endpoint::Tcp(address.trim_start_matches('/').into())),
        _ => Err("expected unix:PATH or tcp://HOST:PORT".into()),
    }
}

fn labels(text: &str) -> Result<BTreeMap<String, String>, String> {
    let pairs = text.split(',').map(str::trim).filter(|pair| !pair.is_empty());
    pairs
        .map(|pair| match pair.split_once('=') {
            Some((key, value)) if is_label_key(key) && is_label_value(value) => {
                Ok((key.into(), value.into()))
            }
            _ => Err(format!("{pair:?} is not a label of the form key=value")),
        })
        .collect()
}

fn label_value(text: &str) -> Result<String, String> {
    let is_valid = !text.is_empty() && is_label_value(text);
    is_valid
        .then(|| text.into())
        .ok_or("expected a label's value".into())
}

/// The provisioner adds a hyphen and a UID, and a disk's name has at most 63 characters.
fn prefix(text: &str) -> Result<String, String> {
    let is_valid = is_dns_label(&format!("{text}-{}", "0".repeat(36)));
    is_valid
        .then(|| text.into())
        .ok_or("expected up to 26 lower-case letters, digits and hyphens".into())
}

#[cfg(test)]
mod tests {
    use capkv_runtime::process::flags::parse;

    use super::*;

    fn parsed(line: &str) -> Result<Flags, clap::Error> {
        let words = format!("capkv-csi {line}");
        parse(
            words.split(' ').map(OsString::from).map(with_two_dashes),
            &IGNORED,
        )
        .map(|parsed| parsed.flags)
    }

    #[test]
    fn the_go_drivers_spellings_are_understood() {
        let line = "-endpoint=unix:///a/csi.sock -run-node-service=false --v=5 -v=5 -logtostderr \
                    -infra-cluster-labels csi-driver/cluster=tenant,a= --infra-cluster-kubeconfig=";
        let flags = parsed(line).unwrap();
        assert_eq!(flags.endpoint, Endpoint::Unix("/a/csi.sock".into()));
        assert!(flags.run_controller_service && !flags.run_node_service);
        assert_eq!(
            flags.controller.infra_cluster_labels["csi-driver/cluster"],
            "tenant"
        );
        assert_eq!(endpoint("unix:/a"), endpoint("unix://a"));
        assert_eq!(
            endpoint("tcp://127.0.0.1:1"),
            Ok(Endpoint::Tcp("127.0.0.1:1".into()))
        );
    }

    #[test]
    fn a_wrong_value_is_named() {
        for line in [
            "--endpoint=/a",
            "--infra-cluster-labels=a",
            "--volume-prefix=A",
            "--cluster-name=",
        ] {
            let error = parsed(line).unwrap_err().to_string();
            assert!(error.contains(line.split('=').next().unwrap()), "{error}");
        }
    }
}
