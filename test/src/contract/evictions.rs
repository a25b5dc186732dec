//! Evictions of VMs that cannot migrate, and the loss of a launcher Pod.

use anyhow::{Context, Result};
use serde_json::json;

use super::Subject;
use super::case::{Case, address, eviction_strategy, has_ended, phase, state};
use crate::api::{is_deleting, name};
use crate::kinds::{POD, VM, VMI};
use crate::launcher;

pub async fn a_vm_that_must_migrate_and_cannot_holds_up_a_drain(case: &Case<impl Subject>) -> Result<()> {
    let first = case.boot("a", [eviction_strategy("LiveMigrate")]).await?;
    let refusal = launcher::evict(case.plane, &first)
        .await?
        .context("the Pod was evicted")?;
    assert!(refusal.contains("not live-migratable"), "{refusal}");
    assert!(case.api.get(VMI, "a").await?["status"]["evacuationNodeName"].is_null());

    // Deleting the Pod asks nobody. The VM's strategy is Always.
    case.api
        .delete(POD, name(&launcher::pod(&case.api, &first).await?))
        .await?;
    let second = case.until_booted("a", &first).await?;
    assert_ne!(address(&second), address(&first));

    let vm = case.api.get(VM, "a").await?;
    case.api.delete(VM, "a").await?;
    case.api.until_gone(VM, "a").await?;
    assert_eq!(case.api.find(VMI, "a").await?, None, "a VMI outlasts its VM");
    case.history(&vm, |vm| state(vm) == "Terminating").await.map(drop)
}

pub async fn a_vm_that_need_not_migrate_is_evicted(case: &Case<impl Subject>) -> Result<()> {
    let once = json!({ "runStrategy": "Once" });
    let vmi = case
        .boot("a", [eviction_strategy("LiveMigrateIfPossible"), once])
        .await?;
    assert_eq!(launcher::evict(case.plane, &vmi).await?, None);
    let ended = case.api.until(VMI, "a", has_ended).await?;
    assert_eq!((phase(&ended), is_deleting(&ended)), ("Succeeded", false));
    case.until_state("a", "Stopped").await.map(drop)
}
