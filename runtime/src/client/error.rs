//! Why a call failed.

use kube::client::AuthError;

use super::size_limit::TOO_LARGE;

/// A failed call, worded for a log line or a condition. It never quotes a successful response.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub(super) code: Option<u16>,
    /// The answer was Kubernetes' own kind of error, and not a page from a gateway in front of it.
    is_status: bool,
    /// The name of the object that the API server says the error is about.
    subject: String,
    message: String,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn other(message: impl Into<String>) -> Self {
        Self { code: None, is_status: false, subject: String::new(), message: message.into() }
    }

    /// The credentials lack a right. A gateway's refusal says nothing of that.
    pub fn is_forbidden(&self) -> bool {
        self.is_status && self.code == Some(403)
    }

    pub(crate) fn is_too_large(&self) -> bool {
        self.code.is_none() && self.message.ends_with(TOO_LARGE)
    }

    /// No answer came, or one that leaves open what became of the request.
    pub(crate) fn may_yet_succeed(&self) -> bool {
        self.code.is_none_or(|code| code >= 500)
    }

    /// Any 404. A gateway may send one too, so it does not prove that anything is absent.
    pub fn is_not_found(&self) -> bool {
        self.code == Some(404)
    }

    /// Only the API server's own NotFound for the object of this name proves that it is absent.
    pub(super) fn proves_absence_of(&self, name: &str) -> bool {
        self.is_not_found() && self.is_status && self.subject == name
    }

    /// For an aggregated API, the server behind it does not answer.
    pub fn is_unavailable(&self) -> bool {
        self.code == Some(503)
    }

    /// The object changed since it was read, or its name is taken.
    pub fn is_conflict(&self) -> bool {
        self.is_status && self.code == Some(409)
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self {
                // A gateway's own JSON decodes as a status with no code.
                code: Some(status.code).filter(|code| *code != 0),
                // A reason is one word. For a page that is no status, kube puts a sentence there.
                is_status: !status.reason.is_empty() && !status.reason.contains(' '),
                subject: status.details.map(|details| details.name).unwrap_or_default(),
                message: status.message,
            },
            kube::Error::SerdeError(_) => Self::other("the API server's answer could not be decoded"),
            other => Self::other(format!("cannot reach the API server: {}", root_cause(&other))),
        }
    }
}

/// kube's own words for a credential plugin's failure quote its output, which may hold a token.
pub(super) fn root_cause(mut error: &(dyn std::error::Error + 'static)) -> String {
    loop {
        match (error.downcast_ref(), error.source()) {
            (Some(AuthError::AuthExecRun { out, .. }), _) => {
                return format!("the credential plugin ended with {}", out.status);
            }
            (Some(AuthError::AuthExecParse(_)), _) => {
                return "the credential plugin's output cannot be read".into();
            }
            (_, Some(deeper)) => error = deeper,
            (_, None) => return error.to_string(),
        }
    }
}
