//! The API Service, its endpoint and its backends.

pub mod backends;
pub mod endpoint;
mod routing;
pub mod template;
