//! What both controllers share: their life as processes, their limits, and what they survive.

mod alert_rules;
mod connections;
mod faults;
mod limits;
mod memory;
mod monitoring;
mod neighbours;
mod process;
mod telemetry;

use capkv_lab::suite::Test;

pub fn tests() -> Vec<Test> {
    [
        alert_rules::tests(),
        connections::tests(),
        faults::tests(),
        limits::tests(),
        memory::tests(),
        monitoring::tests(),
        neighbours::tests(),
        process::tests(),
        telemetry::tests(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
