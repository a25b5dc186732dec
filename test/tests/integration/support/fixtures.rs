//! The servers that tests share, and the objects that Cluster API would make.

use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Result, ensure};
use capkv_lab::api::{Api, CLUSTER_NAME, condition, is_ready, name, text};
pub use capkv_lab::api::{merged, uid};
use capkv_lab::kinds::*;
use capkv_lab::management::{Management, PROVIDER_NAMESPACE};
use capkv_lab::plane::{ADMIN_TOKEN, Plane};
use capkv_lab::process::{Daemon, command};
use capkv_lab::stand_in::cluster_api::{machine_spec, part_of, reference};
use capkv_lab::stand_in::kubevirt::steer::{self, Migration};
use capkv_lab::stand_in::{addresses, kubevirt};
use capkv_lab::wait::eventually;
use capkv_lab::{manifest, sandbox, vm_specs};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

pub const HOLD: &str = "lab.test/hold";
pub const USER_DATA: &str = "#cloud-config\nruncmd: [echo hush]\n";

/// Runs the provider as it is deployed, for every namespace.
pub async fn management() -> Result<&'static Plane> {
    static SHARED: OnceCell<Management> = OnceCell::const_new();
    Ok(&SHARED.get_or_try_init(|| Management::start(None)).await?.plane)
}

/// Has the provider's kinds and role, and leaves it to each test to run the program.
pub async fn unattended() -> Result<&'static Plane> {
    static SHARED: OnceCell<Plane> = OnceCell::const_new();
    let start = async || {
        let (plane, stand_ins) = start_unattended("unattended").await?;
        std::mem::forget(stand_ins);
        Ok(plane)
    };
    SHARED.get_or_try_init(start).await
}

/// For a test that other tests' objects would disturb. The stand-ins run until they are dropped.
pub async fn start_unattended(name: &str) -> Result<(Plane, impl Sized + use<>)> {
    let mut plane = provider_plane(name, &[&CLUSTER_API, &KUBEVIRT, &[SNAPSHOT]]).await?;
    plane.start_controllers()?;
    let stand_ins = (kubevirt::start(&plane.api, None), addresses::start(&plane.api));
    Ok((plane, stand_ins))
}

/// A tenant with no controllers. Its Nodes are shared, so give machines [`unique`] names.
pub async fn join_tenant(api: &Api) -> Result<&'static Plane> {
    let tenant = shared_tenant().await?;
    api.create_secret(
        "c-kubeconfig",
        "value",
        tenant.kubeconfig_text(ADMIN_TOKEN, "default", None),
    )
    .await?;
    Ok(tenant)
}

pub async fn shared_tenant() -> Result<&'static Plane> {
    static SHARED: OnceCell<Plane> = OnceCell::const_new();
    SHARED.get_or_try_init(|| Plane::start("shared-tenant")).await
}

/// Makes a namespace in `plane` with the account of `config/infra`, and stores its credentials in `api`.
pub async fn lend_infra(plane: &Plane, api: &Api, secret: &str) -> Result<Api> {
    let infra = plane.namespace(&unique("vms")).await?;
    plane
        .apply_kustomization("config/infra", &infra.namespace)
        .await?;
    api.create_secret(
        secret,
        "kubeconfig",
        plane.kubeconfig_of(&infra.namespace, "capkv-infra").await?,
    )
    .await?;
    Ok(infra)
}

/// Applies an example cluster template, for a cluster named after the namespace.
pub async fn apply_example(plane: &Plane, api: &Api, path: &str, variables: &[(&str, &str)]) -> Result<()> {
    let usual = [
        ("CLUSTER_NAME", api.namespace.as_str()),
        ("NAMESPACE", &api.namespace),
        ("KUBERNETES_VERSION", "v1.34.3"),
        ("NODE_VM_IMAGE_TEMPLATE", "localhost/lab/node"),
        ("CAPKV_IMAGE", "localhost/capkv:dev"),
    ];
    plane
        .apply(&manifest::example(path, &[variables, &usual].concat()).await?)
        .await
        .map(drop)
}

/// A host for the VMs that select it. It is not Ready, so no Pod lands on it.
pub async fn add_host(plane: &Plane, labels: Value, taints: Value) -> Result<String> {
    let host = unique("host");
    plane
        .api
        .create(
            NODE,
            &host,
            json!({ "metadata": { "labels": labels }, "spec": { "taints": taints } }),
        )
        .await?;
    Ok(host)
}

pub async fn provider_plane(name: &str, kinds: &[&[Kind]]) -> Result<Plane> {
    let plane = Management::plane(name, kinds).await?;
    plane.namespace(PROVIDER_NAMESPACE).await?;
    plane.apply_kustomization("config/crd", "default").await?;
    plane
        .apply_kustomization("config/provider", PROVIDER_NAMESPACE)
        .await?;
    Ok(plane)
}

/// Starts a provider under its own ServiceAccount.
pub async fn provider(plane: &Plane, arguments: &str) -> Result<Daemon> {
    provider_with(plane, arguments, &[]).await
}

pub async fn provider_with(plane: &Plane, arguments: &str, environment: &[(&str, &str)]) -> Result<Daemon> {
    let arguments = provider_arguments(plane, arguments).await?;
    Daemon::start(
        &unique("provider"),
        command(sandbox::built("capkv-provider"), &arguments).envs(environment.iter().copied()),
    )
}

pub async fn provider_arguments(plane: &Plane, more: &str) -> Result<String> {
    let kubeconfig = sandbox::write(
        &unique("kubeconfig"),
        plane.kubeconfig_of(PROVIDER_NAMESPACE, "capk-manager").await?,
    )?;
    Ok(format!(
        "--kubeconfig={kubeconfig} --health-addr=0 --diagnostics-address=0 --webhook-port=0 {more}"
    ))
}

pub fn unique(prefix: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    format!("{prefix}-{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

/// A new namespace in the shared management cluster.
pub async fn namespace() -> Result<Api> {
    management().await?.namespace(&unique("test")).await
}

/// Makes the Cluster `c` and its KubevirtCluster, to which `patch` is applied first.
pub async fn cluster(api: &Api, patch: Value) -> Result<Value> {
    let cluster = api
        .create(
            CLUSTER,
            "c",
            json!({ "spec": { "infrastructureRef": reference(KV_CLUSTER, "c") } }),
        )
        .await?;
    api.create(
        KV_CLUSTER,
        "c",
        merged(json!({ "metadata": part_of(&cluster), "spec": {} }), patch),
    )
    .await?;
    Ok(cluster)
}

/// As [`cluster`], and ready for machines.
pub async fn ready_cluster(api: &Api, patch: Value) -> Result<()> {
    cluster(api, patch).await?;
    api.until_reason(KV_CLUSTER, "c", "Ready").await?;
    reach(api, "infrastructureProvisioned").await
}

pub async fn reach(api: &Api, milestone: &str) -> Result<()> {
    api.patch_status(CLUSTER, "c", json!({ "initialization": { milestone: true } }))
        .await
        .map(drop)
}

pub fn vm_spec() -> Value {
    vm_specs::plain()
}

pub fn kubevirt_machine_spec() -> Value {
    json!({ "virtualMachineBootstrapCheck": { "checkStrategy": "none" }, "virtualMachineTemplate": { "spec": vm_spec() } })
}

/// A patch for [`machine`] that changes the VM's spec.
pub fn with_vm(spec: Value) -> Value {
    json!({ "spec": { "virtualMachineTemplate": { "spec": spec } } })
}

/// Makes a Machine of cluster `c`, its bootstrap data, and its KubevirtMachine with `patch` applied.
pub async fn machine(api: &Api, name: &str, patch: Value) -> Result<()> {
    api.create_secret(name, "value", USER_DATA).await?;
    machine_with(api, name, json!({ "dataSecretName": name }), patch).await
}

pub async fn machine_with(api: &Api, name: &str, bootstrap: Value, patch: Value) -> Result<()> {
    let owner = api
        .create(
            MACHINE,
            name,
            json!({ "spec": machine_spec("c", name, bootstrap) }),
        )
        .await?;
    let metadata = merged(part_of(&owner), json!({ "labels": { CLUSTER_NAME: "c" } }));
    let object = merged(
        json!({ "metadata": metadata, "spec": kubevirt_machine_spec() }),
        patch,
    );
    api.create(KV_MACHINE, name, object).await.map(drop)
}

pub async fn ready_machine(api: &Api, name: &str) -> Result<Value> {
    machine(api, name, json!({})).await?;
    api.until_reason(KV_MACHINE, name, "Ready").await
}

/// Adds or removes a finalizer of the test's own.
pub async fn hold(api: &Api, kind: Kind, name: &str, held: bool) -> Result<()> {
    eventually(|| async {
        api.set_finalizer(kind, &api.get(kind, name).await?, HOLD, held)
            .await
    })
    .await
}

pub async fn until_logged(process: &Daemon, words: &str) -> Result<()> {
    eventually(|| async {
        let log = process.log();
        ensure!(log.contains(words), "the log lacks {words:?}: {log}");
        Ok(())
    })
    .await
}

#[track_caller]
pub fn assert_explains(object: &Value, words: &str) {
    let message = text(&condition(object, "Ready")["message"]);
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}

/// An annotation of capkv's, by the part after the slash.
pub fn mark<'a>(object: &'a Value, key: &str) -> &'a Value {
    &object["metadata"]["annotations"][format!("capk.cluster.x-k8s.io/{key}")]
}

pub fn remediation_request(machine: &Value) -> &Value {
    &machine["metadata"]["annotations"]["cluster.x-k8s.io/remediate-machine"]
}

/// A patch for [`machine`] that boots it from a container disk or, with access modes, a DataVolume.
pub fn with_disk(access_mode: Option<&str>) -> Value {
    let disk = access_mode.map_or_else(
        || vm_specs::container_disk(vm_specs::NODE_IMAGE),
        vm_specs::data_volume,
    );
    with_vm(merged(
        disk,
        vm_specs::instance(json!({ "evictionStrategy": "External" })),
    ))
}

/// Waits for the VM's next instance to be ready.
pub async fn until_restarted(infra: &Api, old: &Value) -> Result<Value> {
    infra
        .until(VMI, name(old), |vmi| uid(vmi) != uid(old) && is_ready(vmi))
        .await
}

/// Starts a migration, holds it before the handover, and returns its target Pod.
pub async fn hold_migration(infra: &Api, vmi: &str) -> Result<Value> {
    let migration = unique("migration");
    steer::migrations(infra, vmi, Migration::Hold).await?;
    infra
        .create(MIGRATION, &migration, json!({ "spec": { "vmiName": vmi } }))
        .await?;
    infra
        .until(MIGRATION, &migration, |migration| {
            migration["status"]["phase"] == "Running"
        })
        .await?;
    infra
        .get(
            POD,
            text(&infra.get(VMI, vmi).await?["status"]["migrationState"]["targetPod"]),
        )
        .await
}

/// Lets a held migration go on, and waits until the VMI is ready at its new address.
pub async fn finish_migration(infra: &Api, vmi: &str) -> Result<Value> {
    let address = |vmi: &Value| vmi["status"]["interfaces"][0]["ipAddress"].clone();
    let old = address(&infra.get(VMI, vmi).await?);
    steer::migrations(infra, vmi, Migration::Succeed).await?;
    infra
        .until(VMI, vmi, |vmi| is_ready(vmi) && address(vmi) != old)
        .await
}

/// Deletion raises the generation, so this also shows that the provider has seen a deletion.
pub fn is_seen_paused(object: &Value) -> bool {
    let paused = condition(object, "Paused");
    paused["status"] == "True" && paused["observedGeneration"] == object["metadata"]["generation"]
}

/// Sets off a pass over a KubevirtMachine, and waits for it.
pub async fn poke(api: &Api, name: &str) -> Result<Value> {
    let edit = json!({ "spec": { "virtualMachineTemplate": { "metadata": { "annotations": { "poke": unique("p") } } } } });
    let generation = api.patch(KV_MACHINE, name, edit).await?["metadata"]["generation"].take();
    api.until(KV_MACHINE, name, |machine| {
        machine["status"]["observedGeneration"] == generation
    })
    .await
}
