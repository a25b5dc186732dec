//! Management objects that come back from a backup, with new UIDs and in any order.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::wait::eventually;
use serde_json::{Value, json};

use crate::provider::addresses::with_networks;
use crate::support::drill::Drill;
use crate::support::fixtures::*;
use crate::support::layout::Layout;

in_both_layouts![
    a_machine_that_returns_before_its_vm_waits_for_it,
    a_restored_claim_is_its_machines_again_and_goes_with_it,
    the_garbage_collector_deletes_no_vm_for_a_stale_owner,
];
capkv_lab::tests![
    what_a_cluster_refers_to_is_marked_for_a_move,
    a_drain_wipes_no_worker_whose_machine_is_half_restored
];

/// Removes an object with nobody acting on that, as the loss of its cluster would. Returns what a backup has.
async fn lose(api: &Api, kind: Kind, name: &str) -> Result<Value> {
    let mut backup = api.get(kind, name).await?;
    for field in ["uid", "resourceVersion", "creationTimestamp", "managedFields"] {
        backup["metadata"][field].take();
    }
    backup["status"].take();
    api.annotate(kind, name, "cluster.x-k8s.io/paused", Some(""))
        .await?;
    api.delete(kind, &format!("{name}?propagationPolicy=Orphan"))
        .await?;
    eventually(|| async {
        match api.find(kind, name).await? {
            Some(object) if items(&object["metadata"]["finalizers"]).contains(&json!("orphan")) => {
                anyhow::bail!("it has dependents")
            }
            Some(_) => api
                .patch(kind, name, json!({ "metadata": { "finalizers": null } }))
                .await
                .map(drop),
            None => Ok(()),
        }
    })
    .await?;
    api.until_gone(kind, name).await?;
    Ok(merged(json!({}), backup))
}

async fn a_machine_that_returns_before_its_vm_waits_for_it(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    ready_machine(api, "m").await?;
    let machine = lose(api, KV_MACHINE, "m").await?;
    let vm = infra.get(VM, "m").await?;
    let vm = json!({ "metadata": { "labels": vm["metadata"]["labels"] }, "spec": vm["spec"] });
    infra.delete(VM, "m").await?;
    infra.until_none(&[VM, VMI], "").await?;

    api.create(KV_MACHINE, "m", machine).await?;
    assert_explains(&api.until_reason(KV_MACHINE, "m", "VMNotFound").await?, "restore");
    poke(api, "m").await?;
    assert!(remediation_request(&api.get(MACHINE, "m").await?).is_null());
    infra.create(VM, "m", vm).await?;
    api.until_reason(KV_MACHINE, "m", "Ready").await?;

    infra.delete(VM, "m").await?;
    api.until(MACHINE, "m", |machine| remediation_request(machine).is_string())
        .await
        .map(drop)
}

/// The machine is `m`, and its claim `m-0`.
async fn ready_machine_with_claim(api: &Api) -> Result<()> {
    let pool = json!({ "apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": "pool" });
    let spec = json!({ "spec": { "staticAddresses": [{ "network": "lan", "poolRef": pool }] } });
    machine(api, "m", merged(with_networks(), spec)).await?;
    api.until_exists(IP_CLAIM, "m-0").await?;
    let spec =
        json!({ "address": "192.0.2.7", "prefix": 24, "claimRef": { "name": "m-0" }, "poolRef": pool });
    api.create(IP_ADDRESS, "m-0", json!({ "spec": spec })).await?;
    api.patch_status(IP_CLAIM, "m-0", json!({ "addressRef": { "name": "m-0" } }))
        .await?;
    api.until_reason(KV_MACHINE, "m", "Ready").await.map(drop)
}

async fn a_restored_claim_is_its_machines_again_and_goes_with_it(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    ready_machine_with_claim(api).await?;
    let made = infra.identities(&[VM, VMI]).await?;

    let (machine, claim) = (
        lose(api, KV_MACHINE, "m").await?,
        lose(api, IP_CLAIM, "m-0").await?,
    );
    let machine = api.create(KV_MACHINE, "m", machine).await?;
    api.until_reason(KV_MACHINE, "m", "Ready").await?;
    api.create(
        IP_CLAIM,
        "m-0",
        merged(claim, json!({ "metadata": { "ownerReferences": null } })),
    )
    .await?;
    api.until(IP_CLAIM, "m-0", |claim| {
        claim["metadata"]["ownerReferences"][0]["uid"] == uid(&machine)
    })
    .await?;
    assert_eq!(infra.identities(&[VM, VMI]).await?, made);
    api.delete(KV_MACHINE, "m").await?;
    api.until_none(&[KV_MACHINE, IP_CLAIM], "").await
}

async fn the_garbage_collector_deletes_no_vm_for_a_stale_owner(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    ready_machine_with_claim(api).await?;
    let labels = json!({ CLUSTER_NAME: "c", "capk.cluster.x-k8s.io/template-kind": "extra-resource" });
    api.create(CONFIG_MAP, "ccm", json!({ "metadata": { "labels": labels } }))
        .await?;
    let made = infra.identities(&[VM, VMI, SERVICE]).await?;
    for (kind, owner_kind, name) in [(KV_MACHINE, MACHINE, "m"), (KV_CLUSTER, CLUSTER, "c")] {
        let (object, owner) = (lose(api, kind, name).await?, lose(api, owner_kind, name).await?);
        api.create(owner_kind, name, owner).await?;
        api.create(kind, name, object).await?;
        api.until(kind, name, |object| {
            is_deleting(object) && text(&condition(object, "Ready")["message"]).contains("abandon")
        })
        .await?;
        api.until_reason(kind, name, "StaleOwner").await?;
        api.annotate(kind, name, "capk.cluster.x-k8s.io/abandon", Some("true"))
            .await?;
        api.until_gone(kind, name).await?;
    }
    assert_eq!(infra.identities(&[VM, VMI, SERVICE]).await?, made);
    // The VM still uses its address, and the cluster its CCM.
    api.get(IP_CLAIM, "m-0").await?;
    api.get(CONFIG_MAP, "ccm").await.map(drop)
}

async fn what_a_cluster_refers_to_is_marked_for_a_move() -> Result<()> {
    let is_marked =
        |secret: &Value| secret["metadata"]["labels"]["clusterctl.cluster.x-k8s.io/move"].is_string();
    let api = namespace().await?;
    let definition = "kubevirtremediationtemplates.infrastructure.cluster.x-k8s.io";
    assert!(is_marked(&api.within("").get(CRD, definition).await?));
    let spec = merged(
        kubevirt_machine_spec(),
        json!({ "cloudInit": { "networkDataSecretRef": { "name": "lan" } } }),
    );
    api.create(
        KV_MACHINE_TEMPLATE,
        "t",
        json!({ "spec": { "template": { "spec": spec } } }),
    )
    .await?;
    api.create_secret("lan", "networkdata", "{}").await?;
    api.until(SECRET, "lan", is_marked).await.map(drop)
}

async fn a_drain_wipes_no_worker_whose_machine_is_half_restored() -> Result<()> {
    let layout = Layout::together().await?;
    let drill = Drill::start(&layout).await?;
    drill.limit(json!({ "drainTimeoutSeconds": 0 })).await?;
    let vmi = drill.bridged_machine(with_disk(None)).await?;
    let machine = name(&vmi);
    let backup = lose(drill.api, MACHINE, machine).await?;
    drill
        .api
        .until(KV_MACHINE, machine, |machine| {
            machine["metadata"]["ownerReferences"].is_null()
        })
        .await?;
    drill.evict(&vmi).await?;
    drill.until_told(&vmi, "EvacuationBlocked", "would wipe").await?;

    // Creation times have whole seconds. The Machine comes back with no status, and so shows no health check.
    let made: jiff::Timestamp =
        text(&drill.infra.get(VM, machine).await?["metadata"]["creationTimestamp"]).parse()?;
    capkv_lab::wait::until("the next second", || {
        jiff::Timestamp::now().as_second() > made.as_second()
    })
    .await?;
    let owner = drill.api.create(MACHINE, machine, backup).await?;
    drill
        .api
        .patch(
            KV_MACHINE,
            machine,
            json!({ "metadata": { "ownerReferences": owned_by(&owner) } }),
        )
        .await?;
    drill.until_marked(&vmi).await?;
    poke(drill.api, machine).await?;
    drill.until_told(&vmi, "EvacuationBlocked", "would wipe").await?;
    drill.assert_running(&vmi).await
}
