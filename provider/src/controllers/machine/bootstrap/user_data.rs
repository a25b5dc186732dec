//! The Secret that carries a machine's bootstrap data into its VM. No I/O.
//!
//! Machines that share bootstrap data share this Secret. It lives as long as any VM refers to it, and is
//! rewritten only when its source changes, so what the Go provider wrote stays.

use capkv_api::capi::Machine;
use capkv_api::kubevirt::VirtualMachine;
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::{Meta, string_map};
use capkv_api::names::{self, annotation, label};
use capkv_runtime::client::Key;
use capkv_runtime::digest;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::core::ObjectMeta;

use crate::status::{Reason, Verdict};
use crate::vm::facts::MachineFacts;

pub const SECRET_TYPE: &str = "cluster.x-k8s.io/secret";
pub const DATA_KEY: &str = "userdata";

#[derive(Clone, Debug, PartialEq)]
pub struct UserData {
    /// The bootstrap Secret, in the management cluster.
    pub source: Key,
    /// Its copy, beside the VM.
    pub target: Key,
}

impl UserData {
    pub fn new(namespace: &str, bootstrap_secret: &str, infra_namespace: &str) -> Self {
        let target = Key::new(infra_namespace, &names::user_data_secret(bootstrap_secret));
        Self {
            source: Key::new(namespace, bootstrap_secret),
            target,
        }
    }
}

/// When the copy was last compared with its source.
#[derive(Clone, Debug)]
pub struct LastSync {
    pub has_source_changed: bool,
    /// The UID of the instance that was starting then.
    pub instance: Option<String>,
}

/// As the machine's Machine names it, if it does.
pub fn of_owner(seen: &MachineFacts, infra_namespace: &str) -> Option<UserData> {
    let owner = seen.owner.as_deref()?;
    let user_data = UserData::new(
        owner.ns(),
        owner.spec.bootstrap.data_secret_name.as_deref()?,
        infra_namespace,
    );
    names::is_object_name(&user_data.target.name).then_some(user_data)
}

/// That of the machine's VM, if it is the one that its Machine names.
pub fn of_vm(seen: &MachineFacts) -> Option<UserData> {
    let vm = seen.our_vm().filter(|vm| !vm.is_deleting())?;
    of_owner(seen, vm.ns()).filter(|user_data| vm.user_data_secret() == Some(&user_data.target.name))
}

pub fn recorded_name(machine: &KubevirtMachine) -> Option<&str> {
    machine
        .annotation(annotation::USER_DATA_SECRET)
        .filter(|name| names::is_object_name(name))
}

/// The VM's Secret, if it has a name that the Go provider would have given it.
pub fn adoptable(vm: &VirtualMachine) -> Option<Key> {
    let name = vm
        .user_data_secret()
        .filter(|name| name.ends_with(&names::user_data_secret("")))?;
    Some(Key::new(vm.ns(), name))
}

/// The user data to compare with its source, and the instance that is starting, if that is due: when the source
/// has changed, and when a VM that has run before starts, as it could not if the Secret had been deleted.
pub fn refresh(seen: &MachineFacts, last: Option<&LastSync>) -> Option<(UserData, Option<String>)> {
    let user_data = of_vm(seen)?;
    let starting = seen
        .our_vmi()
        .filter(|vmi| seen.machine.is_provisioned() && !vmi.is_running() && !vmi.is_deleting());
    let instance = starting.map(|vmi| vmi.unique_id().to_owned());
    let is_current = last
        .is_some_and(|last| !last.has_source_changed && (instance.is_none() || instance == last.instance));
    (!is_current).then_some((user_data, instance))
}

/// The name comes from a bootstrap Secret's, so within one management namespace it has one source.
pub fn is_ours(secret: &Secret, machine: &KubevirtMachine) -> bool {
    secret.label(label::CLUSTER_NAMESPACE) == Some(machine.ns())
}

pub fn is_unstamped(secret: &Secret) -> bool {
    secret.type_.as_deref() == Some(SECRET_TYPE) && secret.label(label::CLUSTER_NAMESPACE).is_none()
}

/// Why a new VM cannot use the Secret that has the name of its user data.
pub fn conflict(existing: &Secret, machine: &KubevirtMachine, was_left_by_go: bool) -> Option<Verdict> {
    let key = Key::of(existing);
    let message = if !is_ours(existing, machine) && !was_left_by_go {
        format!("Secret {key} exists and is not this cluster's. Remove it, or rename the bootstrap data")
    } else if existing.label(label::DESTINATION) != machine.annotation(annotation::DESTINATION) {
        format!("Secret {key} goes to another destination. Use other bootstrap data")
    } else {
        return None;
    };
    Some(Verdict::problem(Reason::UserDataNameConflict, message))
}

/// How a Secret differs from its source.
#[derive(Debug, PartialEq)]
pub enum Difference {
    None,
    /// It is the Go provider's, and a VM uses it. It counts as made from the source as it is now.
    Digest,
    Data,
}

pub fn compare(existing: &Secret, source: &[u8], is_unused: bool) -> Difference {
    match existing.annotation(annotation::SOURCE_DIGEST) {
        Some(recorded) if recorded == digest_of(source) => Difference::None,
        None if !is_unused => Difference::Digest,
        _ => Difference::Data,
    }
}

pub fn new_secret(
    machine: &KubevirtMachine,
    owner: &Machine,
    name: &str,
    source: &[u8],
    data: Vec<u8>,
) -> Secret {
    let mut secret = update(machine, source, Some(data));
    let labels = secret.metadata.labels.get_or_insert_default();
    labels.insert(label::CLUSTER_NAME.into(), owner.spec.cluster_name.clone());
    if let Some(destination) = machine.annotation(annotation::DESTINATION) {
        labels.insert(label::DESTINATION.into(), destination.into());
    }
    secret.metadata.name = Some(name.into());
    secret.type_ = Some(SECRET_TYPE.into());
    secret
}

/// The merge patch that makes a Secret ours, and notes its source.
pub fn update(machine: &KubevirtMachine, source: &[u8], data: Option<Vec<u8>>) -> Secret {
    let metadata = ObjectMeta {
        labels: Some(string_map([(label::CLUSTER_NAMESPACE, machine.ns())])),
        annotations: Some(string_map([(
            annotation::SOURCE_DIGEST,
            digest_of(source).as_str(),
        )])),
        ..ObjectMeta::default()
    };
    Secret {
        metadata,
        data: data.map(|data| [(DATA_KEY.into(), ByteString(data))].into()),
        ..Secret::default()
    }
}

fn digest_of(source: &[u8]) -> String {
    digest::hex(&[source], 32)
}

pub fn invalid(message: impl Into<String>) -> Verdict {
    Verdict::problem(Reason::InvalidBootstrapData, message)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn machine(namespace: &str, destination: Option<&str>) -> KubevirtMachine {
        let annotations = destination.map(|name| json!({ annotation::DESTINATION: name }));
        serde_json::from_value(json!({ "metadata": { "namespace": namespace, "annotations": annotations } }))
            .unwrap()
    }

    #[test]
    fn a_taken_name_is_used_only_if_it_is_this_namespaces_and_goes_to_the_same_place() {
        let secret = new_secret(&machine("ns", None), &Machine::default(), "s", b"", Vec::new());
        for (user, was_left_by_go, is_refused) in [
            (machine("ns", None), false, false),
            (machine("other", None), false, true),
            (machine("other", None), true, false),
            (machine("ns", Some("far")), false, true),
        ] {
            assert_eq!(
                conflict(&secret, &user, was_left_by_go).is_some(),
                is_refused,
                "{user:?}"
            );
        }
    }

    #[test]
    fn what_the_go_provider_wrote_stays_while_a_vm_uses_it() {
        let ours = update(&machine("ns", None), b"old", None);
        assert_eq!(compare(&ours, b"old", true), Difference::None);
        assert_eq!(compare(&ours, b"new", false), Difference::Data);
        assert_eq!(compare(&Secret::default(), b"new", false), Difference::Digest);
        assert_eq!(compare(&Secret::default(), b"new", true), Difference::Data);
    }
}
