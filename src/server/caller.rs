//! Who a connection speaks for, once `auth` has let it in.

use crate::model::ids::{Digest, NodeId};
use crate::model::policy::Person;
use crate::model::staging::Origin;

/// Whom a monitor's token stands for. No user's name begins like this.
pub const MONITOR: &str = "@monitor";

#[derive(Clone)]
pub struct Caller {
    pub person: Person,
    pub token: Option<Digest>,
    /// The digest of the caller's dashboard login, if they came through one.
    pub login: Option<Digest>,
    pub trust: Trust,
    /// The node that may speak for the caller only while it has a task of theirs.
    pub host: Option<NodeId>,
    /// The host on which a helper could act for the caller. It is None if no daemon runs there.
    pub origin: Option<Origin>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trust {
    Direct,
    /// A node vouches for the caller, which is never enough to act as an admin of a shared cluster.
    ThroughNode,
    /// The caller sees only what every user sees: it is a monitor, or the node may not speak for this user at all.
    Onlooker,
}

impl Caller {
    /// Whether both are the same user. Monitors share a name, and so are told apart by their tokens.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let is_named = |caller: &Self| caller.trust != Trust::Onlooker;
        self.person.name == other.person.name && (is_named(self) && is_named(other) || self.token == other.token)
    }
}
