//! An infra cluster and namespace, as one object may use them.

use std::sync::Arc;

use capkv_api::names::KNOWN_BY_ACCOUNT;
use capkv_runtime::client::{Error, Key, Kind};
use capkv_runtime::controller::cache::{Cache, Health};
use capkv_runtime::controller::pass::Pass;

use super::connection::Connection;
use super::placement::Placement;
use crate::status::{Blocked, Reason, Verdict};

/// Where a read goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Cache,
    /// The API server.
    Live,
}

impl Source {
    pub fn is_live(self) -> bool {
        self == Self::Live
    }
}

pub struct InfraTarget {
    pub connection: Arc<Connection>,
    pub namespace: String,
    pub watches_all_namespaces: bool,
    pub secret: Option<Key>,
    pub refusal: Option<Verdict>,
}

impl InfraTarget {
    /// The namespace to watch, or `None` for all. Remote credentials are usually good for one only.
    pub fn scope(&self) -> Option<&str> {
        (!self.watches_all_namespaces).then_some(&self.namespace)
    }

    /// Call this only after [`require_synced`], so that a dead cluster does not hold up a worker.
    pub async fn placement(&self) -> Result<Placement, Blocked> {
        let uid = self.connection.uid().await.map_err(infra_unreachable)?;
        let client = &self.connection.client;
        let cluster = match (uid, &self.secret) {
            (Some(uid), _) => uid.into(),
            (None, Some(_)) => client.server().into(),
            // Seen from a Pod, every cluster has the same URL.
            (None, None) => {
                client.warn_of_missing(
                    "get namespaces",
                    "this cluster is known by the provider's account in it",
                );
                let account = self.connection.account_uid().await.map_err(infra_unreachable)?;
                account.map_or_else(
                    || client.server().into(),
                    |uid| format!("{KNOWN_BY_ACCOUNT}{uid}"),
                )
            }
        };
        Ok(Placement {
            cluster,
            namespace: self.namespace.clone(),
            secret: self.secret.clone(),
            refusal: self.refusal.clone(),
        })
    }
}

/// Passes a cache that is full, or one that may not list, since reads from that poll.
pub fn require_synced<K: Kind + PartialEq>(cache: &Cache<K>, pass: &Pass) -> Result<(), Blocked> {
    let cause = match cache.health_as_whole(pass) {
        Health::Synced => return Ok(()),
        Health::Loading => return Err(Blocked::Loading),
        Health::Failing(error) if error.is_forbidden() => return Ok(()),
        Health::Failing(error) if error.is_not_found() => {
            "they are not served; is KubeVirt installed?".into()
        }
        Health::Failing(error) => error.to_string(),
    };
    let message = format!("Cannot watch {} in the infra cluster: {cause}", K::plural(&()));
    Err(Blocked::UntilChange(Verdict::unknown(
        Reason::InfraClusterUnreachable,
        message,
    )))
}

pub fn infra_unreachable(error: Error) -> Blocked {
    let message = format!("Cannot read the infra cluster: {error}");
    Blocked::UntilRetry(Verdict::unknown(Reason::InfraClusterUnreachable, message))
}
