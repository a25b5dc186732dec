//! The real binaries against real API servers, under the roles that we ship.

#[macro_use]
mod layout;

mod addresses;
mod autoscaler;
mod bootstrap;
mod capacity;
mod ccm;
mod cluster;
mod command;
mod command_credentials;
mod command_doctor;
mod command_line;
mod command_status;
mod contract;
mod crds;
mod deletion;
mod demo;
mod drill;
mod endpoint;
mod external_infra;
mod failure;
mod failure_domains;
mod faults;
mod fixtures;
mod fleet;
mod gitops;
mod guest_identity;
mod host_drain;
mod imports;
mod kubestellar;
mod kubevirt_causes;
mod limits;
mod live_migration;
mod load_balancer;
mod machine;
mod machine_safety;
mod manual;
mod member_drain;
mod members;
mod metrics;
mod node;
mod openshift;
mod process;
mod restore;
mod steering;
mod takeover;
mod telemetry;
mod traffic;

use capkv_lab::suite;

fn main() {
    suite::run(
        None,
        [
            addresses::in_both_layouts(),
            autoscaler::tests(),
            bootstrap::tests(),
            bootstrap::in_both_layouts(),
            capacity::tests(),
            capacity::in_both_layouts(),
            cluster::tests(),
            cluster::in_both_layouts(),
            command_credentials::tests(),
            command_doctor::tests(),
            command_line::tests(),
            command_status::tests(),
            command_status::in_both_layouts(),
            contract::tests(),
            crds::tests(),
            deletion::tests(),
            deletion::in_both_layouts(),
            demo::tests(),
            endpoint::tests(),
            endpoint::in_both_layouts(),
            external_infra::tests(),
            failure::in_both_layouts(),
            failure_domains::tests(),
            faults::tests(),
            fleet::tests(),
            fleet::in_both_layouts(),
            gitops::tests(),
            guest_identity::tests(),
            host_drain::tests(),
            host_drain::in_both_layouts(),
            imports::tests(),
            kubestellar::tests(),
            kubevirt_causes::tests(),
            kubevirt_causes::in_both_layouts(),
            limits::tests(),
            live_migration::tests(),
            load_balancer::tests(),
            machine::tests(),
            machine::in_both_layouts(),
            machine_safety::tests(),
            machine_safety::in_both_layouts(),
            manual::tests(),
            member_drain::tests(),
            member_drain::in_both_layouts(),
            members::tests(),
            members::in_both_layouts(),
            node::tests(),
            openshift::tests(),
            process::tests(),
            restore::tests(),
            restore::in_both_layouts(),
            steering::tests(),
            takeover::tests(),
            takeover::in_both_layouts(),
            telemetry::tests(),
            traffic::tests(),
        ],
    )
}
