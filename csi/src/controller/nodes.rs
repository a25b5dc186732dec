//! Labels each Node with the infra cluster that has its VM, which the guest cannot know.

use capkv_api::meta::{keep_annotations, keep_labels};
use capkv_api::node::Node;
use capkv_runtime::client::{Client, Error, Key, Patch, Result};
use capkv_runtime::controller::cache::{Cache, Watch};
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::{Next, Queue};
use futures::future::select_ok;

use super::infra::Infra;
use crate::volume::{INFRA_VM_NAME, topology, vm_of_node};

/// Never returns.
pub async fn label(tenant: &Client, infras: &[Infra]) {
    let queue = Queue::new("Node");
    let watch = Watch::<Node>::labelled(format!("!{}", topology::DOMAIN))
        .trim(|node| {
            keep_labels(node, &[topology::DOMAIN]);
            keep_annotations(node, &[INFRA_VM_NAME]);
            (node.status, node.spec.taints) = (None, None);
        })
        .trigger(queue.trigger());
    let unlabelled = &Cache::cluster_scoped(tenant, watch);
    queue
        .run(4, |key, pass| async move {
            reconcile(unlabelled, infras, &pass, &key).await
        })
        .await;
}

async fn reconcile(unlabelled: &Cache<Node>, infras: &[Infra], pass: &Pass, key: &Key) -> Result<Next> {
    let Some(node) = unlabelled.get(pass, key) else {
        return Ok(Next::Forget);
    };
    let Some(vm) = vm_of_node(&node) else {
        return Ok(Next::Forget);
    };
    let search = infras.iter().map(|infra| {
        Box::pin(async move {
            let found = infra
                .vms
                .get(vm)
                .await
                .map_err(|status| Error::other(status.message()))?;
            let ours = found.filter(|vm| infra.tenant.require_vm(vm).is_ok());
            ours.map(|_| infra)
                .ok_or_else(|| Error::other(format!("no infra cluster has this cluster's VM {vm}")))
        })
    });
    let (infra, _) = select_ok(search).await?;
    let patch = Patch::new().label(topology::DOMAIN, infra.domain.as_str());
    unlabelled.client().merge(node.as_ref(), &patch).await?;
    tracing::info!(node = key.name, domain = infra.domain, "labelled a Node");
    Ok(Next::Forget)
}
