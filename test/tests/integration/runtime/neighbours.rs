//! One namespace's or caller's trouble is no other's.

use std::net::Ipv4Addr;

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::network::{self, GATEWAY, next_port};
use capkv_lab::plane::ADMIN_TOKEN;
use capkv_lab::wait::eventually;
use futures::future::try_join_all;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::capped::{capped_provider, shipped_limit};
use crate::support::fixtures::*;

capkv_lab::tests![
    a_bad_secret_harms_only_its_own_users,
    a_webhook_that_hangs_holds_up_only_its_own_cluster,
    unfinished_requests_take_little_and_delay_no_probe,
];

async fn a_bad_secret_harms_only_its_own_users() -> Result<()> {
    let (plane, api) = (
        unattended().await?,
        unattended().await?.namespace(&unique("test")).await?,
    );
    let entry = json!({
        "manager": "a", "operation": "Update", "apiVersion": "v1", "time": "9999-12-31T23:59:59Z",
        "fieldsType": "FieldsV1", "fieldsV1": { "f:type": {} },
    });
    api.create(SECRET, "0-far-future", json!({})).await?;
    let stored = api
        .patch(
            SECRET,
            "0-far-future",
            json!({ "metadata": { "managedFields": [entry] } }),
        )
        .await?;
    assert!(stored.to_string().contains("9999-12-31"));
    let long = plane.kubeconfig_text(
        ADMIN_TOKEN,
        "default",
        Some(&format!("{GATEWAY}:1/{}", "a".repeat(65_480))),
    );
    api.create_secret("infra", "kubeconfig", long).await?;
    let mut provider = capped_provider(
        plane,
        shipped_limit("provider")?,
        &format!("--namespace={}", api.namespace),
    )
    .await?;

    cluster(
        &api,
        json!({ "spec": { "infraClusterSecretRef": { "name": "infra" } } }),
    )
    .await?;
    assert_explains(
        &api.until_reason(KV_CLUSTER, "c", "InvalidInfraCredentials")
            .await?,
        "longer than 2048",
    );
    // Only the watch of Secrets can tell the provider of this.
    let mended = plane.kubeconfig_text(ADMIN_TOKEN, &api.namespace, None);
    api.patch(SECRET, "infra", json!({ "stringData": { "kubeconfig": mended } }))
        .await?;
    api.until_reason(KV_CLUSTER, "c", "Ready").await?;
    assert!(provider.terminate().await?.success());
    Ok(())
}

async fn a_webhook_that_hangs_holds_up_only_its_own_cluster() -> Result<()> {
    let (plane, _stand_ins) = start_unattended("hanging").await?;
    let _provider = provider(&plane, "--concurrency=2").await?;
    let (stuck, healthy) = (plane.namespace("stuck").await?, plane.namespace("healthy").await?);
    tokio::try_join!(
        ready_cluster(&stuck, json!({})),
        ready_cluster(&healthy, json!({}))
    )?;
    let webhook = TcpListener::bind((Ipv4Addr::LOCALHOST, next_port())).await?;
    let hanging = json!({
        "name": "hang.lab.test", "admissionReviewVersions": ["v1"], "sideEffects": "None", "timeoutSeconds": 30,
        "clientConfig": { "url": format!("https://{}/", webhook.local_addr()?) },
        "namespaceSelector": { "matchLabels": { "kubernetes.io/metadata.name": "stuck" } },
        "rules": [{ "apiGroups": ["kubevirt.io"], "apiVersions": ["*"], "resources": ["virtualmachines"], "operations": ["CREATE"] }],
    });
    plane
        .api
        .create(VALIDATING_WEBHOOKS, "hang", json!({ "webhooks": [hanging] }))
        .await?;
    let names: Vec<_> = (0..40).map(|index| format!("m-{index}")).collect();
    try_join_all(names.iter().map(|name| machine(&stuck, name, json!({})))).await?;
    let _held = webhook.accept().await?;

    // Each of its three passes would otherwise wait for one of the others to fail, after ten seconds.
    ready_machine(&healthy, "m").await?;
    let machines = stuck.list(KV_MACHINE, "").await?;
    let failed = machines
        .iter()
        .filter(|machine| condition(machine, "Ready")["reason"] == "VMCreateFailed");
    assert!(failed.count() <= 2, "the healthy machine waited for the others");
    Ok(())
}

async fn unfinished_requests_take_little_and_delay_no_probe() -> Result<()> {
    let (plane, port) = (unattended().await?, next_port());
    let provider = capped_provider(
        plane,
        shipped_limit("provider")?,
        &format!("--namespace=none --health-addr=:{port}"),
    )
    .await?;
    let url = format!("http://127.0.0.1:{port}/readyz");
    eventually(|| network::get(&url)).await?;
    let before = provider.usage()?.0;

    let mut callers = Vec::new();
    for length in [400_000, 30_000] {
        for _ in 0..400 {
            let mut caller = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
            // One that is too long is cut off while it writes.
            let _ = caller
                .write_all(format!("GET / HTTP/1.1\r\nA: {}", "a".repeat(length)).as_bytes())
                .await;
            callers.push(caller);
        }
        network::get(&url).await?;
    }
    let added = provider.usage()?.0 - before;
    assert!(added < 24.0, "{added} MiB");
    for mut caller in callers {
        let closed = async { _ = caller.read_to_end(&mut Vec::new()).await };
        tokio::time::timeout(capkv_lab::wait::PATIENCE, closed).await?;
    }
    Ok(())
}
