//! The cloud controller manager.

pub mod fleet;
mod load_balancer;
mod node;
mod traffic;

use capkv_lab::suite::Test;

pub fn tests() -> Vec<Test> {
    [
        fleet::tests(),
        fleet::in_both_layouts(),
        load_balancer::tests(),
        node::tests(),
        traffic::tests(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
