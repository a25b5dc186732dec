use capkv_runtime::client::Key;

use super::*;

fn all() -> Value {
    json!({ "cloudController": {}, "storage": {}, "network": {}, "autoscaler": { "version": "v1.34.3" } })
}

fn cluster() -> Value {
    json!({
        "metadata": { "namespace": "team", "name": "c", "labels": { label::CLUSTER_NAME: "c" } },
        "spec": { "clusterNetwork": { "pods": { "cidrBlocks": ["fd00::/48", "10.1.0.0/16"] } } },
        "status": { "initialization": { "controlPlaneInitialized": true } },
    })
}

fn facts(existing: Existing, version: &str) -> Facts {
    let images = Images {
        capkv: Some(format!("capkv:{version}")),
        csi: Some(format!("capkv:{version}-csi")),
        autoscaler: "autoscaler".into(),
        repository: None,
    };
    Facts {
        existing: Ok(existing),
        is_allowed: true,
        images,
    }
}

fn plan<'a>(spec: Value, cluster: Value, secret: Option<Key>, facts: &'a Facts) -> Plan<'a> {
    let object = json!({ "metadata": { "namespace": "team", "name": "c" }, "spec": spec });
    let placement = Placement {
        cluster: String::new(),
        namespace: "team".into(),
        secret,
        refusal: None,
    };
    decide(
        &serde_json::from_value(object).unwrap(),
        &serde_json::from_value(cluster).unwrap(),
        &placement,
        facts,
    )
}

fn summary(plan: &Plan) -> Vec<String> {
    let line = |(kind, action): &(Kind, Action)| match action {
        Action::Create(new) => format!("create {kind} {}", new["metadata"]["name"].as_str().unwrap()),
        Action::Update(old, _) => format!("update {kind} {}", old.name.as_ref().unwrap()),
        Action::Delete(old) => format!("delete {kind} {}", old.name.as_ref().unwrap()),
    };
    plan.actions.iter().map(line).collect()
}

/// What there is once all add-ons have been made, at version 1.
fn installed() -> Existing {
    let made = |(kind, action): (Kind, Action)| {
        let Action::Create(manifest) = action else {
            unreachable!()
        };
        let metadata: ObjectMeta = serde_json::from_value(manifest["metadata"].clone()).unwrap();
        ((kind, metadata.name.clone().unwrap()), metadata)
    };
    let nothing = facts(Existing::new(), "1");
    plan(json!({ "addons": all() }), cluster(), None, &nothing)
        .actions
        .into_iter()
        .map(made)
        .collect()
}

#[test]
fn only_what_differs_is_written() {
    assert_eq!(installed().len(), 13);
    let (mut without_autoscaler, mut other_port) = (all(), all());
    without_autoscaler["autoscaler"].take();
    other_port["network"]["port"] = json!(1);
    for (addons, version, expected) in [
        (all(), "1", vec![]),
        (
            all(),
            "2",
            vec![
                "update ConfigMap c-addons",
                "update Deployment c-ccm",
                "update Deployment c-csi",
            ],
        ),
        (other_port, "1", vec!["update ConfigMap c-addons"]),
        (
            without_autoscaler,
            "1",
            vec![
                "delete ServiceAccount c-autoscaler",
                "delete RoleBinding c-autoscaler",
                "delete Deployment c-autoscaler",
            ],
        ),
    ] {
        assert_eq!(
            summary(&plan(
                json!({ "addons": addons }),
                cluster(),
                None,
                &facts(installed(), version)
            )),
            expected
        );
    }
}

#[test]
fn the_condition_outlasts_the_last_add_on() {
    for (existing, is_finished) in [(installed(), false), (Existing::new(), true)] {
        let facts = facts(existing.clone(), "1");
        let plan = plan(json!({}), cluster(), None, &facts);
        assert_eq!(
            (plan.actions.len(), plan.is_finished, plan.verdict.is_none()),
            (existing.len(), is_finished, is_finished)
        );
    }
}

#[test]
fn deployments_are_made_only_once_the_tenant_answers_and_are_never_deleted_for_that() {
    let mut starting = cluster();
    starting["status"].take();
    for (existing, writes) in [(Existing::new(), 10), (installed(), 0)] {
        let facts = facts(existing, "1");
        let lines = summary(&plan(json!({ "addons": all() }), starting.clone(), None, &facts));
        assert!(
            lines.len() == writes && !lines.concat().contains("Deployment"),
            "{lines:?}"
        );
    }
}

#[test]
fn a_wish_that_is_not_valid_changes_nothing() {
    let domains = json!([{ "name": "a", "infraClusterSecretRef": { "name": "a" } }]);
    for (spec, cluster_patch, secret, words) in [
        (
            json!({ "addons": { "cloudController": { "kubeconfig": "a" } } }),
            json!({}),
            None,
            "the key kubeconfig",
        ),
        (
            json!({ "addons": { "storage": { "failureDomains": [] } } }),
            json!({}),
            None,
            "the key failureDomains",
        ),
        (
            json!({ "addons": all(), "failureDomains": domains }),
            json!({}),
            None,
            "one infra cluster",
        ),
        (
            json!({ "addons": all() }),
            json!({}),
            Some(Key::new("other", "infra")),
            "its own namespace",
        ),
        (
            json!({ "addons": all() }),
            json!({ "spec": null }),
            None,
            "an IPv4 range",
        ),
        (
            json!({ "addons": all() }),
            json!({ "metadata": { "labels": null } }),
            None,
            "the label",
        ),
    ] {
        let (mut cluster, facts) = (cluster(), facts(installed(), "2"));
        json_patch::merge(&mut cluster, &cluster_patch);
        let Plan { actions, verdict, .. } = plan(spec, cluster, secret, &facts);
        assert!(
            actions.is_empty() && verdict.unwrap().message.contains(words),
            "{words}"
        );
    }
}

#[test]
fn a_namespace_that_is_not_allowed_gets_no_role() {
    let facts = Facts {
        is_allowed: false,
        ..facts(Existing::new(), "1")
    };
    let Plan { actions, verdict, .. } = plan(json!({ "addons": all() }), cluster(), None, &facts);
    assert!(actions.is_empty() && verdict.unwrap().message.contains("--addon-namespaces"));
}

#[test]
fn one_setting_redirects_every_other_projects_image() {
    let mut facts = facts(Existing::new(), "1");
    facts.images.repository = Some("mirror.test".into());
    let plan = plan(json!({ "addons": all() }), cluster(), None, &facts);
    let written = |(_, action): &(Kind, Action)| match action {
        Action::Create(manifest) => manifest.to_string().replace('\\', ""),
        _ => unreachable!(),
    };
    let text: String = plan.actions.iter().map(written).collect();
    let images = text
        .split(r#""image":""#)
        .skip(1)
        .map(|rest| rest.split('"').next().unwrap());
    let others: Vec<_> = images.filter(|image| !image.starts_with("capkv:1")).collect();
    let is_redirected = |image: &&str| image.starts_with("mirror.test/") && image.matches('/').count() == 1;
    assert!(
        others.len() == 7 && others.iter().all(is_redirected),
        "{others:?}"
    );
}
