//! One API server: calls, errors, transport and kubeconfigs.

mod calls;
pub(crate) mod crypto;
mod error;
mod key;
pub mod kubeconfig;
mod patch;
mod request_metrics;
mod retry;
pub mod secret;
mod size_limit;
mod transport;

pub use calls::Client;
pub(crate) use calls::PAGE_SIZE;
pub use error::{Error, Result};
pub use key::{Key, Kind};
pub use patch::finalizers;
pub use request_metrics::Role;
