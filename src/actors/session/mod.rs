//! A Session: one client's connection. It takes one request at a time, and a slow client delays only itself.
//!
//! Changes go to the Queue. Everything else is read from the store, which holds exactly what has been acknowledged.

mod backup;
mod changes;
mod listings;
mod resolve;
mod sql;
mod status;
mod watch;

use std::io;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;

pub use self::changes::Turns;
pub use self::sql::QUERIES_AT_ONCE;
use super::admission::Place;
use super::cluster::Cluster;
use super::mailbox::{Behaviour, Mailbox, This};
use crate::messages::client::{Reply, Request};
use crate::model::Invalid;
use crate::net::connection::Connection;
use crate::store::{Reader, StoreError};

pub struct Caller {
    /// For logs and metrics.
    pub name: String,
    /// Vouched for by a node's Agent.
    pub through_node: bool,
    pub place: Place,
}

pub enum ToSession {
    Request(Box<Exchange>, Request),
    Closed,
    Panicked,
}

pub struct Session;

/// All that serving a request needs. It is with the request while that is served, so requests never overlap.
pub struct Exchange {
    cluster: Arc<Cluster>,
    connection: Connection,
    caller: Caller,
}

enum Failure {
    Refused(String),
    /// Nobody is left to tell.
    Connection,
}

type Served<T = ()> = Result<T, Failure>;

impl From<io::Error> for Failure {
    fn from(_: io::Error) -> Self {
        Self::Connection
    }
}

impl From<Invalid> for Failure {
    fn from(invalid: Invalid) -> Self {
        Self::Refused(invalid.0)
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        Self::Refused(format!("the server cannot use its store: {error}"))
    }
}

macro_rules! refuse {
    ($($message:tt)*) => { return Err($crate::actors::session::Failure::Refused(format!($($message)*))) };
}
use refuse;

impl Session {
    pub fn start(cluster: Arc<Cluster>, connection: Connection, caller: Caller) {
        let (mailbox, unstarted) = Mailbox::new(&caller.name, cluster.session_meter.clone());
        unstarted.start(Self);
        mailbox.send_when(Box::new(Exchange { cluster, connection, caller }).next_request());
    }
}

impl Behaviour for Session {
    type Message = ToSession;

    fn handle(&mut self, message: ToSession, this: &mut This<Self>) {
        match message {
            ToSession::Request(exchange, request) => {
                let serving = AssertUnwindSafe(exchange.answer(request)).catch_unwind();
                this.mailbox.send_when(serving.map(|next| next.unwrap_or(ToSession::Panicked)));
            }
            ToSession::Closed => this.stop(),
            // Passed on so that it is counted like a panic in a handler.
            ToSession::Panicked => std::panic::resume_unwind(Box::new(())),
        }
    }

    fn recover(&mut self, this: &mut This<Self>) {
        this.stop();
    }
}

impl Exchange {
    async fn next_request(mut self: Box<Self>) -> ToSession {
        match self.connection.receive().await {
            Ok(Some(request)) => ToSession::Request(self, request),
            Ok(None) => ToSession::Closed,
            Err(error) => {
                let _ = self.connection.send(&Reply::Refused(error.to_string())).await;
                ToSession::Closed
            }
        }
    }

    async fn answer(mut self: Box<Self>, request: Request) -> ToSession {
        let last = match self.serve(request).await {
            Ok(()) => Reply::Done,
            Err(Failure::Refused(message)) => Reply::Refused(message),
            Err(Failure::Connection) => return ToSession::Closed,
        };
        match self.connection.send(&last).await {
            Ok(()) => self.next_request().await,
            Err(_) => ToSession::Closed,
        }
    }

    async fn serve(&mut self, request: Request) -> Served {
        match request {
            Request::Submit { submission, nonce, repeated } => self.submit(*submission, nonce, repeated).await,
            Request::Backup(target) => self.backup(target).await,
            Request::Control(action, selector) => self.control(action, selector).await,
            Request::ChangeNodes(action, names) => self.change_nodes(action, names).await,
            Request::Token(kind) => self.token(kind).await,
            Request::Watch(watch) => self.watch(watch).await,
            Request::AwaitIdle(names) => self.await_idle(names).await,
            Request::Jobs(filter) => self.jobs(filter).await,
            Request::Job(target) => self.job(target).await,
            Request::Tasks { target, states } => self.tasks(target, states).await,
            Request::TaskIds { target, states } => self.task_ids(target, states).await,
            Request::Logs(query) => self.logs(query).await,
            Request::Nodes(names) => self.nodes(names).await,
            Request::NodeTasks(name) => self.node_tasks(name).await,
            Request::Sql { query, limit } => self.sql(query, limit).await,
            Request::Prune { targets, older_than, output_only } => self.prune(targets, older_than, output_only).await,
            Request::Ping(payload) => self.reply(Reply::Pong(payload)),
            Request::Status => self.status().await,
        }
    }

    fn uid(&self) -> u32 {
        self.cluster.settings.owner.uid
    }

    /// Leaves with the next flush, at the latest with the end of the answer.
    fn reply(&mut self, reply: Reply) -> Served {
        Ok(self.connection.queue(&reply)?)
    }

    async fn read<T: Send + 'static>(&self, read: impl FnOnce(&Reader) -> Served<T> + Send + 'static) -> Served<T> {
        self.cluster.readers.read(read).await
    }

    /// Sends pages until `next` has none, reading on only as fast as the client takes them.
    async fn send_pages(&mut self, mut next: impl FnMut(&Reader) -> Served<Option<Reply>> + Send + 'static) -> Served {
        loop {
            // Two at a time, so that a listing of one page is one trip to the store.
            let pages;
            (next, pages) = self
                .read(move |store| {
                    let pages = std::iter::from_fn(|| next(store).transpose()).take(2).collect::<Served<Vec<_>>>()?;
                    Ok((next, pages))
                })
                .await?;
            let finished = pages.len() < 2;
            pages.into_iter().try_for_each(|page| self.reply(page))?;
            if finished {
                return Ok(());
            }
            self.connection.flush().await?;
        }
    }
}
