use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use capkv_api::kubevirt::DataVolume;
use capkv_api::names::{self, label};
use proptest::bool::weighted;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestRunner};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use strum::VariantNames;

use super::*;
use crate::controllers::cluster::action::ExtraResource;
use crate::controllers::cluster::cleanup::decide::Leftovers;
use crate::controllers::cluster::cleanup::mirrors::{self, TenantFacts};
use crate::controllers::cluster::cleanup::volumes::Users;
use crate::controllers::cluster::lifecycle::Infra;
use crate::status::Reason;
use crate::vm::control_plane::tests::control_plane;

const BEFORE: &str = "2025-01-01T00:00:00Z";
const CREATED: &str = "2026-01-01T00:00:00Z";

fn parse<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

/// The facts that a decision can depend on, for the KubevirtCluster `ns/c`.
#[derive(Clone, Debug)]
struct World {
    deleting: bool,
    managed: bool,
    finalizer: bool,
    recorded: Option<&'static str>,
    paused: bool,
    reachable: bool,
    refused: bool,
    abandoned: bool,
    pending: bool,
    /// The namespace that the Service is stamped with; the Go provider's has none.
    service: Option<Option<&'static str>>,
    selects_our_vms: Option<bool>,
    service_is_current: bool,
    published: bool,
    narrowed: bool,
    members: &'static [&'static str],
    /// `None` if the cluster is not marked as having slices.
    has_slice: Option<bool>,
    has_deployment: bool,
    /// Whether its one machine is being deleted.
    machine: Option<bool>,
    /// The stamp of the one mirror; the Go CCM's has none.
    mirror: Option<Option<&'static str>>,
    deletes_volumes: bool,
    has_namesake: bool,
}

const DELETING: World = World {
    deleting: true,
    managed: false,
    finalizer: true,
    recorded: Some("here"),
    paused: false,
    reachable: true,
    refused: false,
    abandoned: false,
    pending: false,
    service: None,
    selects_our_vms: None,
    service_is_current: true,
    published: true,
    narrowed: false,
    members: &[],
    has_slice: None,
    has_deployment: false,
    machine: None,
    mirror: None,
    deletes_volumes: false,
    has_namesake: false,
};

impl World {
    fn object(&self) -> KubevirtCluster {
        let annotations = [
            (annotation::CLAIMED_BY, self.recorded.map(|_| "uid")),
            (annotation::INFRA_CLUSTER, self.recorded),
            (annotation::INFRA_NAMESPACE, self.recorded.map(|_| "vms")),
            (annotation::CREATED, Some(CREATED)),
            (annotation::TENANT_UID, Some("tenant")),
            (annotation::MANAGED_BY, self.managed.then_some("")),
            (annotation::ABANDON, self.abandoned.then_some("true")),
            (annotation::REMOTE_BACKENDS, self.has_slice.map(|_| "")),
        ];
        let annotations: Value = annotations
            .into_iter()
            .filter(|(_, value)| value.is_some())
            .collect();
        let finalizer = if self.managed {
            finalizer::MIRRORS
        } else {
            finalizer::CLUSTER
        };
        let owner =
            json!({ "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster", "name": "c", "uid": "" });
        parse(json!({
            "metadata": {
                "namespace": "ns", "uid": "uid", "annotations": annotations, "ownerReferences": [owner],
                "finalizers": self.finalizer.then_some([finalizer]),
                "deletionTimestamp": self.deleting.then_some(CREATED),
            },
            "spec": {
                "controlPlaneEndpoint": self.published.then(|| json!({ "host": "api.test", "port": 6443 })),
                "csiVolumes": self.deletes_volumes.then(|| json!({ "deletionPolicy": "Delete" })),
            },
            "status": self.managed.then(|| json!({ "ready": self.published })),
        }))
    }

    fn seen(&self) -> ClusterFacts {
        let object = self.object();
        let service = self.service.filter(|_| !self.managed).map(|stamp| {
            let mut service = json!(template::build(&object, "c", None));
            service["metadata"]["labels"] = json!({ label::CLUSTER_NAME: "c" });
            if let Some(stamp) = stamp {
                service["metadata"]["labels"][label::CLUSTER_NAMESPACE] = json!(stamp);
            }
            if !self.service_is_current {
                service["metadata"]["annotations"] = json!({});
            }
            if self.narrowed {
                service["spec"]["selector"][label::MACHINE_NAME] = json!("a");
            }
            (service["spec"]["clusterIP"], service["spec"]["ipFamilies"]) =
                (json!("10.0.0.1"), json!(["IPv4"]));
            Arc::new(parse(service))
        });
        let refusal = self
            .refused
            .then(|| Verdict::problem(Reason::NamespaceNotAllowed, ""));
        let infra = Infra {
            placement: Placement {
                cluster: "here".into(),
                namespace: "vms".into(),
                secret: None,
                refusal,
            },
            service,
            selects_our_vms: self.selects_our_vms,
            needs_cleanup: self.mirror.is_some(),
        };
        let down = Blocked::UntilChange(Verdict::unknown(Reason::InfraClusterUnreachable, ""));
        ClusterFacts {
            object: Arc::new(object),
            cluster: Some(Arc::new(parse(
                json!({ "metadata": { "name": "c" }, "spec": { "paused": self.paused } }),
            ))),
            infra: self.reachable.then_some(infra).ok_or(down),
        }
    }

    fn mirror(&self) -> Option<Service> {
        let labels = self.mirror?.map(|stamp| json!({ label::TENANT_UID: stamp }));
        Some(parse(
            json!({ "metadata": { "name": names::mirror("web"), "labels": labels } }),
        ))
    }

    /// Of its volumes, only `data` is surely the cluster's.
    fn facts(&self) -> Facts {
        let volume = |name: &str, mut metadata: Value| {
            metadata["name"] = json!(name);
            metadata["creationTimestamp"] = json!(if name == "old" { BEFORE } else { CREATED });
            parse(json!({ "metadata": metadata }))
        };
        let owner = json!({ "apiVersion": "", "kind": "VirtualMachine", "name": "", "uid": "" });
        let volumes: Vec<DataVolume> = vec![
            volume("data", json!({})),
            volume("old", json!({})),
            volume("attached", json!({})),
            volume("hot-plugged", json!({})),
            volume("root", json!({ "ownerReferences": [owner] })),
            volume(
                "foreign",
                json!({ "labels": { label::CLUSTER_NAMESPACE: "other" } }),
            ),
        ];
        let using = |name: &str| json!({ "volumes": [{ "dataVolume": { "name": name } }] });
        let labels = json!({ label::CLUSTER_NAME: if self.has_namesake { "c" } else { "d" } });
        let vm = parse(
            json!({ "metadata": { "labels": labels }, "spec": { "template": { "spec": using("attached") } } }),
        );
        let machine = |is_deleting: bool| {
            parse(json!({ "metadata": { "deletionTimestamp": is_deleting.then_some(CREATED) } }))
        };
        let leftovers = Leftovers {
            deployments: Some(Vec::from_iter(self.has_deployment.then(Default::default))),
            extra_resources: Some(vec![ExtraResource::Role(parse(json!({ "metadata": {} })))]),
            machines: Some(Vec::from_iter(self.machine.map(machine).map(Arc::new))),
            mirrors: Some(Ok(Vec::from_iter(self.mirror()))),
            snapshots: Some(Ok(volumes
                .iter()
                .filter(|volume| ["data", "old", "foreign"].contains(&volume.name()))
                .map(|volume| parse(json!({ "metadata": volume.metadata })))
                .collect())),
            volumes: Some(Ok(volumes)),
            volume_users: Some(Users {
                vms: vec![vm],
                instances: vec![parse(json!({ "spec": using("hot-plugged") }))],
            }),
        };
        let slice = || {
            Arc::new(parse(
                json!({ "addressType": "IPv4", "endpoints": [{ "addresses": ["192.0.2.99"] }] }),
            ))
        };
        let backends = backends::Facts {
            control_plane: control_plane(self.members),
            slices: self
                .has_slice
                .map(|has_slice| Ok(Vec::from_iter(has_slice.then(slice)))),
            ..backends::Facts::default()
        };
        Facts {
            control_plane: None,
            isolation: None,
            addons: None,
            images: None,
            api_server_port: None,
            is_creation_pending: self.pending,
            backends: Some(Ok(backends)),
            leftovers: Some(Ok(leftovers)),
        }
    }

    fn owns_service(&self) -> bool {
        match self.service.filter(|_| !self.managed) {
            None => false,
            Some(Some(stamp)) => stamp == "ns",
            Some(None) => self.selects_our_vms.unwrap_or(!self.refused),
        }
    }

    fn actions(&self) -> String {
        let (seen, facts) = (self.seen(), self.facts());
        decide(&seen, &facts)
            .actions
            .iter()
            .map(<&str>::from)
            .collect::<Vec<_>>()
            .join(" ")
    }
}

#[test]
fn members_that_cannot_be_read_hold_up_only_the_backends() {
    let seen = World {
        deleting: false,
        service: Some(Some("ns")),
        ..DELETING
    }
    .seen();
    let facts = Facts {
        backends: Some(Err(Error::other("no answer"))),
        ..Facts::default()
    };
    let plan = decide(&seen, &facts);
    assert!(plan.is_working());
    assert_eq!(plan.outcome, Outcome::Failed);
    assert_eq!(plan.findings.backends.unwrap().reason, Reason::BackendsFailed);
}

#[test]
fn only_our_own_service_is_deleted() {
    for (stamp, selects_our_vms, refused, deleted) in [
        (Some("ns"), None, true, true),
        (Some("namesake"), Some(true), false, false),
        (None, None, false, true),
        (None, None, true, false),
        (None, Some(true), true, true),
        (None, Some(false), false, false),
    ] {
        let world = World {
            service: Some(stamp),
            selects_our_vms,
            refused,
            ..DELETING
        };
        assert!(
            world.actions().ends_with(if deleted {
                "DeleteService"
            } else {
                "RemoveFinalizer"
            }),
            "{world:?}"
        );
        assert!(lifecycle::needs_live_facts(&world.seen()), "{world:?}");
    }
}

#[test]
fn each_part_of_a_cluster_waits_for_the_one_before() {
    let all = World {
        mirror: Some(Some("tenant")),
        deletes_volumes: true,
        ..DELETING
    };
    for (world, expected) in [
        (
            World {
                has_deployment: true,
                ..all.clone()
            },
            "DeleteDeployment",
        ),
        (
            World {
                machine: Some(true),
                ..all.clone()
            },
            "DeleteExtraResource",
        ),
        (all.clone(), "DeleteExtraResource DeleteMirror"),
        (
            World {
                mirror: None,
                machine: Some(false),
                ..all.clone()
            },
            "DeleteExtraResource",
        ),
        (
            World {
                mirror: Some(None),
                ..all.clone()
            },
            "DeleteExtraResource DeleteSnapshots DeleteVolumes RemoveFinalizer",
        ),
        (
            World {
                managed: true,
                ..all.clone()
            },
            "DeleteExtraResource DeleteMirror",
        ),
        (
            World {
                managed: true,
                mirror: None,
                ..all
            },
            "DeleteExtraResource DeleteSnapshots DeleteVolumes RemoveFinalizer",
        ),
    ] {
        assert_eq!(world.actions(), expected, "{world:?}");
    }
}

fn worlds() -> impl Strategy<Value = World> {
    let members: &[&[&str]] = &[&["a", "b"], &["a", "booting"], &["a", "b", "wiped"], &["wiped"]];
    let bit = || select(&[None, Some(false), Some(true)][..]);
    (
        (any::<[bool; 3]>(), [weighted(0.85); 4], [weighted(0.15); 7]),
        select(
            &[
                None,
                Some("here"),
                Some("here"),
                Some("here"),
                Some("https://there"),
            ][..],
        ),
        select(
            &[
                None,
                None,
                Some(None),
                Some(Some("ns")),
                Some(Some("ns")),
                Some(Some("namesake")),
            ][..],
        ),
        select(&[None, None, Some(None), Some(Some("tenant")), Some(Some("other"))][..]),
        select(members),
        [bit(), bit(), bit()],
    )
        .prop_map(
            |(
                (even, usual, rare),
                recorded,
                service,
                mirror,
                members,
                [selects_our_vms, has_slice, machine],
            )| {
                let [deleting, narrowed, deletes_volumes] = even;
                let [finalizer, reachable, service_is_current, published] = usual;
                let [
                    managed,
                    paused,
                    refused,
                    abandoned,
                    pending,
                    has_deployment,
                    has_namesake,
                ] = rare;
                World {
                    deleting,
                    managed,
                    finalizer,
                    recorded,
                    paused,
                    reachable,
                    refused,
                    abandoned,
                    pending,
                    service,
                    selects_our_vms,
                    service_is_current,
                    published,
                    narrowed,
                    members,
                    has_slice,
                    has_deployment,
                    machine,
                    mirror,
                    deletes_volumes,
                    has_namesake,
                }
            },
        )
}

#[test]
fn no_state_destroys_or_leaks_a_service_a_mirror_or_a_volume() {
    let config = ProptestConfig {
        cases: 5_000,
        rng_seed: RngSeed::Fixed(1),
        ..ProptestConfig::default()
    };
    let kinds = RefCell::new(BTreeSet::<&str>::new());
    let check = |(world, tenant_uid, has_our_node): (World, &str, bool)| {
        let (seen, facts) = (world.seen(), world.facts());
        let plan = decide(&seen, &facts);
        let unstamped = world.mirror().filter(|_| world.mirror == Some(None));
        let unstamped =
            unstamped.map(|mirror| (Arc::new(mirror), parse(json!({ "metadata": { "uid": "web" } }))));
        let tenant = TenantFacts {
            object: seen.object.clone(),
            uid: tenant_uid.into(),
            has_our_node,
            unstamped: Vec::from_iter(unstamped),
        };
        let recognition = if plan.is_working() {
            mirrors::recognise(&tenant)
        } else {
            Actions::default()
        };

        let is_in_place = world.reachable && world.recorded == Some("here");
        let may_serve = is_in_place && !world.deleting && world.finalizer && world.owns_service();
        let may_delete = world.deleting && world.finalizer && lifecycle::needs_live_facts(&seen);
        let may_delete_in_infra =
            may_delete && world.reachable && world.recorded != Some("https://there") && !world.pending;
        let may_delete_data =
            may_delete_in_infra && world.deletes_volumes && world.machine.is_none() && !world.has_namesake;
        for action in plan.actions.iter().chain(recognition.iter()) {
            kinds.borrow_mut().insert(action.into());
            prop_assert!(!world.paused);
            let is_right = match action {
                Action::Isolate(_) | Action::Addon(..) | Action::Image(_) => false,
                Action::AddFinalizer(_) => !world.deleting && !world.managed,
                Action::RecordPlacement(_) => {
                    world.reachable && (world.recorded != Some("https://there") || world.owns_service())
                }
                Action::MarkProvisioned => world.managed && world.published && !world.deleting,
                Action::CreateService(_) => {
                    let is_wanted =
                        !world.deleting && !world.managed && !world.refused && world.service.is_none();
                    is_wanted && is_in_place && world.finalizer && lifecycle::needs_live_facts(&seen)
                }
                Action::UpdateService(..) | Action::MarkSlices(_) | Action::DeleteSlice(_) => may_serve,
                Action::PublishEndpoint(_) => may_serve && !world.published,
                Action::SetSelector(_, only) => {
                    may_serve && !only.map_or(world.members.contains(&"wiped"), |name| name == "wiped")
                }
                Action::CreateSlice(_, slice) | Action::UpdateSlice(_, slice) => {
                    may_serve
                        && slice
                            .endpoints
                            .iter()
                            .all(|endpoint| endpoint.target("KubevirtMachine") != Some("wiped"))
                }
                Action::RecordTenantUid(..) => has_our_node && tenant_uid != "tenant",
                Action::StampMirror(_, uid) => *uid == "tenant",
                Action::DeleteService(_) => may_delete_in_infra && world.owns_service(),
                Action::DeleteDeployment(_) => may_delete,
                Action::DeleteExtraResource(_) => may_delete && !world.has_deployment,
                Action::DeleteMirror(_) => {
                    let may_come_back = world.has_deployment || world.machine == Some(true);
                    may_delete_in_infra && world.mirror == Some(Some("tenant")) && !may_come_back
                }
                Action::DeleteSnapshots(snapshots) => {
                    may_delete_data && snapshots.iter().all(|snapshot| snapshot.name() == "data")
                }
                Action::DeleteVolumes(volumes) => {
                    may_delete_data && volumes.iter().all(|volume| volume.name() == "data")
                }
                Action::RemoveFinalizer(_) => {
                    let is_seen_clean =
                        world.reachable && world.recorded != Some("https://there") && !world.owns_service();
                    let leaves_mirror = is_in_place && !world.refused && world.mirror == Some(Some("tenant"));
                    may_delete
                        && (is_seen_clean || world.abandoned)
                        && !leaves_mirror
                        && !world.has_deployment
                }
            };
            prop_assert!(is_right, "{action:?}");
        }
        Ok(())
    };
    TestRunner::new(config)
        .run(
            &(worlds(), select(&["tenant", "other"][..]), any::<bool>()),
            check,
        )
        .unwrap();
    // These have tests of their own.
    let expected = Action::VARIANTS
        .iter()
        .copied()
        .filter(|kind| !["Addon", "Image", "Isolate"].contains(kind));
    assert_eq!(kinds.take(), expected.collect());
}
