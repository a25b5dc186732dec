//! Why a call failed.

use std::error::Error as StdError;
use std::io;

use kube::client::AuthError;

use super::size_limit::TooLarge;

/// A failed call, worded for a log line or a condition. It never quotes a successful response.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    pub(super) code: Option<u16>,
    /// The name of the object that the API server says the error is about.
    subject: String,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum ErrorKind {
    /// Kubernetes' own kind of error, and not a page from a gateway in front of it.
    Status,
    /// The answer was cut off at the size limit.
    TooLarge,
    /// A condition or an Event has told the details.
    Reported,
    Other,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn other(message: impl Into<String>) -> Self {
        Self {
            kind: ErrorKind::Other,
            code: None,
            subject: String::new(),
            message: message.into(),
        }
    }

    pub(crate) fn reported() -> Self {
        Self {
            kind: ErrorKind::Reported,
            ..Self::other("an action failed")
        }
    }

    pub(crate) fn is_reported(&self) -> bool {
        self.kind == ErrorKind::Reported
    }

    /// The same error, with what it is about before its message.
    pub fn about(self, subject: impl std::fmt::Display) -> Self {
        Self {
            message: format!("{subject}: {}", self.message),
            ..self
        }
    }

    /// The server is busy or, for an eviction, a disruption budget refuses.
    pub fn is_too_many_requests(&self) -> bool {
        self.code == Some(429)
    }

    /// The credentials lack a right. A gateway's refusal says nothing of that.
    pub fn is_forbidden(&self) -> bool {
        self.kind == ErrorKind::Status && self.code == Some(403)
    }

    /// The object does not pass validation.
    pub fn is_invalid(&self) -> bool {
        self.kind == ErrorKind::Status && self.code == Some(422)
    }

    /// The object is not valid, has an unknown field, or is refused by a webhook, whose answer may give no reason.
    pub fn is_about_content(&self) -> bool {
        matches!(self.code, Some(400 | 422))
    }

    pub(crate) fn is_too_large(&self) -> bool {
        self.kind == ErrorKind::TooLarge
    }

    /// No answer came, or one that leaves open what became of the request.
    pub fn may_yet_succeed(&self) -> bool {
        self.code.is_none_or(|code| code >= 500)
    }

    /// Any 404. A gateway may send one too, so it does not prove that anything is absent.
    pub fn is_not_found(&self) -> bool {
        self.code == Some(404)
    }

    /// Only the API server's own NotFound for the object of this name proves that it is absent.
    pub(super) fn proves_absence_of(&self, name: &str) -> bool {
        self.is_not_found() && self.kind == ErrorKind::Status && self.subject == name
    }

    /// For an aggregated API, the server behind it does not answer.
    pub fn is_unavailable(&self) -> bool {
        self.code == Some(503)
    }

    /// The object changed since it was read, or its name is taken.
    pub fn is_conflict(&self) -> bool {
        self.kind == ErrorKind::Status && self.code == Some(409)
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => {
                // A reason is one word. For a page that is no status, kube puts a sentence there.
                let is_status = !status.reason.is_empty() && !status.reason.contains(' ');
                Self {
                    kind: if is_status {
                        ErrorKind::Status
                    } else {
                        ErrorKind::Other
                    },
                    // A gateway's own JSON decodes as a status with no code.
                    code: Some(status.code).filter(|code| *code != 0),
                    subject: status.details.map(|details| details.name).unwrap_or_default(),
                    message: status.message,
                }
            }
            kube::Error::SerdeError(_) => Self::other("the API server's answer could not be decoded"),
            other => Self {
                kind: if is_too_large(&other) {
                    ErrorKind::TooLarge
                } else {
                    ErrorKind::Other
                },
                ..Self::other(format!("cannot reach the API server: {}", root_cause(&other)))
            },
        }
    }
}

/// Whether the size limit is among an error's causes.
pub(crate) fn is_too_large(error: &(dyn StdError + 'static)) -> bool {
    causes(error).any(|cause| cause.is::<TooLarge>())
}

/// The deepest cause in words. kube's own for a credential plugin quote its output, which may hold a token.
pub(super) fn root_cause(error: &(dyn StdError + 'static)) -> String {
    let mut deepest = error;
    for cause in causes(error) {
        match cause.downcast_ref() {
            Some(AuthError::AuthExecRun { out, .. }) => {
                return format!("the credential plugin ended with {}", out.status);
            }
            Some(AuthError::AuthExecParse(_)) => {
                return "the credential plugin's output cannot be read".into();
            }
            _ => deepest = cause,
        }
    }
    deepest.to_string()
}

/// An error and its causes. An I/O error leaves the one that it wraps out of `source`.
fn causes<'a>(error: &'a (dyn StdError + 'static)) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |&error| {
        match error.downcast_ref().and_then(io::Error::get_ref) {
            Some(wrapped) => Some(wrapped),
            None => error.source(),
        }
    })
}
