//! In place of a scheduler and kubelet: runs each of a Pod's containers as a local process, with the
//! Pod's own arguments, volumes, ServiceAccount and readiness probe, in a network namespace of its own.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::future::join_all;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::kubevirt::LAUNCHER_LABEL;
use super::{Task, control, itself};
use crate::api::{Api, decode, is_deleting, is_ready, items, name, text};
use crate::kinds::{CONFIG_MAP, NODE, POD, SECRET};
use crate::network::{self, GATEWAY, Host};
use crate::plane::Plane;
use crate::process::Daemon;
use crate::sandbox::{self, STATE, tool};
use crate::wait::eventually;
use crate::{clusterctl, csi, metallb};

pub const WEB_IMAGE: &str = "localhost/lab/web:1";
/// Stands for the programs of the last release.
pub const RELEASED_IMAGE: &str = "localhost/capkv:released";
const VOLUME_PERIOD: Duration = Duration::from_secs(1);
const RESTART_DELAY: Duration = Duration::from_secs(1);

pub fn start(plane: &Plane) -> Task {
    let running = Arc::new(Mutex::new(HashMap::<(String, String), DropGuard>::new()));
    let (cluster, api_port) = (plane.name.clone(), plane.port);
    control("pods", &plane.api, &[(POD, itself)], move |api, name| {
        let (running, cluster) = (running.clone(), cluster.clone());
        async move {
            let key = (api.namespace.clone(), name.clone());
            let pod = api.find(POD, &name).await?;
            match pod.filter(|pod| pod["metadata"]["labels"][LAUNCHER_LABEL.0] != LAUNCHER_LABEL.1) {
                Some(pod) if is_deleting(&pod) => {
                    if running.lock().remove(&key).is_none() {
                        api.delete(POD, &format!("{name}?gracePeriodSeconds=0")).await?;
                    }
                }
                Some(pod) if pod["spec"]["nodeName"].is_null() => schedule(&api, &pod).await?,
                Some(pod) => {
                    running.lock().entry(key).or_insert_with(|| {
                        let stop = CancellationToken::new();
                        tokio::spawn(
                            Runner {
                                api,
                                pod,
                                cluster,
                                api_port,
                            }
                            .run(stop.clone()),
                        );
                        stop.drop_guard()
                    });
                }
                None => _ = running.lock().remove(&key),
            }
            Ok(())
        }
    })
}

/// Picks a ready Node without taints. Selectors and tolerations are not read.
async fn schedule(api: &Api, pod: &Value) -> Result<()> {
    let nodes = api.within("").list(NODE, "").await?;
    let node = nodes
        .iter()
        .find(|node| is_ready(node) && items(&node["spec"]["taints"]).is_empty());
    let binding = json!({ "metadata": { "name": name(pod) }, "target": { "name": name(node.context("no Node fits")?) } });
    api.post(POD, &format!("{}/binding", name(pod)), binding)
        .await
        .map(drop)
}

/// The local program that stands for an image, and the command to use if the container gives none.
fn program(container: &Value) -> Result<(PathBuf, &'static [&'static str])> {
    let image = text(&container["image"]);
    Ok(match text(&container["command"][0]) {
        command if image == RELEASED_IMAGE => {
            (tool("released").join(command.trim_start_matches("/bin/")), &[])
        }
        _ if image.contains("/cluster-api-operator:") => (tool("operator").join("cluster-api-operator"), &[]),
        "/bin/capkv-provider" => (sandbox::built("capkv-provider"), &[]),
        "/bin/capkv-csi" => (sandbox::built("capkv-csi"), &[]),
        "/bin/capkv-ccm" | "/bin/kubevirt-cloud-controller-manager" => (sandbox::built("capkv-ccm"), &[]),
        "/manager" => (
            clusterctl::program(
                image
                    .rsplit('/')
                    .next()
                    .and_then(|last| last.split(':').next())
                    .unwrap_or(image),
            ),
            &[],
        ),
        "" if image == WEB_IMAGE => (sandbox::built("capkv-lab"), &["/web", "serve", "8080"]),
        "" if image.contains("metallb/controller") => (metallb::file("controller"), &["/controller"]),
        "" if let Some((_, rest)) = image.split_once("/sig-storage/") => {
            let file = csi::sidecar(rest.split(':').next().unwrap_or(rest));
            (file.context("a sidecar needs CSI_SIDECAR_BIN")?, &["/sidecar"])
        }
        _ => bail!("the lab has no program for the image {image}"),
    })
}

struct Runner {
    api: Api,
    pod: Value,
    cluster: String,
    api_port: u16,
}

impl Runner {
    async fn run(self, stop: CancellationToken) {
        while !stop.is_cancelled() {
            if let Err(error) = self.run_once(&stop).await {
                sandbox::log(format!("Pod {}: {error:#}", name(&self.pod)));
                stop.run_until_cancelled(tokio::time::sleep(RESTART_DELAY)).await;
            }
        }
        let _ = self
            .api
            .delete(POD, &format!("{}?gracePeriodSeconds=0", name(&self.pod)))
            .await;
    }

    async fn run_once(&self, stop: &CancellationToken) -> Result<()> {
        let container = &self.pod["spec"]["containers"][0];
        program(container)?;
        let root = format!("pods/{}", text(&self.pod["metadata"]["uid"]));
        let mut empty_mounts = Vec::new();
        for mount in items(&container["volumeMounts"]) {
            if !self.fill(&root, mount).await? {
                empty_mounts.push(mount);
            }
        }
        let aliases = items(&self.pod["spec"]["hostAliases"]).iter();
        let lines = aliases.map(|alias| format!("{} {}\n", text(&alias["ip"]), text(&alias["hostnames"][0])));
        sandbox::write(
            &format!("{root}/etc/hosts"),
            "127.0.0.1 localhost\n".to_owned() + &lines.collect::<String>(),
        )?;
        let host = Host::attach(network::next_address()).await?;
        let mut process = self.start(&host, &root, container)?;

        let report_readiness = async {
            while let Some(url) = probe_url(container, &host)
                && eventually(|| network::get(&url)).await.is_err()
            {}
            self.report(&host, "True").await?;
            std::future::pending().await
        };
        // MetalLB stores its certificate in a Secret, and waits for that to show in its own volume.
        let fill_empty_mounts = async {
            for mount in empty_mounts {
                while !self.fill(&root, mount).await.unwrap_or_default() {
                    tokio::time::sleep(VOLUME_PERIOD).await;
                }
            }
            std::future::pending().await
        };
        let run_others = async {
            let others = items(&self.pod["spec"]["containers"]).iter().skip(1);
            join_all(others.map(|other| self.keep_running(&host, &root, other))).await;
            std::future::pending().await
        };
        tokio::select! {
            failure = run_others => failure,
            failure = report_readiness => failure,
            failure = fill_empty_mounts => failure,
            status = process.ended() => {
                self.report(&host, "False").await?;
                bail!("the container ended: {}", status?)
            }
            () = stop.cancelled() => process.terminate().await.map(drop),
        }
    }

    /// The containers share one root, and so all of their volumes.
    fn start(&self, host: &Host, root: &str, container: &Value) -> Result<Daemon> {
        let (program, default_command) = program(container)?;
        let is_first = *container == self.pod["spec"]["containers"][0];
        let suffix = if is_first {
            String::new()
        } else {
            format!("-{}", text(&container["name"]))
        };
        let mut command = host.command("unshare", "--mount");
        command
            .arg(sandbox::repository().join("test/scripts/pod.sh"))
            .arg(format!("{STATE}/{root}"))
            .arg(program);
        command.args(default_command).args(
            ["command", "args"]
                .iter()
                .flat_map(|field| items(&container[field]))
                .map(text),
        );
        command
            .env_clear()
            .env("PATH", std::env::var("PATH")?)
            .env("HOSTNAME", name(&self.pod));
        command
            .env("KUBERNETES_SERVICE_HOST", GATEWAY.to_string())
            .env("KUBERNETES_SERVICE_PORT", self.api_port.to_string());
        for variable in items(&container["env"]) {
            if variable["valueFrom"]["resourceFieldRef"]["resource"] == "limits.memory" {
                command.env(text(&variable["name"]), memory_limit(container)?.to_string());
                continue;
            }
            let field = format!(
                "/{}",
                text(&variable["valueFrom"]["fieldRef"]["fieldPath"]).replace('.', "/")
            );
            command.env(
                text(&variable["name"]),
                text(self.pod.pointer(&field).unwrap_or(&variable["value"])),
            );
        }
        Daemon::start(
            &format!(
                "{}-{}-{}{suffix}",
                self.cluster,
                self.api.namespace,
                name(&self.pod)
            ),
            &mut command,
        )
    }

    /// Keeps a further container running. One that the lab has no program for is left out, with a line in its log.
    async fn keep_running(&self, host: &Host, root: &str, container: &Value) {
        loop {
            match self.start(host, root, container) {
                Ok(mut process) => drop(process.ended().await),
                Err(error) => return sandbox::log(format!("Pod {}: {error:#}", name(&self.pod))),
            }
            tokio::time::sleep(RESTART_DELAY).await;
        }
    }

    /// Writes a volume's files, and returns whether it has any.
    async fn fill(&self, root: &str, mount: &Value) -> Result<bool> {
        let files = self.files(&mount["name"]).await?;
        for (file, contents) in &files {
            sandbox::write(&format!("{root}{}/{file}", text(&mount["mountPath"])), contents)?;
        }
        Ok(!files.is_empty())
    }

    async fn report(&self, host: &Host, ready: &str) -> Result<()> {
        let (ip, conditions) = (host.address, json!([{ "type": "Ready", "status": ready }]));
        let status = json!({ "phase": "Running", "hostIP": GATEWAY, "podIP": ip, "podIPs": [{ "ip": ip }], "conditions": conditions });
        self.api
            .patch_status(POD, name(&self.pod), status)
            .await
            .map(drop)
    }

    async fn files(&self, volume_name: &Value) -> Result<Vec<(String, Vec<u8>)>> {
        let volume = items(&self.pod["spec"]["volumes"])
            .iter()
            .find(|volume| volume["name"] == *volume_name);
        let volume = volume.context("a mount names no volume")?;
        let entries = |object: Value| object["data"].as_object().cloned().into_iter().flatten();
        if let Some(secret) = volume["secret"]["secretName"].as_str() {
            return entries(self.api.get(SECRET, secret).await?)
                .map(|(key, value)| Ok((key, decode(&value)?)))
                .collect();
        }
        if volume["emptyDir"].is_object() {
            return Ok(vec![(".empty".into(), Vec::new())]);
        }
        // The only projected volume is the ServiceAccount's.
        let config_map = volume["configMap"]["name"].as_str().unwrap_or("kube-root-ca.crt");
        let found = self.api.find(CONFIG_MAP, config_map).await?;
        let found = found.or((volume["configMap"]["optional"] == true).then_some(Value::Null));
        let mut files: Vec<_> = entries(found.with_context(|| format!("no ConfigMap {config_map}"))?)
            .map(|(key, value)| (key, text(&value).into()))
            .collect();
        if !volume["projected"].is_null() {
            let token = self
                .api
                .token(text(&self.pod["spec"]["serviceAccountName"]))
                .await?;
            files.extend([
                ("token".into(), token.into()),
                ("namespace".into(), self.api.namespace.clone().into()),
            ]);
        }
        Ok(files)
    }
}

/// In bytes.
pub fn memory_limit(container: &Value) -> Result<u64> {
    let limit = text(&container["resources"]["limits"]["memory"]);
    match (limit.strip_suffix("Mi"), limit.strip_suffix("Gi")) {
        (Some(count), _) => Ok(count.parse::<u64>()? << 20),
        (_, Some(count)) => Ok(count.parse::<u64>()? << 30),
        _ => bail!("the container has no memory limit in Mi or Gi"),
    }
}

fn probe_url(container: &Value, host: &Host) -> Option<String> {
    let probe = container["readinessProbe"].get("httpGet")?;
    let named = items(&container["ports"])
        .iter()
        .find(|port| port["name"] == probe["port"]);
    let port = named.map_or(&probe["port"], |port| &port["containerPort"]);
    Some(format!(
        "{}://{}:{port}{}",
        text(&probe["scheme"]).to_lowercase(),
        host.address,
        text(&probe["path"])
    ))
}
