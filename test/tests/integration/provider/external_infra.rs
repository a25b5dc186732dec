//! VMs in another cluster than the one that holds their machines.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::network::{GATEWAY, next_port};
use capkv_lab::plane::{ADMIN_TOKEN, Plane};
use capkv_lab::relay::Relay;
use serde_json::{Value, json};

use crate::support::fixtures::*;
use crate::support::layout::Layout;

capkv_lab::tests![
    vms_come_and_go_in_the_infra_cluster,
    unsafe_credentials_are_refused_until_mended,
    another_namespaces_secret_needs_an_invitation,
    repointed_credentials_lose_no_vm,
    a_copy_in_another_cluster_is_not_the_vm,
    credentials_that_cannot_watch_are_polled,
    a_dead_infra_cluster_delays_no_other,
    the_clusters_namespace_holds_everything,
    namesakes_cannot_share_an_infra_namespace,
    of_two_namesakes_that_start_together_one_wins,
    a_namesake_is_found_though_the_watch_lags,
    a_broken_secret_says_what_is_wrong,
    a_secret_outside_the_watched_namespace_is_reloaded,
];

const MOVE: &str = "clusterctl.cluster.x-k8s.io/move";

/// A namespace, and a kubeconfig with the rights of `config/infra` there.
async fn infra_namespace(plane: &Plane) -> Result<(Api, String)> {
    let api = plane.namespace(&unique("vms")).await?;
    plane.apply_kustomization("config/infra", &api.namespace).await?;
    let kubeconfig = plane.kubeconfig_of(&api.namespace, "capkv-infra").await?;
    Ok((api, kubeconfig))
}

fn using(namespace: &str) -> Value {
    json!({ "spec": { "infraClusterSecretRef": { "namespace": namespace, "name": "infra" } } })
}

async fn set_kubeconfig(api: &Api, kubeconfig: &str) -> Result<()> {
    api.patch(
        SECRET,
        "infra",
        json!({ "stringData": { "kubeconfig": kubeconfig } }),
    )
    .await
    .map(drop)
}

async fn vms_come_and_go_in_the_infra_cluster() -> Result<()> {
    let (api, (infra, kubeconfig)) = (namespace().await?, infra_namespace(unattended().await?).await?);
    api.create_secret("infra", "kubeconfig", kubeconfig).await?;
    ready_cluster(&api, using("")).await?;
    ready_machine(&api, "m").await?;
    for (kind, name) in [(VM, "m"), (SECRET, "m-userdata"), (SERVICE, "c-lb")] {
        infra.get(kind, name).await?;
        assert_eq!(api.find(kind, name).await?, None);
    }
    api.until(SECRET, "infra", |secret| {
        secret["metadata"]["labels"][MOVE].is_string()
    })
    .await?;
    api.annotate(
        SECRET,
        "infra",
        "capk.cluster.x-k8s.io/allowed-namespaces",
        Some("other"),
    )
    .await?;
    api.until(SECRET, "infra", |secret| {
        secret["metadata"]["labels"][MOVE].is_null()
    })
    .await?;
    // The machine remembers the credentials that it inherited.
    for (kind, name) in [(KV_CLUSTER, "c"), (KV_MACHINE, "m")] {
        api.delete(kind, name).await?;
        api.until_gone(kind, name).await?;
    }
    infra.until_none(&[VM, VMI, SECRET, SERVICE], CLUSTER_NAME).await
}

async fn unsafe_credentials_are_refused_until_mended() -> Result<()> {
    let (api, (_, kubeconfig)) = (namespace().await?, infra_namespace(unattended().await?).await?);
    let file = json!({ "users": [{ "name": "lab", "user": { "tokenFile": "/run/lab/absent" } }] });
    api.create_secret(
        "infra",
        "kubeconfig",
        merged(kubeconfig.parse()?, file).to_string(),
    )
    .await?;
    cluster(&api, using("")).await?;
    assert_explains(
        &api.until_reason(KV_CLUSTER, "c", "InvalidInfraCredentials")
            .await?,
        "`tokenFile`",
    );
    set_kubeconfig(&api, &kubeconfig).await?;
    api.until_reason(KV_CLUSTER, "c", "Ready").await.map(drop)
}

async fn another_namespaces_secret_needs_an_invitation() -> Result<()> {
    const INVITED: &str = "capk.cluster.x-k8s.io/allowed-namespaces";
    let (api, holder) = (namespace().await?, namespace().await?);
    let (infra, kubeconfig) = infra_namespace(unattended().await?).await?;
    holder.create_secret("infra", "kubeconfig", kubeconfig).await?;
    cluster(&api, using(&holder.namespace)).await?;
    assert_explains(
        &api.until_reason(KV_CLUSTER, "c", "NamespaceNotAllowed").await?,
        INVITED,
    );
    assert_eq!(infra.find(SERVICE, "c-lb").await?, None);
    holder
        .patch(
            SECRET,
            "infra",
            json!({ "metadata": { "annotations": { INVITED: api.namespace } } }),
        )
        .await?;
    api.until_reason(KV_CLUSTER, "c", "Ready").await?;

    // A move of the Secret's own namespace must not take it from the others.
    api.delete(KV_CLUSTER, "c").await?;
    api.until_gone(KV_CLUSTER, "c").await?;
    ready_cluster(&holder, using("")).await?;
    let held = holder
        .until(SECRET, "infra", |secret| {
            secret["metadata"]["finalizers"].is_array()
        })
        .await?;
    assert!(held["metadata"]["labels"][MOVE].is_null());
    Ok(())
}

async fn repointed_credentials_lose_no_vm() -> Result<()> {
    let (api, (infra, kubeconfig)) = (namespace().await?, infra_namespace(unattended().await?).await?);
    api.create_secret("infra", "kubeconfig", &kubeconfig).await?;
    ready_cluster(&api, using("")).await?;
    ready_machine(&api, "m").await?;

    let wrong = management().await?;
    wrong.namespace(&infra.namespace).await?;
    wrong
        .apply_kustomization("config/infra", &infra.namespace)
        .await?;
    set_kubeconfig(&api, &wrong.kubeconfig_of(&infra.namespace, "capkv-infra").await?).await?;
    api.until_reason(KV_MACHINE, "m", "InfraClusterChanged").await?;
    api.delete(KV_MACHINE, "m").await?;
    assert_eq!(
        condition(&poke(&api, "m").await?, "Ready")["reason"],
        "InfraClusterChanged"
    );

    set_kubeconfig(&api, &kubeconfig).await?;
    api.until_gone(KV_MACHINE, "m").await?;
    assert_eq!(infra.find(VM, "m").await?, None);
    Ok(())
}

/// As after a rehearsed recovery of the infra cluster, whose original still runs.
async fn a_copy_in_another_cluster_is_not_the_vm() -> Result<()> {
    let (api, (infra, _)) = (namespace().await?, infra_namespace(unattended().await?).await?);
    let other = management().await?;
    let copies = other.namespace(&infra.namespace).await?;
    let kubeconfigs = [unattended().await?, other]
        .map(|plane| plane.kubeconfig_text(capkv_lab::plane::ADMIN_TOKEN, &infra.namespace, None));
    api.create_secret("infra", "kubeconfig", &kubeconfigs[0]).await?;
    ready_cluster(&api, using("")).await?;
    ready_machine(&api, "m").await?;
    for (kind, name) in [(VM, "m"), (SERVICE, "c-lb")] {
        let original = infra.get(kind, name).await?;
        let [labels, annotations] = ["labels", "annotations"].map(|field| &original["metadata"][field]);
        let copy =
            json!({ "metadata": { "labels": labels, "annotations": annotations }, "spec": original["spec"] });
        let unallocated = json!({ "spec": { "clusterIP": null, "clusterIPs": null } });
        copies.create(kind, name, merged(copy, unallocated)).await?;
    }

    set_kubeconfig(&api, &kubeconfigs[1]).await?;
    api.until_reason(KV_CLUSTER, "c", "InfraClusterChanged").await?;
    api.until_reason(KV_MACHINE, "m", "InfraClusterChanged").await?;
    api.delete(KV_MACHINE, "m").await?;
    poke(&api, "m").await?;
    set_kubeconfig(&api, &kubeconfigs[0]).await?;
    api.until_gone(KV_MACHINE, "m").await?;
    assert_eq!(infra.find(VM, "m").await?, None);
    assert!(!is_deleting(&copies.get(VM, "m").await?));
    Ok(())
}

async fn credentials_that_cannot_watch_are_polled() -> Result<()> {
    let layout = Layout::apart().await?;
    let Layout { api, infra, .. } = &layout;
    let resources = [
        "virtualmachines",
        "virtualmachineinstances",
        "secrets",
        "services",
    ];
    let rule = json!({ "apiGroups": ["", "kubevirt.io"], "resources": resources, "verbs": ["get", "create", "patch", "delete"] });
    infra
        .patch(ROLE, "capkv-infra", json!({ "rules": [rule] }))
        .await?;
    layout.ready_cluster(json!({})).await?;
    api.create_secret("shared", "value", USER_DATA).await?;
    for name in ["a", "b"] {
        machine_with(api, name, json!({ "dataSecretName": "shared" }), json!({})).await?;
    }
    api.until_all_ready(KV_MACHINE, 2).await?;
    assert!(api.until_event("a", "Polling").await?.contains("list and watch"));
    api.delete(KV_MACHINE, "a").await?;
    api.until_gone(KV_MACHINE, "a").await?;
    infra.get(SECRET, "shared-userdata").await?;
    infra
        .patch(VM, "b", json!({ "spec": { "runStrategy": "Halted" } }))
        .await?;
    api.until_reason(KV_MACHINE, "b", "VMNotReady").await?;
    api.delete(KV_MACHINE, "b").await?;
    api.delete(KV_CLUSTER, "c").await?;
    api.until_none(&[KV_MACHINE, KV_CLUSTER], "").await?;
    infra.until_none(&[VM, SECRET, SERVICE], CLUSTER_NAME).await
}

async fn a_dead_infra_cluster_delays_no_other() -> Result<()> {
    let (dead, living) = (Layout::apart().await?, Layout::apart().await?);
    dead.ready_cluster(json!({})).await?;
    let silent = std::net::TcpListener::bind((GATEWAY, next_port()))?;
    let through = silent.local_addr()?.to_string();
    set_kubeconfig(
        &dead.api,
        &dead
            .infra_plane
            .kubeconfig_text("x", &dead.infra.namespace, Some(&through)),
    )
    .await?;
    // More machines than there are workers.
    for index in 0..12 {
        machine(&dead.api, &format!("m{index}"), json!({})).await?;
    }
    living.ready_cluster(json!({})).await?;
    ready_machine(&living.api, "m").await?;
    assert!(
        condition(&dead.api.get(KV_MACHINE, "m0").await?, "Ready")["reason"] != "InfraClusterUnreachable",
        "it was waited for"
    );
    drop(silent);
    dead.api
        .until_reason(KV_MACHINE, "m0", "InfraClusterUnreachable")
        .await
        .map(drop)
}

async fn the_clusters_namespace_holds_everything() -> Result<()> {
    let layout = Layout::apart().await?;
    let Layout {
        api,
        infra,
        infra_plane,
        ..
    } = &layout;
    set_kubeconfig(api, &infra_plane.kubeconfig_text(ADMIN_TOKEN, "default", None)).await?;
    let within = |namespace: &str| json!({ "metadata": { "namespace": namespace } });
    layout
        .ready_cluster(json!({ "spec": { "controlPlaneServiceTemplate": within(&infra.namespace) } }))
        .await?;
    ready_machine(api, "m").await?;
    for (kind, name) in [(VM, "m"), (SECRET, "m-userdata"), (SERVICE, "c-lb")] {
        infra.get(kind, name).await?;
    }
    machine(
        api,
        "astray",
        json!({ "spec": { "virtualMachineTemplate": within("default") } }),
    )
    .await?;
    assert_explains(
        &api.until_reason(KV_MACHINE, "astray", "NamespaceConflict")
            .await?,
        &infra.namespace,
    );
    assert_eq!(infra.within("default").find(VM, "astray").await?, None);
    Ok(())
}

async fn namesakes_cannot_share_an_infra_namespace() -> Result<()> {
    let first = Layout::apart().await?;
    let second = first.neighbour().await?;
    first.go_provider().leave_cluster().await?;
    first.go_provider().leave_machine("m").await?;
    first.api.until_reason(KV_MACHINE, "m", "Ready").await?;
    first.api.until_reason(KV_CLUSTER, "c", "Ready").await?;
    let made = first.infra.identities(&[VM, SECRET, SERVICE]).await?;

    second.cluster(json!({})).await?;
    second
        .api
        .until_reason(KV_CLUSTER, "c", "ServiceNameConflict")
        .await?;
    // With no Service of its own it gets further, but its VMs would match the first one's selector.
    second
        .api
        .patch(
            KV_CLUSTER,
            "c",
            crate::provider::cluster::service_template(json!({}), "None"),
        )
        .await?;
    second.api.until_reason(KV_CLUSTER, "c", "Ready").await?;
    reach(&second.api, "infrastructureProvisioned").await?;
    for (name, reason) in [("m", "VMNameConflict"), ("n", "ClusterNameConflict")] {
        machine(&second.api, name, json!({})).await?;
        second.api.until_reason(KV_MACHINE, name, reason).await?;
    }
    second
        .api
        .within("")
        .delete(NAMESPACE, &second.api.namespace)
        .await?;
    second.api.until_none(&[KV_MACHINE, KV_CLUSTER], "").await?;
    assert_eq!(first.infra.identities(&[VM, SECRET, SERVICE]).await?, made);
    Ok(())
}

async fn of_two_namesakes_that_start_together_one_wins() -> Result<()> {
    let first = Layout::apart().await?;
    let both = [first.neighbour().await?, first];
    for (index, layout) in both.iter().enumerate() {
        layout
            .cluster(crate::provider::cluster::service_template(json!({}), "None"))
            .await?;
        machine(&layout.api, &format!("m{index}"), json!({})).await?;
        layout
            .api
            .until_reason(
                KV_MACHINE,
                &format!("m{index}"),
                "WaitingForClusterInfrastructure",
            )
            .await?;
    }
    tokio::try_join!(
        reach(&both[0].api, "infrastructureProvisioned"),
        reach(&both[1].api, "infrastructureProvisioned")
    )?;
    let mut winners = Vec::new();
    for (index, layout) in both.iter().enumerate() {
        let is_decided = |object: &Value| {
            is_ready(object) || condition(object, "Ready")["reason"] == "ClusterNameConflict"
        };
        if is_ready(
            &layout
                .api
                .until(KV_MACHINE, &format!("m{index}"), is_decided)
                .await?,
        ) {
            winners.push(&layout.api);
        }
    }
    assert_eq!((winners.len(), both[0].infra.list(VM, "").await?.len()), (1, 1));
    ready_machine(winners[0], "next").await.map(drop)
}

async fn a_namesake_is_found_though_the_watch_lags() -> Result<()> {
    let first = Layout::apart().await?;
    let second = first.neighbour().await?;
    let relay = Relay::to(first.infra_plane).await?;
    let relayed = relay
        .kubeconfig_text(&first.infra.namespace, "capkv-infra")
        .await?;
    set_kubeconfig(&second.api, &relayed).await?;
    let without_service = crate::provider::cluster::service_template(json!({}), "None");
    second.cluster(without_service.clone()).await?;
    machine(&second.api, "late", json!({})).await?;
    second
        .api
        .until_reason(KV_MACHINE, "late", "WaitingForClusterInfrastructure")
        .await?;

    relay.hold(true);
    first.ready_cluster(without_service).await?;
    machine(&first.api, "early", json!({})).await?;
    first.infra.until(VM, "early", |_| true).await?;
    reach(&second.api, "infrastructureProvisioned").await?;
    // The finalizer is the last write before the VM's.
    second
        .api
        .until(KV_MACHINE, "late", |machine| {
            machine["metadata"]["finalizers"].is_array()
        })
        .await?;
    relay.hold(false);

    second
        .api
        .until_reason(KV_MACHINE, "late", "ClusterNameConflict")
        .await?;
    assert_eq!(first.infra.find(VM, "late").await?, None);
    Ok(())
}

async fn a_broken_secret_says_what_is_wrong() -> Result<()> {
    let layout = Layout::apart().await?;
    let api = &layout.api;
    layout.ready_cluster(json!({})).await?;
    ready_machine(api, "m").await?;
    let good = api.get(SECRET, "infra").await?["data"]["kubeconfig"].take();
    for (data, cause) in [
        (
            json!({ "kubeconfig": null, "value": good }),
            "has no key kubeconfig",
        ),
        (
            json!({ "kubeconfig": encode(layout.infra_plane.kubeconfig_text("hush\n", "default", None)) }),
            "line break",
        ),
        (json!({ "kubeconfig": encode("hush: [") }), "cannot be used"),
        (json!({ "kubeconfig": encode(b"hush\xff") }), "cannot be used"),
    ] {
        api.patch(SECRET, "infra", json!({ "data": data })).await?;
        let machine = api
            .until_reason(KV_MACHINE, "m", "InvalidInfraCredentials")
            .await?;
        assert_explains(&machine, cause);
        assert!(!machine.to_string().contains("hush"));
        api.patch(SECRET, "infra", json!({ "data": { "kubeconfig": good } }))
            .await?;
        api.until_reason(KV_MACHINE, "m", "Ready").await?;
    }
    assert!(remediation_request(&api.get(MACHINE, "m").await?).is_null());
    Ok(())
}

async fn a_secret_outside_the_watched_namespace_is_reloaded() -> Result<()> {
    let plane = unattended().await?;
    let (api, holder) = (
        plane.namespace(&unique("test")).await?,
        plane.namespace(&unique("test")).await?,
    );
    let _provider = provider(
        plane,
        &format!("--namespace={} --allow-cross-namespace", api.namespace),
    )
    .await?;
    holder.create_secret("infra", "kubeconfig", "broken").await?;
    cluster(&api, using(&holder.namespace)).await?;
    api.until_reason(KV_CLUSTER, "c", "InvalidInfraCredentials")
        .await?;
    set_kubeconfig(&holder, &infra_namespace(plane).await?.1).await?;
    api.until_reason(KV_CLUSTER, "c", "Ready").await.map(drop)
}
