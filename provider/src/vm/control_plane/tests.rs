use std::sync::Arc;

use capkv_api::capi::Machine;
use capkv_api::names::{annotation, label, role};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::*;
use crate::connections::placement::Placement;
use crate::status::Blocked;
use crate::vm::facts::{Infra, MachineFacts};

fn parse<T: DeserializeOwned>(value: Value) -> Arc<T> {
    Arc::new(serde_json::from_value(value).unwrap())
}

/// Each member is named for its traits. Without any, it has joined, has a container disk, and answers.
pub fn control_plane(names: &[&str]) -> ControlPlane {
    let mut control_plane = ControlPlane {
        tenant: Visibility::Current,
        ..ControlPlane::default()
    };
    for (index, name) in names.iter().enumerate() {
        let is = |traits: &[&str]| traits.iter().any(|word| name.contains(word));
        let address = format!("192.0.2.{index}");
        if !is(&["booting", "joining", "hung", "readdressed", "unlisted"]) {
            control_plane.api_servers.push(address.parse().unwrap());
        }
        let labels = json!({ label::MACHINE_NAME: name, label::MACHINE_NAMESPACE: "", label::ROLE: role::CONTROL_PLANE });
        let root = if is(&["persistent"]) {
            "dataVolume"
        } else {
            "containerDisk"
        };
        let vm = json!({
            "metadata": { "labels": labels },
            "spec": { "runStrategy": "Always", "template": { "spec": { "volumes": [{ root: {} }] } } },
        });
        let vmi = json!({
            "metadata": {
                "labels": labels,
                "uid": if is(&["wiped"]) { "second" } else { "first" },
                "creationTimestamp": if is(&["restarted"]) { "2026-01-03T00:00:00Z" } else { "2026-01-01T00:00:00Z" },
            },
            "spec": { "networks": [{ "name": "default", "pod": {} }] },
            "status": {
                "phase": if is(&["crashed"]) { "Failed" } else { "Running" },
                "conditions": [{ "type": "Ready", "status": "True" }],
                "interfaces": [{ "name": "default", "ipAddress": address }],
            },
        });
        let placement = Placement {
            cluster: "here".into(),
            namespace: String::new(),
            secret: None,
            refusal: None,
        };
        let infra = Infra {
            placement,
            vm: Some(parse(vm)),
            vmi: Some(parse(vmi)),
            data_volumes: Vec::new(),
            destinations: None,
        };
        let owner: Arc<Machine> = parse(json!({
            "metadata": { "deletionTimestamp": is(&["leaving"]).then_some("2026-01-01T00:00:00Z") },
            "spec": { "infrastructureRef": { "name": name } },
            "status": { "nodeRef": (!is(&["booting"])).then_some(json!({})) },
        }));
        let annotations = json!({
            annotation::MEMBER_INSTANCE: "first",
            annotation::MEMBER_ADDRESS: if is(&["readdressed"]) { "198.51.100.1" } else { &address },
        });
        let seen = MachineFacts {
            machine: parse(json!({ "metadata": { "name": name, "annotations": annotations } })),
            owner: Some(owner.clone()),
            cluster: Some(parse(
                json!({ "status": { "initialization": { "controlPlaneInitialized": true } } }),
            )),
            parent: None,
            infra: if is(&["unseen"]) {
                Err(Blocked::Loading)
            } else {
                Ok(infra)
            },
            is_live: false,
        };
        let ready = json!({ "type": "Ready", "status": "True", "lastHeartbeatTime": "2026-01-02T00:00:00Z" });
        let status =
            json!({ "conditions": [ready], "addresses": [{ "type": "InternalIP", "address": address }] });
        let node = (!is(&["booting", "nodeless"])).then(|| {
            parse(json!({ "metadata": { "creationTimestamp": "2026-01-01T00:05:00Z" }, "status": status }))
        });
        control_plane.members.push(Member {
            owner,
            seen: Some(seen),
            node,
        });
    }
    control_plane
}

#[test]
fn only_members_that_answer_and_stay_count_for_the_quorum() {
    for other in [
        "booting",
        "joining",
        "hung",
        "crashed",
        "wiped",
        "leaving",
        "persistent-restarted",
        "unseen-hung",
    ] {
        let quorum = control_plane(&["a", "b", other]).quorum("a");
        assert_eq!(
            (quorum.members, quorum.steady, quorum.can_spare()),
            (3, 1, false),
            "{other}"
        );
    }
    for others in [["b", "c"], ["b", "unseen"]] {
        assert!(
            control_plane(&["a", others[0], others[1]])
                .quorum("a")
                .can_spare(),
            "{others:?}"
        );
    }
    assert!(
        control_plane(&["unlisted-a", "unlisted-b", "unlisted-c"])
            .quorum("unlisted-a")
            .can_spare()
    );
    let silent = ControlPlane {
        tenant: Visibility::Recent,
        ..control_plane(&["a", "b", "c"])
    };
    assert_eq!(silent.quorum("a").steady, 0);
}

#[test]
fn a_tenant_that_lacks_most_members_is_a_second_cluster() {
    assert!(control_plane(&["a", "nodeless-b", "nodeless-c"]).is_second_cluster());
    assert!(!control_plane(&["a", "b", "nodeless"]).is_second_cluster());
    assert!(!control_plane(&["a", "booting-b", "booting-c"]).is_second_cluster());
}
