//! Passes a VM's new sockets and memory on to its running VMI. The guest gets them at the end of its next migration.
//!
//! A change that cannot be made while the VM runs is ignored here; KubeVirt would report `RestartRequired`.

use anyhow::Result;
use capkv_api::quantity::Amount;
use serde_json::{Value, json};

use super::conditions::Conditions;
use super::objects::{Objects, phase};
use crate::api::{condition, merged};
use crate::kinds::VMI;

/// KubeVirt's default ceiling, as a multiple of the size at the start.
const RATIO: u64 = 4;
const LEAST_MEMORY: u64 = 1 << 30;
/// Each part of a domain that can grow, its size, its ceiling, and the condition that tells of a pending change.
const PARTS: [[&str; 4]; 2] = [
    ["cpu", "sockets", "maxSockets", "HotVCPUChange"],
    ["memory", "guest", "maxGuest", "HotMemoryChange"],
];

/// Gives a new VMI its ceilings and its current size.
pub fn with_defaults(vmi: Value) -> Value {
    let domain = &vmi["spec"]["domain"];
    let (sockets, memory) = (
        domain["cpu"]["sockets"].as_u64().unwrap_or(1),
        Amount::of(&domain["memory"]["guest"]).0,
    );
    let mut defaults = json!({ "cpu": { "sockets": sockets, "maxSockets": sockets * RATIO } });
    if memory >= LEAST_MEMORY {
        defaults["memory"] = json!({ "maxGuest": (memory * RATIO).to_string() });
    }
    let vmi = merged(json!({ "spec": { "domain": defaults } }), vmi);
    let status = plugged_in(&vmi);
    merged(vmi, json!({ "status": status }))
}

pub async fn step(objects: &mut Objects) -> Result<()> {
    let (Some(vm), Some(vmi)) = (objects.vm.clone(), objects.vmi.clone()) else {
        return Ok(());
    };
    if phase(&vmi) != "Running" || condition(&vmi, "LiveMigratable")["status"] != "True" {
        return Ok(());
    }
    for [part, size, ceiling, pending] in PARTS {
        let (wanted, own) = (
            &vm["spec"]["template"]["spec"]["domain"][part][size],
            &vmi["spec"]["domain"][part],
        );
        if (Amount::of(&own[size]).0 + 1..=Amount::of(&own[ceiling]).0).contains(&Amount::of(wanted).0) {
            let mut conditions = Conditions::of(&vmi);
            conditions.set(pending, true, "", "");
            let patch = json!({ "spec": { "domain": { part: { size: wanted } } }, "status": { "conditions": conditions.list() } });
            return objects.patch(VMI, &vmi, patch).await.map(drop);
        }
    }
    Ok(())
}

/// The status of a VMI whose guest has all that its spec asks for.
pub fn plugged_in(vmi: &Value) -> Value {
    let (domain, mut conditions) = (&vmi["spec"]["domain"], Conditions::of(vmi));
    PARTS.iter().for_each(|[.., pending]| conditions.remove(pending));
    json!({
        "currentCPUTopology": { "sockets": domain["cpu"]["sockets"] },
        "memory": { "guestCurrent": domain["memory"]["guest"] },
        "conditions": conditions.list(),
    })
}
