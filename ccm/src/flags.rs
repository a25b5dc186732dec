//! The command line, which accepts all of the Go cloud controller's.

use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use capkv_api::names::{is_dns_label, is_label_value};
use capkv_runtime::process::flags::{Ignored, switch};
use capkv_runtime::process::leader::LeaseFlags;
use capkv_runtime::process::server::TlsVersion;
use capkv_runtime::telemetry::logging::LogFlags;

pub const DEFAULT_CLUSTER_NAME: &str = "kubernetes";

pub const IGNORED: Ignored = Ignored {
    options: "allow-metric-labels allow-metric-labels-manifest \
              authentication-token-webhook-cache-ttl authorization-always-allow-paths authorization-kubeconfig \
              authorization-webhook-cache-authorized-ttl authorization-webhook-cache-unauthorized-ttl cert-dir \
              cidr-allocator-type client-ca-file cluster-cidr controller-start-interval disabled-metrics \
              external-cloud-volume-plugin feature-gates http2-max-streams-per-connection kube-api-burst \
              kube-api-content-type kube-api-qps leader-elect-resource-lock leader-migration-config \
              min-resync-period node-monitor-period node-status-update-frequency node-sync-period \
              requestheader-allowed-names requestheader-client-ca-file requestheader-extra-headers-prefix \
              requestheader-group-headers requestheader-uid-headers requestheader-username-headers \
              route-reconciliation-period show-hidden-metrics-for-version tls-cipher-suites tls-sni-cert-key \
              webhook-bind-address webhook-cert-dir webhook-secure-port webhook-tls-cert-file \
              webhook-tls-private-key-file webhooks",
    switches: "allocate-node-cidrs allow-untagged-cloud authentication-skip-lookup \
               authentication-tolerate-lookup-failure configure-cloud-routes contention-profiling \
               disable-http2-serving enable-leader-migration permit-address-sharing permit-port-sharing \
               profiling use-service-account-credentials",
};

/// Gives a tenant cluster on KubeVirt its load balancers and initialises its Nodes
#[derive(Debug, clap::Parser)]
#[command(name = "capkv-ccm", version, mut_arg("leader_elect", switch))]
#[command(mut_arg("fleet", switch), mut_arg("allow_cross_namespace", switch))]
#[command(mut_arg("insecure_diagnostics", switch))]
#[expect(
    clippy::duplicated_attributes,
    reason = "it takes the uses of `switch` for attributes"
)]
pub struct Flags {
    /// The file that describes the infra cluster
    #[arg(long, value_name = "FILE")]
    pub cloud_config: Option<PathBuf>,
    /// Serve every Cluster labelled capk.cluster.x-k8s.io/cloud-controller=fleet; --kubeconfig is then
    /// the management cluster's
    #[arg(long, default_value = "false")]
    pub fleet: bool,
    /// With --fleet: serve only the Clusters in this namespace
    #[arg(long, value_parser = namespace, value_name = "NAME")]
    pub namespace: Option<String>,
    /// With --fleet: let Clusters use infra Secrets and namespaces other than their own
    #[arg(long, default_value = "false")]
    pub allow_cross_namespace: bool,
    /// The only cloud provider built in
    #[arg(long, default_value = "kubevirt", value_parser = ["kubevirt"], value_name = "NAME")]
    cloud_provider: String,
    /// The Cluster's name, as its VMs are labelled
    #[arg(long, default_value = DEFAULT_CLUSTER_NAME, value_parser = cluster_name, value_name = "NAME")]
    pub cluster_name: String,
    /// Credentials for the tenant cluster [default: $KUBECONFIG, the Pod's, ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The tenant's API server, in place of the kubeconfig's
    #[arg(long, value_name = "URL")]
    pub master: Option<http::Uri>,
    /// Controllers to run: * for all, NAME to add one and -NAME to drop one; the names are
    /// cloud-node-controller, cloud-node-lifecycle-controller and service-lb-controller
    #[arg(long, default_value = "*", value_delimiter = ',', allow_hyphen_values = true, value_parser = choice)]
    controllers: Vec<Choice>,
    /// How many Services to work on at once
    #[arg(long, default_value = "10", value_name = "COUNT")]
    pub concurrent_service_syncs: NonZeroUsize,
    /// How many Nodes to work on at once
    #[arg(long, default_value = "10", value_name = "COUNT")]
    pub concurrent_node_syncs: NonZeroUsize,
    /// The address on which to serve /healthz, /readyz and /metrics
    #[arg(long, default_value = "0.0.0.0", value_name = "IP")]
    pub bind_address: IpAddr,
    /// Their HTTPS port; 0 turns them off
    #[arg(long, default_value_t = 10258, value_name = "PORT")]
    pub secure_port: u16,
    /// Serve /metrics to anyone, rather than to those whom RBAC allows
    #[arg(long, default_value = "false")]
    pub insecure_diagnostics: bool,
    /// The cluster whose RBAC that is [default: with --fleet the management cluster, else the Pod's]
    #[arg(long, value_name = "FILE")]
    pub authentication_kubeconfig: Option<PathBuf>,
    /// The port's certificate [default: a self-signed one]
    #[arg(long, requires = "tls_private_key_file", value_name = "FILE")]
    pub tls_cert_file: Option<PathBuf>,
    /// The certificate's key
    #[arg(long, requires = "tls_cert_file", value_name = "FILE")]
    pub tls_private_key_file: Option<PathBuf>,
    /// The oldest TLS version to serve
    #[arg(long, value_enum, default_value = "VersionTLS12", value_name = "VERSION")]
    pub tls_min_version: TlsVersion,
    /// Work only while holding a lease in the tenant cluster
    #[arg(long, default_value = "true")]
    pub leader_elect: bool,
    /// The lease's name
    #[arg(long, default_value = "cloud-controller-manager", value_name = "NAME")]
    pub leader_elect_resource_name: String,
    /// The lease's namespace
    #[arg(long, default_value = "kube-system", value_name = "NAMESPACE")]
    pub leader_elect_resource_namespace: String,
    #[command(flatten)]
    pub lease: LeaseFlags,
    #[command(flatten)]
    pub log: LogFlags,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Controller {
    Node,
    Lifecycle,
    Service,
    /// One of the Go program's that has no counterpart to switch.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Choice {
    All,
    On(Controller),
    Off(Controller),
}

impl Flags {
    pub fn runs(&self, controller: Controller) -> bool {
        let chosen = |choice| self.controllers.contains(&choice);
        chosen(Choice::On(controller)) || (chosen(Choice::All) && !chosen(Choice::Off(controller)))
    }
}

fn choice(text: &str) -> Result<Choice, &'static str> {
    let controller = match text.strip_prefix('-').unwrap_or(text) {
        "*" => return Ok(Choice::All),
        "cloud-node-controller" | "cloud-node" => Controller::Node,
        "service-lb-controller" | "service" => Controller::Service,
        "cloud-node-lifecycle-controller" | "cloud-node-lifecycle" => Controller::Lifecycle,
        "node-route-controller" | "route" | "kubevirt_eps_controller" => Controller::Other,
        _ => return Err("no such controller"),
    };
    Ok(if text.starts_with('-') {
        Choice::Off(controller)
    } else {
        Choice::On(controller)
    })
}

fn namespace(text: &str) -> Result<String, &'static str> {
    is_dns_label(text)
        .then(|| text.to_owned())
        .ok_or("not a valid namespace name")
}

/// The Go project's templates pass the name in quotes that no shell removes.
fn cluster_name(text: &str) -> Result<String, &'static str> {
    let name = text.trim_matches(['"', '\'']);
    (!name.is_empty() && is_label_value(name))
        .then(|| name.to_owned())
        .ok_or("not a valid label value")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(argument: &str) -> Flags {
        capkv_runtime::process::flags::parse(["ccm", "--cloud-config=x", argument], &IGNORED)
            .unwrap()
            .flags
    }

    #[test]
    fn literal_quotes_are_not_part_of_the_cluster_name() {
        assert_eq!(parsed("--cluster-name=\"prod\"").cluster_name, "prod");
    }

    #[test]
    fn controllers_are_chosen_as_in_go() {
        for (list, node, service) in [
            ("*", true, true),
            ("*,-cloud-node", false, true),
            ("-route,*", true, true),
            ("service", false, true),
        ] {
            let flags = parsed(&format!("--controllers={list}"));
            assert_eq!(
                (flags.runs(Controller::Node), flags.runs(Controller::Service)),
                (node, service),
                "{list}"
            );
        }
    }
}
