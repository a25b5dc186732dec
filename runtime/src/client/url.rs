//! The URL of a request. kube's own way to make it panics if the result is not valid.

use http::Uri;
use tower::BoxError;

/// Real ones have under 300 characters.
pub const MAX_SERVER_BYTES: usize = 2048;

/// The server's URL, with the request's path after its own.
pub fn join(server: &Uri, request: &Uri) -> Result<Uri, BoxError> {
    let mut parts = server.clone().into_parts();
    let rest = request.path_and_query().map_or("", |rest| rest.as_str());
    parts.path_and_query = Some(format!("{}{rest}", server.path().trim_end_matches('/')).try_into()?);
    Ok(Uri::from_parts(parts)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_joined_and_what_is_no_url_is_an_error() {
        let long = format!("/api?continue={}", "a".repeat(65_000));
        let prefixed = format!("https://a/{}", "b".repeat(1000));
        for (server, request, expected) in [
            ("https://a:1", "/api?b=c", Some("https://a:1/api?b=c")),
            ("https://a/k8s/c/", "/api", Some("https://a/k8s/c/api")),
            ("a:1", "/api", None),
            (&prefixed, &long, None),
        ] {
            let joined = join(&server.parse().unwrap(), &request.parse().unwrap());
            assert_eq!(joined.ok().map(|url| url.to_string()).as_deref(), expected);
        }
    }
}
