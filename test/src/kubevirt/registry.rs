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

use crate::stand_in::Task;
use crate::{network, sandbox};

/// The hosts' containerd is configured with this too.
pub const REGISTRY: &str = "198.18.0.1:5000";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const CHUNK: u64 = 1 << 20;

/// The programs of `CSI_SIDECAR_BIN`, `FLANNEL_BIN` and `GO_CSI_BIN`, by how the names of their images end.
const GIVEN_PROGRAMS: [(&str, &str); 8] = [
    ("-attacher", "csi-attacher"),
    ("-provisioner", "csi-provisioner"),
    ("-registrar", "csi-node-driver-registrar"),
    ("-resizer", "csi-resizer"),
    ("-snapshotter", "csi-snapshotter"),
    ("flannel", "flanneld"),
    ("kubevirt-csi-driver", "kubevirt-csi-driver"),
    ("livenessprobe", "livenessprobe"),
];

/// The manifests and image configurations that have been given out or named, by digest.
type Documents = Arc<Mutex<HashMap<String, String>>>;

pub async fn start() -> Result<Task> {
    let listener = tokio::net::TcpListener::bind(REGISTRY).await?;
    let routes = axum::Router::new()
        .fallback(serve)
        .with_state(Documents::default());
    Ok(Task::new(tokio::spawn(async move {
        _ = axum::serve(listener, routes).await
    })))
}

/// The digest of an image such as `lab/node`, by which it can be pulled from then on.
pub async fn digest_of(repository: &str, tag: &str) -> Result<String> {
    let manifest = network::get(&format!("http://{REGISTRY}/v2/{repository}/manifests/{tag}")).await?;
    Ok(sha256(&manifest))
}

/// An image's layers, user and command, by the last part of its name. Only capkv's images differ by their tags.
fn describe<'a>(name: &'a str, tag: &str) -> (Vec<&'a str>, &'static str, Vec<String>) {
    if let Some((_, program)) = GIVEN_PROGRAMS.iter().find(|(ending, _)| name.ends_with(ending)) {
        return (vec!["links", program], "0", vec![format!("/{program}")]);
    }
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
        "capkv" if tag.ends_with("-csi") => (vec!["links", name], "0", vec!["/bin/capkv-csi".into()]),
        "capkv" => (vec![name], "65532:65532", vec!["/bin/capkv-provider".into()]),
        // Cluster API's controllers, whose manifests name the command, and container disks.
        _ => (vec![name], "65532", Vec::new()),
    }
}

async fn serve(State(documents): State<Documents>, uri: Uri) -> Response {
    let parts: Vec<&str> = uri.path().rsplit('/').collect();
    let found = match parts[..] {
        [reference, "manifests", name, ..] => manifest(name, reference, &documents),
        [digest, "blobs", ..] => blob(digest, &documents),
        _ => Ok(StatusCode::OK.into_response()),
    };
    found.unwrap_or_else(|_| StatusCode::NOT_FOUND.into_response())
}

fn manifest(name: &str, reference: &str, documents: &Documents) -> Result<Response> {
    let known = documents.lock().get(reference).cloned();
    let manifest = known.map_or_else(|| write_manifest(name, reference, documents), Ok)?;
    let digest = [("docker-content-digest", sha256(&manifest))];
    Ok(([(CONTENT_TYPE, MANIFEST)], digest, manifest).into_response())
}

fn write_manifest(name: &str, tag: &str, documents: &Documents) -> Result<String> {
    let (names, user, command) = describe(name, tag);
    let mut layers = Vec::new();
    for name in names {
        let (file, digest) = layer(name)?;
        let kind = "application/vnd.oci.image.layer.v1.tar";
        layers.push(json!({ "mediaType": kind, "digest": digest, "size": file.metadata()?.len() }));
    }
    let digests: Vec<&Value> = layers.iter().map(|layer| &layer["digest"]).collect();
    let config = json!({
        "os": "linux", "architecture": "amd64",
        "config": { "User": user, "Entrypoint": command, "Env": ["PATH=/usr/local/sbin:/usr/sbin:/usr/bin"] },
        "rootfs": { "type": "layers", "diff_ids": digests },
    })
    .to_string();
    let kind = "application/vnd.oci.image.config.v1+json";
    let described = json!({ "mediaType": kind, "digest": sha256(&config), "size": config.len() });
    documents.lock().insert(sha256(&config), config);
    let manifest =
        json!({ "schemaVersion": 2, "mediaType": MANIFEST, "config": described, "layers": layers })
            .to_string();
    documents.lock().insert(sha256(&manifest), manifest.clone());
    Ok(manifest)
}

fn blob(wanted: &str, documents: &Documents) -> Result<Response> {
    if let Some(config) = documents.lock().get(wanted) {
        return Ok(config.clone().into_response());
    }
    let mut layers = std::fs::read_dir(layers())?
        .flatten()
        .flat_map(|entry| layer(entry.file_name()));
    let (file, _) = layers
        .find(|(_, digest)| digest == wanted)
        .context("no such blob")?;
    Ok(([(CONTENT_LENGTH, file.metadata()?.len())], stream(&file)?).into_response())
}

fn layers() -> PathBuf {
    sandbox::repository().join(".tools/layers")
}

/// A layer's file and digest.
fn layer(name: impl AsRef<Path>) -> Result<(PathBuf, String)> {
    let folder = layers().join(name);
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
