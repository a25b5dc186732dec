//! What a client's credentials may do, and one warning for each right that they lack.

use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview};

use super::calls::Client;
use super::error::Result;

impl Client {
    /// The UID of the credentials' account, which any may ask for. A client certificate has none.
    pub async fn account_uid(&self) -> Result<Option<String>> {
        let review: SelfSubjectReview = self.create("", &SelfSubjectReview::default()).await?;
        Ok(review.status.and_then(|status| status.user_info?.uid))
    }

    /// Whether the credentials allow all of `verbs`. A resource of another group than the core one is
    /// given as `resource.group`.
    pub async fn may(&self, verbs: &[&str], resource: &str, namespace: &str) -> Result<bool> {
        for verb in verbs {
            // A fleet would otherwise ask the same for each of its tenants.
            let everywhere = self
                .rights_everywhere
                .lock()
                .entry(format!("{verb} {resource}"))
                .or_default()
                .clone();
            let is_allowed_everywhere = everywhere
                .get_or_try_init(|| self.review(verb, resource, ""))
                .await?;
            if !is_allowed_everywhere && !self.review(verb, resource, namespace).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn review(&self, verb: &str, resource: &str, namespace: &str) -> Result<bool> {
        let (resource, group) = resource.split_once('.').unwrap_or((resource, ""));
        let mut question = SelfSubjectAccessReview::default();
        question.spec.resource_attributes = Some(ResourceAttributes {
            namespace: Some(namespace.into()),
            group: Some(group.into()),
            resource: Some(resource.into()),
            verb: Some(verb.into()),
            ..ResourceAttributes::default()
        });
        let review: SelfSubjectAccessReview = self.create("", &question).await?;
        Ok(review.status.is_some_and(|status| status.allowed))
    }

    /// As [`Self::may`], and warns of those that it lacks.
    pub async fn may_or_warn(
        &self,
        verbs: &[&str],
        resource: &str,
        namespace: &str,
        fallback: &str,
    ) -> Result<bool> {
        let mut lacking = Vec::new();
        for verb in verbs {
            if !self.may(&[verb], resource, namespace).await? {
                lacking.push(*verb);
            }
        }
        if !lacking.is_empty() {
            self.warn_of_missing(&format!("{} {resource}", lacking.join(", ")), fallback);
        }
        Ok(lacking.is_empty())
    }

    /// Says what is done without a right such as `get namespaces`, once for this client and its clones.
    pub fn warn_of_missing(&self, right: &str, fallback: &str) {
        if self.missing_rights.lock().insert(right.to_owned()) {
            tracing::warn!(
                right,
                server = self.server(),
                "the credentials lack a right, so {fallback}"
            );
        }
    }
}
