//! Serves one tenant of a fleet, through changes of its credentials and losses of its lease.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use capkv_runtime::client::Key;
use capkv_runtime::infra::leads_to;
use capkv_runtime::process::leader::Election;
use futures::channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::assignment::Assignment;
use super::state::Fleet;
use crate::run::tenant;

const RETRY_DELAY: Duration = Duration::from_secs(2);

/// What one session is to serve, as it changes.
type Assignments = watch::Receiver<Option<Assignment>>;

/// By Cluster.
pub struct Sessions {
    running: Mutex<HashMap<Key, watch::Sender<Option<Assignment>>>>,
    new: UnboundedSender<(Key, Assignments)>,
}

impl Sessions {
    /// Also returns the sessions that are to be [run], as they come.
    pub fn new() -> (Self, UnboundedReceiver<(Key, Assignments)>) {
        let (new, to_run) = mpsc::unbounded();
        (
            Self {
                running: Mutex::default(),
                new,
            },
            to_run,
        )
    }

    /// The session starts over only if its assignment differs.
    pub fn assign(&self, cluster: Key, assignment: Option<Assignment>) {
        let mut running = self.running.lock();
        let session = running.entry(cluster).or_insert_with_key(|cluster| {
            let (sender, receiver) = watch::channel(None);
            // This fails only at shutdown.
            let _ = self.new.unbounded_send((cluster.clone(), receiver));
            sender
        });
        let fingerprint = |assignment: &Assignment| assignment.fingerprint.clone();
        if session.borrow().as_ref().map(fingerprint) != assignment.as_ref().map(fingerprint) {
            session.send_replace(assignment);
        }
    }

    pub fn end(&self, cluster: &Key) {
        self.running.lock().remove(cluster);
    }
}

/// Rests while there is no assignment, and returns when the session has been ended.
pub async fn run(fleet: &Fleet<'_>, mut assignments: Assignments) {
    let mut election = None;
    loop {
        let assignment = assignments.borrow_and_update().clone();
        let work = async {
            match &assignment {
                Some(assignment) => keep_serving(fleet, assignment, &mut election).await,
                None => hand_back(&mut election).await,
            }
            std::future::pending().await
        };
        let changed = tokio::select! {
            () = work => Ok(()),
            changed = assignments.changed() => changed,
        };
        if changed.is_err() {
            return hand_back(&mut election).await;
        }
    }
}

async fn keep_serving(fleet: &Fleet<'_>, assignment: &Assignment, election: &mut Option<Arc<Election>>) {
    let mut last_error = String::new();
    loop {
        if let Err(error) = serve(fleet, assignment, election)
            .await
            .map_err(|error| format!("{error:#}"))
            && error != last_error
        {
            tracing::warn!(error, "cannot serve this tenant; retrying");
            last_error = error;
        }
        tokio::time::sleep(RETRY_DELAY).await;
    }
}

async fn serve(
    fleet: &Fleet<'_>,
    assignment: &Assignment,
    election: &mut Option<Arc<Election>>,
) -> anyhow::Result<()> {
    let tenant = &assignment.tenant;
    // After a move, the cluster in which every VM seems to be gone may simply be the wrong one.
    if let Some(expected) = &assignment.infra_identity {
        ensure!(
            leads_to(&tenant.home.client, expected).await?,
            "the credentials lead to another infra cluster than the one that has its VMs"
        );
    }
    *election = Some(tenant::election(tenant, fleet.flags)?);
    tenant::serve(tenant, election.clone(), fleet.flags, fleet.config, fleet.process).await
}

async fn hand_back(election: &mut Option<Arc<Election>>) {
    if let Some(election) = election.take() {
        tracing::info!("stopped");
        election.release().await;
    }
}
