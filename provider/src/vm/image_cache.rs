//! Node images that are imported once, for VMs to clone. An entry of the cache is a DataVolume with a label for every
//! cluster that uses it. No I/O.

use std::sync::Arc;

use capkv_api::cluster::ImageCache;
use capkv_api::kubevirt::DataVolume;
use capkv_api::meta::{Meta, string_map};
use capkv_api::names::{annotation, label};
use capkv_api::quantity;
use capkv_runtime::client::{Key, NewObject};
use capkv_runtime::digest;
use kube::core::ObjectMeta;
use serde_json::{Map, Value, json};

/// The fields of a registry source that say how to reach an image, and have no bearing on what it holds.
const ACCESS_FIELDS: [&str; 3] = ["certConfigMap", "pullMethod", "secretRef"];

/// What a disk of a VM is filled from.
#[derive(Debug, PartialEq)]
pub struct Image {
    /// A hash of what an entry must hold and how it must be stored, whatever its size and wherever it came from.
    content: String,
    disk_bytes: u64,
    /// The size and the spec of the entry that this disk would import.
    size: String,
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
    let size_path = format!("/{field}/resources/requests/storage");
    let disk_size = quantity::text(spec.pointer(&size_path)?)?;
    let disk_bytes = parse_bytes(&disk_size)?;
    // A clone cannot be smaller than its source.
    let size = settings
        .size
        .clone()
        .filter(|limit| parse_bytes(limit).is_some_and(|limit| limit <= disk_bytes))
        .unwrap_or(disk_size);
    *spec.pointer_mut(&size_path)? = json!(size);

    let mut content = spec.clone();
    content.pointer_mut(&size_path)?.take();
    let registry = content.pointer_mut("/source/registry")?.as_object_mut()?;
    registry.retain(|key, _| !ACCESS_FIELDS.contains(&key.as_str()));
    if let Some((repository, digest)) = disk["source"]["registry"]["url"].as_str().and_then(split_digest) {
        registry.insert("url".into(), json!(digest));
        // CDI's importer refuses a reference that has both a tag and a digest.
        spec["source"]["registry"]["url"] = json!(format!("docker://{repository}@{digest}"));
    }
    Some(Image {
        content: hash(&content),
        disk_bytes,
        size,
        spec,
    })
}

/// The repository, without any tag, and the digest. `None` if the URL has no digest.
fn split_digest(url: &str) -> Option<(&str, &str)> {
    let (name, digest) = url.strip_prefix("docker://")?.rsplit_once('@')?;
    // A colon before the last slash belongs to the registry's port.
    let tagged = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
    Some((tagged.map_or(name, |(repository, _)| repository), digest))
}

fn parse_bytes(size: &str) -> Option<u64> {
    quantity::parse(size).map(|bytes| bytes as u64)
}

fn hash(value: &Value) -> String {
    digest::hex(&[value.to_string().as_bytes()], 16)
}

impl Image {
    /// Whether the disk can be cloned from this entry, once that is filled.
    pub fn fits(&self, entry: &DataVolume) -> bool {
        entry.label(label::IMAGE_CACHE) == Some(&self.content)
            && bytes(entry).is_some_and(|bytes| bytes <= self.disk_bytes)
    }

    /// Whether the entry is imported just as this disk asks, so that another try would end no better.
    pub fn is_imported_by(&self, entry: &DataVolume) -> bool {
        entry.annotation(annotation::IMAGE_IMPORT) == Some(&hash(&self.spec))
    }

    /// Whether the cluster with this label must keep the entry for this disk, given all entries of the namespace.
    pub fn needs(&self, entry: &DataVolume, all: &[Arc<DataVolume>], user: &str) -> bool {
        if is_filled(entry) {
            return self.fits(entry);
        }
        // An import that ended after another had taken its place could hold what a moved tag means by then.
        self.is_imported_by(entry)
            && !all
                .iter()
                .any(|other| self.fits(other) && is_used_by(other, user))
    }

    /// The name for a new entry. Every reference to a digest gives the same, so the API server lets only one be made.
    pub fn shared_name(&self) -> String {
        format!("node-image-{}", hash(&json!([self.content, self.size])))
    }

    /// The name for a new entry if an import from elsewhere has the shared one, and is stuck.
    pub fn own_name(&self) -> String {
        format!("node-image-{}", hash(&self.spec))
    }

    pub fn data_volume(&self, name: &str, user: &Key) -> NewObject<Value> {
        let metadata = ObjectMeta {
            name: Some(name.into()),
            labels: Some(string_map([
                (label::IMAGE_CACHE, self.content.as_str()),
                (&user_label(user), &user.name),
            ])),
            annotations: Some(string_map([
                (annotation::IMAGE_IMPORT, hash(&self.spec).as_str()),
                (annotation::IMAGE_SIZE, &self.size),
                // No Pod will use it, and some classes wait for one.
                ("cdi.kubevirt.io/storage.bind.immediate.requested", "true"),
                ("cdi.kubevirt.io/storage.deleteAfterCompletion", "false"),
            ])),
            ..ObjectMeta::default()
        };
        NewObject::of::<DataVolume>(metadata, self.spec.clone())
    }
}

pub fn bytes(entry: &DataVolume) -> Option<u64> {
    parse_bytes(entry.annotation(annotation::IMAGE_SIZE)?)
}

/// Whether the cluster with this label has VMs cloned from the entry.
pub fn is_used_by(entry: &DataVolume, user: &str) -> bool {
    is_filled(entry) && entry.label(user).is_some() && !entry.is_deleting()
}

pub fn is_filled(entry: &DataVolume) -> bool {
    entry
        .status
        .as_ref()
        .is_some_and(|status| status.phase == "Succeeded")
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

    fn from(registry: Value) -> Value {
        json!({ "source": { "registry": registry } })
    }

    fn entry_of(image: &Image) -> DataVolume {
        let new = image.data_volume("entry", &Key::new("team", "c"));
        serde_json::from_value(serde_json::to_value(new).unwrap()).unwrap()
    }

    #[test]
    fn a_disk_fits_an_entry_with_its_image_and_class_that_is_no_larger() {
        let entry = entry_of(&image_of(json!({})).unwrap());
        for (patch, fits, is_same_import) in [
            (sized(json!("10Gi")), true, true),
            (sized(json!(1_u64 << 40)), true, true),
            (sized(json!("9Gi")), false, false),
            (json!({ "storage": { "storageClassName": "fast" } }), false, false),
            (from(json!({ "url": "docker://node:2" })), false, false),
            (
                from(json!({ "url": "docker://mirror.test/node:1" })),
                false,
                false,
            ),
            (
                from(json!({ "platform": { "architecture": "arm64" } })),
                false,
                false,
            ),
            (
                from(json!({ "secretRef": "a", "certConfigMap": "b", "pullMethod": "node" })),
                true,
                false,
            ),
        ] {
            let image = image_of(patch.clone()).unwrap();
            assert_eq!(
                (image.fits(&entry), image.is_imported_by(&entry)),
                (fits, is_same_import),
                "{patch}"
            );
        }
    }

    #[test]
    fn references_to_one_digest_share_an_entry_and_lose_their_tags() {
        let at = |reference: &str| image_of(from(json!({ "url": format!("docker://{reference}") }))).unwrap();
        let usual = at("node@sha256:aa");
        for (reference, imported, is_shared) in [
            ("node:v1@sha256:aa", "node@sha256:aa", true),
            ("r.test:5000/a/b@sha256:aa", "r.test:5000/a/b@sha256:aa", true),
            ("r.test:5000/a/b:v1@sha256:aa", "r.test:5000/a/b@sha256:aa", true),
            (
                "[fd00::1]:5000/b:v1@sha256:aa",
                "[fd00::1]:5000/b@sha256:aa",
                true,
            ),
            ("node:v1@sha256:bb", "node@sha256:bb", false),
            ("node:v1", "node:v1", false),
        ] {
            let image = at(reference);
            assert_eq!(
                image.spec["source"]["registry"]["url"],
                format!("docker://{imported}")
            );
            assert_eq!(image.fits(&entry_of(&usual)), is_shared, "{reference}");
            assert_eq!(
                image.shared_name() == usual.shared_name(),
                is_shared,
                "{reference}"
            );
        }
    }

    #[test]
    fn what_is_not_a_sized_import_is_left_to_kubevirt() {
        for patch in [
            json!({ "source": { "registry": null, "blank": {} } }),
            sized(json!("much")),
            from(json!("node:1")),
            json!({ "storage": 1 }),
            json!(1),
        ] {
            assert_eq!(image_of(patch), None);
        }
    }
}
