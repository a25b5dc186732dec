//! The real clusterctl, with local repositories of Cluster API and of our release.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tokio::process::Command;
use tokio::sync::OnceCell;

use crate::api::{Api, CLUSTER_NAME, condition, is_deleting, name};
use crate::kinds::{CERT_MANAGER, CLUSTER, DEPLOYMENT, KUBEVIRT, Kind, MACHINE, SERVICE};
use crate::management::{Management, PROVIDER_NAMESPACE};
use crate::metallb;
use crate::plane::Plane;
use crate::process::{command, run};
use crate::sandbox::{self, STATE};
use crate::stand_in::full_guest::kubernetes_version;
use crate::stand_in::kubevirt::Hypervisor;
use crate::tenant::Tenant;
use crate::wait::within;

/// Where `make release` puts each version's folder; here, outside the checkout.
pub const RELEASES: &str = "/run/lab/releases";
/// For nodes to boot and join, one after another, on a busy machine.
pub const LONG_PATIENCE: Duration = Duration::from_secs(480);

/// A file of `CAPI_BIN`, or of what `hack/full-lab.sh` builds in its place.
pub fn program(name: &str) -> PathBuf {
    sandbox::folder("CAPI_BIN", ".tools/cluster-api").join(name)
}

pub async fn clusterctl(plane: &Plane, arguments: &str) -> Result<Command> {
    static CONFIG: OnceCell<String> = OnceCell::const_new();
    let mut clusterctl = command(program("clusterctl"), arguments);
    clusterctl
        .arg("--config")
        .arg(CONFIG.get_or_try_init(configure).await?);
    // The user's own variables would override the templates' defaults.
    clusterctl
        .env_clear()
        .env("HOME", STATE)
        .env("KUBECONFIG", &plane.kubeconfig);
    Ok(clusterctl)
}

/// A configuration with only the repositories of Cluster API and of our release, which is made on the first call.
pub async fn repositories() -> Result<Value> {
    static CONFIG: OnceCell<Value> = OnceCell::const_new();
    CONFIG.get_or_try_init(publish).await.cloned()
}

async fn publish() -> Result<Value> {
    let printed =
        run(command(sandbox::repository().join("hack/release.sh"), "").env("DIST", RELEASES)).await?;
    let mut config: Value = serde_saphyr::from_str(&printed)?;
    let metadata = std::fs::read_to_string(program("metadata.yaml")).context("run hack/full-lab.sh")?;
    let series = serde_saphyr::from_str::<Value>(&metadata)?["releaseSeries"][0].take();
    for (name, kind, folder, file) in [
        (
            "cluster-api",
            "CoreProvider",
            "cluster-api",
            "core-components.yaml",
        ),
        (
            "kubeadm",
            "BootstrapProvider",
            "bootstrap-kubeadm",
            "bootstrap-components.yaml",
        ),
        (
            "kubeadm",
            "ControlPlaneProvider",
            "control-plane-kubeadm",
            "control-plane-components.yaml",
        ),
    ] {
        let folder = format!("releases/{folder}/v{}.{}.0", series["major"], series["minor"]);
        sandbox::write(&format!("{folder}/metadata.yaml"), &metadata)?;
        let url = sandbox::write(
            &format!("{folder}/{file}"),
            std::fs::read(program(file)).context(file)?,
        )?;
        let providers = config["providers"]
            .as_array_mut()
            .context("the release printed no entry")?;
        providers.push(json!({ "name": name, "type": kind, "url": url }));
    }
    config["CLUSTERCTL_DISABLE_VERSIONCHECK"] = json!("true");
    Ok(config)
}

async fn configure() -> Result<String> {
    let mut config = repositories().await?;
    for (variable, value) in [
        ("CLUSTER_TOPOLOGY", "true"),
        ("EXP_KUBEADM_BOOTSTRAP_FORMAT_IGNITION", "true"),
        ("KUBERNETES_VERSION", &kubernetes_version().await?),
        ("NODE_VM_IMAGE_TEMPLATE", "localhost/lab/node"),
    ] {
        config[variable] = json!(value);
    }
    sandbox::write("clusterctl.yaml", config.to_string())
}

/// A cluster for `clusterctl init`, with these kinds.
pub async fn cluster(name: &str, kinds: &[Kind]) -> Result<Management> {
    Management::run_pods(Management::plane(name, &[kinds, &CERT_MANAGER]).await?)
}

/// A cluster that runs VMs with this hypervisor, and gets load-balancer addresses from MetalLB.
pub async fn infra_cluster(name: &str, hypervisor: Option<Arc<dyn Hypervisor>>) -> Result<Management> {
    let mut management = cluster(name, &KUBEVIRT).await?;
    management.run_only_vms(hypervisor);
    metallb::install(&management.plane).await?;
    Ok(management)
}

/// Runs `clusterctl init`, and returns a table of what it installed.
pub async fn init(plane: &Plane, infrastructure: &str) -> Result<String> {
    run(&mut clusterctl(plane, &format!("init --infrastructure {infrastructure}")).await?).await?;
    run(&mut plane.kubectl("get providers --all-namespaces")).await
}

/// Lets Cluster API find the provider's hooks by their Service's name, since the labs' clusters have no DNS.
pub async fn resolve_hooks(plane: &Plane) -> Result<()> {
    let service = plane
        .api
        .within(PROVIDER_NAMESPACE)
        .get(SERVICE, "capk-webhook-service")
        .await?;
    let hostname = format!("{}.{PROVIDER_NAMESPACE}.svc", name(&service));
    let aliases = json!([{ "ip": service["spec"]["clusterIP"], "hostnames": [hostname] }]);
    let patch = json!({ "spec": { "template": { "spec": { "hostAliases": aliases } } } });
    for caller in ["capi", "capi-kubeadm-control-plane"] {
        let api = plane.api.within(&format!("{caller}-system"));
        api.patch(DEPLOYMENT, &format!("{caller}-controller-manager"), patch.clone())
            .await?;
    }
    Ok(())
}

/// Waits until every Deployment is available, `except` the one of this name.
pub async fn until_serving(plane: &Plane, except: &str) -> Result<()> {
    within(LONG_PATIENCE, || async {
        for deployment in plane
            .api
            .list(DEPLOYMENT, "")
            .await?
            .iter()
            .filter(|deployment| name(deployment) != except)
        {
            ensure!(
                deployment["status"]["availableReplicas"] == 1,
                "{} is not available",
                name(deployment)
            );
        }
        Ok(())
    })
    .await
}

/// The output of `clusterctl generate cluster`.
pub async fn generate(
    plane: &Plane,
    api: &Api,
    arguments: &str,
    variables: &[(&str, &str)],
) -> Result<String> {
    let arguments = format!(
        "generate cluster --target-namespace {} {arguments}",
        api.namespace
    );
    run(clusterctl(plane, &arguments)
        .await?
        .envs(variables.iter().copied()))
    .await
}

/// Waits until the cluster has `count` Machines, each Running with a Node, and none of them among `gone`.
pub async fn until_machines(api: &Api, cluster: &str, count: usize, gone: &[Value]) -> Result<Vec<Value>> {
    within(LONG_PATIENCE, || async {
        let machines = api.list(MACHINE, &format!("{CLUSTER_NAME}={cluster}")).await?;
        for machine in &machines {
            let (status, ready) = (&machine["status"], condition(machine, "Ready"));
            ensure!(
                !is_deleting(machine) && gone.iter().all(|old| name(old) != name(machine)),
                "{} remains",
                name(machine)
            );
            if status["phase"] != "Running" || status["nodeRef"].is_null() || ready["status"] != "True" {
                bail!("{} is {}: {}", name(machine), status["phase"], ready["message"]);
            }
        }
        ensure!(
            machines.len() == count,
            "there are {} of {count} Machines",
            machines.len()
        );
        let available = condition(&api.get(CLUSTER, cluster).await?, "Available").clone();
        ensure!(
            available["status"] == "True",
            "the Cluster is not available: {}",
            available["message"]
        );
        Ok(machines)
    })
    .await
}

pub async fn tenant(plane: &Plane, api: &Api, cluster: &str) -> Result<Tenant> {
    let arguments = format!("get kubeconfig {cluster} --namespace {}", api.namespace);
    Tenant::new(
        cluster,
        run(&mut clusterctl(plane, &arguments).await?).await?.as_bytes(),
    )
}
