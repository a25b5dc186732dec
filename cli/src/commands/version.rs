//! `version`: that of this command, and the images that the other components run.

use anyhow::{Context, Result};
use capkv_api::meta::Meta;
use capkv_api::names::{self, label};
use capkv_api::program::{Deployment, DeploymentSpec, FLEET};
use capkv_api::resource;
use capkv_runtime::client::{Key, Role};
use futures::{StreamExt, stream};
use serde::Serialize;

use crate::flags::Version;
use crate::output::{self, harmless, styled};
use crate::read::kinds::KubeVirt;
use crate::read::programs::image_name;
use crate::read::reader::{Reader, Seen};
use crate::read::session::Session;
use crate::read::survey::CLUSTERS_AT_ONCE;

/// clusterctl's label on each provider's objects.
const PROVIDER_LABEL: &str = "cluster.x-k8s.io/provider";
/// The CSI driver's node part has capkv's image, with this after its tag.
const NODE_SUFFIX: &str = "-csi";

resource! {
    DaemonSet(DeploymentSpec) in "apps", "v1", "daemonsets"
}

#[derive(Serialize)]
struct Report {
    components: Vec<Component>,
}

#[derive(Default, Serialize)]
struct Component {
    name: String,
    /// Its object, or its Cluster.
    #[serde(skip_serializing_if = "String::is_empty")]
    of: String,
    /// An image's tag or digest. Empty if it could not be read.
    version: String,
    /// It is a part of capkv, at another version than the provider's.
    skewed: bool,
    #[serde(skip)]
    is_ours: bool,
}

impl Component {
    fn new(name: &str, of: impl ToString, version: &str) -> Self {
        Self {
            name: name.into(),
            of: of.to_string(),
            version: version.into(),
            ..Self::default()
        }
    }

    fn ours(name: &str, of: impl ToString, image: &str) -> Self {
        Self {
            is_ours: true,
            ..Self::new(name, of, tag(image).trim_end_matches(NODE_SUFFIX))
        }
    }
}

/// Or its digest.
fn tag(image: &str) -> &str {
    let name = image_name(image);
    let (tagged, digest) = name.split_once('@').unwrap_or((name, "latest"));
    tagged.split_once(':').map_or(digest, |(_, tag)| tag)
}

pub async fn run(session: impl FnOnce() -> Result<Session>, options: &Version) -> Result<()> {
    let mut components = vec![Component::new("capkv command", "", env!("CARGO_PKG_VERSION"))];
    if !options.client {
        let session = session().context("give --client for this command's version alone")?;
        let (reader, namespace) = (
            &session.reader,
            if options.all_namespaces {
                ""
            } else {
                &session.namespace
            },
        );
        let of_clusters = of_clusters(reader, namespace).await;
        let of_clusters = of_clusters.with_context(|| format!("cannot read {}", reader.client.server()))?;
        components.extend(installed(reader).await);
        components.extend(of_clusters);
    }
    let provider = components.iter().find(|component| component.name == "provider");
    if let Some(current) = provider.map(|provider| provider.version.clone()) {
        for component in components.iter_mut().filter(|component| component.is_ours) {
            component.skewed = !component.version.is_empty() && component.version != current;
        }
    }
    output::report(&Report { components }, options.output, draw)
}

/// What serves the whole management cluster. A team may not read that, and is told so.
async fn installed(reader: &Reader) -> Vec<Component> {
    let (providers, kubevirts) = tokio::join!(
        reader.list::<Deployment>("", PROVIDER_LABEL),
        reader.list_if_served::<KubeVirt>("")
    );
    for (error, what) in [
        (providers.as_ref().err(), "the providers"),
        (kubevirts.as_ref().err(), "KubeVirt"),
    ] {
        error.inspect(|error| output::note(&format!("warning: cannot read the version of {what}: {error}")));
    }
    let of_provider = |deployment: &Deployment| {
        let (key, image) = (
            Key::of(deployment),
            &deployment.spec.template.spec.containers.first()?.image,
        );
        Some(match deployment.label(PROVIDER_LABEL)? {
            _ if deployment.name() == FLEET => Component::ours("fleet CCM", key, image),
            "infrastructure-kubevirt" => Component::ours("provider", key, image),
            other => Component::new(other, key, tag(image)),
        })
    };
    let of_kubevirt = |kubevirt: &KubeVirt| {
        Some(Component::new(
            "KubeVirt",
            Key::of(kubevirt),
            &kubevirt.status.as_ref()?.observed_kube_virt_version,
        ))
    };
    let providers = providers.iter().flatten().filter_map(of_provider);
    providers
        .chain(kubevirts.iter().flatten().filter_map(of_kubevirt))
        .collect()
}

async fn of_clusters(reader: &Reader, namespace: &str) -> Seen<Vec<Component>> {
    let deployments = reader.list::<Deployment>(namespace, label::TEMPLATE_KIND).await?;
    let parts = stream::iter(&deployments).map(async |deployment| {
        let cluster = Key::new(
            deployment.ns(),
            deployment.label(label::CLUSTER_NAME).unwrap_or_default(),
        );
        let of = format!("Cluster {cluster}");
        match (
            deployment.ccm(),
            deployment.running("capkv-csi"),
            deployment.running("cluster-autoscaler"),
        ) {
            (Some(ccm), ..) => vec![Component::ours("CCM", of, &ccm.image)],
            (_, Some(driver), _) => {
                let on_nodes = node_image(reader, &cluster).await;
                let on_nodes = on_nodes.map_or(Component::new("CSI node part", &of, ""), |image| {
                    Component::ours("CSI node part", &of, &image)
                });
                vec![Component::ours("CSI controller", of, &driver.image), on_nodes]
            }
            (.., Some(autoscaler)) => vec![Component::new("Cluster Autoscaler", of, tag(&autoscaler.image))],
            _ => Vec::new(),
        }
    });
    Ok(parts.buffered(CLUSTERS_AT_ONCE).concat().await)
}

/// `None` if the tenant does not tell.
async fn node_image(management: &Reader, cluster: &Key) -> Option<String> {
    let secret = Key::new(&cluster.namespace, &names::kubeconfig_secret(&cluster.name));
    let (tenant, _) = management.follow(&secret, Role::Tenant).await.ok()?;
    let daemons = tenant
        .get::<DaemonSet>(&Key::new("kube-system", "capkv-csi"))
        .await
        .ok()??;
    Some(daemons.spec.template.spec.containers.into_iter().next()?.image)
}

fn draw(report: &Report) -> String {
    let cells = |component: &Component| {
        let version = if component.version.is_empty() {
            "?"
        } else {
            &component.version
        };
        let note = component
            .skewed
            .then(|| styled(output::DOUBTFUL, "differs from the provider"));
        [
            harmless(&component.name),
            harmless(version),
            harmless(&component.of),
            note.unwrap_or_default(),
        ]
    };
    output::table(
        ["COMPONENT", "VERSION", "OF", "NOTE"],
        &report.components.iter().map(cells).collect::<Vec<_>>(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_the_tag_or_else_the_digest() {
        for (image, version) in [
            ("localhost:5000/capkv:0.13.0", "0.13.0"),
            ("capkv:0.13.0-csi@sha256:ab", "0.13.0"),
            ("a.test/capkv@sha256:ab", "sha256:ab"),
            ("localhost:5000/capkv", "latest"),
        ] {
            assert_eq!(Component::ours("", "", image).version, version);
        }
    }
}
