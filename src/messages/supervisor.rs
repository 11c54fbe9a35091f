//! The Supervisor's mailbox.

use super::node::Link;
use super::wire::hello::Join;
use crate::model::ids::Digest;
use crate::net::connection::Connection;
use crate::server::admission::Place;
use crate::server::caller::Caller;

pub enum ToSupervisor {
    ClientArrived(Box<ClientArrival>),
    NodeArrived(Box<Arrival>),
    NodeLeft(Link),
    /// The actor of this name has rebuilt itself after a panic.
    Restarted(String),
    Fatal(String),
    Shutdown,
    StopWaitingForNodes,
}

/// A client that has been let in.
pub struct ClientArrival {
    pub caller: Caller,
    /// Where it calls from, in words.
    pub peer: String,
    pub connection: Connection,
    pub place: Place,
}

/// A node that has been let in.
pub struct Arrival {
    pub join: Join,
    /// None for the server's own user.
    pub token: Option<Digest>,
    pub connection: Connection,
    pub place: Place,
}
