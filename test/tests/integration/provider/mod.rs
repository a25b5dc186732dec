//! The provider.

mod addons;
mod addresses;
pub mod autoscaler;
mod bootstrap;
mod capacity;
mod cluster;
mod crds;
mod deletion;
mod endpoint;
mod external_infra;
mod failure;
pub mod failure_domains;
mod guest_identity;
mod host_drain;
mod image_cache;
mod isolation;
mod kubestellar;
mod kubevirt_causes;
mod live_migration;
mod machine;
mod machine_safety;
mod member_drain;
mod members;
mod platforms;
mod restore;
mod takeover;
mod upgrades;

use capkv_lab::suite::Test;

pub fn tests() -> Vec<Test> {
    [
        addons::in_both_layouts(),
        addresses::in_both_layouts(),
        autoscaler::tests(),
        bootstrap::tests(),
        bootstrap::in_both_layouts(),
        capacity::tests(),
        capacity::in_both_layouts(),
        cluster::tests(),
        cluster::in_both_layouts(),
        crds::tests(),
        platforms::tests(),
        deletion::tests(),
        deletion::in_both_layouts(),
        endpoint::tests(),
        endpoint::in_both_layouts(),
        external_infra::tests(),
        failure::in_both_layouts(),
        failure_domains::tests(),
        guest_identity::tests(),
        host_drain::tests(),
        host_drain::in_both_layouts(),
        image_cache::in_both_layouts(),
        isolation::tests(),
        isolation::in_both_layouts(),
        kubestellar::tests(),
        kubevirt_causes::tests(),
        kubevirt_causes::in_both_layouts(),
        live_migration::tests(),
        machine::tests(),
        machine::in_both_layouts(),
        machine_safety::tests(),
        machine_safety::in_both_layouts(),
        member_drain::tests(),
        member_drain::in_both_layouts(),
        members::tests(),
        members::in_both_layouts(),
        restore::tests(),
        restore::in_both_layouts(),
        takeover::tests(),
        takeover::in_both_layouts(),
        upgrades::tests(),
        upgrades::in_both_layouts(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
