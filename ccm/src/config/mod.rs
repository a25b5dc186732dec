//! The cloud-config, and its reloading.

pub mod cloud_config;
pub mod files;
mod keys;
