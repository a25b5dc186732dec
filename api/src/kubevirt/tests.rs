use serde_json::json;

use super::*;

#[test]
fn the_boot_disk_decides_what_a_restart_loses() {
    let volumes = json!([
        { "name": "seed", "cloudInitNoCloud": {} },
        { "name": "image", "containerDisk": { "image": "x" } },
        { "name": "claim", "dataVolume": { "name": "x" } },
    ]);
    for (disks, forgets) in [
        (json!([]), true),
        (json!([{ "name": "seed" }]), true),
        (json!([{ "name": "claim" }, { "name": "image" }]), false),
        (
            json!([{ "name": "image", "cdrom": {} }, { "name": "claim" }]),
            false,
        ),
        (
            json!([{ "name": "image" }, { "name": "claim", "bootOrder": 2 }]),
            false,
        ),
        (
            json!([{ "name": "claim", "bootOrder": 2 }, { "name": "image", "bootOrder": 1 }]),
            true,
        ),
    ] {
        let spec = json!({ "domain": { "devices": { "disks": disks } }, "volumes": volumes });
        let vm: VirtualMachine =
            serde_json::from_value(json!({ "spec": { "template": { "spec": spec } } })).unwrap();
        assert_eq!(vm.forgets_on_restart(), forgets, "{disks}");
    }
}

#[test]
fn each_run_strategy_says_who_starts_the_vm() {
    for (spec, by_itself, on_request) in [
        (json!({ "runStrategy": "Always" }), true, false),
        (json!({ "running": true }), true, false),
        (json!({ "runStrategy": "Once" }), true, false),
        (json!({ "runStrategy": "RerunOnFailure" }), false, true),
        (json!({ "runStrategy": "Manual" }), false, true),
        (json!({ "runStrategy": "Halted" }), false, true),
        (json!({ "running": false }), false, true),
        (json!({ "runStrategy": "WaitAsReceiver" }), false, false),
    ] {
        let vm = json!({ "spec": spec, "status": { "printableStatus": "Stopped" } });
        let vm: VirtualMachine = serde_json::from_value(vm).unwrap();
        assert_eq!(
            (vm.starts_by_itself(), vm.waits_to_be_started()),
            (by_itself, on_request),
            "{spec}"
        );
    }
}

#[test]
fn the_old_pods_end_does_not_interrupt_readiness() {
    let (just_now, long_ago) = (json!("2026-01-01T00:59:58Z"), json!("2026-01-01T00:00:00Z"));
    for (reason, probe, end, expected) in [
        ("PodTerminating", json!(null), json!(null), true),
        ("PodTerminating", json!({}), just_now.clone(), true),
        ("PodTerminating", json!(null), long_ago.clone(), false),
        ("ContainersNotReady", json!(null), json!(null), true),
        ("ContainersNotReady", json!(null), just_now.clone(), true),
        ("ContainersNotReady", json!(null), long_ago, false),
        ("ContainersNotReady", json!({}), just_now, false),
        ("", json!(null), json!(null), false),
    ] {
        let ready = json!({
            "type": "Ready", "status": "False", "reason": reason, "lastTransitionTime": "2026-01-01T01:00:00Z",
        });
        let is_over = !end.is_null();
        let object = json!({
            "spec": { "readinessProbe": probe, "template": { "spec": { "readinessProbe": probe } } },
            "status": {
                "phase": "Running", "printableStatus": if is_over { "Running" } else { "Migrating" },
                "conditions": [ready], "migrationState": { "completed": is_over, "endTimestamp": end },
            },
        });
        let vmi: VirtualMachineInstance = serde_json::from_value(object.clone()).unwrap();
        let vm: VirtualMachine = serde_json::from_value(object.clone()).unwrap();
        assert_eq!(
            (vmi.is_ready(), vm.is_ready()),
            (expected, expected && !is_over),
            "{object}"
        );
    }
}

#[test]
fn a_handover_does_not_interrupt_readiness() {
    const GATE: &str = "ReadinessGatesNotReady";
    for (reason, paused, migration, instance_is_ready, vm_is_ready) in [
        (GATE, "False", json!({}), true, true),
        (GATE, "False", json!({ "completed": true }), true, true),
        (GATE, "True", json!({ "completed": true }), false, false),
        (
            GATE,
            "False",
            json!({ "completed": true, "failed": true }),
            false,
            true,
        ),
        (GATE, "False", json!(null), false, true),
        ("PodTerminating", "False", json!(null), false, false),
        (
            "ContainersNotReady",
            "False",
            json!({ "completed": true }),
            false,
            false,
        ),
        ("", "False", json!({ "completed": true }), false, false),
    ] {
        let conditions = json!([
            { "type": "Ready", "status": "False", "reason": reason },
            { "type": "Paused", "status": paused },
        ]);
        let object = json!({ "status": {
                "phase": "Running", "printableStatus": "Running", "conditions": conditions, "migrationState": migration,
            } });
        let vmi: VirtualMachineInstance = serde_json::from_value(object.clone()).unwrap();
        let vm: VirtualMachine = serde_json::from_value(object.clone()).unwrap();
        assert_eq!(
            (vmi.is_ready(), vm.is_ready()),
            (instance_is_ready, vm_is_ready),
            "{object}"
        );
    }
}
