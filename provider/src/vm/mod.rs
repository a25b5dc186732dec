//! What every controller needs to know of a machine's VM.

pub mod boot_disk;
pub mod capacity;
pub mod control_plane;
pub mod facts;
pub mod failure_domain;
pub mod hostname;
pub mod image_cache;
pub mod kubestellar;
pub mod look_up;
pub mod member;
pub mod migration;
pub mod movable;
pub mod network_config;
pub mod network_policy;
pub mod readiness;
pub mod size;
pub mod spec;
pub mod version;
