use capkv_api::names::{annotation, finalizer, label};
use capkv_runtime::client::{Error, Key};
use k8s_openapi::api::apps::v1::Deployment;
use serde_json::{Value, json};

use super::facts::{Component, Infra, Namespace, Provider};
use super::findings::Outcome::{Failed, NotChecked, Passed, Warning};
use super::*;
use crate::read::kinds::object;
use crate::read::reader::{Obstacle, Seen};
use crate::read::rights;
use crate::read::survey::tests::{conditions, healthy, here, vm_labels};

type Case = (fn(&mut Facts), &'static str, Outcome, &'static str);

fn parsed<T: serde::de::DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

fn unread<T>() -> Seen<T> {
    Err(Error::other("no answer"))
}

fn deployment(image: &str, arguments: &[&str]) -> Deployment {
    let pod = json!({ "containers": [{ "name": "c", "image": image, "args": arguments }] });
    let spec = json!({ "selector": {}, "template": { "spec": pod } });
    let metadata = json!({ "labels": { label::CLUSTER_NAME: "c" } });
    object(
        "n/d",
        json!({ "metadata": metadata, "spec": spec, "status": { "availableReplicas": 1 } }),
    )
}

pub fn sound() -> Facts {
    let mut survey = healthy();
    let network =
        json!({ "pods": { "cidrBlocks": ["10.1.0.0/16"] }, "services": { "cidrBlocks": ["10.2.0.0/16"] } });
    survey.inventory.clusters[0].spec.cluster_network = parsed(network);
    survey.only_site().vmis.as_mut().unwrap()[0].status = parsed(conditions("LiveMigratable", "True", ""));
    let addressed = json!({ "loadBalancer": { "ingress": [{ "hostname": "lb.example" }] } });
    let infra = Infra {
        daemon_sets: Ok(vec![]),
        has_vms: Ok(true),
        has_instances: Ok(true),
        has_cdi: Ok(false),
        installations: Ok(vec![object(
            "k/k",
            json!({ "status": { "observedKubeVirtVersion": "v1.6.0" } }),
        )]),
        has_virt_api: Ok(true),
        components: Ok(vec![Component {
            key: Key::new("k", "virt-controller"),
            is_available: true,
        }]),
        nodes: Ok(vec![object(
            "h",
            json!({ "spec": { "podCIDRs": ["10.3.0.0/24"] } }),
        )]),
        storage_classes: Ok(vec![]),
        service_ranges: Ok(vec![object(
            "kubernetes",
            json!({ "spec": { "cidrs": ["10.4.0.0/16"] } }),
        )]),
        services: Ok(vec![object(
            "x/x",
            json!({ "spec": { "type": "LoadBalancer" }, "status": addressed }),
        )]),
    };
    let deployment = Ok(Some(deployment("capkv:1", &[])));
    Facts {
        scope: "n".into(),
        everyone: Ok(survey.inventory.clone()),
        survey,
        has_cluster_api: true,
        provider: Provider {
            key: Key::new("n", "d"),
            deployment,
            lacking: Ok(Some(vec![])),
        },
        infras: [(None, infra)].into(),
        namespaces: [(
            here(),
            Namespace {
                lacking: Ok(vec![]),
                secrets: Ok(vec![]),
            },
        )]
        .into(),
        ssh_keys: [].into(),
        ccms: Ok(vec![]),
        planned: Ok(vec![]),
    }
}

pub fn infra(facts: &mut Facts) -> &mut Infra {
    facts.infras.get_mut(&None).unwrap()
}

fn lack(facts: &mut Facts, resource: &str) {
    let all = rights::spell_out(&rights::infra_rules().unwrap());
    facts.namespaces.get_mut(&here()).unwrap().lacking = Ok(all
        .into_iter()
        .filter(|right| right.resource == resource)
        .collect());
}

fn add_vm(facts: &mut Facts, namespace: &str) {
    let vm = object(
        "n/old",
        json!({ "metadata": { "labels": vm_labels(namespace, "old") } }),
    );
    facts.survey.only_site().vms.as_mut().unwrap().push(vm);
}

fn add_mirror(facts: &mut Facts, spec: Value) {
    let labels = json!({ label::CLUSTER_NAME: "c", label::TENANT_SERVICE_NAMESPACE: "d", label::TENANT_SERVICE_NAME: "web" });
    facts.survey.only_site().services = Ok(vec![object(
        "n/a1",
        json!({ "metadata": { "labels": labels }, "spec": spec }),
    )]);
}

fn label_mirror(facts: &mut Facts, key: &str, value: &str) {
    let labels = &mut facts.survey.only_site().services.as_mut().unwrap()[0]
        .metadata
        .labels;
    labels.get_or_insert_default().insert(key.into(), value.into());
}

fn set_template(facts: &mut Facts, template: Value) {
    facts.survey.inventory.kubevirt_machines[0]
        .spec
        .virtual_machine_template = parsed(template);
}

fn unshared_disk(facts: &mut Facts) {
    let disk =
        json!({ "metadata": { "name": "root" }, "spec": { "pvc": { "accessModes": ["ReadWriteOnce"] } } });
    set_template(facts, json!({ "spec": { "dataVolumeTemplates": [disk] } }));
}

fn cross_namespaces(facts: &mut Facts) {
    facts.survey.inventory.kubevirt_machines[0].metadata.finalizers = Some(vec![finalizer::MACHINE.into()]);
    let annotations = [(annotation::INFRA_NAMESPACE.into(), "other".into())];
    facts.survey.inventory.kubevirt_clusters[0].metadata.annotations = Some(annotations.into());
}

fn annotate_cluster(facts: &mut Facts, key: &str, value: &str) {
    let annotations = &mut facts.survey.inventory.kubevirt_clusters[0].metadata.annotations;
    annotations
        .get_or_insert_default()
        .insert(key.into(), value.into());
}

fn outcomes(facts: &Facts, check: &str) -> Vec<Outcome> {
    judge(facts)
        .findings
        .iter()
        .filter(|finding| finding.check == check)
        .map(|finding| finding.outcome)
        .collect()
}

fn assert_cases(cases: &[Case]) {
    for (change, check, outcome, words) in cases {
        let mut facts = sound();
        change(&mut facts);
        let report = judge(&facts);
        let found: Vec<_> = report
            .findings
            .iter()
            .filter(|finding| finding.check == *check)
            .collect();
        let fits = |finding: &&findings::Finding| {
            finding.outcome == *outcome && format!("{finding:?}").contains(words)
        };
        assert!(found.iter().any(fits), "{check} {outcome:?} {words}: {found:#?}");
        assert!(
            found
                .iter()
                .all(|finding| (finding.outcome == Passed) == (*outcome == Passed)),
            "{found:#?}"
        );
        assert!(
            found
                .iter()
                .all(|finding| finding.outcome == Passed || !finding.remedy.is_empty()),
            "{found:#?}"
        );
    }
}

#[test]
fn a_sound_setup_passes_every_check() {
    let report = judge(&sound());
    assert_eq!(
        (report.count(Passed), report.findings.len()),
        (CHECKS.len(), CHECKS.len()),
        "{report:#?}"
    );
}

#[test]
fn a_kubevirt_that_does_not_run_is_found() {
    fn report_unavailable(facts: &mut Facts) {
        let status = infra(facts).installations.as_mut().unwrap()[0]
            .status
            .as_mut()
            .unwrap();
        status.conditions =
            parsed(conditions("Available", "False", "DeploymentInProgress")["conditions"].take());
    }
    assert_cases(&[
        (
            |facts| infra(facts).components.as_mut().unwrap()[0].is_available = false,
            "kubevirt",
            Failed,
            "k/virt-controller has no available Pod",
        ),
        (
            |facts| infra(facts).has_virt_api = Err(kube::Error::Api(parsed(json!({ "code": 503 }))).into()),
            "kubevirt",
            Failed,
            "virt-api does not answer",
        ),
        (
            |facts| infra(facts).has_virt_api = unread(),
            "kubevirt",
            NotChecked,
            "virt-api",
        ),
        (
            |facts| infra(facts).components = unread(),
            "kubevirt",
            NotChecked,
            "Deployments",
        ),
        (report_unavailable, "kubevirt", Warning, "DeploymentInProgress"),
        (
            |facts| {
                report_unavailable(facts);
                infra(facts).components = unread();
            },
            "kubevirt",
            Failed,
            "DeploymentInProgress",
        ),
    ]);
}

#[test]
fn an_old_kube_vip_and_a_lost_login_are_warned_of() {
    fn kube_vip(facts: &mut Facts, image: &str) {
        add_mirror(facts, json!({}));
        let container =
            json!({ "name": "c", "image": image, "env": [{ "name": "svc_enable", "value": "true" }] });
        let spec = json!({ "selector": {}, "template": { "spec": { "containers": [container] } } });
        infra(facts).daemon_sets = Ok(vec![object("k/vip", json!({ "spec": spec }))]);
    }
    fn give_keys_to(facts: &mut Facts, user: &str) {
        let keys =
            json!({ "sshPublicKey": { "propagationMethod": { "qemuGuestAgent": { "users": [user] } } } });
        set_template(
            facts,
            json!({ "spec": { "template": { "spec": { "accessCredentials": [keys] } } } }),
        );
        facts.survey.inventory.kubevirt_machines[0]
            .spec
            .virtual_machine_bootstrap_check = parsed(json!({ "checkStrategy": "none" }));
    }
    assert_cases(&[
        (
            |facts| kube_vip(facts, "registry.test:5000/kube-vip:v0.9.2"),
            "mirrors",
            Warning,
            "useSelector",
        ),
        (|facts| kube_vip(facts, "kube-vip:v1.0.1"), "mirrors", Passed, ""),
        (
            |facts| give_keys_to(facts, "capk"),
            "rules",
            Warning,
            "accessCredentials",
        ),
        (|facts| give_keys_to(facts, "ubuntu"), "rules", Passed, ""),
    ]);
}

#[test]
fn the_right_to_read_events_is_optional() {
    fn lack_for_events(facts: &mut Facts, verb: &str) {
        let mut all = rights::spell_out(&rights::provider_rules().unwrap());
        all.retain(|right| right.resource == "events" && right.verb == verb);
        facts.provider.lacking = Ok(Some(all));
    }
    assert_cases(&[
        (
            |facts| lack_for_events(facts, "list"),
            "rights",
            Warning,
            "list events",
        ),
        (
            |facts| lack_for_events(facts, "create"),
            "rights",
            Failed,
            "create events",
        ),
    ]);
}

#[test]
fn each_fault_is_found_and_has_a_remedy() {
    assert_cases(&[
        (
            |facts| facts.has_cluster_api = false,
            "cluster-api",
            Failed,
            "1.11",
        ),
        (
            |facts| facts.provider.deployment = Ok(None),
            "provider",
            Warning,
            "does not exist",
        ),
        (
            |facts| {
                facts
                    .provider
                    .deployment
                    .as_mut()
                    .unwrap()
                    .as_mut()
                    .unwrap()
                    .status = None
            },
            "provider",
            Failed,
            "Pod",
        ),
        (
            |facts| lack(facts, "secrets"),
            "credentials",
            Failed,
            "delete secrets",
        ),
        (
            |facts| lack(facts, "endpointslices"),
            "credentials",
            Warning,
            "endpointslices",
        ),
        (
            |facts| infra(facts).has_vms = Ok(false),
            "kubevirt",
            Failed,
            "Install KubeVirt",
        ),
        (
            |facts| facts.survey.sites.clear(),
            "kubevirt",
            Failed,
            "--infra-secret",
        ),
        (
            |facts| {
                infra(facts).installations.as_mut().unwrap()[0].status =
                    parsed(json!({ "observedKubeVirtVersion": "v0.59.2" }))
            },
            "kubevirt",
            Failed,
            "v0.59.2",
        ),
        (unshared_disk, "kubevirt", Failed, "CDI"),
        (unshared_disk, "migration", Warning, "ReadWriteMany"),
        (
            |facts| infra(facts).services.as_mut().unwrap()[0].status = None,
            "load-balancer",
            Failed,
            "MetalLB",
        ),
        (
            |facts| {
                facts.survey.inventory.clusters[0]
                    .spec
                    .cluster_network
                    .pods
                    .cidr_blocks = vec!["10.3.0.0/16".into()]
            },
            "ranges",
            Failed,
            "10.3.0.0/24",
        ),
        (
            |facts| add_vm(facts, "n"),
            "leftovers",
            Warning,
            "another management cluster",
        ),
        (
            |facts| facts.everyone.as_mut().unwrap().kubevirt_machines.clear(),
            "leftovers",
            Warning,
            "running",
        ),
        (
            |facts| add_mirror(facts, json!({})),
            "leftovers",
            Warning,
            "another management cluster",
        ),
    ]);
}

#[test]
fn what_a_takeover_would_refuse_is_listed_with_its_setting() {
    assert_cases(&[
        (cross_namespaces, "rules", Failed, "--allow-cross-namespace"),
        (
            |facts| {
                cross_namespaces(facts);
                facts.provider.deployment =
                    Ok(Some(deployment("capkv:1", &["--allow-cross-namespace", "-v"])));
            },
            "rules",
            Passed,
            "",
        ),
        (
            |facts| set_template(facts, json!({ "metadata": { "namespace": "other" } })),
            "rules",
            Failed,
            "apart from",
        ),
        (|facts| add_vm(facts, "neighbour"), "rules", Failed, "same name"),
        (
            |facts| _ = facts.ssh_keys.insert(Key::new("n", "k"), Ok(false)),
            "rules",
            Failed,
            "checkStrategy",
        ),
        (
            |facts| facts.survey.inventory.machines[0].spec.failure_domain = "a".into(),
            "rules",
            Failed,
            "spec.failureDomains",
        ),
        (
            |facts| {
                facts.survey.inventory.machines[0].spec.failure_domain = "a".into();
                facts.survey.inventory.kubevirt_clusters[0].spec =
                    parsed(json!({ "failureDomains": [{ "name": "a" }] }));
            },
            "rules",
            Passed,
            "",
        ),
        (
            |facts| add_mirror(facts, json!({ "externalIPs": ["192.0.2.1"] })),
            "mirrors",
            Warning,
            "externalIPs",
        ),
        (
            |facts| facts.ccms = Ok(vec![deployment("go", &["--cloud-config=f"])]),
            "mirrors",
            Failed,
            "--cluster-name=c",
        ),
        (
            |facts| {
                facts.ccms = Ok(vec![deployment(
                    "go",
                    &["--cloud-config=f", "--cluster-name", "\"c\""],
                )])
            },
            "mirrors",
            Passed,
            "",
        ),
        (
            |facts| {
                add_mirror(facts, json!({}));
                let vmi = &mut facts.survey.only_site().vmis.as_mut().unwrap()[0];
                vmi.spec = parsed(json!({ "networks": [{ "name": "lan" }] }));
                let interface =
                    json!({ "name": "lan", "ipAddress": "192.0.2.7", "infoSource": "guest-agent" });
                vmi.status = parsed(json!({ "interfaces": [interface] }));
            },
            "mirrors",
            Warning,
            "backendCIDRs",
        ),
    ]);
}

#[test]
fn a_kubestellar_space_needs_no_kubevirt() {
    let deliver: fn(&mut Facts) = |facts| {
        let domains = json!([{ "name": "edge", "kubeStellar": { "destination": "edge" } }]);
        facts.survey.inventory.kubevirt_clusters[0].spec = parsed(json!({ "failureDomains": domains }));
        (infra(facts).has_instances, infra(facts).installations) = (Ok(false), Ok(vec![]));
    };
    assert_cases(&[
        (deliver, "kubevirt", Passed, ""),
        (deliver, "ranges", NotChecked, "KubeStellar"),
    ]);
}

#[test]
fn what_could_not_be_seen_does_not_pass() {
    let lose_infra: fn(&mut Facts) = |facts| {
        _ = facts
            .survey
            .sites
            .insert(here(), Err(Obstacle::Unreachable("down".into())))
    };
    let blinded = [
        "kubevirt",
        "load-balancer",
        "ranges",
        "migration",
        "leftovers",
        "rules",
        "mirrors",
    ];
    assert_cases(&blinded.map(|check| (lose_infra, check, NotChecked, "`credentials`")));
    assert_cases(&[
        (lose_infra, "credentials", Failed, "down"),
        (|facts| facts.scope = "other".into(), "scope", NotChecked, "-A"),
        (
            |facts| facts.has_cluster_api = false,
            "rules",
            NotChecked,
            "`cluster-api`",
        ),
        (
            |facts| facts.provider.deployment = Ok(Some(deployment("capk-manager:1", &[]))),
            "rights",
            NotChecked,
            "not installed",
        ),
        (
            |facts| facts.provider.lacking = unread(),
            "rights",
            NotChecked,
            "no answer",
        ),
        (
            |facts| infra(facts).installations = Ok(vec![]),
            "kubevirt",
            NotChecked,
            "version",
        ),
        (
            |facts| infra(facts).services = unread(),
            "load-balancer",
            NotChecked,
            "judge by",
        ),
        (
            |facts| infra(facts).nodes = unread(),
            "ranges",
            NotChecked,
            "Nodes",
        ),
        (
            |facts| facts.survey.only_site().vmis = Ok(vec![]),
            "migration",
            NotChecked,
            "once the VM runs",
        ),
        (
            |facts| facts.survey.only_site().has_every_vm = false,
            "leftovers",
            NotChecked,
            "list",
        ),
        (
            |facts| {
                add_mirror(facts, json!({}));
                facts.survey.lose_tenant();
            },
            "leftovers",
            NotChecked,
            "tenant",
        ),
    ]);
}

#[test]
fn crossing_namespaces_is_judged_by_the_flag_as_the_provider_reads_it() {
    for (arguments, is_on) in [
        ("--allow-cross-namespace=1", true),
        ("--allow_cross_namespace=True", true),
        ("--allow-cross-namespace=false --allow-cross-namespace", true),
        ("--allow-cross-namespace --allow_cross_namespace=0", false),
        ("--allow-cross-namespaces", false),
    ] {
        let mut facts = sound();
        cross_namespaces(&mut facts);
        facts.provider.deployment = Ok(Some(deployment("capkv:1", &Vec::from_iter(arguments.split(' ')))));
        assert_eq!(outcomes(&facts, "rules").contains(&Failed), !is_on, "{arguments}");
    }
    let mut facts = sound();
    facts.provider.deployment = unread();
    assert_eq!(outcomes(&facts, "rules"), [Passed]);
    cross_namespaces(&mut facts);
    assert!(
        outcomes(&facts, "rules")
            .iter()
            .all(|outcome| *outcome == NotChecked)
    );
}

#[test]
fn a_managed_cluster_binds_its_machines_to_no_namespace() {
    let mut facts = sound();
    facts.provider.deployment = Ok(Some(deployment("capkv:1", &["--allow-cross-namespace"])));
    set_template(&mut facts, json!({ "metadata": { "namespace": "other" } }));
    annotate_cluster(&mut facts, annotation::MANAGED_BY, "");
    assert!(!outcomes(&facts, "rules").contains(&Failed));
    annotate_cluster(&mut facts, annotation::INFRA_NAMESPACE, "n");
    assert!(outcomes(&facts, "rules").contains(&Failed));
}

#[test]
fn a_home_whose_vms_are_all_elsewhere_needs_no_kubevirt() {
    let mut facts = sound();
    infra(&mut facts).has_vms = Ok(false);
    let mut machine = facts.survey.inventory.kubevirt_machines.remove(0);
    assert_eq!(outcomes(&facts, "kubevirt"), [Failed]);
    machine.spec.infra_cluster_secret_ref = parsed(json!({ "name": "far" }));
    facts.survey.inventory.kubevirt_machines.push(machine);
    assert_eq!(outcomes(&facts, "kubevirt"), [Passed]);
    facts.planned = Ok(vec![(Key::new("n", "t"), object("n/", json!({})))]);
    assert_eq!(outcomes(&facts, "kubevirt"), [Failed]);
}

#[test]
fn a_mirror_is_no_leftover_while_a_tenant_that_may_own_it_is_unread() {
    let changes: [fn(&mut Facts); 4] = [
        |facts| annotate_cluster(facts, annotation::INFRA_NAMESPACE, "other"),
        |facts| label_mirror(facts, label::CLUSTER_NAME, "kubernetes"),
        |facts| {
            cross_namespaces(facts);
            label_mirror(facts, label::CLUSTER_NAME, "kubernetes");
        },
        |facts| {
            annotate_cluster(facts, annotation::TENANT_UID, "stale");
            label_mirror(facts, label::TENANT_UID, "t");
        },
    ];
    for (index, change) in changes.iter().enumerate() {
        let mut facts = sound();
        add_mirror(&mut facts, json!({}));
        change(&mut facts);
        facts.everyone = Ok(facts.survey.inventory.clone());
        assert_eq!(outcomes(&facts, "leftovers"), [Warning], "{index}");
        facts.survey.lose_tenant();
        assert_eq!(outcomes(&facts, "leftovers"), [NotChecked], "{index}");
    }
}

#[test]
fn an_unread_namesake_elsewhere_hides_no_leftover_mirror() {
    let mut facts = sound();
    add_mirror(&mut facts, json!({}));
    facts
        .everyone
        .as_mut()
        .unwrap()
        .kubevirt_clusters
        .push(object("other/c", json!({})));
    assert_eq!(outcomes(&facts, "leftovers"), [Warning]);
}

#[test]
fn nothing_is_a_leftover_whose_owner_may_be_in_an_unread_namespace() {
    fn add_user_data(facts: &mut Facts, labels: Value) {
        let secret = object("n/old-userdata", json!({ "metadata": { "labels": labels } }));
        facts.namespaces.get_mut(&here()).unwrap().secrets = Ok(vec![secret]);
    }
    type Case = (fn(&mut Facts), Outcome);
    let cases: [Case; 7] = [
        (|facts| add_vm(facts, "n"), Warning),
        (|facts| add_vm(facts, "other"), NotChecked),
        (
            |facts| add_user_data(facts, json!({ label::CLUSTER_NAMESPACE: "n" })),
            Warning,
        ),
        (|facts| add_user_data(facts, json!({})), NotChecked),
        (|facts| add_mirror(facts, json!({})), NotChecked),
        (
            |facts| {
                add_mirror(facts, json!({}));
                label_mirror(facts, label::TENANT_UID, "t");
            },
            Warning,
        ),
        (
            |facts| {
                let spec = json!({ "selector": { label::ROLE: "control-plane" } });
                let service = json!({ "metadata": { "labels": { label::CLUSTER_NAME: "d" } }, "spec": spec });
                facts.survey.only_site().services = Ok(vec![object("n/d-lb", service)]);
            },
            NotChecked,
        ),
    ];
    for (index, (change, outcome)) in cases.into_iter().enumerate() {
        let mut facts = sound();
        facts.everyone = unread();
        change(&mut facts);
        assert_eq!(outcomes(&facts, "leftovers"), [outcome], "{index}");
    }
}
