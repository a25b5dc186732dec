//! The two ways to deploy: one cluster, or a management cluster with no KubeVirt beside an infra cluster
//! with no Cluster API.

use anyhow::Result;
use capkv_lab::api::Api;
use capkv_lab::kinds::*;
use capkv_lab::management::{Management, PROVIDER_NAMESPACE};
use capkv_lab::plane::Plane;
use capkv_lab::stand_in::go_provider::GoProvider;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use crate::support::fixtures::{self, merged, unique};

/// Defines `in_both_layouts()`, which lists each of the named functions twice.
macro_rules! in_both_layouts {
    ($($function:ident $(needs $lacks:expr)?),+ $(,)?) => {
        pub fn in_both_layouts() -> Vec<capkv_lab::suite::Test> {
            vec![$(
                capkv_lab::suite::Test {
                    name: concat!(module_path!(), "::", stringify!($function), "::together"),
                    body: || Box::pin(async { $function($crate::support::layout::Layout::together().await?).await }),
                    lacks: None$(.or($lacks))?,
                },
                capkv_lab::suite::Test {
                    name: concat!(module_path!(), "::", stringify!($function), "::apart"),
                    body: || Box::pin(async { $function($crate::support::layout::Layout::apart().await?).await }),
                    lacks: None$(.or($lacks))?,
                },
            )+]
        }
    };
}

/// A new management namespace, and the namespace in which its VMs appear.
pub struct Layout {
    pub api: Api,
    pub infra: Api,
    pub infra_plane: &'static Plane,
    /// The value of `infraClusterSecretRef`, or null.
    pub secret: Value,
}

impl Layout {
    pub async fn together() -> Result<Self> {
        let api = fixtures::namespace().await?;
        Ok(Self {
            infra: api.clone(),
            api,
            infra_plane: fixtures::management().await?,
            secret: Value::Null,
        })
    }

    pub async fn apart() -> Result<Self> {
        let (management, infra_plane) = planes_apart().await?;
        let api = management.namespace(&unique("test")).await?;
        let infra = fixtures::lend_infra(infra_plane, &api, "infra").await?;
        Ok(Self {
            api,
            infra,
            infra_plane,
            secret: json!({ "name": "infra" }),
        })
    }

    /// Another management namespace, with the same credentials.
    pub async fn neighbour(&self) -> Result<Self> {
        let api = planes_apart().await?.0.namespace(&unique("test")).await?;
        api.create(
            SECRET,
            "infra",
            json!({ "data": self.api.get(SECRET, "infra").await?["data"] }),
        )
        .await?;
        Ok(Self {
            api,
            infra: self.infra.clone(),
            secret: self.secret.clone(),
            ..*self
        })
    }

    pub async fn cluster(&self, patch: Value) -> Result<Value> {
        fixtures::cluster(&self.api, self.pointed(patch)).await
    }

    pub async fn ready_cluster(&self, patch: Value) -> Result<()> {
        fixtures::ready_cluster(&self.api, self.pointed(patch)).await
    }

    pub fn go_provider(&self) -> GoProvider<'_> {
        GoProvider {
            api: &self.api,
            infra: &self.infra,
            secret: self.secret.clone(),
        }
    }

    fn pointed(&self, patch: Value) -> Value {
        merged(json!({ "spec": { "infraClusterSecretRef": self.secret } }), patch)
    }
}

pub async fn planes_apart() -> Result<(&'static Plane, &'static Plane)> {
    static SHARED: OnceCell<(Management, Management)> = OnceCell::const_new();
    let start = async || {
        let plane = Management::plane(
            "without-kubevirt",
            &[&CLUSTER_API, &CERT_MANAGER, &[RESOURCE_SET]],
        )
        .await?;
        plane
            .apply_kustomization("config/default", PROVIDER_NAMESPACE)
            .await?;
        let management = Management::run_pods(plane)?;
        let mut infra = Management::run_pods(
            Management::plane("infra", &[&KUBEVIRT, &CERT_MANAGER, &[SNAPSHOT]]).await?,
        )?;
        infra.run_vms(None);
        management
            .until_available(PROVIDER_NAMESPACE, "capk-controller-manager")
            .await?;
        anyhow::Ok((management, infra))
    };
    let (management, infra) = SHARED.get_or_try_init(start).await?;
    Ok((&management.plane, &infra.plane))
}
