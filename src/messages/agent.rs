//! The Agent's mailbox.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use super::wire::node::{Event, ToAgent};
use crate::model::need::Counted;
use crate::net::connection::Connection;

/// `E` is the type of the events of whatever runs the node's tasks.
pub enum ToAgentActor<E> {
    Connect,
    Dialled(Result<Welcomed, JoinError>),
    /// These three carry the number of their connection, so that what an earlier one left behind is ignored.
    Server(u64, io::Result<ToAgent>),
    Beat(u64),
    /// A report whose output has been read back from the journal.
    Loaded(u64, io::Result<Vec<Event>>),
    Executor(E),
    Health(Option<String>),
    LostGpus(Vec<u32>),
    /// Its labels and its counted resources.
    Redescribe(BTreeMap<String, String>, Counted),
    StopGathering,
    /// The timer that was set for this time since boot.
    ExpirePrefetched(std::time::Duration),
    OfferOutput,
    RestartOnceIdle,
    Shutdown,
    GoodbyeTimedOut,
}

/// A connection on which the server has welcomed the node.
pub struct Welcomed {
    pub connection: Connection,
    pub lease: Duration,
    pub shared: bool,
    pub hello_at: Duration,
    pub fails_over: bool,
}

pub struct JoinError {
    pub message: String,
    /// Another try may succeed.
    pub passing: bool,
}
