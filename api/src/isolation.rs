//! A cluster's network isolation. The doc comments become `kubectl explain`.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Where clouds serve a host's credentials: the link-local ranges, Azure's agent and AWS's address for IPv6.
const HOST_LOCAL: [&str; 4] = ["168.63.129.16/32", "169.254.0.0/16", "fd00:ec2::/32", "fe80::/10"];
/// The private, shared and otherwise reserved ranges.
const NOT_PUBLIC: [&str; 8] = [
    "10.0.0.0/8",
    "100.64.0.0/10",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "240.0.0.0/4",
    "fc00::/7",
];

/// What the cluster's VMs may reach on the pod network, and what may reach them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Isolation {
    /// Whether the VMs may reach public addresses. Defaults to true.
    pub allow_outside: Option<bool>,
    /// Further ranges to close, such as the hosts' or the Pods' if those are public. Private and link-local
    /// ranges are closed anyway.
    #[serde(rename = "closedCIDRs")]
    #[schemars(length(max = 100))]
    pub closed_cidrs: Option<Vec<String>>,
    /// The tenant's range of NodePorts, which its load balancers send to. Defaults to 30000-32767.
    #[schemars(regex(pattern = r"^[0-9]{1,5}-[0-9]{1,5}$"))]
    pub node_port_range: Option<String>,
    /// What else the VMs may reach, even in a closed range.
    #[schemars(length(max = 100))]
    pub egress: Option<Vec<Opening>>,
    /// What else may reach the VMs.
    #[schemars(length(max = 100))]
    pub ingress: Option<Vec<Opening>>,
}

/// Addresses or Pods, and ports.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.cidr) != (has(self.namespaceName) || has(self.matchLabels))",
    "message": "give either cidr, or namespaceName and matchLabels or one of those"
}]))]
pub struct Opening {
    /// A range such as 192.0.2.0/24.
    pub cidr: Option<String>,
    /// The Pods' namespace in the infra cluster. Defaults to the VMs' own.
    pub namespace_name: Option<String>,
    /// The Pods' labels. Defaults to every Pod of the namespace.
    pub match_labels: Option<BTreeMap<String, String>>,
    /// Defaults to all.
    #[schemars(length(min = 1, max = 100))]
    pub ports: Option<Vec<PortRange>>,
}

/// One port, or several in a row.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PortRange {
    /// The first port.
    #[schemars(range(min = 1, max = 65535))]
    pub port: i32,
    /// The last port. Defaults to the first.
    #[schemars(range(min = 1, max = 65535))]
    pub end_port: Option<i32>,
    /// TCP (the default), UDP or SCTP.
    #[schemars(regex(pattern = r"^(TCP|UDP|SCTP)$"))]
    pub protocol: Option<String>,
}

impl Isolation {
    /// The ranges that the VMs may not reach, but for what is opened in them. The error names a text that is no range.
    pub fn closed_ranges(&self) -> Result<Vec<IpNet>, String> {
        let stated = self.closed_cidrs.iter().flatten().map(String::as_str);
        let everything = ["0.0.0.0/0", "::/0"]
            .into_iter()
            .filter(|_| self.allow_outside == Some(false));
        NOT_PUBLIC
            .into_iter()
            .chain(HOST_LOCAL)
            .chain(stated)
            .chain(everything)
            .map(parse_range)
            .collect()
    }
}

pub fn is_host_local(ip: IpAddr) -> bool {
    HOST_LOCAL
        .into_iter()
        .flat_map(parse_range)
        .any(|range| range.contains(&ip.to_canonical()))
}

/// A range, or one address.
pub fn parse_range(text: &str) -> Result<IpNet, String> {
    let text = text.trim();
    let range = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    range
        .map(|range| range.trunc())
        .map_err(|_| format!("{text:.60?} is not a range such as 192.0.2.0/24"))
}
