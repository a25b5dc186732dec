//! Has a new VM clone its disks from the image cache, once that holds their images. No I/O.

use std::sync::Arc;

use capkv_api::cluster::ImageCache;
use capkv_api::kubevirt::DataVolume;
use capkv_api::meta::Meta;
use capkv_runtime::client::{Error, Key, NewObject, Patch};
use serde_json::{Map, Value};

use super::lifecycle::NewMachine;
use crate::status::{Blocked, Reason, Verdict};
use crate::vm::{image_cache, readiness};

#[derive(Debug)]
pub struct Facts {
    pub settings: ImageCache,
    /// All in the VM's namespace.
    pub cached: Vec<Arc<DataVolume>>,
}

#[derive(Debug)]
pub enum Action<'a> {
    Import(Box<NewObject<Value>>),
    /// Adds the cluster's label.
    Use(&'a DataVolume, Patch),
}

/// Also returns what the VM has to wait for, if anything.
pub fn decide<'a>(
    vm_spec: &mut Map<String, Value>,
    new: &NewMachine,
    facts: &'a Facts,
) -> (Vec<Action<'a>>, Option<Blocked>) {
    let cluster = Key::new(new.owner.ns(), &new.owner.spec.cluster_name);
    let (user, mut actions, mut delay) = (image_cache::user_label(&cluster), Vec::new(), None);
    for (index, image) in image_cache::images(vm_spec, &facts.settings) {
        let waiting = |what: &str| {
            Some(Verdict::waiting(
                Reason::DVPending,
                format!("DataVolume {} {what}", image.name),
            ))
        };
        let obstacle = match facts.cached.iter().find(|cached| cached.name() == image.name) {
            None => {
                actions.push(Action::Import(Box::new(image.data_volume(&cluster))));
                waiting("is being made")
            }
            Some(cached) if cached.is_deleting() => waiting("is being deleted, and will be made anew"),
            Some(cached) => {
                if cached.label(&user).is_none() {
                    actions.push(Action::Use(
                        cached,
                        Patch::new().label(&user, cluster.name.as_str()),
                    ));
                }
                readiness::unfinished(cached)
            }
        };
        delay = delay.or(obstacle);
        vm_spec["dataVolumeTemplates"][index]["spec"]["source"] = image.as_source(&new.placement.namespace);
    }
    (actions, delay.map(Blocked::UntilChange))
}

pub fn failed(error: &Error) -> Verdict {
    Verdict::problem(
        Reason::ImageCacheFailed,
        format!("Cannot use the image cache: {error}"),
    )
}
