//! A registry that can only be pulled from. It serves the layers in `.tools/layers` as images, so that
//! hosts pull as they do anywhere, and a wrong name fails as it does anywhere.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{StatusCode, Uri};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::sandbox;
use crate::stand_in::Task;

/// The hosts' containerd is configured with this too.
pub const REGISTRY: &str = "198.18.0.1:5000";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const CHUNK: u64 = 1 << 20;

/// The image configurations that manifests have named, by digest.
type Configs = Arc<Mutex<HashMap<String, String>>>;

pub async fn start() -> Result<Task> {
    let listener = tokio::net::TcpListener::bind(REGISTRY).await?;
    let routes = axum::Router::new().fallback(serve).with_state(Configs::default());
    Ok(Task::new(tokio::spawn(async move {
        _ = axum::serve(listener, routes).await
    })))
}

/// An image's layers, user and command, by the last part of its name. Its tag is not read.
fn describe(name: &str) -> (Vec<&str>, &'static str, Vec<String>) {
    let program = vec![format!("/usr/bin/{name}")];
    match name {
        "virt-handler" => (vec!["system", "kubevirt"], "0", program),
        "virt-launcher" => (vec!["system", "kubevirt"], "107", program),
        _ if name.starts_with("virt-") => (vec!["system", "kubevirt"], "1001", program),
        _ if name.starts_with("cdi-") => (vec!["system", "cdi"], "1001", program),
        "controller" | "speaker" => (vec![name], "0", vec![format!("/{name}")]),
        "pause" => (
            vec![name],
            "65535",
            ["/busybox", "sleep", "2147483647"].map(String::from).into(),
        ),
        "capkv" => (vec![name], "65532:65532", vec!["/bin/capkv-provider".into()]),
        // Cluster API's controllers, whose manifests name the command, and container disks.
        _ => (vec![name], "65532", Vec::new()),
    }
}

async fn serve(State(configs): State<Configs>, uri: Uri) -> Response {
    let parts: Vec<&str> = uri.path().rsplit('/').collect();
    let found = match parts[..] {
        [_, "manifests", name, ..] => manifest(name, &configs),
        [digest, "blobs", name, ..] => blob(name, digest, &configs),
        _ => Ok(StatusCode::OK.into_response()),
    };
    found.unwrap_or_else(|_| StatusCode::NOT_FOUND.into_response())
}

fn manifest(name: &str, configs: &Configs) -> Result<Response> {
    let (names, user, command) = describe(name);
    let mut layers = Vec::new();
    for name in names {
        let (file, digest) = layer(name)?;
        let kind = "application/vnd.oci.image.layer.v1.tar";
        layers.push(json!({ "mediaType": kind, "digest": digest, "size": file.metadata()?.len() }));
    }
    let digests: Vec<&Value> = layers.iter().map(|layer| &layer["digest"]).collect();
    let config = json!({
        "os": "linux", "architecture": "amd64",
        "config": { "User": user, "Entrypoint": command, "Env": ["PATH=/usr/sbin:/usr/bin"] },
        "rootfs": { "type": "layers", "diff_ids": digests },
    })
    .to_string();
    let kind = "application/vnd.oci.image.config.v1+json";
    let described = json!({ "mediaType": kind, "digest": sha256(&config), "size": config.len() });
    configs.lock().insert(sha256(&config), config);
    let manifest =
        json!({ "schemaVersion": 2, "mediaType": MANIFEST, "config": described, "layers": layers })
            .to_string();
    let digest = [("docker-content-digest", sha256(&manifest))];
    Ok(([(CONTENT_TYPE, MANIFEST)], digest, manifest).into_response())
}

fn blob(name: &str, wanted: &str, configs: &Configs) -> Result<Response> {
    if let Some(config) = configs.lock().get(wanted) {
        return Ok(config.clone().into_response());
    }
    let mut layers = describe(name).0.into_iter().flat_map(layer);
    let (file, _) = layers
        .find(|(_, digest)| digest == wanted)
        .context("no such blob")?;
    Ok(([(CONTENT_LENGTH, file.metadata()?.len())], stream(&file)?).into_response())
}

/// A layer's file and digest.
fn layer(name: &str) -> Result<(PathBuf, String)> {
    let folder = sandbox::repository().join(".tools/layers").join(name);
    let digest = std::fs::read_to_string(folder.join("digest"))?;
    Ok((folder.join("layer.tar"), format!("sha256:{}", digest.trim())))
}

fn stream(path: &Path) -> Result<Body> {
    let file = File::open(path)?;
    let chunks = std::iter::from_fn(move || {
        let mut chunk = Vec::with_capacity(CHUNK as usize);
        match (&file).take(CHUNK).read_to_end(&mut chunk) {
            Ok(0) => None,
            read => Some(read.map(|_| chunk)),
        }
    });
    Ok(Body::from_stream(futures::stream::iter(chunks)))
}

fn sha256(text: &str) -> String {
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, text.as_bytes());
    digest
        .as_ref()
        .iter()
        .fold("sha256:".into(), |hex, byte| format!("{hex}{byte:02x}"))
}
