//! Live resize through the real Cluster API's hooks, with the `production` flavor.
//!
//! A guest of this lab sees the whole machine's CPUs and memory. The KubeVirt lab shows a Node's capacity following.

use anyhow::{Context, Result, ensure};
use capkv_lab::api::*;
use capkv_lab::clusterctl::{self, LONG_PATIENCE, until_machines};
use capkv_lab::demo::step;
use capkv_lab::kinds::*;
use capkv_lab::management::{PROVIDER_NAMESPACE, SPARE_HOST};
use capkv_lab::process::{command, feed};
use capkv_lab::production::{as_variables, lacks_programs, set_variables};
use capkv_lab::reader::Reader;
use capkv_lab::stand_in::full_guest::kubernetes_version;
use capkv_lab::stand_in::kubevirt::steer::{self, Migration};
use capkv_lab::stand_in::storage::Storage;
use capkv_lab::wait::{eventually, within};
use capkv_lab::{network, vm_specs};
use serde_json::{Value, json};

use crate::lifecycle::without_losing_a_request;
use crate::{install, own_home};

capkv_lab::tests![vms_grow_or_are_replaced needs lacks_programs()];

const MEMBERS: &str = "cluster.x-k8s.io/control-plane";
const WORKERS: &str = "!cluster.x-k8s.io/control-plane";
/// Three members and one worker.
const MACHINES: usize = 4;

async fn vms_grow_or_are_replaced() -> Result<()> {
    let management = own_home("resize").await?;
    let (plane, api) = (&management.plane, management.plane.api.within("demo"));
    let (_storage, mut reader) = (Storage::start(plane).await?, Reader::new(plane).await?);
    reader.export(
        "NODE_VM_IMAGE_TEMPLATE",
        &format!("localhost/lab/node:{}", kubernetes_version().await?),
    );
    reader
        .export("NETWORK_KEEPS_ADDRESSES", "true")
        .export("WORKER_REPLICAS", "1");
    // No Node here can report more than the machine has.
    reader.export("NODE_CPU_CORES", "1").export("NODE_MEMORY", "2Gi");
    reader
        .replace(r#""value": 4}"#, r#""value": 2}"#)
        .replace("8Gi", "4Gi");
    reader.follow("install", "With clusterctl").await?;
    clusterctl::resolve_hooks(plane).await?;
    let refusal = ask_about_foreign_machine(&api, "updatemachine").await?;
    ensure!(
        refusal["status"] == "Failure",
        "the hooks are on unasked: {refusal}"
    );
    reader.follow("resize", "Turn on live resize").await?;
    for hook in ["canupdatemachine", "canupdatemachineset"] {
        let answer = ask_about_foreign_machine(&api, hook).await?;
        ensure!(
            answer == json!({ "status": "Success" }),
            "{hook} gave a patch: {answer}"
        );
    }
    reader.follow("make-a-cluster", "Create it").await?;
    let url = install::serve(&reader).await?;
    reader.follow("resize", "Keep every Machine").await?;

    let tenant = clusterctl::tenant(plane, &api, "demo")
        .await?
        .api
        .within("default");
    let identities = async || {
        anyhow::Ok((
            api.identities(&[MACHINE, VM, VMI]).await?,
            tenant.identities(&[POD]).await?,
        ))
    };
    until_machines(&api, "demo", MACHINES, &[]).await?;
    let before = identities().await?;
    without_losing_a_request(&url, grow_despite_a_crash(&api, &reader)).await?;
    ensure!(identities().await? == before, "a Machine or a Pod was replaced");

    step("Shrink the pool, which is declined and rolls ", async {
        let old = resize_pool(&api, "3Gi").await?;
        let cause = api.until_event(name(&old), "ResizeDeclined").await?;
        ensure!(cause.contains("cannot shrink"), "{cause}");
        until_machines(&api, "demo", MACHINES, &[old]).await?;
        Ok((until_size(&api, WORKERS, "3Gi").await?, cause))
    })
    .await?;

    // The only worker was replaced, and the Pod with it.
    eventually(|| network::get(&url)).await?;
    without_losing_a_request(&url, grow_despite_a_failed_member(&api)).await?;

    step(
        "Grow the pool with no second host, which ends in a replacement ",
        async {
            let cluster = api
                .list(KV_CLUSTER, "")
                .await?
                .pop()
                .context("no KubevirtCluster")?;
            let limit = json!({ "spec": { "evacuation": { "migrationTimeoutSeconds": 15 } } });
            api.patch(KV_CLUSTER, name(&cluster), limit).await?;
            reader.run(&format!("kubectl cordon {SPARE_HOST}")).await?;
            let old = resize_pool(&api, "4Gi").await?;
            api.until_condition(KV_MACHINE, name(&old), "Resized", "Resizing")
                .await?;
            let cause = api.until_event(name(&old), "ResizeFailed").await?;
            ensure!(cause.contains("second host"), "{cause}");
            until_machines(&api, "demo", MACHINES, &[old]).await?;
            Ok((until_size(&api, WORKERS, "4Gi").await?, cause))
        },
    )
    .await?;
    reader.follow("make-a-cluster", "Delete it").await?;
    api.until_none(&[VM, VMI, MIGRATION], "").await
}

/// Calls a hook with another provider's machine, which has the fields of ours and is to grow.
async fn ask_about_foreign_machine(api: &Api, hook: &str) -> Result<Value> {
    let objects = |sockets: u32| {
        let vm =
            json!({ "spec": vm_specs::instance(json!({ "domain": { "cpu": { "sockets": sockets } } })) });
        let spec = json!({ "virtualMachineTemplate": vm });
        json!({
            "infrastructureMachine": { "kind": "OtherMachine", "spec": spec },
            "infrastructureMachineTemplate": { "kind": "OtherMachineTemplate", "spec": { "template": { "spec": spec } } },
        })
    };
    let service = api
        .within(PROVIDER_NAMESPACE)
        .get(SERVICE, "capk-webhook-service")
        .await?;
    let url = format!(
        "https://{}/hooks.runtime.cluster.x-k8s.io/v1alpha1/{hook}/{hook}",
        text(&service["spec"]["clusterIP"])
    );
    let request = json!({ "current": objects(1), "desired": objects(2) }).to_string();
    let call = async || {
        feed(
            command("curl", "--silent --show-error --fail --insecure --data @-")
                .env_clear()
                .arg(&url),
            &request,
        )
        .await
    };
    Ok(serde_json::from_str(&eventually(call).await?)?)
}

async fn grow_despite_a_crash(api: &Api, reader: &Reader) -> Result<()> {
    let worker = api.list(MACHINE, WORKERS).await?.pop().context("no worker")?;
    steer::migrations(api, name(&worker), Migration::Hold).await?;
    reader.follow("resize", "Change CPUs or memory").await?;
    step("Kill the provider while the worker migrates ", async {
        let is_migrating = |vmi: &Value| vmi["status"]["migrationState"]["startTimestamp"].is_string();
        within(LONG_PATIENCE, || api.until(VMI, name(&worker), is_migrating)).await?;
        // Cut off first, it can finish nothing and give up no lease.
        let system = api.within(PROVIDER_NAMESPACE);
        let pod = system
            .list(POD, "app.kubernetes.io/name=capkv-provider")
            .await?
            .pop()
            .context("no provider")?;
        network::disconnect(text(&pod["status"]["podIP"]).parse()?).await?;
        system
            .delete(POD, &format!("{}?gracePeriodSeconds=0", name(&pod)))
            .await?;
        Ok((
            steer::migrations(api, name(&worker), Migration::Succeed).await?,
            String::new(),
        ))
    })
    .await?;
    step("Wait for every VM to have grown ", async {
        until_size(api, "", "4Gi").await?;
        Ok(((), reader.run("kubectl get machines").await?))
    })
    .await
}

async fn grow_despite_a_failed_member(api: &Api) -> Result<()> {
    step("Grow the members, of which one cannot migrate ", async {
        let mut kept = api.list(MACHINE, MEMBERS).await?;
        let failing = kept.pop().context("no member")?;
        steer::migrations(api, name(&failing), Migration::Fail).await?;
        set_variables(api, "demo", json!({ "memory": "5Gi" })).await?;
        let cause = within(LONG_PATIENCE, || api.until_event(name(&failing), "ResizeFailed")).await?;
        ensure!(cause.contains("its migration failed"), "{cause}");
        until_machines(api, "demo", MACHINES, &[failing]).await?;
        until_size(api, MEMBERS, "5Gi").await?;
        for member in &kept {
            ensure!(uid(&api.get(MACHINE, name(member)).await?) == uid(member));
        }
        Ok(((), cause))
    })
    .await
}

/// Waits until each of these Machines is up to date, and its guest has two sockets and this memory.
async fn until_size(api: &Api, labels: &str, memory: &str) -> Result<()> {
    within(LONG_PATIENCE, async || {
        for machine in api.list(MACHINE, labels).await? {
            let status = api.get(VMI, name(&machine)).await?["status"].take();
            let size = json!([
                status["currentCPUTopology"]["sockets"],
                status["memory"]["guestCurrent"]
            ]);
            let (current, updating) = (condition(&machine, "UpToDate"), condition(&machine, "Updating"));
            ensure!(
                size == json!([2, memory]) && current["status"] == "True" && updating["status"] == "False",
                "{} has {size}: {current} {updating}",
                name(&machine)
            );
        }
        Ok(())
    })
    .await
}

/// Returns the pool's Machine as it was.
async fn resize_pool(api: &Api, memory: &str) -> Result<Value> {
    let old = api.list(MACHINE, WORKERS).await?.pop().context("no worker")?;
    let mut workers = api.get(CLUSTER, "demo").await?["spec"]["topology"]["workers"].take();
    workers["machineDeployments"][0]["variables"] =
        json!({ "overrides": as_variables(&json!({ "memory": memory })) });
    api.patch(
        CLUSTER,
        "demo",
        json!({ "spec": { "topology": { "workers": workers } } }),
    )
    .await?;
    Ok(old)
}
