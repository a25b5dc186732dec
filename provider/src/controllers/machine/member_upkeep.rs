//! Performs what [`super::member`] decides.

use capkv_runtime::client::Result;
use serde_json::json;

use super::{Actor, member};
use crate::status::verdict::{Halt, Verdict};
use crate::vm::control_plane::{self, ControlPlane};

impl Actor<'_> {
    /// `None` for a worker.
    pub(super) async fn control_plane(&self) -> Result<Option<ControlPlane>> {
        match self.seen.cluster.as_deref() {
            _ if !member::is_member(self.seen) => Ok(None),
            Some(cluster) => control_plane::observe(self.context, self.pass, cluster, false).await.map(Some),
            None => Ok(Some(ControlPlane::default())),
        }
    }

    /// Returns whether it changed anything. A halt says why the VM could not be changed.
    pub(super) async fn protect_member(
        &self,
        control_plane: &ControlPlane,
    ) -> Result<std::result::Result<bool, Halt>> {
        if let Some(annotations) = member::record(self.seen, control_plane) {
            return self.patch(json!({ "metadata": { "annotations": annotations } })).await.map(|_| Ok(true));
        }
        let Some((vm, patch)) = self.seen.our_vm().zip(member::guard(self.seen)) else {
            return Ok(Ok(false));
        };
        let error = match self.access()?.vms.patch(self.pass, vm, patch).await {
            Ok(_) => return Ok(Ok(true)),
            Err(error) if error.is_conflict() => return Err(error),
            Err(error) => error,
        };
        let message = format!(
            "Cannot set the VM's runStrategy, which takes the right to patch virtualmachines. After a crash it would \
             start blank, and could answer on the API address while the provider is down: {error}"
        );
        let verdict = Verdict::problem("RestartNotPrevented", message);
        Ok(Err(if error.is_forbidden() { Halt::Watched(verdict) } else { Halt::Unwatched(verdict) }))
    }
}
