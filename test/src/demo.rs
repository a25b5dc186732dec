//! The main job, step by step, in the light lab.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::api::{Api, CLUSTER_NAME, decode, ingress, is_ready, items, name, text};
use crate::kinds::*;
use crate::management::{HOST, Management};
use crate::plane::{Plane, kubectl};
use crate::process::run as output;
use crate::stand_in::{cluster_api, light_guest::LightGuests, pods};
use crate::wait::eventually;
use crate::{manifest, network, sandbox};

const VARIABLES: [(&str, &str); 9] = [
    ("CLUSTER_NAME", "demo"),
    ("NAMESPACE", "demo"),
    ("KUBERNETES_VERSION", "v1.34.3"),
    ("CONTROL_PLANE_MACHINE_COUNT", "1"),
    ("WORKER_MACHINE_COUNT", "2"),
    ("NODE_VM_IMAGE_TEMPLATE", "localhost/lab/node"),
    ("CRI_PATH", "unix:///run/containerd/containerd.sock"),
    ("ROOT_VOLUME_SIZE", "20Gi"),
    ("STORAGE_CLASS_NAME", "lab"),
];

/// Prints a step's title, then its time and the detail that it returns.
pub async fn step<T>(title: &str, work: impl Future<Output = Result<(T, String)>>) -> Result<T> {
    print!("{title:.<74}");
    std::io::stdout().flush()?;
    let start = Instant::now();
    let (value, detail) = work.await.with_context(|| title.trim().to_owned())?;
    println!(" {:5.1} s", start.elapsed().as_secs_f32());
    detail.lines().for_each(|line| println!("    {line}"));
    Ok(value)
}

pub async fn run(manifest: Option<PathBuf>, keep: bool) -> Result<()> {
    let path =
        manifest.unwrap_or_else(|| sandbox::repository().join("templates/cluster-template-lb-kccm.yaml"));
    let template =
        std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let fixed =
        |wanted: &str| VARIABLES.iter().find(|(name, _)| *name == wanted).map(|(_, value)| value.to_string());
    let objects =
        manifest::at_v1beta2(&manifest::render(&template, |name| fixed(name).or(std::env::var(name).ok()))?)?;
    let of_kind =
        |kind: Kind| items(&objects["items"]).iter().filter(move |object| object["kind"] == kind.name);
    let cluster = of_kind(CLUSTER).next().context("the manifest has no Cluster")?;
    let (namespace, cluster) =
        (cluster["metadata"]["namespace"].as_str().unwrap_or("default"), name(cluster));
    let pools = of_kind(CONTROL_PLANE).chain(of_kind(MACHINE_DEPLOYMENT));
    let machines: u64 = pools.map(|pool| pool["spec"]["replicas"].as_u64().unwrap_or(1)).sum();

    println!("Real: etcd, API servers, controller managers, kube-proxies, kubectl and capkv.");
    println!("Stand-ins: KubeVirt, Cluster API, kubelets, cert-manager and the address allocator.\n");
    let start = Instant::now();
    let (management, _running) = step("Start two control planes and the provider ", async {
        let mut tenant = Plane::start("tenant").await?;
        tenant.start_controllers()?;
        let management = Management::start(Some(Arc::new(LightGuests::of(&tenant)))).await?;
        let proxy = network::kube_proxy(None, HOST, &management.plane.kubeconfig)?;
        let tenant = Arc::new(tenant);
        let stand_ins = [pods::start(&tenant), cluster_api::start(&management.plane.api, tenant)];
        Ok(((management, (proxy, stand_ins)), String::new()))
    })
    .await?;
    let (plane, api) = (&management.plane, management.plane.api.within(namespace));

    let file = path.file_name().unwrap_or_default().display();
    step(&format!("Apply {file} "), async {
        plane.api.ensure(NAMESPACE, namespace, Value::Null).await?;
        plane.apply(&objects.to_string()).await?;
        Ok(((), String::new()))
    })
    .await?;
    step("Wait for the API endpoint and the VMs ", async {
        until_ready(&api, KV_MACHINE, machines).await?;
        Ok((
            (),
            output(&mut plane.kubectl(&format!("get -n {namespace} kubevirtclusters,kubevirtmachines")))
                .await?,
        ))
    })
    .await?;
    let secret = api.get(SECRET, &format!("{cluster}-kubeconfig")).await?;
    let tenant = Tenant::new(cluster, &decode(&secret["data"]["value"])?)?;
    step("Wait for the tenant's Nodes ", async { Ok(((), tenant.until_nodes(machines).await?)) }).await?;
    let address = tenant.expose(&api, "--image=localhost/lab/web").await?;

    if keep {
        explain_kept_lab(namespace, &tenant, &address);
        sandbox::keep().await;
        return Ok(());
    }
    delete_cluster(plane, &api, cluster).await?;
    println!("\nDone in {:.1} s.", start.elapsed().as_secs_f32());
    Ok(())
}

/// A tenant cluster, reached as its users reach it: through the published endpoint.
pub struct Tenant {
    pub api: Api,
    pub kubeconfig: String,
}

impl Tenant {
    pub fn new(name: &str, kubeconfig: &[u8]) -> Result<Self> {
        let path = sandbox::write(&format!("clusters/{name}"), kubeconfig)?;
        let config = kube::Config::try_from(kube::config::Kubeconfig::read_from(&path)?)?;
        Ok(Self { api: Api { client: config.try_into()?, namespace: String::new() }, kubeconfig: path })
    }

    pub async fn kubectl(&self, arguments: &str) -> Result<String> {
        output(&mut kubectl(&self.kubeconfig, arguments)).await
    }

    /// Waits for Nodes that are ready and initialised, and returns a table of them.
    pub async fn until_nodes(&self, count: u64) -> Result<String> {
        for node in until_ready(&self.api, NODE, count).await? {
            let waits = |taint: &Value| text(&taint["key"]).ends_with("/uninitialized");
            let done = |it: &Value| {
                it["spec"]["providerID"].is_string() && !items(&it["spec"]["taints"]).iter().any(waits)
            };
            self.api.until(NODE, name(&node), done).await?;
        }
        let columns = "NAME:.metadata.name,PROVIDER-ID:.spec.providerID,ADDRESS:.status.addresses[0].address";
        self.kubectl(&format!("get nodes -o custom-columns={columns}")).await
    }

    /// Runs a web server, exposes it, calls it, and returns its address. `infra` is where mirrors appear.
    pub async fn expose(&self, infra: &Api, deployment_options: &str) -> Result<String> {
        let default = self.api.within("default");
        let address = step("In the tenant: kubectl expose deployment web --type=LoadBalancer ", async {
            self.kubectl(&format!("create deployment web {deployment_options}")).await?;
            self.kubectl("expose deployment web --type=LoadBalancer --port=80 --target-port=8080").await?;
            let service = default.until(SERVICE, "web", |it| !ingress(it).is_empty()).await?;
            Ok((ingress(&service).to_owned(), self.kubectl("get service web").await?))
        })
        .await?;
        let url = format!("http://{address}/");
        step(&format!("GET {url} "), async {
            let answer = eventually(|| network::get(&url)).await?;
            let pods = default.list(POD, "app=web").await?;
            ensure!(
                pods.iter().any(|pod| answer.contains(name(pod))),
                "no Pod of the tenant gave the answer {answer}"
            );
            Ok(((), format!("{}\n{answer}", route(infra, &address).await?)))
        })
        .await?;
        Ok(address)
    }
}

/// Where the infra cluster sends traffic for an address.
async fn route(infra: &Api, address: &str) -> Result<String> {
    let services = infra.list(SERVICE, "").await?;
    let mirror =
        name(services.iter().find(|it| ingress(it) == address).context("no mirror has the address")?);
    let mut node_ports = Vec::new();
    for slice in infra.list(SLICE, &format!("kubernetes.io/service-name={mirror}")).await? {
        let port = &slice["ports"][0]["port"];
        node_ports.extend(
            items(&slice["endpoints"]).iter().map(|it| format!("{}:{port}", text(&it["addresses"][0]))),
        );
    }
    Ok(format!(
        "{address}:80 -> management kube-proxy -> {} -> tenant kube-proxy -> Pod",
        node_ports.join(" or ")
    ))
}

async fn until_ready(api: &Api, kind: Kind, count: u64) -> Result<Vec<Value>> {
    eventually(|| async {
        let objects = api.list(kind, "").await?;
        if let Some(waiting) = objects.iter().find(|object| !is_ready(object)) {
            anyhow::bail!(
                "{} {} is not ready: {}",
                kind.name,
                name(waiting),
                crate::api::condition(waiting, "Ready")
            );
        }
        ensure!(objects.len() as u64 == count, "there are {} of {count} {}", objects.len(), kind.plural());
        Ok(objects)
    })
    .await
}

/// Deletes the Cluster, and checks that nothing made for it is left in `api`'s namespace.
pub async fn delete_cluster(plane: &Plane, api: &Api, cluster: &str) -> Result<()> {
    step(&format!("kubectl delete cluster {cluster} "), async {
        output(&mut plane.kubectl(&format!("delete -n {} cluster {cluster} --timeout=5m", api.namespace)))
            .await?;
        Ok(((), String::new()))
    })
    .await?;
    step("Check that nothing is left ", async {
        let ours = [
            KV_CLUSTER,
            KV_MACHINE,
            KV_MACHINE_TEMPLATE,
            VM,
            VMI,
            SECRET,
            SERVICE,
            SLICE,
            DEPLOYMENT,
            POD,
            ROLE,
            ROLE_BINDING,
        ];
        until_none(api, &ours, "").await?;
        until_none(api, &[CONFIG_MAP, SERVICE_ACCOUNT], CLUSTER_NAME).await?;
        Ok(((), "No machine, VM, Secret, Service, mirror, EndpointSlice or CCM object".into()))
    })
    .await
}

pub async fn until_none(api: &Api, kinds: &[Kind], labels: &str) -> Result<()> {
    for kind in kinds {
        eventually(|| async {
            let left = api.list(*kind, labels).await?;
            ensure!(
                left.is_empty(),
                "{} left: {:?}",
                kind.plural(),
                left.iter().map(name).collect::<Vec<_>>()
            );
            Ok(())
        })
        .await?;
    }
    Ok(())
}

pub fn explain_kept_lab(namespace: &str, tenant: &Tenant, address: &str) {
    let door = sandbox::DOOR;
    println!("\nThe lab is still up. {door} runs a command inside it:\n");
    println!("  {door} kubectl get -n {namespace} kubevirtmachines,virtualmachines,services");
    println!("  {door} kubectl --kubeconfig {} get nodes,services", tenant.kubeconfig);
    println!("  {door} curl http://{address}/");
    println!("  {door} ls {}\n\nEnd it with: rm {door}", sandbox::LOGS);
}
