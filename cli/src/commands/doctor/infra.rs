//! Checks that the infra clusters can be used. No I/O.

use capkv_api::meta::Meta;
use capkv_api::names::annotation;
use capkv_runtime::client::Kind;

use super::facts::{Facts, Infra, active};
use super::findings::{Findings, named};
use crate::read::inventory::{InfraTarget, domain_location};
use crate::read::kinds::KubevirtMachine;
use crate::read::reader::{Obstacle, known};
use crate::read::rights::{self, Right};

const OLDEST_KUBEVIRT_MAJOR: u32 = 1;

pub fn credentials(facts: &Facts, findings: &mut Findings) {
    let survey = &facts.survey;
    if survey.sites.is_empty() {
        findings.not_checked("", "No infra cluster is known", "See the check `kubevirt`");
    }
    for (place, site) in &survey.sites {
        let subject = place
            .secret
            .as_ref()
            .map_or_else(|| place.cluster(), |secret| format!("Secret {secret}"));
        match (site, facts.namespaces.get(place)) {
            (Err(obstacle @ Obstacle::Unreadable(_)), _) => {
                findings.not_checked(subject, obstacle.cause(), obstacle.remedy());
            }
            (Err(obstacle), _) => findings.fail(subject, obstacle.cause(), obstacle.remedy()),
            (Ok(_), namespace) => {
                let lacking = namespace
                    .and_then(|namespace| findings.need(&namespace.lacking, "their own rights", &subject));
                missing_rights(
                    facts,
                    &subject,
                    place,
                    lacking.map_or(&[], Vec::as_slice),
                    findings,
                );
            }
        }
    }
    for cluster in &survey.inventory.kubevirt_clusters {
        misdirected(facts, cluster, &survey.home(cluster), findings);
    }
    for machine in &survey.inventory.kubevirt_machines {
        misdirected(facts, machine, &survey.machine_place(machine), findings);
    }
}

fn missing_rights(
    facts: &Facts,
    subject: &str,
    place: &InfraTarget,
    lacking: &[Right],
    findings: &mut Findings,
) {
    let namespace = &place.namespace;
    let message = format!(
        "In namespace {namespace} it may not {}",
        rights::describe(lacking)
    );
    let proviso = if facts.provider.is_foreign() {
        ", once no Go program uses it"
    } else {
        ""
    };
    let remedy = format!(
        "Give its account the rules of config/infra. For capk-service-account, run `capkv apply credentials \
         -n {namespace}` in the infra cluster{proviso}"
    );
    if lacking.iter().any(is_essential) {
        findings.fail(subject, message, remedy);
    } else if !lacking.is_empty() {
        findings.warn(
            subject,
            format!("{message}. capkv works without, but does less, or is slower"),
            remedy,
        );
    }
}

fn is_essential(right: &Right) -> bool {
    matches!(
        (right.resource.as_str(), right.verb.as_str()),
        (
            "virtualmachines" | "secrets" | "services",
            "get" | "create" | "delete"
        ) | ("virtualmachineinstances", "get")
    )
}

fn misdirected(facts: &Facts, object: &impl Kind, place: &InfraTarget, findings: &mut Findings) {
    if let Some(other) = facts
        .survey
        .site(place)
        .ok()
        .and_then(|site| site.other_cluster(object))
    {
        findings.fail(
            named(object),
            format!(
                "It was made in infra cluster {other}, which is not {}",
                place.cluster()
            ),
            format!(
                "Point infraClusterSecretRef at the former or, if they are one, remove the annotation {}",
                annotation::INFRA_CLUSTER
            ),
        );
    }
}

pub fn kubevirt(facts: &Facts, findings: &mut Findings) {
    let survey = &facts.survey;
    if survey.sites.is_empty() {
        let remedy =
            "Install KubeVirt or, if it runs in another cluster, name that one's Secret with --infra-secret";
        return findings.fail(
            "",
            "KubeVirt is not installed here, and no cluster names another place",
            remedy,
        );
    }
    for (place, _, infra) in facts.sites(findings) {
        if is_only_a_home(facts, place) {
            continue;
        }
        let (subject, runs_vms) = (place.cluster(), !survey.only_delivers(place));
        let kinds = [Some(&infra.has_vms), runs_vms.then_some(&infra.has_instances)];
        if kinds
            .into_iter()
            .flatten()
            .any(|kind| findings.need(kind, "its kinds", &subject) == Some(&false))
        {
            let remedy = if runs_vms {
                "Install KubeVirt there"
            } else {
                "Install the VirtualMachine CRD there"
            };
            findings.fail(subject, "kubevirt.io/v1 is not served", remedy);
            continue;
        }
        if !runs_vms {
            continue;
        }
        kubevirt_runs(infra, &subject, findings);
        let mut machines = survey.inventory.kubevirt_machines.iter();
        if let Some(machine) =
            machines.find(|machine| survey.machine_place(machine) == *place && has_data_volumes(machine))
            && findings.need(&infra.has_cdi, "its kinds", &subject) == Some(&false)
        {
            let message = format!(
                "CDI is not installed, and KubevirtMachine {} has DataVolumes",
                machine.name()
            );
            findings.fail(&subject, message, "Install CDI there");
        }
        let Some(installations) = findings.need(&infra.installations, "KubeVirt's version", &subject) else {
            continue;
        };
        let version = active(installations)
            .and_then(|installation| installation.status.as_ref())
            .map(|status| &status.observed_kube_virt_version);
        match version.and_then(|version| {
            Some((
                version,
                version
                    .trim_start_matches('v')
                    .split('.')
                    .next()?
                    .parse::<u32>()
                    .ok()?,
            ))
        }) {
            Some((version, major)) if major < OLDEST_KUBEVIRT_MAJOR => {
                findings.fail(
                    subject,
                    format!("KubeVirt is {version}"),
                    "Upgrade it to 1.0 or later",
                );
            }
            Some(_) => {}
            None => findings.not_checked(
                subject,
                "KubeVirt's kinds are served, but no KubeVirt object gives a version",
                "Run `kubectl get kubevirts -A` there, and see that one is Deployed",
            ),
        }
    }
}

fn kubevirt_runs(infra: &Infra, subject: &str, findings: &mut Findings) {
    const REMEDY: &str =
        "Find out why KubeVirt's Pods are not ready, starting with `kubectl get pods -A -l kubevirt.io`";
    match &infra.has_virt_api {
        Err(error) if error.is_unavailable() => {
            findings.fail(
                subject,
                "virt-api does not answer, so no VM can be made or deleted",
                REMEDY,
            );
        }
        answer => _ = findings.need(answer, "virt-api's kinds", subject),
    }
    let components = findings.need(&infra.components, "KubeVirt's Deployments and DaemonSet", subject);
    for dead in components
        .into_iter()
        .flatten()
        .filter(|component| !component.is_available)
    {
        findings.fail(subject, format!("{} has no available Pod", dead.key), REMEDY);
    }
    let conditions = active(known(&infra.installations))
        .into_iter()
        .flat_map(|installation| &installation.status);
    if let Some(cause) = conditions
        .flat_map(|status| &status.conditions)
        .find(|condition| condition.kind == "Available" && !condition.is_true())
    {
        let message = format!(
            "KubeVirt reports that it is not available: {}: {}",
            cause.reason, cause.message
        );
        // It also says so when it merely lacks one Pod of several.
        if components.is_some_and(|all| all.iter().all(|component| component.is_available)) {
            findings.warn(subject, message, REMEDY)
        } else {
            findings.fail(subject, message, REMEDY)
        }
    }
}

/// Whether clusters have their home there, and all of them have their VMs elsewhere.
fn is_only_a_home(facts: &Facts, place: &InfraTarget) -> bool {
    let (survey, inventory) = (&facts.survey, &facts.survey.inventory);
    let planned = known(&facts.planned).iter().map(|(_, machine)| machine);
    let machines = inventory.kubevirt_machines.iter().chain(planned);
    let mut uses: Vec<_> = machines
        .map(|machine| (inventory.parent(machine), survey.machine_place(machine)))
        .collect();
    for cluster in &inventory.kubevirt_clusters {
        let domains = cluster.spec.failure_domains().iter();
        uses.extend(domains.map(|domain| (Some(cluster), survey.place(&domain_location(cluster, domain)))));
    }
    let mut residents = inventory
        .kubevirt_clusters
        .iter()
        .filter(|cluster| survey.home(cluster) == *place)
        .peekable();
    residents.peek().is_some()
        && uses.iter().all(|(_, used)| used != place)
        && residents.all(|cluster| uses.iter().any(|(user, _)| *user == Some(cluster)))
}

fn has_data_volumes(machine: &KubevirtMachine) -> bool {
    !super::migration::disk_templates(machine).is_empty()
}
