//! What capkv relies on KubeVirt for. The same tests run against the stand-in, in `test/tests/integration`, and
//! against the real KubeVirt, in `test/tests/kubevirt`. Where the two disagree, the real one is right.
//!
//! A real VM is slow to start, so each test checks several things on few VMs.

mod admission;
mod case;
mod evictions;
mod failures;
mod lifecycle;
mod migrations;
mod run_strategies;
mod storage;

use anyhow::Result;
use serde_json::Value;

use crate::api::Api;
use crate::plane::Plane;
pub use crate::stand_in::kubevirt::steer::{Command, Ending};
use crate::suite::Test;
use case::Case;

/// The KubeVirt under test, and the few things that cannot be asked of both in the same way.
pub trait Subject: 'static {
    /// A host on which VMs can run, and which they can leave for another.
    const HOST: &str;

    fn plane() -> impl Future<Output = Result<&'static Plane>>;

    /// Waits until the guest of a ready VMI would heed a request to shut down.
    fn until_booted(api: &Api, vmi: &Value) -> impl Future<Output = Result<()>>;

    fn end_guest(api: &Api, vmi: &Value, ending: Ending) -> impl Future<Output = Result<()>>;

    fn virtctl(api: &Api, vm: &str, command: Command) -> impl Future<Output = Result<()>>;
}

pub fn tests<S: Subject>() -> Vec<Test> {
    macro_rules! list {
        ($($module:ident::$function:ident),+ $(,)?) => {
            vec![$(Test {
                name: concat!(module_path!(), "::", stringify!($module), "::", stringify!($function)),
                body: || Box::pin(Case::<S>::run(async |case| $module::$function(case).await)),
                lacks: None,
            }),+]
        };
    }
    list![
        admission::our_fixtures_are_accepted,
        admission::mistakes_are_refused,
        admission::unlisted_disks_come_last,
        evictions::a_vm_that_must_migrate_and_cannot_holds_up_a_drain,
        evictions::a_vm_that_need_not_migrate_is_evicted,
        failures::each_obstacle_to_a_start_is_named,
        failures::a_quota_holds_back_the_pod,
        failures::a_vmi_that_never_ran_is_followed_by_a_back_off,
        lifecycle::a_vm_starts_pauses_is_marked_and_stops,
        migrations::an_evacuation_hands_over_to_a_second_pod,
        migrations::a_third_migration_from_a_host_waits_its_turn,
        migrations::a_socket_is_plugged_in_by_the_next_migration,
        run_strategies::rerun_on_failure_reruns_only_after_a_crash,
        run_strategies::once_keeps_its_vmi_until_that_is_deleted,
        run_strategies::manual_starts_and_stops_only_on_request,
        run_strategies::a_change_to_manual_and_of_labels_spares_the_running_vmi,
        storage::a_disk_is_made_keeps_its_vm_on_its_host_and_goes_with_it,
    ]
}
