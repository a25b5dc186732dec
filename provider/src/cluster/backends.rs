//! Adds the control-plane VMs of other infra clusters to the cluster's Service.
//!
//! Its selector still finds those beside it, and kube-proxy merges all of a Service's slices.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use capkv_api::addresses::backend_ip;
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::annotation;
use capkv_api::slice::{Endpoint, EndpointSlice};
use capkv_runtime::cache::Health;
use capkv_runtime::client::{Error, Key, Result};
use capkv_runtime::infra::may_choose_backends;
use k8s_openapi::api::core::v1::Service;
use kube::api::DeleteParams;
use serde_json::json;

use super::Actor;
use crate::connection::SLICE_MANAGER;
use crate::machine::{self, Observed};
use crate::placement::Placement;
use crate::verdict::{Halt, Verdict};

const TARGET_KIND: &str = "KubevirtMachine";
const RETRY_DELAY: Duration = Duration::from_secs(5);

pub enum Routed {
    /// The KubevirtCluster was changed, and another pass is due.
    Stepped,
    Resting(Option<Verdict>),
}

impl Actor<'_> {
    pub(super) async fn route(&self, service: &Service) -> Result<Routed> {
        let (Ok(infra), Some(cluster)) = (&self.seen.infra, self.seen.cluster.as_deref()) else {
            return Ok(Routed::Resting(None));
        };
        let members = self.remote_members(&Key::of(cluster), &infra.placement);
        // The mark outlasts the slices, so that they are found even after the last such member has gone.
        match (members.is_empty(), self.object.annotation(annotation::REMOTE_BACKENDS)) {
            (true, None) => return Ok(Routed::Resting(None)),
            (false, None) => return self.mark(Some("")).await,
            (_, Some(_)) => {}
        }
        let cache = self.access()?.connection.slices(self.pass, service.ns());
        match cache.health(self.pass) {
            Health::Synced => {}
            Health::Loading => return Ok(Routed::Resting(None)),
            Health::Failing(error) => return Err(error),
        }
        let existing = cache.group(self.pass, &Key::of(service));
        if members.is_empty() && existing.is_empty() {
            return self.mark(None).await;
        }
        let mut observed = Vec::new();
        for member in &members {
            observed.push(machine::observe(self.context, self.pass, member, false).await?.0);
        }

        if observed.iter().any(|seen| matches!(seen.infra, Err(Halt::Unwatched(_)))) {
            self.pass.wake_after(RETRY_DELAY);
        }

        let (mut trouble, mut served) = (None, Vec::new());
        for family in ["IPv4", "IPv6"] {
            let old = existing.iter().find(|slice| slice.address_type == family);
            let has_family =
                service.spec.iter().flat_map(|it| &it.ip_families).flatten().any(|it| it == family);
            let mut endpoints = Vec::new();
            for seen in observed.iter().filter(|_| has_family) {
                let endpoint = match &seen.infra {
                    Ok(_) => self.endpoint(seen, family, &infra.placement),
                    Err(_) => self.last_known(seen, old).await,
                };
                served.extend(endpoint.as_ref().map(|_| seen.machine.name()));
                endpoints.extend(endpoint);
            }
            let name = format!("{}-remote-{}", service.name(), family.to_lowercase());
            let new = EndpointSlice::of(service, SLICE_MANAGER, &name, family, endpoints);
            match old {
                None if new.endpoints.is_empty() => {}
                None => _ = cache.create(self.pass, service.ns(), &new).await?,
                Some(old) if new.endpoints.is_empty() => {
                    cache.client().delete(old.as_ref(), DeleteParams::background()).await?
                }
                Some(old) if old.differs_from(&new) => _ = cache.patch(self.pass, old, json!(new)).await?,
                Some(_) => {}
            }
        }
        let mut running = observed.iter().filter(|seen| seen.our_vmi().is_some_and(|vmi| vmi.is_ready()));
        if let Some(seen) = running.find(|seen| !served.contains(&seen.machine.name())) {
            let message = format!(
                "The Service does not reach {}, which is in another infra cluster. Start the provider with \
                 --backend-cidrs naming the network that is routed between the clusters",
                seen.machine.name()
            );
            trouble = Some(Verdict::problem("BackendNotAllowed", message));
        }
        Ok(Routed::Resting(trouble))
    }

    fn remote_members(&self, cluster: &Key, home: &Placement) -> Vec<Arc<KubevirtMachine>> {
        let owners = self.context.machines.group(self.pass, cluster);
        let beside = |name: &str| Key::new(&cluster.namespace, name);
        let members = owners.iter().filter_map(|it| {
            self.context.kubevirt_machines.get(self.pass, &beside(&it.spec.infrastructure_ref.name))
        });
        members.filter(|it| it.has_domain_credentials() && !home.is_recorded_by(it.as_ref())).collect()
    }

    fn endpoint(&self, seen: &Observed, family: &str, home: &Placement) -> Option<Endpoint> {
        let flags = self.context.flags;
        let is_vouched_for = |ip: &IpAddr| flags.backend_cidrs.iter().any(|range| range.contains(ip));
        let is_believed = flags.backend_cidrs.is_empty()
            && (flags.allow_cross_namespace || may_choose_backends(self.object.ns(), home.secret.as_ref()));
        let vmi = seen.our_vmi().filter(|vmi| vmi.is_ready())?;
        let ip = backend_ip(vmi, None, family == "IPv6", is_believed, is_vouched_for)?;
        Some(Endpoint::ready(ip).with_target(TARGET_KIND, seen.machine.name()))
    }

    /// A VM outlives its cluster's API server, so it stays unless the tenant misses its Node too.
    async fn last_known(&self, seen: &Observed, slice: Option<&Arc<EndpointSlice>>) -> Option<Endpoint> {
        let is_its = |it: &&Endpoint| it.target(TARGET_KIND) == Some(seen.machine.name());
        let endpoint = slice?.endpoints.iter().find(is_its)?;
        let is_unreachable = seen.infra.as_ref().is_err_and(|halt| halt.verdict().is_some());
        let is_lost = is_unreachable
            && machine::tenant(self.context, self.pass, seen).await.is_ok_and(|tenant| {
                tenant.node.as_deref().is_some_and(|node| !node.is_ready())
                    && tenant.nodes.all(self.pass).iter().any(|node| node.is_ready())
            });
        (!is_lost).then(|| endpoint.clone())
    }

    async fn mark(&self, value: Option<&str>) -> Result<Routed> {
        let patch = json!({ "metadata": { "annotations": { annotation::REMOTE_BACKENDS: value } } });
        self.patch(patch).await.map(|_| Routed::Stepped)
    }
}

pub fn failed(error: &Error) -> Verdict {
    Verdict::problem("BackendsFailed", format!("Cannot write the Service's EndpointSlices: {error}"))
}
