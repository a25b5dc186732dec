//! Input past the stated limits, given to programs that may not take more than 128 MiB.

use anyhow::{Context, Result, ensure};
use capkv_lab::api::*;
use capkv_lab::grpc::Fields;
use capkv_lab::kinds::*;
use capkv_lab::management::PROVIDER_NAMESPACE;
use capkv_lab::network::next_port;
use capkv_lab::plane::Plane;
use capkv_lab::process::{Daemon, command, run};
use capkv_lab::wait::eventually;
use capkv_lab::{pki, sandbox};
use futures::future::{join_all, try_join_all};
use serde_json::{Value, json};
use tokio::process::Command;
use tonic::Code;

use crate::provider::autoscaler::Scaler;
use crate::support::capped::capped_at;
use crate::support::fixtures::*;
use crate::support::tenant::{Tenant, add_large_slices, expose, mirror_of};

capkv_lab::tests![
    shipped_deployments_have_limits_a_priority_and_a_budget,
    the_provider_refuses_what_is_too_large,
    the_ccm_refuses_what_is_too_large,
    too_many_nodes_are_refused_until_they_go,
    too_many_slices_are_refused_until_they_go
];

/// Each limit alone must hold in far less than any Deployment allows, so the program is not told of this cap.
fn capped(program: &str, arguments: &str) -> Command {
    let mut capped = capped_at(128 << 20, program, arguments);
    capped.env_remove("CAPKV_MEMORY_LIMIT");
    capped
}

fn capped_ccm(tenant: &Tenant, config: &str) -> Result<Daemon> {
    let arguments = tenant.ccm_arguments(config, "")?;
    Daemon::start(&unique("capped"), &mut capped("capkv-ccm", &arguments))
}

async fn shipped_deployments_have_limits_a_priority_and_a_budget() -> Result<()> {
    let installed =
        run(command("kubectl", "kustomize").arg(sandbox::repository().join("config/default"))).await?;
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&installed)?;
    let of_kind = |objects: &[Value], kind: &str| {
        Vec::from_iter(objects.iter().filter(|object| object["kind"] == kind).cloned())
    };
    // These are the ones that may have several replicas.
    let selectors = |kind| {
        Vec::from_iter(
            of_kind(&objects, kind)
                .iter()
                .map(|object| object["spec"]["selector"].clone()),
        )
    };
    assert_eq!(selectors("PodDisruptionBudget"), selectors("Deployment"));
    for flavor in ["autoscaler", "lb-csi", "ext-infra-kccm"] {
        let path = sandbox::repository().join(format!("templates/cluster-template-{flavor}.yaml"));
        objects.extend(serde_saphyr::from_multiple::<Value>(&std::fs::read_to_string(
            path,
        )?)?);
    }
    let class = of_kind(&objects, "PriorityClass").pop().context("no class")?;
    assert_eq!(class["preemptionPolicy"], "Never");
    for deployment in of_kind(&objects, "Deployment") {
        let pod = &deployment["spec"]["template"]["spec"];
        let has_limit = pod["containers"][0]["resources"]["limits"]["memory"].is_string();
        assert!(
            has_limit && pod["priorityClassName"] == name(&class),
            "{}",
            name(&deployment)
        );
    }
    Ok(())
}

/// Each with words of its refusal.
fn yaml_bombs() -> [(String, &'static str); 4] {
    let levels = (1..10).map(|level| {
        format!(
            "l{level}: &l{level} [{}]\n",
            format!("*l{},", level - 1).repeat(9)
        )
    });
    [
        (format!("a: {}", "b".repeat(300_000)), "larger than"),
        (
            format!("a: {}{}", "[".repeat(5000), "]".repeat(5000)),
            "nested more than",
        ),
        (format!("l0: &l0 a\n{}", levels.collect::<String>()), "aliases"),
        (
            format!("a: &a {}\nb: [{}]", "c".repeat(200_000), "*a,".repeat(90)),
            "aliases",
        ),
    ]
}

async fn the_provider_refuses_what_is_too_large() -> Result<()> {
    let plane = unattended().await?;
    let (api, identity) = (plane.namespace(&unique("test")).await?, pki::issue(["scaler"])?);
    let file = |name: &str, text: &str| sandbox::write(&format!("{}/{name}", api.namespace), text);
    for (name, text) in [
        ("tls.crt", &identity.certificate),
        ("tls.key", &identity.key),
        ("ca.crt", &identity.authority),
    ] {
        file(name, text)?;
    }
    let (folder, ports) = (
        format!("{}/{}", sandbox::STATE, api.namespace),
        [next_port(), next_port()],
    );
    let arguments = format!(
        "--kubeconfig={} --namespace={} --health-addr=0 --diagnostics-address=0 --webhook-port={} --webhook-cert-dir={folder}",
        file(
            "kubeconfig",
            &plane.kubeconfig_of(PROVIDER_NAMESPACE, "capk-manager").await?
        )?,
        api.namespace,
        ports[0],
    );
    let mut provider = Daemon::start(&unique("capped"), &mut capped("capkv-provider", &arguments))?;
    cluster(
        &api,
        json!({ "spec": { "infraClusterSecretRef": { "name": "0" } } }),
    )
    .await?;
    for (index, (bomb, words)) in yaml_bombs().into_iter().enumerate() {
        api.create_secret(&index.to_string(), "kubeconfig", bomb).await?;
        api.patch(
            KV_CLUSTER,
            "c",
            json!({ "spec": { "infraClusterSecretRef": { "name": index.to_string() } } }),
        )
        .await?;
        let is_refused = |message: &str| message.contains(&format!("/{index} ")) && message.contains(words);
        api.until(KV_CLUSTER, "c", |cluster| {
            is_refused(text(&condition(cluster, "Ready")["message"]))
        })
        .await?;
    }

    let mut config = kube::Config::new(format!("https://127.0.0.1:{}", ports[0]).parse()?);
    (config.accept_invalid_certs, config.root_cert) = (true, Some(Vec::new()));
    let webhook = kube::Client::try_from(config)?;
    let review = async |start: &str, filler: &str, count: usize, end: &str| {
        let body = [start, &filler.repeat(count), end].concat();
        let request =
            http::Request::post("/validate-infrastructure-cluster-x-k8s-io-v1alpha1-kubevirtmachinetemplate");
        let request = request
            .header("content-type", "application/json")
            .body(body.into_bytes().into())?;
        anyhow::Ok(webhook.send(request).await?.status().as_u16())
    };
    let many_values = review(
        r#"{"request":{"object":{"spec":{"template":{"spec":["#,
        "0,",
        3_500_000,
        "0]}}}}}",
    );
    assert_eq!(many_values.await?, 200);
    for status in join_all((0..24).map(|_| review("", "x", 7_000_000, ""))).await {
        assert_eq!(status?, 400);
    }
    // The connection may be closed before the refusal has been read.
    eventually(async || {
        ensure!(review("", " ", 7_400_000, "{}").await? == 413);
        Ok(())
    })
    .await?;
    assert!(provider.terminate().await?.success());

    let arguments = format!(
        "autoscaler --kubeconfig={} --namespace={} --cluster-name=c --cert-dir={folder} --listen=:{}",
        plane.kubeconfig, api.namespace, ports[1]
    );
    let mut service = Daemon::start(&unique("capped"), &mut capped("capkv-provider", &arguments))?;
    until_logged(&service, "started").await?;
    let scaler = Scaler {
        api,
        address: format!("https://127.0.0.1:{}", ports[1]),
        identity,
    };
    let remove =
        |empty_nodes: usize| scaler.refusal("NodeGroupDeleteNodes", Fields([0x0a, 0].repeat(empty_nodes)));
    assert_eq!(remove(600_000).await, Code::OutOfRange);
    assert_eq!(
        join_all((0..8).map(|_| remove(500_000))).await,
        [Code::NotFound; 8]
    );
    assert!(service.terminate().await?.success());
    Ok(())
}

async fn the_ccm_refuses_what_is_too_large() -> Result<()> {
    for (bomb, words) in yaml_bombs() {
        let bomb = if words == "larger than" {
            bomb.repeat(4)
        } else {
            bomb
        };
        let arguments = format!("--cloud-config={}", sandbox::write(&unique("bomb"), bomb)?);
        let refusal = run(&mut capped("capkv-ccm", &arguments))
            .await
            .unwrap_err()
            .to_string();
        assert!(
            refusal.contains("exit status: 1") && refusal.contains(words),
            "{refusal:.500}"
        );
    }

    let tenant = Tenant::start().await?;
    for index in 0..12 {
        expose(&tenant, &format!("web-{index}"), json!({})).await?;
    }
    let mut ccm = capped_ccm(&tenant, "loadBalancer: {maxMirrors: 3}")?;
    eventually(|| async {
        let (events, services) = (
            tenant.api.list(EVENT, "").await?,
            tenant.api.list(SERVICE, "").await?,
        );
        let is_refused = |service| {
            events.iter().any(|event| {
                event["involvedObject"]["name"] == name(service)
                    && text(&event["message"]).contains("limit of 3")
            })
        };
        let served = services
            .iter()
            .filter(|service| !ingress(service).is_empty())
            .count();
        let refused = services
            .iter()
            .filter(|service| ingress(service).is_empty() && is_refused(service))
            .count();
        ensure!(
            (served, refused) == (3, 9),
            "{served} are served and {refused} refused"
        );
        Ok(())
    })
    .await?;
    assert_eq!(tenant.infra.list(SERVICE, "").await?.len(), 3);
    assert!(ccm.terminate().await?.success());
    Ok(())
}

/// They are also too large for one page, and would exceed the cap if they were read in one.
async fn too_many_nodes_are_refused_until_they_go() -> Result<()> {
    let (plane, tenant) = (unattended().await?, Plane::start(&unique("tenant")).await?);
    let api = plane.namespace(&unique("test")).await?;
    let ballast = json!({ "metadata": { "annotations": { "alpha.kubernetes.io/provided-node-ip": "x".repeat(250_000) } } });
    let names: Vec<_> = (0..200).map(|index| format!("ballast-{index}")).collect();
    for some in names.chunks(10) {
        try_join_all(
            some.iter()
                .map(|name| tenant.api.create(NODE, name, ballast.clone())),
        )
        .await?;
    }
    tenant.api.create(NODE, "m", json!({})).await?;
    let arguments = format!(
        "--kubeconfig={} --namespace={} --health-addr=0 --diagnostics-address=0 --webhook-port=0",
        plane.kubeconfig, api.namespace
    );
    let mut provider = Daemon::start(&unique("capped"), &mut capped("capkv-provider", &arguments))?;
    api.create_secret("c-kubeconfig", "value", std::fs::read(&tenant.kubeconfig)?)
        .await?;
    ready_cluster(&api, json!({})).await?;
    machine(&api, "m", json!({})).await?;
    api.until(KV_MACHINE, "m", |machine| {
        machine["status"]
            .to_string()
            .contains("Nodes exceed the limit of 16 MiB")
    })
    .await?;

    try_join_all(names[10..].iter().map(|name| tenant.api.delete(NODE, name))).await?;
    tenant
        .api
        .until(NODE, "m", |node| node["spec"]["providerID"] == "kubevirt://m")
        .await?;
    assert!(provider.terminate().await?.success());
    Ok(())
}

async fn too_many_slices_are_refused_until_they_go() -> Result<()> {
    let tenant = Tenant::start().await?;
    let (first, second) = (tenant.worker("first").await?, tenant.worker("second").await?);
    let local = json!({ "spec": { "externalTrafficPolicy": "Local" } });
    let (service, _) = expose(&tenant, "web", local).await?;
    tenant
        .place_pods("web", &[("192.0.2.1", Some("first"), true)])
        .await?;
    let backends = async || {
        let slices = tenant
            .infra
            .list(
                SLICE,
                &format!("kubernetes.io/service-name={}", mirror_of(&service)),
            )
            .await?;
        let endpoints = slices.iter().flat_map(|slice| items(&slice["endpoints"]));
        anyhow::Ok(
            endpoints
                .map(|endpoint| text(&endpoint["addresses"][0]).to_owned())
                .collect::<Vec<_>>(),
        )
    };
    let until_backend = async |address: &str| {
        eventually(async || {
            let found = backends().await?;
            ensure!(found == [address], "the backends are {found:?}");
            Ok(())
        })
        .await
    };
    let mut ccm = capped_ccm(&tenant, "")?;
    until_backend(&first).await?;

    let names = add_large_slices(&tenant.api, 100).await?;
    let until_refused = async |times: usize| {
        eventually(async || {
            let events = tenant.api.list(EVENT, "").await?;
            let refusals = events.iter().filter(|event| {
                text(&event["message"]).contains("EndpointSlices exceed the limit of 32 MiB")
            });
            ensure!(refusals.count() >= times);
            Ok(())
        })
        .await
    };
    until_refused(1).await?;
    assert!(ccm.terminate().await?.success());
    tenant
        .place_pods("web", &[("192.0.2.2", Some("second"), true)])
        .await?;
    let mut ccm = capped_ccm(&tenant, "")?;
    until_refused(2).await?;
    assert_eq!(backends().await?, [first]);

    try_join_all(names[10..].iter().map(|name| tenant.api.delete(SLICE, name))).await?;
    until_backend(&second).await?;
    assert!(ccm.terminate().await?.success());
    Ok(())
}
