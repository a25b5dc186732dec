//! One VM from its start to its stop.

use anyhow::Result;
use serde_json::{Value, json};

use super::case::{
    Case, address, assert_refused, course, eviction_strategy, has_ended, phase, state, verdict,
};
use super::{Command, Subject};
use crate::api::{is_deleting, is_ready, items, name, text, uid};
use crate::kinds::{MIGRATION, VM, VMI};
use crate::launcher;

const NAME: &str = "prod.eu-0";
const VM_FINALIZER: &str = "kubevirt.io/virtualMachineControllerFinalize";
const VMI_FINALIZER: &str = "kubevirt.io/foregroundDeleteVirtualMachine";

pub async fn a_vm_starts_pauses_is_marked_and_stops(case: &Case<impl Subject>) -> Result<()> {
    let labelled = json!({ "template": { "metadata": { "labels": { "role": "worker" } } } });
    let vmi = case.boot(NAME, [labelled, eviction_strategy("External")]).await?;
    it_was_running_before_it_was_ready(case, &vmi).await?;
    it_has_a_pod_finalizers_and_a_bridge(case, &vmi).await?;
    only_kubevirt_changes_it(case).await?;
    a_pause_leaves_it_running_and_not_ready(case).await?;
    an_eviction_only_marks_it(case, &vmi).await?;
    it_ends_before_it_goes(case, &vmi).await
}

async fn it_was_running_before_it_was_ready(case: &Case<impl Subject>, vmi: &Value) -> Result<()> {
    let history = case.history(vmi, is_ready).await?;
    assert_eq!(
        course(&history, phase),
        ["Pending", "Scheduling", "Scheduled", "Running"]
    );
    for version in &history {
        let has_host = version["status"]["nodeName"].is_string();
        assert_eq!(
            has_host,
            ["Scheduled", "Running"].contains(&phase(version)),
            "{version}"
        );
    }
    let first_in = |wanted| {
        history
            .iter()
            .find(|vmi| phase(vmi) == wanted)
            .unwrap_or(&Value::Null)
    };
    assert_eq!(address(first_in("Scheduled")), "");
    assert_eq!(
        verdict(first_in("Running"), "Ready"),
        ("False", "GuestNotRunning")
    );

    let vm = case
        .api
        .until(VM, NAME, |vm| vm["status"]["ready"] == true && is_ready(vm))
        .await?;
    let history = case.history(&vm, is_ready).await?;
    assert!(
        course(&history, state).ends_with(&["Starting", "Running"]),
        "{:?}",
        course(&history, state)
    );
    Ok(())
}

async fn it_has_a_pod_finalizers_and_a_bridge(case: &Case<impl Subject>, vmi: &Value) -> Result<()> {
    let (vm, pod) = (
        case.api.get(VM, NAME).await?,
        launcher::pod(&case.api, vmi).await?,
    );
    assert_eq!(vm["metadata"]["finalizers"], json!([VM_FINALIZER]));
    assert_eq!(
        vmi["metadata"]["finalizers"],
        json!([VM_FINALIZER, VMI_FINALIZER])
    );
    assert_eq!(vmi["metadata"]["ownerReferences"][0]["uid"], uid(&vm));
    assert_eq!(pod["metadata"]["ownerReferences"][0]["uid"], uid(vmi));
    let labels = &pod["metadata"]["labels"];
    assert_eq!(
        [&labels["role"], &labels["kubevirt.io"]],
        ["worker", "virt-launcher"]
    );
    assert_eq!(
        pod["spec"]["hostname"], "prod",
        "the hostname ends at the name's first dot"
    );

    let interface = &vmi["status"]["interfaces"][0];
    assert_eq!(
        [&interface["name"], &interface["infoSource"]],
        ["default", "domain"]
    );
    assert_eq!(interface["ipAddress"], pod["status"]["podIP"]);
    assert!(vmi["spec"]["domain"]["devices"]["interfaces"][0]["bridge"].is_object());
    for object in [vmi, &vm] {
        assert_eq!(
            verdict(object, "LiveMigratable"),
            ("False", "InterfaceNotLiveMigratable")
        );
    }
    let migration = json!({ "spec": { "vmiName": NAME } });
    assert_refused(
        case.api.create(MIGRATION, "a", migration).await,
        "InterfaceNotLiveMigratable",
    );
    Ok(())
}

async fn only_kubevirt_changes_it(case: &Case<impl Subject>) -> Result<()> {
    let patch = json!({ "metadata": { "labels": { "note": "a" } }, "status": { "evacuationNodeName": "a" } });
    let patched = case.api.patch(VMI, NAME, patch).await?;
    assert!(
        patched["metadata"]["labels"]["note"] == "a" && patched["status"]["evacuationNodeName"].is_null()
    );
    assert_refused(
        case.api
            .patch(VMI, NAME, json!({ "spec": { "hostname": "a" } }))
            .await,
        "restricted",
    );
    Ok(())
}

async fn a_pause_leaves_it_running_and_not_ready<S: Subject>(case: &Case<S>) -> Result<()> {
    S::virtctl(&case.api, NAME, Command::Pause).await?;
    let vmi = case.api.until(VMI, NAME, |vmi| !is_ready(vmi)).await?;
    assert_eq!(
        (phase(&vmi), verdict(&vmi, "Paused")),
        ("Running", ("True", "PausedByUser"))
    );
    assert_eq!(verdict(&vmi, "Ready"), ("False", "ReadinessGatesNotReady"));
    case.api
        .until(VM, NAME, |vm| state(vm) == "Paused" && !is_ready(vm))
        .await?;
    S::virtctl(&case.api, NAME, Command::Unpause).await?;
    case.api
        .until(VM, NAME, |vm| state(vm) == "Running" && is_ready(vm))
        .await
        .map(drop)
}

async fn an_eviction_only_marks_it<S: Subject>(case: &Case<S>, vmi: &Value) -> Result<()> {
    for _ in 0..2 {
        launcher::drain(case.plane, vmi).await?;
    }
    case.api
        .until(VM, NAME, |vm| verdict(vm, "EvictionRequested").0 == "True")
        .await?;
    case.settle().await?;
    let marked = case.api.get(VMI, NAME).await?;
    assert_eq!(marked["status"]["evacuationNodeName"], vmi["status"]["nodeName"]);
    assert!(is_ready(&marked) && case.api.list(MIGRATION, "").await?.is_empty());

    S::virtctl(&case.api, NAME, Command::CancelEvacuation).await?;
    let is_unmarked = |vm: &Value| {
        text(&vm["status"]["evacuationNodeName"]).is_empty() && verdict(vm, "EvictionRequested").0.is_empty()
    };
    case.api.until(VMI, NAME, is_unmarked).await.map(drop)
}

async fn it_ends_before_it_goes<S: Subject>(case: &Case<S>, vmi: &Value) -> Result<()> {
    S::virtctl(&case.api, name(vmi), Command::Stop).await?;
    case.api.until_gone(VMI, NAME).await?;
    assert!(
        launcher::pods(&case.api, vmi).await?.is_empty(),
        "a Pod outlasts its VMI"
    );
    let mut history = case.history(vmi, has_ended).await?;
    history.retain(is_deleting);
    assert_eq!(course(&history, phase), ["Running", "Succeeded"]);
    assert!(
        history
            .iter()
            .all(|vmi| items(&vmi["metadata"]["finalizers"]).len() == 2)
    );
    case.history(vmi, |vmi| verdict(vmi, "Ready") == ("False", "PodTerminating"))
        .await?;

    let vm = case
        .api
        .until(VM, NAME, |vm| verdict(vm, "Ready") == ("False", "VMINotExists"))
        .await?;
    assert_eq!(
        (state(&vm), text(&vm["spec"]["runStrategy"])),
        ("Stopped", "Halted")
    );
    assert_eq!(
        verdict(&vm, "LiveMigratable").0,
        "False",
        "the last VMI's conditions stay"
    );
    case.history(&vm, |vm| state(vm) == "Stopping").await.map(drop)
}
