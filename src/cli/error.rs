//! How a command fails: the one place that maps a failure to a message and an exit code.

use std::io;

use super::output::say;
use crate::client::ClientError;
use crate::model::Invalid;

pub type Done = Result<(), Failure>;

#[derive(Debug)]
pub enum Failure {
    Refused(String),
    Usage(String),
    Unreachable(String),
    TimedOut(String),
    /// Whoever read stdout has seen enough.
    ClosedPipe,
    /// All that needs saying has been said.
    Exit(u8),
}

impl Failure {
    pub fn report(self) -> u8 {
        let (code, message) = match self {
            Self::Refused(message) => (1, message),
            Self::Usage(message) => (2, message),
            Self::Unreachable(message) => (3, message),
            Self::TimedOut(message) => (124, message),
            Self::ClosedPipe => return 0,
            Self::Exit(code) => return code,
        };
        say!("error: {message}");
        code
    }
}

impl From<ClientError> for Failure {
    fn from(error: ClientError) -> Self {
        match error {
            ClientError::Refused(_, message) => Self::Refused(message),
            ClientError::Unreachable(message) => Self::Unreachable(message),
        }
    }
}

impl From<Invalid> for Failure {
    fn from(invalid: Invalid) -> Self {
        Self::Usage(invalid.0)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::BrokenPipe { Self::ClosedPipe } else { Self::Refused(error.to_string()) }
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        let message = format!("{error:#}");
        if error.is::<Invalid>() { Self::Usage(message) } else { Self::Refused(message) }
    }
}
