//! All that belongs to one VM, read once for a pass and kept current by the pass's own writes.

use anyhow::Result;
use serde_json::{Value, json};

use super::launcher::VMI_LABEL;
use crate::api::{Api, is_deleting, items, merged, name, text, uid};
use crate::kinds::{EVENT, Kind, MIGRATION, NODE, POD, VM, VMI};

/// The field manager by which admission tells KubeVirt's writes from anyone else's.
pub const MANAGER: &str = "kubevirt";
pub const MIGRATED_VMI_LABEL: &str = "kubevirt.io/vmi-name";

pub struct Objects {
    pub api: Api,
    pub name: String,
    pub vm: Option<Value>,
    pub vmi: Option<Value>,
    /// The launcher Pods of every VMI that has had this name.
    pub pods: Vec<Value>,
    pub migrations: Vec<Value>,
    pub hosts: Vec<Value>,
    pub has_changed: bool,
    /// Something that is not watched, so that the pass must be repeated later.
    pub waits_for: Option<String>,
}

impl Objects {
    pub async fn read(api: Api, name: String) -> Result<Self> {
        let (cluster, label) = (api.within(""), label_value(&name));
        let selectors = [VMI_LABEL, MIGRATED_VMI_LABEL].map(|key| format!("{key}={label}"));
        let (vm, vmi, pods, migrations, hosts) = tokio::try_join!(
            api.find(VM, &name),
            api.find(VMI, &name),
            api.list(POD, &selectors[0]),
            api.list(MIGRATION, &selectors[1]),
            cluster.list(NODE, ""),
        )?;
        Ok(Self {
            api,
            name,
            vm,
            vmi,
            pods,
            migrations,
            hosts,
            has_changed: false,
            waits_for: None,
        })
    }

    pub fn pod(&self, pod: &str) -> Option<&Value> {
        self.pods.iter().find(|other| name(other) == pod)
    }

    pub fn wait_for(&mut self, what: impl Into<String>) {
        self.waits_for = Some(what.into());
    }

    pub async fn create(&mut self, kind: Kind, name: &str, object: Value) -> Result<()> {
        let created = self.api.create(kind, name, object).await?;
        self.store(kind, name, Some(created));
        Ok(())
    }

    /// A merge patch, which is sent only if it changes something, and fails if `object` is out of date.
    /// Returns the object as it is afterwards.
    pub async fn patch(&mut self, kind: Kind, object: &Value, patch: Value) -> Result<Value> {
        if merged(object.clone(), patch.clone()) == *object {
            return Ok(object.clone());
        }
        let version = &object["metadata"]["resourceVersion"];
        // A VMI has no status subresource.
        let subresource = if kind != VMI && patch.get("status").is_some() {
            "/status"
        } else {
            ""
        };
        let path = format!("{}{subresource}?fieldManager={MANAGER}", name(object));
        let patch = merged(patch, json!({ "metadata": { "resourceVersion": version } }));
        let patched = self.api.patch(kind, &path, patch).await?;
        if patched["metadata"]["resourceVersion"] != *version {
            self.store(kind, name(object), Some(patched.clone()));
        }
        Ok(patched)
    }

    pub async fn set_status(&mut self, kind: Kind, object: &Value, status: Value) -> Result<()> {
        self.patch(kind, object, json!({ "status": status }))
            .await
            .map(drop)
    }

    pub async fn set_finalizer(
        &mut self,
        kind: Kind,
        object: &Value,
        finalizer: &str,
        present: bool,
    ) -> Result<()> {
        if has_finalizer(object, finalizer) == present {
            return Ok(());
        }
        let others = items(&object["metadata"]["finalizers"])
            .iter()
            .map(text)
            .filter(|held| *held != finalizer);
        let finalizers: Vec<_> = others.chain(present.then_some(finalizer)).collect();
        self.patch(kind, object, json!({ "metadata": { "finalizers": finalizers } }))
            .await?;
        if finalizers.is_empty() && is_deleting(object) {
            self.store(kind, name(object), None);
        }
        Ok(())
    }

    pub async fn delete(&mut self, kind: Kind, object: &Value) -> Result<()> {
        if !is_deleting(object) {
            self.api.delete(kind, name(object)).await?;
            let left = self.api.find(kind, name(object)).await?;
            self.store(kind, name(object), left);
        }
        Ok(())
    }

    /// Ends a Pod's deletion, as its kubelet does.
    pub async fn remove_pod(&mut self, pod: &Value) -> Result<()> {
        self.api
            .delete(POD, &format!("{}?gracePeriodSeconds=0", name(pod)))
            .await?;
        self.store(POD, name(pod), None);
        Ok(())
    }

    /// Gives a Pod its host, as the scheduler does.
    pub async fn bind_pod(&mut self, pod: &Value, host: &str) -> Result<()> {
        let binding = json!({ "metadata": { "name": name(pod) }, "target": { "name": host } });
        self.api
            .post(POD, &format!("{}/binding", name(pod)), binding)
            .await?;
        let bound = self.api.find(POD, name(pod)).await?;
        self.store(POD, name(pod), bound);
        Ok(())
    }

    /// Warns about the VMI, once for each reason.
    pub async fn warn(&self, vmi: &Value, reason: &str, message: &str) -> Result<()> {
        let now = now();
        let event = json!({
            "involvedObject": {
                "apiVersion": VMI.api_version, "kind": VMI.name,
                "namespace": self.api.namespace, "name": name(vmi), "uid": uid(vmi),
            },
            "type": "Warning", "reason": reason, "message": message,
            "count": 1, "firstTimestamp": now, "lastTimestamp": now,
        });
        let event_name = format!("{}.{:.8}-{}", name(vmi), uid(vmi), reason.to_lowercase());
        self.api.ensure(EVENT, &event_name, event).await.map(drop)
    }

    fn store(&mut self, kind: Kind, stored: &str, object: Option<Value>) {
        self.has_changed = true;
        let list = match kind {
            VM => return self.vm = object,
            VMI => return self.vmi = object,
            POD => &mut self.pods,
            MIGRATION => &mut self.migrations,
            _ => return,
        };
        list.retain(|other| name(other) != stored);
        list.extend(object);
    }
}

pub fn phase(object: &Value) -> &str {
    text(&object["status"]["phase"])
}

/// Of a VMI, a Pod or a migration.
pub fn has_ended(object: &Value) -> bool {
    ["Succeeded", "Failed"].contains(&phase(object))
}

/// The status that takes a VMI or a migration to a phase.
pub fn entering(object: &Value, phase: &str) -> Value {
    let mut history = items(&object["status"]["phaseTransitionTimestamps"]).to_vec();
    history.push(json!({ "phase": phase, "phaseTransitionTimestamp": now() }));
    json!({ "phase": phase, "phaseTransitionTimestamps": history })
}

pub fn has_finalizer(object: &Value, finalizer: &str) -> bool {
    items(&object["metadata"]["finalizers"])
        .iter()
        .any(|held| held == finalizer)
}

pub fn annotation<'a>(object: &'a Value, key: &str) -> Option<&'a str> {
    object["metadata"]["annotations"][key].as_str()
}

/// As much of a name as fits in a label.
pub fn label_value(name: &str) -> String {
    format!("{name:.63}").trim_end_matches(['-', '.']).into()
}

pub fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}

/// The words of an API server that refused a request. Any other error is returned as it is.
pub fn refusal(error: anyhow::Error) -> Result<String> {
    match error.downcast_ref() {
        Some(kube::Error::Api(status)) if [400, 403, 422].contains(&status.code) => {
            Ok(status.message.clone())
        }
        _ => Err(error),
    }
}
