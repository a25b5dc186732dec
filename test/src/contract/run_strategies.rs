//! What follows the end of a guest, by run strategy. `Always` and `Halted` are part of other tests.

use anyhow::Result;
use serde_json::json;

use super::case::{Case, has_ended, phase, state, verdict};
use super::{Command, Ending, Subject};
use crate::api::{is_deleting, merged, uid};
use crate::kinds::{VM, VMI};
use crate::launcher;

async fn assert_stays_off(case: &Case<impl Subject>) -> Result<()> {
    case.api
        .until(VM, "a", |vm| {
            state(vm) == "Stopped" && verdict(vm, "Ready").1 == "VMINotExists"
        })
        .await?;
    case.settle().await?;
    assert_eq!(case.api.find(VMI, "a").await?, None);
    Ok(())
}

pub async fn rerun_on_failure_reruns_only_after_a_crash<S: Subject>(case: &Case<S>) -> Result<()> {
    let first = case
        .boot("a", [json!({ "runStrategy": "RerunOnFailure" })])
        .await?;
    S::end_guest(&case.api, &first, Ending::Crash).await?;
    assert_eq!(
        case.history(&first, has_ended).await?.last().map(phase),
        Some("Failed")
    );

    let second = case.until_booted("a", &first).await?;
    S::end_guest(&case.api, &second, Ending::PowerOff).await?;
    assert_eq!(
        case.history(&second, has_ended).await?.last().map(phase),
        Some("Succeeded")
    );
    assert_stays_off(case).await?;

    S::virtctl(&case.api, "a", Command::Start).await?;
    case.until_booted("a", &second).await?;
    case.until_state("a", "Running").await?;
    case.api.delete(VMI, "a").await?;
    assert_stays_off(case).await
}

pub async fn once_keeps_its_vmi_until_that_is_deleted<S: Subject>(case: &Case<S>) -> Result<()> {
    let first = case.boot("a", [json!({ "runStrategy": "Once" })]).await?;
    S::end_guest(&case.api, &first, Ending::Crash).await?;
    case.api.until(VMI, "a", has_ended).await?;
    case.until_state("a", "Stopped").await?;
    case.settle().await?;
    let kept = case.api.get(VMI, "a").await?;
    assert_eq!(
        (uid(&kept), phase(&kept), is_deleting(&kept)),
        (uid(&first), "Failed", false)
    );

    case.api.delete(VMI, "a").await?;
    case.api
        .until(VMI, "a", |vmi| uid(vmi) != uid(&first))
        .await
        .map(drop)
}

pub async fn manual_starts_and_stops_only_on_request<S: Subject>(case: &Case<S>) -> Result<()> {
    case.vm("a", [json!({ "runStrategy": "Manual" })]).await?;
    assert_stays_off(case).await?;
    S::virtctl(&case.api, "a", Command::Start).await?;
    case.until_booted("a", &json!(null)).await?;
    case.until_state("a", "Running").await?;
    S::virtctl(&case.api, "a", Command::Stop).await?;
    assert_stays_off(case).await?;
    assert_eq!(case.api.get(VM, "a").await?["spec"]["runStrategy"], "Manual");
    Ok(())
}

pub async fn a_change_to_manual_and_of_labels_spares_the_running_vmi<S: Subject>(
    case: &Case<S>,
) -> Result<()> {
    let labelled = |value: &str| json!({ "template": { "metadata": { "labels": { "edition": value } } } });
    let first = case.boot("a", [labelled("first")]).await?;
    case.api
        .patch(
            VM,
            "a",
            json!({ "spec": merged(labelled("next"), json!({ "runStrategy": "Manual" })) }),
        )
        .await?;
    case.settle().await?;
    let kept = case.api.get(VMI, "a").await?;
    assert_eq!((uid(&kept), is_deleting(&kept)), (uid(&first), false));
    assert_eq!(
        launcher::pod(&case.api, &kept).await?["metadata"]["labels"]["edition"],
        "first"
    );

    case.api.delete(VMI, "a").await?;
    assert_stays_off(case).await?;
    S::virtctl(&case.api, "a", Command::Start).await?;
    let next = case.until_booted("a", &first).await?;
    assert_eq!(
        launcher::pod(&case.api, &next).await?["metadata"]["labels"]["edition"],
        "next"
    );
    Ok(())
}
