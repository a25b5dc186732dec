//! The Pods that VMs run in. A selector would send traffic to these, and they have a migrated VM's address
//! some seconds before its instance does.

use std::net::IpAddr;
use std::sync::Arc;

use capkv_api::kubevirt::VirtualMachineInstance;
use capkv_api::meta::{Meta, keep_labels};
use capkv_api::names::label;
use capkv_api::resource;
use capkv_runtime::client::{Key, Result, selector};
use capkv_runtime::controller::cache::{Cache, Watch};
use capkv_runtime::controller::pass::Pass;
use serde::Deserialize;

use super::target::InfraTarget;

resource! {
    Launcher(LauncherSpec, LauncherStatus) in "", "v1", "pods"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LauncherSpec {
    node_name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct LauncherStatus {
    phase: String,
    #[serde(rename = "podIPs")]
    pod_ips: Vec<PodIp>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
struct PodIp {
    ip: String,
}

impl Launcher {
    pub fn address(&self, is_ipv6: bool) -> Option<IpAddr> {
        let addresses = self.status.iter().flat_map(|status| &status.pod_ips);
        addresses
            .filter_map(|entry| entry.ip.parse().ok())
            .find(|ip: &IpAddr| ip.is_ipv6() == is_ipv6)
    }
}

/// A cluster's running ones. It knows none if the role may not watch Pods.
#[derive(Default)]
pub struct Launchers(Option<Cache<Launcher>>);

impl Launchers {
    pub async fn watch(home: &InfraTarget, cluster: &str, budget: Option<usize>) -> Result<Self> {
        let fallback = "backends follow a migration some seconds late, and name no Pod";
        let may_watch = home
            .client
            .may_or_warn(&["list", "watch"], "pods", &home.namespace, fallback)
            .await?;
        let labels = selector([
            (label::CLUSTER_NAME, Some(cluster)),
            ("kubevirt.io", Some("virt-launcher")),
        ]);
        let watch = Watch::<Launcher>::labelled(labels)
            .trim(|pod| {
                keep_labels(pod, &[label::CREATED_BY]);
                (
                    pod.metadata.annotations,
                    pod.metadata.owner_references,
                    pod.metadata.generation,
                ) = Default::default();
            })
            .keep(|pod| {
                pod.status
                    .as_ref()
                    .is_some_and(|status| status.phase == "Running")
            })
            .group_by(|pod| Some(Key::new("", pod.label(label::CREATED_BY)?)))
            .within_budget(budget);
        Ok(Self(may_watch.then(|| {
            Cache::namespaced(&home.client, Some(&home.namespace), watch)
        })))
    }

    pub async fn synced(&self) {
        if let Some(cache) = &self.0 {
            cache.synced_or_polled().await;
        }
    }

    /// The one on the instance's host. During a migration it has another.
    pub fn of(&self, pass: &Pass, vmi: &VirtualMachineInstance) -> Option<Arc<Launcher>> {
        let pods = self.0.as_ref()?.group(pass, &Key::new("", vmi.unique_id()));
        let on_its_host = pods
            .into_iter()
            .filter(|pod| vmi.host() == Some(&pod.spec.node_name));
        on_its_host.max_by_key(|pod| pod.metadata.creation_timestamp.clone())
    }
}
