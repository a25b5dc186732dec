//! Questions to one API server. `status` and `doctor` ask only through this, so they change nothing.

use std::time::Duration;

use capkv_runtime::client::{Client, Error, Key, Kind, Role};
use capkv_runtime::infra::{self, Credentials, Grant};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::authorization::v1::{
    LocalSubjectAccessReview, ResourceAttributes, SelfSubjectAccessReview, SubjectAccessReview,
};
use k8s_openapi::api::core::v1::Secret;

use super::rights::Right;

/// A fact, or why it could not be had.
pub type Seen<T> = Result<T, Error>;

const REVIEWS_AT_ONCE: usize = 8;

#[derive(Clone)]
pub struct Reader {
    pub client: Client,
    pub patience: Duration,
}

/// Why the kubeconfig in a Secret leads nowhere.
#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
    Missing(Key),
    /// The controllers would refuse it too.
    Unusable(String),
    /// Others choose this text, so it must not get into a suggested command.
    InvalidNamespace(String),
    /// This says nothing about what the controllers can see.
    Unreadable(String),
    Unreachable(String),
}

impl Obstacle {
    pub fn cause(&self) -> String {
        match self {
            Self::Missing(key) => format!("Secret {key} does not exist"),
            Self::InvalidNamespace(name) => format!("The infra namespace {name:?} is not a valid name"),
            Self::Unusable(cause) | Self::Unreadable(cause) | Self::Unreachable(cause) => cause.clone(),
        }
    }

    pub fn remedy(&self) -> &'static str {
        match self {
            Self::Missing(_) => "Make the Secret, or refer to another",
            Self::Unusable(_) => "Put a kubeconfig with HTTPS and inline credentials in the Secret",
            Self::InvalidNamespace(_) => {
                "Correct it in the infra Secret, template or annotation that gives it"
            }
            Self::Unreadable(_) => "Run this as someone who may get that Secret",
            Self::Unreachable(_) => {
                "Check that the cluster is up, that this computer has a route to it, and that the \
                 credentials are still valid"
            }
        }
    }
}

impl Reader {
    pub async fn get<K: Kind>(&self, key: &Key) -> Seen<Option<K>> {
        self.wait(self.client.get(key)).await
    }

    /// An empty namespace means all of them.
    pub async fn list<K: Kind>(&self, namespace: &str, labels: &str) -> Seen<Vec<K>> {
        self.in_pages(async |client| client.list(namespace, labels).await)
            .await
    }

    /// As [`Self::list`], but perhaps a moment old. That spares the API server most of the work of a long list.
    pub async fn list_cached<K: Kind>(&self, namespace: &str) -> Seen<Vec<K>> {
        self.in_pages(async |client| client.list_cached(namespace).await)
            .await
    }

    /// As [`Self::list`], where a kind that is not installed has no objects.
    pub async fn list_if_served<K: Kind>(&self, namespace: &str) -> Seen<Vec<K>> {
        self.list_labelled_if_served(namespace, "").await
    }

    pub async fn list_labelled_if_served<K: Kind>(&self, namespace: &str, labels: &str) -> Seen<Vec<K>> {
        self.in_pages(async |client| client.list_if_served(namespace, labels).await)
            .await
    }

    pub async fn serves<K: Kind>(&self) -> Seen<bool> {
        self.wait(self.client.serves::<K>()).await
    }

    /// `None` if the cluster answers, but keeps its UID from these credentials.
    pub async fn cluster_uid(&self) -> Result<Option<String>, Obstacle> {
        match self.wait(self.client.cluster_uid()).await {
            Ok(uid) => Ok(Some(uid)),
            Err(error) if error.is_forbidden() => Ok(None),
            Err(error) => Err(Obstacle::Unreachable(format!(
                "{}: {error}",
                self.client.server()
            ))),
        }
    }

    /// Connects with the kubeconfig in a Secret, as the controllers do.
    pub async fn follow(&self, key: &Key, role: Role) -> Result<(Self, Grant), Obstacle> {
        let read = self.get::<Secret>(key).await;
        let secret = read
            .map_err(|error| Obstacle::Unreadable(format!("Cannot read Secret {key}: {error}")))?
            .ok_or_else(|| Obstacle::Missing(key.clone()))?;
        let Credentials { client, grant, .. } = infra::connect(&secret, role).map_err(Obstacle::Unusable)?;
        Ok((Self { client, ..*self }, grant))
    }

    /// Those of `rights` that these credentials lack or, if one is named, that a ServiceAccount lacks.
    pub async fn lacking(
        &self,
        rights: Vec<Right>,
        namespace: &str,
        account: Option<&Key>,
    ) -> Seen<Vec<Right>> {
        let reviews = stream::iter(rights).map(async |right| {
            let is_allowed = self.wait(self.review(&right, namespace, account)).await?;
            Ok((!is_allowed).then_some(right))
        });
        let lacking: Seen<Vec<_>> = reviews.buffered(REVIEWS_AT_ONCE).try_collect().await;
        Ok(lacking?.into_iter().flatten().collect())
    }

    async fn review(&self, right: &Right, namespace: &str, account: Option<&Key>) -> Seen<bool> {
        let (resource, subresource) = right.resource.split_once('/').unwrap_or((&right.resource, ""));
        let attributes = Some(ResourceAttributes {
            namespace: Some(namespace.into()),
            group: Some(right.group.clone()),
            resource: Some(resource.into()),
            subresource: Some(subresource.into()),
            name: right.name.clone().into(),
            verb: Some(right.verb.clone()),
            ..ResourceAttributes::default()
        });
        let status = match account {
            None => {
                let mut review = SelfSubjectAccessReview::default();
                review.spec.resource_attributes = attributes;
                self.client
                    .create::<SelfSubjectAccessReview>("", &review)
                    .await?
                    .status
            }
            Some(Key {
                namespace: home,
                name,
            }) => {
                let mut review = SubjectAccessReview::default();
                review.spec.resource_attributes = attributes;
                review.spec.user = Some(format!("system:serviceaccount:{home}:{name}"));
                review.spec.groups = Some(vec![
                    "system:authenticated".into(),
                    "system:serviceaccounts".into(),
                    format!("system:serviceaccounts:{home}"),
                ]);
                if namespace.is_empty() {
                    self.client
                        .create::<SubjectAccessReview>("", &review)
                        .await?
                        .status
                } else {
                    // A namespace's administrator may ask this too.
                    let local = LocalSubjectAccessReview {
                        spec: review.spec,
                        ..LocalSubjectAccessReview::default()
                    };
                    self.client
                        .create::<LocalSubjectAccessReview>(namespace, &local)
                        .await?
                        .status
                }
            }
        };
        Ok(status.is_some_and(|status| status.allowed))
    }

    /// A large fleet takes many pages, so the user's own server gets the time for each. A server that a Secret
    /// names gets it for all together, since it could send pages without end.
    async fn in_pages<T>(&self, list: impl AsyncFnOnce(&Client) -> Seen<T>) -> Seen<T> {
        if self.client.is_untrusted() {
            self.wait(list(&self.client)).await
        } else {
            list(&self.client.with_deadline(self.patience)).await
        }
    }

    async fn wait<T>(&self, call: impl Future<Output = Seen<T>>) -> Seen<T> {
        let answer = tokio::time::timeout(self.patience, call).await;
        answer.unwrap_or_else(|_| Err(Error::other(format!("no answer within {:?}", self.patience))))
    }
}

/// What was seen, or nothing. Whoever calls this must report the error elsewhere.
pub fn known<T>(seen: &Seen<Vec<T>>) -> &[T] {
    seen.as_deref().unwrap_or_default()
}
