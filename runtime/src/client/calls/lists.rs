//! The calls that list objects.

use capkv_api::meta::Meta;
use kube::api::{ListParams, ObjectList};
use serde_json::value::RawValue;

use super::{Client, PAGE_SIZE, collection_request, object_request};
use crate::client::{Error, Key, Kind, Result};
use crate::weight::weigh;

/// So that endless empty pages end too.
const LEAST_PAGE_BYTES: usize = 64 * 1024;

impl Client {
    /// As [`Self::get`], for credentials that may list and not get.
    pub async fn get_by_listing<K: Kind>(&self, key: &Key) -> Result<Option<K>> {
        let params = ListParams::default().fields(&format!("metadata.name={}", key.name));
        let list: ObjectList<K> = self.send(object_request::<K>(key)?.list(&params)).await?;
        Ok(list.items.into_iter().find(|object| object.name() == key.name))
    }

    /// Reads in pages, which get smaller if one is too large.
    pub async fn list<K: Kind>(&self, namespace: &str, labels: &str) -> Result<Vec<K>> {
        let (mut all, mut params) = (Vec::new(), ListParams::default().labels(labels).limit(PAGE_SIZE));
        let mut length = 0;
        while length <= self.answer_bytes {
            let request = collection_request::<K>(namespace)?
                .list(&params)
                .map(|mut request| {
                    request.extensions_mut().insert("list");
                    request
                });
            match self.send::<Box<RawValue>>(request).await {
                Err(error) if error.is_too_large() && params.limit > Some(1) => {
                    params.limit = params.limit.map(|size| size.div_ceil(4));
                }
                page => {
                    let page = page?;
                    let ObjectList::<K> { metadata, items, .. } =
                        serde_json::from_str(page.get()).map_err(kube::Error::SerdeError)?;
                    if self.is_untrusted() {
                        length += items.iter().map(weigh).sum::<usize>().max(LEAST_PAGE_BYTES);
                    }
                    all.extend(items);
                    params.continue_token = metadata.continue_.filter(|token| !token.is_empty());
                    if params.continue_token.is_none() {
                        return Ok(all);
                    }
                }
            }
        }
        Err(Error::other(format!(
            "there are too many {} to list",
            K::plural(&())
        )))
    }

    /// As [`Self::list`], where a kind that is not installed has no objects.
    pub async fn list_if_served<K: Kind>(&self, namespace: &str, labels: &str) -> Result<Vec<K>> {
        match self.list(namespace, labels).await {
            Err(error) if error.is_not_found() && !self.serves::<K>().await? => Ok(Vec::new()),
            listed => listed,
        }
    }

    /// Reads all at once from the API server's cache, which may lag. No change may rest on the answer.
    pub async fn list_cached<K: Kind>(&self, namespace: &str) -> Result<Vec<K>> {
        let request = collection_request::<K>(namespace)?.list(&ListParams::default().match_any());
        Ok(self.send::<ObjectList<K>>(request).await?.items)
    }
}
