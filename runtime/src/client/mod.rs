//! One API server: calls, errors, transport and kubeconfigs.

mod body;
mod calls;
pub(crate) mod crypto;
mod error;
mod key;
pub mod kubeconfig;
mod proxy;
mod query;
mod request_metrics;
mod retry;
mod rights;
pub mod secret;
mod short_watch;
mod size_limit;
mod throttle;
mod tls;
mod transport;
mod url;

pub use body::{Changes, NewObject, Patch, finalizers, selector};
pub use calls::Client;
pub(crate) use calls::PAGE_SIZE;
pub(crate) use error::is_too_large;
pub use error::{Error, Result};
pub use key::{Key, Kind};
pub use request_metrics::Role;
#[cfg(test)]
pub(crate) use size_limit::TooLarge;
