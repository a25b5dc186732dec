//! Gives each tenant LoadBalancer Service a mirror in the infra cluster, aimed at its NodePorts.

mod backends;
mod decide;
mod mirror;
mod slices;
mod start;

use capkv_api::meta::Meta;
use capkv_api::names::{finalizer, label};
use capkv_runtime::cache::Cache;
use capkv_runtime::client::{Key, Result, finalizers};
use capkv_runtime::pass::Pass;
use capkv_runtime::queue::Next;
use k8s_openapi::api::core::v1::{LoadBalancerIngress, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::DeleteParams;
use serde_json::json;

use crate::context::Context;
use decide::{Step, decide};
use mirror::Policy;
use slices::Write;

pub struct LoadBalancers<'a> {
    context: &'a Context<'a>,
    policy: Policy<'a>,
    services: Cache<Service>,
    mirrors: Cache<Service>,
    /// Present when we write the mirrors' EndpointSlices.
    slices: Option<SliceCaches>,
}

struct SliceCaches {
    tenant: Cache<EndpointSlice>,
    infra: Cache<EndpointSlice>,
}

impl LoadBalancers<'_> {
    pub async fn reconcile(&self, key: Key, pass: Pass) -> Result<Next> {
        let Some(service) = self.services.get(&pass, &key) else {
            self.context.clear_warning(&key);
            return Ok(Next::Forget);
        };
        let outcome = self.advance(&pass, &service).await;
        match &outcome {
            Ok(Next::OnChange) => self.context.clear_warning(&key),
            Err(error) if !error.is_conflict() => {
                let reason = if decide::wants_mirror(&service) {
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

    /// Catches mirrors whose Service went without our finalizer, or while we were not running.
    pub async fn collect_if_orphaned(&self, key: Key, pass: Pass) -> Result<Next> {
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
        let mirror_key = Key::new(self.context.namespace, &decide::mirror_name(cached));
        let mirror = self.mirrors.get(pass, &mirror_key);
        let step = decide(cached, mirror.as_deref(), false, &self.policy);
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
                self.perform(pass, &service, decide(&service, mirror.as_deref(), true, &self.policy)).await
            }
            None => Ok(Next::OnChange),
        }
    }

    async fn perform(&self, pass: &Pass, service: &Service, step: Step<'_>) -> Result<Next> {
        let Context { events, infra, namespace, .. } = self.context;
        let set_finalizer = |present| {
            let patch = json!({ "metadata": { "finalizers": finalizers(service, finalizer::LOAD_BALANCER, present) } });
            self.services.patch(pass, service, patch)
        };
        match step {
            Step::Nothing => return Ok(Next::OnChange),
            Step::Confirm => return Ok(Next::Retry),
            Step::Refuse(cause) => {
                self.context.warn(service, "SyncLoadBalancerFailed", &cause);
                return Ok(Next::Retry);
            }
            Step::AddFinalizer => _ = set_finalizer(true).await?,
            Step::Create(mirror) => {
                let created = self.mirrors.create(pass, namespace, &mirror).await?;
                let message = format!("Created infra Service {}; waiting for its address", created.name());
                events.normal(service, "EnsuringLoadBalancer", &message);
            }
            Step::Update(mirror, patch) => {
                let updated = self.mirrors.patch(pass, mirror, patch).await?;
                events.normal(
                    service,
                    "UpdatedLoadBalancer",
                    &format!("Updated infra Service {}", mirror.name()),
                );
                // An infra webhook may undo part of the patch; that must not keep the backends stale.
                return self.route(pass, service, &updated).await;
            }
            Step::Route(mirror) => return self.route(pass, service, mirror).await,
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
                set_finalizer(false).await?;
                events.normal(service, "DeletedLoadBalancer", "The load balancer is gone");
                return Ok(Next::OnChange);
            }
        }
        Ok(Next::Now)
    }

    async fn route(&self, pass: &Pass, service: &Service, mirror: &Service) -> Result<Next> {
        self.write_slices(pass, service, mirror).await?;
        self.publish(pass, service, decide::ingress(mirror)).await?;
        Ok(Next::OnChange)
    }

    async fn write_slices(&self, pass: &Pass, service: &Service, mirror: &Service) -> Result<()> {
        let Some(SliceCaches { tenant, infra }) = &self.slices else { return Ok(()) };
        let (nodes, vmis) = (self.context.nodes.all(pass), self.context.vmis.all(pass));
        let is_local =
            service.spec.as_ref().and_then(|spec| spec.external_traffic_policy.as_deref()) == Some("Local");
        let pods = is_local.then(|| tenant.group(pass, &Key::of(service)));
        let backends = match mirror::has_selector(mirror) {
            true => Vec::new(),
            false => {
                backends::select(&nodes, &vmis, pods.as_deref().and_then(backends::hosting_nodes).as_ref())
            }
        };
        let existing = infra.group(pass, &Key::of(mirror));
        let writes =
            slices::plan(mirror, &existing, &backends, &self.context.config.load_balancer.backend_cidrs);
        for write in &writes {
            match write {
                Write::Create(slice) => _ = infra.create(pass, mirror.ns(), slice).await?,
                Write::Update(old, new) => _ = infra.patch(pass, old, json!(new)).await?,
                Write::Delete(old) => infra.client().delete(*old, DeleteParams::background()).await?,
            }
        }
        if !writes.is_empty() {
            tracing::info!(backends = backends.len(), "updated the mirror's EndpointSlices");
        }
        Ok(())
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
