//! Writes the API Service's selector, and the EndpointSlices that add the backends which it does not find:
//! those in other infra clusters and, while it is narrowed, those beside it. kube-proxy merges all slices.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use capkv_api::addresses::backend_ip;
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, label};
use capkv_api::slice::{Endpoint, EndpointSlice};
use capkv_runtime::client::{Error, Key, Result};
use capkv_runtime::controller::cache::{Cache, Health};
use capkv_runtime::infra::may_choose_backends;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Service;
use kube::api::DeleteParams;
use serde_json::json;

use super::Actor;
use super::routing::{self, Selector};
use crate::connections::connection::SLICE_MANAGER;
use crate::connections::placement::Placement;
use crate::status::verdict::{Halt, Verdict};
use crate::vm::control_plane::{self, ControlPlane, Member, Sight, VmState};

const TARGET_KIND: &str = "KubevirtMachine";
/// While the tenant does not answer, a narrowed selector goes from member to member, since its own may be the cause.
const TURN: Duration = Duration::from_secs(30);

pub enum Routed {
    /// The KubevirtCluster or the Service was changed, and another pass is due.
    Stepped,
    Resting(Option<Verdict>),
}

impl Actor<'_> {
    pub(super) async fn route(&self, service: &Service) -> Result<Routed> {
        let (Ok(infra), Some(cluster)) = (&self.seen.infra, self.seen.cluster.as_deref()) else {
            return Ok(Routed::Resting(None));
        };
        let home = &infra.placement;
        let control_plane = control_plane::observe(self.context, self.pass, cluster, false).await?;
        if is_loading(&control_plane, home) {
            return Ok(Routed::Resting(None));
        }
        let mut backends = routing::backends(&control_plane);
        let local: Vec<_> = control_plane.members.iter().filter(|member| !is_remote(member, home)).collect();

        let stored = service.spec.as_ref().and_then(|spec| spec.selector.as_ref());
        let current = stored.and_then(|selector| selector.get(label::MACHINE_NAME)).map(String::as_str);
        let is_blind = control_plane.tenant == Sight::None;
        let turn = (Timestamp::now().as_second().unsigned_abs() / TURN.as_secs()) as usize;
        let wanted = match routing::selector(&local, &backends, current.filter(|_| !is_blind), turn) {
            Selector::Every => None,
            Selector::Only(name) => Some(name),
            // No Pod has an empty name in this label.
            Selector::Nobody => Some(""),
        };
        if wanted != current && stored.is_some_and(|selector| selector.contains_key(label::CLUSTER_NAME)) {
            let patch = json!({ "spec": { "selector": { label::MACHINE_NAME: wanted } } });
            self.services()?.patch(self.pass, service, patch).await?;
            tracing::info!(only = wanted, "set the API Service's selector");
            return Ok(Routed::Stepped);
        }
        match wanted {
            None => backends.retain(|member| is_remote(member, home) || member.seen.is_none()),
            Some(_) if is_blind => self.pass.wake_after(TURN),
            Some(_) => {}
        }
        self.list(service, &control_plane, &backends, home).await
    }

    async fn list(
        &self,
        service: &Service,
        control_plane: &ControlPlane,
        backends: &[&Member],
        home: &Placement,
    ) -> Result<Routed> {
        // The mark outlasts the slices, so that they are found even after the last such member has gone.
        match (backends.is_empty(), self.object.annotation(annotation::REMOTE_BACKENDS)) {
            (true, None) => return Ok(Routed::Resting(None)),
            (false, None) => return self.mark(Some("")).await,
            (_, Some(_)) => {}
        }
        let remote: Vec<_> = backends.iter().filter(|member| is_remote(member, home)).collect();
        let cache = self.access()?.connection.slices(self.pass, service.ns());
        match cache.health(self.pass) {
            Health::Synced => {}
            Health::Loading => return Ok(Routed::Resting(None)),
            // The selector's one member serves alone, and the watch has warned of the missing right.
            Health::Failing(error) if error.is_forbidden() && remote.is_empty() => {
                return Ok(Routed::Resting(None));
            }
            Health::Failing(error) => return Err(error),
        }
        let existing = cache.group(self.pass, &Key::of(service));
        if backends.is_empty() && existing.is_empty() {
            return self.mark(None).await;
        }

        let mut served = Vec::new();
        for family in ["IPv4", "IPv6"] {
            let old = existing.iter().find(|slice| slice.address_type == family);
            let has_family =
                service.spec.iter().flat_map(|it| &it.ip_families).flatten().any(|it| it == family);
            let mut endpoints = Vec::new();
            for member in backends.iter().filter(|_| has_family) {
                let endpoint = match member.vm_state() {
                    VmState::Unseen => last_known(member, old),
                    _ => self.endpoint(member, family, home),
                };
                served.extend(endpoint.as_ref().map(|_| member.name()));
                endpoints.extend(endpoint);
            }
            endpoints.extend(
                old.iter().flat_map(|old| &old.endpoints).filter(|it| is_awaited(it, control_plane)).cloned(),
            );
            let name = format!("{}-remote-{}", service.name(), family.to_lowercase());
            let new = EndpointSlice::of(service, SLICE_MANAGER, &name, family, endpoints);
            self.write_slice(&cache, service, old, &new).await?;
        }
        let unserved = remote
            .iter()
            .find(|member| member.vm_state() == VmState::Ready && !served.contains(&member.name()));
        Ok(Routed::Resting(unserved.map(|member| {
            let message = format!(
                "The Service does not reach {}, which is in another infra cluster. Start the provider with \
                 --backend-cidrs naming the network that is routed between the clusters",
                member.name()
            );
            Verdict::problem("BackendNotAllowed", message)
        })))
    }

    async fn write_slice(
        &self,
        cache: &Cache<EndpointSlice>,
        service: &Service,
        old: Option<&Arc<EndpointSlice>>,
        new: &EndpointSlice,
    ) -> Result<()> {
        match old {
            None if new.endpoints.is_empty() => Ok(()),
            None => cache.create(self.pass, service.ns(), new).await.map(drop),
            Some(old) if new.endpoints.is_empty() => {
                cache.client().delete(old.as_ref(), DeleteParams::background()).await
            }
            Some(old) if old.differs_from(new) => cache.patch(self.pass, old, json!(new)).await.map(drop),
            Some(_) => Ok(()),
        }
    }

    fn endpoint(&self, member: &Member, family: &str, home: &Placement) -> Option<Endpoint> {
        let flags = self.context.flags;
        let is_vouched_for = |ip: &IpAddr| flags.backend_cidrs.iter().any(|range| range.contains(ip));
        let believes_other_clusters = flags.backend_cidrs.is_empty()
            && (flags.allow_cross_namespace || may_choose_backends(self.object.ns(), home.secret.as_ref()));
        let is_believed = believes_other_clusters || !is_remote(member, home);
        let vmi = member.seen.as_ref()?.our_vmi().filter(|vmi| vmi.is_ready())?;
        let ip = backend_ip(vmi, None, family == "IPv6", is_believed, is_vouched_for)?;
        let endpoint = Endpoint::ready(ip).with_target(TARGET_KIND, member.name());
        // Some load balancers announce an address only from a host that has a backend.
        let node_name = vmi.host().filter(|_| !is_remote(member, home)).map(Into::into);
        Some(endpoint.on_node(node_name))
    }

    async fn mark(&self, value: Option<&str>) -> Result<Routed> {
        let patch = json!({ "metadata": { "annotations": { annotation::REMOTE_BACKENDS: value } } });
        self.patch(patch).await.map(|_| Routed::Stepped)
    }
}

fn is_remote(member: &Member, home: &Placement) -> bool {
    let machine = member.seen.as_ref().map(|seen| seen.machine.as_ref());
    machine.is_some_and(|machine| machine.has_domain_credentials() && !home.is_recorded_by(machine))
}

/// Until the watches have started, the backends stay as they are.
fn is_loading(control_plane: &ControlPlane, home: &Placement) -> bool {
    let is_loading =
        |member: &Member| member.seen.as_ref().is_some_and(|it| matches!(it.infra, Err(Halt::Loading)));
    control_plane.tenant == Sight::Loading
        || control_plane.members.iter().any(|member| is_loading(member) && !is_remote(member, home))
}

/// A VM outlives its cluster's API server, and the credentials that led there.
fn last_known(member: &Member, slice: Option<&Arc<EndpointSlice>>) -> Option<Endpoint> {
    slice?.endpoints.iter().find(|endpoint| endpoint.target(TARGET_KIND) == Some(member.name())).cloned()
}

/// Whether a backend still answers though its Machine is missing, as it is in the middle of a restore.
fn is_awaited(endpoint: &Endpoint, control_plane: &ControlPlane) -> bool {
    let is_listed =
        |text: &String| text.parse().is_ok_and(|address| control_plane.api_servers.contains(&address));
    endpoint.target(TARGET_KIND).is_some_and(|name| control_plane.member(name).is_none())
        && endpoint.addresses.iter().any(is_listed)
}

pub fn failed(error: &Error) -> Verdict {
    Verdict::problem("BackendsFailed", format!("Cannot write the Service's backends: {error}"))
}
