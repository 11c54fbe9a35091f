//! The mailbox of a Node actor. What it exchanges with its Agent is in `wire/node.rs`.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::wire::node::{Command, Event, FromAgent};
use crate::model::ids::{LinkId, Position};
use crate::model::spec::JobDefinition;
use crate::model::text::OsText;

pub enum ToNode {
    Agent(io::Result<FromAgent>),
    JoinResult(Result<(), Refusal>),
    Dispatch(Vec<Dispatch>),
    /// A grant of a sweep's tasks, with their rows or the reason why those cannot be read.
    Rows(Dispatch, Result<Vec<(Position, OsText)>, String>),
    /// A report whose large output is now in segment files, or None if the disk had no room for its output.
    Filed(Option<Vec<Event>>),
    CheckHeartbeat,
    ServersChanged,
    /// Sends this many bytes to the Agent and back.
    Echo(usize, oneshot::Sender<Echo>),
    Close(&'static str),
}

/// One connection of a node, and the shard that serves it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    pub id: LinkId,
    pub shard: usize,
}

/// Why a node may not join.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    pub message: String,
    /// The same call may succeed later.
    pub passing: bool,
}

/// A command for a node, with the job that it needs if it is a grant.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dispatch {
    pub link: LinkId,
    pub command: Command,
    pub job: Option<Arc<JobDefinition>>,
}

pub struct Echo {
    pub round_trip: Duration,
    /// How far the node's clock is surely ahead, in seconds.
    pub lead: f64,
    pub version: String,
}
