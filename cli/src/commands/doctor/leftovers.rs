//! The check for objects in infra clusters that have outlived their owners. No I/O.
//!
//! Nothing on them says which management cluster made them, so most findings carry a caveat.

use capkv_api::capi;
use capkv_api::kubevirt::VirtualMachine;
use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation, finalizer, label, role};
use capkv_runtime::client::{Key, Kind};
use capkv_runtime::infra::Location;
use k8s_openapi::api::core::v1::{Secret, Service};

use super::facts::Facts;
use super::findings::{Findings, USE_OWN_RIGHTS, named};
use crate::read::inventory::{InfraTarget, Inventory, cluster_location};
use crate::read::kinds::KubevirtCluster;
use crate::read::reader::known;
use crate::read::survey::{InfraSnapshot, TenantSnapshot, is_mirror, owns};

const STILL_RUNNING: &str = ", yet the VM is running (was its cluster moved?)";

pub fn check(facts: &Facts, findings: &mut Findings) {
    let owners = facts.everyone.as_ref().unwrap_or(&facts.survey.inventory);
    for (place, site, infra) in facts.sites(findings) {
        let mut search = Search {
            facts,
            owners,
            place,
            findings,
        };
        if infra.has_vms != Ok(false) {
            search.vms_and_secrets(site);
        }
        if facts.survey.holds_services(place) {
            let services = search.findings.need(&site.services, "Services", place);
            services
                .into_iter()
                .flatten()
                .for_each(|service| search.service(service));
        }
    }
}

struct Search<'a> {
    facts: &'a Facts,
    owners: &'a Inventory,
    place: &'a InfraTarget,
    findings: &'a mut Findings,
}

impl<'a> Search<'a> {
    fn vms_and_secrets(&mut self, site: &InfraSnapshot) {
        let Some(vms) = self.findings.need(&site.vms, "VMs", self.place) else {
            return;
        };
        if !site.has_every_vm {
            let remedy = "Let its credentials list virtualmachines";
            return self
                .findings
                .not_checked(self.place, "VMs may not be listed there", remedy);
        }
        for vm in vms {
            let is_running = vm
                .status
                .as_ref()
                .is_some_and(|status| status.ready || status.printable_status == "Running");
            self.of_machine(vm, if is_running { STILL_RUNNING } else { "" });
        }
        let Some(namespace) = self.facts.namespaces.get(self.place) else {
            return self
                .findings
                .not_checked(self.place, "Secrets were not read", USE_OWN_RIGHTS);
        };
        self.findings
            .need(&namespace.secrets, "the list of Secrets", self.place);
        for secret in known(&namespace.secrets) {
            match secret.label(label::MACHINE_NAME) {
                Some(_) => self.of_machine(secret, ""),
                None if self.is_needed(secret, vms) => {}
                None => self.report(
                    secret,
                    secret.label(label::CLUSTER_NAMESPACE),
                    "No VM or machine uses this user data",
                ),
            }
        }
    }

    fn of_machine(&mut self, object: &impl Kind, remark: &str) {
        if let (Some(namespace), Some(name)) = (
            object.label(label::MACHINE_NAMESPACE),
            object.label(label::MACHINE_NAME),
        ) && !self
            .owners
            .kubevirt_machines
            .iter()
            .any(|machine| owns(machine, object))
        {
            let evidence = format!("There is no KubevirtMachine {namespace}/{name} in sight{remark}");
            self.report(object, Some(namespace), &evidence);
        }
    }

    /// User data is written before its VM.
    fn is_needed(&self, secret: &Secret, vms: &[VirtualMachine]) -> bool {
        let name = Some(secret.name());
        let may_own = |namespace: &str| {
            secret
                .label(label::CLUSTER_NAMESPACE)
                .is_none_or(|label| label == namespace)
        };
        let mut machines = self
            .owners
            .machines
            .iter()
            .filter(|machine| may_own(machine.ns()));
        vms.iter()
            .any(|vm| vm.ns() == secret.ns() && vm.user_data_secret() == name)
            || machines.any(|machine| {
                machine
                    .spec
                    .bootstrap
                    .data_secret_name
                    .as_deref()
                    .map(names::user_data_secret)
                    .as_deref()
                    == name
            })
    }

    fn service(&mut self, service: &Service) {
        let Some(name) = service.label(label::CLUSTER_NAME) else {
            return;
        };
        let is_owner = |cluster: &KubevirtCluster| {
            cluster_name(cluster) == name
                && cluster_location(cluster)
                    .namespace
                    .is_none_or(|namespace| namespace == service.ns())
        };
        let selector = service
            .spec
            .as_ref()
            .and_then(|spec| spec.selector.as_ref()?.get(label::ROLE));
        if is_mirror(service) {
            self.mirror(service);
        } else if selector.is_some_and(|selected| selected == role::CONTROL_PLANE)
            && !self.owners.kubevirt_clusters.iter().any(is_owner)
        {
            let evidence = format!("There is no KubevirtCluster in sight for cluster {name}");
            self.report(service, service.label(label::CLUSTER_NAMESPACE), &evidence);
        }
    }

    fn mirror(&mut self, mirror: &Service) {
        let tenants = &self.facts.survey.tenants;
        let serves = |tenant: &TenantSnapshot| {
            known(&tenant.services)
                .iter()
                .any(|service| tenant.is_mirror_of(mirror, service))
        };
        if tenants.values().flatten().any(serves) {
            return;
        }
        let tenant_of = |cluster: &KubevirtCluster| {
            tenants
                .get(&Key::new(cluster.ns(), cluster_name(cluster)))?
                .as_ref()
                .ok()
        };
        let stamp = mirror.label(label::TENANT_UID);
        let is_named = |cluster: &&KubevirtCluster| {
            let uid = tenant_of(cluster)
                .and_then(|tenant| tenant.uid.as_deref())
                .or(cluster.annotation(annotation::TENANT_UID));
            match stamp.zip(uid) {
                Some((stamp, uid)) => stamp == uid,
                None => mirror.label(label::CLUSTER_NAME) == Some(cluster_name(cluster)),
            }
        };
        let mut candidates: Vec<_> = self.owners.kubevirt_clusters.iter().filter(is_named).collect();
        let is_in_sight = !candidates.is_empty();
        let neighbours = self.clusters_in(mirror.ns());
        if !is_in_sight {
            // The Go CCM's label can be any name, and a recorded UID can be stale.
            candidates = neighbours;
        } else if candidates.iter().any(|candidate| neighbours.contains(candidate)) {
            candidates.retain(|candidate| neighbours.contains(candidate));
        }
        let is_unread = |cluster: &&&KubevirtCluster| {
            tenant_of(cluster).is_none_or(|tenant| tenant.services.is_err() || tenant.uid.is_none())
        };
        match candidates.iter().find(is_unread) {
            Some(cluster) => self.findings.not_checked(
                named(*cluster),
                "Its tenant was not read, so its mirrors were not compared with its Services",
                "Run this for its namespace, on a computer that reaches the tenant",
            ),
            None if !is_in_sight => self.report(mirror, None, "This mirror's cluster is not in sight"),
            None => {
                // Without a stamp, it could be a namesake's.
                let home = stamp.and(candidates.first()).map(|cluster| cluster.ns());
                self.report(
                    mirror,
                    home,
                    "The tenant no longer has the Service that this mirrors",
                );
            }
        }
    }

    /// Those that may have their home or a VM in an infra namespace. Two Secrets can lead to one cluster.
    fn clusters_in(&self, namespace: &str) -> Vec<&'a KubevirtCluster> {
        let owners = self.owners;
        let may_be_there = |address: Location| {
            ["", namespace].contains(&self.facts.survey.place(&address).namespace.as_str())
        };
        let at_home = owners
            .kubevirt_clusters
            .iter()
            .filter(|cluster| may_be_there(cluster_location(cluster)));
        let placed = owners
            .kubevirt_machines
            .iter()
            .filter(|machine| machine.has_finalizer(finalizer::MACHINE));
        let there = placed.filter(|machine| may_be_there(owners.machine_location(machine)));
        at_home
            .chain(there.filter_map(|machine| owners.parent(machine)))
            .collect()
    }

    /// `home` is the namespace that its owner would be in, if that is known.
    fn report(&mut self, object: &impl Kind, home: Option<&str>, evidence: &str) {
        let Facts { scope, everyone, .. } = self.facts;
        let was_read = scope.is_empty() || home == Some(scope.as_str());
        let owners = "other namespaces, which may own objects there";
        if !object.is_deleting() && (was_read || self.findings.need(everyone, owners, self.place).is_some()) {
            self.findings.warn(
                format!("{} in {}", named(object), self.place.cluster()),
                format!("{evidence}. It is left over, unless it belongs to another management cluster"),
                "Delete it once you have ruled that out",
            );
        }
    }
}

fn cluster_name(cluster: &KubevirtCluster) -> &str {
    capi::owner(cluster, "Cluster")
        .or(cluster.label(label::CLUSTER_NAME))
        .unwrap_or(cluster.name())
}
