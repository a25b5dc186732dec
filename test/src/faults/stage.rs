//! Three API servers, the proxy before them, and the replicas before that.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::credentials::Credential;
use super::guarded;
use super::invariants::{self, Breaches};
use super::proxy::Proxy;
use super::replicas::{Program, Replicas};
use super::request_checks::RequestChecks;
use super::workload::Wishes;
use crate::api::Api;
use crate::kinds::{CLUSTER, CLUSTER_API, KUBEVIRT, KV_CLUSTER, SERVICE_ACCOUNT};
use crate::management::{Management, PROVIDER_NAMESPACE};
use crate::plane::Plane;
use crate::process::run;
use crate::sandbox::{self, STATE};
use crate::stand_in::cluster_api::{part_of, reference};
use crate::stand_in::{Task, addresses, kubevirt};

/// The same in each of the three clusters.
pub const NAMESPACE: &str = "faults";
pub const CLUSTER_NAME: &str = "c";
/// The failure domain that both clusters have, its Secret and its infra namespace.
pub const FAR: &str = "far";

pub fn failure_domains() -> Value {
    json!([{ "name": FAR, "infraClusterSecretRef": { "name": FAR } }])
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Management,
    Infra,
    Tenant,
}

impl Side {
    pub const ALL: [Self; 3] = [Self::Management, Self::Infra, Self::Tenant];
}

pub struct Stage {
    pub breaches: Breaches,
    pub(super) name: String,
    pub(super) is_fleet: bool,
    pub(super) planes: tokio::sync::Mutex<[Plane; 3]>,
    pub(super) proxy: Arc<Proxy>,
    pub(super) checks: Arc<RequestChecks>,
    pub(super) replicas: Arc<Replicas>,
    pub(super) tokens: Mutex<HashMap<Credential, String>>,
    pub(super) wishes: Arc<Mutex<Wishes>>,
    pub(super) restarts: std::cell::Cell<Option<usize>>,
    apis: [Api; 3],
    tasks: Vec<Task>,
}

impl Stage {
    /// No controller manager runs: its own back-off after a restart would be taken for ours.
    pub async fn start(is_fleet: bool) -> Result<Self> {
        let name = format!("faults-{}", crate::network::next_port());
        let planes: [Plane; 3] = tokio::try_join!(management(&name), infra(&name), tenant(&name))?.into();
        let (breaches, replicas) = (Breaches::default(), Arc::<Replicas>::default());
        let checks = RequestChecks::new(breaches.clone());
        let proxy = Proxy::new(replicas.clone(), checks.clone())?;
        let mut tasks = Vec::new();
        for (side, plane) in Side::ALL.into_iter().zip(&planes) {
            tasks.push(proxy.clone().listen(side, plane).await?);
        }
        let apis = planes.each_ref().map(|plane| plane.api.within(NAMESPACE));
        let infra = &apis[Side::Infra as usize];
        tasks.extend([kubevirt::start(&infra.within(""), None), addresses::start(infra)]);
        let (planes, (tokens, wishes, restarts)) = (planes.into(), Default::default());
        let mut stage = Self {
            breaches,
            name,
            is_fleet,
            planes,
            proxy,
            checks,
            replicas,
            tokens,
            wishes,
            restarts,
            apis,
            tasks,
        };
        stage.tasks.extend(invariants::watch(&stage));
        for credential in Credential::ALL {
            credential.issue(&stage).await?;
        }
        stage.issue_guarded_credentials().await?;
        stage.start_replicas().await?;
        stage.make_cluster().await?;
        Ok(stage)
    }

    /// An administrator's, past the proxy.
    pub fn api(&self, side: Side) -> &Api {
        &self.apis[side as usize]
    }

    /// These are never rotated.
    async fn issue_guarded_credentials(&self) -> Result<()> {
        for (secret, key, side, namespace, account) in [
            (FAR.to_owned(), "kubeconfig", Side::Infra, FAR, "capkv-infra"),
            (
                format!("{}-kubeconfig", guarded::NAME),
                "value",
                Side::Tenant,
                NAMESPACE,
                "admin",
            ),
        ] {
            let token = self.api(side).within(namespace).token(account).await?;
            self.api(Side::Management)
                .create_secret(&secret, key, self.proxy.kubeconfig(side, &token, namespace))
                .await?;
        }
        Ok(())
    }

    async fn start_replicas(&mut self) -> Result<()> {
        let token = self
            .api(Side::Management)
            .within(PROVIDER_NAMESPACE)
            .token("capk-manager")
            .await?;
        let write = |file: &str, text: String| sandbox::write(&format!("{}/{file}", self.name), text);
        let own = write(
            "provider",
            self.proxy
                .kubeconfig(Side::Management, &token, PROVIDER_NAMESPACE),
        )?;
        let provider = format!(
            "--kubeconfig={own} --diagnostics-address=0 --health-addr=0 --webhook-port=0 --tenant-reconnect-time=1s"
        );
        let [infra, tenant] =
            [Credential::CcmInfra, Credential::CcmTenant].map(|credential| credential.file(self));
        let token = self.api(Side::Infra).within(FAR).token("ccm").await?;
        let far = json!({ "name": FAR, "kubeconfig": write(FAR, self.proxy.kubeconfig(Side::Infra, &token, FAR))? });
        let config = json!({ "kubeconfig": format!("{STATE}/{infra}"), "failureDomains": [far] });
        let config = write("cloud-config", config.to_string())?;
        let mut ccm = format!(
            "--cluster-name={CLUSTER_NAME} --cloud-config={config} --kubeconfig={STATE}/{tenant} --secure-port=0"
        );
        if self.is_fleet {
            let token = self
                .api(Side::Management)
                .within(PROVIDER_NAMESPACE)
                .token("capk-fleet")
                .await?;
            let own = write(
                "fleet",
                self.proxy
                    .kubeconfig(Side::Management, &token, PROVIDER_NAMESPACE),
            )?;
            ccm = format!("--fleet --kubeconfig={own} --secure-port=0");
        }
        for (program, arguments) in [(Program::Provider, &provider), (Program::Ccm, &ccm)].repeat(2) {
            self.tasks.push(
                self.replicas
                    .clone()
                    .start(program, arguments, self.breaches.clone())
                    .await?,
            );
        }
        Ok(())
    }

    async fn make_cluster(&self) -> Result<()> {
        let api = self.api(Side::Management);
        let labels = json!({ "capk.cluster.x-k8s.io/cloud-controller": "fleet" });
        let spec = json!({ "infrastructureRef": reference(KV_CLUSTER, CLUSTER_NAME) });
        let cluster = api
            .create(
                CLUSTER,
                CLUSTER_NAME,
                json!({ "metadata": { "labels": labels }, "spec": spec }),
            )
            .await?;
        let spec =
            json!({ "infraClusterSecretRef": { "name": "infra" }, "failureDomains": failure_domains() });
        api.create(
            KV_CLUSTER,
            CLUSTER_NAME,
            json!({ "metadata": part_of(&cluster), "spec": spec }),
        )
        .await?;
        api.until_reason(KV_CLUSTER, CLUSTER_NAME, "Ready").await?;
        let status = json!({ "initialization": { "infrastructureProvisioned": true } });
        api.patch_status(CLUSTER, CLUSTER_NAME, status).await.map(drop)
    }
}

async fn management(stage: &str) -> Result<Plane> {
    let plane = Management::plane(&format!("{stage}-management"), &[&CLUSTER_API]).await?;
    tokio::try_join!(plane.namespace(NAMESPACE), plane.namespace(PROVIDER_NAMESPACE))?;
    plane.apply_kustomization("config/crd", "default").await?;
    plane
        .apply_kustomization("config/provider", PROVIDER_NAMESPACE)
        .await?;
    plane
        .apply_kustomization("config/fleet", PROVIDER_NAMESPACE)
        .await?;
    Ok(plane)
}

async fn infra(stage: &str) -> Result<Plane> {
    let plane = Management::plane(&format!("{stage}-infra"), &[&KUBEVIRT]).await?;
    for namespace in [NAMESPACE, FAR] {
        plane
            .namespace(namespace)
            .await?
            .create(SERVICE_ACCOUNT, "default", json!({}))
            .await?;
        let roles =
            format!("apply --namespace={namespace} -f config/infra/rbac.yaml -f config/ccm/rbac.yaml");
        run(plane.kubectl(&roles).current_dir(sandbox::repository())).await?;
    }
    Ok(plane)
}

/// Cluster API's kubeconfig for a tenant is an administrator's.
async fn tenant(stage: &str) -> Result<Plane> {
    let plane = Plane::start(&format!("{stage}-tenant")).await?;
    plane
        .namespace(NAMESPACE)
        .await?
        .create(SERVICE_ACCOUNT, "admin", json!({}))
        .await?;
    let binding = format!(
        "create clusterrolebinding lab --clusterrole=cluster-admin --serviceaccount={NAMESPACE}:admin"
    );
    run(&mut plane.kubectl(&binding)).await?;
    Ok(plane)
}
