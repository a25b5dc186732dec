//! Metrics about machines.

use std::sync::LazyLock;

use capkv_api::machine::KubevirtMachine;
use capkv_runtime::telemetry::metrics::{Durations, GaugeGuard, Gauges};
use jiff::Timestamp;
use parking_lot::Mutex;

use crate::status::verdict::{Tone, Verdict};

static MACHINES: LazyLock<Gauges> = LazyLock::new(|| {
    Gauges::new("machines", "KubevirtMachines, by the state and reason of their Ready condition")
});
static PROVISIONING: LazyLock<Durations> = LazyLock::new(|| {
    Durations::long(
        "machine_provision_duration_seconds",
        "From a KubevirtMachine's creation until it is provisioned",
    )
});

/// A machine's place in the count.
#[derive(Default)]
pub struct Tally(Mutex<Option<GaugeGuard>>);

impl Tally {
    /// Without a verdict the machine is paused.
    pub fn set(&self, ready: Option<&Verdict>) {
        let state = ready.map_or("paused", |verdict| match verdict.tone {
            Tone::Good => "ready",
            Tone::Waiting => "waiting",
            Tone::Problem => "failing",
            Tone::Unknown => "unknown",
        });
        *self.0.lock() =
            Some(MACHINES.count(&[("state", state), ("reason", ready.map_or("Paused", |it| it.reason))]));
    }
}

pub fn provisioned(machine: &KubevirtMachine, is_control_plane: bool) {
    let Some(created) = &machine.metadata.creation_timestamp else { return };
    let role = ("role", if is_control_plane { "control-plane" } else { "worker" });
    PROVISIONING.observe(&[role], Timestamp::now().duration_since(created.0).try_into().unwrap_or_default());
}
