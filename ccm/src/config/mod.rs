//! The cloud-config, and its reloading.

pub mod cloud_config;
mod keys;
