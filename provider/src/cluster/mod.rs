//! KubevirtCluster: the control-plane Service and endpoint, and the clean-up after a cluster.

mod cleanup;
mod decide;
mod observe;
mod service;

use capkv_api::cluster::KubevirtCluster;
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, finalizer, label};
use capkv_runtime::client::{Error, Key, Result, finalizers};
use capkv_runtime::pass::Pass;
use capkv_runtime::queue::Next;
use jiff::Timestamp;
use kube::api::DeleteParams;
use serde_json::{Value, json};

use crate::context::Context;
use crate::placement::Placement;
use crate::verdict::{Halt, Verdict};
use decide::{Observed, Step, decide};
use observe::{Services, observe};

pub async fn reconcile(context: &Context<'_>, key: Key, pass: Pass) -> Result<Next> {
    let is_ours =
        |it: &KubevirtCluster| context.passes_filter(it) && it.annotation(annotation::MANAGED_BY).is_none();
    let Some(object) = context.kubevirt_clusters.get(&pass, &key).filter(|object| is_ours(object)) else {
        return Ok(Next::Forget);
    };
    let (mut seen, mut services) = observe(context, &pass, &object, false).await?;
    if decide(&seen) == Step::Confirm {
        (seen, services) = observe(context, &pass, &object, true).await?;
    }
    Actor { context, pass: &pass, seen: &seen, object: &object, services }.perform(decide(&seen)).await
}

struct Actor<'a> {
    context: &'a Context<'a>,
    pass: &'a Pass,
    seen: &'a Observed,
    object: &'a KubevirtCluster,
    services: Option<Services>,
}

impl Actor<'_> {
    async fn perform(&self, step: Step<'_>) -> Result<Next> {
        match step {
            Step::Nothing | Step::Halt(Halt::Loading) => Ok(Next::OnChange),
            Step::Confirm => Ok(Next::Retry),
            Step::ReportPaused => self.report(None).await,
            Step::Report(verdict) if verdict.is_good() => self.report_ready(&verdict).await,
            Step::Report(verdict) | Step::Halt(Halt::Watched(verdict)) => self.report(Some(&verdict)).await,
            Step::Halt(Halt::Unwatched(verdict)) => self.report(Some(&verdict)).await.map(|_| Next::Retry),
            Step::Claim(placement) => self.patch(placement.claim(self.object, finalizer::CLUSTER)).await,
            Step::CreateService(placement) => self.create_service(placement).await,
            Step::StampService(service) => {
                let stamp =
                    json!({ "metadata": { "labels": { label::CLUSTER_NAMESPACE: self.object.ns() } } });
                self.services()?.patch(self.pass, service, stamp).await.map(|_| Next::Now)
            }
            Step::PublishEndpoint(host) => {
                self.patch(json!({
                    "metadata": { "annotations": { annotation::SERVICE_ADDRESS: host } },
                    "spec": { "controlPlaneEndpoint": { "host": host, "port": service::PORT } },
                }))
                .await
            }
            Step::DeleteService(service) => {
                match self.services()?.client().delete(service, DeleteParams::background()).await {
                    Ok(()) => {
                        self.context.events.normal(
                            self.object,
                            "ServiceDeleted",
                            &format!("Deleted Service {}", Key::of(service)),
                        );
                        Ok(Next::OnChange)
                    }
                    Err(error) => self.failed("DeletionFailed", "delete the Service", &error).await,
                }
            }
            Step::Release => match self.clean_up().await {
                Ok(Some(waiting)) => self.report(Some(&waiting)).await,
                Ok(None) => {
                    let remaining = finalizers(self.object, finalizer::CLUSTER, false);
                    self.patch(json!({ "metadata": { "finalizers": remaining } }))
                        .await
                        .map(|_| Next::OnChange)
                }
                Err(error) => self.failed("DeletionFailed", "delete the CCM or its mirrors", &error).await,
            },
        }
    }

    async fn create_service(&self, placement: &Placement) -> Result<Next> {
        let Some(cluster) = self.seen.cluster.as_deref() else { return Ok(Next::OnChange) };
        let service =
            service::build(self.object, cluster.name(), cluster.spec.cluster_network.api_server_port);
        match self.services()?.create(self.pass, &placement.namespace, &service).await {
            Ok(created) => {
                self.context.events.normal(
                    self.object,
                    "ServiceCreated",
                    &format!("Created Service {}", Key::of(&created)),
                );
                Ok(Next::Now)
            }
            Err(error) => self.failed("LoadBalancerProvisioningFailed", "create the Service", &error).await,
        }
    }

    /// Also prepares for the day on which the cluster is moved or deleted.
    async fn report_ready(&self, verdict: &Verdict) -> Result<Next> {
        if let Ok(infra) = &self.seen.infra {
            self.context.take_secret_along(self.object, &infra.placement).await;
        }
        match self.unrecorded_tenant_uid().await {
            Ok(Some(uid)) => {
                self.patch(json!({ "metadata": { "annotations": { annotation::TENANT_UID: uid } } })).await
            }
            Ok(None) | Err(Halt::Loading | Halt::Watched(_)) => self.report(Some(verdict)).await,
            Err(Halt::Unwatched(_)) => self.report(Some(verdict)).await.map(|_| Next::Retry),
        }
    }

    /// The tenant is gone by the time its mirrors are collected, so its UID is noted beforehand.
    async fn unrecorded_tenant_uid(&self) -> std::result::Result<Option<String>, Halt> {
        let cluster = self.seen.cluster.as_deref().filter(|it| it.initialization().control_plane_initialized);
        let Some(cluster) = cluster.filter(|_| self.object.annotation(annotation::TENANT_UID).is_none())
        else {
            return Ok(None);
        };
        let (tenant, _) = self.context.tenant(self.pass, cluster).await?;
        Ok(tenant.uid().await.map_err(crate::context::unreachable)?.map(Into::into))
    }

    async fn clean_up(&self) -> Result<Option<Verdict>> {
        let Self { context, pass, object, .. } = *self;
        let (Some(name), Ok(infra)) = (decide::cluster_name(object), &self.seen.infra) else {
            return Ok(None);
        };
        if let Some(waiting) = cleanup::extra_resources(context, pass, &Key::new(object.ns(), name)).await? {
            return Ok(Some(waiting));
        }
        // Mirrors do not name a management namespace, so they are ours only where we may create.
        match infra.placement.refusal {
            None => {
                cleanup::mirrors(
                    context,
                    pass,
                    object,
                    self.services()?,
                    &Key::new(&infra.placement.namespace, name),
                )
                .await
            }
            Some(_) => Ok(None),
        }
    }

    async fn failed(&self, reason: &'static str, action: &str, error: &Error) -> Result<Next> {
        self.report(Some(&Verdict::problem(reason, format!("Cannot {action}: {error}"))))
            .await
            .map(|_| Next::Retry)
    }

    async fn report(&self, verdict: Option<&Verdict>) -> Result<Next> {
        let stored = self.object.status.as_ref();
        let status = decide::status(self.object, verdict, Timestamp::now());
        if stored != Some(&status) {
            self.context.kubevirt_clusters.patch_status(self.pass, self.object, json!(status)).await?;
        }
        if let Some(verdict) = verdict {
            let before = stored.map_or(&[][..], |status| &status.conditions);
            Verdict::summary([verdict]).announce(&self.context.events, self.object, before);
        }
        Ok(Next::OnChange)
    }

    async fn patch(&self, patch: Value) -> Result<Next> {
        self.context.kubevirt_clusters.patch(self.pass, self.object, patch).await.map(|_| Next::Now)
    }

    fn services(&self) -> Result<&Services> {
        self.services.as_ref().ok_or_else(|| Error::other("the infra cluster was not observed"))
    }
}
