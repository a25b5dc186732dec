//! The caches that mirroring needs, and what it keeps between passes.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Instant;

use capkv_api::slice::EndpointSlice;
use capkv_runtime::client::{Error, Key, Result};
use capkv_runtime::controller::cache::Cache;
use capkv_runtime::controller::pass::{Derived, Pass, Shared};
use capkv_runtime::controller::pending_creates::PendingCreates;
use capkv_runtime::controller::queue::Trigger;
use k8s_openapi::api::core::v1::{Event, Service};
use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;

use super::backends::candidates::{Candidates, RemoteVms};
use super::backends::deletions::Deletions;
use super::limits::{self, Usage};
use super::metrics::ServiceGauges;
use super::policy::Policy;
use crate::context::Context;
use crate::infra::launcher::Launchers;

pub struct State<'a> {
    pub context: &'a Context<'a>,
    pub policy: Policy<'a>,
    pub services: Cache<Service>,
    pub mirrors: Cache<Service>,
    /// The mirrors', if they are ours to write.
    pub slices: Option<Cache<EndpointSlice>>,
    /// The infra cluster's about Services, by their UID, if the role can see them.
    pub warnings: Option<Cache<Event>>,
    pub launchers: Launchers,
    pub may_drop_selectors: bool,
    /// Watched only while some Service keeps its traffic local.
    pub tenant_slices: Shared<(), Cache<EndpointSlice>>,
    pub candidates: Derived<Candidates>,
    pub remote_vms: Derived<RemoteVms>,
    /// The failure domains that have shown the VM of one of this tenant's Nodes. The credentials of any other
    /// may lead to the wrong cluster, where every VM seems to be gone.
    pub proven_domains: Mutex<HashSet<String>>,
    /// What the writes that are under way will add to the tenant's usage.
    pub reservations: Mutex<Vec<Weak<Usage>>>,
    pub pending_creates: PendingCreates,
    pub started: Timestamp,
    /// Our own creation of a mirror does not queue it.
    pub orphan_check: Trigger,
    /// For each Service, the digest of its mirror's last patch, and when that was applied.
    pub last_patches: Mutex<HashMap<Key, (Vec<u8>, Instant)>>,
    /// For each Service.
    pub slice_deletions: Mutex<HashMap<Key, Deletions>>,
    pub gauges: Mutex<ServiceGauges>,
}

impl State<'_> {
    pub fn forget(&self, service: &Key) {
        self.gauges.lock().remove(service);
        self.last_patches.lock().remove(service);
        self.slice_deletions.lock().remove(service);
    }

    pub async fn live_service(&self, pass: &Pass, key: &Key) -> Result<Option<Arc<Service>>> {
        match self.services.get_live(pass, key).await {
            Err(error) if error.is_forbidden() => {
                let tenant = self.context.tenant;
                tenant.warn_of_missing("get services", "a Service is read by listing it");
                Ok(tenant.get_by_listing(key).await?.map(Arc::new))
            }
            read => read,
        }
    }

    /// By the mirrors with the cluster's name, and by the writes that are under way. Their stamps do not matter, since
    /// a tenant can change its own UID.
    pub fn used(&self) -> Usage {
        let (mirrors, reservations) = (self.mirrors.all(&Pass::unwatched()), self.reservations.lock());
        let reserved = reservations.iter().filter_map(Weak::upgrade).map(|usage| *usage);
        mirrors
            .iter()
            .map(|mirror| Usage::of(mirror))
            .chain(reserved)
            .sum()
    }

    /// Counts `growth` as used for as long as the result is held. Other passes may have written since this one looked.
    pub fn reserve(&self, pass: &Pass, growth: Usage) -> Result<Arc<Usage>> {
        let reservation = Arc::new(growth);
        if growth == Usage::default() {
            return Ok(reservation);
        }
        let too_many = |excess| Error::other(format!("{excess} in the infra cluster, so no more are made"));
        self.mirrors.require_whole(pass).map_err(too_many)?;
        if let Some(cause) = limits::excess(self.used(), growth, &self.policy) {
            return Err(Error::other(cause));
        }
        let mut reservations = self.reservations.lock();
        reservations.retain(|other| other.strong_count() > 0);
        reservations.push(Arc::downgrade(&reservation));
        Ok(reservation)
    }
}
