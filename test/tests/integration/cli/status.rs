//! `capkv status`.

use anyhow::{Result, ensure};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::plane::ADMIN_TOKEN;
use capkv_lab::process::Daemon;
use capkv_lab::stand_in::addresses::MANUAL;
use capkv_lab::tests;
use capkv_lab::wait::eventually;
use serde_json::{Value, json};

use crate::support::command::*;
use crate::support::fixtures::*;
use crate::support::layout::Layout;
use crate::support::tenant::{Tenant, expose, readiness};

in_both_layouts![a_watch_shows_each_obstacle_and_ends_when_the_cluster_is_ready];
tests![
    a_silent_cluster_hides_only_its_own_part,
    services_lead_to_their_mirrors_and_backends
];

async fn a_watch_shows_each_obstacle_and_ends_when_the_cluster_is_ready(layout: Layout) -> Result<()> {
    let (plane, api, name) = (management_of(&layout).await?, &layout.api, unique("m"));
    layout.ready_cluster(json!({})).await?;
    let tenant = join_tenant(api).await?;
    machine_with(api, &name, json!({}), json!({})).await?;
    let mut watch = Daemon::start(
        &unique("watch"),
        capkv(plane, api, "status c --watch").arg(PATIENT),
    )?;
    until_logged(&watch, "Waiting for the control plane to start").await?;
    run(plane, api, "status c -w --timeout 200ms")
        .await?
        .assert(1, "is not ready after");

    reach(api, "controlPlaneInitialized").await?;
    api.create_secret(&name, "value", USER_DATA).await?;
    api.patch(
        MACHINE,
        &name,
        json!({ "spec": { "bootstrap": { "dataSecretName": name } } }),
    )
    .await?;
    let hostile = "NetworkPluginNotReady \x1b]0;title\x07\u{9b}2J";
    let status = json!({ "conditions": [{ "type": "Ready", "status": "False", "message": hostile }] });
    tenant
        .api
        .create(NODE, &name, json!({ "status": status }))
        .await?;
    until_logged(&watch, "Next: Install a network plugin").await?;
    for format in ["", "-o json", "-o yaml"] {
        let ran =
            Ran::of(capkv(plane, api, &format!("status c {PATIENT} {format}")).env("CLICOLOR_FORCE", "1"))
                .await?;
        ran.assert(0, "NetworkPluginNotReady");
        for forbidden in ["\x1b]", "\x07", "\u{9b}", "hush", ADMIN_TOKEN] {
            assert!(!ran.out.contains(forbidden), "{forbidden:?} in {ran:?}");
        }
    }

    tenant.api.patch_status(NODE, &name, readiness("True")).await?;
    assert!(watch.ended_soon().await?.success(), "{}", watch.log());
    let report = run(plane, api, "status c -o json").await?.json()?;
    let (vm, vmi) = (
        descend(&report, &["Machine", "VirtualMachine"]),
        layout.infra.get(VMI, &name).await?,
    );
    assert_eq!(report["ready"], true);
    assert_eq!(vm["name"], format!("{}/{name}", layout.infra.namespace));
    assert!(
        items(&vm["details"]).contains(&vmi["status"]["interfaces"][0]["ipAddress"]),
        "{vm}"
    );
    assert_eq!(
        descend(&report, &["Machine", "VirtualMachine", "Host"])["name"],
        "host"
    );
    assert_eq!(
        descend(&report, &["Machine", "VirtualMachine", "Node"])["name"],
        name
    );
    Ok(())
}

async fn a_silent_cluster_hides_only_its_own_part() -> Result<()> {
    let layout = Layout::apart().await?;
    let (plane, api) = (management_of(&layout).await?, &layout.api);
    let silent = std::net::TcpListener::bind("127.0.0.1:0")?;
    let address = silent.local_addr()?.to_string();
    api.create_secret(
        "silent",
        "kubeconfig",
        plane.kubeconfig_text("x", "vms", Some(&address)),
    )
    .await?;
    let mut with_program: Value = serde_json::from_str(&plane.kubeconfig_text("x", "default", None))?;
    with_program["users"][0]["user"] = json!({ "exec": { "command": "true" } });
    api.create_secret("c-kubeconfig", "value", with_program.to_string())
        .await?;
    layout.ready_cluster(json!({})).await?;
    ready_machine(api, "near").await?;
    let recorded = json!({ "capk.cluster.x-k8s.io/infra-namespace": "vms", "cluster.x-k8s.io/paused": "" });
    let spec = json!({ "infraClusterSecretRef": { "name": "silent" } });
    machine(
        api,
        "far",
        json!({ "metadata": { "annotations": recorded }, "spec": spec }),
    )
    .await?;

    let tree = eventually(|| async {
        let tree = Ran::of(&mut capkv(plane, api, "status c --request-timeout 1s")).await?;
        ensure!(
            tree.out
                .contains(&format!("VirtualMachine {}/near  Ready", layout.infra.namespace)),
            "{tree:?}"
        );
        Ok(tree)
    })
    .await?;
    tree.assert(0, "VirtualMachine vms/far  Unknown: Unreachable");
    tree.assert(0, &format!("{address}/: no answer within 1s"));
    tree.assert(0, "Next: Check that the cluster is up");
    tree.assert(0, "it sets `exec`, which is not allowed");
    Ok(())
}

async fn services_lead_to_their_mirrors_and_backends() -> Result<()> {
    let (plane, tenant) = (management().await?, Tenant::start().await?);
    let api = &tenant.infra;
    cluster(api, json!({})).await?;
    api.create_secret(
        "c-kubeconfig",
        "value",
        tenant.plane.kubeconfig_text(ADMIN_TOKEN, "default", None),
    )
    .await?;
    let address = tenant.worker("w").await?;
    let (_, mirror) = expose(
        &tenant,
        "web",
        json!({ "metadata": { "annotations": { MANUAL: "" } } }),
    )
    .await?;
    let until = async |kinds: &[&str], field: &str, expected: &str| {
        eventually(|| async {
            let report = run(plane, api, "status c -o json").await?.json()?;
            let line = descend(&report, kinds);
            ensure!(
                line[field] == expected,
                "{kinds:?} has no {field} {expected}: {report}"
            );
            Ok(line.clone())
        })
        .await
    };
    until(&["Tenant", "Service"], "reason", "NoMirror").await?;

    let _ccm = tenant.ccm("", "")?;
    let waiting = until(&["Tenant", "Service", "Mirror"], "reason", "NoAddress").await?;
    assert_eq!(waiting["name"], format!("{}/{mirror}", api.namespace));
    assert!(text(&waiting["next"]).contains("load-balancer implementation"));

    let given = json!({ "loadBalancer": { "ingress": [{ "ip": "192.0.2.11" }] } });
    api.patch_status(SERVICE, &mirror, given).await?;
    let service = until(&["Tenant", "Service"], "state", "Ready").await?;
    assert_eq!(
        service["details"],
        json!([ingress(&api.get(SERVICE, &mirror).await?)])
    );
    let backend = until(&["Tenant", "Service", "Mirror", "Backend"], "name", &address).await?;
    assert_eq!(backend["details"], json!(["VM w"]));
    Ok(())
}
