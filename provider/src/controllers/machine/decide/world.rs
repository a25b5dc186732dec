//! The facts that a decision about the machine `ns/m` can depend on, in few words.

use std::sync::Arc;

use capkv_api::names::{annotation, finalizer, label, role};
use capkv_runtime::client::Key;
use proptest::bool::weighted;
use proptest::prelude::*;
use proptest::sample::select;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::*;
use crate::connections::placement::Placement;
use crate::controllers::machine::network::decide as network;
use crate::vm::control_plane::tests::control_plane;
use crate::vm::facts::Infra;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Thing {
    Absent,
    Foreign,
    Ours,
    OursTerminating,
}

/// The state of the claim for a static address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Claim {
    Absent,
    Waiting,
    Bound,
    Deleting,
    Foreign,
}

#[derive(Clone, Debug)]
pub struct World {
    pub deleting: bool,
    pub finalizer: bool,
    pub recorded: Option<&'static str>,
    pub provisioned: bool,
    pub pause: Option<&'static str>,
    /// Which object has the annotation.
    pub abandoned: Option<&'static str>,
    pub ssh: bool,
    pub owned: bool,
    pub cluster_ready: bool,
    /// The infra namespace of its KubevirtCluster, if it has one.
    pub parent: Option<&'static str>,
    pub bootstrap_data: bool,
    pub reachable: bool,
    pub refused: bool,
    pub has_namesake: bool,
    pub pending: bool,
    pub vm: Thing,
    pub vmi: Thing,
    /// The VM names the machine's UID.
    pub made_for_it: bool,
    pub address: bool,
    /// For a member of the control plane, the instance that it has recorded.
    pub member: Option<Option<&'static str>>,
    pub has_turn: bool,
    /// The value of the Machine's annotation for its health check.
    pub marked: Option<&'static str>,
    pub node_has_id: bool,
    pub claim: Option<Claim>,
    /// Whose the user data and the network data are: a namespace, or `go` for the Go provider's.
    pub secrets: Option<&'static str>,
    pub user_data_in_use: bool,
}

pub const RUNNING: World = World {
    deleting: false,
    finalizer: true,
    recorded: Some("here"),
    provisioned: true,
    pause: None,
    abandoned: None,
    ssh: false,
    owned: true,
    cluster_ready: true,
    parent: Some("ns"),
    bootstrap_data: true,
    reachable: true,
    refused: false,
    has_namesake: false,
    pending: false,
    vm: Thing::Ours,
    vmi: Thing::Ours,
    made_for_it: true,
    address: true,
    member: None,
    has_turn: false,
    marked: None,
    node_has_id: true,
    claim: None,
    secrets: None,
    user_data_in_use: false,
};
pub const GONE: World = World {
    vm: Thing::Absent,
    vmi: Thing::Absent,
    ..RUNNING
};
pub const NEW: World = World {
    finalizer: false,
    recorded: None,
    provisioned: false,
    ..GONE
};
const SOME_TIME: &str = "2026-01-01T00:00:00Z";

fn parse<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

fn strings<const N: usize>(pairs: [(&str, Option<&str>); N]) -> Value {
    pairs.into_iter().filter(|(_, value)| value.is_some()).collect()
}

impl World {
    fn thing<T: DeserializeOwned>(&self, thing: Thing, mut object: Value) -> Option<Arc<T>> {
        object["metadata"] = json!({
            "namespace": "ns",
            "uid": "first",
            "labels": {
                label::MACHINE_NAME: "m",
                label::MACHINE_NAMESPACE: if thing == Thing::Foreign { "other" } else { "ns" },
                label::ROLE: if self.member.is_some() { role::CONTROL_PLANE } else { role::WORKER },
            },
            "annotations": { annotation::MADE_FOR: if self.made_for_it && thing != Thing::Foreign { "uid" } else { "" } },
            "deletionTimestamp": (thing == Thing::OursTerminating).then_some(SOME_TIME),
        });
        (thing != Thing::Absent).then(|| Arc::new(parse(object)))
    }

    fn machine(&self) -> Value {
        let if_recorded = |value| self.recorded.map(|_| value);
        let annotations = strings([
            (annotation::CLAIMED_BY, if_recorded("uid")),
            (annotation::INFRA_CLUSTER, self.recorded),
            (annotation::INFRA_NAMESPACE, if_recorded("ns")),
            (annotation::USER_DATA_SECRET, if_recorded("boot-userdata")),
            (
                annotation::NETWORK_DATA_SECRET,
                self.claim.and(if_recorded("m-networkdata")),
            ),
            (annotation::MEMBER_INSTANCE, self.member.flatten()),
            (
                annotation::ABANDON,
                (self.abandoned == Some("machine")).then_some("true"),
            ),
            (
                self.pause.unwrap_or_default(),
                self.pause.filter(|pause| *pause != "cluster"),
            ),
        ]);
        let instance = json!({
            "domain": { "devices": { "interfaces": [{ "name": "n" }] } },
            "networks": [{ "name": "n", "multus": {} }],
        });
        let pool = json!({ "apiGroup": "", "kind": "", "name": "" });
        json!({
            "metadata": {
                "name": "m", "namespace": "ns", "uid": "uid", "annotations": annotations,
                "labels": strings([(label::EVACUATING, self.has_turn.then_some("c"))]),
                "finalizers": self.finalizer.then_some([finalizer::MACHINE]),
                "deletionTimestamp": self.deleting.then_some(SOME_TIME),
            },
            "spec": {
                "providerID": self.provisioned.then_some("kubevirt://m"),
                "virtualMachineBootstrapCheck": (!self.ssh).then(|| json!({ "checkStrategy": "none" })),
                "virtualMachineTemplate": { "spec": { "template": { "spec": instance } } },
                "staticAddresses": self.claim.map(|_| json!([{ "network": "n", "poolRef": pool }])),
            },
        })
    }

    pub fn seen(&self) -> MachineFacts {
        let owner = json!({
            "metadata": { "namespace": "ns", "annotations": strings([(annotation::REMEDIATE_MACHINE, self.marked)]) },
            "spec": { "bootstrap": { "dataSecretName": self.bootstrap_data.then_some("boot") } },
        });
        let cluster = json!({
            "spec": { "paused": self.pause == Some("cluster"), "infrastructureRef": { "kind": "KubevirtCluster" } },
            "status": { "initialization": { "infrastructureProvisioned": self.cluster_ready } },
        });
        let parent = self.parent.map(|namespace| {
            let abandon = (self.abandoned == Some("parent")).then_some("true");
            let annotations = strings([
                (annotation::INFRA_NAMESPACE, Some(namespace)),
                (annotation::ABANDON, abandon),
            ]);
            Arc::new(parse(json!({ "metadata": { "annotations": annotations } })))
        });
        let volumes = json!([{ "containerDisk": {} }, { "cloudInitNoCloud": { "secretRef": { "name": "boot-userdata" } } }]);
        let vm =
            json!({ "spec": { "runStrategy": "Always", "template": { "spec": { "volumes": volumes } } } });
        let vmi = json!({ "status": {
            "phase": "Running",
            "nodeName": "rack-1",
            "conditions": [{ "type": "Ready", "status": "True" }],
            "interfaces": [{ "name": "default", "ipAddress": if self.address { "192.0.2.1" } else { "" } }],
        } });
        let refusal = self
            .refused
            .then(|| Verdict::problem(Reason::NamespaceNotAllowed, ""));
        let infra = Infra {
            placement: Placement {
                cluster: "here".into(),
                namespace: "ns".into(),
                secret: None,
                refusal,
            },
            vm: self.thing(self.vm, vm),
            vmi: self.thing(self.vmi, vmi),
            data_volumes: Vec::new(),
            destinations: None,
        };
        let down = Blocked::UntilChange(Verdict::unknown(Reason::InfraClusterUnreachable, ""));
        MachineFacts {
            machine: Arc::new(parse(self.machine())),
            owner: self.owned.then(|| Arc::new(parse(owner))),
            cluster: Some(Arc::new(parse(cluster))),
            parent,
            infra: self.reachable.then_some(infra).ok_or(down),
            is_live: true,
        }
    }

    fn secret(&self, name: &str) -> Option<Secret> {
        let stamp = Some(self.secrets?).filter(|owner| *owner != "go");
        let labels = strings([
            (label::CLUSTER_NAMESPACE, stamp),
            (label::MACHINE_NAMESPACE, stamp),
            (label::MACHINE_NAME, Some("m")),
        ]);
        Some(parse(
            json!({ "metadata": { "name": name, "labels": labels }, "type": user_data::SECRET_TYPE }),
        ))
    }

    fn address_claim<T: DeserializeOwned>(&self) -> Option<T> {
        let claim = self.claim.filter(|claim| *claim != Claim::Absent)?;
        Some(parse(json!({
            "metadata": {
                "labels": { label::MACHINE_NAME: "m" },
                "finalizers": (claim != Claim::Foreign).then_some([finalizer::MACHINE]),
                "deletionTimestamp": (claim == Claim::Deleting).then_some(SOME_TIME),
            },
            "status": { "addressRef": { "name": if claim == Claim::Waiting { "" } else { "address" } } },
        })))
    }

    pub fn leftovers(&self, is_infra_read: bool) -> Leftovers {
        Leftovers {
            user_data: self.secret("boot-userdata").filter(|_| is_infra_read),
            was_user_data_left_by_go: self.secrets == Some("go"),
            is_user_data_in_use: self.user_data_in_use,
            network_data: self.secret("m-networkdata").filter(|_| is_infra_read),
            claims: Vec::from_iter(self.address_claim()),
        }
    }

    /// Every part is filled in, but for the upkeep, whose reading is itself a decision.
    pub fn facts(&self) -> Facts {
        let seen = self.seen();
        let stage = lifecycle::stage(&seen, &Startup::default());
        let claim = network::Claim {
            key: Key::new("ns", "m-0"),
            found: self.address_claim().map(Arc::new),
            address: Some(Ok(Some(parse(
                json!({ "spec": { "address": "192.0.2.9", "prefix": 24 } }),
            )))),
        };
        let network = network::Facts {
            stated: None,
            claims: vec![claim],
            stored: self.secret("m-networkdata"),
        };
        let node = json!({ "spec": { "providerID": if self.node_has_id { "kubevirt://m" } else { "" } } });
        let upkeep = upkeep::Facts {
            node: Some(Ok(Some(Arc::new(parse(node))))),
            control_plane: self
                .member
                .filter(|_| !seen.is_unreachable())
                .map(|_| control_plane(&["b", "c"])),
            claims: Vec::from_iter(self.address_claim().map(Arc::new)),
            ..upkeep::Facts::default()
        };
        Facts {
            startup: Startup::default(),
            is_creation_pending: self.pending,
            found_user_data: self.secret("boot-userdata").filter(|_| seen.our_vm().is_some()),
            creation: Some(creation::Facts {
                neighbours: self.has_namesake.then(|| "a".into()).into_iter().collect(),
                network: self.claim.map(|_| Ok(network)),
                ..creation::Facts::default()
            }),
            leftovers: Some(Ok(self.leftovers(!matches!(stage, Stage::Abandoning)))),
            upkeep: needs_upkeep(&seen, &stage).then_some(upkeep),
        }
    }
}

pub fn worlds() -> impl Strategy<Value = World> {
    let things = || {
        select(
            &[
                Thing::Absent,
                Thing::Absent,
                Thing::Foreign,
                Thing::Ours,
                Thing::Ours,
                Thing::OursTerminating,
            ][..],
        )
    };
    let rarely = |values: &'static [&'static str]| proptest::option::weighted(0.15, select(values));
    let claims = select(
        &[
            Claim::Absent,
            Claim::Waiting,
            Claim::Bound,
            Claim::Bound,
            Claim::Deleting,
            Claim::Foreign,
        ][..],
    );
    (
        (any::<[bool; 5]>(), [weighted(0.9); 7], [weighted(0.1); 4]),
        [
            rarely(&["cluster", annotation::PAUSED, annotation::DELETE_FOR_MOVE]),
            rarely(&["machine", "parent"]),
            rarely(&["capkv: VMNotFound", "somebody else's"]),
        ],
        select(
            &[
                None,
                Some("here"),
                Some("here"),
                Some("here"),
                Some("https://there"),
            ][..],
        ),
        select(&[None, Some("ns"), Some("ns"), Some("other")][..]),
        select(&[None, Some("ns"), Some("other"), Some("go")][..]),
        proptest::option::weighted(0.3, select(&[None, Some("first"), Some("earlier")][..])),
        proptest::option::of(claims),
        [things(), things()],
    )
        .prop_map(
            |(
                (even, usual, rare),
                [pause, abandoned, marked],
                recorded,
                parent,
                secrets,
                member,
                claim,
                [vm, vmi],
            )| {
                let [deleting, provisioned, ssh, node_has_id, user_data_in_use] = even;
                let [
                    finalizer,
                    owned,
                    cluster_ready,
                    bootstrap_data,
                    reachable,
                    address,
                    made_for_it,
                ] = usual;
                let [refused, has_namesake, pending, has_turn] = rare;
                World {
                    deleting,
                    finalizer,
                    recorded,
                    provisioned,
                    pause,
                    abandoned,
                    ssh,
                    owned,
                    cluster_ready,
                    parent,
                    bootstrap_data,
                    reachable,
                    refused,
                    has_namesake,
                    pending,
                    vm,
                    vmi,
                    made_for_it,
                    address,
                    member,
                    has_turn,
                    marked,
                    node_has_id,
                    claim,
                    secrets,
                    user_data_in_use,
                }
            },
        )
}
