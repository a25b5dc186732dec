//! An estimate of the memory that a decoded object holds.
//!
//! `Debug` is the one way to visit every field of any kind. Its text stands for the bytes of the strings and for the
//! fields of the structs, set or not. What the allocator adds is counted on top.

use std::fmt::{self, Debug, Write};

/// The smallest allocation, and the string's place in a list or in a half-full node of a map.
const STRING_BYTES: usize = 64;
/// A map's first node has room for eleven entries.
const MAP_BYTES: usize = 480;

pub fn weigh<K: Debug>(object: &K) -> usize {
    let mut scale = Scale {
        bytes: size_of::<K>(),
        ..Scale::default()
    };
    // Only a writer can make this fail.
    let _ = write!(scale, "{object:?}");
    scale.bytes
}

#[derive(Default)]
struct Scale {
    bytes: usize,
    is_in_string: bool,
    is_escaped: bool,
    previous: u8,
}

impl Write for Scale {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.bytes += text.len();
        for byte in text.bytes() {
            if byte == b'"' && !self.is_escaped {
                self.is_in_string = !self.is_in_string;
                if self.is_in_string {
                    // A struct's brace is followed by a space, and a map's by its first key.
                    self.bytes += STRING_BYTES + if self.previous == b'{' { MAP_BYTES } else { 0 };
                }
            }
            self.is_escaped = byte == b'\\' && !self.is_escaped;
            self.previous = byte;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use capkv_api::node::Node;
    use capkv_api::slice::EndpointSlice;
    use k8s_openapi::api::core::v1::Service;
    use serde::de::DeserializeOwned;
    use serde_json::{Map, Value, json};

    use super::*;

    /// The estimate as a share of what the allocator is asked for, with 24 bytes more for each block.
    fn ratio<K: DeserializeOwned + Clone + Debug>(object: Value) -> f64 {
        let object: K = serde_json::from_value(object).unwrap();
        let real = allocation_counter::measure(|| drop(Box::new(object.clone())));
        weigh(&object) as f64 / (real.bytes_total + 24 * real.count_total) as f64
    }

    /// The objects have the fields that the caches keep.
    #[test]
    fn the_budgets_hold_as_many_objects_as_the_manual_says() {
        fn count<K: DeserializeOwned + Debug>(mebibytes: usize, object: Value) -> usize {
            (mebibytes << 20) / weigh(&serde_json::from_value::<K>(object).unwrap())
        }
        let (name, uid, time) = (
            "production-md-0-abcde-fghij",
            "0".repeat(36),
            "2026-01-01T00:00:00Z",
        );
        let metadata =
            json!({ "name": name, "uid": uid, "resourceVersion": "123456789", "creationTimestamp": time });
        let conditions =
            json!([{ "type": "Ready", "status": "True" }, { "type": "LiveMigratable", "status": "True" }]);
        let node = json!({
            "metadata": metadata, "spec": { "providerID": format!("kubevirt://{name}") },
            "status": { "conditions": [conditions[0]], "addresses": [{ "type": "InternalIP", "address": "10.0.0.1" }] },
        });
        let mut vmi = json!({
            "metadata": metadata,
            "spec": { "networks": [{ "name": "default", "pod": {} }], "volumes": [{ "name": "root" }, { "name": "cloud-init" }] },
            "status": { "phase": "Running", "nodeName": name, "conditions": conditions, "interfaces": [{ "name": "default", "ipAddress": "10.0.0.1", "ipAddresses": ["10.0.0.1"] }] },
        });
        vmi["metadata"]["labels"] =
            Map::from_iter((0..4).map(|index| (format!("{index:40}"), json!(name)))).into();
        let endpoint =
            json!({ "addresses": [], "nodeName": name, "conditions": { "ready": true, "serving": true } });
        let slice = json!({ "metadata": metadata, "addressType": "IPv4", "endpoints": vec![endpoint; 100] });
        let counts = [
            count::<Node>(16, node),
            count::<capkv_api::kubevirt::VirtualMachineInstance>(64, vmi),
            100 * count::<EndpointSlice>(32, slice),
        ];
        println!("{counts:?}");
        assert!(
            counts[0] >= 5000 && counts[1] >= 10_000 && counts[2] >= 100_000,
            "{counts:?}"
        );
    }

    #[test]
    fn no_shape_of_object_holds_much_more_than_it_weighs() {
        let labels = |count| Map::from_iter((0..count).map(|index| (format!("{index:x}"), json!("a"))));
        let node = |node| ratio::<Node>(node);
        let many = |item: Value| vec![item; 1000];
        for (shape, ratio) in [
            (
                "short labels",
                node(json!({ "metadata": { "labels": labels(100_000) } })),
            ),
            (
                "one label",
                node(json!({ "metadata": { "name": "n", "labels": labels(1) } })),
            ),
            (
                "a long text",
                node(json!({ "metadata": { "annotations": { "a": "x".repeat(250_000) } } })),
            ),
            (
                "finalizers",
                node(json!({ "metadata": { "finalizers": many(json!("a")) } })),
            ),
            (
                "taints",
                node(
                    json!({ "metadata": {}, "spec": { "taints": many(json!({ "key": "a", "effect": "b" })) } }),
                ),
            ),
            (
                "ports",
                ratio::<Service>(json!({ "spec": { "ports": many(json!({ "port": 1 })) } })),
            ),
            (
                "endpoints",
                ratio::<EndpointSlice>(
                    json!({ "metadata": {}, "addressType": "IPv4", "endpoints": many(json!({ "addresses": ["192.0.2.1"], "nodeName": "n" })) }),
                ),
            ),
        ] {
            assert!((0.85..2.0).contains(&ratio), "{shape}: {ratio}");
        }
    }
}
