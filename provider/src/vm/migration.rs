//! The name and the state of a live migration that the provider starts. No I/O.

use capkv_api::kubevirt::{Condition, VirtualMachineInstance, VirtualMachineInstanceMigration};
use capkv_api::meta::Meta;
use capkv_runtime::client::Key;
use capkv_runtime::digest;

/// How long one may take, unless the cluster says otherwise.
pub const TIMEOUT_SECONDS: u32 = 900;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Migration {
    Unseen,
    Absent,
    /// KubeVirt runs only a few at once.
    Queued,
    /// A quota refuses the Pod that the VM would move to.
    OverQuota,
    UnderWay,
    Failed,
}

impl Migration {
    pub fn of(migration: &VirtualMachineInstanceMigration) -> Self {
        let status = migration.status.clone().unwrap_or_default();
        let is_refusal = |condition: &Condition| {
            condition.kind == "migrationRejectedByResourceQuota" && condition.is_true()
        };
        match status.phase.as_str() {
            _ if migration.is_deleting() => Self::Failed,
            "Failed" => Self::Failed,
            "" | "Pending" if status.conditions.iter().any(is_refusal) => Self::OverQuota,
            "" | "Pending" => Self::Queued,
            _ => Self::UnderWay,
        }
    }
}

/// The name derives from the occasion, so that exactly one migration is made for each.
pub fn key(vmi: &VirtualMachineInstance, occasion: [&str; 2]) -> Key {
    let suffix = digest::hex(&occasion.map(str::as_bytes), 10);
    Key::new(
        vmi.ns(),
        &format!("{:.50}-{suffix}", vmi.name().replace('.', "-")),
    )
}
