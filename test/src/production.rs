//! What the tests of the `production` flavor share.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::api::{Api, is_ready, items, merged, name, text};
use crate::clusterctl::{self, LONG_PATIENCE};
use crate::csi::lacks_sidecars;
use crate::kinds::{CLUSTER, DATA_VOLUME, POD};
use crate::plane::{Plane, kubectl};
use crate::process::run;
use crate::sandbox;
use crate::stand_in::pods::WEB_IMAGE;
use crate::tenant::Tenant;
use crate::wait::{eventually, within};

/// Selects the DataVolumes of the image cache.
pub const CACHED_IMAGE: &str = "capk.cluster.x-k8s.io/image-cache";

pub fn flanneld() -> Option<PathBuf> {
    std::env::var_os("FLANNEL_BIN").map(|_| sandbox::folder("FLANNEL_BIN", "").join("flanneld"))
}

/// For `needs` in a list of tests.
pub fn lacks_programs() -> Option<&'static str> {
    lacks_sidecars().or(flanneld().is_none().then_some("needs FLANNEL_BIN"))
}

/// Applies the flavor, with these variables of the ClusterClass beside its own. By default the version is the image's tag.
pub async fn apply(
    plane: &Plane,
    api: &Api,
    cluster: &str,
    environment: &[(&str, &str)],
    variables: Value,
) -> Result<()> {
    let environment = [&[("KUBERNETES_VERSION", "")], environment].concat();
    let manifest = clusterctl::generate(
        plane,
        api,
        &format!("{cluster} --flavor production"),
        &environment,
    )
    .await?;
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&manifest)?;
    for object in objects.iter_mut().filter(|object| object["kind"] == CLUSTER.name) {
        object["spec"]["topology"]["variables"] = with_variables(object, &variables);
    }
    plane
        .apply(&json!({ "apiVersion": "v1", "kind": "List", "items": objects }).to_string())
        .await
        .map(drop)
}

/// Sets variables of a Cluster, and leaves its others.
pub async fn set_variables(api: &Api, cluster: &str, variables: Value) -> Result<()> {
    let all = with_variables(&api.get(CLUSTER, cluster).await?, &variables);
    api.patch(
        CLUSTER,
        cluster,
        json!({ "spec": { "topology": { "variables": all } } }),
    )
    .await
    .map(drop)
}

/// The image stays first, as the flavor has it and the manual's patch expects.
fn with_variables(cluster: &Value, variables: &Value) -> Value {
    let stored = items(&cluster["spec"]["topology"]["variables"]).iter();
    let stored = stored
        .map(|variable| (text(&variable["name"]), variable["value"].clone()))
        .collect();
    let mut all = items(&as_variables(&merged(stored, variables.clone()))).to_vec();
    all.sort_by_key(|variable| variable["name"] != "image");
    all.into()
}

/// An object's fields, as Cluster API lists variables.
pub fn as_variables(object: &Value) -> Value {
    let fields = object.as_object().into_iter().flatten();
    fields
        .map(|(name, value)| json!({ "name": name, "value": value }))
        .collect()
}

/// Adds a pool of workers, with its own values of some variables.
pub async fn add_pool(api: &Api, cluster: &str, pool: &str, replicas: u32, variables: Value) -> Result<()> {
    let stored = api.get(CLUSTER, cluster).await?;
    let new = json!({ "class": "worker", "name": pool, "replicas": replicas, "variables": { "overrides": as_variables(&variables) } });
    let pools = [
        items(&stored["spec"]["topology"]["workers"]["machineDeployments"]),
        &[new],
    ]
    .concat();
    let patch = json!({ "spec": { "topology": { "workers": { "machineDeployments": pools } } } });
    api.patch(CLUSTER, cluster, patch).await.map(drop)
}

/// Waits until the cache holds one image, and every disk of a VM is a clone of it. Returns where that came from.
pub async fn until_one_import(infra: &Api) -> Result<String> {
    eventually(async || {
        let images = infra.list(DATA_VOLUME, CACHED_IMAGE).await?;
        let [image] = &images[..] else {
            anyhow::bail!("the cache holds {} images", images.len())
        };
        let disks = infra.list(DATA_VOLUME, "kubevirt.io/created-by").await?;
        let is_clone = |disk: &Value| {
            disk["spec"]["source"] == json!({ "pvc": { "namespace": infra.namespace, "name": name(image) } })
        };
        ensure!(
            !disks.is_empty() && disks.iter().all(is_clone),
            "not every disk is a clone"
        );
        Ok(text(&image["spec"]["source"]["registry"]["url"]).to_owned())
    })
    .await
}

/// Has a Pod on one Node call a Pod on another, by its address and by a Service's name. Returns the tunnel's settings.
pub async fn check_network(tenant: &Tenant, nodes: [&str; 2]) -> Result<String> {
    let api = tenant.api.within("default");
    for (pod, node) in ["client", "server"].into_iter().zip(nodes) {
        let spec = json!({ "containers": [{ "name": "a", "image": WEB_IMAGE }], "nodeName": node, "terminationGracePeriodSeconds": 1 });
        api.create(
            POD,
            pod,
            json!({ "metadata": { "labels": { "app": pod } }, "spec": spec }),
        )
        .await?;
    }
    tenant.kubectl("expose pod server --port=8080").await?;
    let address_of = async |pod| {
        let ready = within(LONG_PATIENCE, || api.until(POD, pod, is_ready)).await?;
        anyhow::Ok(text(&ready["status"]["podIP"]).to_owned())
    };
    let (client, server) = (address_of("client").await?, address_of("server").await?);
    for host in [&server, "server.default.svc.cluster.local"] {
        let script =
            format!(r"exec 3<>/dev/tcp/{host}/8080 && printf 'GET / HTTP/1.0\r\n\r\n' >&3 && cat <&3");
        let call =
            async || run(kubectl(&tenant.kubeconfig, "exec client -- timeout 20 bash -c").arg(&script)).await;
        let answer = eventually(call)
            .await
            .with_context(|| format!("calling {host}"))?;
        ensure!(
            answer.contains("Pod server") && answer.contains(&client),
            "{host} answered {client} with {answer}"
        );
    }
    let on_node = async |command: &str| {
        tenant
            .kubectl(&format!(
                "exec --namespace=kube-system daemonset/capkv-network -- {command}"
            ))
            .await
    };
    let links: Value = serde_json::from_str(&on_node("ip -json -details link").await?)?;
    let tunnel = items(&links)
        .iter()
        .find(|link| link["ifname"] == "flannel.1")
        .context("no tunnel")?;
    let carrier = items(&links)
        .iter()
        .find(|link| link["ifname"] == tunnel["linkinfo"]["info_data"]["link"])
        .context("no link under the tunnel")?;
    let (port, outer) = (
        &tunnel["linkinfo"]["info_data"]["port"],
        carrier["mtu"].as_u64().context("no MTU")?,
    );
    let inner: u64 = tenant
        .kubectl("exec client -- cat /sys/class/net/eth0/mtu")
        .await?
        .trim()
        .parse()?;
    ensure!(
        port == 9879 && inner == outer - 50,
        "port {port}, and an MTU of {inner} in {outer}"
    );
    tenant
        .kubectl("delete pod/client pod/server service/server")
        .await?;
    Ok(format!("VXLAN on port {port}, with an MTU of {inner} in {outer}"))
}
