//! How a VM may leave its host, given what its guest would be afterwards. The provider acts on this, and
//! `capkv status --host` foretells from it.

use crate::cluster::KubevirtClusterSpec;
use crate::control_plane::Quorum;
use crate::kubevirt::{Condition, VirtualMachine, VirtualMachineInstance};
use crate::machine::KubevirtMachineSpec;
use crate::meta::Meta;
use crate::names::annotation;

/// By this annotation an operator tells KubeVirt that a Pod's address follows a migration.
pub const BRIDGE_MIGRATION: &str = "kubevirt.io/allow-pod-bridge-network-live-migration";

/// What a restart or a migration would do to a guest.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Guest {
    pub can_migrate: bool,
    pub forgets_on_restart: bool,
    pub keeps_address_on_migration: bool,
    pub keeps_address_on_restart: bool,
    /// The operator has said that it needs no more care than a worker.
    pub may_lose_data: bool,
}

impl Guest {
    pub fn of(
        machine: &impl Meta,
        spec: &KubevirtMachineSpec,
        cluster: Option<&KubevirtClusterSpec>,
        vm: &VirtualMachine,
        vmi: &VirtualMachineInstance,
    ) -> Self {
        let network_keeps_addresses =
            cluster.and_then(|cluster| cluster.network_keeps_addresses) == Some(true);
        let limits = cluster.and_then(|cluster| cluster.evacuation.as_ref());
        let may_migrate = limits.and_then(|limits| limits.migration_timeout_seconds) != Some(0);
        let networks = &vmi.spec.networks;
        let has_pods_address = networks.iter().any(|network| network.pod.is_some()) && !vmi.is_masqueraded();
        // A secondary network's DHCP or IPAM may give a new instance another address. A user's own network data may ask
        // for DHCP too.
        let is_static = |name: &str| {
            spec.static_addresses()
                .iter()
                .any(|address| address.network == name)
        };
        let has_leased_address = networks
            .iter()
            .any(|network| network.pod.is_none() && !is_static(&network.name));
        Self {
            can_migrate: may_migrate && vmi.condition("LiveMigratable").is_some_and(Condition::is_true),
            forgets_on_restart: vm.forgets_on_restart(),
            keeps_address_on_migration: network_keeps_addresses
                || !has_pods_address
                || vmi.annotation(BRIDGE_MIGRATION).is_some(),
            keeps_address_on_restart: network_keeps_addresses || !(has_pods_address || has_leased_address),
            may_lose_data: may_lose_data(machine),
        }
    }

    /// `quorum` is `None` for a worker.
    pub fn way_out(self, quorum: Option<Quorum>) -> Way {
        let Some(quorum) = quorum.filter(|_| !self.may_lose_data) else {
            return match (self.can_migrate, self.forgets_on_restart) {
                (true, _) => Way::Migrate,
                (false, true) => Way::Replace,
                (false, false) => Way::Restart,
            };
        };
        let (way, is_safe_now) = if self.can_migrate && self.keeps_address_on_migration {
            (Way::Migrate, quorum.can_spare() || quorum.others_are_steady())
        } else if quorum.members.max(quorum.desired) == 1 {
            return Way::Wait(Obstacle::OnlyMember);
        } else if !self.forgets_on_restart && self.keeps_address_on_restart && quorum.members > 2 {
            (Way::Restart, quorum.can_spare())
        } else {
            // One that is down already makes nothing worse by going first.
            (
                Way::Replace,
                quorum.others_are_steady() || (!quorum.answers && quorum.can_spare()),
            )
        };
        if is_safe_now {
            way
        } else {
            Way::Wait(Obstacle::OthersUnsteady)
        }
    }
}

pub fn may_lose_data(machine: &impl Meta) -> bool {
    machine.annotation(annotation::ALLOW_DATA_LOSS) == Some("true")
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Migrate,
    /// After its Node is drained.
    Restart,
    /// Cluster API makes a new Machine in its place.
    Replace,
    Wait(Obstacle),
}

/// Why a member of a control plane must stay where it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    OnlyMember,
    OthersUnsteady,
}

/// The command that has Cluster API replace the members of a control plane, each new one before an old one goes.
pub fn rollout_command(namespace: &str, kind: &str, name: &str) -> String {
    let kind = if kind.is_empty() {
        "KubeadmControlPlane"
    } else {
        kind
    }
    .to_lowercase();
    let name = if name.is_empty() { "NAME" } else { name };
    let patch = r#"{"spec":{"rollout":{"after":"'$(date -u +%FT%TZ)'"}}}"#;
    format!("kubectl patch -n {namespace} {kind} {name} --type merge -p '{patch}'")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::machine::KubevirtMachine;

    #[test]
    fn the_networks_decide_whether_an_address_stays() {
        let (pod, lan) = (
            json!({ "name": "default", "pod": {} }),
            json!({ "name": "lan", "multus": {} }),
        );
        let storage = json!({ "name": "storage", "multus": {} });
        let pool = json!({ "apiGroup": "", "kind": "", "name": "" });
        let fixed = json!({ "staticAddresses": [{ "network": "lan", "poolRef": pool }] });
        let own = json!({ "cloudInit": { "networkDataSecretRef": { "name": "own" } } });
        let none = json!({});
        let annotated = json!({ BRIDGE_MIGRATION: "" });
        for (networks, binding, annotations, spec, is_promised, expected) in [
            (json!([pod]), "bridge", &none, &none, false, (false, false)),
            (json!([pod]), "passtBinding", &none, &none, false, (false, false)),
            (json!([pod]), "passtBinding", &none, &none, true, (true, true)),
            (json!([pod]), "bridge", &annotated, &none, false, (true, false)),
            (json!([pod]), "masquerade", &none, &none, false, (true, true)),
            (json!([pod, lan]), "bridge", &none, &fixed, false, (false, false)),
            (
                json!([pod, lan]),
                "masquerade",
                &none,
                &fixed,
                false,
                (true, true),
            ),
            (json!([lan]), "bridge", &none, &none, false, (true, false)),
            (json!([lan]), "bridge", &none, &fixed, false, (true, true)),
            (
                json!([lan, storage]),
                "bridge",
                &none,
                &fixed,
                false,
                (true, false),
            ),
            (json!([lan]), "bridge", &none, &own, false, (true, false)),
            (json!([lan]), "bridge", &none, &own, true, (true, true)),
        ] {
            fn parse<T: serde::de::DeserializeOwned>(value: &Value) -> T {
                serde_json::from_value(value.clone()).unwrap()
            }
            let vmi = json!({
                "metadata": { "annotations": annotations },
                "spec": { "networks": networks, "domain": { "devices": { "interfaces": [{ binding: {} }] } } },
            });
            let cluster = parse(&json!({ "networkKeepsAddresses": is_promised }));
            let (machine, vm) = (KubevirtMachine::default(), VirtualMachine::default());
            let guest = Guest::of(&machine, &parse(spec), Some(&cluster), &vm, &parse(&vmi));
            assert_eq!(
                (guest.keeps_address_on_migration, guest.keeps_address_on_restart),
                expected,
                "{vmi}"
            );
        }
    }

    #[test]
    fn a_member_leaves_only_in_a_way_that_etcd_survives() {
        let readdressed = Guest::default();
        let kept = Guest {
            keeps_address_on_migration: true,
            keeps_address_on_restart: true,
            ..readdressed
        };
        let (only, unsteady) = (
            Way::Wait(Obstacle::OnlyMember),
            Way::Wait(Obstacle::OthersUnsteady),
        );
        for (guest, (members, desired, steady, answers), expected) in [
            (readdressed, (1, 1, 0, true), only),
            (kept, (1, 0, 0, true), only),
            (
                Guest {
                    can_migrate: true,
                    ..readdressed
                },
                (1, 1, 0, true),
                only,
            ),
            (
                Guest {
                    can_migrate: true,
                    ..kept
                },
                (1, 1, 0, true),
                Way::Migrate,
            ),
            (
                Guest {
                    may_lose_data: true,
                    ..readdressed
                },
                (1, 1, 0, true),
                Way::Restart,
            ),
            (readdressed, (1, 3, 0, true), unsteady),
            (kept, (2, 2, 1, true), Way::Replace),
            (readdressed, (2, 3, 1, true), unsteady),
            (readdressed, (3, 3, 2, true), Way::Replace),
            (
                Guest {
                    can_migrate: true,
                    ..readdressed
                },
                (3, 3, 2, true),
                Way::Replace,
            ),
            (
                Guest {
                    forgets_on_restart: true,
                    ..kept
                },
                (3, 3, 2, true),
                Way::Replace,
            ),
            (kept, (3, 3, 2, true), Way::Restart),
            (kept, (3, 3, 1, true), unsteady),
            (readdressed, (3, 3, 1, true), unsteady),
            (
                Guest {
                    can_migrate: true,
                    ..kept
                },
                (3, 3, 1, true),
                unsteady,
            ),
            (kept, (5, 5, 3, true), Way::Restart),
            (readdressed, (5, 5, 3, true), unsteady),
            (readdressed, (5, 5, 3, false), Way::Replace),
        ] {
            let quorum = Quorum {
                members,
                desired,
                steady,
                answers,
            };
            assert_eq!(guest.way_out(Some(quorum)), expected, "{guest:?} {quorum:?}");
        }
    }
}
