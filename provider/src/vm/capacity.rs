//! What a VM offers its Node, by KubeVirt's rules of defaulting. No I/O.

use std::collections::BTreeMap;

use capkv_api::instancetype::InstancetypeSpec;
use capkv_api::machine::NodeInfo;
use serde_json::Value;

use capkv_api::quantity;

const ARCHITECTURE_LABEL: &str = "kubernetes.io/arch";

/// By resource name. The values are strings, since one bare number makes the autoscaler ignore them all.
pub fn capacity(vm: &Value, instancetype: Option<&InstancetypeSpec>) -> BTreeMap<String, String> {
    let domain = &vm["template"]["spec"]["domain"];
    let resource = |order: [&str; 2], name: &str| {
        order
            .iter()
            .find_map(|bound| quantity::text(&domain["resources"][bound][name]))
    };
    let (cpu, memory) = match instancetype {
        Some(instancetype) => (
            quantity::text(&instancetype.cpu.guest),
            quantity::text(&instancetype.memory.guest),
        ),
        None => {
            let topology = ["sockets", "cores", "threads"]
                .into_iter()
                .filter_map(|level| domain["cpu"][level].as_u64());
            let asked = || Some(quantity::parse(&resource(["limits", "requests"], "cpu")?)?.ceil() as u64);
            let cpus = topology
                .filter(|count| *count > 0)
                .reduce(u64::saturating_mul)
                .or_else(asked)
                .unwrap_or(1);
            let memory =
                quantity::text(&domain["memory"]["guest"]).or(resource(["requests", "limits"], "memory"));
            (Some(cpus.to_string()), memory)
        }
    };
    let inline = domain["devices"]["gpus"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|gpu| gpu["deviceName"].as_str());
    let mut gpus = BTreeMap::<String, usize>::new();
    for device in inline.chain(
        instancetype
            .iter()
            .flat_map(|instancetype| &instancetype.gpus)
            .map(|gpu| gpu.device_name.as_str()),
    ) {
        // A host offers nvidia.com/SOME_MODEL, which the device plugin in the guest calls nvidia.com/gpu.
        if let Some((vendor, _)) = device.split_once('/') {
            *gpus.entry(format!("{vendor}/gpu")).or_default() += 1;
        }
    }
    let sized = [("cpu", cpu), ("memory", memory)]
        .into_iter()
        .filter_map(|(name, amount)| Some((name.into(), amount?)));
    sized
        .chain(gpus.into_iter().map(|(name, count)| (name, count.to_string())))
        .collect()
}

pub fn node_info(vm: &Value, instancetype: Option<&InstancetypeSpec>) -> NodeInfo {
    let spec = &vm["template"]["spec"];
    let selected = instancetype
        .and_then(|instancetype| instancetype.node_selector.get(ARCHITECTURE_LABEL))
        .map(String::as_str);
    let stated = [
        spec["architecture"].as_str(),
        spec["nodeSelector"][ARCHITECTURE_LABEL].as_str(),
        selected,
    ];
    let own = match std::env::consts::ARCH {
        "aarch64" => "arm64",
        "s390x" => "s390x",
        _ => "amd64",
    };
    let is_windows = vm["preference"]["name"]
        .as_str()
        .is_some_and(|name| name.starts_with("windows"));
    NodeInfo {
        architecture: Some(
            stated
                .into_iter()
                .flatten()
                .find(|architecture| !architecture.is_empty())
                .unwrap_or(own)
                .into(),
        ),
        operating_system: Some(if is_windows { "windows" } else { "linux" }.into()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn inline_sizes_follow_kubevirt() {
        let resources = json!({ "requests": { "cpu": "500m", "memory": 1024 }, "limits": { "cpu": "2500m", "memory": "2Gi" } });
        let gpus = json!([{ "deviceName": "nvidia.com/A10" }, { "deviceName": "nvidia.com/T4" }, { "claimName": "a" }]);
        for (domain, expected) in [
            (json!({}), json!({ "cpu": "1" })),
            (
                json!({ "cpu": { "cores": 2, "sockets": 3, "threads": 0 }, "memory": { "guest": "4Gi" }, "resources": resources }),
                json!({ "cpu": "6", "memory": "4Gi" }),
            ),
            (
                json!({ "cpu": { "model": "host-model" }, "resources": resources }),
                json!({ "cpu": "3", "memory": "1024" }),
            ),
            (
                json!({ "devices": { "gpus": gpus }, "memory": { "guest": "lots" } }),
                json!({ "cpu": "1", "nvidia.com/gpu": "2" }),
            ),
        ] {
            assert_eq!(
                json!(capacity(
                    &json!({ "template": { "spec": { "domain": domain } } }),
                    None
                )),
                expected
            );
        }
    }
}
