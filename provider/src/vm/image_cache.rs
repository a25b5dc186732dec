//! Node images that are imported once, for VMs to clone. Each has a label for every cluster that uses it. No I/O.

use capkv_api::cluster::ImageCache;
use capkv_api::kubevirt::DataVolume;
use capkv_api::meta::string_map;
use capkv_api::names::label;
use capkv_api::quantity;
use capkv_runtime::client::{Key, NewObject};
use capkv_runtime::digest;
use kube::core::ObjectMeta;
use serde_json::{Map, Value, json};

/// What one or more disks of VMs are filled from.
#[derive(Debug, PartialEq)]
pub struct Image {
    /// It derives from the spec, so disks that would be imported alike share one.
    pub name: String,
    spec: Value,
}

/// The images for those of a VM's `dataVolumeTemplates` that import from a registry, each with its place in that list.
pub fn images(
    vm_spec: &Map<String, Value>,
    settings: &ImageCache,
) -> impl Iterator<Item = (usize, Image)> + use<> {
    let disks = vm_spec
        .get("dataVolumeTemplates")
        .and_then(Value::as_array)
        .into_iter()
        .flatten();
    let found = disks
        .enumerate()
        .filter_map(|(index, disk)| Some((index, image(&disk["spec"], settings)?)));
    Vec::from_iter(found).into_iter()
}

fn image(disk: &Value, settings: &ImageCache) -> Option<Image> {
    disk["source"].get("registry")?;
    let mut spec = disk.clone();
    let field = if spec.get("pvc").is_some() {
        "pvc"
    } else {
        "storage"
    };
    let size = spec.pointer_mut(&format!("/{field}/resources/requests/storage"))?;
    // A clone cannot be smaller than its source.
    let bytes = quantity::parse(&quantity::text(size)?)?;
    if let Some(limit) = settings
        .size
        .as_deref()
        .filter(|limit| quantity::parse(limit).is_some_and(|limit| limit <= bytes))
    {
        *size = json!(limit);
    }
    let name = format!("node-image-{}", digest::hex(&[spec.to_string().as_bytes()], 16));
    Some(Image { name, spec })
}

impl Image {
    /// The `source` of a DataVolume that clones it.
    pub fn as_source(&self, namespace: &str) -> Value {
        json!({ "pvc": { "namespace": namespace, "name": self.name } })
    }

    pub fn data_volume(&self, user: &Key) -> NewObject<Value> {
        let metadata = ObjectMeta {
            name: Some(self.name.clone()),
            labels: Some(string_map([
                (label::IMAGE_CACHE, ""),
                (&user_label(user), &user.name),
            ])),
            annotations: Some(string_map([
                // No Pod will use it, and some classes wait for one.
                ("cdi.kubevirt.io/storage.bind.immediate.requested", "true"),
                ("cdi.kubevirt.io/storage.deleteAfterCompletion", "false"),
            ])),
            ..ObjectMeta::default()
        };
        NewObject::of::<DataVolume>(metadata, self.spec.clone())
    }
}

/// The key of a Cluster's label on the images that it uses.
pub fn user_label(cluster: &Key) -> String {
    format!(
        "{}{}",
        label::IMAGE_USER_PREFIX,
        digest::hex(&[cluster.to_string().as_bytes()], 16)
    )
}

pub fn users(image: &DataVolume) -> impl Iterator<Item = &str> {
    let keys = image.metadata.labels.iter().flat_map(|labels| labels.keys());
    keys.map(String::as_str)
        .filter(|key| key.starts_with(label::IMAGE_USER_PREFIX))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn image_of(patch: Value) -> Option<Image> {
        let mut disk = json!({
            "source": { "registry": { "url": "docker://node:1" } },
            "storage": { "resources": { "requests": { "storage": "40Gi" } } },
        });
        json_patch::merge(&mut disk, &patch);
        image(
            &disk,
            &ImageCache {
                size: Some("10Gi".into()),
            },
        )
    }

    fn sized(size: Value) -> Value {
        json!({ "storage": { "resources": { "requests": { "storage": size } } } })
    }

    #[test]
    fn disks_share_an_image_unless_their_source_or_class_differs() {
        let usual = image_of(json!({})).unwrap();
        for (patch, is_shared) in [
            (sized(json!("10Gi")), true),
            (sized(json!(1_u64 << 40)), true),
            (sized(json!("9Gi")), false),
            (json!({ "storage": { "storageClassName": "fast" } }), false),
            (
                json!({ "source": { "registry": { "url": "docker://node:2" } } }),
                false,
            ),
        ] {
            assert_eq!(image_of(patch.clone()).unwrap() == usual, is_shared, "{patch}");
        }
    }

    #[test]
    fn what_is_not_a_sized_import_is_left_to_kubevirt() {
        for patch in [
            json!({ "source": { "registry": null, "blank": {} } }),
            sized(json!("much")),
            json!({ "storage": 1 }),
            json!(1),
        ] {
            assert_eq!(image_of(patch), None);
        }
    }
}
