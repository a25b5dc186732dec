//! A VMI's launcher Pods: their names, and what they are made of.

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::objects::{Objects, label_value, refusal};
use super::{LAUNCHER_LABEL, devices, scheduler};
use crate::api::{controlled_by, merged, name, text, uid};
use crate::kinds::POD;

pub const VMI_LABEL: &str = "vmi.kubevirt.io/id";
pub const VMI_UID_LABEL: &str = "kubevirt.io/created-by";
pub const MIGRATION_LABEL: &str = "kubevirt.io/migrationJobUID";
pub const VMI_ANNOTATION: &str = "kubevirt.io/domain";
/// The readiness gate.
pub const UNPAUSED: &str = "kubevirt.io/virtual-machine-unpaused";

/// KubeVirt's is a minute, for half of which a namespace's deletion would pause.
const GRACE_PERIOD_SECONDS: u32 = 1;

/// The name of the Pod that is made for `cause`: the VMI itself, or a migration.
pub fn name_for(vmi: &Value, cause: &Value) -> String {
    format!("virt-launcher-{}-{:.5}", label_value(name(vmi)), uid(cause))
}

/// The name of the Pod in which the guest runs, or is to run.
pub fn current(vmi: &Value) -> String {
    let migration = &vmi["status"]["migrationState"];
    if migration.is_null() {
        return name_for(vmi, vmi);
    }
    let has_moved = migration["targetNode"] == vmi["status"]["nodeName"];
    text(&migration[if has_moved { "targetPod" } else { "sourcePod" }]).into()
}

/// Makes the VMI's first Pod, or the target Pod of a migration. Returns the API server's refusal, if any.
pub async fn create(objects: &mut Objects, vmi: &Value, migration: Option<&Value>) -> Result<Option<String>> {
    let mut pod = render(vmi);
    if let Some(migration) = migration {
        pod["metadata"]["labels"][MIGRATION_LABEL] = json!(uid(migration));
        for (key, value) in migration["spec"]["addedNodeSelector"]
            .as_object()
            .into_iter()
            .flatten()
        {
            pod["spec"]["nodeSelector"][key] = value.clone();
        }
    }
    let leaving = text(&vmi["status"]["nodeName"]);
    if scheduler::is_real(&objects.hosts) {
        let elsewhere =
            json!({ "matchFields": [{ "key": "metadata.name", "operator": "NotIn", "values": [leaving] }] });
        let required = migration.map(|_| json!({ "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": [elsewhere] } }));
        pod["spec"]["affinity"] = merged(
            vmi["spec"]["affinity"].clone(),
            json!({ "nodeAffinity": required }),
        );
    } else {
        pod["spec"]["nodeName"] = json!(scheduler::choose(&objects.hosts, &pod, leaving));
    }
    let Err(error) = objects
        .create(POD, &name_for(vmi, migration.unwrap_or(vmi)), pod)
        .await
    else {
        return Ok(None);
    };
    match refusal(error)? {
        // Tests use a namespace sooner than people do, before its account and quota are set up.
        early if early.contains("service account") || early.contains("status unknown for quota") => {
            bail!(early)
        }
        refusal => {
            objects.wait_for(format!("a Pod: {refusal}"));
            Ok(Some(refusal))
        }
    }
}

fn render(vmi: &Value) -> Value {
    let spec = &vmi["spec"];
    let added = json!({
        LAUNCHER_LABEL.0: LAUNCHER_LABEL.1,
        VMI_LABEL: label_value(name(vmi)),
        VMI_UID_LABEL: uid(vmi),
        "vm.kubevirt.io/name": label_value(&devices::hostname(vmi)),
        "kubevirt.io/nodeName": null,
    });
    let compute = json!({
        "name": "compute",
        "image": "localhost/lab/launcher",
        "resources": { "requests": { "cpu": "100m", "memory": devices::memory(spec) } },
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "capabilities": { "drop": ["ALL"] },
            "runAsNonRoot": true,
            "seccompProfile": { "type": "RuntimeDefault" },
        },
    });
    json!({
        "metadata": {
            "labels": merged(vmi["metadata"]["labels"].clone(), added),
            "annotations": { VMI_ANNOTATION: name(vmi) },
            "ownerReferences": controlled_by(vmi),
        },
        "spec": {
            "containers": [compute],
            "hostname": label_value(&devices::hostname(vmi)),
            "nodeSelector": spec["nodeSelector"],
            "tolerations": spec["tolerations"],
            "readinessGates": [{ "conditionType": UNPAUSED }],
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": GRACE_PERIOD_SECONDS,
        },
    })
}
