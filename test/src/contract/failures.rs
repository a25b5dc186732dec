//! Where KubeVirt says why a VM does not start.

use anyhow::Result;
use serde_json::json;

use super::Subject;
use super::case::{Case, assert_says, has_ended, phase, state, verdict};
use crate::api::{name, uid};
use crate::kinds::{POD, QUOTA, VM, VMI};
use crate::launcher;
use crate::vm_specs::{self, MISSING_IMAGE, instance};

pub async fn each_obstacle_to_a_start_is_named(case: &Case<impl Subject>) -> Result<()> {
    let image = case
        .vm("image", [vm_specs::container_disk(MISSING_IMAGE)])
        .await?;
    case.vm("host", [instance(json!({ "nodeSelector": { "no": "host" } }))])
        .await?;
    case.vm("claim", [vm_specs::claim("absent")]).await?;
    case.vm("memory", [instance(json!({ "domain": { "memory": null } }))])
        .await?;

    let vm = case.until_state("host", "ErrorUnschedulable").await?;
    assert_eq!(verdict(&vm, "PodScheduled"), ("False", "Unschedulable"));
    assert_says(&vm, "PodScheduled", "didn't match Pod's node affinity/selector");

    let vm = case.until_state("claim", "ErrorPvcNotFound").await?;
    assert_eq!(verdict(&vm, "Synchronized"), ("False", "FailedPvcNotFound"));
    assert_eq!(verdict(&vm, "PodScheduled"), ("False", "Unschedulable"));
    assert_says(&vm, "Synchronized", "absent");

    let vm = case
        .api
        .until(VM, "memory", |vm| {
            verdict(vm, "Failure") == ("True", "FailedCreate")
        })
        .await?;
    assert_says(&vm, "Failure", "no memory requested");
    assert_eq!(
        (state(&vm), verdict(&vm, "Ready")),
        ("Stopped", ("False", "VMINotExists"))
    );

    for reason in ["ErrImagePull", "ImagePullBackOff"] {
        let vm = case
            .history(&image, |vm| state(vm) == reason)
            .await?
            .pop()
            .unwrap_or_default();
        assert_eq!(verdict(&vm, "Synchronized"), ("False", reason));
        assert_says(&vm, "Synchronized", MISSING_IMAGE);
    }
    for (vmi, expected) in [
        ("image", "Scheduling"),
        ("host", "Scheduling"),
        ("claim", "Pending"),
    ] {
        assert_eq!(phase(&case.api.get(VMI, vmi).await?), expected, "{vmi}");
    }
    Ok(())
}

pub async fn a_quota_holds_back_the_pod(case: &Case<impl Subject>) -> Result<()> {
    case.forbid_pods().await?;
    case.vm("a", [instance(json!({ "nodeSelector": { "no": "host" } }))])
        .await?;
    let vm = case
        .api
        .until(VM, "a", |vm| {
            verdict(vm, "Synchronized") == ("False", "FailedCreate")
        })
        .await?;
    assert_says(&vm, "Synchronized", "exceeded quota");
    let vmi = case.api.get(VMI, "a").await?;
    assert_eq!((state(&vm), phase(&vmi)), ("Starting", "Pending"));

    case.api.delete(QUOTA, "none").await?;
    let vm = case.until_state("a", "ErrorUnschedulable").await?;
    assert_eq!(verdict(&vm, "Synchronized"), ("", ""));
    assert_eq!(uid(&case.api.get(VMI, "a").await?), uid(&vmi));
    Ok(())
}

pub async fn a_vmi_that_never_ran_is_followed_by_a_back_off(case: &Case<impl Subject>) -> Result<()> {
    let vm = case
        .vm("a", [instance(json!({ "nodeSelector": { "no": "host" } }))])
        .await?;
    for count in [1, 2] {
        let failed = case.api.get(VM, "a").await?["status"]["startFailure"]["lastFailedVMIUID"].take();
        let vmi = case
            .api
            .until(VMI, "a", |vmi| phase(vmi) == "Scheduling" && failed != uid(vmi))
            .await?;
        for pod in launcher::pods(&case.api, &vmi).await? {
            case.api.delete(POD, name(&pod)).await?;
        }
        assert_eq!(
            case.history(&vmi, has_ended).await?.last().map(phase),
            Some("Failed")
        );
        case.history(&vm, |vm| {
            let failure = &vm["status"]["startFailure"];
            state(vm) == "CrashLoopBackOff"
                && failure["consecutiveFailCount"] == count
                && failure["lastFailedVMIUID"] == uid(&vmi)
        })
        .await?;
    }
    Ok(())
}
