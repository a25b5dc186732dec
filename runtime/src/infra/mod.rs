//! Which infra cluster and namespace an object uses, and whether it may. The provider, a fleet's CCM and the
//! command all ask here.

mod connect;
mod grant;
mod locate;

pub use connect::{Credentials, connect, leads_to};
pub use grant::{Grant, is_invited, may_choose_backends, refusal};
pub use locate::{
    Location, Target, cluster_namespace, is_placed, locate_cluster, locate_domain, locate_machine,
    locate_recorded, named_secret, namespace, recorded_secret, secret,
};
