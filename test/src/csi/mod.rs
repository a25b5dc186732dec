//! What the tests of the CSI driver share.

mod client;
mod stage;
mod workload;

use std::path::PathBuf;

pub use client::{Csi, EXT4, MIB, SMALL, Use, Volume, Wanted, assert_refused};
pub use stage::{Driver, Site, Stage};
pub use workload::Workload;

/// A file of `CSI_SIDECAR_BIN`, if that is given.
pub fn sidecar(name: &str) -> Option<PathBuf> {
    Some(PathBuf::from(std::env::var_os("CSI_SIDECAR_BIN")?).join(name))
}

/// For `needs` in a list of tests.
pub fn lacks_sidecars() -> Option<&'static str> {
    sidecar("").is_none().then_some("needs CSI_SIDECAR_BIN")
}
