//! The fields of Cluster API's IPAM kinds that the provider reads.

use serde::Deserialize;

use crate::capi::Reference;
use crate::condition::Condition;
use crate::meta::Present;

resource! {
    IPAddressClaim(Present, ClaimStatus) in "ipam.cluster.x-k8s.io", "v1beta2", "ipaddressclaims"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimStatus {
    pub address_ref: Reference,
    pub conditions: Vec<Condition>,
}

resource! {
    IPAddress(AddressSpec) in "ipam.cluster.x-k8s.io", "v1beta2", "ipaddresses"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AddressSpec {
    pub address: String,
    pub prefix: u8,
    pub gateway: String,
}
