//! The tests that CI runs.

use anyhow::{Context, Result, ensure};
use capkv_lab::api::*;
use capkv_lab::demo::{self, full};
use capkv_lab::kinds::*;
use capkv_lab::management::{Management, PROVIDER_NAMESPACE};
use capkv_lab::plane::Plane;
use capkv_lab::process::feed;
use capkv_lab::wait::eventually;
use capkv_lab::{clusterctl, manual, sandbox};
use serde_json::{Value, json};

use crate::{home, production_variables};

capkv_lab::tests![
    a_cluster_serves_and_leaves_nothing,
    every_flavor_makes_two_clusters_in_a_namespace,
    each_variable_of_the_production_class_has_its_effect,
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
    let management = without_guests("flavors").await?;
    let plane = &management.plane;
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
    check_domain_and_users(plane).await?;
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
        upgrade(plane, &api, flavor)
            .await
            .with_context(|| format!("upgrading {flavor}"))?;
    }
    Ok(())
}

async fn each_variable_of_the_production_class_has_its_effect() -> Result<()> {
    production_variables::check(&without_guests("variables").await?.plane).await
}

/// A management cluster whose VMs do not boot.
async fn without_guests(name: &str) -> Result<Management> {
    let management = clusterctl::infra_cluster(name, None).await?;
    clusterctl::init(&management.plane, "kubevirt").await?;
    clusterctl::until_serving(&management.plane, "").await?;
    // One of those that KubeVirt installs, and some flavors name.
    let size = json!({ "spec": { "cpu": { "guest": 2 }, "memory": { "guest": "8Gi" } } });
    management
        .plane
        .api
        .create(CLUSTER_INSTANCETYPE, "u1.large", size)
        .await?;
    Ok(management)
}

/// The domain and the account reach a node's user data, through a flavor's variables and through the ClusterClass's.
async fn check_domain_and_users(plane: &Plane) -> Result<()> {
    const KEY: &str = "ssh-ed25519 AAAAC3+/=";
    let (api, users) = (
        plane.namespace("with-users").await?,
        json!([{ "name": "ops", "sshAuthorizedKeys": [KEY] }]),
    );
    let config = format!("users: {users}");
    let variables = [("DNS_DOMAIN", "own.test"), ("NODE_CONFIG", &config)];
    for flavor in ["lb", "topology"] {
        let mut objects = generate(plane, &api, flavor, flavor, &variables).await?;
        let of_class = objects
            .iter_mut()
            .find_map(|object| object.pointer_mut("/spec/topology/variables"));
        if let Some(list) = of_class.and_then(Value::as_array_mut) {
            list.push(json!({ "name": "users", "value": users }));
        }
        submit(plane, "create", objects).await?;
    }
    for machine in api.until_all_ready(KV_MACHINE, 2).await? {
        let secret = api.get(SECRET, &format!("{}-userdata", name(&machine))).await?;
        let user_data = String::from_utf8(decode(&secret["data"]["userdata"])?)?;
        ensure!(
            user_data.contains(KEY) && user_data.contains("dnsDomain: own.test"),
            "{}",
            name(&machine)
        );
    }
    Ok(())
}

/// The same flavor with a new version and image is accepted, and whatever makes machines then has both.
async fn upgrade(plane: &Plane, api: &Api, flavor: &str) -> Result<()> {
    const NEXT: [(&str, &str); 2] = [
        ("KUBERNETES_VERSION", "v1.35.0+vendor.1"),
        ("NODE_VM_IMAGE_TEMPLATE", "next-image"),
    ];
    let mut objects = generate(plane, api, flavor, "one", &NEXT).await?;
    let (all, mut makers) = (objects.clone(), 0);
    for maker in all
        .iter()
        .filter(|object| object["spec"].to_string().contains(NEXT[0].1))
    {
        let paths = [
            "/spec/machineTemplate/spec/infrastructureRef",
            "/spec/template/spec/infrastructureRef",
            "/spec/infrastructureTemplate",
        ];
        let is_it = |object: &&Value| {
            let mut references = paths.iter().filter_map(|path| maker.pointer(path));
            references
                .any(|reference| reference["kind"] == object["kind"] && reference["name"] == name(object))
        };
        let holder = all.iter().find(is_it).unwrap_or(maker);
        ensure!(
            maker["kind"] == "KamajiControlPlane" || holder.to_string().contains(NEXT[1].1),
            "{} lacks the image",
            name(maker)
        );
        makers += 1;
    }
    ensure!(
        makers == if flavor == "topology" { 1 } else { 2 },
        "{makers} objects have the version"
    );
    // Cluster API upgrades no topology whose control plane is still starting.
    objects.retain(|object| object["kind"] != CLUSTER.name || flavor != "topology");
    if objects.is_empty() {
        return Ok(());
    }
    submit(
        plane,
        "apply --server-side --force-conflicts --dry-run=server",
        objects,
    )
    .await
}

/// `kubectl create` fails on a name that the other cluster has taken.
async fn create(plane: &Plane, api: &Api, flavor: &str, cluster: &str) -> Result<()> {
    let objects = generate(plane, api, flavor, cluster, &[]).await?;
    let checks_health = |object: &Value| object["kind"] == HEALTH_CHECK.name;
    ensure!(
        flavor == "topology" || objects.iter().any(checks_health),
        "no MachineHealthCheck"
    );
    submit(plane, "create", objects).await
}

async fn generate(
    plane: &Plane,
    api: &Api,
    flavor: &str,
    cluster: &str,
    variables: &[(&str, &str)],
) -> Result<Vec<Value>> {
    let choice = if flavor == "default" {
        String::new()
    } else {
        format!("--flavor {flavor}")
    };
    let without_default = [
        ("SSH_AUTHORIZED_KEY", "ssh-ed25519 AAAA lab"),
        ("TALOS_VERSION", "v1.11"),
    ];
    let variables = [variables, &without_default].concat();
    let manifest = clusterctl::generate(plane, api, &format!("{cluster} {choice}"), &variables).await?;
    Ok(serde_saphyr::from_multiple(&manifest)?)
}

/// Leaves out the kinds that the lab does not have.
async fn submit(plane: &Plane, verb: &str, mut objects: Vec<Value>) -> Result<()> {
    objects.retain(|object| {
        !["Talos", "Kamaji"]
            .iter()
            .any(|other| text(&object["kind"]).starts_with(other))
    });
    let list = json!({ "apiVersion": "v1", "kind": "List", "items": objects });
    feed(
        &mut plane.kubectl(&format!("{verb} --validate=strict -f -")),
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
