//! The check for objects that the Go provider accepts and capkv does not. No I/O.

use capkv_api::capi::Reference;
use capkv_api::machine::CheckStrategy;
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, label};
use capkv_runtime::client::Kind;
use capkv_runtime::infra::refusal;
use serde_json::Value;

use super::facts::Facts;
use super::findings::{Findings, named};
use super::flags::is_on;
use crate::read::inventory::{InfraTarget, domain_location, recorded_namespace, template_namespace};
use crate::read::kinds::KubevirtMachine;
use crate::read::reader::Obstacle;

pub fn check(facts: &Facts, findings: &mut Findings) {
    let (survey, inventory) = (&facts.survey, &facts.survey.inventory);
    for cluster in &inventory.kubevirt_clusters {
        let domains = cluster
            .spec
            .failure_domains()
            .iter()
            .map(|domain| survey.place(&domain_location(cluster, domain)));
        domains
            .chain([survey.home(cluster)])
            .for_each(|place| crossing(facts, &named(cluster), cluster.ns(), &place, findings));
    }
    for machine in &inventory.kubevirt_machines {
        placement(facts, &named(machine), machine, findings);
    }
    for (template, machine) in findings
        .need(&facts.planned, "machine templates", "")
        .into_iter()
        .flatten()
    {
        placement(
            facts,
            &format!("KubevirtMachineTemplate {template}"),
            machine,
            findings,
        );
    }
    for (key, verdict) in &facts.ssh_keys {
        if findings.need(verdict, "the ssh check's key", format!("Secret {key}")) == Some(&false) {
            findings.fail(
                format!("Secret {key}"),
                "It has no unencrypted ECDSA or Ed25519 key, so the ssh check would pass no new machine",
                "Put one under its key `key`, or set virtualMachineBootstrapCheck.checkStrategy to none",
            );
        }
    }
    facts.sees_cluster_api(findings);
    for machine in &inventory.machines {
        let spec = &machine.spec;
        unknown_domain(
            facts,
            machine,
            &spec.cluster_name,
            (&spec.infrastructure_ref, &spec.failure_domain),
            findings,
        );
    }
    for pool in &inventory.pools {
        let spec = &pool.spec.template.spec;
        unknown_domain(
            facts,
            pool,
            &pool.spec.cluster_name,
            (&spec.infrastructure_ref, &spec.failure_domain),
            findings,
        );
    }
    for (cluster, tenant) in &survey.tenants {
        let subject = format!("Cluster {cluster}");
        match tenant {
            Err(obstacle @ Obstacle::Unusable(cause)) => findings.fail(subject, cause, obstacle.remedy()),
            Err(obstacle @ Obstacle::Unreadable(cause)) => {
                findings.not_checked(subject, cause, obstacle.remedy())
            }
            _ => {}
        }
    }
}

fn placement(facts: &Facts, subject: &str, machine: &KubevirtMachine, findings: &mut Findings) {
    let place = facts.survey.machine_place(machine);
    crossing(facts, subject, machine.ns(), &place, findings);
    apart_from_services(facts, subject, machine, &place, findings);
    namesake(facts, machine, &place, findings);
    lost_login(subject, machine, findings);
}

/// The Go provider adds the account `capk` to every guest, and some platforms give it their users' keys.
fn lost_login(subject: &str, machine: &KubevirtMachine, findings: &mut Findings) {
    let vm = Value::Object(machine.spec.vm_spec());
    let mut credentials = vm["template"]["spec"]["accessCredentials"]
        .as_array()
        .into_iter()
        .flatten();
    let is_for_capk = |entry: &Value| {
        let users = &entry["sshPublicKey"]["propagationMethod"]["qemuGuestAgent"]["users"];
        users
            .as_array()
            .is_some_and(|users| users.iter().any(|user| user == "capk"))
    };
    if machine.spec.check_strategy() == CheckStrategy::None && credentials.any(is_for_capk) {
        findings.warn(
            subject,
            "Its accessCredentials are for the user capk, whom a new VM does not get without the ssh check",
            "Add that user to the bootstrap template, or name one that the image has",
        );
    }
}

fn crossing(facts: &Facts, subject: &str, requester: &str, place: &InfraTarget, findings: &mut Findings) {
    let grant = facts.survey.grant(place.secret.as_ref());
    let is_foreign = place
        .secret
        .as_ref()
        .is_some_and(|secret| secret.namespace != requester);
    if facts
        .provider
        .deployment
        .iter()
        .flatten()
        .any(|deployment| is_on(deployment, "--allow-cross-namespace"))
    {
        return;
    }
    if place.secret.is_some() && grant.is_none() {
        if is_foreign {
            let message = "Its infra Secret is in another namespace, and could not be used";
            findings.not_checked(subject, message, "See the check `credentials`");
        }
    } else if let Some(remedy) = refusal(requester, &place.namespace, grant)
        && findings
            .need(
                &facts.provider.deployment,
                "the provider's --allow-cross-namespace",
                subject,
            )
            .is_some()
    {
        findings.fail(
            subject,
            format!("What it has is served, but nothing new is made in {place}"),
            remedy,
        );
    }
}

fn apart_from_services(
    facts: &Facts,
    subject: &str,
    machine: &KubevirtMachine,
    place: &InfraTarget,
    findings: &mut Findings,
) {
    let parent = facts
        .survey
        .inventory
        .parent(machine)
        .filter(|parent| parent.spec.wants_service());
    // The provider goes by the cluster's record, and writes none on a cluster that another manages.
    let parent = parent.filter(|parent| {
        parent.annotation(annotation::MANAGED_BY).is_none() || recorded_namespace(*parent).is_some()
    });
    if let Some(home) = parent
        .map(|parent| facts.survey.home(parent))
        .filter(|home| home.secret == place.secret)
        && let Some(stated) = template_namespace(machine)
        && !home.namespace.is_empty()
        && stated != home.namespace
    {
        findings.fail(
            subject,
            format!(
                "No new VM is made in {stated}, apart from the cluster's Services in {}",
                home.namespace
            ),
            format!(
                "Use a template whose virtualMachineTemplate.metadata.namespace is {}, or empty",
                home.namespace
            ),
        );
    }
}

fn namesake(facts: &Facts, machine: &KubevirtMachine, place: &InfraTarget, findings: &mut Findings) {
    let Some(name) = facts.survey.inventory.cluster_name(machine) else {
        return;
    };
    let Some((_, site, _)) = facts.site(place, findings) else {
        return;
    };
    let Some(vms) = findings.need(&site.vms, "VMs", place) else {
        return;
    };
    let owners = vms
        .iter()
        .filter(|vm| vm.label(label::CLUSTER_NAME) == Some(name));
    if let Some(other) = owners
        .filter_map(|vm| vm.label(label::MACHINE_NAMESPACE))
        .find(|namespace| *namespace != machine.ns())
    {
        findings.fail(
            format!("Cluster {}/{name}", machine.ns()),
            format!("No new VM is made in {place}, which has VMs of a cluster of the same name from {other}"),
            "Move one of the two to another infra namespace; no setting allows this",
        );
    } else if !site.has_every_vm {
        let message = "VMs may not be listed there, so clusters of one name would not show";
        findings.not_checked(place, message, "Let its credentials list virtualmachines");
    }
}

fn unknown_domain(
    facts: &Facts,
    object: &impl Kind,
    cluster: &str,
    (infrastructure, name): (&Reference, &str),
    findings: &mut Findings,
) {
    if let Some(parent) = facts.survey.inventory.infrastructure_of(object.ns(), cluster)
        && infrastructure.kind.starts_with("KubevirtMachine")
        && !name.is_empty()
        && parent.domain(name).is_none()
    {
        if parent.annotation(annotation::MANAGED_BY).is_some() {
            let remedy = format!("See that {} has {name} in status.failureDomains", named(parent));
            return findings.not_checked(
                named(object),
                "Another controller publishes its cluster's domains",
                remedy,
            );
        }
        findings.fail(
            named(object),
            format!(
                "No new VM is made in failure domain {name}, which {} does not list",
                named(parent)
            ),
            "Remove failureDomain or, once capkv is installed, add that name to spec.failureDomains",
        );
    }
}
