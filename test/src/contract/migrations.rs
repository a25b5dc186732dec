//! Live migrations: their second Pod, the handover, their queue and their abort.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::Subject;
use super::case::{
    Case, address, assert_refused, course, eviction_strategy, has_ended, phase, state, verdict,
};
use crate::api::{is_deleting, is_ready, name, text, uid};
use crate::kinds::{MIGRATION, POD, VM, VMI};
use crate::wait::eventually;
use crate::{launcher, vm_specs};

pub async fn an_evacuation_hands_over_to_a_second_pod(case: &Case<impl Subject>) -> Result<()> {
    let before = case
        .boot(
            "a",
            [vm_specs::masquerade(), eviction_strategy("LiveMigrateIfPossible")],
        )
        .await?;
    assert_eq!(verdict(&before, "LiveMigratable"), ("True", ""));
    let source = launcher::pod(&case.api, &before).await?;
    launcher::drain(case.plane, &before).await?;
    let after = case
        .api
        .until(VMI, "a", |vmi| {
            is_ready(vmi) && ![address(&before), ""].contains(&address(vmi))
        })
        .await?;
    let target = launcher::pod(&case.api, &after).await?;
    assert_eq!(
        (uid(&after), address(&after)),
        (uid(&before), text(&target["status"]["podIP"]))
    );
    case.api
        .until(POD, name(&source), |pod| phase(pod) == "Succeeded")
        .await?;

    let migration = case
        .api
        .list(MIGRATION, "")
        .await?
        .pop()
        .context("no migration")?;
    assert_eq!(
        target["metadata"]["labels"]["kubevirt.io/migrationJobUID"],
        uid(&migration)
    );
    assert_eq!(
        course(&case.history(&migration, has_ended).await?, phase),
        [
            "Pending",
            "Scheduling",
            "Scheduled",
            "PreparingTarget",
            "TargetReady",
            "Running",
            "Succeeded"
        ]
    );
    case.history(&case.api.get(VM, "a").await?, |vm| state(vm) == "Migrating")
        .await?;
    assert_handover(
        &case
            .history(&before, |vmi| address(vmi) == address(&after))
            .await?,
        &before,
    )?;
    a_quota_holds_back_the_second_pod(case).await
}

/// `history` ends with the change of address.
fn assert_handover(history: &[Value], before: &Value) -> Result<()> {
    let has_moved =
        |vmi: &Value| phase(vmi) == "Running" && vmi["status"]["nodeName"] != before["status"]["nodeName"];
    let (earlier, later) = history.split_at(history.iter().position(has_moved).context("it never moved")?);
    let is_marked = |vmi: &Value| !text(&vmi["status"]["evacuationNodeName"]).is_empty();
    assert!(
        earlier.last().is_some_and(is_marked) && !is_marked(&later[0]),
        "the mark goes as the host changes"
    );
    assert_eq!(
        address(&later[0]),
        address(before),
        "the address changes after the host"
    );
    assert_eq!(course(later, phase), ["Running"]);
    // The reason depends on which Pod KubeVirt is looking at just then.
    let once_running = history.iter().skip_while(|vmi| !is_ready(vmi));
    let reasons: Vec<_> = once_running
        .filter(|vmi| !is_ready(vmi))
        .map(|vmi| verdict(vmi, "Ready").1)
        .collect();
    let is_known =
        |reason| ["ReadinessGatesNotReady", "PodTerminating", "ContainersNotReady"].contains(reason);
    assert!(
        !reasons.is_empty() && reasons.iter().all(is_known),
        "not Ready for {reasons:?}"
    );
    let is_completed = |vmi: &Value| vmi["status"]["migrationState"]["completed"] == true;
    assert!(
        !is_completed(&later[0]) && later.last().is_some_and(is_completed),
        "it completes in between"
    );
    Ok(())
}

async fn a_quota_holds_back_the_second_pod(case: &Case<impl Subject>) -> Result<()> {
    case.forbid_pods().await?;
    case.api
        .create(MIGRATION, "back", json!({ "spec": { "vmiName": "a" } }))
        .await?;
    let is_rejected = |migration: &Value| verdict(migration, "migrationRejectedByResourceQuota").0 == "True";
    assert_eq!(
        phase(&case.api.until(MIGRATION, "back", is_rejected).await?),
        "Pending"
    );
    Ok(())
}

pub async fn a_third_migration_from_a_host_waits_its_turn<S: Subject>(case: &Case<S>) -> Result<()> {
    let host = json!({ "matchFields": [{ "key": "metadata.name", "operator": "In", "values": [S::HOST] }] });
    let preference =
        json!({ "preferredDuringSchedulingIgnoredDuringExecution": [{ "weight": 100, "preference": host }] });
    let placed = vm_specs::instance(json!({ "affinity": { "nodeAffinity": preference } }));
    let boot = |name| case.boot(name, [vm_specs::masquerade(), placed.clone()]);
    let (a, b, c) = tokio::try_join!(boot("a"), boot("b"), boot("c"))?;
    assert_eq!(
        [&a, &b, &c].map(|vmi| text(&vmi["status"]["nodeName"])),
        [S::HOST; 3]
    );

    // A target Pod that no host takes keeps its migration's place.
    for stuck in ["a", "b"] {
        let spec = json!({ "vmiName": stuck, "addedNodeSelector": { "no": "host" } });
        case.api.create(MIGRATION, stuck, json!({ "spec": spec })).await?;
        case.api
            .until(MIGRATION, stuck, |migration| phase(migration) == "Scheduling")
            .await?;
    }
    let again = case
        .api
        .create(MIGRATION, "again", json!({ "spec": { "vmiName": "a" } }))
        .await;
    assert_refused(again, "in-flight migration");
    case.api
        .create(MIGRATION, "c", json!({ "spec": { "vmiName": "c" } }))
        .await?;
    case.api
        .until(MIGRATION, "c", |migration| phase(migration) == "Pending")
        .await?;
    case.settle().await?;
    assert_eq!(phase(&case.api.get(MIGRATION, "c").await?), "Pending");
    assert_eq!(
        (
            launcher::pods(&case.api, &a).await?.len(),
            launcher::pods(&case.api, &c).await?.len()
        ),
        (2, 1)
    );

    an_abort_leaves_the_vmi_where_it_is(case, &a).await?;
    assert_eq!(
        phase(&case.api.until(MIGRATION, "c", has_ended).await?),
        "Succeeded"
    );
    Ok(())
}

async fn an_abort_leaves_the_vmi_where_it_is(case: &Case<impl Subject>, vmi: &Value) -> Result<()> {
    let migration = case.api.get(MIGRATION, name(vmi)).await?;
    assert_eq!(
        migration["metadata"]["finalizers"],
        json!(["kubevirt.io/migrationJobFinalize"])
    );
    case.api.delete(MIGRATION, name(&migration)).await?;
    let ended = case
        .history(&migration, has_ended)
        .await?
        .pop()
        .unwrap_or_default();
    assert_eq!(
        (phase(&ended), verdict(&ended, "migrationAbortRequested").0),
        ("Failed", "True")
    );
    case.api.until_gone(MIGRATION, name(&migration)).await?;
    eventually(|| async {
        ensure!(
            launcher::pods(&case.api, vmi).await?.len() == 1,
            "the target Pod remains"
        );
        Ok(())
    })
    .await?;
    let now = case.api.get(VMI, name(vmi)).await?;
    assert!(is_ready(&now) && !is_deleting(&now) && now["status"]["nodeName"] == vmi["status"]["nodeName"]);
    Ok(())
}

pub async fn a_socket_is_plugged_in_by_the_next_migration(case: &Case<impl Subject>) -> Result<()> {
    let sockets =
        |count: u32| json!({ "template": { "spec": { "domain": { "cpu": { "sockets": count } } } } });
    let current = |vmi: &Value| vmi["status"]["currentCPUTopology"]["sockets"].clone();
    let before = case.boot("a", [vm_specs::masquerade(), sockets(1)]).await?;
    assert_eq!(before["spec"]["domain"]["cpu"]["maxSockets"], 4);

    case.api.patch(VM, "a", json!({ "spec": sockets(2) })).await?;
    let pending = case
        .api
        .until(VMI, "a", |vmi| verdict(vmi, "HotVCPUChange").0 == "True")
        .await?;
    assert_eq!(current(&pending), 1);
    case.api
        .create(MIGRATION, "a", json!({ "spec": { "vmiName": "a" } }))
        .await?;
    let has_grown = |vmi: &Value| current(vmi) == 2 && verdict(vmi, "HotVCPUChange").0.is_empty();
    assert_eq!(uid(&case.api.until(VMI, "a", has_grown).await?), uid(&before));
    Ok(())
}
