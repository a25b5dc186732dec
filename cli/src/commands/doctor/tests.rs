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
    object("n/d", json!({ "metadata": metadata, "spec": spec, "status": { "availableReplicas": 1 } }))
}

fn sound() -> Facts {
    let mut survey = healthy();
    let network =
        json!({ "pods": { "cidrBlocks": ["10.1.0.0/16"] }, "services": { "cidrBlocks": ["10.2.0.0/16"] } });
    survey.inventory.clusters[0].spec.cluster_network = parsed(network);
    survey.only_site().vmis.as_mut().unwrap()[0].status = parsed(conditions("LiveMigratable", "True", ""));
    let addressed = json!({ "loadBalancer": { "ingress": [{ "hostname": "lb.example" }] } });
    let infra = Infra {
        has_vms: Ok(true),
        has_instances: Ok(true),
        has_cdi: Ok(false),
        installations: Ok(vec![object("k/k", json!({ "status": { "observedKubeVirtVersion": "v1.6.0" } }))]),
        has_virt_api: Ok(true),
        components: Ok(vec![Component { key: Key::new("k", "virt-controller"), is_available: true }]),
        nodes: Ok(vec![object("h", json!({ "spec": { "podCIDRs": ["10.3.0.0/24"] } }))]),
        service_ranges: Ok(vec![object("kubernetes", json!({ "spec": { "cidrs": ["10.4.0.0/16"] } }))]),
        services: Ok(vec![object("x/x", json!({ "spec": { "type": "LoadBalancer" }, "status": addressed }))]),
    };
    let deployment = Ok(Some(deployment("capkv:1", &[])));
    Facts {
        scope: "n".into(),
        everyone: Ok(survey.inventory.clone()),
        survey,
        has_cluster_api: true,
        provider: Provider { key: Key::new("n", "d"), deployment, lacking: Ok(Some(vec![])) },
        infras: [(None, infra)].into(),
        namespaces: [(here(), Namespace { lacking: Ok(vec![]), secrets: Ok(vec![]) })].into(),
        ssh_keys: [].into(),
        ccms: Ok(vec![]),
        planned: Ok(vec![]),
    }
}

fn infra(facts: &mut Facts) -> &mut Infra {
    facts.infras.get_mut(&None).unwrap()
}

fn lack(facts: &mut Facts, resource: &str) {
    let all = rights::spell_out(&rights::infra_rules().unwrap());
    facts.namespaces.get_mut(&here()).unwrap().lacking =
        Ok(all.into_iter().filter(|it| it.resource == resource).collect());
}

fn add_vm(facts: &mut Facts, namespace: &str) {
    let vm = object("n/old", json!({ "metadata": { "labels": vm_labels(namespace, "old") } }));
    facts.survey.only_site().vms.as_mut().unwrap().push(vm);
}

fn add_mirror(facts: &mut Facts, spec: Value) {
    let labels = json!({ label::CLUSTER_NAME: "c", label::TENANT_SERVICE_NAMESPACE: "d", label::TENANT_SERVICE_NAME: "web" });
    facts.survey.only_site().services =
        Ok(vec![object("n/a1", json!({ "metadata": { "labels": labels }, "spec": spec }))]);
}

fn label_mirror(facts: &mut Facts, key: &str, value: &str) {
    let labels = &mut facts.survey.only_site().services.as_mut().unwrap()[0].metadata.labels;
    labels.get_or_insert_default().insert(key.into(), value.into());
}

fn set_template(facts: &mut Facts, template: Value) {
    facts.survey.inventory.kubevirt_machines[0].spec.virtual_machine_template = parsed(template);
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
    annotations.get_or_insert_default().insert(key.into(), value.into());
}

fn outcomes(facts: &Facts, check: &str) -> Vec<Outcome> {
    judge(facts).findings.iter().filter(|it| it.check == check).map(|it| it.outcome).collect()
}

fn assert_cases(cases: &[Case]) {
    for (change, check, outcome, words) in cases {
        let mut facts = sound();
        change(&mut facts);
        let report = judge(&facts);
        let found: Vec<_> = report.findings.iter().filter(|it| it.check == *check).collect();
        let fits = |it: &&findings::Finding| it.outcome == *outcome && format!("{it:?}").contains(words);
        assert!(found.iter().any(fits), "{check} {outcome:?} {words}: {found:#?}");
        assert!(found.iter().all(|it| (it.outcome == Passed) == (*outcome == Passed)), "{found:#?}");
        assert!(found.iter().all(|it| it.outcome == Passed || !it.remedy.is_empty()), "{found:#?}");
    }
}

#[test]
fn a_sound_setup_passes_every_check() {
    let report = judge(&sound());
    assert_eq!((report.count(Passed), report.findings.len()), (CHECKS.len(), CHECKS.len()), "{report:#?}");
}

#[test]
fn a_kubevirt_that_does_not_run_is_found() {
    fn report_unavailable(facts: &mut Facts) {
        let status = infra(facts).installations.as_mut().unwrap()[0].status.as_mut().unwrap();
        status.conditions =
            parsed(conditions("Available", "False", "DeploymentInProgress")["conditions"].take());
    }
    assert_cases(&[
        (
            |it| infra(it).components.as_mut().unwrap()[0].is_available = false,
            "kubevirt",
            Failed,
            "k/virt-controller has no available Pod",
        ),
        (
            |it| infra(it).has_virt_api = Err(kube::Error::Api(parsed(json!({ "code": 503 }))).into()),
            "kubevirt",
            Failed,
            "virt-api does not answer",
        ),
        (|it| infra(it).has_virt_api = unread(), "kubevirt", NotChecked, "virt-api"),
        (|it| infra(it).components = unread(), "kubevirt", NotChecked, "Deployments"),
        (report_unavailable, "kubevirt", Warning, "DeploymentInProgress"),
        (
            |it| {
                report_unavailable(it);
                infra(it).components = unread();
            },
            "kubevirt",
            Failed,
            "DeploymentInProgress",
        ),
    ]);
}

#[test]
fn the_right_to_read_events_is_optional() {
    fn lack_for_events(facts: &mut Facts, verb: &str) {
        let mut all = rights::spell_out(&rights::provider_rules().unwrap());
        all.retain(|it| it.resource == "events" && it.verb == verb);
        facts.provider.lacking = Ok(Some(all));
    }
    assert_cases(&[
        (|it| lack_for_events(it, "list"), "rights", Warning, "list events"),
        (|it| lack_for_events(it, "create"), "rights", Failed, "create events"),
    ]);
}

#[test]
fn each_fault_is_found_and_has_a_remedy() {
    assert_cases(&[
        (|it| it.has_cluster_api = false, "cluster-api", Failed, "1.11"),
        (|it| it.provider.deployment = Ok(None), "provider", Warning, "does not exist"),
        (
            |it| it.provider.deployment.as_mut().unwrap().as_mut().unwrap().status = None,
            "provider",
            Failed,
            "Pod",
        ),
        (|it| lack(it, "secrets"), "credentials", Failed, "delete secrets"),
        (|it| lack(it, "endpointslices"), "credentials", Warning, "endpointslices"),
        (|it| infra(it).has_vms = Ok(false), "kubevirt", Failed, "Install KubeVirt"),
        (|it| it.survey.sites.clear(), "kubevirt", Failed, "--infra-secret"),
        (
            |it| {
                infra(it).installations.as_mut().unwrap()[0].status =
                    parsed(json!({ "observedKubeVirtVersion": "v0.59.2" }))
            },
            "kubevirt",
            Failed,
            "v0.59.2",
        ),
        (unshared_disk, "kubevirt", Failed, "CDI"),
        (unshared_disk, "migration", Warning, "ReadWriteMany"),
        (|it| infra(it).services.as_mut().unwrap()[0].status = None, "load-balancer", Failed, "MetalLB"),
        (
            |it| {
                it.survey.inventory.clusters[0].spec.cluster_network.pods.cidr_blocks =
                    vec!["10.3.0.0/16".into()]
            },
            "ranges",
            Failed,
            "10.3.0.0/24",
        ),
        (|it| add_vm(it, "n"), "leftovers", Warning, "another management cluster"),
        (|it| it.everyone.as_mut().unwrap().kubevirt_machines.clear(), "leftovers", Warning, "running"),
        (|it| add_mirror(it, json!({})), "leftovers", Warning, "another management cluster"),
    ]);
}

#[test]
fn what_a_takeover_would_refuse_is_listed_with_its_setting() {
    assert_cases(&[
        (cross_namespaces, "rules", Failed, "--allow-cross-namespace"),
        (
            |it| {
                cross_namespaces(it);
                it.provider.deployment = Ok(Some(deployment("capkv:1", &["--allow-cross-namespace", "-v"])));
            },
            "rules",
            Passed,
            "",
        ),
        (
            |it| set_template(it, json!({ "metadata": { "namespace": "other" } })),
            "rules",
            Failed,
            "apart from",
        ),
        (|it| add_vm(it, "neighbour"), "rules", Failed, "same name"),
        (|it| _ = it.ssh_keys.insert(Key::new("n", "k"), Ok(false)), "rules", Failed, "checkStrategy"),
        (
            |it| it.survey.inventory.machines[0].spec.failure_domain = "a".into(),
            "rules",
            Failed,
            "spec.failureDomains",
        ),
        (
            |it| {
                it.survey.inventory.machines[0].spec.failure_domain = "a".into();
                it.survey.inventory.kubevirt_clusters[0].spec =
                    parsed(json!({ "failureDomains": [{ "name": "a" }] }));
            },
            "rules",
            Passed,
            "",
        ),
        (|it| add_mirror(it, json!({ "externalIPs": ["192.0.2.1"] })), "mirrors", Warning, "externalIPs"),
        (
            |it| it.ccms = Ok(vec![deployment("go", &["--cloud-config=f"])]),
            "mirrors",
            Failed,
            "--cluster-name=c",
        ),
        (
            |it| it.ccms = Ok(vec![deployment("go", &["--cloud-config=f", "--cluster-name", "\"c\""])]),
            "mirrors",
            Passed,
            "",
        ),
        (
            |it| {
                add_mirror(it, json!({}));
                let vmi = &mut it.survey.only_site().vmis.as_mut().unwrap()[0];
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
    let deliver: fn(&mut Facts) = |it| {
        let domains = json!([{ "name": "edge", "kubeStellar": { "destination": "edge" } }]);
        it.survey.inventory.kubevirt_clusters[0].spec = parsed(json!({ "failureDomains": domains }));
        (infra(it).has_instances, infra(it).installations) = (Ok(false), Ok(vec![]));
    };
    assert_cases(&[(deliver, "kubevirt", Passed, ""), (deliver, "ranges", NotChecked, "KubeStellar")]);
}

#[test]
fn what_could_not_be_seen_does_not_pass() {
    let lose_infra: fn(&mut Facts) =
        |it| _ = it.survey.sites.insert(here(), Err(Obstacle::Unreachable("down".into())));
    let blinded = ["kubevirt", "load-balancer", "ranges", "migration", "leftovers", "rules", "mirrors"];
    assert_cases(&blinded.map(|check| (lose_infra, check, NotChecked, "`credentials`")));
    assert_cases(&[
        (lose_infra, "credentials", Failed, "down"),
        (|it| it.scope = "other".into(), "scope", NotChecked, "-A"),
        (|it| it.has_cluster_api = false, "rules", NotChecked, "`cluster-api`"),
        (
            |it| it.provider.deployment = Ok(Some(deployment("capk-manager:1", &[]))),
            "rights",
            NotChecked,
            "not installed",
        ),
        (|it| it.provider.lacking = unread(), "rights", NotChecked, "no answer"),
        (|it| infra(it).installations = Ok(vec![]), "kubevirt", NotChecked, "version"),
        (|it| infra(it).services = unread(), "load-balancer", NotChecked, "judge by"),
        (|it| infra(it).nodes = unread(), "ranges", NotChecked, "Nodes"),
        (|it| it.survey.only_site().vmis = Ok(vec![]), "migration", NotChecked, "once the VM runs"),
        (|it| it.survey.only_site().has_every_vm = false, "leftovers", NotChecked, "list"),
        (
            |it| {
                add_mirror(it, json!({}));
                it.survey.lose_tenant();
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
    assert!(outcomes(&facts, "rules").iter().all(|it| *it == NotChecked));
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
        |it| annotate_cluster(it, annotation::INFRA_NAMESPACE, "other"),
        |it| label_mirror(it, label::CLUSTER_NAME, "kubernetes"),
        |it| {
            cross_namespaces(it);
            label_mirror(it, label::CLUSTER_NAME, "kubernetes");
        },
        |it| {
            annotate_cluster(it, annotation::TENANT_UID, "stale");
            label_mirror(it, label::TENANT_UID, "t");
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
    facts.everyone.as_mut().unwrap().kubevirt_clusters.push(object("other/c", json!({})));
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
        (|it| add_vm(it, "n"), Warning),
        (|it| add_vm(it, "other"), NotChecked),
        (|it| add_user_data(it, json!({ label::CLUSTER_NAMESPACE: "n" })), Warning),
        (|it| add_user_data(it, json!({})), NotChecked),
        (|it| add_mirror(it, json!({})), NotChecked),
        (
            |it| {
                add_mirror(it, json!({}));
                label_mirror(it, label::TENANT_UID, "t");
            },
            Warning,
        ),
        (
            |it| {
                let spec = json!({ "selector": { label::ROLE: "control-plane" } });
                let service = json!({ "metadata": { "labels": { label::CLUSTER_NAME: "d" } }, "spec": spec });
                it.survey.only_site().services = Ok(vec![object("n/d-lb", service)]);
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
