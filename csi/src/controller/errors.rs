//! The infra cluster's answers as gRPC codes and words for the tenant. No I/O.

use capkv_runtime::client::Error;
use tonic::Status;

/// A refusal, or else a failure that may pass.
pub fn failed(error: Error) -> Status {
    let message = format!("In the infra cluster: {error}");
    if error.is_forbidden() && message.contains("exceeded quota") {
        Status::resource_exhausted(message)
    } else if error.is_forbidden() {
        // An API server that has just started forbids everything. After a final code, a sidecar would forget what an
        // earlier call has made.
        Status::aborted(message)
    } else {
        Status::unavailable(message)
    }
}

pub fn not_found(kind: &str, name: &str) -> Status {
    Status::not_found(format!("The infra cluster has no {kind} {name:?}"))
}
