//! The tests that CI runs.

use anyhow::{Context, Result, ensure};
use capkv_lab::api::*;
use capkv_lab::demo::{self, full};
use capkv_lab::kinds::*;
use capkv_lab::management::PROVIDER_NAMESPACE;
use capkv_lab::plane::Plane;
use capkv_lab::process::feed;
use capkv_lab::wait::eventually;
use capkv_lab::{clusterctl, manual, sandbox};
use serde_json::{Value, json};

use crate::home;

capkv_lab::tests![
    a_cluster_serves_and_leaves_nothing,
    every_flavor_makes_two_clusters_in_a_namespace,
    clusterctl_understands_the_manual
];

async fn clusterctl_understands_the_manual() -> Result<()> {
    let program = clusterctl::program("clusterctl");
    ensure!(
        manual::check_commands("clusterctl init --wrong", Some(&program))
            .await
            .is_err()
    );
    manual::check_every_command(Some(&program)).await.map(drop)
}

async fn a_cluster_serves_and_leaves_nothing() -> Result<()> {
    let plane = home().await?;
    let api = plane.namespace("main-job").await?;
    let restricted =
        json!({ "metadata": { "labels": { "pod-security.kubernetes.io/enforce": "restricted" } } });
    plane.api.patch(NAMESPACE, &api.namespace, restricted).await?;
    let tenant = full::create(plane, &api, "main", "--flavor lb-kccm", 1, &[]).await?;
    demo::expose(&tenant, &api).await?;

    for (namespace, program) in [
        (PROVIDER_NAMESPACE, "provider"),
        (PROVIDER_NAMESPACE, "fleet"),
        ("main-job", "ccm"),
    ] {
        let pod = api
            .within(namespace)
            .list(POD, &format!("app.kubernetes.io/name=capkv-{program}"))
            .await?
            .pop()
            .context("no Pod")?;
        assert!(
            !pod["spec"].to_string().contains("runAsUser"),
            "OpenShift assigns the UID"
        );
        for field in [
            "/livenessProbe",
            "/readinessProbe",
            "/resources/requests/cpu",
            "/resources/requests/memory",
        ] {
            assert!(
                pod["spec"]["containers"][0].pointer(field).is_some(),
                "{} lacks {field}",
                name(&pod)
            );
        }
    }
    demo::delete_cluster(plane, &api, "main").await
}

async fn every_flavor_makes_two_clusters_in_a_namespace() -> Result<()> {
    let management = clusterctl::infra_cluster("flavors", None).await?;
    let plane = &management.plane;
    clusterctl::init(plane, "kubevirt").await?;
    clusterctl::until_serving(plane, "").await?;

    // One of those that KubeVirt installs, and some flavors name.
    let size = json!({ "spec": { "cpu": { "guest": 2 }, "memory": { "guest": "8Gi" } } });
    plane.api.create(CLUSTER_INSTANCETYPE, "u1.large", size).await?;

    let flavors = std::fs::read_to_string(sandbox::repository().join("templates/src/flavors"))?;
    let flavors = flavors
        .lines()
        .filter(|line| !line.starts_with('#'))
        .filter_map(|line| line.split(' ').next());
    let mut booting = Vec::new();
    for flavor in flavors {
        let api = plane.namespace(&format!("with-{flavor}")).await?;
        plane.apply_kustomization("config/infra", &api.namespace).await?;
        let kubeconfig = plane.kubeconfig_of(&api.namespace, "capkv-infra").await?;
        api.create_secret("external-infra-kubeconfig", "kubeconfig", kubeconfig)
            .await?;
        // YAML would read the second name as a boolean, if a template let it.
        for cluster in ["one", "true"] {
            create(plane, &api, flavor, cluster)
                .await
                .with_context(|| format!("{flavor}, {cluster}"))?;
        }
        booting.push((flavor, api));
    }
    assert_eq!(booting.len(), 21);
    for (flavor, api) in booting {
        if flavor == "kamaji" {
            submit_vms_of_templates(plane, &api).await
        } else if flavor.contains("talos") {
            api.until_all_ready(KV_CLUSTER, 2).await?;
            submit_vms_of_templates(plane, &api).await
        } else {
            api.until_all_ready(KV_MACHINE, 2).await.map(drop)
        }
        .context(flavor.to_owned())?;
    }
    Ok(())
}

/// `kubectl create` fails on a name that the other cluster has taken.
async fn create(plane: &Plane, api: &Api, flavor: &str, cluster: &str) -> Result<()> {
    let choice = if flavor == "default" {
        String::new()
    } else {
        format!("--flavor {flavor}")
    };
    let without_default = [
        ("SSH_AUTHORIZED_KEY", "ssh-ed25519 AAAA lab"),
        ("TALOS_VERSION", "v1.11"),
    ];
    let manifest = clusterctl::generate(plane, api, &format!("{cluster} {choice}"), &without_default).await?;
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&manifest)?;
    objects.retain(|object| {
        !["Talos", "Kamaji"]
            .iter()
            .any(|other| text(&object["kind"]).starts_with(other))
    });
    let checks_health = |object: &Value| object["kind"] == HEALTH_CHECK.name;
    ensure!(
        flavor == "topology" || objects.iter().any(checks_health),
        "no MachineHealthCheck"
    );
    let list = json!({ "apiVersion": "v1", "kind": "List", "items": objects });
    feed(
        &mut plane.kubectl("create --validate=strict -f -"),
        &list.to_string(),
    )
    .await
    .map(drop)
}

/// With no Talos or Kamaji controllers no Machine is made, so the VM templates are checked directly.
async fn submit_vms_of_templates(plane: &Plane, api: &Api) -> Result<()> {
    for template in api.list(KV_MACHINE_TEMPLATE, "").await? {
        let spec = &template["spec"]["template"]["spec"]["virtualMachineTemplate"]["spec"];
        let vm = json!({ "apiVersion": VM.api_version, "kind": VM.name, "metadata": { "name": "vm" }, "spec": spec });
        let submit = async || {
            feed(
                &mut plane.kubectl("create --validate=strict --dry-run=server -f -"),
                &vm.to_string(),
            )
            .await
        };
        eventually(submit).await?;
    }
    Ok(())
}
