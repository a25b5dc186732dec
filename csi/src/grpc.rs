//! Serves gRPC, and gives every call a deadline, a log line and a metric.

use std::convert::Infallible;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use axum::response::IntoResponse;
use capkv_runtime::telemetry::metrics::Durations;
use tokio::net::{TcpListener, UnixListener};
use tokio::time::Instant;
use tonic::codegen::Service;
use tonic::server::NamedService;
use tonic::{Code, Request, Response, Status};

use crate::flags::Endpoint;

const LONGEST_CALL: Duration = Duration::from_secs(120);

static CALLS: LazyLock<Durations> =
    LazyLock::new(|| Durations::short("csi_call_duration_seconds", "How long CSI calls take"));

pub type Answer<T> = Result<Response<T>, Status>;

#[derive(Default)]
pub struct Services(Router);

impl Services {
    pub fn with<S>(self, service: S) -> Self
    where
        S: Service<axum::extract::Request, Error = Infallible, Response: IntoResponse, Future: Send>,
        S: NamedService + Clone + Send + Sync + 'static,
    {
        Self(self.0.route_service(&format!("/{}/{{method}}", S::NAME), service))
    }

    /// Binds at once, and serves in the background.
    pub async fn serve(self, endpoint: &Endpoint) -> anyhow::Result<()> {
        let routes = self
            .0
            .fallback(async || Status::unimplemented("").into_http::<axum::body::Body>());
        match endpoint {
            Endpoint::Unix(path) => {
                let listener = bind(path).with_context(|| format!("cannot listen on {}", path.display()))?;
                tokio::spawn(axum::serve(listener, routes).into_future());
            }
            Endpoint::Tcp(address) => {
                let listener = TcpListener::bind(address).await;
                let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
                tokio::spawn(axum::serve(listener, routes).into_future());
            }
        }
        Ok(())
    }
}

/// An earlier process leaves its socket behind.
fn bind(path: &Path) -> std::io::Result<UnixListener> {
    if path.metadata().is_ok_and(|found| found.file_type().is_socket()) {
        std::fs::remove_file(path)?;
    }
    path.parent().map(std::fs::create_dir_all).transpose()?;
    UnixListener::bind(path)
}

/// Runs `work` as a task of its own, so that a caller who hangs up cannot stop it between two steps. Its deadline
/// comes just before the caller's, so that the caller still hears what was being waited for.
pub async fn answer<Asked, Given: Send + 'static, F>(
    call: &'static str,
    request: Request<Asked>,
    work: impl FnOnce(Asked, Instant) -> F,
) -> Answer<Given>
where
    F: Future<Output = Result<Given, Status>> + Send + 'static,
{
    let stated = request.metadata().get("grpc-timeout");
    let patience = stated.and_then(|text| timeout(text.to_str().ok()?));
    let patience = patience.map_or(LONGEST_CALL, |patience| (patience.mul_f64(0.9)).min(LONGEST_CALL));
    let start = Instant::now();
    let outcome = tokio::spawn(work(request.into_inner(), start + patience)).await;
    let outcome = outcome.unwrap_or_else(|error| Err(Status::internal(error.to_string())));
    let result = match &outcome {
        Ok(_) => "ok",
        Err(status) => {
            tracing::warn!(call, error = status.message(), "a call failed");
            if status.code() == Code::Unavailable {
                "unfinished"
            } else {
                "error"
            }
        }
    };
    CALLS.observe(&[("call", call), ("result", result)], start.elapsed());
    outcome.map(Response::new)
}

/// gRPC writes a timeout as a number and a letter for its unit.
fn timeout(text: &str) -> Option<Duration> {
    let (number, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_hours(1),
        "M" => Duration::from_mins(1),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(number.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeouts_are_read_as_grpc_writes_them() {
        assert_eq!(timeout("179999m"), Some(Duration::from_millis(179_999)));
        assert_eq!(timeout("3M"), Some(Duration::from_secs(180)));
        assert!(
            ["", "S", "1", "-1S", "1é", "99999999999H"]
                .iter()
                .all(|text| timeout(text).is_none())
        );
    }
}
