//! KubevirtCluster: the control-plane Service and endpoint, and the clean-up after a cluster.

mod backends;
mod csi_volumes;
mod decide;
mod endpoint;
mod extra_resources;
mod managed;
mod mirrors;
mod observe;
mod routing;
mod service;

use std::sync::Arc;

use capkv_api::cluster::KubevirtCluster;
use capkv_api::condition::READY;
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, finalizer, label};
use capkv_runtime::client::{Error, Key, Result, finalizers};
use capkv_runtime::controller::cache::Cache;
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::Next;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Service;
use kube::api::DeleteParams;
use serde_json::{Value, json};

use crate::connections::placement::{Placement, is_abandoned};
use crate::context::Context;
use crate::status::verdict::{Halt, Verdict};
use backends::Routed;
use decide::{Note, Observed, Step, decide};
use observe::{Access, observe};

pub async fn reconcile(context: &Context<'_>, key: Key, pass: Pass) -> Result<Next> {
    let object = context.kubevirt_clusters.get(&pass, &key);
    let Some(object) = object.filter(|object| context.passes_filter(object.as_ref())) else {
        return Ok(Next::Forget);
    };
    // The finalizer may outlast the annotation.
    if object.annotation(annotation::MANAGED_BY).is_some()
        || (object.is_deleting() && object.has_finalizer(finalizer::MIRRORS))
    {
        return managed::reconcile(context, &pass, &object).await;
    }
    let (mut seen, mut access) = observe(context, &pass, &object, false).await?;
    if decide(&seen) == Step::Confirm {
        (seen, access) = observe(context, &pass, &object, true).await?;
    }
    Actor { context, pass: &pass, seen: &seen, object: &object, access }.perform(decide(&seen)).await
}

fn machines_of(
    context: &Context<'_>,
    pass: &Pass,
    object: &KubevirtCluster,
    cluster: &str,
) -> Vec<Arc<KubevirtMachine>> {
    let mut machines = context.kubevirt_machines.all(pass);
    machines.retain(|it| it.ns() == object.ns() && it.label(label::CLUSTER_NAME) == Some(cluster));
    machines
}

struct Actor<'a> {
    context: &'a Context<'a>,
    pass: &'a Pass,
    seen: &'a Observed,
    object: &'a KubevirtCluster,
    access: Option<Access>,
}

impl Actor<'_> {
    async fn perform(&self, step: Step<'_>) -> Result<Next> {
        match step {
            Step::Nothing | Step::Halt(Halt::Loading) => Ok(Next::OnChange),
            Step::Confirm => Ok(Next::Retry),
            Step::ReportPaused => self.report(None, &[]).await,
            Step::Report(verdict) => self.tend(&verdict, &[]).await,
            Step::Halt(Halt::Watched(verdict)) => self.report(Some(&verdict), &[]).await,
            Step::Halt(Halt::Unwatched(verdict)) => {
                self.report(Some(&verdict), &[]).await.map(|_| Next::Retry)
            }
            Step::Hold => {
                let finalizers = finalizers(self.object, finalizer::CLUSTER, true);
                let is_new = self.object.annotation(annotation::INFRA_CLUSTER).is_none();
                let annotations = json!({ annotation::NOTHING_MADE: is_new.then_some("") });
                self.patch(json!({ "metadata": { "finalizers": finalizers, "annotations": annotations } }))
                    .await
            }
            Step::Claim(placement) => {
                let mut patch = placement.claim(self.object, finalizer::CLUSTER);
                if self.object.annotation(annotation::CREATED).is_none() {
                    patch["metadata"]["annotations"][annotation::CREATED] =
                        json!(self.object.metadata.creation_timestamp);
                }
                self.patch(patch).await
            }
            Step::CreateService(placement) => self.create_service(placement).await,
            Step::Serve(service) => self.serve(service).await,
            Step::DeleteService(_) | Step::Release(Some(_))
                if self.context.pending_creates.delays_deletion(self.pass, self.object) =>
            {
                self.report(Some(&Verdict::postponed()), &[]).await
            }
            Step::DeleteService(service) => {
                // Where we may no longer create, only the Service shows that the cluster's things are there.
                if let Some(placement) =
                    self.seen.infra.as_ref().ok().map(|it| &it.placement).filter(|it| it.refusal.is_some())
                    && let Some(next) = self.unless_clean(Some(placement)).await?
                {
                    return Ok(next);
                }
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
            Step::Release(placement) => match self.unless_clean(placement).await? {
                Some(next) => Ok(next),
                None => {
                    let remaining = finalizers(self.object, finalizer::CLUSTER, false);
                    self.patch(json!({ "metadata": { "finalizers": remaining } }))
                        .await
                        .map(|_| Next::OnChange)
                }
            },
        }
    }

    /// Cleans up and, if that is not finished, reports why.
    async fn unless_clean(&self, placement: Option<&Placement>) -> Result<Option<Next>> {
        match self.clean_up(placement).await {
            Ok(None) => Ok(None),
            Ok(Some(waiting)) => self.report(Some(&waiting), &[]).await.map(Some),
            Err(error) => self
                .failed("DeletionFailed", "delete the CCM, its mirrors or the volumes", &error)
                .await
                .map(Some),
        }
    }

    async fn create_service(&self, placement: &Placement) -> Result<Next> {
        let Some(cluster) = self.seen.cluster.as_deref() else { return Ok(Next::OnChange) };
        let service =
            service::build(self.object, cluster.name(), cluster.spec.cluster_network.api_server_port);
        let creation = self.services()?.create(self.pass, &placement.namespace, &service);
        match self.context.pending_creates.track(self.object, creation).await {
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

    async fn serve(&self, service: &Service) -> Result<Next> {
        let (outdated, mut is_refused) = match service::edit(self.object, service) {
            Ok(None) => (None, false),
            Err(verdict) => (Some(verdict), false),
            Ok(Some(patch)) => match self.services()?.patch(self.pass, service, patch).await {
                Ok(_) => return Ok(Next::Now),
                Err(error) if error.is_conflict() => return Err(error),
                Err(error) => (
                    Some(Verdict::problem(
                        "ServiceUpdateFailed",
                        format!("Cannot update the Service: {error}"),
                    )),
                    true,
                ),
            },
        };
        let next = match endpoint::decide(self.object, service) {
            endpoint::Step::Publish(patch) => self.patch(patch).await?,
            endpoint::Step::Report(verdict) => {
                let unserved = match self.route(service).await {
                    Ok(Routed::Stepped) => return Ok(Next::Now),
                    Ok(Routed::Resting(trouble)) => trouble,
                    Err(error) if error.is_conflict() => return Err(error),
                    Err(error) => {
                        is_refused = true;
                        Some(backends::failed(&error))
                    }
                };
                let notes = [(decide::UP_TO_DATE, outdated), (decide::DOMAINS_SERVED, unserved)];
                let notes: Vec<_> = notes.into_iter().filter_map(|(kind, it)| Some((kind, it?))).collect();
                self.tend(&verdict, &notes).await?
            }
        };
        Ok(if is_refused && next == Next::OnChange { Next::Retry } else { next })
    }

    /// Reports and then, for a working cluster, prepares for the day on which it is deleted.
    async fn tend(&self, verdict: &Verdict, notes: &[Note]) -> Result<Next> {
        self.report(Some(verdict), notes).await?;
        let (Some(cluster), Ok(infra), true) =
            (self.seen.cluster.as_deref(), &self.seen.infra, verdict.is_good())
        else {
            return Ok(Next::OnChange);
        };
        let place = Key::new(&infra.placement.namespace, cluster.name());
        mirrors::recognise(self.context, self.pass, &Key::of(self.object), cluster, self.services()?, &place)
            .await
    }

    /// Returns what is being waited for, if anything.
    async fn clean_up(&self, placement: Option<&Placement>) -> Result<Option<Verdict>> {
        let Self { context, pass, object, .. } = *self;
        let Some(name) = decide::cluster_name(object) else { return Ok(None) };
        if let Some(waiting) = extra_resources::delete(context, pass, &Key::new(object.ns(), name)).await? {
            return Ok(Some(waiting));
        }
        let Some(placement) = placement else {
            if is_abandoned(object) {
                context.events.warning(object, "Abandoned", "Left whatever was made in the infra cluster");
            }
            return Ok(None);
        };
        // A CCM that runs on them could bring its mirrors back.
        if machines_of(context, pass, object, name).iter().any(|machine| machine.is_deleting()) {
            return Ok(Some(Verdict::waiting("Deleting", "Waiting for the machines to go")));
        }
        let (services, cluster) = (self.services()?, Key::new(&placement.namespace, name));
        match mirrors::delete(context, pass, object, services, &cluster).await? {
            None => csi_volumes::settle(context, pass, object, services.client(), &cluster).await,
            waiting => Ok(waiting),
        }
    }

    async fn failed(&self, reason: &'static str, action: &str, error: &Error) -> Result<Next> {
        self.report(Some(&Verdict::problem(reason, format!("Cannot {action}: {error}"))), &[])
            .await
            .map(|_| Next::Retry)
    }

    async fn report(&self, verdict: Option<&Verdict>, notes: &[Note]) -> Result<Next> {
        let stored = self.object.status.as_ref();
        let status = decide::status(self.object, verdict, notes, Timestamp::now());
        if stored != Some(&status) {
            self.context.kubevirt_clusters.patch_status(self.pass, self.object, json!(status)).await?;
        }
        if let Some(verdict) = verdict {
            let before = stored.map_or(&[][..], |status| &status.conditions);
            Verdict::summary([verdict]).announce(READY, &self.context.events, self.object, before);
            notes
                .iter()
                .for_each(|(kind, note)| note.announce(kind, &self.context.events, self.object, before));
        }
        Ok(Next::OnChange)
    }

    async fn patch(&self, patch: Value) -> Result<Next> {
        self.context.kubevirt_clusters.patch(self.pass, self.object, patch).await.map(|_| Next::Now)
    }

    fn access(&self) -> Result<&Access> {
        self.access.as_ref().ok_or_else(|| Error::other("the infra cluster was not observed"))
    }

    fn services(&self) -> Result<&Cache<Service>> {
        Ok(&self.access()?.services)
    }
}
