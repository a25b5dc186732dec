//! The cloud controller manager.

mod backends;
pub mod fleet;
mod host_id;
mod limits;
mod load_balancer;
mod node;
mod settings;
mod traffic;

use capkv_lab::suite::Test;

pub fn tests() -> Vec<Test> {
    [
        backends::tests(),
        fleet::tests(),
        fleet::in_both_layouts(),
        host_id::tests(),
        limits::tests(),
        load_balancer::tests(),
        node::tests(),
        settings::tests(),
        traffic::tests(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
