//! The API endpoint, and the Service behind it.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::stand_in::addresses::MANUAL;
use capkv_lab::stand_in::cluster_api::{is_provisioned, part_of, reference};
use serde_json::{Value, json};

use crate::provider::cluster::service_template;
use crate::support::fixtures::*;
use crate::support::layout::Layout;

capkv_lab::tests![
    a_lost_hostname_is_reported,
    further_ports_come_and_go_beside_the_apis,
    kubeadm_decides_which_port_the_api_servers_have,
    any_cluster_name_works_or_is_explained,
];
in_both_layouts![
    a_node_port_completes_a_given_host,
    a_chosen_port_goes_with_a_discovered_host,
    the_go_providers_service_returns_on_its_address,
    template_edits_reach_the_service_and_spare_others,
    a_hosted_control_plane_gets_no_service,
    a_cluster_managed_elsewhere_is_left_and_its_machines_served,
    a_quota_is_quoted_and_outlasted,
];

fn endpoint(kind: &str, endpoint: Value) -> Value {
    merged(
        service_template(json!({}), kind),
        json!({ "spec": { "controlPlaneEndpoint": endpoint } }),
    )
}

/// Deletes the Service, and checks that the one which returns answers in the same places.
async fn assert_returns(layout: &Layout, fields: &[&str]) -> Result<()> {
    let old = layout.infra.get(SERVICE, "c-lb").await?;
    layout.infra.delete(SERVICE, "c-lb").await?;
    let is_same = |new: &Value| {
        fields
            .iter()
            .all(|field| old.pointer(field).is_some() && new.pointer(field) == old.pointer(field))
    };
    layout
        .infra
        .until(SERVICE, "c-lb", |new| uid(new) != uid(&old) && is_same(new))
        .await?;
    layout.api.until_reason(KV_CLUSTER, "c", "Ready").await.map(drop)
}

async fn a_node_port_completes_a_given_host(layout: Layout) -> Result<()> {
    layout
        .ready_cluster(endpoint("NodePort", json!({ "host": "api.example.test" })))
        .await?;
    let port = layout.infra.get(SERVICE, "c-lb").await?["spec"]["ports"][0]["nodePort"].take();
    let published = layout.api.get(KV_CLUSTER, "c").await?["spec"]["controlPlaneEndpoint"].take();
    assert_eq!(published, json!({ "host": "api.example.test", "port": port }));
    assert_returns(&layout, &["/spec/ports/0/nodePort"]).await
}

async fn a_chosen_port_goes_with_a_discovered_host(layout: Layout) -> Result<()> {
    layout
        .ready_cluster(endpoint("LoadBalancer", json!({ "port": 16443 })))
        .await?;
    let service = layout.infra.get(SERVICE, "c-lb").await?;
    let (port, published) = (
        &service["spec"]["ports"][0],
        layout.api.get(KV_CLUSTER, "c").await?,
    );
    assert_eq!(
        (&port["port"], &port["targetPort"]),
        (&json!(16443), &json!(6443))
    );
    assert_eq!(
        published["spec"]["controlPlaneEndpoint"],
        json!({ "host": ingress(&service), "port": 16443 })
    );
    assert_returns(
        &layout,
        &["/spec/ports/0/port", "/status/loadBalancer/ingress/0/ip"],
    )
    .await
}

async fn the_go_providers_service_returns_on_its_address(layout: Layout) -> Result<()> {
    layout.go_provider().leave_cluster().await?;
    layout.api.until_reason(KV_CLUSTER, "c", "Ready").await?;
    assert_returns(&layout, &["/spec/clusterIP"]).await
}

async fn further_ports_come_and_go_beside_the_apis() -> Result<()> {
    let api = namespace().await?;
    let with = |ports: Value| json!({ "spec": { "controlPlaneServiceTemplate": { "spec": { "type": "NodePort", "ports": ports } } } });
    let listed = |service: &Value| {
        let ports = items(&service["spec"]["ports"]).iter();
        Vec::from_iter(
            ports.map(|port| format!("{} {}>{}", text(&port["name"]), port["port"], port["targetPort"])),
        )
        .join(", ")
    };
    ready_cluster(&api, with(json!([{ "port": 9345 }]))).await?;
    let made = api.get(SERVICE, "c-lb").await?;
    assert_eq!(listed(&made), "tcp-6443 6443>6443, tcp-9345 9345>9345");

    let mut ports = items(&made["spec"]["ports"]).to_vec();
    ports.push(json!({ "name": "theirs", "port": 22 }));
    api.patch(SERVICE, "c-lb", json!({ "spec": { "ports": ports } }))
        .await?;
    let edit =
        json!([{ "name": "talos", "port": 50000 }, { "name": "api", "port": 6443, "targetPort": 8443 }]);
    api.patch(KV_CLUSTER, "c", with(edit)).await?;
    let edited = api
        .until(SERVICE, "c-lb", |service| {
            listed(service) == "api 6443>8443, theirs 22>22, talos 50000>50000"
        })
        .await?;
    assert_eq!(
        edited["spec"]["ports"][0]["nodePort"],
        made["spec"]["ports"][0]["nodePort"]
    );
    Ok(())
}

async fn kubeadm_decides_which_port_the_api_servers_have() -> Result<()> {
    for (bind_port, expected) in [(None, 6443), (Some(443), 443)] {
        let api = namespace().await?;
        let spec = json!({
            "clusterNetwork": { "apiServerPort": 443 },
            "controlPlaneRef": reference(CONTROL_PLANE, "c"),
            "infrastructureRef": reference(KV_CLUSTER, "c"),
        });
        let owner = api.create(CLUSTER, "c", json!({ "spec": spec })).await?;
        api.create(KV_CLUSTER, "c", json!({ "metadata": part_of(&owner) }))
            .await?;
        assert_explains(
            &api.until_reason(KV_CLUSTER, "c", "LoadBalancerProvisioningFailed")
                .await?,
            "KubeadmControlPlane",
        );
        let spec = json!({
            "version": "v1.34.3",
            "machineTemplate": { "spec": { "infrastructureRef": reference(KV_MACHINE_TEMPLATE, "c") } },
            "kubeadmConfigSpec": bind_port.map(|port| json!({ "initConfiguration": { "localAPIEndpoint": { "bindPort": port } } })),
        });
        api.create(CONTROL_PLANE, "c", json!({ "spec": spec })).await?;
        assert_eq!(
            api.until_exists(SERVICE, "c-lb").await?["spec"]["ports"][0]["targetPort"],
            expected
        );
    }
    Ok(())
}

async fn a_lost_hostname_is_reported() -> Result<()> {
    let api = namespace().await?;
    cluster(
        &api,
        service_template(json!({ "annotations": { MANUAL: "" } }), "LoadBalancer"),
    )
    .await?;
    api.until_exists(SERVICE, "c-lb").await?;
    for (hostname, reason) in [
        ("a.example.test", "Ready"),
        ("b.example.test", "EndpointAddressLost"),
    ] {
        api.patch_status(
            SERVICE,
            "c-lb",
            json!({ "loadBalancer": { "ingress": [{ "hostname": hostname }] } }),
        )
        .await?;
        let published = api.until_reason(KV_CLUSTER, "c", reason).await?;
        assert_eq!(
            published["spec"]["controlPlaneEndpoint"]["host"],
            "a.example.test"
        );
    }
    Ok(())
}

async fn template_edits_reach_the_service_and_spare_others(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    let template = |template: Value| json!({ "spec": { "controlPlaneServiceTemplate": template } });
    let spec = json!({
        "type": "LoadBalancer",
        "loadBalancerClass": "example.test/a",
        "loadBalancerSourceRanges": ["192.0.2.0/24"],
        "ipFamilies": ["IPv4"],
        "ipFamilyPolicy": "PreferDualStack",
    });
    layout
        .ready_cluster(template(
            json!({ "metadata": { "annotations": { "old": "1" } }, "spec": spec }),
        ))
        .await?;
    let made = infra.annotate(SERVICE, "c-lb", "theirs", Some("1")).await?;
    assert_eq!(merged(made["spec"].clone(), spec), made["spec"]);

    let metadata = json!({ "annotations": { "old": null, "new": "2" }, "labels": { CLUSTER_NAME: "other", "team": "a" } });
    api.patch(
        KV_CLUSTER,
        "c",
        template(json!({ "metadata": metadata, "spec": { "loadBalancerSourceRanges": null } })),
    )
    .await?;
    let edited = infra
        .until(SERVICE, "c-lb", |service| {
            service["metadata"]["annotations"]["new"] == "2"
        })
        .await?;
    let Value::Object(metadata) = &edited["metadata"] else {
        unreachable!()
    };
    assert!(metadata["annotations"]["old"].is_null() && metadata["annotations"]["theirs"] == "1");
    assert!(metadata["labels"]["team"] == "a" && metadata["labels"][CLUSTER_NAME] == "c");
    assert!(edited["spec"]["loadBalancerSourceRanges"].is_null() && uid(&edited) == uid(&made));

    for (field, bad, good, reason) in [
        (
            "loadBalancerClass",
            "example.test/b",
            "example.test/a",
            "ServiceUpdateFailed",
        ),
        ("type", "ClusterIP", "LoadBalancer", "WouldLoseEndpoint"),
    ] {
        api.patch(KV_CLUSTER, "c", template(json!({ "spec": { field: bad } })))
            .await?;
        api.until_condition(KV_CLUSTER, "c", "ServiceUpToDate", reason)
            .await?;
        assert!(is_ready(&api.get(KV_CLUSTER, "c").await?));
        assert_eq!(infra.get(SERVICE, "c-lb").await?["spec"], edited["spec"]);
        api.patch(KV_CLUSTER, "c", template(json!({ "spec": { field: good } })))
            .await?;
        api.until(KV_CLUSTER, "c", |cluster| {
            condition(cluster, "ServiceUpToDate").is_null()
        })
        .await?;
    }
    Ok(())
}

async fn a_hosted_control_plane_gets_no_service(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    let labels = json!({ CLUSTER_NAME: "c", "capk.cluster.x-k8s.io/template-kind": "extra-resource" });
    api.create(CONFIG_MAP, "ccm", json!({ "metadata": { "labels": labels } }))
        .await?;
    layout.ready_cluster(service_template(json!({}), "None")).await?;
    let ready = api.get(KV_CLUSTER, "c").await?;
    assert!(is_provisioned(&ready) && ready["spec"]["controlPlaneEndpoint"].is_null());
    ready_machine(api, "m").await?;
    assert!(infra.list(SERVICE, "").await?.is_empty());
    api.delete(KV_CLUSTER, "c").await?;
    api.until_gone(CONFIG_MAP, "ccm").await
}

async fn a_cluster_managed_elsewhere_is_left_and_its_machines_served(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout
        .cluster(json!({ "metadata": { "annotations": { "cluster.x-k8s.io/managed-by": "other" } } }))
        .await?;
    let before = api.get(KV_CLUSTER, "c").await?;
    reach(api, "infrastructureProvisioned").await?;
    machine(
        api,
        "m",
        json!({ "spec": { "virtualMachineBootstrapCheck": null } }),
    )
    .await?;
    api.until_reason(KV_MACHINE, "m", "Ready").await?;
    assert_eq!(
        decode(&infra.get(SECRET, "m-userdata").await?["data"]["userdata"])?,
        USER_DATA.as_bytes()
    );
    assert_eq!(
        (
            api.get(KV_CLUSTER, "c").await?,
            infra.find(SERVICE, "c-lb").await?
        ),
        (before, None)
    );
    Ok(())
}

async fn any_cluster_name_works_or_is_explained() -> Result<()> {
    let api = namespace().await?;
    for (cluster, reason) in [
        ("1.example", "Ready"),
        ("007", "Ready"),
        (&"a".repeat(63), "Ready"),
        (&"a".repeat(64), "InvalidClusterName"),
    ] {
        let owner = api
            .create(
                CLUSTER,
                cluster,
                json!({ "spec": { "infrastructureRef": reference(KV_CLUSTER, cluster) } }),
            )
            .await?;
        api.create(
            KV_CLUSTER,
            cluster,
            json!({ "metadata": merged(part_of(&owner), json!({ "labels": null })) }),
        )
        .await?;
        api.until_reason(KV_CLUSTER, cluster, reason).await?;
        api.delete(KV_CLUSTER, cluster).await?;
        api.until_gone(KV_CLUSTER, cluster).await?;
    }
    api.until_none(&[SERVICE], "").await
}

async fn a_quota_is_quoted_and_outlasted(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    let none = json!({ "services": "0", "count/virtualmachines.kubevirt.io": "0" });
    infra
        .create(QUOTA, "none", json!({ "spec": { "hard": none } }))
        .await?;
    infra
        .patch_status(QUOTA, "none", json!({ "hard": none, "used": none }))
        .await?;
    layout.cluster(json!({})).await?;
    reach(api, "infrastructureProvisioned").await?;
    machine(api, "m", json!({})).await?;
    assert_explains(
        &api.until_reason(KV_CLUSTER, "c", "LoadBalancerProvisioningFailed")
            .await?,
        "quota",
    );
    assert_explains(
        &api.until_reason(KV_MACHINE, "m", "VMCreateFailed").await?,
        "quota",
    );
    infra.delete(QUOTA, "none").await?;
    api.until_reason(KV_CLUSTER, "c", "Ready").await?;
    api.until_reason(KV_MACHINE, "m", "Ready").await.map(drop)
}
