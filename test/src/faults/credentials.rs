//! The kubeconfigs with which the programs reach the infra and tenant clusters.

use anyhow::{Context, Result};
use serde_json::json;

use super::replicas::Program;
use super::stage::{CLUSTER_NAME, NAMESPACE, Side, Stage};
use crate::api::encode;
use crate::kinds::SECRET;
use crate::sandbox;
use crate::wait::eventually;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Credential {
    ProviderInfra,
    ProviderTenant,
    CcmInfra,
    CcmTenant,
}

impl Credential {
    pub(super) const ALL: [Self; 4] = [
        Self::ProviderInfra,
        Self::ProviderTenant,
        Self::CcmInfra,
        Self::CcmTenant,
    ];

    fn account(self) -> (Program, Side, &'static str) {
        match self {
            Self::ProviderInfra => (Program::Provider, Side::Infra, "capkv-infra"),
            Self::ProviderTenant => (Program::Provider, Side::Tenant, "admin"),
            Self::CcmInfra => (Program::Ccm, Side::Infra, "ccm"),
            Self::CcmTenant => (Program::Ccm, Side::Tenant, "admin"),
        }
    }

    pub(super) fn file(self, stage: &Stage) -> String {
        format!("{}/{self:?}", stage.name)
    }

    pub(super) fn token(self, stage: &Stage) -> Result<String> {
        stage.tokens.lock().get(&self).cloned().context("not issued yet")
    }

    /// With the current token, through the proxy.
    pub fn kubeconfig(self, stage: &Stage) -> Result<String> {
        Ok(stage
            .proxy
            .kubeconfig(self.account().1, &self.token(stage)?, NAMESPACE))
    }

    /// Puts a new token where the program reads it, and returns it.
    pub(super) async fn issue(self, stage: &Stage) -> Result<String> {
        let (program, side, account) = self.account();
        let token = eventually(|| stage.api(side).token(account)).await?;
        stage.tokens.lock().insert(self, token.clone());
        let kubeconfig = self.kubeconfig(stage)?;
        let (secret, key) = match (program, side) {
            (Program::Ccm, _) => return sandbox::write(&self.file(stage), kubeconfig).map(|_| token),
            (_, Side::Tenant) => (format!("{CLUSTER_NAME}-kubeconfig"), "value"),
            _ => ("infra".into(), "kubeconfig"),
        };
        let (api, data) = (
            stage.api(Side::Management),
            json!({ "data": { key: encode(kubeconfig) } }),
        );
        eventually(|| async {
            api.ensure(SECRET, &secret, data.clone()).await?;
            api.patch(SECRET, &secret, data.clone()).await
        })
        .await?;
        Ok(token)
    }
}
