//! The check for what changes when capkv's CCM takes over from the Go one. No I/O.

use capkv_api::addresses::backend_ip;
use capkv_api::kubevirt::VirtualMachineInstance;
use capkv_api::meta::Meta;
use capkv_api::mirror::{FOLLOWED, asked_by, is_always_denied};
use capkv_api::names::{annotation, label};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Service;
use serde_json::json;

use super::facts::Facts;
use super::findings::{Findings, named};
use super::flags::flag;
use crate::read::kinds::Cluster;
use crate::read::survey::is_mirror;

pub fn check(facts: &Facts, findings: &mut Findings) {
    let survey = &facts.survey;
    cluster_names(facts, findings);
    facts.sees_cluster_api(findings);
    for cluster in &survey.inventory.clusters {
        let Some(home) = survey
            .inventory
            .infrastructure(cluster)
            .map(|infrastructure| survey.home(infrastructure))
        else {
            continue;
        };
        let Some((_, site, infra)) = facts.site(&home, findings) else {
            continue;
        };
        let services = findings
            .need(&site.services, "Services", &home)
            .into_iter()
            .flatten();
        let unadopted =
            services.filter(|service| is_mirror(service) && service.annotation(annotation::COPIED).is_none());
        let mirrors: Vec<_> = unadopted.filter(|mirror| is_of(cluster, *mirror)).collect();
        if mirrors.is_empty() {
            continue;
        }
        mirrors
            .iter()
            .for_each(|mirror| forbidden_settings(mirror, findings));
        held_back(facts, cluster, &mirrors, findings);
        let daemon_sets = findings.need(
            &infra.daemon_sets,
            "the load balancer's DaemonSet",
            home.cluster(),
        );
        daemon_sets
            .into_iter()
            .flatten()
            .for_each(|daemon_set| old_kube_vip(daemon_set, findings));
        let vmis = findings
            .need(&site.vmis, "VM instances", &home)
            .into_iter()
            .flatten();
        vmis.filter(|vmi| is_of(cluster, *vmi))
            .for_each(|vmi| unvouched_address(vmi, findings));
    }
}

fn is_of(cluster: &Cluster, object: &impl Meta) -> bool {
    object.label(label::CLUSTER_NAME) == Some(cluster.name())
}

fn cluster_names(facts: &Facts, findings: &mut Findings) {
    for ccm in findings
        .need(&facts.ccms, "the CCMs' Deployments", "")
        .into_iter()
        .flatten()
    {
        let stated = flag(ccm, "--cluster-name")
            .unwrap_or("kubernetes")
            .trim_matches(['"', '\'']);
        if let Some(cluster) = ccm.label(label::CLUSTER_NAME).filter(|label| *label != stated)
            && flag(ccm, "--cloud-config").is_some()
            // Kubernetes fills in such a variable.
            && !stated.contains("$(")
        {
            let message = format!("Its cluster name is {stated}, so capkv's CCM would find none of the VMs");
            findings.fail(named(ccm), message, format!("Give it --cluster-name={cluster}"));
        }
    }
}

/// Before 1.0 it follows a Service's Endpoints, which a mirror with no selector does not have.
fn old_kube_vip(daemon_set: &DaemonSet, findings: &mut Findings) {
    let pod = daemon_set.spec.iter().flat_map(|spec| &spec.template.spec);
    for container in pod.flat_map(|pod| &pod.containers) {
        let image = container.image.as_deref().unwrap_or_default();
        let name = image.rsplit('/').next().unwrap_or_default();
        let Some((_, tag)) = name
            .split_once(':')
            .filter(|(name, _)| name.starts_with("kube-vip"))
        else {
            continue;
        };
        let is_on = |name: &str| {
            container
                .env
                .iter()
                .flatten()
                .any(|set| set.name == name && set.value.as_deref() == Some("true"))
        };
        let is_old = tag.trim_start_matches('v').starts_with("0.");
        if is_on("svc_enable") && (is_on("enable_endpoints") || (is_old && !is_on("enable_endpointslices"))) {
            findings.warn(
                named(daemon_set),
                "This kube-vip reads Endpoints, so a mirror would lose its address with its selector",
                "Set loadBalancer.useSelector in each CCM's cloud-config, or have kube-vip read EndpointSlices",
            );
        }
    }
}

fn forbidden_settings(mirror: &Service, findings: &mut Findings) {
    let has_external_ips = mirror
        .spec
        .iter()
        .flat_map(|spec| &spec.external_ips)
        .any(|addresses| !addresses.is_empty());
    // MetalLB puts that one there itself.
    let is_copied = |key: &&str| is_always_denied(key) && !key.ends_with("/ip-allocated-from-pool");
    let keys = mirror
        .metadata
        .annotations
        .iter()
        .flatten()
        .map(|(key, _)| key.as_str())
        .filter(is_copied);
    let settings: Vec<_> = has_external_ips
        .then_some("externalIPs")
        .into_iter()
        .chain(keys)
        .collect();
    if !settings.is_empty() {
        findings.warn(
            named(mirror),
            format!("A tenant may not choose {}; each goes when the tenant next edits it", settings.join(", ")),
            "Use loadBalancerIP in place of externalIPs, and the cloud-config's infraAnnotations for annotations",
        );
    }
}

fn held_back(facts: &Facts, cluster: &Cluster, mirrors: &[&Service], findings: &mut Findings) {
    let tenant = match facts.survey.tenant(cluster) {
        Ok(tenant) => tenant,
        Err(obstacle) => return findings.not_checked(named(cluster), obstacle.cause(), obstacle.remedy()),
    };
    for service in findings
        .need(&tenant.services, "the tenant's Services", named(cluster))
        .into_iter()
        .flatten()
    {
        let Some(mirror) = mirrors.iter().find(|mirror| tenant.is_mirror_of(mirror, service)) else {
            continue;
        };
        let (wanted, present) = (json!(asked_by(service)), json!(mirror.spec));
        let fields = FOLLOWED
            .into_iter()
            .filter(|field| !wanted[field].is_null() && wanted[field] != present[field]);
        let annotations = service.metadata.annotations.iter().flatten();
        let annotations = annotations
            .filter(|(key, value)| !is_always_denied(key) && mirror.annotation(key) != Some(value));
        let differing: Vec<_> = fields.chain(annotations.map(|(key, _)| key.as_str())).collect();
        if !differing.is_empty() {
            findings.warn(
                named(*mirror),
                format!(
                    "It differs from the tenant's {} in {}, and stays so",
                    named(service),
                    differing.join(", ")
                ),
                "After the takeover, edit each of them in the tenant to have it applied",
            );
        }
    }
}

fn unvouched_address(vmi: &VirtualMachineInstance, findings: &mut Findings) {
    let address = |is_vouched| {
        [false, true]
            .into_iter()
            .find_map(|ipv6| backend_ip(vmi, None, ipv6, true, |_| is_vouched))
    };
    if let (None, Some(address)) = (address(false), address(true)) {
        findings.warn(
            named(vmi),
            format!("Only its guest agent reports {address}, so by default it would be no mirror's backend"),
            "List that network's range in the cloud-config's loadBalancer.backendCIDRs",
        );
    }
}
