//! What a server that is no honest API server can make a client do.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::RawQuery;
use capkv_api::capi::{Cluster, Machine};
use capkv_api::cluster::KubevirtCluster;
use capkv_api::kubevirt::{VirtualMachine, VirtualMachineInstance};
use capkv_api::machine::KubevirtMachine;
use capkv_api::node::Node;
use capkv_api::slice::EndpointSlice;
use k8s_openapi::api::core::v1::{Event, Secret, Service};
use tokio::sync::mpsc;

use crate::client::{Client, Key, Kind};
use crate::controller::cache::{Cache, Health, Watch};
use crate::controller::pass::Pass;

const EMPTY_LIST: &str = r#"{"metadata":{"resourceVersion":"1"},"items":[]}"#;

/// Answers each list with `list`, and each watch with nothing. It tells of each request.
async fn serve(path: &str, list: String) -> (Client, mpsc::UnboundedReceiver<()>) {
    crate::install_crypto();
    let (sender, requests) = mpsc::unbounded_channel();
    let answer = async move |RawQuery(query): RawQuery| {
        let _ = sender.send(());
        if query.unwrap_or_default().contains("watch=true") {
            String::new()
        } else {
            list
        }
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}{path}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, Router::new().fallback(answer)).into_future());
    (
        Client::untrusted(kube::Config::new(url.parse().unwrap())).unwrap(),
        requests,
    )
}

#[tokio::test]
async fn neither_watches_that_end_at_once_nor_endless_pages_come_fast() {
    let endless = r#"{"metadata":{"continue":"more"},"items":[]}"#;
    for (list, count) in [(EMPTY_LIST, 6), (endless, 300)] {
        let ((client, mut requests), start) = (serve("", list.into()).await, Instant::now());
        let _cache = Cache::<Node>::cluster_scoped(&client, Watch::all());
        for _ in 0..count {
            requests.recv().await;
        }
        assert!(start.elapsed() > Duration::from_secs(1), "{list}");
    }
}

#[tokio::test]
async fn a_token_that_makes_the_url_too_long_is_an_error() {
    let list = format!(
        r#"{{"metadata":{{"continue":"{}"}},"items":[]}}"#,
        "a".repeat(65_000)
    );
    let (client, _requests) = serve(&format!("/{}", "b".repeat(1000)), list).await;
    let error = client.list::<Node>("", "").await.unwrap_err().to_string();
    assert!(error.contains("too long"), "{error}");
}

#[tokio::test]
async fn a_list_is_limited_by_the_memory_that_it_takes() {
    let list = format!(
        r#"{{"metadata":{{"continue":"more"}},"items":[{}{{}}]}}"#,
        "{},".repeat(50_000)
    );
    let (client, requests) = serve("", list).await;
    let error = client.list::<Service>("", "").await.unwrap_err().to_string();
    assert!(error.contains("too many") && requests.len() <= 2, "{error}");
}

fn paused_runtime() -> tokio::runtime::Runtime {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_time().start_paused(true).build().unwrap()
}

const METADATA: &str = r#""metadata":{"name":"a","resourceVersion":"2","creationTimestamp":"2026-01-01T00:00:00Z","labels":{"b":"c"}}"#;

#[test]
fn fuzz_api_replies() {
    async fn read<K: Kind>(client: &Client) -> bool {
        let is_listed = client.list::<K>("", "").await.is_ok();
        client.get::<K>(&Key::new("", "a")).await.is_ok() || is_listed
    }
    let conditions =
        r#""conditions":[{"type":"Ready","status":"True","lastTransitionTime":"2026-01-01T00:00:00Z"}]"#;
    let samples = [
        format!(
            r#"200 {{{METADATA},"spec":{{"ports":[{{"port":80,"targetPort":"a"}}]}},"status":{{{conditions}}},"data":{{"a":"YQ=="}}}}"#
        ),
        format!(
            r#"200 {{"metadata":{{"continue":""}},"items":[{{{METADATA},"spec":{{"virtualMachineTemplate":{{"spec":{{"a":1.5}}}}}}}}]}}"#
        ),
        r#"404 {"kind":"Status","status":"Failure","reason":"NotFound","code":404,"details":{"name":"a"}}"#
            .into(),
    ];
    capkv_fuzz::run(&samples.each_ref().map(String::as_str), |input| {
        let Some((Ok(status), body)) = input
            .split_at_checked(3)
            .map(|(code, body)| (http::StatusCode::from_bytes(code), body))
        else {
            return false;
        };
        let body = body.to_vec();
        paused_runtime().block_on(async {
            let client = Client::answered_by(move |_| (status, body.clone()));
            // One kind for each input, so that many more are tried.
            match input.len() % 11 {
                0 => read::<Cluster>(&client).await,
                1 => read::<Machine>(&client).await,
                2 => read::<KubevirtCluster>(&client).await,
                3 => read::<KubevirtMachine>(&client).await,
                4 => read::<VirtualMachine>(&client).await,
                5 => read::<VirtualMachineInstance>(&client).await,
                6 => read::<EndpointSlice>(&client).await,
                7 => read::<Event>(&client).await,
                8 => read::<Secret>(&client).await,
                9 => read::<Service>(&client).await,
                _ => client.serves::<Node>().await.is_ok(),
            };
            read::<Node>(&client).await
        })
    });
}

#[test]
fn fuzz_watch_streams() {
    let event = |kind| format!("{{\"type\":\"{kind}\",\"object\":{{{METADATA}}}}}\n");
    let bookmark = r#"{"type":"BOOKMARK","object":{"kind":"Node","apiVersion":"v1","metadata":{"resourceVersion":"3"}}}"#;
    let expiry =
        r#"{"type":"ERROR","object":{"kind":"Status","status":"Failure","reason":"Expired","code":410}}"#;
    let samples = [
        format!("{}{}{bookmark}\n", event("ADDED"), event("MODIFIED")),
        format!(
            "{}{}{}{expiry}\n",
            event("ADDED"),
            event("DELETED"),
            event("ADDED")
        ),
    ];
    capkv_fuzz::run(&samples.each_ref().map(String::as_str), |input| {
        let stream = input.to_vec();
        paused_runtime().block_on(async {
            let requests = Arc::new(parking_lot::Mutex::new(0));
            let counter = requests.clone();
            let client = Client::answered_by(move |query| {
                *counter.lock() += 1;
                let is_watch = query.contains("watch=true");
                (
                    http::StatusCode::OK,
                    if is_watch {
                        stream.clone()
                    } else {
                        EMPTY_LIST.into()
                    },
                )
            });
            let watch = Watch::<Node>::all().group_by(|node| Some(Key::new("", node.provider_id()?)));
            let cache = Cache::cluster_scoped(&client, watch);
            tokio::time::sleep(Duration::from_millis(50)).await;
            let has_objects = cache.count() > 0;
            tokio::time::sleep(Duration::from_millis(250)).await;
            assert!(*requests.lock() <= 8 && cache.health(&Pass::unwatched()) == Health::Synced);
            has_objects
        })
    });
}
