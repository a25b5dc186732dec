//! What the controllers of one tenant share.

use std::sync::Arc;
use std::time::Duration;

use capkv_api::kubestellar::presumed_instance;
use capkv_api::kubevirt::{VirtualMachine, VirtualMachineInstance};
use capkv_api::meta::Meta;
use capkv_api::node::Node;
use capkv_runtime::client::{Client, Key, Kind};
use capkv_runtime::controller::cache::{Cache, Health, Watch};
use capkv_runtime::controller::events::Events;
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::Trigger;
use futures::future::join_all;

use crate::config::cloud_config::CloudConfig;
use crate::infra::target::InfraTarget;
use crate::infra::tenant::Tenant;
use crate::infra::vms::InfraVms;
use crate::reason::Reason;

/// A failure domain that is down must not keep the rest from being served.
const DOMAIN_SYNC_TIMEOUT: Duration = Duration::from_secs(2);
const SOLE_TENANT_BUDGET: usize = 64 * 1024 * 1024;

pub struct Context<'a> {
    pub tenant: &'a Client,
    pub infra: &'a Client,
    pub config: &'a CloudConfig,
    pub cluster: &'a str,
    /// As in [`Tenant`].
    pub cluster_namespace: Option<&'a str>,
    /// Where the mirrors live in the infra cluster.
    pub namespace: &'a str,
    /// The bytes that each cache of infra objects may hold, and each of the tenant's own.
    pub cache_budget: Option<usize>,
    pub tenant_budget: Option<usize>,
    pub nodes: Cache<Node>,
    /// For each infra cluster, first the one that has the mirrors.
    pub vms: Vec<InfraVms<'a>>,
    pub has_unusable_domain: bool,
    pub spans_clusters: bool,
    events: Events,
}

impl<'a> Context<'a> {
    /// Returns once the caches are full.
    pub async fn start(
        tenant: &'a Tenant,
        config: &'a CloudConfig,
        events: Events,
        node_trigger: Trigger,
    ) -> Self {
        let tenant_budget = tenant.cache_budget.or(Some(SOLE_TENANT_BUDGET));
        let nodes = Watch::all()
            .trim(Node::keep_readiness)
            .within_budget(tenant_budget)
            .trigger(node_trigger);
        let nodes = Cache::cluster_scoped(&tenant.client, nodes);
        let watch = |target| InfraVms::watch(target, &tenant.name, tenant.cache_budget);
        let home = watch(&tenant.home);
        let domains: Vec<_> = tenant.domains.iter().map(watch).collect();
        nodes.synced().await;
        home.synced().await;
        let _ = tokio::time::timeout(
            DOMAIN_SYNC_TIMEOUT,
            join_all(domains.iter().map(InfraVms::synced)),
        )
        .await;
        Self {
            tenant: &tenant.client,
            infra: &tenant.home.client,
            config,
            cluster: &tenant.name,
            cluster_namespace: tenant.namespace.as_deref(),
            namespace: &tenant.home.namespace,
            cache_budget: tenant.cache_budget,
            tenant_budget,
            nodes,
            vms: std::iter::once(home).chain(domains).collect(),
            spans_clusters: tenant.spans_clusters,
            has_unusable_domain: tenant.has_unusable_domain,
            events,
        }
    }

    /// Makes an Event in the tenant about what has been done.
    pub fn tell(&self, object: &impl Kind, reason: Reason, message: &str) {
        self.events.normal(object, reason.as_str(), message);
    }

    /// Warns about a tenant's object, but not again for the same trouble on each pass.
    pub fn warn(&self, pass: &Pass, object: &impl Kind, reason: Reason, message: &str) {
        self.events.warn_once(pass, object, reason.as_str(), message);
    }

    /// The instance of this name, and where it is.
    pub fn instance(&self, pass: &Pass, name: &str) -> Option<(Arc<VirtualMachineInstance>, &InfraTarget)> {
        self.vms
            .iter()
            .find_map(|vms| Some((vms.instance(pass, name, |vm| self.presume(pass, vm))?, vms.target)))
    }

    /// Every instance and where it is, ordered by name.
    pub fn instances(&self, pass: &Pass) -> Vec<(Arc<VirtualMachineInstance>, &InfraTarget)> {
        let mut all = Vec::new();
        for vms in &self.vms {
            let vmis = vms.instances(pass, |vm| self.presume(pass, vm));
            all.extend(vmis.into_iter().map(|vmi| (vmi, vms.target)));
        }
        all.sort_by(|(first, _), (second, _)| first.name().cmp(second.name()));
        all.dedup_by(|(first, _), (second, _)| first.name() == second.name());
        all
    }

    /// The VMs where the mirrors are.
    pub fn home(&self) -> &InfraVms<'a> {
        &self.vms[0]
    }

    /// Whether a VM could be running in a failure domain that cannot be seen.
    pub fn has_unseen_domain(&self, pass: &Pass) -> bool {
        self.has_unusable_domain
            || self
                .vms
                .iter()
                .skip(1)
                .any(|vms| vms.health(pass) != Health::Synced)
    }

    fn presume(&self, pass: &Pass, vm: &VirtualMachine) -> Option<Arc<VirtualMachineInstance>> {
        let node = [vm.name(), vm.hostname()]
            .into_iter()
            .find_map(|name| self.nodes.get(pass, &Key::new("", name)));
        presumed_instance(vm, node.as_deref(), self.config.load_balancer.network.as_deref()).map(Arc::new)
    }
}
