//! Deleting a cluster, in any order.

use anyhow::{Result, ensure};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::plane::{ADMIN_TOKEN, Plane};
use capkv_lab::vm_specs;
use capkv_lab::wait::eventually;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use crate::support::fixtures::*;
use crate::support::layout::Layout;

capkv_lab::tests![
    a_new_leader_waits_for_a_service_that_may_be_on_its_way,
    every_order_of_deletion_leaves_nothing,
    a_cluster_that_is_no_longer_invited_still_loses_its_mirrors,
    lost_credentials_hold_deletion_until_the_vms_are_abandoned,
    a_cluster_that_never_worked_still_loses_its_ccm,
    the_mirrors_of_a_rebuilt_tenant_go_too,
];
in_both_layouts![
    a_deleted_namespace_takes_everything_along,
    the_go_ccms_mirrors_go_if_the_tenant_vouched_for_them,
    a_cluster_managed_elsewhere_loses_its_mirrors,
    csi_volumes_are_kept_and_named,
    a_policy_deletes_this_clusters_volumes_after_its_vms,
];

const MADE: [Kind; 4] = [VM, VMI, SECRET, SERVICE];
const ABANDON: &str = "capk.cluster.x-k8s.io/abandon";

async fn until_held(layout: &Layout) -> Result<()> {
    if !layout.secret.is_null() {
        layout
            .api
            .until(SECRET, "infra", |secret| {
                secret["metadata"]["finalizers"].is_array()
            })
            .await?;
    }
    Ok(())
}

async fn a_deleted_namespace_takes_everything_along(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    ready_machine(api, "m").await?;
    until_held(&layout).await?;
    api.within("").delete(NAMESPACE, &api.namespace).await?;
    api.within("").until_gone(NAMESPACE, &api.namespace).await?;
    infra.until_none(&MADE, CLUSTER_NAME).await
}

/// The credentials are deleted first, and so are on their way out during all the rest.
async fn every_order_of_deletion_leaves_nothing() -> Result<()> {
    let objects = [
        (KV_CLUSTER, "c"),
        (CLUSTER, "c"),
        (MACHINE, "m"),
        (KV_MACHINE, "m"),
    ];
    let delete_in_order = async |mut number: usize| {
        let layout = Layout::apart().await?;
        layout.ready_cluster(json!({})).await?;
        ready_machine(&layout.api, "m").await?;
        until_held(&layout).await?;
        layout.api.delete(SECRET, "infra").await?;
        // Each number below 4! picks another order.
        let mut remaining = objects.to_vec();
        for count in (1..=objects.len()).rev() {
            let (kind, name) = remaining.remove(number % count);
            number /= count;
            layout.api.delete(kind, name).await?;
            layout.api.until_gone(kind, name).await?;
        }
        layout.api.until_gone(SECRET, "infra").await?;
        layout.infra.until_none(&MADE, CLUSTER_NAME).await
    };
    stream::iter(0..24)
        .map(Ok)
        .try_for_each_concurrent(4, delete_in_order)
        .await
}

async fn lost_credentials_hold_deletion_until_the_vms_are_abandoned() -> Result<()> {
    let layout = Layout::apart().await?;
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    ready_machine(api, "m").await?;
    let made = infra.identities(&MADE).await?;
    api.patch(SECRET, "infra", json!({ "data": null })).await?;
    for (kind, name) in [(KV_MACHINE, "m"), (KV_CLUSTER, "c")] {
        api.until_reason(kind, name, "InvalidInfraCredentials").await?;
        api.delete(kind, name).await?;
        api.until(kind, name, |object| {
            text(&condition(object, "Ready")["message"]).contains(ABANDON)
        })
        .await?;
        api.annotate(kind, name, ABANDON, Some("true")).await?;
        api.until_gone(kind, name).await?;
        api.until_event(name, "Abandoned").await?;
    }
    assert_eq!(infra.identities(&MADE).await?, made);
    api.until(SECRET, "infra", |secret| {
        secret["metadata"]["finalizers"].is_null()
    })
    .await
    .map(drop)
}

async fn a_cluster_that_never_worked_still_loses_its_ccm() -> Result<()> {
    let api = namespace().await?;
    let labels = json!({ CLUSTER_NAME: "c", "capk.cluster.x-k8s.io/template-kind": "extra-resource" });
    api.create(CONFIG_MAP, "ccm", json!({ "metadata": { "labels": labels } }))
        .await?;
    cluster(
        &api,
        json!({ "spec": { "infraClusterSecretRef": { "name": "absent" } } }),
    )
    .await?;
    api.until_reason(KV_CLUSTER, "c", "InvalidInfraCredentials")
        .await?;
    api.delete(KV_CLUSTER, "c").await?;
    api.until_none(&[KV_CLUSTER, CONFIG_MAP], CLUSTER_NAME).await
}

async fn the_go_ccms_mirrors_go_if_the_tenant_vouched_for_them(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    let tenant = join_tenant(api).await?.namespace(&unique("apps")).await?;
    reach(api, "controlPlaneInitialized").await?;
    let spec = json!({ "ports": [{ "port": 80 }] });
    let ours = format!(
        "a{:.31}",
        uid(&tenant.create(SERVICE, "web", json!({ "spec": spec })).await?).replace('-', "")
    );
    let labels = json!({
        CLUSTER_NAME: "c",
        "cluster.x-k8s.io/tenant-service-name": "web",
        "cluster.x-k8s.io/tenant-service-namespace": tenant.namespace,
    });
    for mirror in ["a-namesakes", &ours] {
        infra
            .create(
                SERVICE,
                mirror,
                json!({ "metadata": { "labels": labels }, "spec": spec }),
            )
            .await?;
    }
    infra
        .until(SERVICE, &ours, |service| service["metadata"]["labels"] != labels)
        .await?;
    api.delete(KV_CLUSTER, "c").await?;
    api.until_gone(KV_CLUSTER, "c").await?;
    assert_eq!(
        infra
            .list(SERVICE, "")
            .await?
            .iter()
            .map(name)
            .collect::<Vec<_>>(),
        ["a-namesakes"]
    );
    Ok(())
}

/// A mirror as the CCM of this tenant would stamp it.
async fn mirror_of_tenant(infra: &Api, tenant: &Plane, name: &str) -> Result<String> {
    let tenant_uid = uid(&tenant.api.get(NAMESPACE, "kube-system").await?).to_owned();
    let labels = json!({
        CLUSTER_NAME: "c",
        "cluster.x-k8s.io/tenant-service-name": "web",
        "capk.cluster.x-k8s.io/tenant-uid": tenant_uid,
    });
    infra
        .create(
            SERVICE,
            name,
            json!({ "metadata": { "labels": labels }, "spec": { "ports": [{ "port": 80 }] } }),
        )
        .await?;
    Ok(tenant_uid)
}

async fn the_mirrors_of_a_rebuilt_tenant_go_too() -> Result<()> {
    let api = namespace().await?;
    ready_cluster(&api, json!({})).await?;
    let first_uid = mirror_of_tenant(&api, join_tenant(&api).await?, "before").await?;
    api.until(KV_CLUSTER, "c", |cluster| {
        *mark(cluster, "tenant-uid") == first_uid
    })
    .await?;

    let (rebuilt, machine) = (Plane::start(&unique("rebuilt")).await?, unique("m"));
    let kubeconfig = rebuilt.kubeconfig_text(ADMIN_TOKEN, "default", None);
    api.patch(
        SECRET,
        "c-kubeconfig",
        json!({ "stringData": { "value": kubeconfig } }),
    )
    .await?;
    let second_uid = mirror_of_tenant(&api, &rebuilt, "after").await?;
    // Until it has a Node of ours, it may be a namesake's tenant.
    ready_machine(&api, &machine).await?;
    api.until_condition(KV_MACHINE, &machine, "NodeProviderIDSet", "WaitingForNode")
        .await?;
    assert_eq!(*mark(&api.get(KV_CLUSTER, "c").await?, "tenant-uid"), first_uid);
    rebuilt.api.create(NODE, &machine, json!({})).await?;
    api.until(KV_CLUSTER, "c", |cluster| {
        *mark(cluster, "tenant-uid") == second_uid
    })
    .await?;
    api.delete(KV_CLUSTER, "c").await?;
    api.until_none(&[KV_CLUSTER, SERVICE], "").await
}

async fn a_cluster_managed_elsewhere_loses_its_mirrors(layout: Layout) -> Result<()> {
    let Layout {
        api,
        infra,
        infra_plane,
        ..
    } = &layout;
    layout
        .cluster(json!({ "metadata": { "annotations": { "cluster.x-k8s.io/managed-by": "other" } } }))
        .await?;
    mirror_of_tenant(infra, infra_plane, "namesakes").await?;
    let tenant_uid = mirror_of_tenant(infra, join_tenant(api).await?, "ours").await?;
    let held = api
        .until(KV_CLUSTER, "c", |cluster| {
            *mark(cluster, "tenant-uid") == tenant_uid
        })
        .await?;
    assert!(held["status"].is_null() && held["metadata"]["generation"] == 1);
    // A hosted control plane goes first.
    api.delete(SECRET, "c-kubeconfig").await?;
    api.delete(KV_CLUSTER, "c").await?;
    api.until_gone(KV_CLUSTER, "c").await?;
    assert_eq!(
        infra
            .list(SERVICE, "")
            .await?
            .iter()
            .map(name)
            .collect::<Vec<_>>(),
        ["namesakes"]
    );
    assert!(api.until_event("c", "MirrorsLeft").await?.contains("namesakes"));
    Ok(())
}

async fn csi_volume(infra: &Api, name: &str, cluster: &str) -> Result<Value> {
    let volume = json!({ "metadata": { "labels": { CLUSTER_NAME: cluster } }, "spec": vm_specs::blank_volume("ReadWriteOnce") });
    infra.create(DATA_VOLUME, name, volume).await
}

async fn csi_volumes_are_kept_and_named(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    csi_volume(infra, "pvc-1", "c").await?;
    api.delete(KV_CLUSTER, "c").await?;
    api.until_gone(KV_CLUSTER, "c").await?;
    assert!(api.until_event("c", "VolumesKept").await?.contains("pvc-1"));
    infra.get(DATA_VOLUME, "pvc-1").await.map(drop)
}

async fn a_policy_deletes_this_clusters_volumes_after_its_vms(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    let earlier = csi_volume(infra, "earlier", "c").await?["metadata"]["creationTimestamp"].take();
    eventually(|| async {
        ensure!(
            format!("{:.0}", jiff::Timestamp::now()).as_str() > text(&earlier),
            "it is still the same second"
        );
        Ok(())
    })
    .await?;
    layout
        .ready_cluster(json!({ "spec": { "csiVolumes": { "deletionPolicy": "Delete" } } }))
        .await?;
    csi_volume(infra, "plugged", "c").await?;
    let volumes = json!([{ "name": "a", "dataVolume": { "name": "plugged" } }]);
    infra
        .create(
            VM,
            "other",
            json!({ "spec": merged(vm_spec(), json!({ "template": { "spec": { "volumes": volumes } } })) }),
        )
        .await?;
    ready_machine(api, "m").await?;
    let other = csi_volume(infra, "others", "other").await?;
    csi_volume(infra, "ours", "c").await?;
    for (snapshot, cluster) in [("ours", "c"), ("others", "other")] {
        infra
            .create(
                SNAPSHOT,
                snapshot,
                json!({ "metadata": { "labels": { CLUSTER_NAME: cluster } } }),
            )
            .await?;
    }
    csi_volume(infra, "owned", "c").await?;
    infra
        .patch(
            DATA_VOLUME,
            "owned",
            json!({ "metadata": { "ownerReferences": owned_by(&other) } }),
        )
        .await?;
    api.delete(KV_CLUSTER, "c").await?;
    api.until(KV_CLUSTER, "c", |cluster| {
        text(&condition(cluster, "Ready")["message"]).contains("machines")
    })
    .await?;
    infra.get(DATA_VOLUME, "ours").await?;
    api.delete(KV_MACHINE, "m").await?;
    api.until_gone(KV_CLUSTER, "c").await?;
    assert_eq!(
        infra
            .list(DATA_VOLUME, "")
            .await?
            .iter()
            .map(name)
            .collect::<Vec<_>>(),
        ["earlier", "others", "owned", "plugged"]
    );
    assert_eq!(
        Vec::from_iter(infra.list(SNAPSHOT, "").await?.iter().map(name)),
        ["others"]
    );
    Ok(())
}

async fn a_cluster_that_is_no_longer_invited_still_loses_its_mirrors() -> Result<()> {
    const INVITED: &str = "capk.cluster.x-k8s.io/allowed-namespaces";
    const TENANT: &str = "capk.cluster.x-k8s.io/tenant-uid";
    let holder = Layout::apart().await?;
    let (api, infra) = (holder.neighbour().await?.api, &holder.infra);
    holder
        .api
        .annotate(SECRET, "infra", INVITED, Some(&api.namespace))
        .await?;
    let spec = json!({ "infraClusterSecretRef": { "namespace": holder.api.namespace, "name": "infra" } });
    ready_cluster(
        &api,
        json!({ "metadata": { "annotations": { TENANT: "ours" } }, "spec": spec }),
    )
    .await?;
    let labels = json!({ CLUSTER_NAME: "c", "cluster.x-k8s.io/tenant-service-name": "web", TENANT: "ours" });
    infra
        .create(
            SERVICE,
            "mirror",
            json!({ "metadata": { "labels": labels }, "spec": { "ports": [{ "port": 80 }] } }),
        )
        .await?;
    holder.api.annotate(SECRET, "infra", INVITED, None).await?;
    // Only a new machine is refused, and so shows that the provider has seen the invitation go.
    eventually(async || {
        let name = unique("m");
        machine(&api, &name, json!({})).await?;
        let reason = |machine: &Value| text(&condition(machine, "Ready")["reason"]).to_owned();
        let judged = api
            .until(KV_MACHINE, &name, |machine| {
                ["NamespaceNotAllowed", "Ready"].contains(&&*reason(machine))
            })
            .await?;
        ensure!(
            reason(&judged) == "NamespaceNotAllowed",
            "the cluster is still invited"
        );
        Ok(())
    })
    .await?;
    api.delete(KV_CLUSTER, "c").await?;
    infra.until_none(&[SERVICE], "").await
}

async fn a_new_leader_waits_for_a_service_that_may_be_on_its_way() -> Result<()> {
    let plane = unattended().await?;
    let api = plane.namespace(&unique("test")).await?;
    let arguments = format!("--namespace={}", api.namespace);
    let old = provider(plane, &arguments).await?;
    let unbuildable = json!({ "metadata": { "labels": { "a": "not a label value" } } });
    cluster(
        &api,
        json!({ "spec": { "controlPlaneServiceTemplate": unbuildable } }),
    )
    .await?;
    api.until_reason(KV_CLUSTER, "c", "LoadBalancerProvisioningFailed")
        .await?;
    drop(old);

    api.delete(KV_CLUSTER, "c").await?;
    let _new = provider(plane, &arguments).await?;
    assert_explains(
        &api.until_reason(KV_CLUSTER, "c", "Deleting").await?,
        "on its way",
    );
    let labels = json!({ CLUSTER_NAME: "c", "capk.cluster.x-k8s.io/cluster-namespace": api.namespace });
    api.create(
        SERVICE,
        "c-lb",
        json!({ "metadata": { "labels": labels }, "spec": { "ports": [{ "port": 6443 }] } }),
    )
    .await?;
    api.until_gone(KV_CLUSTER, "c").await?;
    assert_eq!(api.find(SERVICE, "c-lb").await?, None);
    Ok(())
}
