use capkv_api::names::{annotation, label};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::*;

fn parse<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

fn object(isolation: Value, recorded: &str) -> KubevirtCluster {
    parse(
        json!({ "metadata": { "annotations": { annotation::ISOLATED_IN: recorded } }, "spec": { "isolation": isolation } }),
    )
}

fn cluster(control_plane: &str) -> Cluster {
    parse(json!({
        "metadata": { "namespace": "ns", "name": "c" },
        "spec": { "controlPlaneRef": { "kind": control_plane, "name": "cp" } },
    }))
}

/// In the namespace `vms`. Its infra cluster is named by the first letter of its Secret.
fn site(secret: Option<&str>, is_wanted: bool, policy: Option<Value>, instances: Value) -> Site {
    let place = Place {
        secret: secret.map(|name| Key::new("ns", name)),
        namespace: "vms".into(),
    };
    let metadata = json!({ "labels": { label::CLUSTER_NAME: "c", label::CLUSTER_NAMESPACE: "ns" } });
    let seen = Seen {
        placement: Placement {
            cluster: secret.map_or("", |name| &name[..1]).into(),
            namespace: "vms".into(),
            secret: place.secret.clone(),
            refusal: None,
        },
        policy: policy.map(|spec| Arc::new(parse(json!({ "metadata": metadata, "spec": spec })))),
        instances: parse::<Option<Vec<_>>>(instances).map(|all| all.into_iter().map(Arc::new).collect()),
    };
    Site {
        place,
        is_wanted,
        seen: Ok(seen),
    }
}

fn unreachable(site: Site, reason: Reason) -> Site {
    Site {
        seen: Err(Blocked::UntilChange(Verdict::problem(reason, ""))),
        ..site
    }
}

fn facts(sites: impl IntoIterator<Item = Site>) -> Facts {
    Facts {
        cluster: Key::new("ns", "c"),
        sites: sites.into_iter().collect(),
        mirrors: Vec::new(),
        ssh_from_namespace: None,
        has_delivered_vms: false,
        backend_cidrs: Vec::new(),
    }
}

/// That of the first policy to be written.
fn written(object: &KubevirtCluster, control_plane: &str, facts: &Facts) -> Value {
    match &decide(object, Some(&cluster(control_plane)), None, facts).actions[..] {
        [Action::Create(_, policy), ..] => json!(policy.spec),
        [Action::Update(_, _, spec), ..] => json!(spec),
        other => panic!("{other:?}"),
    }
}

fn may_reach(spec: &Value, ip: &str) -> bool {
    let holds = |range: &Value| {
        range.as_str().is_some_and(|text| {
            text.parse::<IpNet>()
                .unwrap()
                .contains(&ip.parse::<std::net::IpAddr>().unwrap())
        })
    };
    let rules = spec["egress"].as_array().unwrap().iter();
    let mut blocks = rules
        .flat_map(|rule| rule["to"].as_array().unwrap())
        .map(|peer| &peer["ipBlock"]);
    blocks.any(|block| {
        holds(&block["cidr"])
            && !block["except"]
                .as_array()
                .is_some_and(|all| all.iter().any(holds))
    })
}

#[test]
fn only_public_addresses_are_open_unless_the_fields_say_otherwise() {
    let facts = facts([site(None, true, None, json!([]))]);
    let not_public = "10.0.0.1 172.31.0.1 192.168.0.1 100.64.0.1 169.254.169.254 fe80::1 fd00:ec2::254";
    for (isolation, open, closed) in [
        (json!({}), "203.0.113.1 2001:db8::1", not_public),
        (
            json!({ "closedCIDRs": [" 203.0.113.9/24", "::/0"] }),
            "192.0.2.1",
            "203.0.113.1 2001:db8::1",
        ),
        (
            json!({ "allowOutside": false, "egress": [{ "cidr": "10.0.0.1" }] }),
            "10.0.0.1",
            "10.0.0.2 192.0.2.1 2001:db8::1",
        ),
    ] {
        let spec = written(&object(isolation, "vms"), "", &facts);
        assert!(open.split(' ').all(|ip| may_reach(&spec, ip)), "{open}: {spec}");
        assert!(
            !closed.split(' ').any(|ip| may_reach(&spec, ip)),
            "{closed}: {spec}"
        );
        // A rule with neither would open everything.
        for rule in spec["ingress"].as_array().unwrap() {
            assert!(rule["from"].is_array() || rule["ports"].is_array());
        }
    }
}

#[test]
fn a_load_balancers_address_is_open_unless_it_is_link_local() {
    let ingress = json!([{ "ip": "10.0.0.1" }, { "ip": "169.254.169.254" }]);
    let mirror = json!({ "spec": { "ports": [{ "port": 80 }] }, "status": { "loadBalancer": { "ingress": ingress } } });
    let facts = Facts {
        mirrors: vec![Arc::new(parse(mirror))],
        ..facts([site(None, true, None, json!([]))])
    };
    let spec = written(&object(json!({}), "vms"), "", &facts);
    assert!(may_reach(&spec, "10.0.0.1") && !may_reach(&spec, "169.254.169.254"));
}

#[test]
fn a_place_that_has_never_been_read_is_not_recorded() {
    let facts = facts([unreachable(
        site(None, true, None, json!([])),
        Reason::NetworkPolicyFailed,
    )]);
    let plan = decide(&object(json!({}), ""), Some(&cluster("")), None, &facts);
    assert_eq!(
        (plan.actions, plan.verdict.unwrap().reason),
        (vec![], Reason::NetworkPolicyFailed)
    );
}

#[test]
fn a_mistake_in_the_fields_changes_no_policy() {
    for isolation in [
        json!({ "closedCIDRs": ["10.0.0.0/33"] }),
        json!({ "egress": [{ "cidr": "" }] }),
        json!({ "nodePortRange": "9-1" }),
    ] {
        let facts = facts([site(None, true, Some(json!({})), json!([]))]);
        let plan = decide(&object(isolation, "vms"), Some(&cluster("")), None, &facts);
        assert_eq!(
            (plan.actions, plan.verdict.unwrap().reason),
            (vec![], Reason::InvalidIsolation)
        );
    }
}

#[test]
fn ssh_and_a_hosted_control_plane_come_from_their_pods_where_those_can_be_named() {
    for (secret, recorded, are_named) in [(None, "vms", true), (Some("far"), "vms@ns/far", false)] {
        let facts = Facts {
            ssh_from_namespace: Some("provider".into()),
            ..facts([site(secret, true, None, json!([]))])
        };
        let ingress =
            written(&object(json!({}), recorded), "KamajiControlPlane", &facts)["ingress"].to_string();
        let found = [
            r#""port":22,"#,
            r#":"provider""#,
            r#""kamaji.clastix.io/name":"cp""#,
        ]
        .map(|text| ingress.contains(text));
        assert_eq!(found, [true, are_named, are_named], "{ingress}");
        let spec = written(&object(json!({}), recorded), "K0smotronControlPlane", &facts);
        assert_eq!(spec.to_string().contains(r#""app":"k0smotron""#), are_named);
    }
}

#[test]
fn vms_of_another_infra_cluster_stay_open_while_that_cannot_be_seen() {
    let vmi = |network: Value, ip| {
        json!({
            "spec": { "networks": [network] },
            "status": { "phase": "Running", "interfaces": [{ "name": "n", "ipAddress": ip, "infoSource": "domain, guest-agent" }] },
        })
    };
    let remote = json!([
        vmi(json!({ "name": "n", "pod": {} }), "10.0.0.1"),
        vmi(json!({ "name": "n", "multus": {} }), "10.0.0.2"),
    ]);
    let (object, far) = (object(json!({}), "vms,vms@ns/far"), || {
        site(Some("far"), true, None, remote.clone())
    });
    let seen = facts([site(None, true, None, json!([])), far()]);
    let spec = written(&object, "", &seen);
    assert!(
        may_reach(&spec, "10.0.0.1") && !may_reach(&spec, "10.0.0.2"),
        "a guest's word counts for nothing"
    );
    let verdict = decide(&object, Some(&cluster("")), None, &seen).verdict.unwrap();
    assert_eq!(
        (verdict.reason, verdict.message.ends_with(": n")),
        (Reason::PartlyIsolated, true)
    );

    let unseen = facts([
        site(None, true, Some(spec), json!([])),
        unreachable(far(), Reason::NetworkPolicyFailed),
    ]);
    assert_eq!(decide(&object, Some(&cluster("")), None, &unseen).actions, []);
}

#[test]
fn a_place_is_recorded_before_its_policy_is_made_and_until_that_is_gone() {
    let old = |secret| site(Some(secret), false, Some(json!({})), json!([]));
    let new = |secret| site(Some(secret), true, None, json!([]));
    let down = |site| unreachable(site, Reason::NetworkPolicyFailed);
    for (recorded, sites, expected) in [
        ("", vec![new("a")], "record vms@ns/a"),
        ("vms@ns/a", vec![old("a")], "delete"),
        (
            "vms@ns/a",
            vec![site(Some("a"), false, None, json!([]))],
            "record ",
        ),
        ("vms@ns/a", vec![down(old("a"))], ""),
        (
            "vms@ns/a",
            vec![unreachable(old("a"), Reason::InvalidInfraCredentials)],
            "record ",
        ),
        (
            "vms@ns/a,vms@ns/a2",
            vec![old("a"), new("a2")],
            "record vms@ns/a2",
        ),
        ("vms@ns/a,vms@ns/a2", vec![old("a"), down(new("a2"))], ""),
        ("vms@ns/a,vms@ns/b", vec![old("a"), new("b")], "delete"),
    ] {
        let facts = facts(sites);
        let plan = decide(&object(json!({}), recorded), Some(&cluster("")), None, &facts);
        let found = match plan.actions.first() {
            None => String::new(),
            Some(Action::Delete(..)) => "delete".into(),
            Some(Action::RecordPlaces(patch)) => {
                let text = &json!(patch)["metadata"]["annotations"][annotation::ISOLATED_IN];
                format!("record {}", text.as_str().unwrap_or_default())
            }
            Some(other) => panic!("{other:?}"),
        };
        assert_eq!((found.as_str(), plan.is_removing), (expected, true), "{recorded}");
    }
}
