//! A tenant cluster, reached as its users reach it: through the published endpoint.

use anyhow::Result;
use serde_json::Value;

use crate::api::{Api, items, name, text};
use crate::kinds::NODE;
use crate::plane::kubectl;
use crate::process::run as output;
use crate::sandbox;

pub struct Tenant {
    pub name: String,
    pub api: Api,
    pub kubeconfig: String,
}

impl Tenant {
    pub fn new(name: &str, kubeconfig: &[u8]) -> Result<Self> {
        let path = sandbox::write(&format!("clusters/{name}"), kubeconfig)?;
        let config = kube::Config::try_from(kube::config::Kubeconfig::read_from(&path)?)?;
        Ok(Self {
            name: name.to_owned(),
            api: Api {
                client: config.try_into()?,
                namespace: String::new(),
            },
            kubeconfig: path,
        })
    }

    pub async fn kubectl(&self, arguments: &str) -> Result<String> {
        output(&mut kubectl(&self.kubeconfig, arguments)).await
    }

    /// Waits for Nodes that are ready and initialised, and returns a table of them.
    pub async fn until_nodes(&self, count: u64) -> Result<String> {
        for node in self.api.until_all_ready(NODE, count).await? {
            let waits = |taint: &Value| text(&taint["key"]).ends_with("/uninitialized");
            let done = |object: &Value| {
                object["spec"]["providerID"].is_string()
                    && !items(&object["spec"]["taints"]).iter().any(waits)
            };
            self.api.until(NODE, name(&node), done).await?;
        }
        let columns = "NAME:.metadata.name,PROVIDER-ID:.spec.providerID,ADDRESS:.status.addresses[0].address";
        self.kubectl(&format!("get nodes -o custom-columns={columns}"))
            .await
    }
}
