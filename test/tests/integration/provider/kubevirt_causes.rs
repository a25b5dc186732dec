//! What a machine says when KubeVirt cannot start, stop or restart its VM.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::network::Host;
use capkv_lab::stand_in::kubevirt::steer::{self, Command, StartFailure};
use capkv_lab::vm_specs;
use serde_json::{Value, json};

use crate::support::command::{descend, management_of, run};
use crate::support::fixtures::*;
use crate::support::layout::Layout;

capkv_lab::tests![
    a_crash_loop_keeps_its_cause_without_the_right_to_read_events,
    a_guest_that_refuses_ssh_is_still_booting,
    a_halted_vm_is_not_said_to_be_restarted,
];
in_both_layouts![
    a_cause_in_a_condition_or_only_in_an_event_is_given,
    a_lost_host_is_named_with_the_way_out
];

async fn until_explained(api: &Api, name: &str, words: &str) -> Result<Value> {
    api.until(KV_MACHINE, name, |machine| {
        text(&condition(machine, "Ready")["message"]).contains(words)
    })
    .await
}

async fn a_cause_in_a_condition_or_only_in_an_event_is_given(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    let passt = vm_specs::instance(json!({
        "networks": [{ "name": "default", "pod": {} }],
        "domain": { "devices": { "interfaces": [{ "name": "default", "passtBinding": {} }] } },
    }));
    let out_of_files = StartFailure::StuckWithOnlyAnEvent.because("passt: Too many open files");
    machine(api, "passt", with_vm(merged(passt, out_of_files))).await?;
    machine(api, "stuck", with_vm(StartFailure::Stuck.because("no such CPU"))).await?;
    machine(api, "diskless", with_vm(vm_specs::claim("absent"))).await?;

    until_explained(api, "diskless", "absent does not exist").await?;
    until_explained(api, "stuck", "no such CPU").await?;
    assert_eq!(api.until_event("stuck", "VMStartFailed").await?, "no such CPU");
    assert_explains(
        &until_explained(api, "passt", "Too many open files").await?,
        "list the ports",
    );

    // A cause does not outlive the start that follows it.
    steer::let_start(infra, "stuck").await?;
    api.until_reason(KV_MACHINE, "stuck", "Ready").await?;
    steer::virtctl(infra, "stuck", Command::Stop).await?;
    let stopped = until_explained(api, "stuck", "virtctl start").await?;
    assert!(
        !stopped["status"].to_string().contains("no such CPU"),
        "{stopped}"
    );
    Ok(())
}

async fn a_crash_loop_keeps_its_cause_without_the_right_to_read_events() -> Result<()> {
    let layout = Layout::apart().await?;
    let Layout { api, infra, .. } = &layout;
    let role = infra.get(ROLE, "capkv-infra").await?;
    let rules: Vec<_> = items(&role["rules"])
        .iter()
        .filter(|rule| rule["resources"] != json!(["events"]))
        .collect();
    assert_eq!(rules.len() + 1, items(&role["rules"]).len());
    infra
        .patch(ROLE, "capkv-infra", json!({ "rules": rules }))
        .await?;
    layout.ready_cluster(json!({})).await?;
    machine(api, "m", with_vm(StartFailure::CrashLoop.because("no such CPU"))).await?;
    until_explained(api, "m", "CrashLoopBackOff. KubeVirt's last error: no such CPU")
        .await
        .map(drop)
}

async fn a_lost_host_is_named_with_the_way_out(layout: Layout) -> Result<()> {
    let Layout {
        api,
        infra,
        infra_plane,
        ..
    } = &layout;
    layout.ready_cluster(json!({})).await?;
    let rack = json!({ "lab.test/rack": unique("rack") });
    let host = add_host(infra_plane, rack.clone(), json!([])).await?;
    machine(
        api,
        "m",
        with_vm(vm_specs::instance(json!({ "nodeSelector": rack }))),
    )
    .await?;
    api.until_reason(KV_MACHINE, "m", "Ready").await?;

    steer::lose_host(infra, &host, true).await?;
    until_explained(api, "m", &format!("It is on host {host}. If that host is lost")).await?;
    let report = run(management_of(&layout).await?, api, "status c -o json")
        .await?
        .json()?;
    let line = descend(&report, &["Machine", "VirtualMachine", "Host"]);
    // An infra Secret may not read Nodes.
    let expected = if layout.secret.is_null() {
        "NotReady"
    } else {
        "Unknown"
    };
    assert_eq!(
        (text(&line["name"]), text(&line["state"])),
        (host.as_str(), expected)
    );

    api.delete(KV_MACHINE, "m").await?;
    let deleting = api.until_reason(KV_MACHINE, "m", "Deleting").await?;
    assert_explains(&deleting, &format!("to stop on host {host}"));
    assert_explains(&deleting, "delete its Node");
    infra_plane.api.delete(NODE, &host).await?;
    api.until_gone(KV_MACHINE, "m").await
}

async fn a_guest_that_refuses_ssh_is_still_booting() -> Result<()> {
    let api = namespace().await?;
    ready_cluster(&api, json!({})).await?;
    machine(
        &api,
        "m",
        json!({ "spec": { "virtualMachineBootstrapCheck": { "checkStrategy": "ssh" } } }),
    )
    .await?;
    let vmi = api.until(VMI, "m", is_ready).await?;
    let _guest = Host::attach(text(&vmi["status"]["interfaces"][0]["ipAddress"]).parse()?).await?;
    let refused = until_explained(&api, "m", "connection refused").await?;
    assert_explains(&refused, "The guest is still booting");
    assert!(!text(&condition(&refused, "Ready")["message"]).contains("checkStrategy"));
    Ok(())
}

async fn a_halted_vm_is_not_said_to_be_restarted() -> Result<()> {
    let api = namespace().await?;
    ready_cluster(&api, json!({})).await?;
    for (name, stop) in [
        ("a", json!({ "runStrategy": "Halted" })),
        ("b", json!({ "runStrategy": null, "running": false })),
    ] {
        machine(&api, name, with_disk(Some("ReadWriteOnce"))).await?;
        api.until_reason(KV_MACHINE, name, "Ready").await?;
        api.patch(VM, name, json!({ "spec": stop })).await?;
        until_explained(&api, name, "It runs Halted").await?;
        let metadata = json!({ "ownerReferences": owned_by(&api.get(MACHINE, name).await?) });
        api.create(KV_REMEDIATION, name, json!({ "metadata": metadata, "spec": {} }))
            .await?;
        let remediation = api.until_reason(KV_REMEDIATION, name, "HandedBack").await?;
        assert_explains(&remediation, "would not start the VM again");
        assert!(remediation["status"]["retryCount"].is_null());
    }
    Ok(())
}
