//! Finds out who we are and what our role allows, fills the caches that mirroring needs, and runs it.

use std::sync::Arc;
use std::time::Duration;

use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation, label};
use capkv_api::node::Node;
use capkv_runtime::client::{Key, Result};
use capkv_runtime::controller::cache::{Cache, Watch};
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::{Next, Queue};
use k8s_openapi::api::core::v1::{Event, Service};
use k8s_openapi::jiff::Timestamp;

use super::backends::candidates::{self, Remote, Roster};
use super::backends::slices;
use super::policy::{Policy, Routing};
use super::{LoadBalancers, MIRRORS, decide, routing};
use crate::context::Context;

const RETRY_DELAY: Duration = Duration::from_secs(2);

pub struct Queues {
    services: Queue,
    mirrors: Queue,
}

struct Rights {
    slices: bool,
    endpoints: bool,
    events: bool,
}

impl<'a> LoadBalancers<'a> {
    /// Returns once the caches are full.
    pub async fn start(context: &'a Context<'a>) -> (Self, Queues) {
        let Context { cluster, config, infra, namespace, .. } = *context;
        let (tenant_uid, rights) = loop {
            match tokio::try_join!(context.tenant.cluster_uid(), rights(context)) {
                Ok(answers) => break answers,
                Err(error) => tracing::warn!(error = error.to_string(), "cannot start mirroring yet"),
            }
            tokio::time::sleep(RETRY_DELAY).await;
        };
        MIRRORS.declare(&[("state", "pending")]);
        let routing = choose_routing(context, &rights);
        let queues = Queues { services: Queue::new("Service"), mirrors: Queue::new("mirror") };
        let services = Watch::<Service>::all()
            .keep(|service| {
                decide::is_load_balancer(service) || service.has_finalizer(decide::finalizer_for(service))
            })
            .within_budget(context.tenant_budget)
            .trigger(queues.services.trigger());
        let mirrors =
            Watch::labelled(format!("{}={cluster},{}", label::CLUSTER_NAME, label::TENANT_SERVICE_NAME))
                .within_budget(context.cache_budget.map(|bytes| 2 * bytes))
                .trigger(queues.mirrors.trigger());
        let slices = Watch::labelled(slices::selector(cluster))
            .group_by(routing::by_service)
            .within_budget(context.cache_budget.map(|bytes| 4 * bytes));
        let warnings = Watch::<Event>::all()
            .with_fields("type=Warning,involvedObject.kind=Service".into())
            .group_by(|event| Some(Key::new("", event.involved_object.uid.as_ref()?)))
            .within_budget(context.cache_budget);
        let this = Self {
            context,
            policy: Policy { cluster, tenant_uid, config, routing, spans_clusters: context.spans_clusters },
            services: Cache::namespaced(context.tenant, None, services),
            mirrors: Cache::namespaced(infra, Some(namespace), mirrors),
            slices: (rights.slices && routing != Routing::ThirdParty)
                .then(|| Cache::namespaced(infra, Some(namespace), slices)),
            warnings: rights.events.then(|| Cache::namespaced(infra, Some(namespace), warnings)),
            may_drop_selectors: rights.endpoints,
            placements: Default::default(),
            roster: Default::default(),
            remote: Default::default(),
            proven_domains: Default::default(),
            creating: Default::default(),
            pending_creates: Default::default(),
            started: Timestamp::now(),
            counted: Default::default(),
            told: Default::default(),
            last_patches: Default::default(),
            orphan_check: queues.mirrors.trigger(),
        };
        this.services.synced().await;
        // A former leader may have been in the middle of making a mirror.
        for service in this.services.all(&Pass::unwatched()) {
            if service.has_finalizer(decide::finalizer_for(&service)) && decide::ingress(&service).is_empty()
            {
                this.pending_creates.assume_pending(service.as_ref());
            }
        }
        this.mirrors.synced().await;
        if let Some(slices) = &this.slices {
            slices.synced().await;
        }
        (this, queues)
    }

    /// Never returns.
    pub async fn run(&self, Queues { services, mirrors }: Queues, workers: usize) {
        self.muster(&Pass::unwatched());
        let roster = Queue::new("backends");
        roster.trigger().add(Key::new("", "all"));
        tokio::join!(
            roster.run(1, async |_, pass| {
                self.muster(&pass);
                Ok(Next::OnChange)
            }),
            services.run(workers, |key, pass| self.reconcile(key, pass)),
            mirrors.run(workers, |key, pass| self.collect_if_orphaned(key, pass)),
        );
    }

    fn muster(&self, pass: &Pass) {
        let (nodes, mut remote, mut vmis) = (self.context.nodes.all(pass), Remote::default(), Vec::new());
        let mut proven = self.proven_domains.lock();
        for (vmi, place) in self.context.instances(pass) {
            if let Some(domain) = &place.domain {
                remote.is_believed.insert(vmi.name().to_owned(), domain.is_believed);
                let provider_id = names::provider_id(vmi.name());
                if !proven.contains(&domain.name)
                    && nodes.iter().any(|node| node.provider_id() == Some(&provider_id))
                {
                    proven.insert(domain.name.clone());
                }
            }
            vmis.push(vmi);
        }
        let is_partly_blind = self.context.is_partly_blind(pass);
        let may_be_out_of_sight = |node: &&Arc<Node>| {
            let domain = node.annotation(annotation::FAILURE_DOMAIN);
            is_partly_blind || domain.is_some_and(|domain| !proven.contains(domain))
        };
        let doubtful: Vec<_> = nodes.iter().filter(may_be_out_of_sight).cloned().collect();
        remote.unseen = candidates::unseen_vms(&doubtful, &vmis);
        self.remote.set(remote);
        self.roster.set(Roster::of(&nodes, &vmis).remembering(&self.roster.get(&Pass::unwatched())));
    }
}

async fn rights(Context { infra, namespace, .. }: &Context<'_>) -> Result<Rights> {
    let (slices, endpoints, events) = tokio::try_join!(
        infra.may(
            &["list", "watch", "create", "patch", "delete"],
            "endpointslices.discovery.k8s.io",
            namespace
        ),
        infra.may(&["get", "delete"], "endpoints", namespace),
        infra.may(&["list", "watch"], "events", namespace),
    )?;
    Ok(Rights { slices, endpoints, events })
}

fn choose_routing(context: &Context<'_>, rights: &Rights) -> Routing {
    let config = &context.config.load_balancer;
    if config.selectorless && !(config.enable_eps_controller && rights.slices) {
        Routing::ThirdParty
    } else if config.use_selector {
        Routing::Selector
    } else if rights.slices {
        Routing::OurSlices
    } else {
        tracing::warn!(
            "the infra role lacks rights on EndpointSlices, so mirrors select every worker VM, ready or not"
        );
        Routing::Selector
    }
}
