//! Builds a cluster's add-ons from the manifests in `config/`, which are read at build time. No I/O.

use std::sync::LazyLock;

use capkv_api::addons::{Addons, Autoscaler, Network};
use capkv_api::capi::Cluster;
use capkv_api::meta::{Meta, Opaque};
use capkv_api::names::{self, label};
use ipnet::Ipv4Net;
use serde_json::{Value, json};

use crate::images::Images;

const TUNNEL_PORT: i32 = 9879;
const INFRA_KUBECONFIG: &str = "/etc/infra/kubeconfig";
/// With these a cluster's author could aim a program at another place than the provider has checked.
const RESERVED_KEYS: [&str; 4] = ["failureDomains", "kubeconfig", "namespace", "namespaceFile"];

/// The objects of some files. A test shows that each parses.
macro_rules! shipped {
    ($($file:literal),+) => {{
        static OBJECTS: LazyLock<Vec<Value>> = LazyLock::new(|| {
            let files = [$(include_str!(concat!("../../../../../config/", $file))),+];
            files.into_iter().flat_map(serde_saphyr::from_multiple::<Value>).flatten().collect()
        });
        OBJECTS.clone()
    }};
}

/// What the add-ons are built for.
pub struct Setting<'a> {
    pub cluster: &'a Cluster,
    /// A Secret in the cluster's own namespace.
    pub infra_secret: Option<&'a str>,
    pub infra_namespace: &'a str,
    pub images: &'a Images,
}

/// Their metadata has only a name. The error says what is wrong.
pub fn build(addons: &Addons, setting: &Setting) -> Result<Vec<Value>, String> {
    let (mut objects, mut in_tenant) = (Vec::new(), Vec::new());
    if let Some(config) = &addons.cloud_controller {
        objects.extend(cloud_controller(config, setting)?);
    }
    if let Some(network) = &addons.network {
        in_tenant.extend(flannel(network, setting)?);
    }
    if let Some(config) = &addons.storage {
        objects.extend(storage_controller(config, setting)?);
        let mut node_part = redirected(shipped!("csi-node/rbac.yaml", "csi-node/driver.yaml"), setting)?;
        pod_of(&mut node_part)?["spec"]["containers"][0]["image"] =
            image(&setting.images.csi, "--csi-image")?;
        in_tenant.extend(node_part);
    }
    if let Some(settings) = &addons.autoscaler {
        objects.extend(autoscaler(settings, setting)?);
    }
    if !in_tenant.is_empty() {
        objects.extend(resource_set(&in_tenant, setting.cluster)?);
    }
    Ok(objects)
}

fn cloud_controller(config: &Opaque, setting: &Setting) -> Result<Vec<Value>, String> {
    let mut config = checked(config, "cloudController")?;
    config["namespace"] = json!(setting.infra_namespace);
    if setting.infra_secret.is_some() {
        config["kubeconfig"] = json!(INFRA_KUBECONFIG);
    }
    // Zones need the right to get the infra cluster's Nodes, which a RoleBinding cannot give.
    if config["instancesV2"].is_null() {
        config["instancesV2"] = json!({});
    }
    if let Some(instances) = config["instancesV2"].as_object_mut() {
        instances.entry("zoneAndRegionEnabled").or_insert(json!(false));
    }
    let mut objects = shipped!("ccm/deployment.yaml");
    let container = &mut pod_of(&mut objects)?["spec"]["containers"][0];
    container["image"] = image(&setting.images.capkv, "--image")?;
    container["args"][0] = json!(format!("--cluster-name={}", setting.cluster.name()));
    objects[0]["data"]["cloud-config"] = json!(config.to_string());
    infra_controller("ccm", objects, setting)
}

fn storage_controller(config: &Opaque, setting: &Setting) -> Result<Vec<Value>, String> {
    let mut objects = redirected(shipped!("csi/deployment.yaml"), setting)?;
    let container = &mut pod_of(&mut objects)?["spec"]["containers"][0];
    container["image"] = image(&setting.images.capkv, "--image")?;
    let arguments = &mut container["args"];
    arguments[0] = json!(format!(
        "--infra-cluster-labels={}={}",
        label::CLUSTER_NAME,
        setting.cluster.name()
    ));
    push(
        arguments,
        json!(format!("--infra-cluster-namespace={}", setting.infra_namespace)),
    );
    if setting.infra_secret.is_some() {
        push(
            arguments,
            json!(format!("--infra-cluster-kubeconfig={INFRA_KUBECONFIG}")),
        );
    }
    objects[0]["data"]["config"] = json!(checked(config, "storage")?.to_string());
    infra_controller("csi", objects, setting)
}

fn autoscaler(Autoscaler { version }: &Autoscaler, setting: &Setting) -> Result<Vec<Value>, String> {
    let (mut objects, cluster) = (shipped!("autoscaler/deployment.yaml"), setting.cluster);
    let container = &mut pod_of(&mut objects)?["spec"]["containers"][0];
    container["image"] = json!(format!(
        "{}:{version}",
        setting.images.redirected(&setting.images.autoscaler)
    ));
    let groups = format!(
        "clusterapi:namespace={},clusterName={}",
        cluster.ns(),
        cluster.name()
    );
    container["args"][3] = json!(format!("--node-group-auto-discovery={groups}"));
    let mut objects = of_cluster("autoscaler", objects, cluster)?;
    objects.push(binding("autoscaler", cluster));
    Ok(objects)
}

/// Gives a program the infra Secret or, if there is none, its role in the cluster's own namespace.
fn infra_controller(part: &str, objects: Vec<Value>, setting: &Setting) -> Result<Vec<Value>, String> {
    let mut objects = of_cluster(part, objects, setting.cluster)?;
    let Some(secret) = setting.infra_secret else {
        objects.push(binding(part, setting.cluster));
        return Ok(objects);
    };
    let pod = &mut pod_of(&mut objects)?["spec"];
    push(
        &mut pod["volumes"],
        json!({ "name": "infra", "secret": { "secretName": secret } }),
    );
    let mount = json!({ "name": "infra", "mountPath": "/etc/infra", "readOnly": true });
    push(&mut pod["containers"][0]["volumeMounts"], mount);
    Ok(objects)
}

/// Names a Deployment and its ConfigMap after the cluster, gives it the tenant's kubeconfig, and adds its account.
fn of_cluster(part: &str, mut objects: Vec<Value>, cluster: &Cluster) -> Result<Vec<Value>, String> {
    let name = format!("{}-{part}", cluster.name());
    let pod = pod_of(&mut objects)?;
    pod["metadata"]["labels"][label::CLUSTER_NAME] = json!(cluster.name());
    pod["spec"]["serviceAccountName"] = json!(name);
    pod["spec"]["priorityClassName"] = json!("capk-controllers");
    for volume in pod["spec"]["volumes"].as_array_mut().into_iter().flatten() {
        if volume["name"] == "kubeconfig" {
            volume["secret"]["secretName"] = json!(names::kubeconfig_secret(cluster.name()));
        } else if volume["configMap"].is_object() {
            volume["configMap"]["name"] = json!(name);
        }
    }
    objects.push(json!({ "apiVersion": "v1", "kind": "ServiceAccount" }));
    for object in &mut objects {
        object["metadata"] = json!({ "name": name });
        if let Some(selector) = object.pointer_mut("/spec/selector/matchLabels") {
            selector[label::CLUSTER_NAME] = json!(cluster.name());
        }
    }
    Ok(objects)
}

/// To a ClusterRole of `config/addons`.
fn binding(part: &str, cluster: &Cluster) -> Value {
    let name = format!("{}-{part}", cluster.name());
    json!({
        "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "RoleBinding", "metadata": { "name": name },
        "roleRef": { "apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": format!("capk-addon-{part}") },
        "subjects": [{ "kind": "ServiceAccount", "name": name }],
    })
}

fn flannel(network: &Network, setting: &Setting) -> Result<Vec<Value>, String> {
    let ranges = &setting.cluster.spec.cluster_network.pods.cidr_blocks;
    let range = ranges.iter().find_map(|range| range.parse::<Ipv4Net>().ok());
    let range = range.ok_or("network needs an IPv4 range in the Cluster's clusterNetwork.pods")?;
    let mut backend = json!({ "Type": "vxlan", "Port": network.port.unwrap_or(TUNNEL_PORT) });
    if let Some(mtu) = network.mtu {
        backend["MTU"] = json!(mtu);
    }
    let mut objects = redirected(shipped!("network/flannel.yaml"), setting)?;
    let pod = pod_of(&mut objects)?;
    let settings = json!({ "Network": range.trunc().to_string(), "Backend": backend });
    pod["metadata"]["annotations"]["settings"] = json!(settings.to_string());
    if let Some(image) = &network.image {
        pod["spec"]["containers"][0]["image"] = json!(image);
    }
    Ok(objects)
}

/// Has Cluster API apply these objects in the tenant, and again when they change.
fn resource_set(objects: &[Value], cluster: &Cluster) -> Result<[Value; 2], String> {
    if cluster.label(label::CLUSTER_NAME) != Some(cluster.name()) {
        return Err(format!(
            "network and storage need the label {}={} on the Cluster",
            label::CLUSTER_NAME,
            cluster.name()
        ));
    }
    let name = format!("{}-addons", cluster.name());
    let spec = json!({
        "strategy": "Reconcile",
        "clusterSelector": { "matchLabels": { label::CLUSTER_NAME: cluster.name() } },
        "resources": [{ "kind": "ConfigMap", "name": name }],
    });
    let data = json!({ "objects": json!(objects).to_string() });
    Ok([
        json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": { "name": name }, "data": data }),
        json!({ "apiVersion": "addons.cluster.x-k8s.io/v1beta2", "kind": "ClusterResourceSet", "metadata": { "name": name }, "spec": spec }),
    ])
}

fn checked(config: &Opaque, field: &str) -> Result<Value, String> {
    let config = config.to_object();
    match RESERVED_KEYS.into_iter().find(|key| config.contains_key(*key)) {
        Some(key) => Err(format!("{field} may not have the key {key}")),
        None => Ok(config.into()),
    }
}

fn image(stated: &Option<String>, flag: &str) -> Result<Value, String> {
    stated
        .as_deref()
        .map(Into::into)
        .ok_or(format!("the provider runs without {flag}"))
}

/// Has every container come from the operator's repository, if there is one.
fn redirected(mut objects: Vec<Value>, setting: &Setting) -> Result<Vec<Value>, String> {
    let containers = pod_of(&mut objects)?["spec"]["containers"].as_array_mut();
    for container in containers.into_iter().flatten() {
        let image = setting
            .images
            .redirected(container["image"].as_str().unwrap_or_default());
        container["image"] = json!(image);
    }
    Ok(objects)
}

/// The Pod template of the one workload among some objects.
fn pod_of(objects: &mut [Value]) -> Result<&mut Value, String> {
    let found = objects
        .iter_mut()
        .find_map(|object| object.pointer_mut("/spec/template"));
    found.ok_or_else(|| "this build lacks a manifest".into())
}

fn push(list: &mut Value, item: Value) {
    if let Some(list) = list.as_array_mut() {
        list.push(item);
    }
}
