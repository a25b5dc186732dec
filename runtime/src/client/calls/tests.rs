use k8s_openapi::api::core::v1::Secret;

use super::*;

#[tokio::test]
async fn a_credential_plugins_output_is_never_quoted() {
    crate::install_crypto();
    for (script, words) in [
        ("echo $A; exit 3", "exit status: 3"),
        ("echo \"{token: $A\"", "cannot be read"),
    ] {
        let exec =
            json!({ "command": "sh", "args": ["-c", script], "env": [{ "name": "A", "value": "hush" }] });
        let mut config = kube::Config::new("https://127.0.0.1:1".parse().unwrap());
        (config.auth_info.exec, config.root_cert) = (serde_json::from_value(exec).unwrap(), Some(Vec::new()));
        let error = Client::new(config).err().unwrap().to_string();
        assert!(error.contains(words) && !error.contains("hush"), "{error}");
    }
}

async fn client_of(routes: axum::Router) -> Client {
    Client::new(config_of(routes).await).unwrap()
}

async fn config_of(routes: axum::Router) -> kube::Config {
    crate::install_crypto();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move { axum::serve(listener, routes).await });
    let mut config = kube::Config::new(url.parse().unwrap());
    config.root_cert = Some(Vec::new());
    config
}

#[tokio::test]
async fn a_deadline_is_for_each_page_of_a_list() {
    const LIMIT: Duration = Duration::from_secs(2);
    let start = std::time::Instant::now();
    let page = async move || {
        tokio::time::sleep(LIMIT / 20).await;
        let more = (start.elapsed() < LIMIT * 5 / 4).then_some("more");
        json!({ "metadata": { "continue": more }, "items": [] }).to_string()
    };
    let slow = client_of(axum::Router::new().fallback(page)).await;
    assert_eq!(
        slow.with_deadline(LIMIT).list::<Secret>("a", "").await,
        Ok(vec![])
    );

    let silent = client_of(axum::Router::new().fallback(std::future::pending::<()>)).await;
    let listed = silent.with_deadline(LIMIT / 20).list::<Secret>("a", "").await;
    assert!(listed.unwrap_err().to_string().contains("within 100ms"));
}

/// Answers every request alike, as a gateway does that has lost its route.
async fn behind_gateway(code: u16, page: &'static str) -> Client {
    let answer = async move || (http::StatusCode::from_u16(code).unwrap(), page);
    client_of(axum::Router::new().fallback(answer)).await
}

/// A gateway sends 404 until its API server listens, and that server's first list has only its own group.
#[tokio::test]
async fn only_a_ready_api_server_proves_that_a_kind_is_absent() {
    use axum::routing::get;
    use capkv_api::kubevirt::VirtualMachine;
    let groups = r#"{"groups": [{"name": "apiregistration.k8s.io", "versions": []}]}"#;
    for (readiness, expected) in [(500, None), (404, None), (200, Some(false))] {
        let readiness = http::StatusCode::from_u16(readiness).unwrap();
        let routes = axum::Router::new()
            .route("/apis", get(groups))
            .route("/readyz", get(readiness));
        let client = client_of(routes).await;
        assert_eq!(
            client.serves::<VirtualMachine>().await.ok(),
            expected,
            "{readiness}"
        );
        let listed = client.list_if_served::<VirtualMachine>("a", "").await;
        assert_eq!(listed.is_ok(), expected.is_some(), "{readiness}");
    }
}

#[tokio::test]
async fn a_gateways_page_proves_nothing() {
    use capkv_api::kubevirt::VirtualMachine;
    let vm: VirtualMachine =
        serde_json::from_value(json!({ "metadata": { "namespace": "a", "name": "b" } })).unwrap();
    for (code, page) in [
        (404, "404 page not found"),
        (404, r#"{"message": "no route"}"#),
        (404, r#"{"code": 404, "message": "no route"}"#),
        (
            404,
            r#"{"code": 404, "reason": "NotFound", "details": {"name": "a-tenant-of-the-gateway"}}"#,
        ),
        (403, "<html>Forbidden</html>"),
        (409, "Conflict"),
        (200, "{}"),
    ] {
        let client = behind_gateway(code, page).await;
        let error = client.get::<VirtualMachine>(&Key::of(&vm)).await.unwrap_err();
        assert!(!error.is_forbidden() && !error.is_conflict(), "{page}");
        assert!(
            client.list_if_served::<VirtualMachine>("a", "").await.is_err(),
            "{page}"
        );
        assert!(
            code == 200 || client.delete(&vm, DeleteParams::default()).await.is_err(),
            "{page}"
        );
    }
}

#[test]
fn names_cannot_leave_their_path() {
    assert!(object_request::<Secret>(&Key::new("a", "system:B.c")).is_ok());
    for (namespace, name) in [
        ("a", "../b"),
        ("a", ".."),
        ("a", ""),
        ("a", "b?watch=1"),
        ("a/../b", "c"),
    ] {
        assert!(
            object_request::<Secret>(&Key::new(namespace, name)).is_err(),
            "{namespace} {name}"
        );
    }
}

/// kube's own stack would repeat the creation, which may have landed.
#[tokio::test]
async fn a_proxied_call_follows_the_same_rules_as_a_direct_one() {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
    use tokio::net::{TcpListener, TcpStream};

    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let answer = async || match CALLS.fetch_add(1, Ordering::Relaxed) {
        0 => http::StatusCode::GATEWAY_TIMEOUT,
        _ => http::StatusCode::CONFLICT,
    };
    let mut config = config_of(axum::Router::new().fallback(answer)).await;
    let proxy = TcpListener::bind("127.0.0.1:0").await.unwrap();
    config.proxy_url = Some(
        format!("http://a:b@{}", proxy.local_addr().unwrap())
            .parse()
            .unwrap(),
    );
    let (heads, mut received) = tokio::sync::mpsc::unbounded_channel();
    tokio::spawn(async move {
        let mut caller = BufReader::new(proxy.accept().await.unwrap().0);
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            caller.read_line(&mut head).await.unwrap();
        }
        let mut server = TcpStream::connect(head.split(' ').nth(1).unwrap()).await.unwrap();
        heads.send(head).unwrap();
        caller.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
        tokio::io::copy_bidirectional(&mut caller, &mut server).await
    });
    let error = Client::new(config)
        .unwrap()
        .create::<Secret>("a", &Secret::default())
        .await
        .unwrap_err();
    assert_eq!((error.code, CALLS.load(Ordering::Relaxed)), (Some(504), 1));
    assert!(received.try_recv().unwrap().contains("Basic YTpi"));
}

#[tokio::test]
async fn an_answer_over_the_limit_is_known_by_its_kind() {
    for (length, is_too_large) in [(1, false), (100, true)] {
        let page = format!(
            r#"{{"metadata": {{"name": "b"}}, "x": [{}0]}}"#,
            "{},".repeat(length)
        );
        let client = Client::with_limit(config_of(axum::Router::new().fallback(page)).await, 4000).unwrap();
        let answer = client.get::<Secret>(&Key::new("a", "b")).await;
        assert_eq!(
            answer.err().map(|error| error.is_too_large()),
            is_too_large.then_some(true)
        );
    }
    assert!(!Error::other("its answer is too large").is_too_large());
}
