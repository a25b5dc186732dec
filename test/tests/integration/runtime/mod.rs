//! What both controllers share: their life as processes, their limits, and what they survive.

mod connections;
mod faults;
mod limits;
mod memory;
mod neighbours;
mod process;
mod telemetry;

use capkv_lab::suite::Test;

pub fn tests() -> Vec<Test> {
    [
        connections::tests(),
        faults::tests(),
        limits::tests(),
        memory::tests(),
        neighbours::tests(),
        process::tests(),
        telemetry::tests(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
