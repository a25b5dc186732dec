//! Serves one tenant of a fleet, through changes of its credentials and losses of its lease.

use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use capkv_runtime::process::leader::Election;
use tokio::sync::watch;

use super::Fleet;
use super::assignment::Assignment;

const RETRY_DELAY: Duration = Duration::from_secs(2);

impl Fleet<'_> {
    /// Rests while there is no assignment, and ends when the sender has gone.
    pub(super) async fn session(&self, mut assignments: watch::Receiver<Option<Assignment>>) {
        let mut election = None;
        loop {
            let assignment = assignments.borrow_and_update().clone();
            let work = async {
                match &assignment {
                    Some(assignment) => self.keep_serving(assignment, &mut election).await,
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

    async fn keep_serving(&self, assignment: &Assignment, election: &mut Option<Arc<Election>>) {
        let mut last_error = String::new();
        loop {
            if let Err(error) = self.serve(assignment, election).await.map_err(|error| format!("{error:#}"))
                && error != last_error
            {
                tracing::warn!(error, "cannot serve this tenant; retrying");
                last_error = error;
            }
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }

    async fn serve(
        &self,
        Assignment { tenant, infra_identity, .. }: &Assignment,
        election: &mut Option<Arc<Election>>,
    ) -> anyhow::Result<()> {
        // After a move, the cluster in which every VM seems to be gone may simply be the wrong one.
        if let Some(expected) = infra_identity.as_deref().filter(|it| *it != tenant.home.client.server()) {
            ensure!(
                tenant.home.client.cluster_uid().await? == expected,
                "the credentials lead to another infra cluster than the one that has its VMs"
            );
        }
        *election = Some(tenant.election(self.flags)?);
        self.process.lead(election.clone(), tenant.control(self.flags, self.config, self.process)).await
    }
}

async fn hand_back(election: &mut Option<Arc<Election>>) {
    if let Some(election) = election.take() {
        tracing::info!("stopped");
        election.release().await;
    }
}
