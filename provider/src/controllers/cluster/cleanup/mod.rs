//! What a deleted cluster leaves: extra resources, mirrors and CSI volumes.

pub mod decide;
pub mod mirrors;
pub mod observe;
pub mod volumes;
