//! A cluster's add-ons: Deployments beside it, and a ClusterResourceSet for what runs in the tenant.

pub mod decide;
pub mod kinds;
mod manifests;
pub mod observe;
pub mod watches;
