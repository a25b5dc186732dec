//! A failure domain behind KubeStellar, whose part the test plays.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::plane::{ADMIN_TOKEN, Plane};
use capkv_lab::process::run;
use capkv_lab::sandbox;
use capkv_lab::stand_in::cluster_api;
use serde_json::{Value, json};

use crate::support::command::{self, assert_finds};
use crate::support::fixtures::*;
use crate::support::tenant::*;

capkv_lab::tests![a_delivered_vm_is_known_by_its_status_and_its_node];

async fn a_delivered_vm_is_known_by_its_status_and_its_node() -> Result<()> {
    let (plane, name_of_space) = (management().await?, unique("wds"));
    let (space, tenant) = tokio::try_join!(Plane::start(&name_of_space), Tenant::start())?;
    space.install(&[VM, BINDING, BINDING_POLICY]).await?;
    let (api, vms) = (&tenant.infra, space.namespace("vms").await?);
    space.apply_kustomization("config/infra", "vms").await?;
    run(space
        .kubectl("apply -f")
        .arg(sandbox::repository().join("examples/kubestellar/space.yaml")))
    .await?;
    let credentials = space.kubeconfig_of("vms", "capkv-infra").await?;
    api.create_secret("wds-kubeconfig", "kubeconfig", &credentials)
        .await?;
    api.create_secret(
        "c-kubeconfig",
        "value",
        tenant.plane.kubeconfig_text(ADMIN_TOKEN, "default", None),
    )
    .await?;
    let _cluster_api = cluster_api::start(api, shared_tenant().await?);
    apply_example(
        plane,
        api,
        "examples/kubestellar/cluster",
        &[("CLUSTER_NAME", "c")],
    )
    .await?;

    const WORKER: &str = "c-md-0-0";
    let vm = vms.until_exists(VM, WORKER).await?;
    let policy = space.api.get(BINDING_POLICY, "capkv-edge-1").await?;
    for (clause, object) in [(1, &vms.get(SECRET, "c-md-0-0-userdata").await?), (2, &vm)] {
        for (key, value) in policy["spec"]["downsync"][clause]["objectSelectors"][0]["matchLabels"]
            .as_object()
            .unwrap()
        {
            assert_eq!(object["metadata"]["labels"][key], *value);
        }
    }
    assert_eq!(
        vm["spec"]["template"]["spec"]["evictionStrategy"],
        "LiveMigrateIfPossible"
    );
    assert_eq!(
        api.get(KV_CLUSTER, "c").await?["status"]["failureDomains"][1],
        json!({ "name": "edge-1", "controlPlane": false })
    );
    assert_explains(
        &api.until_reason(KV_MACHINE, WORKER, "NotDelivered").await?,
        "to no cluster",
    );

    let sent_to = |clusters: &[&str]| {
        let selected = json!([{ "group": "kubevirt.io", "version": "v1", "resource": "virtualmachines", "namespace": "vms", "name": WORKER }]);
        let destinations: Value = clusters
            .iter()
            .map(|cluster| json!({ "clusterId": cluster }))
            .collect();
        json!({ "spec": { "workload": { "namespaceScope": selected }, "destinations": destinations } })
    };
    space
        .api
        .create(BINDING, "capkv-edge-1", sent_to(&["one", "two"]))
        .await?;
    assert_explains(
        &api.until_reason(KV_MACHINE, WORKER, "DeliveredToSeveral").await?,
        r#"["one", "two"]"#,
    );
    space
        .api
        .patch(BINDING, "capkv-edge-1", sent_to(&["one"]))
        .await?;
    assert_explains(
        &api.until_reason(KV_MACHINE, WORKER, "VMNotReady").await?,
        "No status has come back",
    );
    vms.patch_status(VM, WORKER, json!({ "ready": true, "printableStatus": "Running" }))
        .await?;
    api.until_reason(KV_MACHINE, WORKER, "Ready").await?;
    let tree = command::run(plane, api, "status c").await?;
    tree.assert(
        0,
        &format!("VirtualMachine vms/{WORKER}  Ready  Running, delivered to edge-1"),
    );
    let report = command::run(plane, api, "doctor -o json").await?.json()?;
    assert_finds(&report, "credentials", "Passed", &[]);
    assert!(
        items(&report["findings"])
            .iter()
            .all(|finding| finding["outcome"] != "Failed"),
        "{report:#}"
    );

    let file = sandbox::write(&unique("wds"), credentials)?;
    let config = format!(
        "failureDomains: [{{name: edge-1, kubeconfig: {file}, kubeStellar: true}}]\nloadBalancer: {{backendCIDRs: [192.0.2.0/24]}}"
    );
    let ccm = tenant.ccm(&config, "")?;
    let taints = json!([{ "key": "node.cloudprovider.kubernetes.io/uninitialized", "effect": "NoSchedule" }]);
    let at = |address| json!({ "addresses": [{ "type": "InternalIP", "address": address }] });
    let nodes = &tenant.plane.api;
    nodes
        .create(
            NODE,
            WORKER,
            json!({ "spec": { "taints": taints }, "status": merged(readiness("True"), at("192.0.2.7")) }),
        )
        .await?;
    nodes
        .until(NODE, WORKER, |node| node["spec"]["taints"].is_null())
        .await?;
    api.until(KV_MACHINE, WORKER, |machine| {
        machine["status"]["addresses"][1]["address"] == "192.0.2.7"
    })
    .await?;
    let (web, mirror) = expose(
        &tenant,
        "web",
        json!({ "spec": { "externalTrafficPolicy": "Local" } }),
    )
    .await?;
    until_backends(&tenant, &mirror, &["192.0.2.7"], node_port(&web)).await?;
    assert_eq!(
        api.get(SERVICE, &mirror).await?["spec"]["externalTrafficPolicy"],
        "Cluster"
    );
    nodes.patch_status(NODE, WORKER, at("203.0.113.9")).await?;
    until_backends(&tenant, &mirror, &[], node_port(&web)).await?;

    // The provider stops a flavor's CCM first. It cannot stop this one, which would make the mirror again.
    drop(ccm);
    api.delete(CLUSTER, "c").await?;
    api.until_gone(CLUSTER, "c").await?;
    assert_eq!(api.find(SERVICE, &mirror).await?, None);
    vms.until_none(&[VM, SECRET], CLUSTER_NAME).await
}
