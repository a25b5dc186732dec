//! A tenant, and the clusters that it takes to serve it.

use capkv_runtime::client::Client;

use super::target::InfraTarget;

#[derive(Clone)]
pub struct Tenant {
    /// The Cluster's name, as its VMs are labelled.
    pub name: String,
    /// The Cluster's namespace, which only a fleet's CCM knows.
    pub namespace: Option<String>,
    pub client: Client,
    /// Where the mirrors are, and the VMs of no other failure domain.
    pub home: InfraTarget,
    pub domains: Vec<InfraTarget>,
    /// Some VMs are in a failure domain whose credentials cannot be used.
    pub has_unusable_domain: bool,
    /// It has, or may come to have, VMs in other infra clusters.
    pub spans_clusters: bool,
    /// The bytes that each cache of the tenant's objects may hold.
    pub cache_budget: Option<usize>,
}
