//! Builds a VirtualMachine from a machine's template, touching only the fields that it must. No I/O.

use std::collections::BTreeMap;

use capkv_api::capi::Machine;
use capkv_api::cluster::DomainSpec;
use capkv_api::kubevirt::VirtualMachine;
use capkv_api::machine::{CloudInitKind, KubevirtMachine};
use capkv_api::meta::{Meta, is_tracking_key, string_map, without_tracking_keys};
use capkv_api::names::{self, annotation, is_label_value, label, role};
use capkv_runtime::client::NewObject;
use ipnet::IpNet;
use kube::core::ObjectMeta;
use serde_json::{Map, Value, json};

use super::network_config::{self, Interface};
use super::{boot_disk, hostname};

type Object = Map<String, Value>;

const CLOUD_INIT_VOLUME: &str = "cloudinitvolume";

pub struct Built {
    pub object: NewObject<Object>,
    pub cloud_init: CloudInitKind,
    /// Filled only for a machine with static addresses.
    pub interfaces: Vec<Interface>,
}

/// The error says what is wrong with the template. See [`hostname::replacement`] for the last argument.
pub fn build(
    machine: &KubevirtMachine,
    owner: &Machine,
    domain: Option<&DomainSpec>,
    user_data_secret: &str,
    hostname_is_contested: bool,
) -> Result<Built, String> {
    let name = machine.name();
    if !is_label_value(name) {
        return Err("the machine's name goes into labels, so it must be at most 63 characters".into());
    }
    let mut spec = machine.spec.vm_spec();
    if !spec
        .get("template")
        .is_some_and(|template| template["spec"].is_object())
    {
        return Err("spec.virtualMachineTemplate.spec.template.spec is missing".into());
    }
    let ownership = string_map([
        ("kubevirt.io/vm", name),
        ("name", name),
        (
            label::ROLE,
            if owner.is_control_plane() {
                role::CONTROL_PLANE
            } else {
                role::WORKER
            },
        ),
        (label::CLUSTER_NAME, &owner.spec.cluster_name),
        (label::MACHINE_NAME, name),
        (label::MACHINE_NAMESPACE, machine.ns()),
    ]);

    let renamed = prefix_data_volumes(&mut spec, name);
    let instance = object_at(&mut spec, "template")?;
    instance
        .get_mut("metadata")
        .into_iter()
        .for_each(drop_tracking_keys);
    let instance_labels = object_at(object_at(instance, "metadata")?, "labels")?;
    instance_labels.extend(ownership.iter().map(|(key, value)| (key.clone(), json!(value))));
    let instance_spec = object_at(instance, "spec")?;
    if let Some(domain) = domain {
        place(instance_spec, domain)?;
    }
    follow_renames(list_at(instance_spec, "volumes")?, &renamed);
    if let Some(hostname) = hostname::replacement(machine, hostname_is_contested) {
        instance_spec.insert("hostname".into(), json!(hostname));
    }
    choose_boot_disk(instance_spec)?;
    let cloud_init = attach_cloud_init(instance_spec, machine, user_data_secret)?;
    let interfaces = pin_interfaces(instance_spec, machine)?;
    if let Some(rules) = address_rules(machine, instance_spec)? {
        object_at(object_at(instance, "metadata")?, "annotations")?
            .insert(annotation::ADDRESS_RULES.into(), json!(rules));
    }

    let metadata = machine.spec.vm_metadata().cloned().unwrap_or_default();
    let mut labels = without_tracking_keys(metadata.labels);
    labels.extend(ownership);
    labels.extend(domain.and_then(|domain| {
        Some((
            label::DESTINATION.into(),
            domain.kube_stellar.clone()?.destination,
        ))
    }));
    let mut annotations = without_tracking_keys(metadata.annotations);
    annotations.insert(annotation::MADE_FOR.into(), machine.unique_id().into());
    let metadata = ObjectMeta {
        name: Some(name.into()),
        labels: Some(labels),
        annotations: Some(annotations),
        ..ObjectMeta::default()
    };
    let object = NewObject::of::<VirtualMachine>(metadata, spec);
    Ok(Built {
        object,
        cloud_init,
        interfaces,
    })
}

fn drop_tracking_keys(metadata: &mut Value) {
    for field in ["labels", "annotations"] {
        if let Some(Value::Object(all)) = metadata.get_mut(field) {
            all.retain(|key, _| !is_tracking_key(key));
        }
    }
}

fn place(instance_spec: &mut Object, domain: &DomainSpec) -> Result<(), String> {
    for (key, value) in domain.node_selector.iter().flatten() {
        let stated = object_at(instance_spec, "nodeSelector")?.insert(key.clone(), json!(value));
        if let Some(stated) = stated.filter(|stated| stated != value) {
            let name = &domain.name;
            return Err(format!(
                "its node selector has {key}: {stated}, but failure domain {name:?} has {value:?}"
            ));
        }
    }
    // Nothing would hear of the eviction there, so the host's drain would wait for ever.
    let strategy = instance_spec
        .get_mut("evictionStrategy")
        .filter(|strategy| *strategy == "External");
    if let Some(strategy) = strategy.filter(|_| domain.kube_stellar.is_some()) {
        *strategy = json!("LiveMigrateIfPossible");
    }
    Ok(())
}

/// Machines of one template would otherwise share one disk. Returns new names by old.
fn prefix_data_volumes(spec: &mut Object, machine: &str) -> BTreeMap<String, String> {
    let mut renamed = BTreeMap::new();
    for template in spec
        .get_mut("dataVolumeTemplates")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
    {
        template
            .get_mut("metadata")
            .into_iter()
            .for_each(drop_tracking_keys);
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

fn choose_boot_disk(instance_spec: &mut Object) -> Result<(), String> {
    let volumes = list_at(instance_spec, "volumes")?.clone();
    let devices = object_at(object_at(instance_spec, "domain")?, "devices")?;
    let stated = Value::Object(devices.clone());
    boot_disk::choose(list_at(devices, "disks")?, &volumes, &stated);
    Ok(())
}

fn attach_cloud_init(
    instance_spec: &mut Object,
    machine: &KubevirtMachine,
    user_data: &str,
) -> Result<CloudInitKind, String> {
    let stated = machine
        .spec
        .cloud_init
        .as_ref()
        .and_then(|cloud_init| cloud_init.kind);
    let volumes = list_at(instance_spec, "volumes")?;
    // KubeVirt reads only the first cloud-init volume, so a second one would be ignored.
    let existing = volumes.iter().enumerate().find_map(|(index, volume)| {
        let kinds = [CloudInitKind::ConfigDrive, CloudInitKind::NoCloud];
        Some((
            index,
            kinds
                .into_iter()
                .find(|kind| volume.get(field_of(*kind)).is_some())?,
        ))
    });
    let (index, kind) = existing.unwrap_or((volumes.len(), stated.unwrap_or(CloudInitKind::ConfigDrive)));
    if stated.is_some_and(|stated| stated != kind) {
        return Err(format!(
            "spec.cloudInit.type contradicts the template's `{}` volume",
            field_of(kind)
        ));
    }
    if existing.is_none() {
        volumes.push(json!({ "name": CLOUD_INIT_VOLUME }));
    }
    let source = object_at(
        volumes[index]
            .as_object_mut()
            .ok_or("a volume must be an object")?,
        field_of(kind),
    )?;
    source.retain(|field, _| !field.starts_with("userData"));
    source.insert("secretRef".into(), json!({ "name": user_data }));
    if machine.spec.has_network_data() {
        if source.keys().any(|field| field.starts_with("networkData")) {
            return Err(
                "the template's cloud-init volume has network data, and the machine asks for other".into(),
            );
        }
        source.insert(
            "networkDataSecretRef".into(),
            json!({ "name": names::network_data_secret(machine.name()) }),
        );
    }
    if existing.is_none() {
        let disks = list_at(
            object_at(object_at(instance_spec, "domain")?, "devices")?,
            "disks",
        )?;
        if !disks.iter().any(|disk| disk["name"] == CLOUD_INIT_VOLUME) {
            disks.push(json!({ "name": CLOUD_INIT_VOLUME, "disk": { "bus": "virtio" } }));
        }
    }
    Ok(kind)
}

fn field_of(kind: CloudInitKind) -> &'static str {
    match kind {
        CloudInitKind::ConfigDrive => "cloudInitConfigDrive",
        CloudInitKind::NoCloud => "cloudInitNoCloud",
    }
}

/// Network data finds an interface by its MAC address, so each gets one that outlasts restarts.
fn pin_interfaces(instance_spec: &mut Object, machine: &KubevirtMachine) -> Result<Vec<Interface>, String> {
    if machine.spec.static_addresses().is_empty() {
        return Ok(Vec::new());
    }
    let networks = list_at(instance_spec, "networks")?.clone();
    let listed = list_at(
        object_at(object_at(instance_spec, "domain")?, "devices")?,
        "interfaces",
    )?;
    let mut interfaces = Vec::new();
    for interface in listed.iter_mut().filter(|interface| interface.is_object()) {
        let network = interface["name"].as_str().unwrap_or_default().to_owned();
        let mac = interface["macAddress"]
            .as_str()
            .filter(|mac| !mac.is_empty())
            .map_or_else(
                || network_config::mac_address(machine, &network),
                |stated| stated.to_lowercase().replace('-', ":"),
            );
        interface["macAddress"] = json!(mac);
        let is_on_pod_network = networks
            .iter()
            .any(|entry| entry["name"] == network && entry.get("pod").is_some());
        interfaces.push(Interface {
            network,
            mac,
            is_on_pod_network,
        });
    }
    network_config::validate(&machine.spec, &interfaces)?;
    Ok(interfaces)
}

fn address_rules(machine: &KubevirtMachine, instance_spec: &Object) -> Result<Option<String>, String> {
    let Some(rules) = machine
        .spec
        .address_rules
        .as_ref()
        .filter(|rules| !rules.is_empty())
    else {
        return Ok(None);
    };
    if let Some(cidr) = rules
        .iter()
        .flat_map(|rule| &rule.cidr)
        .find(|cidr| cidr.parse::<IpNet>().is_err())
    {
        return Err(format!("spec.addressRules: {cidr:?} is not a CIDR"));
    }
    let networks = instance_spec
        .get("networks")
        .and_then(Value::as_array)
        .filter(|networks| !networks.is_empty());
    let exists = |name: &String| {
        networks.map_or(name == "default", |all| {
            all.iter().any(|network| network["name"] == *name)
        })
    };
    if let Some(name) = rules
        .iter()
        .flat_map(|rule| &rule.network)
        .find(|name| !exists(name))
    {
        return Err(format!("spec.addressRules: the template has no network {name:?}"));
    }
    Ok(Some(json!(rules).to_string()))
}

fn object_at<'a>(parent: &'a mut Object, field: &str) -> Result<&'a mut Object, String> {
    or_empty(parent, field, json!({}))
        .as_object_mut()
        .ok_or_else(|| format!("`{field}` must be an object"))
}

fn list_at<'a>(parent: &'a mut Object, field: &str) -> Result<&'a mut Vec<Value>, String> {
    or_empty(parent, field, json!([]))
        .as_array_mut()
        .ok_or_else(|| format!("`{field}` must be a list"))
}

fn or_empty<'a>(parent: &'a mut Object, field: &str, empty: Value) -> &'a mut Value {
    let value = parent.entry(field).or_insert(Value::Null);
    if value.is_null() {
        *value = empty;
    }
    value
}

#[cfg(test)]
mod tests;
