//! A tenant's VMs in one infra cluster.

use std::sync::Arc;

use capkv_api::kubestellar::presumed_instance;
use capkv_api::kubevirt::{VirtualMachine, VirtualMachineInstance};
use capkv_api::names::label;
use capkv_runtime::client::{self, Error, Key, selector};
use capkv_runtime::controller::cache::{Cache, Health, Watch};
use capkv_runtime::controller::pass::{Pass, Shared};
use capkv_runtime::infra::leads_to;

use super::target::{Domain, InfraTarget};

pub struct InfraVms<'a> {
    pub target: &'a InfraTarget,
    selector: String,
    budget: Option<usize>,
    instances: Instances,
    /// Watched only while some Node has no running instance.
    vms: Shared<(), Cache<VirtualMachine>>,
    /// Watched only while some Node has none of the cluster's instances.
    unlabelled: Shared<(), Cache<VirtualMachineInstance>>,
}

enum Instances {
    Watched(Cache<VirtualMachineInstance>),
    Presumed(Cache<VirtualMachine>),
}

/// The end of the wait wakes the pass.
pub struct Loading;

/// What a live look for a VM has found.
pub enum VmLookup {
    Nothing { has_other_vms: bool },
    Vm { is_running: bool, is_watched: bool },
}

impl<'a> InfraVms<'a> {
    pub fn watch(target: &'a InfraTarget, cluster: &str, budget: Option<usize>) -> Self {
        let selector = selector([(label::CLUSTER_NAME, Some(cluster))]);
        let scope = Some(target.namespace.as_str());
        let instances = if target.domain.as_ref().is_some_and(|domain| domain.is_space) {
            let watch = Watch::<VirtualMachine>::labelled(&selector).trim(|vm| {
                let hostname = vm.spec.template.spec.hostname.take();
                (vm.spec, vm.metadata.annotations) = Default::default();
                vm.spec.template.spec.hostname = hostname;
            });
            Instances::Presumed(Cache::namespaced(
                &target.client,
                scope,
                watch.within_budget(budget),
            ))
        } else {
            Instances::Watched(Cache::namespaced(
                &target.client,
                scope,
                Watch::labelled(&selector).within_budget(budget),
            ))
        };
        Self {
            target,
            selector,
            budget,
            instances,
            vms: Shared::default(),
            unlabelled: Shared::default(),
        }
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

    /// `presume` gives the instance of a VM that KubeStellar delivers.
    pub fn instance(
        &self,
        pass: &Pass,
        name: &str,
        presume: impl Fn(&VirtualMachine) -> Option<Arc<VirtualMachineInstance>>,
    ) -> Option<Arc<VirtualMachineInstance>> {
        let key = Key::new(&self.target.namespace, name);
        match &self.instances {
            Instances::Watched(cache) => cache.get(pass, &key),
            Instances::Presumed(cache) => presume(cache.get(pass, &key)?.as_ref()),
        }
    }

    pub fn instances(
        &self,
        pass: &Pass,
        presume: impl Fn(&VirtualMachine) -> Option<Arc<VirtualMachineInstance>>,
    ) -> Vec<Arc<VirtualMachineInstance>> {
        match &self.instances {
            Instances::Watched(cache) => cache.all(pass),
            Instances::Presumed(cache) => cache.all(pass).iter().filter_map(|vm| presume(vm)).collect(),
        }
    }

    /// The instance of this name that no cluster's label claims. Platforms without Cluster API make such VMs.
    pub fn unlabelled(
        &self,
        pass: &Pass,
        name: &str,
    ) -> Result<Option<Arc<VirtualMachineInstance>>, Loading> {
        let InfraTarget {
            client, namespace, ..
        } = self.target;
        let cache = self.unlabelled.get_or_start(pass, (), || {
            let watch = Watch::labelled(format!("!{}", label::CLUSTER_NAME));
            Cache::namespaced(client, Some(namespace), watch.within_budget(self.budget))
        });
        match cache.health(pass) {
            Health::Loading => Err(Loading),
            Health::Synced | Health::Failing(_) => Ok(cache.get(pass, &Key::new(namespace, name))),
        }
    }

    pub async fn look_for(&self, pass: &Pass, name: &str) -> client::Result<VmLookup> {
        let InfraTarget {
            client,
            namespace,
            domain,
        } = self.target;
        // A dead cluster must not hold up a worker.
        match (domain, self.health(pass)) {
            (None, _) | (_, Health::Synced) => {}
            (Some(domain), _) => {
                return Err(Error::other(format!(
                    "failure domain {} cannot be seen",
                    domain.name
                )));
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
            return Ok(VmLookup::Vm {
                is_running,
                is_watched: vms.get(pass, &key).is_some(),
            });
        }
        if let Some(Domain {
            name,
            identity: Some(expected),
            ..
        }) = domain
            && !leads_to(client, expected).await?
        {
            return Err(Error::other(format!(
                "the credentials of failure domain {name} now lead elsewhere"
            )));
        }
        Ok(VmLookup::Nothing {
            has_other_vms: !vms.all(pass).is_empty(),
        })
    }
}
