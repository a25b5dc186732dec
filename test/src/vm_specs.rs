//! The VM specs that tests, benchmarks and fault runs start from. A contract test shows that KubeVirt accepts them.

use serde_json::{Value, json};

use crate::api::merged;

/// No lab has this image.
pub const MISSING_IMAGE: &str = "localhost/lab/missing:1";
pub const NODE_IMAGE: &str = "localhost/lab/node";

/// The least that runs. It has no disk, and KubeVirt's default binding, with which it cannot migrate.
pub fn plain() -> Value {
    let domain = json!({ "devices": {}, "memory": { "guest": "64Mi" } });
    json!({ "runStrategy": "Always", "template": { "spec": { "domain": domain } } })
}

/// [`plain`], with these merge patches applied.
pub fn with(patches: impl IntoIterator<Item = Value>) -> Value {
    patches.into_iter().fold(plain(), merged)
}

/// A patch for the spec of the VM's instances.
pub fn instance(spec: Value) -> Value {
    json!({ "template": { "spec": spec } })
}

/// A patch for a binding that can migrate.
pub fn masquerade() -> Value {
    instance(json!({
        "networks": [{ "name": "default", "pod": {} }],
        "domain": { "devices": { "interfaces": [{ "name": "default", "masquerade": {} }] } },
    }))
}

/// A patch for a root disk that a restart wipes.
pub fn container_disk(image: &str) -> Value {
    root(json!({ "containerDisk": { "image": image } }))
}

/// A patch for a root disk on an existing claim.
pub fn claim(name: &str) -> Value {
    root(json!({ "persistentVolumeClaim": { "claimName": name } }))
}

/// A patch for a root disk of the VM's own.
pub fn data_volume(access_mode: &str) -> Value {
    let templates = json!([{ "metadata": { "name": "root" }, "spec": blank_volume(access_mode) }]);
    merged(
        root(json!({ "dataVolume": { "name": "root" } })),
        json!({ "dataVolumeTemplates": templates }),
    )
}

/// A DataVolume's spec.
pub fn blank_volume(access_mode: &str) -> Value {
    json!({ "source": { "blank": {} }, "storage": claim_spec(access_mode) })
}

pub fn claim_spec(access_mode: &str) -> Value {
    json!({ "accessModes": [access_mode], "volumeMode": "Filesystem", "resources": { "requests": { "storage": "64Mi" } } })
}

/// A patch for the size and the settings of a typical node.
pub fn node() -> Value {
    let domain = json!({ "cpu": { "cores": 2 }, "memory": { "guest": "4Gi" } });
    merged(
        container_disk(NODE_IMAGE),
        instance(json!({ "evictionStrategy": "External", "domain": domain })),
    )
}

fn root(source: Value) -> Value {
    instance(json!({
        "domain": { "devices": { "disks": [{ "name": "root", "disk": { "bus": "virtio" } }] } },
        "volumes": [merged(json!({ "name": "root" }), source)],
    }))
}
