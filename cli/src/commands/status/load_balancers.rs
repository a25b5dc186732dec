//! The branches from a tenant's Services to their mirrors and backends. No I/O.

use std::collections::BTreeMap;

use capkv_api::meta::Meta;
use capkv_api::names::{annotation, finalizer, label};
use capkv_runtime::client::Key;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;

use super::line::{Line, State};
use crate::read::kinds::{Cluster, KubevirtCluster};
use crate::read::reader::{Obstacle, known};
use crate::read::survey::{InfraSnapshot, Survey, TenantSnapshot, ingress, is_mirror};

pub fn tenant(survey: &Survey, cluster: &Cluster, object: &KubevirtCluster) -> Line {
    let line = Line::new("Tenant", cluster.name());
    let home = survey.site(&survey.home(object));
    let line = match survey.tenant(cluster) {
        Ok(tenant) => match (&tenant.nodes, &tenant.services) {
            (Ok(_), Ok(services)) => {
                let services = services
                    .iter()
                    .filter_map(|exposed| service(exposed, tenant, &home));
                return line.showing([&tenant.server]).above(services);
            }
            (Err(error), _) | (_, Err(error)) => line
                .unknown("Unreadable", error)
                .next("Check the rights of the tenant's kubeconfig"),
        },
        Err(missing @ Obstacle::Missing(_)) => line
            .not_ready("NoKubeconfig", missing.cause())
            .next("Wait for the control-plane provider, which makes it once there is an endpoint"),
        Err(obstacle) => line.behind(&obstacle),
    };
    // Mirrors go on serving while their tenant is out of reach.
    let Ok(site) = home else { return line };
    let is_ours = |service: &&Service| match service.label(label::TENANT_UID) {
        Some(stamp) => object.annotation(annotation::TENANT_UID) == Some(stamp),
        None => is_mirror(service) && service.label(label::CLUSTER_NAME) == Some(cluster.name()),
    };
    line.above(known(&site.services).iter().filter(is_ours).map(|service| {
        let source = [label::TENANT_SERVICE_NAMESPACE, label::TENANT_SERVICE_NAME]
            .map(|key| service.label(key).unwrap_or("?"));
        mirror(service, site).showing([format!("for {}", source.join("/"))])
    }))
}

/// `None` for a Service that is another implementation's.
fn service(
    service: &Service,
    tenant: &TenantSnapshot,
    home: &Result<&InfraSnapshot, Obstacle>,
) -> Option<Line> {
    let spec = service.spec.as_ref()?;
    if spec.load_balancer_class.is_some() && !service.has_finalizer(finalizer::CLASSED_LOAD_BALANCER) {
        return None;
    }
    let unseen = Line::new("Mirror", "?");
    let mirror = match home.as_ref().map(|site| (site, &site.services)) {
        Ok((site, Ok(all))) => all
            .iter()
            .find(|infra_service| tenant.is_mirror_of(infra_service, service))
            .map(|infra_service| mirror(infra_service, site)),
        Ok((_, Err(error))) => Some(unseen.unreadable(error)),
        Err(obstacle) => Some(unseen.behind(obstacle)),
    };
    let addresses = ingress(service);
    let line = Line::new("Service", Key::of(service)).showing(&addresses);
    let warning = tenant
        .warnings
        .iter()
        .rfind(|event| event.involved_object.uid == service.metadata.uid);
    let warning = warning
        .filter(|_| addresses.is_empty())
        .and_then(|event| event.message.as_deref())
        .unwrap_or_default();
    let ask_the_ccm = "Check that this cluster's CCM runs, and read the Service's Events";
    let line = match mirror.as_ref().map(|line| line.state) {
        None if !addresses.is_empty() => {
            line.saying("It has no mirror, so its address is not from capkv, or is stale")
        }
        None => line.not_ready("NoMirror", warning).next(ask_the_ccm),
        Some(State::NotReady) => line.not_ready("MirrorNotReady", warning),
        Some(_) if addresses.is_empty() => line.not_ready("NoAddress", warning).next(ask_the_ccm),
        Some(_) => line,
    };
    Some(line.above(mirror))
}

fn mirror(mirror: &Service, site: &InfraSnapshot) -> Line {
    let addresses = ingress(mirror);
    let line = Line::new("Mirror", Key::of(mirror)).showing(&addresses);
    let slices = known(&site.slices)
        .iter()
        .filter(|slice| slice.label(label::SLICE_SERVICE) == Some(mirror.name()));
    let backends = backends(slices, site);
    let line = match &site.slices {
        _ if addresses.is_empty() => line
            .not_ready("NoAddress", "The infra cluster has given it no address")
            .next("Check the infra cluster's load-balancer implementation, and its address pools"),
        Err(error) => line.unreadable(format!("Cannot read its backends: {error}")),
        Ok(_) if backends.iter().all(|backend| backend.state != State::Ready) => {
            line.not_ready("NoBackends", "No VM takes its traffic").next(
                "It needs a ready Node, with a ready Pod if the traffic policy is Local. Off the pod network, \
                 set loadBalancer.backendCIDRs",
            )
        }
        Ok(_) => line,
    };
    line.above(backends)
}

fn backends<'a>(slices: impl Iterator<Item = &'a EndpointSlice>, site: &InfraSnapshot) -> Vec<Line> {
    let mut by_address = BTreeMap::new();
    for endpoint in slices.flat_map(|slice| slice.endpoints.iter()) {
        let Some(address) = endpoint.addresses.first() else {
            continue;
        };
        let vmi = known(&site.vmis).iter().find(|vmi| {
            let mut interfaces = vmi
                .status
                .iter()
                .flat_map(|status| &status.interfaces)
                .filter(|interface| !interface.name.is_empty());
            interfaces
                .any(|interface| interface.ip_address == *address || interface.ip_addresses.contains(address))
        });
        let line = Line::new("Backend", address).showing(vmi.map(|vmi| format!("VM {}", vmi.name())));
        let is_ready = endpoint
            .conditions
            .as_ref()
            .and_then(|conditions| conditions.ready)
            != Some(false);
        by_address.insert(address, if is_ready { line } else { line.not_ready("", "") });
    }
    by_address.into_values().collect()
}
