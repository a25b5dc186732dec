//! The objects, such as a CCM, that a cluster template puts beside the cluster and that nothing owns.

use capkv_api::meta::Meta;
use capkv_api::names::label;
use capkv_api::workload::Deployment;
use capkv_runtime::client::{Client, Key, Kind, Result};
use capkv_runtime::controller::cache::{Cache, Watch};
use capkv_runtime::controller::pass::Pass;
use k8s_openapi::api::core::v1::{ConfigMap, ServiceAccount};
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use kube::api::DeleteParams;
use kube::core::PartialObjectMeta;

use crate::context::Context;
use crate::status::verdict::Verdict;

/// Deletes the objects that a cluster template marks as extra resources. Returns what is being waited
/// for, if anything; its end wakes the pass.
pub async fn delete(context: &Context<'_>, pass: &Pass, cluster: &Key) -> Result<Option<Verdict>> {
    let (client, namespace) = (context.client, cluster.namespace.as_str());
    let selector =
        format!("{}={},{}=extra-resource", label::CLUSTER_NAME, cluster.name, label::TEMPLATE_KIND);

    // Followed before they are listed, or one that went in between would wake nobody.
    let start = || Cache::namespaced(client, Some(namespace), Watch::labelled(&selector));
    let deployments = context.extra_deployments.get_or_start(pass, cluster.clone(), start);
    deployments.health(pass);
    deployments.all(pass);
    // In the foreground, so that once a Deployment is gone no Pod of it can bring a mirror back.
    if delete_all::<Deployment>(client, namespace, &selector, DeleteParams::foreground()).await? {
        return Ok(Some(Verdict::waiting("Deleting", "Waiting for the cluster's extra Deployments to go")));
    }
    let at_once = DeleteParams::background;
    delete_all::<PartialObjectMeta<RoleBinding>>(client, namespace, &selector, at_once()).await?;
    delete_all::<PartialObjectMeta<Role>>(client, namespace, &selector, at_once()).await?;
    delete_all::<PartialObjectMeta<ServiceAccount>>(client, namespace, &selector, at_once()).await?;
    delete_all::<PartialObjectMeta<ConfigMap>>(client, namespace, &selector, at_once()).await?;
    Ok(None)
}

/// Returns whether any existed.
async fn delete_all<K: Kind>(
    client: &Client,
    namespace: &str,
    selector: &str,
    how: DeleteParams,
) -> Result<bool> {
    let objects = client.list::<K>(namespace, selector).await?;
    for object in objects.iter().filter(|object| !object.is_deleting()) {
        client.delete(object, how.clone()).await?;
        tracing::info!(kind = &*K::kind(&()), name = object.name(), "deleted an extra resource");
    }
    Ok(!objects.is_empty())
}
