//! A kubeconfig and the proxy variables mean what they mean to kubectl, which each case is given too.

use std::ffi::OsStr;

use anyhow::{Context, Result, ensure};
use capkv_lab::api::{encode, merged, text};
use capkv_lab::network::{GATEWAY, SERVICE_RANGE};
use capkv_lab::plane::{ADMIN_TOKEN, Plane};
use capkv_lab::process::{Daemon, command, feed, run};
use capkv_lab::stand_in::Task;
use capkv_lab::{pki, sandbox};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::Command;

use crate::support::fixtures::*;

capkv_lab::tests![every_kubeconfig_and_proxy_that_kubectl_takes_is_taken];

const NAME: &str = "api.corp.example.test";
/// Both lead to the sandbox itself.
const ADDRESSES: [&str; 2] = ["127.0.0.2", "127.0.0.3"];

/// Runs a program to which [`NAME`] has the two addresses.
fn with_hosts(program: impl AsRef<OsStr>, arguments: &str) -> Result<Command> {
    let hosts = sandbox::write(
        "two-addresses",
        ADDRESSES.map(|address| format!("{address} {NAME}\n")).concat(),
    )?;
    let mut unshare = command("unshare", "--mount sh -c");
    unshare
        .arg(format!(
            "mount --bind {hosts} /etc/hosts && exec \"$0\" {arguments}"
        ))
        .arg(program);
    Ok(unshare)
}

async fn ensure_both_connect(
    case: &str,
    kubeconfig: impl AsRef<[u8]>,
    environment: &[(&str, &str)],
) -> Result<()> {
    let file = sandbox::write(&unique("kubeconfig"), kubeconfig)?;
    let mut kubectl = with_hosts(
        "kubectl",
        &format!("--kubeconfig={file} get --raw /api/v1/namespaces/default"),
    )?;
    kubectl
        .envs(environment.iter().copied())
        .env("HOME", sandbox::STATE);
    let arguments = format!("--kubeconfig={file} --health-addr=0 --diagnostics-address=0 --webhook-port=0");
    let mut provider = with_hosts(sandbox::built("capkv-provider"), &arguments)?;
    let provider = Daemon::start(&unique("provider"), provider.envs(environment.iter().copied()))?;
    run(&mut kubectl)
        .await
        .with_context(|| format!("kubectl: {case}"))?;
    // Only a known user is told which kinds there are.
    until_logged(&provider, "install Cluster API")
        .await
        .context(case.to_owned())
}

/// Sends every connection to this port, whether it is asked by HTTP or by SOCKS.
async fn start_proxy(port: u16) -> Result<(String, Task)> {
    async fn serve(mut caller: TcpStream, port: u16) -> Result<()> {
        let mut request = [0; 1024];
        ensure!(caller.read(&mut request).await? > 0);
        if request.starts_with(b"CONNECT") {
            caller.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
        } else {
            caller.write_all(&[5, 0]).await?;
            ensure!(caller.read(&mut request).await? > 0);
            caller.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
        }
        let mut server = TcpStream::connect((GATEWAY, port)).await?;
        Ok(tokio::io::copy_bidirectional(&mut caller, &mut server)
            .await
            .map(drop)?)
    }
    let listener = TcpListener::bind((GATEWAY, 0)).await?;
    let address = listener.local_addr()?.to_string();
    let task = tokio::spawn(async move {
        while let Ok((caller, _)) = listener.accept().await {
            tokio::spawn(serve(caller, port));
        }
    });
    Ok((address, Task::new(task)))
}

async fn every_kubeconfig_and_proxy_that_kubectl_takes_is_taken() -> Result<()> {
    let (served, client) = (
        pki::own_authority_p521("own.test")?,
        pki::version_1_administrator()?,
    );
    let file = |contents: &str| sandbox::write(&unique("pem"), contents);
    let arguments = format!(
        "--client-ca-file={} --tls-sni-cert-key={},{}:own.test",
        file(&client.authority)?,
        file(&served.certificate)?,
        file(&served.key)?
    );
    let plane = Plane::start_with(&unique("connections"), SERVICE_RANGE, &arguments).await?;
    let usual: Value = plane.kubeconfig_text(ADMIN_TOKEN, "default", None).parse()?;
    let with = |cluster: Value, user: Value| {
        let mut config = usual.clone();
        config["clusters"][0]["cluster"] = merged(config["clusters"][0]["cluster"].take(), cluster);
        config["users"][0]["user"] = merged(config["users"][0]["user"].take(), user);
        config.to_string()
    };
    let of_cluster = |cluster: Value| with(cluster, json!({}));

    let authority = text(&usual["clusters"][0]["cluster"]["certificate-authority-data"]);
    let wrapped = format!("{}\n{}\n", &authority[..64], &authority[64..]);
    ensure_both_connect(
        "wrapped base64",
        of_cluster(json!({ "certificate-authority-data": wrapped })),
        &[],
    )
    .await?;
    let empty = with(
        json!({ "proxy-url": "", "certificate-authority": "" }),
        json!({ "client-certificate": "", "client-key-data": "", "as": "" }),
    );
    ensure_both_connect("empty settings", empty, &[]).await?;
    let utf_16: Vec<u8> = format!("\u{feff}{usual}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    ensure_both_connect("UTF-16", utf_16, &[]).await?;

    let own =
        json!({ "tls-server-name": "own.test", "certificate-authority-data": encode(&served.authority) });
    ensure_both_connect("a served authority with a P-521 key", of_cluster(own), &[]).await?;
    let old = json!({ "token": null, "client-certificate-data": encode(&client.certificate), "client-key-data": encode(&client.key) });
    ensure_both_connect(
        "a version 1 client certificate with a P-521 key",
        with(json!({}), old),
        &[],
    )
    .await?;

    let (proxy, _serving) = start_proxy(plane.port).await?;
    let (direct, closed) = (
        format!("https://{NAME}:{}", plane.port),
        format!("https://{NAME}:1"),
    );
    for value in [proxy.clone(), format!("socks5://{proxy}")] {
        ensure_both_connect(
            &value,
            of_cluster(json!({ "server": closed })),
            &[("HTTPS_PROXY", &value)],
        )
        .await?;
    }
    let excepted = [("HTTPS_PROXY", "127.0.0.1:1"), ("NO_PROXY", ",example.test")];
    ensure_both_connect("NO_PROXY", of_cluster(json!({ "server": direct })), &excepted).await?;
    let stated = of_cluster(json!({ "server": closed, "proxy-url": format!("http://{proxy}") }));
    ensure_both_connect("proxy-url despite NO_PROXY", stated, &excepted).await?;

    // The resolver chooses the order, so each is the silent one in turn. kubectl would wait 15 seconds for it.
    let kubeconfig = sandbox::write(&unique("kubeconfig"), of_cluster(json!({ "server": direct })))?;
    for silent in ADDRESSES {
        let rules = format!(
            "table ip silent {{ chain out {{ type filter hook input priority 0; ip daddr {silent} tcp dport {} drop; }}; }}\n",
            plane.port
        );
        feed(&mut command("nft", "-f -"), &rules).await?;
        let arguments =
            format!("--kubeconfig={kubeconfig} --health-addr=0 --diagnostics-address=0 --webhook-port=0");
        let provider = Daemon::start(
            &unique("provider"),
            &mut with_hosts(sandbox::built("capkv-provider"), &arguments)?,
        )?;
        until_logged(&provider, "install Cluster API").await?;
        run(&mut command("nft", "delete table ip silent")).await?;
    }
    Ok(())
}
