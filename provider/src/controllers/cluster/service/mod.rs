//! The API Service, its endpoint and its backends.

pub mod backends;
pub mod endpoint;
pub mod ports;
mod routing;
pub mod template;
