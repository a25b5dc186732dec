//! One controller for each reconciled kind.

pub mod cluster;
pub mod infra_secret;
pub mod machine;
pub mod remediation;
pub mod template;
