//! Metrics about machines.

use std::sync::LazyLock;

use capkv_api::machine::KubevirtMachine;
use capkv_runtime::telemetry::metrics::{Durations, GaugeGuard, Gauges};
use jiff::Timestamp;
use parking_lot::Mutex;

use crate::status::{Severity, Verdict};

static MACHINES: LazyLock<Gauges> = LazyLock::new(|| {
    Gauges::new(
        "machines",
        "KubevirtMachines, by the state and reason of their Ready condition",
    )
});
static PROVISIONING: LazyLock<Durations> = LazyLock::new(|| {
    Durations::long(
        "machine_provision_duration_seconds",
        "From a KubevirtMachine's creation until it is provisioned",
    )
});

/// A machine's place in the count.
#[derive(Default)]
pub struct MachineGauge(Mutex<Option<GaugeGuard>>);

impl MachineGauge {
    /// Without a verdict the machine is paused.
    pub fn set(&self, ready: Option<&Verdict>) {
        let state = ready.map_or("paused", |verdict| match verdict.severity {
            Severity::Good => "ready",
            Severity::Waiting => "waiting",
            Severity::Problem => "failing",
            Severity::Unknown => "unknown",
        });
        *self.0.lock() = Some(MACHINES.count(&[
            ("state", state),
            (
                "reason",
                ready.map_or("Paused", |verdict| verdict.reason.as_str()),
            ),
        ]));
    }
}

pub fn provisioned(machine: &KubevirtMachine, is_control_plane: bool) {
    let Some(created) = &machine.metadata.creation_timestamp else {
        return;
    };
    let role = (
        "role",
        if is_control_plane {
            "control-plane"
        } else {
            "worker"
        },
    );
    PROVISIONING.observe(
        &[role],
        Timestamp::now()
            .duration_since(created.0)
            .try_into()
            .unwrap_or_default(),
    );
}
