//! The images of the add-ons.

use capkv_api::program::PodSpec;
use capkv_api::resource;
use capkv_runtime::client::{Client, Key, Result};

use crate::flags::Flags;

/// The provider's, in its Deployment.
const CONTAINER: &str = "manager";

resource! {
    Pod(PodSpec) in "", "v1", "pods"
}

#[derive(Clone, Debug, Default)]
pub struct Images {
    pub capkv: Option<String>,
    pub csi: Option<String>,
    /// It has no tag.
    pub autoscaler: String,
    /// Where other projects' images are to come from.
    pub repository: Option<String>,
}

impl Images {
    /// capkv's own are by default the provider's, so they follow whatever tool has overridden that.
    pub async fn find(client: &Client, flags: &Flags) -> Result<Self> {
        let given = |flag: &Option<String>| flag.clone().filter(|text| !text.is_empty());
        let capkv = match given(&flags.image) {
            None => of_own_pod(client).await?,
            stated => stated,
        };
        let mut images = Self {
            csi: capkv.as_deref().map(csi_variant),
            capkv,
            autoscaler: flags.autoscaler_image.clone(),
            repository: given(&flags.image_repository),
        };
        // A release may state this one, and no tool that overrides images sees it.
        if let Some(stated) = given(&flags.csi_image) {
            images.csi = Some(images.redirected(&stated));
        }
        Ok(images)
    }

    /// As clusterctl and kubeadm do, this keeps only what follows the last slash.
    pub fn redirected(&self, image: &str) -> String {
        match &self.repository {
            None => image.into(),
            Some(repository) => {
                let name = image.rsplit('/').next().unwrap_or(image);
                format!("{}/{name}", repository.trim_end_matches('/'))
            }
        }
    }
}

async fn of_own_pod(client: &Client) -> Result<Option<String>> {
    let Ok(name) = std::env::var("POD_NAME") else {
        return Ok(None);
    };
    let pod = match client
        .get::<Pod>(&Key::new(client.default_namespace(), &name))
        .await
    {
        Err(error) if error.is_forbidden() => {
            client.warn_of_missing("get pods", "add-ons need --image");
            None
        }
        read => read?,
    };
    let mut containers = pod.into_iter().flat_map(|pod| pod.spec.containers);
    Ok(containers
        .find(|container| container.name == CONTAINER)
        .map(|container| container.image))
}

/// A digest names one image only, so it is dropped.
fn csi_variant(image: &str) -> String {
    format!("{}-csi", image.split('@').next().unwrap_or(image))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_derived_from_others() {
        assert_eq!(csi_variant("a.test/capkv:1@sha256:00"), "a.test/capkv:1-csi");
        let images = Images {
            repository: Some("mirror.test:5000/all/".into()),
            ..Images::default()
        };
        for image in ["a.test/b/sidecar:1", "sidecar:1"] {
            assert_eq!(images.redirected(image), "mirror.test:5000/all/sidecar:1");
            assert_eq!(Images::default().redirected(image), image);
        }
    }
}
