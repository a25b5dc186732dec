//! Gives each tenant LoadBalancer Service a mirror in the infra cluster, aimed at its NodePorts.

pub mod backends;
mod copied;
mod decide;
mod mirror;
mod policy;
mod routing;
mod start;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use capkv_api::meta::Meta;
use capkv_api::names::label;
use capkv_api::slice::EndpointSlice;
use capkv_runtime::client::{Error, Key, Result, finalizers};
use capkv_runtime::controller::cache::Cache;
use capkv_runtime::controller::pass::{Derived, Pass, Shared};
use capkv_runtime::controller::pending_creates::PendingCreates;
use capkv_runtime::controller::queue::{Next, Trigger};
use capkv_runtime::digest;
use capkv_runtime::telemetry::metrics::{GaugeGuard, Gauges};
use k8s_openapi::api::core::v1::{Event, LoadBalancerIngress, Service};
use k8s_openapi::jiff::Timestamp;
use kube::api::DeleteParams;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::context::Context;
use backends::candidates::{Remote, Roster};
use decide::{Step, decide};
use policy::Policy;

/// The same patch is needed twice running only if something undoes it, and that must not become a race.
const REPEAT_INTERVAL: Duration = Duration::from_secs(30);

static MIRRORS: LazyLock<Gauges> = LazyLock::new(|| {
    Gauges::new("mirrors", "Tenant Services that are to have a mirror, by whether they have an address")
});

pub struct LoadBalancers<'a> {
    context: &'a Context<'a>,
    policy: Policy<'a>,
    services: Cache<Service>,
    mirrors: Cache<Service>,
    /// The mirrors', if they are ours to write.
    slices: Option<Cache<EndpointSlice>>,
    /// The infra cluster's about Services, by their UID, if the role can see them.
    warnings: Option<Cache<Event>>,
    may_drop_selectors: bool,
    /// The tenant's slices, watched only while some Service keeps its traffic local.
    placements: Shared<(), Cache<EndpointSlice>>,
    roster: Derived<Roster>,
    remote: Derived<Remote>,
    /// The failure domains that have shown the VM of one of this tenant's Nodes. The credentials of any other
    /// may lead to the wrong cluster, where every VM seems to be gone.
    proven_domains: Mutex<HashSet<String>>,
    /// Each creation that is under way holds a reference, and so counts towards the limit.
    creating: Arc<()>,
    pending_creates: PendingCreates,
    started: Timestamp,
    /// Our own creation of a mirror does not queue it.
    orphan_check: Trigger,
    /// For each Service, the digest of its mirror's last patch, and when that was applied.
    last_patches: Mutex<HashMap<Key, (Vec<u8>, Instant)>>,
    counted: Mutex<HashMap<Key, GaugeGuard>>,
    /// For each Service, the last message of each reason that is not to be repeated.
    told: Mutex<HashMap<Key, BTreeMap<&'static str, String>>>,
}

impl LoadBalancers<'_> {
    async fn reconcile(&self, key: Key, pass: Pass) -> Result<Next> {
        let Some(service) = self.services.get(&pass, &key) else {
            self.context.clear_warning(&key);
            self.told.lock().remove(&key);
            self.counted.lock().remove(&key);
            self.last_patches.lock().remove(&key);
            return Ok(Next::Forget);
        };
        let outcome = self.advance(&pass, &service).await;
        self.count(&pass, &key);
        match &outcome {
            Ok(Next::OnChange) => self.context.clear_warning(&key),
            Err(error) if !error.is_conflict() => {
                let reason = if decide::wants_mirror(&service, &self.policy) {
                    "SyncLoadBalancerFailed"
                } else {
                    "DeleteLoadBalancerFailed"
                };
                self.context.warn(service.as_ref(), reason, &error.to_string());
                return Ok(Next::Retry);
            }
            _ => {}
        }
        outcome
    }

    fn count(&self, pass: &Pass, key: &Key) {
        let mut counted = self.counted.lock();
        counted.remove(key);
        if let Some(service) =
            self.services.get(pass, key).filter(|it| decide::wants_mirror(it, &self.policy))
        {
            let state = if decide::ingress(&service).is_empty() { "pending" } else { "ready" };
            counted.insert(key.clone(), MIRRORS.count(&[("state", state)]));
        }
    }

    /// Catches mirrors whose Service went without our finalizer, or while we were not running.
    async fn collect_if_orphaned(&self, key: Key, pass: Pass) -> Result<Next> {
        let Some(mirror) = self.mirrors.get(&pass, &key) else { return Ok(Next::Forget) };
        let (Some(namespace), Some(name)) =
            (mirror.label(label::TENANT_SERVICE_NAMESPACE), mirror.label(label::TENANT_SERVICE_NAME))
        else {
            return Ok(Next::OnChange);
        };
        for live in [false, true] {
            let service = self.services.read(&pass, &Key::new(namespace, name), live).await?;
            if !decide::is_orphan(&mirror, service.as_deref(), &self.policy) {
                return Ok(Next::OnChange);
            }
        }
        // The tenant's address may by now lead to another cluster, in which every Service is missing.
        if self.context.tenant.cluster_uid().await? == self.policy.tenant_uid {
            self.context.infra.delete(mirror.as_ref(), DeleteParams::background()).await?;
            tracing::info!(service = format!("{namespace}/{name}"), "deleted a mirror that has no Service");
        }
        Ok(Next::OnChange)
    }

    async fn advance(&self, pass: &Pass, cached: &Service) -> Result<Next> {
        let [for_new, other] = self.policy.names(cached).map(|name| Key::new(self.context.namespace, &name));
        let mirror_key = if self.mirrors.get(pass, &other).is_some() { other } else { for_new };
        let mirror = self.mirrors.get(pass, &mirror_key);
        if mirror.is_none() && decide::wants_mirror(cached, &self.policy) {
            self.check_limit()?;
        }
        let step = decide(cached, &mirror_key.name, mirror.as_deref(), false, &self.policy);
        if step == Step::AddFinalizer && mirror.is_none() {
            // The answer to that patch is as good as a live read, and a creation fails if its name is taken.
            let service = self.set_finalizer(pass, cached, true).await?;
            return match decide(&service, &mirror_key.name, None, true, &self.policy) {
                step @ Step::Create(_) => self.perform(pass, &service, step).await,
                _ => Ok(Next::Now),
            };
        }
        if step != Step::Confirm {
            return self.perform(pass, cached, step).await;
        }
        let service_key = Key::of(cached);
        let (service, mirror) = tokio::try_join!(
            self.services.get_live(pass, &service_key),
            self.mirrors.get_live(pass, &mirror_key)
        )?;
        match service.filter(|service| service.metadata.uid == cached.metadata.uid) {
            Some(service) => {
                self.perform(
                    pass,
                    &service,
                    decide(&service, &mirror_key.name, mirror.as_deref(), true, &self.policy),
                )
                .await
            }
            None => Ok(Next::OnChange),
        }
    }

    async fn perform(&self, pass: &Pass, service: &Service, step: Step<'_>) -> Result<Next> {
        let Context { events, infra, .. } = self.context;

        match step {
            Step::Nothing => return Ok(Next::OnChange),
            Step::Confirm => return Ok(Next::Retry),
            Step::Refuse(cause, mirror) => {
                self.context.warn(service, "SyncLoadBalancerFailed", &cause);
                if let Some(mirror) = mirror {
                    self.serve(pass, service, mirror).await?;
                }
                return Ok(Next::Retry);
            }
            Step::AddFinalizer => _ = self.set_finalizer(pass, service, true).await?,
            Step::Create(mirror) => {
                let created = self.create(pass, service, &mirror).await?;
                self.orphan_check.add(Key::of(&created));
                let message = format!("Created infra Service {}; waiting for its address", created.name());
                events.normal(service, "EnsuringLoadBalancer", &message);
            }
            Step::Update(mirror, update) => {
                let digest = digest::bytes(&[update.patch.to_string().as_bytes()]);
                let repeated = self
                    .last_patches
                    .lock()
                    .get(&Key::of(service))
                    .filter(|(last, _)| *last == digest)
                    .map(|(_, at)| at.elapsed());
                if let Some(wait) = repeated.and_then(|elapsed| REPEAT_INTERVAL.checked_sub(elapsed)) {
                    pass.wake_after(wait);
                    return self.serve(pass, service, mirror).await;
                }
                // A patch that seems to fail may have been applied, and then the last one is no longer the last.
                self.last_patches.lock().remove(&Key::of(service));
                let updated = self.mirrors.patch(pass, mirror, update.patch).await;
                // Neither a refusal nor a webhook that undoes part of the patch may keep the backends stale.
                let served = self.serve(pass, service, updated.as_ref().unwrap_or(mirror)).await;
                updated?;
                self.last_patches.lock().insert(Key::of(service), (digest, Instant::now()));
                events.normal(
                    service,
                    "UpdatedLoadBalancer",
                    &format!("Updated infra Service {}", mirror.name()),
                );
                if !update.held_back.is_empty() {
                    let message = format!(
                        "The load balancer was taken over as it is. These differ from it, and apply once they are next edited: {}",
                        update.held_back.join(", ")
                    );
                    events.warning(service, "SettingsHeldBack", &message);
                }
                return served;
            }
            Step::Route(mirror) => return self.serve(pass, service, mirror).await,
            Step::Delete(_) | Step::RemoveFinalizer
                if self.pending_creates.delays_deletion(pass, service) =>
            {
                return Ok(Next::OnChange);
            }
            Step::Delete(mirror) => {
                infra.delete(mirror, DeleteParams::background()).await?;
                events.normal(
                    service,
                    "DeletingLoadBalancer",
                    &format!("Deleting infra Service {}", mirror.name()),
                );
                return Ok(Next::OnChange);
            }
            Step::ClearStatus => self.publish(pass, service, Vec::new()).await?,
            Step::RemoveFinalizer => {
                self.set_finalizer(pass, service, false).await?;
                events.normal(service, "DeletedLoadBalancer", "The load balancer is gone");
                return Ok(Next::OnChange);
            }
        }
        Ok(Next::Now)
    }

    async fn set_finalizer(&self, pass: &Pass, service: &Service, present: bool) -> Result<Service> {
        let all = finalizers(service, decide::finalizer_for(service), present);
        self.services.patch(pass, service, json!({ "metadata": { "finalizers": all } })).await
    }

    async fn create(&self, pass: &Pass, service: &Service, mirror: &Value) -> Result<Service> {
        self.check_limit()?;
        let _under_way = self.creating.clone();
        self.pending_creates.track(service, self.mirrors.create(pass, self.context.namespace, mirror)).await
    }

    fn check_limit(&self) -> Result<()> {
        let limit = self.policy.config.load_balancer.max_mirrors();
        let room = limit.saturating_sub(Arc::strong_count(&self.creating) - 1);
        let owned = || self.mirrors.all(&Pass::unwatched()).iter().filter(|it| self.policy.owns(it)).count();
        match self.mirrors.count() < room || owned() < room {
            true => Ok(()),
            false => {
                Err(Error::other(format!("This cluster already has its limit of {limit} load balancers")))
            }
        }
    }

    /// A failure of the backends keeps neither the address nor a warning from the tenant.
    async fn serve(&self, pass: &Pass, service: &Service, mirror: &Service) -> Result<Next> {
        let routed = self.route(pass, service, mirror).await;
        self.relay_warning(pass, service, mirror);
        self.publish(pass, service, decide::ingress(mirror)).await?;
        routed.map(|()| Next::OnChange)
    }

    /// The load-balancer implementation explains itself in Events that the tenant cannot see.
    fn relay_warning(&self, pass: &Pass, service: &Service, mirror: &Service) {
        let warnings =
            self.warnings.iter().flat_map(|cache| cache.group(pass, &Key::new("", mirror.unique_id())));
        let time = |event: &Event| {
            let repeated = event.series.as_ref().and_then(|series| series.last_observed_time.as_ref());
            event
                .last_timestamp
                .as_ref()
                .map(|it| it.0)
                .or(repeated.or(event.event_time.as_ref()).map(|it| it.0))
        };
        // An earlier process has told of those before our start, and the load balancer has got over them.
        let is_past = |event: &Event| {
            time(event).is_some_and(|at| at.as_second() < self.started.as_second())
                && !decide::ingress(mirror).is_empty()
        };
        if let Some(latest) = warnings
            .filter(|event| !is_past(event))
            .max_by_key(|event| (time(event), event.name().to_owned()))
        {
            let [reason, message] =
                [&latest.reason, &latest.message].map(|it| it.as_deref().unwrap_or_default());
            self.tell_once(service, "InfraWarning", &format!("{reason}: {message}"));
        }
    }

    fn tell_once(&self, service: &Service, reason: &'static str, message: &str) {
        if self.told.lock().entry(Key::of(service)).or_default().insert(reason, message.into()).as_deref()
            != Some(message)
        {
            self.context.events.warning(service, reason, message);
        }
    }

    async fn publish(&self, pass: &Pass, service: &Service, ingress: Vec<LoadBalancerIngress>) -> Result<()> {
        if decide::ingress(service) == ingress {
            return Ok(());
        }
        self.services.patch_status(pass, service, json!({ "loadBalancer": { "ingress": ingress } })).await?;
        if let Some(address) = ingress.first().and_then(|first| first.ip.as_ref().or(first.hostname.as_ref()))
        {
            self.context.events.normal(service, "EnsuredLoadBalancer", &format!("The address is {address}"));
        }
        Ok(())
    }
}
