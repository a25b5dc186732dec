//! Installs KubeVirt and CDI as their manuals say: the operator's manifest, then one object for it to act on.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{HOSTS, REGISTRY};
use crate::api::{condition, text};
use crate::clusterctl::LONG_PATIENCE;
use crate::kinds::{Kind, NODE};
use crate::plane::Plane;
use crate::process::run;
use crate::stand_in::volumes;
use crate::wait::{eventually, within};

/// Returns its version, once both hosts can run VMs.
pub async fn install_kubevirt(plane: &Plane) -> Result<String> {
    let developer = json!({
        "useEmulation": !super::uses_kvm(),
        // The first needs a newer containerd, and the second two more images.
        "disabledFeatureGates": ["ImageVolume", "Template"],
    });
    let spec = json!({
        "infra": { "replicas": 1 },
        "configuration": {
            "developerConfiguration": developer,
            "commonInstancetypesDeployment": { "enabled": false },
        },
    });
    let kind = Kind {
        api_version: "kubevirt.io/v1",
        name: "KubeVirt",
    };
    let deployed = install(plane, "kubevirt", kind, spec).await?;
    for host in HOSTS {
        let takes_vms = |node: &Value| node["metadata"]["labels"]["kubevirt.io/schedulable"] == "true";
        plane.api.until(NODE, host, takes_vms).await?;
    }
    Ok(text(&deployed["status"]["observedKubeVirtVersion"]).to_owned())
}

/// Returns its version.
pub async fn install_cdi(plane: &Plane) -> Result<String> {
    let config = json!({ "featureGates": ["HonorWaitForFirstConsumer"], "insecureRegistries": [REGISTRY] });
    let kind = Kind {
        api_version: "cdi.kubevirt.io/v1beta1",
        name: "CDI",
    };
    let deployed = install(plane, "cdi", kind, json!({ "config": config })).await?;
    // CDI knows no modes for the lab's provisioner.
    let modes = json!([{ "accessModes": ["ReadWriteOnce"], "volumeMode": "Filesystem" }]);
    let profile = Kind {
        name: "StorageProfile",
        ..kind
    };
    eventually(|| {
        plane.api.patch(
            profile,
            volumes::CLASS,
            json!({ "spec": { "claimPropertySets": modes } }),
        )
    })
    .await?;
    Ok(text(&deployed["status"]["observedVersion"]).to_owned())
}

/// The operator's manifest, its namespace and its object all have the project's name.
async fn install(plane: &Plane, project: &str, kind: Kind, spec: Value) -> Result<Value> {
    let manifest = super::file(&format!("{project}-operator.yaml"));
    run(plane.kubectl("create -f").arg(manifest)).await?;
    run(&mut plane.kubectl(&format!(
        "scale --namespace={project} --replicas=1 deployments --all"
    )))
    .await?;
    // Of the two kinds, only KubeVirt's has a namespace.
    let api = plane
        .api
        .within(if kind.name == "KubeVirt" { project } else { "" });
    eventually(|| api.ensure(kind, project, json!({ "spec": spec }))).await?;
    let available = within(LONG_PATIENCE, async || {
        let stored = api.get(kind, project).await?;
        ensure!(
            condition(&stored, "Available")["status"] == "True",
            "{}",
            stored["status"]["conditions"]
        );
        Ok(stored)
    });
    available
        .await
        .with_context(|| format!("installing {}", kind.name))
}
