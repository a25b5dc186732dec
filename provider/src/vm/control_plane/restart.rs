//! The one way in which the provider restarts a VM, which for a member must not cost the quorum.

use capkv_api::kubevirt::VirtualMachineInstance;
use capkv_api::meta::Meta;
use capkv_runtime::client::{Client, Error, Key, Result};
use capkv_runtime::controller::pass::Pass;
use kube::api::DeleteParams;

use super::observe::observe;
use crate::connections::target::Source;
use crate::context::Context;
use crate::vm::facts::MachineFacts;
use crate::vm::member;

/// For a member this looks at the others once more, live and with no other restart under way, so that two passes
/// cannot each count on the other's member. An instance that has changed since, as by migrating, is left.
pub async fn restart_vm(
    context: &Context<'_>,
    pass: &Pass,
    seen: &MachineFacts,
    infra: &Client,
    vmi: &VirtualMachineInstance,
) -> Result<()> {
    let mut _lock = None;
    if let Some(cluster) = seen.cluster.as_deref().filter(|_| member::is_protected(seen)) {
        _lock = Some(context.lock_cluster(pass, Key::of(cluster)).await);
        let control_plane = observe(context, pass, cluster, Source::Live).await?;
        if !control_plane.quorum(vmi.name()).can_spare() {
            return Err(Error::other("etcd cannot spare this member now"));
        }
    }
    infra.delete_unchanged(vmi, DeleteParams::background()).await
}
