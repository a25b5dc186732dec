//! Each variable of the `production` class reaches what the real Cluster API and capkv make. No guest boots.

use anyhow::{Context, Result, ensure};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::plane::Plane;
use capkv_lab::production::{self, CACHED_IMAGE};
use capkv_lab::wait::eventually;
use serde_json::{Value, json};

const AUTHORITY: &str = "-----BEGIN CERTIFICATE-----\r\nAAAA\r\n-----END CERTIFICATE-----\r\n";
const DIGEST: &str = "sha256:aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa";
const COMMAND: &str = "echo 'a: \"b\"' # c";

fn ensure_has(object: &Value, part: Value) -> Result<()> {
    ensure!(
        merged(object.clone(), part.clone()) == *object,
        "{object} lacks {part}"
    );
    Ok(())
}

/// The first object of a kind with this label.
async fn until_one(api: &Api, kind: Kind, labels: &str) -> Result<Value> {
    eventually(async || {
        api.list(kind, labels)
            .await?
            .pop()
            .with_context(|| format!("no {} has {labels}", kind.name))
    })
    .await
}

pub async fn check(plane: &Plane) -> Result<()> {
    let api = plane.namespace("with-production").await?;
    let image = ("NODE_VM_IMAGE_TEMPLATE", "localhost:5000/lab/node:v1.34.3");
    production::apply(plane, &api, "plain", &[image], json!({})).await?;
    let topology = json!({ "version": "v1.34.3", "controlPlane": { "replicas": 3 } });
    let plain = api.get(CLUSTER, "plain").await?["spec"].take();
    ensure_has(
        &plain,
        json!({ "clusterNetwork": { "serviceDomain": "cluster.local" }, "topology": topology }),
    )?;
    ensure!(plain["topology"]["workers"]["machineDeployments"][0]["replicas"] == 2);

    let pool = json!({ "apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": "lan" });
    let variables = json!({
        "sshKeys": ["ssh-ed25519 AAAAC3+/= a: comment #1\r\n"], "trustedCA": AUTHORITY, "preKubeadmCommands": [COMMAND],
        "registryMirror": "https://mirror.test", "proxy": { "url": "http://a:b%40@proxy.test", "noProxy": [".test"] },
        "oidc": { "issuerURL": "https://login.test", "clientID": "123" }, "separateHosts": true,
        "cloudConfig": { "loadBalancer": { "allowLoadBalancerIP": true } }, "autoscalerVersion": "v1.34.3",
        "isolation": { "allowOutside": false, "egress": [{ "cidr": "10.1.0.0/16" }] },
        "imageCache": { "enabled": false }, "imageImport": { "secretRef": "login" },
    });
    let pinned = format!("localhost:5000/lab/node:v1.34.3@{DIGEST}");
    let environment = [
        ("NODE_VM_IMAGE_TEMPLATE", pinned.as_str()),
        ("KUBERNETES_VERSION", "v1.34.3"),
        ("NETWORK_PLUGIN", "false"),
        ("NETWORK_KEEPS_ADDRESSES", "true"),
        ("STORAGE_CLASS_NAME", "fast"),
        ("REGISTRY_CIDR", "10.2.0.5"),
    ];
    // YAML would read this name as a boolean, if a template let it.
    production::apply(plane, &api, "true", &environment, variables).await?;
    let sized = json!({ "instancetype": "u1.large", "gpus": ["nvidia.com/a", "nvidia.com/a"], "secondaryNetwork": { "name": "lan", "addressPool": pool } });
    production::add_pool(&api, "true", "gpu", 0, sized).await?;

    // The test is the importer.
    let image = until_one(&api, DATA_VOLUME, CACHED_IMAGE).await?;
    api.patch_status(DATA_VOLUME, name(&image), json!({ "phase": "Succeeded" }))
        .await?;
    until_one(&api, VM, &format!("{CLUSTER_NAME}=plain")).await?;
    check_clusters(&api).await?;
    check_member(&api).await?;

    let pool_name = "topology.cluster.x-k8s.io/deployment-name=gpu";
    let template = until_one(&api, KV_MACHINE_TEMPLATE, pool_name).await?;
    api.until_condition(KV_MACHINE_TEMPLATE, name(&template), "VMAccepted", "VMAccepted")
        .await?;
    let offers_gpus = |template: &Value| {
        template["status"]["capacity"] == json!({ "cpu": "2", "memory": "8Gi", "nvidia.com/gpu": "2" })
    };
    api.until(KV_MACHINE_TEMPLATE, name(&template), offers_gpus)
        .await?;
    ensure_has(
        &template["spec"]["template"]["spec"],
        json!({ "staticAddresses": [{ "network": "secondary", "poolRef": pool }] }),
    )
}

async fn check_clusters(api: &Api) -> Result<()> {
    let mut policy =
        json!({ "allowedAnnotations": [], "allowLoadBalancerIP": false, "maxMirrors": 20, "maxPorts": 100 });
    let plain = until_one(api, KV_CLUSTER, &format!("{CLUSTER_NAME}=plain")).await?["spec"].take();
    let storage = json!({ "storageClasses": [{ "name": "kubevirt", "default": true }] });
    ensure!(
        plain["addons"]
            == json!({ "cloudController": { "loadBalancer": policy }, "network": {}, "storage": storage }),
        "{plain}"
    );
    ensure_has(
        &plain,
        json!({ "isolation": {}, "networkKeepsAddresses": false, "csiVolumes": { "deletionPolicy": "Retain" } }),
    )?;

    policy["allowLoadBalancerIP"] = json!(true);
    let edited = until_one(api, KV_CLUSTER, &format!("{CLUSTER_NAME}=true")).await?["spec"].take();
    let addons = json!({ "cloudController": { "loadBalancer": policy }, "autoscaler": { "version": "v1.34.3" }, "storage": storage });
    ensure!(edited["addons"] == addons, "{edited}");
    let isolation =
        json!({ "allowOutside": false, "egress": [{ "cidr": "10.1.0.0/16" }, { "cidr": "10.2.0.5" }] });
    ensure_has(
        &edited,
        json!({ "isolation": isolation, "networkKeepsAddresses": true }),
    )
}

/// Its VM, and the user data that this boots from.
async fn check_member(api: &Api) -> Result<()> {
    let vm = until_one(api, VM, &format!("{CLUSTER_NAME}=true")).await?;
    api.until_reason(KV_MACHINE, name(&vm), "Ready").await?;
    let disk = json!({
        "storage": { "storageClassName": "fast", "accessModes": ["ReadWriteMany"] },
        "source": { "registry": { "url": format!("docker://localhost:5000/lab/node@{DIGEST}"), "secretRef": "login" } },
    });
    ensure_has(&vm["spec"]["dataVolumeTemplates"][0]["spec"], disk)?;
    let apart = &vm["spec"]["template"]["spec"]["affinity"]["podAntiAffinity"];
    ensure!(
        apart["requiredDuringSchedulingIgnoredDuringExecution"].is_array(),
        "{apart}"
    );
    api.until_condition(KV_MACHINE, name(&vm), "VMLiveMigratable", "VMLiveMigratable")
        .await?;

    let secret = api.get(SECRET, &format!("{}-userdata", name(&vm))).await?;
    let user_data: Value = serde_saphyr::from_slice(&decode(&secret["data"]["userdata"])?)?;
    ensure_has(
        &user_data["users"][0],
        json!({ "name": "ops", "ssh_authorized_keys": ["ssh-ed25519 AAAAC3+/="] }),
    )?;
    ensure!(
        items(&user_data["runcmd"]).contains(&json!(COMMAND)),
        "{}",
        user_data["runcmd"]
    );
    let authority = encode(AUTHORITY.replace('\r', "").trim());
    for (ending, words) in [
        ("capkv.crt", authority.as_str()),
        ("hosts.toml", r#"[host."https://mirror.test"]"#),
        (
            "proxy.conf",
            r#""HTTPS_PROXY=http://a:b%%40@proxy.test" "NO_PROXY=localhost,127.0.0.1,.test""#,
        ),
        ("kubeadm.yaml", "oidc-client-id\n    value: \"123\""),
    ] {
        let file = items(&user_data["write_files"])
            .iter()
            .find(|file| text(&file["path"]).ends_with(ending));
        let content = text(&file.with_context(|| format!("no {ending}"))?["content"]);
        ensure!(content.contains(words), "{ending} lacks {words}: {content}");
    }
    Ok(())
}
