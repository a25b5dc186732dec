//! The one way in which the provider restarts a member of a control plane.

use capkv_api::capi::Cluster;
use capkv_api::kubevirt::VirtualMachineInstance;
use capkv_api::meta::Meta;
use capkv_runtime::client::{Client, Error, Key, Result};
use capkv_runtime::controller::pass::Pass;
use kube::api::DeleteParams;

use crate::context::Context;

/// Looks at the other members once more, live and with no other restart under way, so that two passes cannot
/// each count on the other's member.
pub async fn restart_member(
    context: &Context<'_>,
    pass: &Pass,
    cluster: &Cluster,
    infra: &Client,
    vmi: &VirtualMachineInstance,
) -> Result<()> {
    let lock = context.memory.cluster_locks.get_or_start(pass, Key::of(cluster), Default::default);
    let _alone = lock.lock().await;
    if !super::observe(context, pass, cluster, true).await?.quorum(vmi.name()).can_spare() {
        return Err(Error::other("etcd cannot spare this member now"));
    }
    infra.delete_unchanged(vmi, DeleteParams::background()).await
}
