//! What every connection to the server needs a handle on.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

use super::admission::Admission;
use super::janitor::{Janitor, Retention};
use super::mailbox::Mailbox;
use super::meter::Meter;
use super::queue::QueueActor;
use super::readers::Readers;
use super::session::Turns;
use super::supervisor::Supervisor;
use super::watches::Watches;
use crate::model::spec::User;
use crate::model::time::Timestamp;
use crate::net::token::Token;
use crate::store::{Location, Space};

#[derive(Debug, Clone)]
pub struct ServerSettings {
    pub store: Location,
    pub shards: usize,
    pub lease: Duration,
    pub bench_time: Duration,
    /// Whether a server has run in this folder before, so that a missing store is a loss.
    pub has_run: bool,
    pub allow_simulated: bool,
    /// The one user that the server serves.
    pub owner: User,
    /// Also the pattern for new tokens.
    pub owner_token: Token,
    pub listen: String,
    pub retention: Retention,
}

pub struct Cluster {
    pub settings: ServerSettings,
    pub started_at: Timestamp,
    pub supervisor: Mailbox<Supervisor>,
    pub queue: Mailbox<QueueActor>,
    pub readers: Readers,
    pub watches: Arc<Watches>,
    pub turns: Turns,
    pub sql_turns: Arc<Semaphore>,
    pub janitor: Janitor,
    pub space: Arc<Space>,
    pub admission: Admission,
    pub node_meter: Arc<Meter>,
    pub session_meter: Arc<Meter>,
    /// All of them, in the order in which `status` shows them.
    pub meters: Vec<Arc<Meter>>,
}
