use serde_json::{Value, json};
use tonic::Code;

use super::*;
use crate::controller::ownership::tests::tenant;

const VOLUME: &str = "pvc-1";

/// The words say where the volume is, and what else is so of the VM `name` and its instance.
fn add(users: &mut Users, name: &str, words: &str) {
    let has = |word: &str| words.split(' ').any(|other| other == word);
    let spec = |place| {
        let source = if has("claim") {
            json!({ "name": "data", "persistentVolumeClaim": { "claimName": VOLUME } })
        } else {
            json!({ "name": VOLUME, "dataVolume": { "name": VOLUME, "hotpluggable": true } })
        };
        let volumes = match has(place) {
            _ if has("full") => vec![json!({}); 256],
            is_there => Vec::from_iter(is_there.then_some(source)),
        };
        let disks = json!([{ "name": VOLUME, "disk": { "readonly": has("read-only") } }]);
        json!({ "volumes": volumes, "domain": { "devices": { "disks": disks, "disableHotplug": has("sealed") } } })
    };
    let metadata = json!({
        "name": name,
        "generation": 2,
        "labels": { "cluster.x-k8s.io/cluster-name": if has("foreign") { "d" } else { "c" } },
        "deletionTimestamp": has("deleting").then_some("2026-01-01T00:00:00Z"),
    });
    let requests = [
        ("adding", "addVolumeOptions"),
        ("removing", "removeVolumeOptions"),
    ];
    let requests: Value = requests
        .iter()
        .filter(|(word, _)| has(word))
        .map(|(_, key)| json!({ *key: { "name": VOLUME } }))
        .collect();
    let status =
        json!({ "volumeRequests": requests, "desiredGeneration": if has("behind") { 1 } else { 2 } });
    let vm =
        json!({ "metadata": metadata, "spec": { "template": { "spec": spec("vm") } }, "status": status });
    users
        .vms
        .extend((!has("gone")).then(|| serde_json::from_value(vm).unwrap()));

    let phases = ["Bound", "Ready", "Detaching"]
        .into_iter()
        .filter(|phase| has(phase));
    let volumes: Value = phases
        .map(|phase| json!({ "name": VOLUME, "phase": phase }))
        .collect();
    let status =
        json!({ "phase": if has("crashed") { "Failed" } else { "Running" }, "volumeStatus": volumes });
    let instance = json!({ "metadata": metadata, "spec": spec("instance"), "status": status });
    users
        .instances
        .extend((!has("stopped")).then(|| serde_json::from_value(instance).unwrap()));
}

fn users(own: &str, other: &str) -> Users {
    let mut users = Users::default();
    add(&mut users, "own", own);
    add(&mut users, "other", other);
    users
}

fn ours() -> Tenant {
    tenant("--infra-cluster-labels=cluster.x-k8s.io/cluster-name=c")
}

fn attach(users: &Users, is_multi_node: bool) -> Result<bool, Status> {
    let wish = Wish {
        volume: VOLUME,
        is_multi_node,
        is_read_only: false,
    };
    users.machine("own").may_attach(wish, users, &ours())
}

#[test]
fn a_single_node_volume_waits_until_no_other_vm_has_any_trace_of_it() {
    for (other, is_free) in [
        ("", true),
        ("adding", false),
        ("vm", false),
        ("vm stopped", false),
        ("vm claim foreign", false),
        ("instance", false),
        ("Detaching", false),
        ("gone Ready", false),
        ("deleting vm instance Ready", false),
        ("deleting vm stopped", true),
        ("crashed instance Ready", true),
    ] {
        let users = users("", other);
        let expected = if is_free {
            Ok(true)
        } else {
            Err(Code::FailedPrecondition)
        };
        assert_eq!(
            attach(&users, false).map_err(|status| status.code()),
            expected,
            "{other}"
        );
        assert!(attach(&users, true).unwrap());
    }
    assert!(
        attach(&users("", "vm foreign"), false)
            .unwrap_err()
            .message()
            .ends_with("another VM")
    );
}

#[test]
fn only_the_tenants_vm_is_asked_and_only_once() {
    for (own, expected) in [
        ("stopped", Ok(true)),
        ("instance Ready", Ok(true)),
        ("adding", Ok(false)),
        ("vm", Ok(false)),
        ("vm removing", Err(Code::Unavailable)),
        ("vm read-only", Err(Code::AlreadyExists)),
        ("vm claim", Err(Code::FailedPrecondition)),
        ("sealed", Err(Code::FailedPrecondition)),
        ("full", Err(Code::ResourceExhausted)),
        ("foreign", Err(Code::PermissionDenied)),
        ("gone", Err(Code::NotFound)),
        ("deleting", Err(Code::NotFound)),
    ] {
        assert_eq!(
            attach(&users(own, ""), false).map_err(|status| status.code()),
            expected,
            "{own}"
        );
    }
}

#[test]
fn a_volume_is_taken_out_of_whichever_has_it() {
    for (own, expected) in [
        ("vm instance Ready", Ok(Some(Removal::FromVm))),
        ("vm stopped", Ok(Some(Removal::FromVm))),
        ("instance Ready", Ok(Some(Removal::FromInstance))),
        ("gone instance Ready", Ok(Some(Removal::FromInstance))),
        ("instance Ready behind", Err(Code::Unavailable)),
        ("adding", Err(Code::Unavailable)),
        ("vm removing instance", Ok(None)),
        ("deleting vm instance Ready", Ok(None)),
        ("Detaching", Ok(None)),
        ("foreign", Ok(None)),
        ("foreign vm", Err(Code::PermissionDenied)),
        ("foreign gone instance", Err(Code::PermissionDenied)),
        ("vm claim", Err(Code::FailedPrecondition)),
    ] {
        let removal = users(own, "").machine("own").removal(VOLUME, &ours());
        assert_eq!(removal.map_err(|status| status.code()), expected, "{own}");
    }
}

#[test]
fn no_state_is_called_attached_or_detached_too_soon() {
    const WORDS: [&str; 11] = [
        "vm", "instance", "Ready", "Bound", "adding", "removing", "behind", "deleting", "gone", "stopped",
        "crashed",
    ];
    let mut counts = [0, 0];
    for bits in 0..1 << WORDS.len() {
        let words: Vec<_> = WORDS
            .into_iter()
            .enumerate()
            .filter(|(at, _)| bits >> at & 1 == 1)
            .map(|(_, word)| word)
            .collect();
        let any = |some: &[&str]| some.iter().any(|word| words.contains(word));
        let users = users(&words.join(" "), "");
        let machine = users.machine("own");

        let is_attached = machine.require_attached(VOLUME).is_ok();
        assert_eq!(is_attached, words == ["vm", "instance", "Ready"], "{words:?}");
        let (has_guest, has_vm) = (!any(&["stopped", "crashed"]), !any(&["gone", "deleting"]));
        let may_have_it = (has_guest && any(&["instance", "Ready", "Bound"]))
            || (has_vm && any(&["vm", "adding", "removing"]))
            || (has_guest && has_vm && any(&["behind"]));
        let is_detached = machine.require_detached(VOLUME).is_ok();
        assert_eq!(is_detached, !may_have_it, "{words:?}");
        counts = [
            counts[0] + usize::from(is_attached),
            counts[1] + usize::from(is_detached),
        ];
    }
    assert!(counts[0] == 1 && counts[1] > 1, "{counts:?}");
}
