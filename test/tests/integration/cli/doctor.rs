//! `capkv doctor`.

use std::time::Duration;

use anyhow::{Result, ensure};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::network::SERVICE_RANGE;
use capkv_lab::plane::{ADMIN_TOKEN, Plane};
use capkv_lab::stand_in::cluster_api::machine_spec;
use capkv_lab::stand_in::go_provider::GoProvider;
use capkv_lab::tests;
use capkv_lab::wait::eventually;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::time::timeout;

use crate::support::command::*;
use crate::support::fixtures::*;
use crate::support::layout::Layout;
use crate::support::tenant::{load_balancer, mirror_of};

tests![
    before_a_takeover_it_lists_what_would_be_affected_and_changes_nothing,
    it_says_what_narrow_credentials_hide,
    it_fails_where_cluster_api_or_kubevirt_is_missing,
    it_fails_where_kubevirt_does_not_run,
    an_invalid_infra_namespace_gets_into_no_remedy,
    a_tenant_is_read_after_its_mirrors,
];

async fn versions(api: &Api, vms: &Api, tenant: &Api) -> Result<Vec<String>> {
    let managed = [CLUSTER, MACHINE, MACHINE_DEPLOYMENT, KV_CLUSTER, KV_MACHINE];
    let mut versions = Vec::new();
    for (api, kinds) in [(api, &managed[..]), (vms, &[VM, VMI]), (tenant, &[])] {
        for kind in kinds.iter().chain(&[SECRET, SERVICE, EVENT]) {
            let objects = api.list(*kind, "").await?;
            versions.extend(
                objects
                    .iter()
                    .map(|object| format!("{} {}", name(object), object["metadata"]["resourceVersion"])),
            );
        }
    }
    Ok(versions)
}

async fn before_a_takeover_it_lists_what_would_be_affected_and_changes_nothing() -> Result<()> {
    // Any cluster of this name whose infra namespace is unknown could own the mirrors.
    let (plane, _stand_ins) = &start_unattended(&unique("takeover")).await?;
    let (api, vms) = (
        plane.namespace(&unique("test")).await?,
        plane.namespace(&unique("vms")).await?,
    );
    vms.create_secret(
        "infra",
        "kubeconfig",
        plane.kubeconfig_text(ADMIN_TOKEN, &vms.namespace, None),
    )
    .await?;
    let go = GoProvider {
        api: &api,
        infra: &vms,
        secret: json!({ "name": "infra", "namespace": vms.namespace }),
    };
    go.leave_cluster().await?;
    for name in ["kept", "lost"] {
        go.leave_machine(name).await?;
        vms.until(VM, name, is_ready).await?;
    }
    api.set_finalizer(
        KV_MACHINE,
        &api.get(KV_MACHINE, "lost").await?,
        "kubevirtmachine.infrastructure.cluster.x-k8s.io",
        false,
    )
    .await?;
    api.delete(KV_MACHINE, "lost").await?;
    let unused =
        json!({ "metadata": { "labels": { CLUSTER_NAME: "c" } }, "data": { "userdata": encode(USER_DATA) } });
    vms.create(SECRET, "old-userdata", unused).await?;
    let mut spec = machine_spec("c", "pool", json!({ "dataSecretName": "pool" }));
    (spec["failureDomain"], spec["infrastructureRef"]["kind"]) =
        (json!("rack"), json!(KV_MACHINE_TEMPLATE.name));
    let pool = json!({ "clusterName": "c", "selector": { "matchLabels": { "a": "b" } }, "template": { "spec": spec } });
    api.create(MACHINE_DEPLOYMENT, "pool", json!({ "spec": pool }))
        .await?;
    let apart = merged(
        kubevirt_machine_spec(),
        json!({ "virtualMachineTemplate": { "metadata": { "namespace": "default" } } }),
    );
    api.create(
        KV_MACHINE_TEMPLATE,
        "pool",
        json!({ "spec": { "template": { "spec": apart } } }),
    )
    .await?;
    api.patch(MACHINE, "kept", json!({ "spec": { "failureDomain": "rack" } }))
        .await?;
    api.patch(
        CLUSTER,
        "c",
        json!({ "spec": { "clusterNetwork": { "pods": { "cidrBlocks": [SERVICE_RANGE] } } } }),
    )
    .await?;
    api.create_secret("c-ssh-keys", "key", "hush").await?;

    let tenant = join_tenant(&api).await?.namespace(&unique("tenant")).await?;
    let ranges = json!({ "spec": { "loadBalancerSourceRanges": ["192.0.2.0/24"] } });
    let web = tenant.create(SERVICE, "web", load_balancer(ranges)).await?;
    for (mirror, source) in [(mirror_of(&web).as_str(), "web"), ("a0", "gone")] {
        let labels = json!({
            CLUSTER_NAME: "c",
            "cluster.x-k8s.io/tenant-service-name": source,
            "cluster.x-k8s.io/tenant-service-namespace": tenant.namespace,
        });
        vms.create(
            SERVICE,
            mirror,
            load_balancer(json!({ "metadata": { "labels": labels } })),
        )
        .await?;
        vms.until(SERVICE, mirror, |service| !ingress(service).is_empty())
            .await?;
    }

    let before = versions(&api, &vms, &tenant).await?;
    let ran = run(plane, &api, "doctor -o json").await?;
    let words = run(plane, &api, "doctor").await?;
    let tree = run(plane, &api, "status c").await?;
    assert_eq!(versions(&api, &vms, &tenant).await?, before);
    words.assert(1, "Remedy: ");
    tree.assert(0, &format!("VirtualMachine {}/kept  Ready", vms.namespace));
    for secret in ["hush", "kubeadm join", ADMIN_TOKEN, &encode(USER_DATA)] {
        assert!(
            [&ran, &words, &tree]
                .iter()
                .all(|output| !format!("{output:?}").contains(secret)),
            "{secret}"
        );
    }

    let (report, doubt) = (ran.json()?, "another management cluster");
    for (check, outcome, words) in [
        ("rules", "Failed", &["KubevirtCluster", "allowed-namespaces"][..]),
        (
            "rules",
            "Failed",
            &["KubevirtMachine", "/kept", "allowed-namespaces"],
        ),
        ("rules", "Failed", &["MachineDeployment", "failure domain rack"]),
        ("rules", "Failed", &["\"Machine ", "failure domain rack"]),
        (
            "rules",
            "Failed",
            &["KubevirtMachineTemplate", "No new VM is made in default"],
        ),
        ("rules", "Failed", &["c-ssh-keys"]),
        ("ranges", "Failed", &[SERVICE_RANGE]),
        ("migration", "Warning", &["/kept"]),
        (
            "mirrors",
            "Warning",
            &[&mirror_of(&web), "loadBalancerSourceRanges"],
        ),
        ("leftovers", "Warning", &["VirtualMachine", "/lost", doubt]),
        ("leftovers", "Warning", &["/old-userdata", doubt]),
        ("leftovers", "Warning", &["/a0 ", doubt]),
        ("load-balancer", "Passed", &[]),
    ] {
        assert_finds(&report, check, outcome, words);
    }
    assert_eq!(
        items(&report["findings"])
            .iter()
            .filter(|finding| finding["check"] == "leftovers")
            .count(),
        3,
        "{}",
        words.out
    );

    vms.annotate(
        SECRET,
        "infra",
        "capk.cluster.x-k8s.io/allowed-namespaces",
        Some(&api.namespace),
    )
    .await?;
    let invited = run(plane, &api, "doctor").await?;
    invited.assert(1, "failure domain rack");
    assert!(!invited.out.contains("allowed-namespaces"), "{}", invited.out);
    Ok(())
}

async fn it_says_what_narrow_credentials_hide() -> Result<()> {
    let layout = Layout::apart().await?;
    let (plane, api) = (management_of(&layout).await?, &layout.api);
    let exposed =
        json!({ "spec": { "controlPlaneServiceTemplate": { "spec": { "type": "LoadBalancer" } } } });
    layout.ready_cluster(exposed).await?;
    api.patch(
        CLUSTER,
        "c",
        json!({ "spec": { "clusterNetwork": { "pods": { "cidrBlocks": ["10.243.0.0/16"] } } } }),
    )
    .await?;
    machine(api, "m", with_disk(Some("ReadWriteOnce"))).await?;
    api.until_reason(KV_MACHINE, "m", "Ready").await?;

    let narrow = run(plane, api, "doctor -o json").await?;
    narrow.assert(0, "findings");
    let narrow: Value = narrow.json()?;
    for check in [
        "cluster-api",
        "provider",
        "rights",
        "credentials",
        "load-balancer",
        "rules",
        "mirrors",
    ] {
        assert_finds(&narrow, check, "Passed", &[]);
    }
    assert_finds(&narrow, "migration", "Warning", &["ReadWriteMany"]);
    assert_finds(
        &narrow,
        "ranges",
        "NotChecked",
        &["ServiceCIDRs", "--infra-kubeconfig"],
    );
    assert_finds(
        &narrow,
        "leftovers",
        "NotChecked",
        &["Secrets", "--infra-kubeconfig"],
    );

    let arguments = format!(
        "doctor -o json --infra-kubeconfig {}",
        layout.infra_plane.kubeconfig
    );
    assert_finds(
        &run(plane, api, &arguments).await?.json()?,
        "leftovers",
        "Passed",
        &[],
    );

    let domains = json!([{ "name": "annex", "infraClusterSecretRef": { "name": "annex" } }]);
    api.patch(KV_CLUSTER, "c", json!({ "spec": { "failureDomains": domains } }))
        .await?;
    // An account of the provider's name with no role
    api.create(SERVICE_ACCOUNT, "capk-manager", json!({})).await?;
    let arguments = format!(
        "doctor -o json --provider-namespace {} --infra-secret typo",
        api.namespace
    );
    let faulty = run(plane, api, &arguments).await?.json()?;
    assert_finds(
        &faulty,
        "rights",
        "Failed",
        &["patch kubevirtmachines/status", "leases"],
    );
    assert_finds(&faulty, "credentials", "Failed", &["typo does not exist"]);
    assert_finds(&faulty, "credentials", "Failed", &["annex does not exist"]);
    Ok(())
}

async fn it_fails_where_cluster_api_or_kubevirt_is_missing() -> Result<()> {
    let layout = Layout::apart().await?;
    let management = run(management_of(&layout).await?, &layout.api, "doctor -o json").await?;
    assert_finds(&management.json()?, "kubevirt", "Failed", &["--infra-secret"]);

    let infra = run(layout.infra_plane, &layout.infra, "doctor -A -o json").await?;
    infra.assert(1, "Cluster API 1.11");
    assert_finds(&infra.json()?, "provider", "Warning", &["clusterctl init"]);
    assert_finds(&infra.json()?, "rights", "NotChecked", &[]);
    for arguments in ["status c", "status -A"] {
        run(layout.infra_plane, &layout.infra, arguments)
            .await?
            .assert(1, "not a management cluster");
    }
    Ok(())
}

async fn it_fails_where_kubevirt_does_not_run() -> Result<()> {
    const DAEMON_SET: Kind = Kind {
        api_version: "apps/v1",
        name: "DaemonSet",
    };
    // It has no controllers, so each status stays as it is written.
    let plane = Plane::start(&unique("infra")).await?;
    plane.install(&[VM, VMI, INSTALLATION]).await?;
    let api = plane.namespace("kubevirt").await?;
    api.create(INSTALLATION, "kubevirt", json!({ "spec": {} }))
        .await?;
    let available = json!([{ "type": "Available", "status": "True" }]);
    let status = json!({ "observedKubeVirtVersion": "v1.9.0", "conditions": available });
    api.patch_status(INSTALLATION, "kubevirt", status).await?;
    let pod = json!({ "metadata": { "labels": { "a": "b" } }, "spec": { "containers": [{ "name": "a", "image": "a" }] } });
    let workload = json!({ "spec": { "selector": { "matchLabels": { "a": "b" } }, "template": pod } });
    api.create(DAEMON_SET, "virt-handler", workload.clone()).await?;
    api.patch_status(DAEMON_SET, "virt-handler", json!({ "numberAvailable": 1 }))
        .await?;
    let doctor = async || run(&plane, &api, "doctor -o json").await?.json();
    for name in ["virt-api", "virt-controller"] {
        api.create(DEPLOYMENT, name, workload.clone()).await?;
        assert_finds(
            &doctor().await?,
            "kubevirt",
            "Failed",
            &[name, "no available Pod"],
        );
        let status = json!({ "replicas": 1, "readyReplicas": 1, "availableReplicas": 1 });
        api.patch_status(DEPLOYMENT, name, status).await?;
    }
    assert_finds(&doctor().await?, "kubevirt", "Passed", &[]);

    let spec = json!({
        "group": "subresources.kubevirt.io", "version": "v1", "groupPriorityMinimum": 1000, "versionPriority": 15,
        "service": { "namespace": "kubevirt", "name": "virt-api" },
    });
    api.within("")
        .create(
            API_SERVICE,
            "v1.subresources.kubevirt.io",
            json!({ "spec": spec }),
        )
        .await?;
    let report = eventually(|| async {
        let report = doctor().await?;
        ensure!(
            report.to_string().contains("virt-api does not answer"),
            "{report}"
        );
        Ok(report)
    });
    assert_finds(
        &report.await?,
        "kubevirt",
        "Failed",
        &["virt-api does not answer"],
    );
    Ok(())
}

async fn an_invalid_infra_namespace_gets_into_no_remedy() -> Result<()> {
    let layout = Layout::apart().await?;
    let namespace = json!({ "data": { "namespace": encode("vms; echo planted") } });
    layout.api.patch(SECRET, "infra", namespace).await?;
    let ran = run(
        management_of(&layout).await?,
        &layout.api,
        "doctor --infra-secret infra -o json",
    )
    .await?;
    let report = ran.json()?;
    assert_finds(&report, "credentials", "Failed", &["planted", "not a valid name"]);
    assert!(
        items(&report["findings"])
            .iter()
            .all(|finding| !finding["remedy"].to_string().contains("planted")),
        "{ran:?}"
    );
    Ok(())
}

async fn a_tenant_is_read_after_its_mirrors() -> Result<()> {
    let plane = unattended().await?;
    let api = plane.namespace(&unique("test")).await?;
    let (infra, tenant) = (
        TcpListener::bind("127.0.0.1:0").await?,
        TcpListener::bind("127.0.0.1:0").await?,
    );
    for (name, key, listener) in [
        ("infra", "kubeconfig", &infra),
        ("c-kubeconfig", "value", &tenant),
    ] {
        let address = listener.local_addr()?.to_string();
        api.create_secret(name, key, plane.kubeconfig_text("x", "vms", Some(&address)))
            .await?;
    }
    // Other tests run providers on this plane.
    let annotations =
        json!({ "cluster.x-k8s.io/managed-by": "test", "capk.cluster.x-k8s.io/infra-namespace": "vms" });
    let spec = json!({ "infraClusterSecretRef": { "name": "infra" } });
    cluster(
        &api,
        json!({ "metadata": { "annotations": annotations }, "spec": spec }),
    )
    .await?;

    let _doctor = capkv(plane, &api, "doctor")
        .arg(PATIENT)
        .stdout(std::process::Stdio::null())
        .spawn()?;
    let unanswered = timeout(Duration::from_secs(60), infra.accept()).await??;
    assert!(
        timeout(Duration::from_millis(500), tenant.accept())
            .await
            .is_err()
    );
    drop((infra, unanswered));
    timeout(Duration::from_secs(60), tenant.accept()).await??;
    Ok(())
}
