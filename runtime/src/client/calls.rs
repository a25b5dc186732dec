//! Live calls to one API server. Each has a deadline, and each change a precondition.

mod lists;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use capkv_api::meta::Meta;
use capkv_api::names::{is_dns_label, is_object_name};
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::api::policy::v1::Eviction;
use k8s_openapi::apimachinery::pkg::apis::meta::v1 as meta;
use kube::api::{DeleteParams, GetParams, Patch, PatchParams, PostParams, Preconditions};
use kube::core::Request;
use kube::{Api, Resource};
use parking_lot::Mutex;
use secrecy::ExposeSecret;
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use tower::layer::layer_fn;
use tracing::Instrument;

use super::error::{Error, Result, root_cause};
use super::key::{Key, Kind};
use super::request_metrics::{self, Reachability, RequestMetrics, Role};
use super::retry::VIRT_API;
use super::size_limit::SizeLimit;
use super::{transport, url};

const DEADLINE: Duration = Duration::from_secs(15);
/// Once decoded, by estimate.
const MAX_UNTRUSTED_ANSWER_BYTES: usize = 64 * 1024 * 1024;
pub(crate) const PAGE_SIZE: u32 = 250;
const FIELD_MANAGER: &str = "capkv";
/// A role that was written for the Go programs may allow `update` of these, and not `patch`.
const UPDATED_IN_GO: [&str; 3] = ["leases", "secrets", "services"];

#[derive(Clone)]
pub struct Client {
    inner: kube::Client,
    server: String,
    /// Also for all pages of a list together.
    answer_bytes: usize,
    /// For one answer, such as one page of a list.
    deadline: Duration,
    reachability: Arc<Mutex<Reachability>>,
    /// Those that have been warned of.
    pub(super) missing_rights: Arc<Mutex<BTreeSet<String>>>,
    /// Whether each that has been asked about is given in all namespaces.
    pub(super) rights_everywhere: Arc<Mutex<BTreeMap<String, Arc<OnceCell<bool>>>>>,
}

impl Client {
    pub fn new(config: kube::Config) -> Result<Self> {
        Self::with_limit(config, usize::MAX)
    }

    /// For a server that could otherwise fill our memory with one endless answer.
    pub fn untrusted(config: kube::Config) -> Result<Self> {
        Self::with_limit(config, MAX_UNTRUSTED_ANSWER_BYTES)
    }

    fn with_limit(mut config: kube::Config, answer_bytes: usize) -> Result<Self> {
        // kube panics on such a token.
        if config
            .auth_info
            .token
            .as_ref()
            .is_some_and(|token| http::HeaderValue::from_str(token.expose_secret()).is_err())
        {
            return Err(Error::other(
                "its token holds a line break or another control character",
            ));
        }
        let agent = http::HeaderValue::from_static(concat!("capkv/", env!("CARGO_PKG_VERSION")));
        config.headers.push((http::header::USER_AGENT, agent));
        let server = config.cluster_url.to_string();
        if server.len() > url::MAX_SERVER_BYTES {
            return Err(Error::other(format!(
                "its server's URL is longer than {} characters",
                url::MAX_SERVER_BYTES
            )));
        }
        let builder = transport::builder(config)
            .map_err(|error| Error::other(format!("unusable credentials: {}", root_cause(error.as_ref()))))?;
        let reachability = Arc::<Mutex<Reachability>>::default();
        let layers = layer_fn(|inner| RequestMetrics {
            inner: SizeLimit::new(inner, answer_bytes),
            reachability: reachability.clone(),
        });
        Ok(Self {
            inner: builder.with_layer(&layers).build(),
            server,
            answer_bytes,
            deadline: DEADLINE,
            reachability,
            missing_rights: Arc::default(),
            rights_everywhere: Arc::default(),
        })
    }

    /// For fuzzing: an untrusted client whose transport answers from memory, by the request's query.
    #[cfg(test)]
    pub(crate) fn answered_by(answer: impl Fn(&str) -> (http::StatusCode, Vec<u8>) + Send + 'static) -> Self {
        let transport = tower::service_fn(move |request: http::Request<kube::client::Body>| {
            let (status, bytes) = answer(request.uri().query().unwrap_or_default());
            let body = http_body_util::Full::new(axum::body::Bytes::from(bytes));
            let mut body = Box::new(http_body_util::BodyExt::map_err(body, Into::into)) as _;
            if super::query::Query::of(&request).is_watch {
                body = super::short_watch::fail_if_short(body);
            }
            std::future::ready(
                http::Response::builder()
                    .status(status)
                    .body(body)
                    .map_err(tower::BoxError::from),
            )
        });
        Self {
            inner: kube::Client::new(SizeLimit::new(transport, MAX_UNTRUSTED_ANSWER_BYTES), ""),
            server: String::new(),
            answer_bytes: MAX_UNTRUSTED_ANSWER_BYTES,
            deadline: DEADLINE,
            reachability: Arc::default(),
            missing_rights: Arc::default(),
            rights_everywhere: Arc::default(),
        }
    }

    /// The same connection, with less time for each answer.
    pub fn with_deadline(&self, deadline: Duration) -> Self {
        Self {
            deadline: deadline.min(DEADLINE),
            ..self.clone()
        }
    }

    pub fn is_untrusted(&self) -> bool {
        self.answer_bytes < usize::MAX
    }

    /// For the metrics, of this client and its clones.
    pub fn in_role(self, role: Role) -> Self {
        self.reachability.lock().role = role;
        self
    }

    /// The namespace of the kubeconfig's context or, in a Pod, the Pod's.
    pub fn default_namespace(&self) -> &str {
        self.inner.default_namespace()
    }

    pub fn server(&self) -> &str {
        &self.server
    }

    /// The UID of `kube-system`, which stands for the cluster itself.
    pub async fn cluster_uid(&self) -> Result<String> {
        let namespace = self.get::<Namespace>(&Key::new("", "kube-system")).await?;
        namespace
            .and_then(|found| found.metadata.uid)
            .ok_or_else(|| Error::other("kube-system does not exist yet"))
    }

    /// As [`Self::cluster_uid`], but `None`, with a warning, if the credentials may not read it.
    pub async fn cluster_uid_or_warn(&self, fallback: &str) -> Result<Option<String>> {
        match self.cluster_uid().await {
            Err(error) if error.is_forbidden() => {
                self.warn_of_missing("get namespaces", fallback);
                Ok(None)
            }
            answer => answer.map(Some),
        }
    }

    /// Whether the API server serves this kind.
    pub async fn serves<K: Kind>(&self) -> Result<bool> {
        if self.discovers::<K>().await? {
            return Ok(true);
        }
        // A starting API server leaves groups out of its list, so only a ready one proves an absence.
        self.require_ready().await?;
        self.discovers::<K>().await
    }

    async fn require_ready(&self) -> Result<()> {
        let request = http::Request::get("/readyz")
            .body(Vec::new())
            .map_err(kube::Error::HttpError)?;
        match within(self.deadline, self.inner.request_text(request)).await {
            // The answer lists every check of the server's, on a line each.
            Err(error) if error.code == Some(500) => Err(Error::other("the API server is not ready")),
            answer => answer.map(drop),
        }
    }

    async fn discovers<K: Kind>(&self) -> Result<bool> {
        let version = K::api_version(&());
        match within(self.deadline, self.inner.list_api_group_resources(&version)).await {
            Ok(list) => Ok(list
                .resources
                .iter()
                .any(|resource| resource.name == K::plural(&()))),
            // The API server's 404 for an unknown group looks like a gateway's, so its list of groups decides.
            Err(error) if error.is_not_found() => {
                let groups = within(self.deadline, self.inner.list_api_groups()).await?.groups;
                let mut versions = groups.iter().flat_map(|group| &group.versions);
                if groups.is_empty() || versions.any(|served| served.group_version == version) {
                    return Err(error);
                }
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    /// `None` only if the API server says that the object does not exist.
    pub async fn get<K: Kind>(&self, key: &Key) -> Result<Option<K>> {
        let request = object_request::<K>(key)?.get(&key.name, &GetParams::default());
        match absent_if_not_found::<K>(self.send(request).await, &key.name)? {
            // Any JSON decodes as an object with no labels, which would pass for somebody else's.
            Some(object) if object.name() != key.name => Err(Error::other(format!(
                "the answer is not the {} that was asked for",
                K::kind(&())
            ))),
            found => Ok(found),
        }
    }

    /// Creates with strict validation, so that a misspelt field is refused rather than dropped.
    pub async fn create<K: Kind>(&self, namespace: &str, object: &impl Serialize) -> Result<K> {
        self.post(namespace, object, "").await
    }

    /// Gets the answer that [`Self::create`] would get, and stores nothing.
    pub async fn dry_run<K: Kind>(&self, namespace: &str, object: &impl Serialize) -> Result<K> {
        self.post(namespace, object, "&dryRun=All").await
    }

    async fn post<K: Kind>(&self, namespace: &str, object: &impl Serialize, options: &str) -> Result<K> {
        let path = collection_request::<K>(namespace)?.url_path;
        let body = serde_json::to_vec(object).map_err(|error| Error::other(error.to_string()))?;
        let request = http::Request::post(format!(
            "{path}?fieldManager={FIELD_MANAGER}&fieldValidation=Strict{options}"
        ))
        .header(http::header::CONTENT_TYPE, "application/json")
        .body(body);
        self.send(request.map_err(kube::core::request::Error::BuildRequest))
            .await
    }

    /// Applies a JSON merge patch, provided that the object is still as it was `seen`.
    pub async fn patch<K: Kind>(&self, seen: &K, patch: Value) -> Result<K> {
        let request = object_request::<K>(&Key::of(seen))?;
        let patch = guarded(seen, patch);
        match self
            .send(request.patch(seen.name(), &patch_params(), &Patch::Merge(&patch)))
            .await
        {
            Err(refusal) if refusal.is_forbidden() && UPDATED_IN_GO.contains(&&*K::plural(&())) => {
                match self.update(&request, seen.name(), &patch).await {
                    Err(error) if error.is_forbidden() => Err(refusal),
                    updated => updated,
                }
            }
            patched => patched,
        }
    }

    /// Has the effect of a patch. The object is read as plain JSON, since our types lack fields.
    async fn update<K: Kind>(&self, request: &Request, name: &str, patch: &Value) -> Result<K> {
        let mut object: Value = self.send(request.get(name, &GetParams::default())).await?;
        json_patch::merge(&mut object, patch);
        let params = PostParams {
            field_manager: Some(FIELD_MANAGER.into()),
            ..PostParams::default()
        };
        let updated = self
            .send(request.replace(name, &params, object.to_string().into_bytes()))
            .await?;
        self.warn_of_missing(
            &format!("patch {}", K::plural(&())),
            "each change takes a read and an update",
        );
        Ok(updated)
    }

    /// Like [`Self::patch`], for the fields of `status`.
    pub async fn patch_status<K: Kind>(&self, seen: &K, status: Value) -> Result<K> {
        self.merge_through_status(seen, &json!({ "status": status }))
            .await
    }

    /// Sends a whole patch to the `status` subresource, through which a Service's finalizers can be changed too.
    pub async fn merge_through_status<K: Kind>(&self, seen: &K, patch: &impl Serialize) -> Result<K> {
        let request = object_request::<K>(&Key::of(seen))?;
        let patch = Patch::Merge(guarded(seen, to_json(patch)?));
        self.send(request.patch_subresource("status", seen.name(), &patch_params(), &patch))
            .await
    }

    /// As [`Self::patch`], with a typed body.
    pub async fn merge<K: Kind>(&self, seen: &K, patch: &impl Serialize) -> Result<K> {
        self.patch(seen, to_json(patch)?).await
    }

    /// As [`Self::patch_status`], with a typed body.
    pub async fn merge_status<K: Kind>(&self, seen: &K, status: &impl Serialize) -> Result<K> {
        self.patch_status(seen, to_json(status)?).await
    }

    /// Deletes exactly the object that was `seen`, never a successor of the same name.
    pub async fn delete<K: Kind>(&self, seen: &K, params: DeleteParams) -> Result<()> {
        self.delete_at(seen, params, None).await
    }

    /// Like [`Self::delete`], provided also that the object has not changed since.
    pub async fn delete_unchanged<K: Kind>(&self, seen: &K, params: DeleteParams) -> Result<()> {
        self.delete_at(seen, params, seen.meta().resource_version.clone())
            .await
    }

    /// Deletes the Pod that was `seen`, if its disruption budget allows.
    pub async fn evict<Pod: Kind>(&self, seen: &Pod) -> Result<()> {
        let preconditions = meta::Preconditions {
            uid: seen.meta().uid.clone(),
            resource_version: None,
        };
        let eviction = Eviction {
            metadata: meta::ObjectMeta {
                name: seen.meta().name.clone(),
                ..Default::default()
            },
            delete_options: Some(meta::DeleteOptions {
                preconditions: Some(preconditions),
                ..Default::default()
            }),
        };
        let body = to_json(&eviction)?.to_string().into_bytes();
        let params = PostParams::default();
        let request =
            object_request::<Pod>(&Key::of(seen))?.create_subresource("eviction", seen.name(), &params, body);
        absent_if_not_found(self.send::<IgnoredAny>(request).await, seen.name()).map(drop)
    }

    /// Calls one of KubeVirt's subresources of a VM or an instance, such as `addvolume`. It takes no precondition.
    pub async fn ask_kubevirt<K: Kind>(&self, key: &Key, action: &str, body: &impl Serialize) -> Result<()> {
        object_request::<K>(key)?;
        let (Key { namespace, name }, plural) = (key, K::plural(&()));
        let request = http::Request::put(format!(
            "{VIRT_API}/namespaces/{namespace}/{plural}/{name}/{action}"
        ))
        .header(http::header::CONTENT_TYPE, "application/json")
        .body(to_json(body)?.to_string().into_bytes())
        .map_err(kube::Error::HttpError)?;
        within(self.deadline, self.inner.request_text(request))
            .await
            .map(drop)
    }

    async fn delete_at<K: Kind>(
        &self,
        seen: &K,
        params: DeleteParams,
        version: Option<String>,
    ) -> Result<()> {
        let params = params.preconditions(Preconditions {
            uid: seen.meta().uid.clone(),
            resource_version: version,
        });
        let request = object_request::<K>(&Key::of(seen))?.delete(seen.name(), &params);
        absent_if_not_found(self.send::<IgnoredAny>(request).await, seen.name()).map(drop)
    }

    pub(crate) fn collection<K: Resource<DynamicType = String>>(&self, path: &str) -> Api<K> {
        Api::all_with(self.inner.clone(), &path.to_owned())
    }

    async fn send<T: DeserializeOwned>(
        &self,
        request: std::result::Result<http::Request<Vec<u8>>, kube::core::request::Error>,
    ) -> Result<T> {
        let request = request.map_err(|error| Error::other(error.to_string()))?;
        let span = tracing::debug_span!(
            "request",
            otel.name = request_metrics::verb(&request),
            otel.kind = "client",
            server.address = self.server,
            url.path = request.uri().path(),
        );
        within(self.deadline, self.inner.request(request))
            .instrument(span)
            .await
    }
}

fn to_json(body: &impl Serialize) -> Result<Value> {
    serde_json::to_value(body).map_err(|error| Error::other(error.to_string()))
}

async fn within<T>(deadline: Duration, call: impl Future<Output = kube::Result<T>>) -> Result<T> {
    match tokio::time::timeout(deadline, call).await {
        Ok(answer) => Ok(answer?),
        Err(_) => Err(Error::other(format!(
            "the API server did not answer within {deadline:?}"
        ))),
    }
}

fn absent_if_not_found<T>(answer: Result<T>, name: &str) -> Result<Option<T>> {
    match answer {
        Err(error) if error.proves_absence_of(name) => Ok(None),
        other => other.map(Some),
    }
}

// Names come from users and go into URL paths, where `../` would reach other objects.
fn collection_request<K: Kind>(namespace: &str) -> Result<Request> {
    match namespace {
        "" => Ok(Request::new(K::url_path(&(), None))),
        valid if is_dns_label(valid) => Ok(Request::new(K::url_path(&(), Some(valid)))),
        invalid => Err(Error::other(format!("{invalid:?} is not a valid namespace name"))),
    }
}

fn object_request<K: Kind>(key: &Key) -> Result<Request> {
    // RBAC kinds allow colons and capitals in names.
    if !is_object_name(&key.name.replace(':', "x").to_lowercase()) {
        return Err(Error::other(format!(
            "{:?} is not a valid {} name",
            key.name,
            K::kind(&())
        )));
    }
    collection_request::<K>(&key.namespace)
}

fn patch_params() -> PatchParams {
    PatchParams {
        field_manager: Some(FIELD_MANAGER.into()),
        ..PatchParams::default()
    }
}

fn guarded(seen: &impl Resource, mut patch: Value) -> Value {
    patch["metadata"]["resourceVersion"] = json!(seen.meta().resource_version);
    patch
}

#[cfg(test)]
mod tests;
