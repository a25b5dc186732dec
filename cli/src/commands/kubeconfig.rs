//! `get kubeconfig`: the infra cluster's address with the ServiceAccount's token, and nothing of the operator's.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use capkv_api::meta::Meta;
use capkv_runtime::client::{Client, Key};
use capkv_runtime::client::{kubeconfig, secret};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{Secret, ServiceAccount};
use kube::config::Cluster;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::commands::credentials::{self, ACCOUNT};
use crate::flags::for_a_tenant;
use crate::output;
use crate::read::kinds;
use crate::read::session::Session;

const TOKEN_TIMEOUT: Duration = Duration::from_secs(30);
const TOKEN_INTERVAL: Duration = Duration::from_millis(100);
const PRIVATE: u32 = 0o600;

pub async fn run(session: &Session, file: Option<&Path>) -> Result<()> {
    let (client, namespace) = (&session.reader.client, session.namespace.as_str());
    let (name, cluster) = session
        .cluster()
        .context("the cluster's address must come from a kubeconfig")?;
    let account = Key::new(namespace, ACCOUNT);
    let found = client.get::<ServiceAccount>(&account).await;
    if !matches!(found, Ok(Some(_))) {
        // Someone who asks in a namespace of Clusters most likely wants one of theirs.
        let clusters = session
            .reader
            .list::<kinds::Cluster>(namespace, "")
            .await
            .unwrap_or_default();
        if let Some(cluster) = clusters.first() {
            bail!(for_a_tenant(cluster.name(), Some(namespace)));
        }
        found.with_context(|| format!("cannot read ServiceAccount {account}"))?;
        bail!(
            "ServiceAccount {account} does not exist; {}. For those credentials, first run `capkv apply credentials -n {namespace}`",
            for_a_tenant("CLUSTER", None)
        );
    }
    let (token, secret) = issued(client, &credentials::token_secret(client, namespace).await?).await?;
    let cluster = portable(cluster, secret::value(&secret, "ca.crt"))?;
    let user = format!("{namespace}-token-user");
    let text = serde_saphyr::to_string(&json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{ "name": name, "cluster": cluster }],
        "users": [{ "name": user, "user": { "token": token } }],
        "contexts": [{ "name": namespace, "context": { "cluster": name, "user": user, "namespace": namespace } }],
        "current-context": namespace,
    }))?;
    match kubeconfig::untrusted(text.as_bytes()) {
        Err(refusal) => output::note(&format!(
            "warning: the provider will refuse this kubeconfig: {refusal}"
        )),
        Ok(config)
            if matches!(
                config.cluster_url.host(),
                Some("localhost" | "127.0.0.1" | "[::1]")
            ) =>
        {
            output::note(
                "warning: its server is on this computer; put in an address that the provider can reach",
            );
        }
        Ok(_) => {}
    }
    match file {
        Some(path) => write_private(path, &text).with_context(|| format!("cannot write {}", path.display())),
        None => Ok(output::print(&text)?),
    }
}

async fn issued(client: &Client, key: &Key) -> Result<(String, Secret)> {
    let start = Instant::now();
    while start.elapsed() < TOKEN_TIMEOUT {
        if let Some(secret) = client
            .get(key)
            .await
            .with_context(|| format!("cannot read Secret {key}"))?
            && let Some(token) = secret::value(&secret, "token").filter(|token| !token.is_empty())
        {
            return Ok((String::from_utf8_lossy(token).into_owned(), secret));
        }
        sleep(TOKEN_INTERVAL).await;
    }
    bail!("Kubernetes put no token in Secret {key}; is kube-controller-manager running?")
}

/// The provider refuses file paths, proxies and unverified servers.
fn portable(cluster: &Cluster, own_authority: Option<&[u8]>) -> Result<Value> {
    let authority = match (
        &cluster.certificate_authority_data,
        &cluster.certificate_authority,
    ) {
        (Some(inline), _) => json!(inline),
        (None, Some(path)) => {
            json!(ByteString(
                fs::read(path).with_context(|| format!("cannot read {path}"))?
            ))
        }
        _ if cluster.insecure_skip_tls_verify == Some(true) => {
            output::note(
                "warning: your kubeconfig does not verify the server; this one trusts the CA that it gave",
            );
            json!(own_authority.map(|pem| ByteString(pem.into())))
        }
        _ => Value::Null,
    };
    if cluster.proxy_url.is_some() {
        output::note("warning: proxy-url is left out; set HTTPS_PROXY for the controllers instead");
    }
    let fields = [
        ("server", json!(cluster.server)),
        ("certificate-authority-data", authority),
        ("tls-server-name", json!(cluster.tls_server_name)),
    ];
    Ok(fields.into_iter().filter(|(_, value)| !value.is_null()).collect())
}

fn write_private(path: &Path, text: &str) -> io::Result<()> {
    let mut file = File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .mode(PRIVATE)
        .open(path)?;
    // One that existed keeps its mode, and a device or a pipe is not ours to change.
    if file.metadata()?.is_file() {
        file.set_permissions(Permissions::from_mode(PRIVATE))?;
        file.set_len(0)?;
    }
    file.write_all(text.as_bytes())
}
