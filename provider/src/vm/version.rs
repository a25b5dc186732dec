//! Whether a node image has the version of Kubernetes that its Machine asks for. No I/O.

use capkv_api::capi::Machine;
use capkv_api::condition::{self, Truth};
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::node::Node;
use serde_json::Value;

use crate::status::{Reason, Verdict};

/// A machine's condition, which is there only while it is false.
pub const VERSION_MATCHES: &str = "VersionMatches";

/// A verdict if the Node's kubelet has another version.
pub fn mismatch(owner: &Machine, node: &Node) -> Option<Verdict> {
    let wanted = release(&owner.spec.version)?;
    let found = release(&node.status.as_ref()?.node_info.kubelet_version)?;
    let message = format!(
        "The Machine asks for Kubernetes v{wanted}, but its image has v{found}. Give the version and the image together"
    );
    (wanted != found).then(|| Verdict::problem(Reason::VersionMismatch, message))
}

pub fn is_mismatched(machine: &KubevirtMachine) -> bool {
    let conditions = machine
        .status
        .as_ref()
        .map_or(&[][..], |status| &status.conditions);
    condition::find(conditions, VERSION_MATCHES).is_some_and(|found| found.status == Truth::False)
}

/// A verdict if a new machine has the version and the image of one that is mismatched.
pub fn repeats(
    new: (&KubevirtMachine, &Machine),
    mismatched: (&KubevirtMachine, &Machine),
) -> Option<Verdict> {
    let is_alike = release(&new.1.spec.version) == release(&mismatched.1.spec.version)
        && sources(new.0) == sources(mismatched.0);
    let message = format!(
        "Machine {} has shown that this image does not have Kubernetes {}, so no further VM is made from it. Give an \
         image that has, then delete this Machine",
        mismatched.1.name(),
        new.1.spec.version
    );
    is_alike.then(|| Verdict::problem(Reason::VersionMismatch, message))
}

/// The three numbers, without what a distribution adds, as in `v1.34.3+k3s1`. A Node's text is the tenant's word.
fn release(version: &str) -> Option<&str> {
    let numbers = version.trim_start_matches('v').split(['+', '-']).next()?;
    let is_valid = numbers
        .split('.')
        .map(|number| number.parse::<u16>().is_ok() && number.len() <= 5)
        .eq([true; 3]);
    is_valid.then_some(numbers)
}

/// What a machine's disks are filled from.
fn sources(machine: &KubevirtMachine) -> Vec<Value> {
    let spec = Value::Object(machine.spec.vm_spec());
    let listed = |list: &Value| list.as_array().cloned().unwrap_or_default().into_iter();
    let images =
        listed(&spec["template"]["spec"]["volumes"]).map(|volume| volume["containerDisk"]["image"].clone());
    let disks = listed(&spec["dataVolumeTemplates"])
        .flat_map(|disk| ["source", "sourceRef"].map(|field| disk["spec"][field].clone()));
    images.chain(disks).filter(|source| !source.is_null()).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_numbers_of_two_valid_versions_are_compared() {
        for (wanted, found, differs) in [
            ("v1.34.3", "v1.34.3", false),
            ("v1.34.3+rke2r1", "v1.34.3+k3s1", false),
            ("1.34.3", "v1.34.3-eks-1", false),
            ("v1.35.0", "v1.34.3", true),
            ("v1.34.4", "v1.34.3", true),
            ("", "v1.34.3", false),
            ("v1.34.3", "", false),
            ("v1.34.3", "v1.34.whatever a tenant says", false),
        ] {
            let owner = serde_json::from_value(json!({ "spec": { "version": wanted } })).unwrap();
            let node =
                serde_json::from_value(json!({ "status": { "nodeInfo": { "kubeletVersion": found } } }))
                    .unwrap();
            assert_eq!(mismatch(&owner, &node).is_some(), differs, "{wanted} {found}");
        }
    }
}
