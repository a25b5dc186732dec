//! Gives each guest a hostname of its own, since its kubelet registers under it. No I/O.

use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::label;
use capkv_runtime::digest;
use serde_json::Value;

/// The hostname that the machine's template gives.
pub fn stated(machine: &KubevirtMachine) -> Option<String> {
    let spec = Value::Object(machine.spec.vm_spec());
    spec["template"]["spec"]["hostname"]
        .as_str()
        .filter(|hostname| !hostname.is_empty())
        .map(Into::into)
}

/// Whether `other` is another machine of the cluster that may have this hostname.
pub fn is_rival(other: &KubevirtMachine, machine: &KubevirtMachine, cluster: &str, hostname: &str) -> bool {
    other.ns() == machine.ns()
        && other.name() != machine.name()
        && other
            .label(label::CLUSTER_NAME)
            .is_none_or(|label| label == cluster)
        && (other.name() == hostname || stated(other).as_deref() == Some(hostname))
}

/// The hostname to write into the VM, unless the template's or KubeVirt's default will do.
/// `is_contested` says that the template's has a [rival](is_rival).
pub fn replacement(machine: &KubevirtMachine, is_contested: bool) -> Option<String> {
    let name = machine.name();
    if !is_contested && stated(machine).is_some() {
        None
    } else if name.contains('.') {
        // KubeVirt would cut the name at its first dot. The digest tells `a.b` from `a-b`.
        Some(format!(
            "{:.52}-{}",
            name.replace('.', "-"),
            digest::hex(&[name.as_bytes()], 10)
        ))
    } else {
        is_contested.then(|| name.into())
    }
}

#[cfg(test)]
mod tests {
    use capkv_api::names::is_dns_label;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    fn machine(namespace: &str, cluster: &str, name: &str, hostname: &str) -> KubevirtMachine {
        let template = json!({ "spec": { "template": { "spec": { "hostname": hostname } } } });
        let metadata =
            json!({ "name": name, "namespace": namespace, "labels": { label::CLUSTER_NAME: cluster } });
        serde_json::from_value(
            json!({ "metadata": metadata, "spec": { "virtualMachineTemplate": template } }),
        )
        .unwrap()
    }

    #[test]
    fn a_stated_hostname_is_kept_unless_the_cluster_has_a_rival() {
        let ours = machine("ns", "c", "a", "node");
        for (other, expected) in [
            (ours.clone(), None),
            (machine("ns", "c", "b", "node"), Some("a")),
            (machine("ns", "c", "node", ""), Some("a")),
            (machine("ns", "c", "b", "other"), None),
            (machine("ns", "other", "b", "node"), None),
            (machine("other", "c", "b", "node"), None),
        ] {
            let is_contested = is_rival(&other, &ours, "c", "node");
            assert_eq!(replacement(&ours, is_contested).as_deref(), expected, "{other:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn different_names_give_different_valid_hostnames(
            start in "a{1,54}",
            ends in prop::collection::btree_set("([.-][ab]){0,3}[ab]{0,3}", 2..20),
        ) {
            let mut hostnames = std::collections::BTreeSet::new();
            for name in ends.iter().map(|end| format!("{start}{end}")) {
                let hostname = replacement(&machine("ns", "c", &name, ""), false).unwrap_or(name);
                prop_assert!(is_dns_label(&hostname) && hostnames.insert(hostname.clone()), "{hostname}");
            }
        }
    }
}
