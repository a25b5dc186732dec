//! Finds and evicts a VMI's launcher Pod, under the real KubeVirt or its stand-in.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::api::{Api, name, text, uid};
use crate::kinds::POD;
use crate::plane::Plane;

/// All of a VMI's Pods. A migration adds one, and leaves one behind that has ended.
pub async fn pods(api: &Api, vmi: &Value) -> Result<Vec<Value>> {
    api.list(POD, &format!("kubevirt.io/created-by={}", uid(vmi)))
        .await
}

/// The Pod in which the guest runs.
pub async fn pod(api: &Api, vmi: &Value) -> Result<Value> {
    let holds_guest = |pod: &Value| {
        pod["spec"]["nodeName"] == vmi["status"]["nodeName"] && pod["status"]["phase"] == "Running"
    };
    let found = pods(api, vmi).await?.into_iter().find(holds_guest);
    found.with_context(|| format!("VMI {} has no running Pod", name(vmi)))
}

/// Asks once for the Pod's eviction, as a drain of its host does. Returns the message of a refusal with code 429.
pub async fn evict(plane: &Plane, vmi: &Value) -> Result<Option<String>> {
    // The plane's own client would repeat the request for minutes.
    let mut config = kube::Config::try_from(kube::config::Kubeconfig::read_from(&plane.kubeconfig)?)?;
    config.default_retry = false;
    let api = Api {
        client: config.try_into()?,
        namespace: text(&vmi["metadata"]["namespace"]).into(),
    };
    let pod = pod(&api, vmi).await?;
    let eviction =
        json!({ "apiVersion": "policy/v1", "kind": "Eviction", "metadata": { "name": name(&pod) } });
    let Err(error) = api.post(POD, &format!("{}/eviction", name(&pod)), eviction).await else {
        return Ok(None);
    };
    match error.downcast_ref() {
        Some(kube::Error::Api(status)) if status.code == 429 => Ok(Some(status.message.clone())),
        _ => Err(error),
    }
}

/// Has KubeVirt mark the VMI for evacuation, by an eviction that it refuses.
pub async fn drain(plane: &Plane, vmi: &Value) -> Result<()> {
    let refusal = evict(plane, vmi).await?.context("the Pod was evicted")?;
    ensure!(
        refusal.contains("triggered evacuation"),
        "the VMI was not marked: {refusal}"
    );
    Ok(())
}
