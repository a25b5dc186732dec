//! In place of MetalLB, in the light lab: gives each LoadBalancer Service an address, the one it asks for if it does.

use anyhow::Result;
use serde_json::json;

use super::{Task, control, itself};
use crate::api::Api;
use crate::kinds::SERVICE;
use crate::network;

/// A Service with this annotation gets no address, so that a test can give one, or none.
pub const MANUAL: &str = "lab/manual-address";

/// A Service with this one gets only a hostname, as on AWS.
const AWS_TYPE: &str = "service.beta.kubernetes.io/aws-load-balancer-type";

pub fn start(api: &Api) -> Task {
    control("addresses", api, &[(SERVICE, itself)], assign)
}

async fn assign(api: Api, name: String) -> Result<()> {
    if let Some(service) = api.find(SERVICE, &name).await?
        && service["spec"]["type"] == "LoadBalancer"
        && service["status"]["loadBalancer"]["ingress"].is_null()
        && service["metadata"]["annotations"][MANUAL].is_null()
    {
        let asked = service["spec"]["loadBalancerIP"].as_str().map(Into::into);
        let ip: String = asked.unwrap_or_else(|| network::next_load_balancer_address().to_string());
        let ingress = match service["metadata"]["annotations"].get(AWS_TYPE) {
            Some(_) => json!({ "hostname": format!("{}.elb.test", ip.replace('.', "-")) }),
            None => json!({ "ip": ip }),
        };
        api.patch_status(
            SERVICE,
            &name,
            json!({ "loadBalancer": { "ingress": [ingress] } }),
        )
        .await?;
    }
    Ok(())
}
