//! What a request asks for, by its query.

use http::Request;

#[derive(Clone, Copy)]
pub struct Query {
    pub is_watch: bool,
    /// Only a list has one.
    pub page_size: Option<u32>,
}

impl Query {
    pub fn of<B>(request: &Request<B>) -> Self {
        let pairs = || request.uri().query().unwrap_or_default().split('&');
        Self {
            is_watch: pairs().any(|pair| pair == "watch=true"),
            page_size: pairs().find_map(|pair| pair.strip_prefix("limit=")?.parse().ok()),
        }
    }
}
