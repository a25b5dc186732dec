//! Members of a control plane that boot, crash or lose their address, and the API Service before them.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::launcher;
use capkv_lab::stand_in::kubevirt::steer::{self, Command, Ending};
use serde_json::{Value, json};

use crate::support::command::{assert_finds, run};
use crate::support::drill::*;
use crate::support::fixtures::*;
use crate::support::layout::Layout;

capkv_lab::tests![
    a_crash_while_the_provider_is_down_founds_no_second_cluster,
    the_loss_of_the_only_member_is_told_plainly,
    a_member_at_a_new_address_is_replaced,
    without_the_right_to_patch_vms_a_blank_member_is_still_kept_out,
    without_rights_on_slices_one_member_serves,
    masquerade_gets_a_warning,
];
in_both_layouts![
    the_api_address_leads_only_to_members_that_answer,
    a_stored_member_is_guarded_with_no_restart
];

const MACHINE_LABEL: &str = "capk.cluster.x-k8s.io/kubevirt-machine-name";

async fn until_selecting_all(drill: &Drill<'_>) -> Result<()> {
    drill
        .infra
        .until(SERVICE, "c-lb", |service| {
            service["spec"]["selector"][MACHINE_LABEL].is_null()
        })
        .await?;
    drill
        .infra
        .until_none(&[SLICE], "endpointslice.kubernetes.io/managed-by=capkv-provider")
        .await
}

async fn until_guarded(infra: &Api, vm: &str) -> Result<Value> {
    infra
        .until(VM, vm, |vm| vm["spec"]["runStrategy"] == "Manual")
        .await
}

/// Takes the rules that `lacks` picks out of the infra credentials' role.
async fn narrow_role(layout: &Layout, lacks: fn(&Value) -> bool) -> Result<()> {
    let role = layout.infra.get(ROLE, "capkv-infra").await?;
    let kept: Vec<_> = items(&role["rules"]).iter().filter(|rule| !lacks(rule)).collect();
    assert!(kept.len() < items(&role["rules"]).len());
    layout
        .infra
        .patch(ROLE, "capkv-infra", json!({ "rules": kept }))
        .await
        .map(drop)
}

async fn the_api_address_leads_only_to_members_that_answer(layout: Layout) -> Result<()> {
    let drill = Drill::start(&layout).await?;
    // A first member must reach itself through the address before anything can tell that it answers.
    let first = drill.booting_member(with_disk(None)).await?;
    drill.until_serving(&[&first]).await?;
    drill.join(&first).await?;

    let second = drill.booting_member(with_disk(None)).await?;
    drill.register(name(&second)).await?;
    drill.until_serving(&[&first]).await?;
    drill.set_answering(&second, true).await?;
    drill.until_serving(&[&first, &second]).await?;
    until_selecting_all(&drill).await?;

    let third = drill.booting_member(with_disk(None)).await?;
    drill.until_serving(&[&first, &second]).await?;
    drill.join(&third).await?;
    drill.set_answering(&second, false).await?;
    drill.until_serving(&[&first, &third]).await?;
    drill.set_answering(&second, true).await?;

    // Cluster API takes a member out of etcd while its VM still runs.
    hold(drill.api, MACHINE, name(&first), true).await?;
    drill.api.delete(MACHINE, name(&first)).await?;
    drill.until_serving(&[&second, &third]).await?;
    drill.remove(&first).await?;
    hold(drill.api, MACHINE, name(&first), false).await?;
    until_selecting_all(&drill).await?;
    drill.until_serving(&[&second, &third]).await
}

async fn a_crash_while_the_provider_is_down_founds_no_second_cluster() -> Result<()> {
    let plane = unattended().await?;
    let api = plane.namespace(&unique("test")).await?;
    let arguments = format!("--namespace={}", api.namespace);
    let mut first_provider = provider(plane, &arguments).await?;
    let layout = Layout {
        infra: api.clone(),
        api,
        infra_plane: plane,
        secret: Value::Null,
    };
    let drill = Drill::start(&layout).await?;
    let [founder, second, third] = drill.members(with_disk(None)).await?;
    until_selecting_all(&drill).await?;
    first_provider.terminate().await?;

    drill.infra.delete(VMI, name(&founder)).await?;
    drill
        .infra
        .until(VM, name(&founder), |vm| {
            condition(vm, "Ready")["reason"] == "VMINotExists"
        })
        .await?;
    assert_eq!(
        drill.infra.get(VM, name(&founder)).await?["spec"]["runStrategy"],
        "Manual"
    );
    assert_eq!(drill.infra.find(VMI, name(&founder)).await?, None);
    drill.until_serving(&[&second, &third]).await?;

    steer::virtctl(drill.infra, name(&founder), Command::Start).await?;
    let blank = until_restarted(drill.infra, &founder).await?;
    assert_ne!(
        launcher::pod(drill.infra, &blank).await?["metadata"]["labels"]["cluster.x-k8s.io/role"],
        "control-plane"
    );

    let _second_provider = provider(plane, &arguments).await?;
    assert_explains(
        &drill
            .api
            .until_reason(KV_MACHINE, name(&founder), "DiskLost")
            .await?,
        "replaces its Machine",
    );
    drill.until_marked(&founder).await?;
    drill.until_serving(&[&second, &third]).await
}

async fn a_stored_member_is_guarded_with_no_restart(layout: Layout) -> Result<()> {
    let (Layout { api, infra, .. }, go) = (&layout, layout.go_provider());
    go.leave_cluster().await?;
    api.patch(CLUSTER, "c", json!({ "spec": { "paused": true } }))
        .await?;
    go.leave_member("m").await?;
    let made = infra.identities(&[VM, VMI]).await?;
    api.patch(CLUSTER, "c", json!({ "spec": { "paused": false } }))
        .await?;
    assert!(until_guarded(infra, "m").await?["spec"]["running"].is_null());
    assert!(is_ready(&poke(api, "m").await?));
    assert_eq!(infra.identities(&[VM, VMI]).await?, made);
    steer::end_guest(infra, "m", Ending::Crash).await?;
    api.until_reason(KV_MACHINE, "m", "DiskLost").await.map(drop)
}

async fn the_loss_of_the_only_member_is_told_plainly() -> Result<()> {
    let layout = Layout::together().await?;
    let drill = Drill::start(&layout).await?;
    let [only] = drill.members(with_disk(None)).await?;
    steer::end_guest(drill.infra, name(&only), Ending::Crash).await?;
    assert_explains(
        &drill
            .api
            .until_reason(KV_MACHINE, name(&only), "DiskLost")
            .await?,
        "data is gone",
    );
    drill.until_serving(&[]).await?;
    assert!(!drill.is_marked(&only).await?);
    assert_eq!(uid(&drill.infra.get(VMI, name(&only)).await?), uid(&only));

    drill
        .api
        .annotate(
            KV_MACHINE,
            name(&only),
            "capk.cluster.x-k8s.io/allow-data-loss",
            Some("true"),
        )
        .await?;
    drill
        .until_serving(&[&until_restarted(drill.infra, &only).await?])
        .await?;
    drill
        .api
        .until_reason(KV_MACHINE, name(&only), "Ready")
        .await
        .map(drop)
}

async fn a_member_at_a_new_address_is_replaced() -> Result<()> {
    let layout = Layout::together().await?;
    let drill = Drill::start(&layout).await?;
    let [first, second, third] = drill.members(with_disk(RWO)).await?;
    drill.set_answering(&third, false).await?;
    drill.until_serving(&[&first, &second]).await?;
    steer::end_guest(drill.infra, name(&first), Ending::Crash).await?;
    let back = until_restarted(drill.infra, &first).await?;
    assert_explains(
        &drill
            .api
            .until_reason(KV_MACHINE, name(&first), "AddressChanged")
            .await?,
        "disk is kept",
    );
    assert!(!drill.is_marked(&first).await?);
    drill.set_answering(&third, true).await?;
    drill.until_marked(&first).await?;
    drill.until_serving(&[&second, &third]).await?;

    // The quorum goes before anything has replaced it.
    let is_unmarked = |machine: &Value| remediation_request(machine).is_null();
    drill.set_answering(&third, false).await?;
    drill.api.until(MACHINE, name(&first), is_unmarked).await?;
    drill.set_answering(&third, true).await?;
    drill.until_marked(&first).await?;

    // Some distributions cope with a new address.
    drill.set_answering(&back, true).await?;
    drill.api.until(MACHINE, name(&first), is_unmarked).await?;
    drill
        .api
        .until(KV_MACHINE, name(&first), |machine| {
            is_ready(machine) && mark(machine, "member-address") == address(&back)
        })
        .await?;
    drill.until_serving(&[&back, &second, &third]).await
}

async fn without_the_right_to_patch_vms_a_blank_member_is_still_kept_out() -> Result<()> {
    let layout = Layout::apart().await?;
    narrow_role(&layout, |rule| {
        rule["resources"] == json!(["virtualmachines"]) && rule["verbs"] == json!(["patch"])
    })
    .await?;
    let drill = Drill::start(&layout).await?;
    let [founder, second, third] = drill.members(with_disk(None)).await?;
    let warning = drill
        .api
        .until_condition(KV_MACHINE, name(&founder), "MemberSafe", "RestartNotPrevented")
        .await?;
    assert!(warning.contains("patch virtualmachines"), "{warning}");
    steer::end_guest(drill.infra, name(&founder), Ending::Crash).await?;
    // A second cluster would list it as the first one does.
    drill
        .set_answering(&until_restarted(drill.infra, &founder).await?, true)
        .await?;
    drill
        .api
        .until_reason(KV_MACHINE, name(&founder), "DiskLost")
        .await?;
    drill.until_marked(&founder).await?;
    drill.until_serving(&[&second, &third]).await
}

async fn without_rights_on_slices_one_member_serves() -> Result<()> {
    let layout = Layout::apart().await?;
    narrow_role(&layout, |rule| rule["apiGroups"] == json!(["discovery.k8s.io"])).await?;
    let drill = Drill::start(&layout).await?;
    let [first, second] = drill.members(with_disk(None)).await?;
    let third = drill.booting_member(with_disk(None)).await?;
    drill.set_answering(&second, false).await?;
    drill.until_serving(&[&first]).await?;
    drill.set_answering(&second, true).await?;
    drill.set_answering(&first, false).await?;
    drill.until_serving(&[&second]).await?;
    drill.set_answering(&first, true).await?;
    drill.join(&third).await?;
    drill.until_serving(&[&first, &second, &third]).await?;
    assert!(condition(&drill.api.get(KV_CLUSTER, "c").await?, "DomainsServed").is_null());
    Ok(())
}

async fn masquerade_gets_a_warning() -> Result<()> {
    let layout = Layout::together().await?;
    let drill = Drill::start(&layout).await?;
    let worker = drill.machine(json!({})).await?;
    let member = drill
        .booting_member(with_vm(capkv_lab::vm_specs::masquerade()))
        .await?;
    drill.api.until_event(name(&member), "BehindMasquerade").await?;
    assert!(condition(&drill.api.get(KV_MACHINE, name(&worker)).await?, "MemberSafe").is_null());
    let report = run(management().await?, drill.api, "doctor -o json")
        .await?
        .json()?;
    assert_finds(
        &report,
        "control-plane",
        "Warning",
        &[name(&member), "bridge binding"],
    );
    Ok(())
}
