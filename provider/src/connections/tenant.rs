//! A tenant cluster whose Nodes can be seen.

use std::sync::Arc;
use std::time::Duration;

use capkv_api::names;
use capkv_api::node::Node;
use capkv_runtime::client::{Error, Key, Result};
use capkv_runtime::controller::cache::Cache;
use capkv_runtime::controller::pass::Pass;

use super::connection::Connection;

/// A tenant that has stopped answering must not keep a worker.
pub const TENANT_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Tenant {
    pub connection: Arc<Connection>,
    pub nodes: Arc<Cache<Node>>,
}

/// The Node that has the provider ID of this machine.
pub fn node_of(pass: &Pass, nodes: &Cache<Node>, machine: &str) -> Option<Arc<Node>> {
    nodes
        .group(pass, &Key::new("", &names::provider_id(machine)))
        .pop()
}

pub async fn with_tenant_timeout<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    let answer = tokio::time::timeout(TENANT_TIMEOUT, call).await;
    answer.map_err(|_| Error::other("the tenant is slow to answer"))?
}
