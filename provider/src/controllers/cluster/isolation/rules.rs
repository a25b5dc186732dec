//! What a cluster's NetworkPolicy keeps open. It closes everything else, in both directions. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use capkv_api::capi::Cluster;
use capkv_api::cluster::KubevirtCluster;
use capkv_api::isolation::{Isolation, Opening, is_host_local, parse_range};
use capkv_api::meta::{Meta, string_map};
use capkv_api::names::label;
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::networking::v1::{
    IPBlock, NetworkPolicyEgressRule, NetworkPolicyIngressRule, NetworkPolicyPeer, NetworkPolicyPort,
    NetworkPolicySpec,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use crate::controllers::cluster::lifecycle::is_managed;

const API_PORT: i32 = 6443;
/// A hosted control plane reaches kubelets through a tunnel that they open to this port of its address.
const KONNECTIVITY_PORT: i32 = 8132;
const SSH_PORT: i32 = 22;
const NODE_PORTS: &str = "30000-32767";

/// What the rules of one infra namespace depend on.
pub struct Inputs<'a> {
    pub object: &'a KubevirtCluster,
    pub cluster: &'a Cluster,
    pub api_service: Option<&'a Service>,
    pub mirrors: &'a [Arc<Service>],
    pub is_management_cluster: bool,
    /// The provider's, if some machine has the ssh check.
    pub ssh_from_namespace: Option<&'a str>,
    /// The other namespaces of this infra cluster that have VMs of the cluster.
    pub other_namespaces: BTreeSet<&'a str>,
    /// The addresses of its VMs in other infra clusters.
    pub remote_vms: BTreeSet<IpNet>,
}

/// With no peers it is about all, and likewise for ports.
struct Rule {
    peers: Vec<NetworkPolicyPeer>,
    ports: Vec<NetworkPolicyPort>,
}

impl Rule {
    fn all_ports(peers: impl IntoIterator<Item = NetworkPolicyPeer>) -> Option<Self> {
        Self::new(peers, Vec::new())
    }

    /// `None` if there are no peers.
    fn new(
        peers: impl IntoIterator<Item = NetworkPolicyPeer>,
        ports: Vec<NetworkPolicyPort>,
    ) -> Option<Self> {
        let peers: Vec<_> = peers.into_iter().collect();
        (!peers.is_empty()).then_some(Self { peers, ports })
    }

    fn from_anywhere(ports: Vec<NetworkPolicyPort>) -> Self {
        Self {
            peers: Vec::new(),
            ports,
        }
    }
}

/// As the API server stores it, so that the two compare equal. The error says what is wrong with `isolation`.
pub fn spec(isolation: &Isolation, inputs: &Inputs) -> Result<NetworkPolicySpec, String> {
    let ingress = ingress(isolation, inputs)?
        .into_iter()
        .map(|rule| NetworkPolicyIngressRule {
            from: non_empty(rule.peers),
            ports: non_empty(rule.ports),
        });
    let egress = egress(isolation, inputs)?
        .into_iter()
        .map(|rule| NetworkPolicyEgressRule {
            to: non_empty(rule.peers),
            ports: non_empty(rule.ports),
        });
    Ok(NetworkPolicySpec {
        pod_selector: Some(matching(vm_labels(inputs.cluster))),
        policy_types: Some(vec!["Ingress".into(), "Egress".into()]),
        ingress: Some(ingress.collect()),
        egress: Some(egress.collect()),
    })
}

/// The addresses that a stored policy has for VMs in other infra clusters.
pub fn remote_vms(spec: &NetworkPolicySpec) -> impl Iterator<Item = IpNet> {
    let own = spec.ingress.iter().flatten().take(1);
    own.flat_map(|rule| rule.from.iter().flatten())
        .filter_map(|peer| peer.ip_block.as_ref()?.cidr.parse().ok())
        .filter(|range: &IpNet| range.prefix_len() == range.max_prefix_len())
}

fn ingress(isolation: &Isolation, inputs: &Inputs) -> Result<Vec<Rule>, String> {
    let mut rules = Vec::from_iter(
        [own_vms(inputs), hosted_control_plane(inputs)]
            .into_iter()
            .flatten(),
    );
    // Load balancers often rewrite their callers' addresses, so these cannot be narrowed.
    rules.push(Rule::from_anywhere(api_ports(inputs)));
    rules.push(Rule::from_anywhere(node_ports(isolation)?));
    let ssh = || vec![port("TCP", SSH_PORT)];
    rules.extend(match inputs.ssh_from_namespace {
        None => None,
        Some(provider) if inputs.is_management_cluster => Rule::new([pods(Some(provider), None)], ssh()),
        Some(_) => Some(Rule::from_anywhere(ssh())),
    });
    rules.extend(openings(&isolation.ingress)?);
    Ok(rules)
}

fn egress(isolation: &Isolation, inputs: &Inputs) -> Result<Vec<Rule>, String> {
    let needed = [
        own_vms(inputs),
        hosted_control_plane(inputs),
        dns(),
        outside(&isolation.closed_ranges()?),
        endpoint(inputs.object),
        inputs
            .api_service
            .and_then(|service| service_rule(service, cluster_ips(service))),
    ];
    let mut rules = Vec::from_iter(needed.into_iter().flatten());
    // A network plugin sees either a load balancer's address or its backends, which are the cluster's own VMs.
    rules.extend(
        inputs
            .mirrors
            .iter()
            .filter_map(|mirror| service_rule(mirror, [])),
    );
    rules.extend(openings(&isolation.egress)?);
    Ok(rules)
}

fn vm_labels(cluster: &Cluster) -> BTreeMap<String, String> {
    string_map([
        ("kubevirt.io", "virt-launcher"),
        (label::CLUSTER_NAME, cluster.name()),
        (label::MACHINE_NAMESPACE, cluster.ns()),
    ])
}

fn own_vms(inputs: &Inputs) -> Option<Rule> {
    let namespaces = std::iter::once(None).chain(inputs.other_namespaces.iter().copied().map(Some));
    let near = namespaces.map(|namespace| pods(namespace, Some(vm_labels(inputs.cluster))));
    Rule::all_ports(near.chain(inputs.remote_vms.iter().map(range)))
}

/// Its API servers' Pods, if they are in this infra cluster and of a kind whose labels we know.
fn hosted_control_plane(inputs: &Inputs) -> Option<Rule> {
    let (cluster, reference) = (inputs.cluster, &inputs.cluster.spec.control_plane_ref);
    let labels = match reference.kind.as_str() {
        "KamajiControlPlane" => string_map([("kamaji.clastix.io/name", reference.name.as_str())]),
        "K0smotronControlPlane" => string_map([
            ("app", "k0smotron"),
            ("cluster", cluster.name()),
            (label::CONTROL_PLANE, "true"),
        ]),
        _ => return None,
    };
    Rule::all_ports(
        inputs
            .is_management_cluster
            .then(|| pods(Some(cluster.ns()), Some(labels))),
    )
}

fn dns() -> Option<Rule> {
    let servers = [
        pods(Some("kube-system"), Some(string_map([("k8s-app", "kube-dns")]))),
        pods(Some("openshift-dns"), None),
    ];
    // OpenShift's servers listen on 5353.
    let ports = [53, 5353].map(|number| [port("UDP", number), port("TCP", number)]);
    Rule::new(servers, ports.concat())
}

fn outside(closed: &[IpNet]) -> Option<Rule> {
    let families = [IpNet::V4(Default::default()), IpNet::V6(Default::default())];
    let open = families.into_iter().filter(|family| !closed.contains(family));
    Rule::all_ports(open.map(|family| {
        let within = closed.iter().filter(|range| family.contains(*range));
        let mut peer = range(&family);
        peer.ip_block.get_or_insert_default().except = Some(within.map(IpNet::to_string).collect());
        peer
    }))
}

fn endpoint(object: &KubevirtCluster) -> Option<Rule> {
    let host = address(object.spec.endpoint_host()?)?;
    let mut ports = vec![port("TCP", endpoint_port(object))];
    if is_managed(object) {
        ports.push(port("TCP", KONNECTIVITY_PORT));
    }
    Rule::new([host], ports)
}

fn endpoint_port(object: &KubevirtCluster) -> i32 {
    let stated = object
        .spec
        .endpoint_port()
        .and_then(|port| u16::try_from(port).ok());
    stated.map_or(API_PORT, i32::from)
}

fn cluster_ips(service: &Service) -> impl Iterator<Item = &String> {
    service.spec.iter().flat_map(|spec| &spec.cluster_ips).flatten()
}

/// Only the Service's own ports, since a load balancer's address may be a host's, or be shared.
fn service_rule<'a>(
    service: &'a Service,
    more_addresses: impl IntoIterator<Item = &'a String>,
) -> Option<Rule> {
    let balancers = service.status.iter().flat_map(|status| &status.load_balancer);
    let published = balancers.flat_map(|balancer| &balancer.ingress).flatten();
    let addresses = published.flat_map(|entry| &entry.ip).chain(more_addresses);
    let ports = service.spec.as_ref()?.ports.iter().flatten();
    let ports = ports.map(|entry| port(entry.protocol.as_deref().unwrap_or("TCP"), entry.port));
    Rule::new(
        addresses.filter_map(|text| address(text)),
        non_empty(ports.collect())?,
    )
}

/// Those that the control-plane VMs listen on.
fn api_ports(inputs: &Inputs) -> Vec<NetworkPolicyPort> {
    let Some(service) = inputs.api_service else {
        let numbers = BTreeSet::from([API_PORT, endpoint_port(inputs.object)]);
        return numbers.into_iter().map(|number| port("TCP", number)).collect();
    };
    let entries = service.spec.iter().flat_map(|spec| &spec.ports).flatten();
    let targets = entries.map(|entry| {
        let number = match entry.target_port {
            Some(IntOrString::Int(number)) => number,
            _ => entry.port,
        };
        port(entry.protocol.as_deref().unwrap_or("TCP"), number)
    });
    non_empty(targets.collect()).unwrap_or_else(|| vec![port("TCP", API_PORT)])
}

fn node_ports(isolation: &Isolation) -> Result<Vec<NetworkPolicyPort>, String> {
    let text = isolation.node_port_range.as_deref().unwrap_or(NODE_PORTS);
    let (first, last) = text
        .split_once('-')
        .and_then(|(first, last)| first.parse::<u16>().ok().zip(last.parse::<u16>().ok()))
        .filter(|(first, last)| (1..=*last).contains(first))
        .ok_or_else(|| format!("nodePortRange must be like {NODE_PORTS}"))?;
    let of_protocol = |protocol| NetworkPolicyPort {
        end_port: Some(last.into()),
        ..port(protocol, first.into())
    };
    Ok(["TCP", "UDP", "SCTP"].map(of_protocol).into())
}

fn openings(stated: &Option<Vec<Opening>>) -> Result<Vec<Rule>, String> {
    let rule = |opening: &Opening| {
        let peer = match &opening.cidr {
            Some(cidr) => range(&parse_range(cidr)?),
            None => pods(opening.namespace_name.as_deref(), opening.match_labels.clone()),
        };
        let ports = opening.ports.iter().flatten().map(|stated| NetworkPolicyPort {
            end_port: stated.end_port,
            ..port(stated.protocol.as_deref().unwrap_or("TCP"), stated.port)
        });
        Ok(Rule {
            peers: vec![peer],
            ports: ports.collect(),
        })
    };
    stated.iter().flatten().map(rule).collect()
}

/// With no namespace, those of the policy's own.
fn pods(namespace: Option<&str>, labels: Option<BTreeMap<String, String>>) -> NetworkPolicyPeer {
    NetworkPolicyPeer {
        namespace_selector: namespace
            .map(|name| matching(string_map([("kubernetes.io/metadata.name", name)]))),
        pod_selector: Some(matching(labels.unwrap_or_default())),
        ip_block: None,
    }
}

fn matching(labels: BTreeMap<String, String>) -> LabelSelector {
    LabelSelector {
        match_labels: Some(labels).filter(|labels| !labels.is_empty()),
        match_expressions: None,
    }
}

fn address(text: &str) -> Option<NetworkPolicyPeer> {
    let ip = text.parse::<IpAddr>().ok()?;
    // Some load balancers give whatever address a tenant asks for.
    (!is_host_local(ip)).then(|| range(&ip.into()))
}

fn range(range: &IpNet) -> NetworkPolicyPeer {
    NetworkPolicyPeer {
        ip_block: Some(IPBlock {
            cidr: range.to_string(),
            except: None,
        }),
        ..NetworkPolicyPeer::default()
    }
}

fn port(protocol: &str, number: i32) -> NetworkPolicyPort {
    NetworkPolicyPort {
        protocol: Some(protocol.into()),
        port: Some(IntOrString::Int(number)),
        end_port: None,
    }
}

fn non_empty<T>(list: Vec<T>) -> Option<Vec<T>> {
    Some(list).filter(|list| !list.is_empty())
}
