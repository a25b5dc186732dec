//! The status that a tenant's Service takes from its mirror. No I/O.

use k8s_openapi::api::core::v1::{LoadBalancerStatus, Service, ServiceStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use super::lifecycle::ingress;
use crate::config::cloud_config::LoadBalancer;

/// Begins the message of a copied condition, and so tells it from the tenant's own.
const COPIED: &str = "In the infra cluster: ";

/// The patch that the Service's status needs, if any. With no mirror it takes back all that was given.
pub fn change(service: &Service, mirror: Option<&Service>, config: &LoadBalancer) -> Option<ServiceStatus> {
    let mut addresses = mirror.map(ingress).unwrap_or_default();
    if let Some(mode) = config.ip_mode {
        for entry in addresses.iter_mut().filter(|entry| entry.ip.is_some()) {
            entry.ip_mode = Some(<&str>::from(mode).into());
        }
    }
    let stored = conditions(service);
    let mut wanted: Vec<_> = stored
        .iter()
        .filter(|own| !own.message.starts_with(COPIED))
        .cloned()
        .collect();
    for condition in mirror
        .filter(|_| config.copy_conditions)
        .map_or(&[][..], conditions)
    {
        if wanted.iter().all(|own| own.type_ != condition.type_) {
            let message = format!("{COPIED}{}", condition.message);
            wanted.push(Condition {
                message,
                observed_generation: None,
                ..condition.clone()
            });
        }
    }
    let conditions = (wanted != stored).then_some(wanted);
    (addresses != ingress(service) || conditions.is_some()).then_some(ServiceStatus {
        load_balancer: Some(LoadBalancerStatus {
            ingress: Some(addresses),
        }),
        conditions,
    })
}

fn conditions(service: &Service) -> &[Condition] {
    service
        .status
        .as_ref()
        .and_then(|status| status.conditions.as_deref())
        .unwrap_or_default()
}
