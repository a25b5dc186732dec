//! The API Service's selector, and the EndpointSlices that add the backends which it does not find: those in
//! other infra clusters and, while it is narrowed, those beside it. kube-proxy merges all slices. No I/O.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use capkv_api::addresses::backend_ip;
use capkv_api::cluster::KubevirtCluster;
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, label};
use capkv_api::slice::{Endpoint, EndpointSlice};
use capkv_runtime::client::Error;
use capkv_runtime::infra::may_choose_backends;
use ipnet::IpNet;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Service;

use super::routing::{self, Selector};
use crate::connections::connection::SLICE_MANAGER;
use crate::connections::placement::Placement;
use crate::controllers::cluster::action::Action;
use crate::status::{Blocked, Reason, Verdict};
use crate::vm::control_plane::{ControlPlane, Member, Visibility, VmState};

const TARGET_KIND: &str = "KubevirtMachine";
/// While the tenant does not answer, a narrowed selector goes from member to member, since its own may be the cause.
const TURN: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Facts {
    pub control_plane: ControlPlane,
    /// Ours, for this Service. `None` until the cluster is marked as having some and their watch has started.
    pub slices: Option<Result<Vec<Arc<EndpointSlice>>, Error>>,
    pub backend_cidrs: Vec<IpNet>,
    pub allow_cross_namespace: bool,
    pub now: Timestamp,
}

#[derive(Default)]
pub struct Routing<'a> {
    /// Each is done whatever becomes of the others.
    pub actions: Vec<Action<'a>>,
    pub trouble: Option<Blocked>,
    pub wake_after: Option<Duration>,
}

pub fn decide<'a>(
    object: &KubevirtCluster,
    home: &Placement,
    service: &'a Service,
    facts: &'a Facts,
) -> Routing<'a> {
    let control_plane = &facts.control_plane;
    let mut routing = Routing::default();
    if is_loading(control_plane, home) {
        return routing;
    }
    let local: Vec<_> = control_plane
        .members
        .iter()
        .filter(|member| !is_remote(member, home))
        .collect();

    let stored = service.spec.as_ref().and_then(|spec| spec.selector.as_ref());
    let current = stored
        .and_then(|selector| selector.get(label::MACHINE_NAME))
        .map(String::as_str);
    let is_backend = |name: &str| {
        let is_selected =
            local.iter().any(|member| member.name() == name) && current.is_none_or(|only| only == name);
        let slices = facts.slices.iter().flatten().flatten();
        let mut listed = slices.flat_map(|slice| &slice.endpoints);
        is_selected || listed.any(|endpoint| endpoint.target(TARGET_KIND) == Some(name))
    };
    let mut backends = routing::backends(control_plane, is_backend);
    let is_tenant_silent = control_plane.tenant == Visibility::None;
    let turn = (facts.now.as_second().unsigned_abs() / TURN.as_secs()) as usize;
    let wanted = match routing::selector(&local, &backends, current.filter(|_| !is_tenant_silent), turn) {
        Selector::Every => None,
        Selector::Only(name) => Some(name),
        // No Pod has an empty name in this label.
        Selector::Nobody => Some(""),
    };
    if wanted != current && stored.is_some_and(|selector| selector.contains_key(label::CLUSTER_NAME)) {
        routing.actions.push(Action::SetSelector(service, wanted));
        return routing;
    }
    match wanted {
        None => backends.retain(|member| is_remote(member, home) || member.seen.is_none()),
        Some(_) => routing.wake_after = is_tenant_silent.then_some(TURN),
    }

    // The mark outlasts the slices, so that they are found even after the last such member has gone.
    if object.annotation(annotation::REMOTE_BACKENDS).is_none() {
        routing
            .actions
            .extend((!backends.is_empty()).then_some(Action::MarkSlices(true)));
        return routing;
    }
    match &facts.slices {
        None => {}
        // The selector's one member serves alone, and the watch has warned of the missing right.
        Some(Err(error))
            if error.is_forbidden() && !backends.iter().any(|member| is_remote(member, home)) => {}
        Some(Err(error)) => routing.trouble = Some(Blocked::UntilRetry(failed(error))),
        Some(Ok(slices)) if backends.is_empty() && slices.is_empty() => {
            routing.actions.push(Action::MarkSlices(false))
        }
        Some(Ok(slices)) => list(
            &Addresses::of(object, home, facts),
            service,
            &backends,
            slices,
            &mut routing,
        ),
    }
    routing
}

/// Makes the slices list these backends.
fn list<'a>(
    addresses: &Addresses,
    service: &'a Service,
    backends: &[&Member],
    slices: &'a [Arc<EndpointSlice>],
    routing: &mut Routing<'a>,
) {
    let families = service
        .spec
        .as_ref()
        .and_then(|spec| spec.ip_families.as_deref())
        .unwrap_or_default();
    let mut served = Vec::new();
    for family in ["IPv4", "IPv6"] {
        let old = slices
            .iter()
            .map(Arc::as_ref)
            .find(|slice| slice.address_type == family);
        let old_endpoints = old.map_or(&[][..], |slice| &slice.endpoints);
        let has_family = families.iter().any(|listed| listed == family);
        let mut endpoints = Vec::new();
        for member in backends.iter().filter(|_| has_family) {
            let endpoint = match member.vm_state() {
                // A VM outlives its cluster's API server, and the credentials that led there.
                VmState::Unseen => old_endpoints
                    .iter()
                    .find(|old| old.target(TARGET_KIND) == Some(member.name()))
                    .cloned(),
                _ => addresses.endpoint(member, family),
            };
            served.extend(endpoint.as_ref().map(|_| member.name()));
            endpoints.extend(endpoint);
        }
        let control_plane = &addresses.facts.control_plane;
        endpoints.extend(
            old_endpoints
                .iter()
                .filter(|old| is_awaited(old, control_plane))
                .cloned(),
        );
        let name = format!("{}-remote-{}", service.name(), family.to_lowercase());
        let new = Box::new(EndpointSlice::of(
            service,
            SLICE_MANAGER,
            &name,
            family,
            endpoints,
        ));
        routing.actions.extend(match old {
            None if new.endpoints.is_empty() => None,
            None => Some(Action::CreateSlice(service, new)),
            Some(old) if new.endpoints.is_empty() => Some(Action::DeleteSlice(old)),
            Some(old) => old.differs_from(&new).then_some(Action::UpdateSlice(old, new)),
        });
    }
    let is_unserved = |member: &Member| {
        is_remote(member, addresses.home)
            && member.vm_state() == VmState::Ready
            && !served.contains(&member.name())
    };
    if let Some(member) = backends.iter().find(|member| is_unserved(member)) {
        let message = format!(
            "The Service does not reach {}, which is in another infra cluster. Start the provider with \
             --backend-cidrs naming the network that is routed between the clusters",
            member.name()
        );
        routing.trouble = Some(Blocked::UntilChange(Verdict::problem(
            Reason::BackendNotAllowed,
            message,
        )));
    }
}

/// Which of the addresses that VMs report may become backends.
struct Addresses<'a> {
    home: &'a Placement,
    facts: &'a Facts,
    believes_other_clusters: bool,
}

impl<'a> Addresses<'a> {
    fn of(object: &KubevirtCluster, home: &'a Placement, facts: &'a Facts) -> Self {
        let may_choose =
            facts.allow_cross_namespace || may_choose_backends(object.ns(), home.secret.as_ref());
        Self {
            home,
            facts,
            believes_other_clusters: facts.backend_cidrs.is_empty() && may_choose,
        }
    }

    fn endpoint(&self, member: &Member, family: &str) -> Option<Endpoint> {
        let is_local = !is_remote(member, self.home);
        let is_vouched_for = |ip: &IpAddr| self.facts.backend_cidrs.iter().any(|range| range.contains(ip));
        let vmi = member.seen.as_ref()?.our_vmi().filter(|vmi| vmi.is_ready())?;
        let ip = backend_ip(
            vmi,
            None,
            family == "IPv6",
            is_local || self.believes_other_clusters,
            is_vouched_for,
        )?;
        // Some load balancers announce an address only from a host that has a backend.
        let node_name = vmi.host().filter(|_| is_local).map(Into::into);
        Some(
            Endpoint::ready(ip)
                .with_target(TARGET_KIND, member.name())
                .on_node(node_name),
        )
    }
}

fn is_remote(member: &Member, home: &Placement) -> bool {
    let machine = member.seen.as_ref().map(|seen| seen.machine.as_ref());
    machine.is_some_and(|machine| machine.has_domain_credentials() && !home.is_recorded_by(machine))
}

/// Until the watches have started, the backends stay as they are.
fn is_loading(control_plane: &ControlPlane, home: &Placement) -> bool {
    let is_loading = |member: &Member| {
        member
            .seen
            .as_ref()
            .is_some_and(|seen| matches!(seen.infra, Err(Blocked::Loading)))
    };
    control_plane.tenant == Visibility::Loading
        || control_plane
            .members
            .iter()
            .any(|member| is_loading(member) && !is_remote(member, home))
}

/// Whether a backend still answers though its Machine is missing, as it is in the middle of a restore.
fn is_awaited(endpoint: &Endpoint, control_plane: &ControlPlane) -> bool {
    let is_listed = |text: &String| {
        text.parse()
            .is_ok_and(|address| control_plane.api_servers.contains(&address))
    };
    endpoint
        .target(TARGET_KIND)
        .is_some_and(|name| control_plane.member(name).is_none())
        && endpoint.addresses.iter().any(is_listed)
}

pub fn failed(error: &Error) -> Verdict {
    Verdict::problem(
        Reason::BackendsFailed,
        format!("Cannot write the Service's backends: {error}"),
    )
}
