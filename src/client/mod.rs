//! The one client library. Every front end talks to a cluster through it.

mod additions;
pub mod archive;
pub mod details;
mod events;
pub mod lines;
mod locate;
pub mod options;
mod outage;
pub mod paging;
mod retries;
pub mod script;
pub mod staging;
mod submit;
pub mod table;
pub mod tunnel;
mod watch;

use std::io;
use std::time::Duration;

use tokio::time::timeout;

pub use self::locate::{folder, locate};
pub use self::submit::pages;
use crate::messages::wire::client::{Controlled, ErrorKind, Reply, Request};
use crate::messages::wire::hello::Role;
use crate::messages::wire::raft::LOG_FILE;
use crate::model::target::{Action, Selector};
use crate::net::connection::Connection;
use crate::net::endpoint::Endpoint;

/// For a server that has taken a connection and then says nothing.
const PATIENCE: Duration = Duration::from_secs(30);
const RETRY_EVERY: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("{1}")]
    Refused(ErrorKind, String),
    #[error("{0}")]
    Unreachable(String),
}

impl ClientError {
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::Refused(ErrorKind::Invalid, message.into())
    }
}

pub struct Client {
    endpoint: Endpoint,
    /// Opened on demand, and kept only between whole answers.
    connection: Option<Connection>,
    /// The last request is known not to have been carried out, though the cluster counts as unreachable.
    was_turned_away: bool,
    /// Gets the server's remarks on requests that it serves.
    pub on_note: Box<dyn FnMut(String)>,
}

/// The replies to one request.
pub struct Answer {
    /// None once they have all come.
    connection: Option<Connection>,
    may_take_long: bool,
}

impl Client {
    pub fn new(endpoint: Endpoint) -> Self {
        Self { endpoint, connection: None, was_turned_away: false, on_note: Box::new(drop) }
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Passes each reply to `take` as it comes. Safe to cancel.
    pub async fn call<E: From<ClientError>>(
        &mut self,
        request: &Request,
        mut take: impl FnMut(Reply) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut answer = self.open(request).await?;
        while let Some(reply) = self.next(&mut answer).await? {
            take(reply)?;
        }
        Ok(())
    }

    /// For a caller that takes the replies at its own pace, with `next`.
    pub async fn open(&mut self, request: &Request) -> Result<Answer, ClientError> {
        Ok(Answer { connection: Some(self.send(request).await?), may_take_long: request.may_take_long() })
    }

    /// For a request after whose `Ready` the connection carries something else.
    pub async fn begin(&mut self, request: &Request) -> Result<Connection, ClientError> {
        let mut answer = self.open(request).await?;
        while self.next(&mut answer).await?.is_some() {}
        answer.connection.ok_or_else(|| self.cut_off("its answer was not the one expected"))
    }

    /// Takes the connection back, and waits for the end of the answer.
    pub async fn finish(&mut self, connection: Connection) -> Result<(), ClientError> {
        let mut answer = Answer { connection: Some(connection), may_take_long: true };
        while self.next(&mut answer).await?.is_some() {}
        Ok(())
    }

    async fn send(&mut self, request: &Request) -> Result<Connection, ClientError> {
        self.was_turned_away = false;
        let mut connection = self.connect().await?;
        connection.queue(request).map_err(|error| ClientError::invalid(error.to_string()))?;
        // A server that refuses the caller may close before it has read all of this; its reason can still be read.
        let _ = timeout(PATIENCE, connection.flush()).await;
        Ok(connection)
    }

    /// None at the answer's end, or at a `Ready`. Safe to cancel.
    pub async fn next(&mut self, answer: &mut Answer) -> Result<Option<Reply>, ClientError> {
        let patience = if answer.may_take_long { Duration::MAX } else { PATIENCE };
        while let Some(connection) = &mut answer.connection {
            match timeout(patience, connection.receive()).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
            {
                Ok(Some(Reply::Done)) => self.connection = answer.connection.take(),
                Ok(Some(Reply::Ready)) => break,
                Ok(Some(Reply::Refused(ErrorKind::Leaderless, message))) => {
                    self.was_turned_away = true;
                    return Err(ClientError::Unreachable(message));
                }
                Ok(Some(Reply::Refused(kind, message))) => {
                    // The server hangs up on a caller that it does not let in.
                    self.connection =
                        answer.connection.take().filter(|_| !matches!(kind, ErrorKind::Stranger | ErrorKind::Unable));
                    return Err(ClientError::Refused(kind, message));
                }
                Ok(Some(Reply::Note(note))) => (self.on_note)(note),
                Ok(Some(reply)) => return Ok(Some(reply)),
                Ok(None) => return Err(self.cut_off("it closed the connection")),
                // Another version, or no dunlin at all: trying again would not help.
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    return Err(ClientError::invalid(error.to_string()));
                }
                Err(error) => return Err(self.cut_off(&error.to_string())),
            }
        }
        Ok(None)
    }

    /// Tries again for as long as the cluster cannot be reached, up to this many times. They are counted, not timed, since a
    /// task may be frozen meanwhile.
    pub async fn persist<T>(
        &mut self,
        mut tries: u32,
        mut attempt: impl AsyncFnMut(&mut Self) -> Result<T, ClientError>,
    ) -> Result<T, ClientError> {
        loop {
            match attempt(self).await {
                Err(ClientError::Unreachable(_)) if tries > 0 => tokio::time::sleep(RETRY_EVERY).await,
                answer => return answer,
            }
            tries -= 1;
        }
    }

    /// For a request whose answer is one reply, which `pick` takes apart.
    pub async fn ask<T>(&mut self, request: &Request, pick: impl Fn(Reply) -> Option<T>) -> Result<T, ClientError> {
        self.gather(request, pick).await?.pop().ok_or_else(|| self.cut_off("its answer was not the one expected"))
    }

    /// What `pick` takes from each reply.
    pub async fn gather<T>(
        &mut self,
        request: &Request,
        pick: impl Fn(Reply) -> Option<T>,
    ) -> Result<Vec<T>, ClientError> {
        let (mut answer, mut picked) = (self.open(request).await?, Vec::new());
        while let Some(reply) = self.next(&mut answer).await? {
            picked.extend(pick(reply));
        }
        Ok(picked)
    }

    /// For a request whose answer is only that it was done.
    pub async fn tell(&mut self, request: &Request) -> Result<(), ClientError> {
        self.call(request, |_| Ok(())).await
    }

    /// Connects ahead of the first request.
    pub async fn reach(&mut self) -> Result<(), ClientError> {
        self.connection = Some(self.connect().await?);
        Ok(())
    }

    async fn connect(&mut self) -> Result<Connection, ClientError> {
        match self.connection.take() {
            Some(connection) => Ok(connection),
            None => self.endpoint.connect(Role::Client).await.map_err(|error| self.unreachable(&error)),
        }
    }

    pub async fn control(&mut self, action: Action, selector: Selector) -> Result<Controlled, ClientError> {
        self.ask(&Request::Control(action, selector), pick!(Controlled)).await
    }

    fn unreachable(&self, error: &io::Error) -> ClientError {
        let endpoint = &self.endpoint;
        ClientError::Unreachable(match (endpoint, error.kind()) {
            (Endpoint::Folder(folder), _) if !folder.holds_cluster() => {
                format!("there is no cluster {endpoint}; start one with `dunlin up`")
            }
            (Endpoint::Folder(folder), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused)
                if folder.0.join(LOG_FILE).exists() =>
            {
                format!("the server {endpoint} is down; start it as before, or ask another of the cluster's")
            }
            (Endpoint::Folder(_), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {
                format!("the cluster {endpoint} is down; start it with `dunlin up`")
            }
            (Endpoint::Socket(_), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {
                format!("cannot reach the cluster {endpoint}: this host's server or agent is down")
            }
            _ => format!("cannot reach the cluster {endpoint}: {error}"),
        })
    }

    fn cut_off(&self, cause: &str) -> ClientError {
        ClientError::Unreachable(format!("no answer from the cluster {}: {cause}", self.endpoint))
    }
}

/// A runtime for one command or helper. A name look-up may still be under way at its end, and nothing waits for that.
pub fn block_on<T>(work: impl Future<Output = T>) -> io::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let done = tokio::task::LocalSet::new().block_on(&runtime, work);
    std::mem::forget(runtime);
    Ok(done)
}

/// For [`Client::ask`]: takes the contents of one kind of reply.
macro_rules! pick {
    ($kind:ident) => {
        |reply| match reply {
            $crate::messages::wire::client::Reply::$kind(contents) => Some(contents),
            _ => None,
        }
    };
}
pub(crate) use pick;
