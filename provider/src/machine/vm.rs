//! Builds a VirtualMachine from a machine's template, touching only the fields that it must. No I/O.

use std::collections::BTreeMap;

use capkv_api::capi::Machine;
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::{Meta, string_map};
use capkv_api::names::{is_label_value, label, role};
use serde_json::{Map, Value, json};

use super::decide::is_control_plane;

type Object = Map<String, Value>;

const CLOUD_INIT_VOLUME: &str = "cloudinitvolume";
const CLOUD_INIT_KINDS: [&str; 2] = ["cloudInitConfigDrive", "cloudInitNoCloud"];

/// The error says what is wrong with the template.
pub fn build(machine: &KubevirtMachine, owner: &Machine, user_data_secret: &str) -> Result<Value, String> {
    let name = machine.name();
    if !is_label_value(name) {
        return Err("the machine's name goes into labels, so it must be at most 63 characters".into());
    }
    let template = machine.spec.virtual_machine_template.as_ref().and_then(|template| template.spec.as_ref());
    let mut spec = template.map(|spec| spec.to_object()).unwrap_or_default();
    if !spec.get("template").is_some_and(|template| template["spec"].is_object()) {
        return Err("spec.virtualMachineTemplate.spec.template.spec is missing".into());
    }
    let ownership = string_map([
        ("kubevirt.io/vm", name),
        ("name", name),
        (label::ROLE, if is_control_plane(owner) { role::CONTROL_PLANE } else { role::WORKER }),
        (label::CLUSTER_NAME, &owner.spec.cluster_name),
        (label::MACHINE_NAME, name),
        (label::MACHINE_NAMESPACE, machine.ns()),
    ]);

    let renamed = prefix_data_volumes(&mut spec, name);
    let instance = object_at(&mut spec, "template")?;
    let instance_labels = object_at(object_at(instance, "metadata")?, "labels")?;
    instance_labels.extend(ownership.iter().map(|(key, value)| (key.clone(), json!(value))));
    let instance_spec = object_at(instance, "spec")?;
    follow_renames(list_at(instance_spec, "volumes")?, &renamed);
    attach_user_data(instance_spec, user_data_secret)?;

    let metadata = machine.spec.vm_metadata().cloned().unwrap_or_default();
    let mut labels = metadata.labels.unwrap_or_default();
    labels.extend(ownership);
    Ok(json!({
        "apiVersion": "kubevirt.io/v1",
        "kind": "VirtualMachine",
        "metadata": { "name": name, "labels": labels, "annotations": metadata.annotations },
        "spec": spec,
    }))
}

/// Machines of one template would otherwise share one disk. Returns new names by old.
fn prefix_data_volumes(spec: &mut Object, machine: &str) -> BTreeMap<String, String> {
    let mut renamed = BTreeMap::new();
    for template in spec.get_mut("dataVolumeTemplates").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(Value::String(name)) = template.pointer_mut("/metadata/name") {
            let unique = format!("{machine}-{name}");
            renamed.insert(std::mem::replace(name, unique.clone()), unique);
        }
    }
    renamed
}

fn follow_renames(volumes: &mut [Value], renamed: &BTreeMap<String, String>) {
    for volume in volumes {
        for path in ["/dataVolume/name", "/persistentVolumeClaim/claimName"] {
            if let Some(Value::String(name)) = volume.pointer_mut(path)
                && let Some(unique) = renamed.get(name)
            {
                name.clone_from(unique);
            }
        }
    }
}

fn attach_user_data(instance_spec: &mut Object, secret: &str) -> Result<(), String> {
    let reference = json!({ "name": secret });
    let volumes = list_at(instance_spec, "volumes")?;
    // KubeVirt reads only the first cloud-init volume, so a second one would be ignored.
    let existing = volumes.iter_mut().filter_map(Value::as_object_mut).find_map(|volume| {
        let kind = CLOUD_INIT_KINDS.into_iter().find(|kind| volume.contains_key(*kind))?;
        Some((volume, kind))
    });
    if let Some((volume, kind)) = existing {
        let source = object_at(volume, kind)?;
        source.retain(|field, _| !field.starts_with("userData"));
        source.insert("secretRef".into(), reference);
        return Ok(());
    }
    volumes.push(json!({ "name": CLOUD_INIT_VOLUME, "cloudInitConfigDrive": { "secretRef": reference } }));
    let disks = list_at(object_at(object_at(instance_spec, "domain")?, "devices")?, "disks")?;
    if !disks.iter().any(|disk| disk["name"] == CLOUD_INIT_VOLUME) {
        disks.push(json!({ "name": CLOUD_INIT_VOLUME, "disk": { "bus": "virtio" } }));
    }
    Ok(())
}

fn object_at<'a>(parent: &'a mut Object, field: &str) -> Result<&'a mut Object, String> {
    or_empty(parent, field, json!({})).as_object_mut().ok_or_else(|| format!("`{field}` must be an object"))
}

fn list_at<'a>(parent: &'a mut Object, field: &str) -> Result<&'a mut Vec<Value>, String> {
    or_empty(parent, field, json!([])).as_array_mut().ok_or_else(|| format!("`{field}` must be a list"))
}

fn or_empty<'a>(parent: &'a mut Object, field: &str, empty: Value) -> &'a mut Value {
    let value = parent.entry(field).or_insert(Value::Null);
    if value.is_null() {
        *value = empty;
    }
    value
}

#[cfg(test)]
mod tests {
    use super::*;

    fn built(name: &str, spec: Value) -> Result<Value, String> {
        let template = json!({ "metadata": { "labels": { "team": "a", "name": "mine" } }, "spec": spec });
        let machine = json!({
            "metadata": { "name": name, "namespace": "ns" },
            "spec": { "virtualMachineTemplate": template },
        });
        let owner = serde_json::from_value(json!({ "spec": { "clusterName": "c" } })).unwrap();
        build(&serde_json::from_value(machine).unwrap(), &owner, "boot-userdata")
    }

    #[test]
    fn ownership_labels_win_and_unknown_fields_survive() {
        let vm = built("m", json!({ "future": [1], "template": { "metadata": null, "spec": {} } })).unwrap();
        let (labels, instance_labels) =
            (&vm["metadata"]["labels"], &vm["spec"]["template"]["metadata"]["labels"]);
        assert_eq!((&labels["team"], &labels["name"]), (&json!("a"), &json!("m")));
        assert_eq!(instance_labels[label::ROLE], "worker");
        assert_eq!(vm["spec"]["future"], json!([1]));
    }

    #[test]
    fn only_templated_disks_are_renamed() {
        let volumes = json!([
            { "name": "a", "dataVolume": { "name": "root" } },
            { "name": "b", "persistentVolumeClaim": { "claimName": "m-root" } },
            { "name": "c", "persistentVolumeClaim": { "claimName": "shared" } },
        ]);
        let templates = json!([{ "metadata": { "name": "root" } }, { "metadata": { "name": "m-root" } }]);
        let vm = built(
            "m",
            json!({ "dataVolumeTemplates": templates, "template": { "spec": { "volumes": volumes } } }),
        );
        let spec = &vm.unwrap()["spec"];
        let volumes = &spec["template"]["spec"]["volumes"];
        assert_eq!(spec["dataVolumeTemplates"][0]["metadata"]["name"], "m-root");
        assert_eq!(volumes[0], json!({ "name": "a", "dataVolume": { "name": "m-root" } }));
        assert_eq!(volumes[1]["persistentVolumeClaim"]["claimName"], "m-m-root");
        assert_eq!(volumes[2]["persistentVolumeClaim"]["claimName"], "shared");
    }

    #[test]
    fn an_existing_cloud_init_volume_is_filled_in() {
        let volume = json!({ "name": "seed", "cloudInitNoCloud": { "userData": "x", "networkData": "n" } });
        let vm = built("m", json!({ "template": { "spec": { "volumes": [volume] } } })).unwrap();
        let source = json!({ "networkData": "n", "secretRef": { "name": "boot-userdata" } });
        assert_eq!(
            vm["spec"]["template"]["spec"]["volumes"],
            json!([{ "name": "seed", "cloudInitNoCloud": source }])
        );
    }

    #[test]
    fn a_misshapen_template_is_explained() {
        for (name, spec, cause) in [
            ("m", json!(null), "template.spec is missing"),
            ("m", json!({ "template": "x" }), "template.spec is missing"),
            ("m", json!({ "template": { "spec": { "volumes": {} } } }), "`volumes` must be a list"),
            ("m", json!({ "template": { "spec": { "domain": [] } } }), "`domain` must be an object"),
            (&"m".repeat(64), json!({}), "63 characters"),
        ] {
            let error = built(name, spec).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
