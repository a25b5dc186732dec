//! The real binaries against real API servers, under the roles that we ship.

mod ccm;
mod cluster;
mod crds;
mod demo;
mod external_infra;
mod fixtures;
mod load_balancer;
mod machine;
mod machine_safety;
mod node;
mod process;

use capkv_lab::suite;

fn main() {
    suite::run(
        None,
        [
            cluster::tests(),
            crds::tests(),
            demo::tests(),
            external_infra::tests(),
            load_balancer::tests(),
            machine::tests(),
            machine_safety::tests(),
            node::tests(),
            process::tests(),
        ],
    )
}
