//! Two fresh API servers with audit logs, VMs that boot in a second, and an instant address allocator.
//!
//! The lab's usual stand-ins make so many requests that they would be what is measured.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::runtime::{WatchStreamExt, watcher};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::api::{Api, ingress, name};
use crate::kinds::*;
use crate::management::{HOST, PROVIDER_NAMESPACE};
use crate::network::{self, SERVICE_RANGE};
use crate::plane::Plane;
use crate::process::{Daemon, run};
use crate::sandbox::{self, STATE};
use crate::stand_in::Task;
use crate::stand_in::cluster_api::{part_of, reference};
use crate::wait::{until, within};

pub const WORK: &str = "work";
pub const AT_ONCE: usize = 20;
pub const PATIENCE: Duration = Duration::from_secs(900);
pub const BOOT_TIME: Duration = Duration::from_secs(1);
const QUIET: Duration = Duration::from_secs(3);

pub struct Stage {
    pub management: Plane,
    pub tenant: Plane,
    /// The namespace of the cluster `c`, and of its VMs.
    pub api: Api,
    pub booted: Moments,
    _stand_ins: [Task; 2],
}

/// A request of the program that is measured.
pub struct Request {
    pub verb: String,
    pub resource: String,
    pub path: String,
}

impl Request {
    pub fn is_write(&self) -> bool {
        !["get", "list"].contains(&self.verb.as_str()) && !self.resource.ends_with("reviews")
    }
}

impl Stage {
    pub async fn start() -> Result<Self> {
        let (management, tenant) = tokio::try_join!(audited("management"), audited("tenant"))?;
        management
            .install(&[&CLUSTER_API[..], &KUBEVIRT, &[RESOURCE_SET]].concat())
            .await?;
        management.namespace(PROVIDER_NAMESPACE).await?;
        for part in ["addons", "crd", "provider", "fleet"] {
            management
                .apply_kustomization(&format!("config/{part}"), PROVIDER_NAMESPACE)
                .await?;
        }
        management.api.create(NODE, HOST, json!({})).await?;
        let api = management.namespace(WORK).await?;
        run(management
            .kubectl(&format!("apply -n {WORK} -f"))
            .arg(sandbox::repository().join("config/ccm/rbac.yaml")))
        .await?;
        let booted = Moments::default();
        let (vms, nodes, times) = (api.clone(), tenant.api.clone(), booted.clone());
        let kubevirt = once_each(
            &api,
            VM,
            |_| true,
            usize::MAX,
            move |vm| boot(vms.clone(), nodes.clone(), times.clone(), vm),
        );
        let services = api.clone();
        let is_pending =
            |service: &Value| service["spec"]["type"] == "LoadBalancer" && ingress(service).is_empty();
        let allocator = once_each(&api, SERVICE, is_pending, usize::MAX, move |service| {
            let (api, ip) = (services.clone(), network::next_load_balancer_address());
            async move {
                api.patch_status(
                    SERVICE,
                    name(&service),
                    json!({ "loadBalancer": { "ingress": [{ "ip": ip }] } }),
                )
                .await
                .map(drop)
            }
        });
        Ok(Self {
            management,
            tenant,
            api,
            booted,
            _stand_ins: [kubevirt, allocator],
        })
    }

    /// Makes a Cluster as Cluster API has it once its control plane runs.
    pub async fn cluster(&self, name: &str, metadata: Value) -> Result<()> {
        let api = &self.api;
        let spec = json!({ "infrastructureRef": reference(KV_CLUSTER, name), "controlPlaneEndpoint": { "host": "api.test", "port": 6443 } });
        let cluster = api.create(CLUSTER, name, json!({ "spec": spec })).await?;
        api.create(
            KV_CLUSTER,
            name,
            json!({ "metadata": part_of(&cluster), "spec": {} }),
        )
        .await?;
        let kubeconfig = std::fs::read(unlimited(&self.tenant, "default").await?)?;
        api.create_secret(&format!("{name}-kubeconfig"), "value", kubeconfig)
            .await?;
        let progress = json!({ "infrastructureProvisioned": true, "controlPlaneInitialized": true });
        let reached = |kind| json!({ "type": kind, "status": "True", "reason": "Ready", "message": "", "lastTransitionTime": jiff::Timestamp::now() });
        let conditions = ["InfrastructureReady", "ControlPlaneInitialized"].map(reached);
        api.patch_status(
            CLUSTER,
            name,
            json!({ "initialization": progress, "conditions": conditions }),
        )
        .await?;
        api.patch(CLUSTER, name, json!({ "metadata": metadata }))
            .await
            .map(drop)
    }

    /// The path of a kubeconfig for an account of `config/`.
    pub async fn account(&self, namespace: &str, account: &str) -> Result<String> {
        sandbox::write(
            &format!("{}/{account}", self.management.name),
            self.management.kubeconfig_of(namespace, account).await?,
        )
    }

    /// Those to both API servers since the last call, less watches and leases.
    pub fn take_requests(&self) -> Result<Vec<Request>> {
        let mut requests = Vec::new();
        for plane in [&self.management, &self.tenant] {
            let path = format!("{STATE}/{}/audit.log", plane.name);
            let log = std::fs::read_to_string(&path)?;
            std::fs::write(path, "")?;
            for entry in log
                .lines()
                .filter_map(|line| serde_json::from_str::<Value>(line.trim_start_matches('\0')).ok())
            {
                let text = |value: &Value| crate::api::text(value).to_owned();
                requests.push(Request {
                    verb: text(&entry["verb"]),
                    resource: text(&entry["objectRef"]["resource"]),
                    path: text(&entry["requestURI"]),
                });
            }
        }
        Ok(requests)
    }

    /// Takes the requests until none has come for a while.
    pub async fn take_requests_until_quiet(&self) -> Result<Vec<Request>> {
        let (mut requests, start) = (self.take_requests()?, Instant::now());
        loop {
            tokio::time::sleep(QUIET).await;
            let more = self.take_requests()?;
            if more.is_empty() {
                return Ok(requests);
            }
            ensure!(start.elapsed() < PATIENCE, "the requests do not end");
            requests.extend(more);
        }
    }
}

async fn audited(role: &str) -> Result<Plane> {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    let name = format!("{role}-{}", NEXT.fetch_add(1, Ordering::Relaxed));
    let rules = json!([
        { "level": "None", "verbs": ["watch"] },
        { "level": "None", "resources": [{ "group": "coordination.k8s.io" }] },
        { "level": "Metadata", "userGroups": ["system:serviceaccounts"] },
    ]);
    let policy = json!({ "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": rules });
    let policy = sandbox::write(&format!("{name}/audit.json"), policy.to_string())?;
    let arguments = format!(
        "--audit-policy-file={policy} --audit-log-path={STATE}/{name}/audit.log --audit-log-maxsize=4096"
    );
    Plane::start_with(&name, SERVICE_RANGE, &arguments).await
}

/// The path of a kubeconfig for an account with every right, whose requests are logged.
pub async fn unlimited(plane: &Plane, namespace: &str) -> Result<String> {
    const ACCOUNT: &str = "unlimited";
    let api = plane.api.within(namespace);
    if api.find(SERVICE_ACCOUNT, ACCOUNT).await?.is_none() {
        api.create(SERVICE_ACCOUNT, ACCOUNT, json!({})).await?;
        let binding = format!(
            "create clusterrolebinding {namespace} --clusterrole=cluster-admin --serviceaccount={namespace}:{ACCOUNT}"
        );
        run(&mut plane.kubectl(&binding)).await?;
    }
    sandbox::write(
        &format!("{}/{namespace}-{ACCOUNT}", plane.name),
        plane.kubeconfig_of(namespace, ACCOUNT).await?,
    )
}

async fn boot(api: Api, nodes: Api, booted: Moments, vm: Value) -> Result<()> {
    let mut vmi = vm["spec"]["template"].clone();
    vmi["status"] = json!({ "phase": "Scheduling" });
    api.create(VMI, name(&vm), vmi).await?;
    api.patch_status(
        VM,
        name(&vm),
        json!({ "created": true, "printableStatus": "Starting" }),
    )
    .await?;
    tokio::time::sleep(BOOT_TIME).await;
    nodes
        .create(NODE, name(&vm), json!({ "status": readiness(true) }))
        .await?;
    booted.note(name(&vm));
    api.patch(VMI, name(&vm), json!({ "status": running() })).await?;
    api.patch_status(
        VM,
        name(&vm),
        json!({ "ready": true, "printableStatus": "Running" }),
    )
    .await
    .map(drop)
}

pub fn readiness(is_ready: bool) -> Value {
    json!({ "conditions": [{ "type": "Ready", "status": if is_ready { "True" } else { "False" } }] })
}

pub fn running() -> Value {
    let (ip, mut status) = (network::next_address(), readiness(true));
    (status["phase"], status["nodeName"]) = (json!("Running"), json!(HOST));
    status["interfaces"] =
        json!([{ "name": "default", "ipAddress": ip, "ipAddresses": [ip], "infoSource": "domain" }]);
    status
}

/// Does `work` for each number below `count`, a few at a time.
pub async fn many<T, F: Future<Output = Result<T>>>(count: usize, work: impl Fn(usize) -> F) -> Result<()> {
    stream::iter(0..count)
        .map(work)
        .buffer_unordered(AT_ONCE)
        .try_for_each(async |_| Ok(()))
        .await
}

pub fn changes(api: &Api, kind: Kind) -> impl Stream<Item = Value> + use<> {
    let (group, version) = kind.group_and_version();
    let resource =
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, kind.name), &kind.plural());
    let watched: kube::Api<DynamicObject> = match api.namespace.as_str() {
        "" => kube::Api::all_with(api.client.clone(), &resource),
        namespace => kube::Api::namespaced_with(api.client.clone(), namespace, &resource),
    };
    watcher(watched, watcher::Config::default())
        .default_backoff()
        .applied_objects()
        .filter_map(async |object| {
            let DynamicObject {
                mut metadata,
                mut data,
                ..
            } = object.ok()?;
            metadata.managed_fields = None;
            data["metadata"] = json!(metadata);
            Some(data)
        })
}

/// Does `work` once for each object, as soon as it `qualifies`.
pub fn once_each<F: Future<Output = Result<()>> + Send>(
    api: &Api,
    kind: Kind,
    qualifies: fn(&Value) -> bool,
    at_once: usize,
    work: impl Fn(Value) -> F + Send + Sync + 'static,
) -> Task {
    let (changes, seen) = (changes(api, kind), Moments::default());
    Task::new(tokio::spawn(async move {
        let fresh =
            pin!(changes.filter(|object| std::future::ready(qualifies(object) && seen.note(name(object)))));
        let attempt = |object| work(object);
        let outcomes = fresh.map(attempt).buffer_unordered(at_once);
        outcomes
            .for_each(|object| {
                object.unwrap_or_else(|error| eprintln!("{}: {error:#}", kind.name));
                std::future::ready(())
            })
            .await
    }))
}

/// When each of some objects first came into a state.
#[derive(Clone, Default)]
pub struct Moments(Arc<Mutex<HashMap<String, Instant>>>);

impl Moments {
    pub fn watch(api: &Api, kind: Kind, holds: fn(&Value) -> bool) -> (Self, Task) {
        let moments = Self::default();
        let noted = moments.clone();
        (
            moments,
            once_each(api, kind, holds, 1, move |object| {
                std::future::ready(Ok(_ = noted.note(name(&object))))
            }),
        )
    }

    /// Returns whether it is news.
    fn note(&self, name: &str) -> bool {
        let mut all = self.0.lock();
        !all.contains_key(name) && all.insert(name.into(), Instant::now()).is_none()
    }

    pub async fn of(&self, name: &str) -> Result<Instant> {
        within(PATIENCE, async || {
            self.0
                .lock()
                .get(name)
                .copied()
                .ok_or(anyhow::anyhow!("{name} has not got there"))
        })
        .await
    }

    /// The moment of the last of `prefix-0` and its successors.
    pub async fn of_all(&self, prefix: &str, count: usize) -> Result<Instant> {
        let mut last = self.of(&format!("{prefix}-0")).await?;
        for index in 1..count {
            last = last.max(self.of(&format!("{prefix}-{index}")).await?);
        }
        Ok(last)
    }
}

pub async fn until_started(program: &Daemon) -> Result<()> {
    until("the program to start", || program.log().contains("started")).await
}
