//! A real Kubernetes control plane. All of them share one etcd.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tokio::process::Command;
use tokio::sync::OnceCell;

use crate::api::{Api, condition, encode};
use crate::kinds::{CLUSTER_API, CRD, KUBEVIRT, Kind, NAMESPACE};
use crate::network::{self, API_SERVICE, GATEWAY, SERVICE_RANGE};
use crate::pki;
use crate::process::{Daemon, command, feed, run};
use crate::sandbox::{self, STATE};
use crate::wait::eventually;

/// Good only inside the sandbox, which nothing else can reach.
pub const ADMIN_TOKEN: &str = "lab-admin";

/// No scheduler or kubelet runs, so the controllers that judge Nodes stay off.
const CONTROLLERS: &str = "clusterrole-aggregation,deployment,endpoint,endpointslice,endpointslicemirroring,\
                           garbagecollector,namespace,replicaset,\
                           resourcequota,root-ca-cert-publisher,serviceaccount,serviceaccount-token";

pub struct Plane {
    pub name: String,
    pub api: Api,
    pub port: u16,
    /// The path of an administrator's kubeconfig.
    pub kubeconfig: String,
    pub api_server: Daemon,
    authority: String,
    arguments: String,
    controller_manager: Option<Daemon>,
}

/// The folder of other projects' real CRDs and templates, if one is given.
pub fn upstream() -> Option<PathBuf> {
    std::env::var_os("CAPKV_UPSTREAM")
        .filter(|path| !path.is_empty())
        .map(|path| sandbox::repository().join(path))
}

impl Plane {
    pub async fn start(name: &str) -> Result<Self> {
        Self::start_with(name, SERVICE_RANGE, "").await
    }

    pub async fn start_dual_stack(name: &str) -> Result<Self> {
        Self::start_with(name, &format!("{SERVICE_RANGE},2001:db8:1::/112"), "").await
    }

    pub async fn start_with(name: &str, service_ranges: &str, more_arguments: &str) -> Result<Self> {
        static ETCD: OnceCell<Daemon> = OnceCell::const_new();
        let etcd = async || Daemon::start("etcd", &mut command("etcd", &format!("--data-dir={STATE}/etcd")));
        ETCD.get_or_try_init(etcd).await?;

        let identity = pki::issue([GATEWAY.to_string(), API_SERVICE.to_string(), "kubernetes".into()])?;
        let file = |file: &str, contents: &str| sandbox::write(&format!("{name}/{file}"), contents);
        let (certificate, key) = (
            file("tls.crt", &identity.certificate)?,
            file("tls.key", &identity.key)?,
        );
        let public_key = file("tls.pub", &identity.public_key)?;
        let tokens = file("tokens", &format!("{ADMIN_TOKEN},admin,admin,system:masters\n"))?;
        file("ca.crt", &identity.authority)?;
        let port = network::next_port();
        let arguments = format!(
            "--etcd-servers=http://127.0.0.1:2379 --etcd-prefix=/{name} --advertise-address={GATEWAY} \
             --secure-port={port} --tls-cert-file={certificate} --tls-private-key-file={key} \
             --token-auth-file={tokens} --authorization-mode=RBAC --service-cluster-ip-range={service_ranges} \
             --service-account-issuer=https://{name} --service-account-key-file={public_key} \
             --service-account-signing-key-file={key} --endpoint-reconciler-type=none --allow-privileged \
             --enable-aggregator-routing --disable-admission-plugins=TaintNodesByCondition \
             --enable-admission-plugins=OwnerReferencesPermissionEnforcement {more_arguments}"
        );
        let admin = kubeconfig(
            &format!("{GATEWAY}:{port}"),
            &identity.authority,
            ADMIN_TOKEN,
            "default",
        );
        let config = kube::Config::try_from(kube::config::Kubeconfig::from_yaml(&admin)?)?;
        let plane = Self {
            name: name.to_owned(),
            api: Api {
                client: config.try_into()?,
                namespace: String::new(),
            },
            kubeconfig: sandbox::write(&format!("{name}.kubeconfig"), admin)?,
            api_server: Daemon::start(
                &format!("{name}-apiserver"),
                &mut command("kube-apiserver", &arguments),
            )?,
            authority: identity.authority,
            controller_manager: None,
            port,
            arguments,
        };
        plane.until_serving().await?;
        Ok(plane)
    }

    /// Starts the API server again, on the same data, once it has been killed.
    pub async fn restart(&mut self) -> Result<()> {
        self.api_server.ended_soon().await?;
        self.api_server = Daemon::start(
            &format!("{}-apiserver", self.name),
            &mut command("kube-apiserver", &self.arguments),
        )?;
        self.until_serving().await
    }

    /// The garbage collector is slow to notice new kinds, so install CRDs first.
    pub fn start_controllers(&mut self) -> Result<()> {
        self.start_these_controllers(CONTROLLERS)
    }

    pub fn start_these_controllers(&mut self, controllers: &str) -> Result<()> {
        let (name, kubeconfig) = (&self.name, &self.kubeconfig);
        let arguments = format!(
            "--kubeconfig={kubeconfig} --controllers={controllers} --root-ca-file={STATE}/{name}/ca.crt \
             --service-account-private-key-file={STATE}/{name}/tls.key \
             --leader-elect=false --secure-port=0 --kube-api-qps=200 --kube-api-burst=400 \
             --flex-volume-plugin-dir={STATE}/{name}/plugins"
        );
        let daemon = Daemon::start(
            &format!("{name}-controller-manager"),
            &mut command("kube-controller-manager", &arguments),
        )?;
        self.controller_manager = Some(daemon);
        Ok(())
    }

    pub fn start_scheduler(&self) -> Result<Daemon> {
        let arguments = format!(
            "--kubeconfig={} --leader-elect=false --secure-port=0",
            self.kubeconfig
        );
        Daemon::start(
            &format!("{}-scheduler", self.name),
            &mut command("kube-scheduler", &arguments),
        )
    }

    /// Installs the real CRDs of these kinds if [`upstream`] is given, and otherwise minimal ones.
    pub async fn install(&self, kinds: &[Kind]) -> Result<()> {
        for kind in kinds {
            let (group, plural) = (kind.group_and_version().0, kind.plural());
            let name = format!("{plural}.{group}");
            match upstream().filter(|_| CLUSTER_API.contains(kind) || KUBEVIRT.contains(kind)) {
                Some(folder) => {
                    _ = run(self
                        .kubectl("create -f")
                        .arg(find(&folder, &format!("{group}_{plural}.yaml"))?))
                    .await?
                }
                None => _ = self.api.create(CRD, &name, kind.minimal_crd()).await?,
            }
        }
        self.until_crds_established().await
    }

    pub async fn until_crds_established(&self) -> Result<()> {
        eventually(|| async {
            let established = |crd: &Value| condition(crd, "Established")["status"] == "True";
            ensure!(
                self.api.list(CRD, "").await?.iter().all(established),
                "a CRD is not established"
            );
            Ok(())
        })
        .await
    }

    pub fn kubectl(&self, arguments: &str) -> Command {
        kubectl(&self.kubeconfig, arguments)
    }

    pub async fn apply(&self, manifest: &str) -> Result<String> {
        feed(&mut self.kubectl("apply --validate=strict -f -"), manifest).await
    }

    /// Applies a kustomization, given by its path in the repository.
    pub async fn apply_kustomization(&self, path: &str, namespace: &str) -> Result<()> {
        run(self
            .kubectl(&format!("apply --namespace={namespace} -k"))
            .arg(sandbox::repository().join(path)))
        .await?;
        self.until_crds_established().await
    }

    pub async fn namespace(&self, name: &str) -> Result<Api> {
        self.api.create(NAMESPACE, name, json!({})).await?;
        Ok(self.api.within(name))
    }

    /// A kubeconfig's text. `through` is an address that forwards to this API server.
    pub fn kubeconfig_text(&self, token: &str, namespace: &str, through: Option<&str>) -> String {
        kubeconfig(
            through.unwrap_or(&format!("{GATEWAY}:{}", self.port)),
            &self.authority,
            token,
            namespace,
        )
    }

    /// The text of a kubeconfig with a ServiceAccount's rights.
    pub async fn kubeconfig_of(&self, namespace: &str, service_account: &str) -> Result<String> {
        Ok(self.kubeconfig_text(
            &self.api.within(namespace).token(service_account).await?,
            namespace,
            None,
        ))
    }

    async fn until_serving(&self) -> Result<()> {
        let url = format!("https://{GATEWAY}:{}/readyz", self.port);
        eventually(|| network::get(&url))
            .await
            .with_context(|| format!("starting the {} API server", self.name))?;
        self.api.until_exists(NAMESPACE, "kube-system").await?;
        self.api.until_exists(NAMESPACE, "default").await.map(drop)
    }
}

pub fn kubectl(kubeconfig: &str, arguments: &str) -> Command {
    let mut kubectl = command("kubectl", arguments);
    kubectl
        .env("KUBECONFIG", kubeconfig)
        .env("KUBECACHEDIR", format!("{STATE}/kubectl"))
        .env("HOME", STATE);
    kubectl
}

pub fn kubeconfig(address: &str, authority: &str, token: &str, namespace: &str) -> String {
    let cluster = json!({
        "server": format!("https://{address}"),
        "tls-server-name": "kubernetes",
        "certificate-authority-data": encode(authority),
    });
    let file = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "lab",
        "clusters": [{ "name": "lab", "cluster": cluster }],
        "users": [{ "name": "lab", "user": { "token": token } }],
        "contexts": [{ "name": "lab", "context": { "cluster": "lab", "user": "lab", "namespace": namespace } }],
    });
    file.to_string()
}

/// A file in the folder or in one just below it.
fn find(folder: &Path, file: &str) -> Result<PathBuf> {
    let below = std::fs::read_dir(folder).with_context(|| format!("CAPKV_UPSTREAM: {}", folder.display()))?;
    let mut candidates = below
        .flatten()
        .map(|entry| entry.path())
        .chain([folder.into()])
        .map(|place| place.join(file));
    candidates
        .find(|path| path.exists())
        .with_context(|| format!("CAPKV_UPSTREAM has no {file}"))
}
