//! The infra clusters in which a tenant's VMs run. The first also holds its mirrors.

use std::sync::Arc;

use capkv_api::kubestellar::presumed_instance;
use capkv_api::kubevirt::{VirtualMachine, VirtualMachineInstance};
use capkv_api::meta::Meta;
use capkv_api::names::label;
use capkv_api::node::Node;
use capkv_runtime::client::{Client, Error, Key, Result};
use capkv_runtime::controller::cache::{Cache, Health, Watch};
use capkv_runtime::controller::pass::{Pass, Shared};

use crate::context::Context;

/// An infra cluster and namespace.
#[derive(Clone)]
pub struct Place {
    pub client: Client,
    pub namespace: String,
    /// `None` where the mirrors are.
    pub domain: Option<Domain>,
}

#[derive(Clone, Debug)]
pub struct Domain {
    pub name: String,
    /// A KubeStellar workload description space, which has VMs and no instances.
    pub is_space: bool,
    /// Whether the addresses that it reports may become backends outside the operator's CIDRs.
    pub is_believed: bool,
    /// The cluster that the provider made the VMs in, if that is known.
    pub identity: Option<String>,
}

pub struct Site<'a> {
    pub place: &'a Place,
    selector: String,
    budget: Option<usize>,
    instances: Instances,
    /// Watched only while some Node has no running instance.
    vms: Shared<(), Cache<VirtualMachine>>,
}

enum Instances {
    Watched(Cache<VirtualMachineInstance>),
    Presumed(Cache<VirtualMachine>),
}

/// What a live look for a VM has found.
pub enum Sighting {
    Nothing { has_other_vms: bool },
    Vm { is_running: bool, is_watched: bool },
}

impl<'a> Site<'a> {
    pub fn watch(place: &'a Place, cluster: &str, budget: Option<usize>) -> Self {
        let (selector, scope) =
            (format!("{}={cluster}", label::CLUSTER_NAME), Some(place.namespace.as_str()));
        let instances = if place.domain.as_ref().is_some_and(|domain| domain.is_space) {
            let watch = Watch::<VirtualMachine>::labelled(&selector).trim(|vm| {
                let hostname = vm.spec.template.spec.hostname.take();
                (vm.spec, vm.metadata.annotations) = Default::default();
                vm.spec.template.spec.hostname = hostname;
            });
            Instances::Presumed(Cache::namespaced(&place.client, scope, watch.within_budget(budget)))
        } else {
            Instances::Watched(Cache::namespaced(
                &place.client,
                scope,
                Watch::labelled(&selector).within_budget(budget),
            ))
        };
        Self { place, selector, budget, instances, vms: Shared::default() }
    }

    pub async fn synced(&self) {
        match &self.instances {
            Instances::Watched(cache) => cache.synced().await,
            Instances::Presumed(cache) => cache.synced().await,
        }
    }

    pub fn health(&self, pass: &Pass) -> Health {
        match &self.instances {
            Instances::Watched(cache) => cache.health(pass),
            Instances::Presumed(cache) => cache.health(pass),
        }
    }

    pub async fn look_for(&self, pass: &Pass, name: &str) -> Result<Sighting> {
        let Place { client, namespace, domain } = self.place;
        // A dead cluster must not hold up a worker.
        match (domain, self.health(pass)) {
            (None, _) | (_, Health::Synced) => {}
            (Some(domain), _) => {
                return Err(Error::other(format!("failure domain {} cannot be seen", domain.name)));
            }
        }
        let vms = self.vms.get_or_start(pass, (), || {
            let watch = Watch::<VirtualMachine>::labelled(&self.selector)
                .trim(|vm| (vm.spec, vm.status, vm.metadata.annotations) = Default::default())
                .within_budget(self.budget);
            Cache::namespaced(client, Some(namespace), watch)
        });
        let key = Key::new(namespace, name);
        let vm = vms.get_live(pass, &key).await?;
        let vmi = match self.instances {
            Instances::Watched(_) => client.get::<VirtualMachineInstance>(&key).await?,
            Instances::Presumed(_) => vm.as_deref().and_then(|vm| presumed_instance(vm, None, None)),
        };
        if vm.is_some() || vmi.is_some() {
            let is_running = vmi.is_some_and(|vmi| !vmi.has_ended());
            return Ok(Sighting::Vm { is_running, is_watched: vms.get(pass, &key).is_some() });
        }
        if let Some(Domain { name, identity: Some(expected), .. }) = domain
            && expected != client.server()
            && *expected != client.cluster_uid().await?
        {
            return Err(Error::other(format!("the credentials of failure domain {name} now lead elsewhere")));
        }
        Ok(Sighting::Nothing { has_other_vms: !vms.all(pass).is_empty() })
    }
}

impl Context<'_> {
    /// The instance of this name, and where it is.
    pub fn instance(&self, pass: &Pass, name: &str) -> Option<(Arc<VirtualMachineInstance>, &Place)> {
        self.sites.iter().find_map(|site| {
            let key = Key::new(&site.place.namespace, name);
            let vmi = match &site.instances {
                Instances::Watched(cache) => cache.get(pass, &key),
                Instances::Presumed(cache) => self.presume(pass, cache.get(pass, &key)?.as_ref()),
            };
            Some((vmi?, site.place))
        })
    }

    /// Every instance and where it is, ordered by name.
    pub fn instances(&self, pass: &Pass) -> Vec<(Arc<VirtualMachineInstance>, &Place)> {
        let mut all = Vec::new();
        for site in &self.sites {
            let vmis = match &site.instances {
                Instances::Watched(cache) => cache.all(pass),
                Instances::Presumed(cache) => {
                    cache.all(pass).iter().filter_map(|vm| self.presume(pass, vm)).collect()
                }
            };
            all.extend(vmis.into_iter().map(|vmi| (vmi, site.place)));
        }
        all.sort_by(|(a, _), (b, _)| a.name().cmp(b.name()));
        all.dedup_by(|(a, _), (b, _)| a.name() == b.name());
        all
    }

    /// Whether a VM could be running somewhere unseen.
    pub fn is_partly_blind(&self, pass: &Pass) -> bool {
        self.has_unusable_domain || self.sites.iter().skip(1).any(|site| site.health(pass) != Health::Synced)
    }

    fn presume(&self, pass: &Pass, vm: &VirtualMachine) -> Option<Arc<VirtualMachineInstance>> {
        let node: Option<Arc<Node>> =
            [vm.name(), vm.hostname()].into_iter().find_map(|name| self.nodes.get(pass, &Key::new("", name)));
        presumed_instance(vm, node.as_deref(), self.config.load_balancer.network.as_deref()).map(Arc::new)
    }
}
