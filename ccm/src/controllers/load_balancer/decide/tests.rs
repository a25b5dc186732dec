use std::cell::RefCell;
use std::collections::BTreeSet;

use capkv_api::names::{finalizer, label};
use proptest::bool::weighted;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestRunner};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use strum::VariantNames;

use super::*;
use crate::controllers::load_balancer::backends::candidates::Candidates;
use crate::controllers::load_balancer::policy::tests::policy;

const SOME_TIME: &str = "2026-01-01T00:00:00Z";
/// The cluster's name and the tenant's stamp on a mirror, and whether that makes it ours.
const MIRRORS: [(&str, Option<&str>, bool); 4] = [
    ("c", Some("t"), true),
    ("c", None, true),
    ("c", Some("other"), false),
    ("d", None, false),
];

fn parse<T: DeserializeOwned>(value: Value) -> Arc<T> {
    Arc::new(serde_json::from_value(value).unwrap())
}

#[derive(Clone, Debug, Default)]
struct World {
    is_load_balancer: bool,
    deleting: bool,
    finalizer: bool,
    has_address: bool,
    at_limit: bool,
    pending: bool,
    mirror: Option<(&'static str, Option<&'static str>, bool)>,
    has_selector: bool,
    may_drop_selectors: bool,
    has_our_slice: bool,
    has_backend: bool,
    needs_selector: bool,
    /// 1 once the mirror has the label against mirroring, and 2 once its Endpoints have.
    stage_of_takeover: u8,
    has_lost_slice: bool,
}

impl World {
    fn wants_selector(&self) -> bool {
        self.needs_selector || (self.has_selector && !self.may_drop_selectors)
    }

    fn facts(&self) -> Facts {
        let status = json!({ "loadBalancer": { "ingress": [{ "ip": "192.0.2.1" }] } });
        let service = json!({
            "metadata": {
                "finalizers": self.finalizer.then_some([finalizer::LOAD_BALANCER]),
                "deletionTimestamp": self.deleting.then_some(SOME_TIME),
            },
            "spec": { "type": self.is_load_balancer.then_some("LoadBalancer"), "ports": [{ "port": 80, "nodePort": 30080 }] },
            "status": self.has_address.then_some(&status),
        });
        let mirror = self.mirror.map(|(cluster, stamp, _)| {
            let mut labels = json!({ label::CLUSTER_NAME: cluster, label::TENANT_SERVICE_NAME: "web" });
            if let Some(stamp) = stamp {
                labels[label::TENANT_UID] = json!(stamp);
            }
            if self.stage_of_takeover > 0 {
                labels[label::SKIP_MIRROR] = json!("true");
            }
            let spec =
                json!({ "ipFamilies": ["IPv4"], "selector": self.has_selector.then(|| json!({ "a": "b" })) });
            parse(json!({ "metadata": { "name": "m", "labels": labels }, "spec": spec, "status": status }))
        });
        let slice = |manager: &str| {
            let metadata = json!({ "name": manager, "labels": { label::SLICE_MANAGER: manager } });
            parse(
                json!({ "metadata": metadata, "addressType": "IPv4", "endpoints": [{ "addresses": ["10.0.0.9"] }] }),
            )
        };
        let slices = [
            self.has_our_slice.then(|| slice("capkv-ccm")),
            self.has_selector
                .then(|| slice("endpointslice-controller.k8s.io")),
        ];
        let vmi = json!({ "status": { "phase": "Running", "interfaces": [{ "name": "n", "ipAddress": "10.0.0.1" }] } });
        let routing = routing::Facts {
            slices: slices.into_iter().flatten().collect(),
            may_drop_selectors: self.may_drop_selectors,
            has_mirrored_endpoints: self.stage_of_takeover < 2,
            candidates: Arc::new(Candidates::of(
                &[],
                &Vec::from_iter(self.has_backend.then(|| parse(vmi))),
            )),
            ..routing::Facts::default()
        };
        Facts {
            service: parse(service),
            mirror_name: "m".into(),
            mirror,
            wants_selector: self.wants_selector(),
            touch_in: self.has_lost_slice.then_some(Duration::ZERO),
            used: Usage {
                mirrors: if self.at_limit { 2000 } else { 0 },
                ports: 0,
            },
            is_creation_pending: self.pending,
            routing: Some(routing),
            ..Facts::default()
        }
    }
}

#[test]
fn only_a_live_read_deletes_and_only_our_own_mirror() {
    let policy = policy(json!({}));
    for mirror @ (.., is_ours) in MIRRORS {
        let facts = World {
            finalizer: true,
            mirror: Some(mirror),
            ..World::default()
        }
        .facts();
        let expected = if is_ours {
            Action::DeleteMirror(facts.mirror.as_ref().unwrap())
        } else {
            Action::RemoveFinalizer
        };
        assert_eq!(
            Vec::from_iter(decide(&facts, &policy).actions.iter()),
            [&expected]
        );
        assert!(facts.stage(&policy).needs_live_facts());
    }
}

#[test]
fn a_patch_that_something_undoes_is_not_repeated_at_once() {
    let policy = policy(json!({}));
    let world = World {
        is_load_balancer: true,
        finalizer: true,
        mirror: Some(MIRRORS[0]),
        ..World::default()
    };
    let first = world.facts();
    let plan = decide(&first, &policy);
    let Some(Action::UpdateMirror(_, update)) = plan.actions.iter().next() else {
        panic!("{plan:?}")
    };
    for (seconds, is_repeated) in [(1, false), (31, true)] {
        let facts = Facts {
            last_patch: Some((update.digest(), Duration::from_secs(seconds))),
            ..world.facts()
        };
        let plan = decide(&facts, &policy);
        let names: Vec<&str> = plan.actions.iter().map(Into::into).collect();
        assert_eq!(
            (names.contains(&"UpdateMirror"), plan.wake_after.is_none()),
            (is_repeated, is_repeated)
        );
        assert!(names.contains(&"PublishAddress"));
    }
}

#[test]
fn updates_that_never_end_keep_no_address_or_backend_waiting() {
    let world = World {
        is_load_balancer: true,
        finalizer: true,
        mirror: Some(MIRRORS[0]),
        has_backend: true,
        ..World::default()
    };
    let facts = Facts {
        last_patch: Some((b"another".to_vec(), Duration::ZERO)),
        ..world.facts()
    };
    let plan = decide(&facts, &policy(json!({})));
    let names: Vec<&str> = plan.actions.iter().map(Into::into).collect();
    assert_eq!(names, ["CreateSlice", "PublishAddress", "UpdateMirror"]);
}

#[test]
fn no_state_destroys_or_leaks_a_mirror_or_leaves_it_without_backends() {
    let config = ProptestConfig {
        cases: 5_000,
        rng_seed: RngSeed::Fixed(1),
        ..ProptestConfig::default()
    };
    let worlds = (
        any::<[bool; 5]>(),
        [weighted(0.7); 2],
        [weighted(0.2); 5],
        0..3_u8,
        proptest::option::of(select(&MIRRORS[..])),
    );
    let worlds = worlds.prop_map(
        |(
            even,
            [is_load_balancer, finalizer],
            [deleting, at_limit, pending, needs_selector, has_lost_slice],
            stage_of_takeover,
            mirror,
        )| {
            let [
                has_address,
                has_selector,
                may_drop_selectors,
                has_our_slice,
                has_backend,
            ] = even;
            World {
                is_load_balancer,
                deleting,
                finalizer,
                has_address,
                at_limit,
                pending,
                mirror,
                has_selector,
                may_drop_selectors,
                has_our_slice,
                has_backend,
                needs_selector,
                stage_of_takeover,
                has_lost_slice,
            }
        },
    );
    let (policy, kinds) = (policy(json!({})), RefCell::new(BTreeSet::<&str>::new()));
    let check = |world: World| {
        let facts = world.facts();
        let is_live = facts.stage(&policy).needs_live_facts();
        let is_wanted = world.is_load_balancer && !world.deleting;
        let is_ours = world.mirror.is_some_and(|(.., is_ours)| is_ours);
        let is_served = is_wanted && is_ours && world.finalizer;
        let mut done = Vec::new();
        for action in decide(&facts, &policy).actions.iter() {
            let may_take_over = is_served && !world.wants_selector() && world.has_backend;
            let is_right = match action {
                Action::AddFinalizer => is_wanted,
                Action::CreateMirror(_) => {
                    let is_guarded = (world.finalizer && is_live) || done == ["AddFinalizer"];
                    is_wanted && is_guarded && world.mirror.is_none() && !world.at_limit && !world.has_address
                }
                Action::UpdateMirror(..) | Action::PublishAddress(_) => is_served,
                Action::TouchMirror(_) => is_served && world.has_lost_slice,
                Action::CreateSlice(_) => may_take_over && !world.has_selector,
                Action::UpdateSlice(_, new) => {
                    let is_ours_alone = !world.has_selector || done.contains(&"DropSelector");
                    is_served && is_ours_alone && new.endpoints.is_empty() != world.has_backend
                }
                // Only ever one of two.
                Action::DeleteSlice(_) => is_served && world.has_our_slice && world.has_selector,
                Action::HandOverSlice(_) => is_served && world.needs_selector && !world.has_selector,
                Action::StopMirroringEndpoints(_) => may_take_over && world.has_selector,
                Action::DropSelector(_) => may_take_over && world.stage_of_takeover == 2,
                Action::DeleteEndpoints(_) => done.contains(&"DropSelector"),
                Action::DeleteMirror(_) => !is_wanted && is_ours && is_live && !world.pending,
                Action::ClearAddress(_) => !is_ours && is_live,
                Action::RemoveFinalizer => !is_wanted && !is_ours && is_live && !world.pending,
            };
            prop_assert!(is_right, "{action:?}");
            done.push(action.into());
        }
        prop_assert!(
            !done.contains(&"DropSelector") || done.contains(&"UpdateSlice"),
            "{done:?}"
        );
        kinds.borrow_mut().extend(done);
        Ok(())
    };
    TestRunner::new(config).run(&worlds, check).unwrap();
    assert_eq!(kinds.take(), Action::VARIANTS.iter().copied().collect());
}
