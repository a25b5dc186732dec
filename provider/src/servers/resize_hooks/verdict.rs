//! Whether a change that Cluster API asks about is one of size alone. No I/O.

use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use serde_json::{Value, json};

use crate::vm::size::{self, DOMAIN, Size};

const INSTANCE_LABELS: &str = "/virtualMachineTemplate/spec/template/metadata/labels";
/// The production class derives this label from the size, among other things. It only guides the placing of new VMs.
const REVISION: &str = "capk.cluster.x-k8s.io/revision";

/// The specs of a Machine, its bootstrap configuration and its KubevirtMachine, as they are or are to be.
pub struct Version<'a> {
    machine: &'a Value,
    bootstrap: &'a Value,
    infrastructure: &'a Value,
}

impl<'a> Version<'a> {
    pub fn of_machine(objects: &'a Value) -> Self {
        Self {
            machine: &objects["machine"]["spec"],
            bootstrap: &objects["bootstrapConfig"]["spec"],
            infrastructure: &objects["infrastructureMachine"]["spec"],
        }
    }

    pub fn of_set(objects: &'a Value) -> Self {
        let spec = |field: &str| &objects[field]["spec"]["template"]["spec"];
        Self {
            machine: spec("machineSet"),
            bootstrap: spec("bootstrapConfigTemplate"),
            infrastructure: spec("infrastructureMachineTemplate"),
        }
    }
}

#[derive(Debug)]
pub struct Change {
    from: Size,
    domain: Value,
    /// Turns the KubevirtMachine's spec into the desired one.
    pub patch: Value,
}

impl Change {
    /// The error says what else changes.
    pub fn between(current: &Version, desired: &Version) -> Result<Self, &'static str> {
        if ["version", "failureDomain"]
            .iter()
            .any(|field| current.machine[field] != desired.machine[field])
        {
            return Err("its version of Kubernetes or its failure domain changes");
        }
        // Cluster API never counts such a Machine's data as created, and waits for that before it ends an update.
        if current.machine["bootstrap"]["configRef"].is_null() {
            return Err("it has no bootstrap.configRef, without which Cluster API ends no update in place");
        }
        if current.bootstrap != desired.bootstrap {
            return Err("its bootstrap configuration changes");
        }
        if without_size(current.infrastructure) != without_size(desired.infrastructure) {
            return Err("its VM changes in more than cpu.sockets and memory.guest");
        }
        let domain = |version: &Version| {
            version
                .infrastructure
                .pointer(DOMAIN)
                .cloned()
                .unwrap_or_default()
        };
        Ok(Self {
            from: Size::stated_in(&domain(current)),
            domain: domain(desired),
            patch: json!({ "virtualMachineTemplate": desired.infrastructure["virtualMachineTemplate"] }),
        })
    }

    /// The error says why this machine's VM cannot follow.
    pub fn fits(&self, machine: &KubevirtMachine) -> Result<(), String> {
        if machine.is_deleting() || Size::stated_in(&self.domain) == self.from {
            return Ok(());
        }
        size::check(
            self.from,
            &self.domain,
            machine.status.as_ref().and_then(|status| status.resize_limits),
        )
    }
}

/// Only values are blanked, so that a field which is added or removed still counts as another change.
fn without_size(spec: &Value) -> Value {
    let mut spec = spec.clone();
    let revision = format!("{INSTANCE_LABELS}/{}", REVISION.replace('/', "~1"));
    for path in [
        format!("{DOMAIN}/cpu/sockets"),
        format!("{DOMAIN}/memory/guest"),
        revision,
    ] {
        spec.pointer_mut(&path).map(Value::take);
    }
    spec
}

#[cfg(test)]
mod tests {
    use super::*;

    fn objects(change: Value) -> Value {
        let domain = json!({ "cpu": { "sockets": 1 }, "memory": { "guest": "1Gi" } });
        let instance = json!({ "metadata": { "labels": { REVISION: "a" } }, "spec": { "domain": domain } });
        let mut objects = json!({
            "machine": { "spec": { "version": "v1.34.3", "minReadySeconds": 1, "bootstrap": { "configRef": {} } } },
            "bootstrapConfig": { "spec": { "files": [] } },
            "infrastructureMachine": { "spec": { "virtualMachineTemplate": { "spec": { "template": instance } } } },
        });
        json_patch::merge(&mut objects, &change);
        objects
    }

    fn instance(change: Value) -> Value {
        json!({ "infrastructureMachine": { "spec": { "virtualMachineTemplate": { "spec": { "template": change } } } } })
    }

    #[test]
    fn the_patch_gives_the_desired_spec_and_only_for_a_change_of_size() {
        let domain = |change: Value| instance(json!({ "spec": { "domain": change } }));
        for (change, words) in [
            (json!({}), ""),
            (json!({ "machine": { "spec": { "minReadySeconds": 2 } } }), ""),
            (
                domain(json!({ "cpu": { "sockets": 2 }, "memory": { "guest": "2Gi" } })),
                "",
            ),
            (
                instance(json!({ "metadata": { "labels": { REVISION: "b" } } })),
                "",
            ),
            (
                instance(json!({ "metadata": { "labels": { "other": "b" } } })),
                "more than",
            ),
            (
                domain(json!({ "cpu": { "sockets": 2, "cores": 2 } })),
                "more than",
            ),
            (domain(json!({ "cpu": { "sockets": null } })), "more than"),
            (domain(json!("nonsense")), "more than"),
            (
                json!({ "machine": { "spec": { "version": "v1.35.0" } } }),
                "version",
            ),
            (
                json!({ "bootstrapConfig": { "spec": { "files": [{}] } } }),
                "bootstrap",
            ),
        ] {
            let (mut current, desired) = (objects(json!({})), objects(change.clone()));
            match Change::between(&Version::of_machine(&current), &Version::of_machine(&desired)) {
                Err(cause) => assert!(!words.is_empty() && cause.contains(words), "{change}: {cause}"),
                Ok(accepted) => {
                    json_patch::merge(&mut current["infrastructureMachine"]["spec"], &accepted.patch);
                    assert!(words.is_empty(), "{change} was accepted");
                    assert_eq!(current["infrastructureMachine"], desired["infrastructureMachine"]);
                }
            }
        }
    }

    #[test]
    fn a_machine_with_only_a_data_secret_is_declined() {
        let objects = objects(json!({ "machine": { "spec": { "bootstrap": { "configRef": null } } } }));
        let version = Version::of_machine(&objects);
        assert!(Change::between(&version, &version).is_err_and(|cause| cause.contains("configRef")));
    }
}
