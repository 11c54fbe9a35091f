//! What the servers of one cluster keep in their log, and say to each other.

use std::collections::HashSet;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use openraft::raft::{AppendEntriesRequest, TransferLeaderRequest, VoteRequest};
use openraft::type_config::alias::{SnapshotMetaOf, VoteOf};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::messages::batch::Batch;
use crate::model::ids::JobId;
use crate::model::state::named_enum;

openraft::declare_raft_types!(pub Servers: D = Sealed, R = Result<(), String>, Node = RaftMember);

/// The server that the cluster grew from. Other ids are random.
pub const FOUNDER: u64 = 1;
/// A folder with it is that of one of several servers.
pub const LOG_FILE: &str = "raft.db";
pub const NO_MAJORITY: &str = "a majority of the cluster's servers cannot be reached, so nothing can be accepted";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RaftMember {
    /// Any of them may work. It is known by the first.
    pub addresses: Vec<String>,
}

pub fn is_loopback(address: &str) -> bool {
    address.parse().is_ok_and(|address: std::net::SocketAddr| address.ip().is_loopback())
}

impl RaftMember {
    /// Loopback counts only if there is nothing else.
    pub fn at(addresses: &[String]) -> Self {
        let outer = Vec::from_iter(addresses.iter().filter(|address| !is_loopback(address)).cloned());
        Self { addresses: if outer.is_empty() { addresses.into() } else { outer } }
    }

    pub fn name(&self) -> &str {
        self.addresses.first().map_or("", String::as_str)
    }
}

/// Which server of which cluster. A cluster that is founded anew from a copy has the same keys, but another number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct RaftIdentity {
    pub cluster: u64,
    pub id: u64,
}

/// One entry of the log.
#[derive(Serialize, Deserialize)]
pub enum Record {
    Batch(Batch),
    Files(FileChange),
}

/// Paths are within the cluster's folder.
#[derive(Serialize, Deserialize)]
pub enum FileChange {
    Output { job: JobId, segment: i64, position: u64, bytes: ByteBuf },
    Piece { upload: u64, position: u64, bytes: ByteBuf },
    Keep { upload: u64, length: u64, path: PathBuf },
    Remove(Vec<PathBuf>),
}

/// A [`Record`], encoded once.
#[derive(Clone, Serialize, Deserialize)]
pub struct Sealed(pub Arc<ByteBuf>);

impl fmt::Display for Sealed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

impl fmt::Debug for Sealed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Each goes as a block, and is answered with a frame.
#[derive(Serialize, Deserialize)]
pub enum Call {
    Append(AppendEntriesRequest<Servers>),
    Vote(VoteRequest<Servers>),
    PreVote(VoteRequest<Servers>),
    TakeOver(TransferLeaderRequest<Servers>),
    /// Its files follow.
    Snapshot(VoteOf<Servers>, SnapshotMetaOf<Servers>),
    Progress,
    /// Its answer can be large, and comes as a block.
    Inventory,
}

/// A follower's, for `doctor`.
#[derive(Serialize, Deserialize)]
pub struct Progress {
    /// The last entry that its store has.
    pub applied: Option<u64>,
    pub lacks_room: bool,
}

/// The captured output and staged files that the leader has.
#[derive(Serialize, Deserialize)]
pub struct Inventory {
    /// They were listed after this entry had been applied.
    pub applied: u64,
    pub files: HashSet<PathBuf>,
}

/// A server asks to join: first for the keys, and once it runs, to be made a member.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Application {
    pub member: RaftMember,
    pub user: String,
    pub identity: Option<RaftIdentity>,
}

#[derive(Serialize, Deserialize)]
pub enum Decision {
    Keys { cluster: u64, keys: ByteBuf },
    Admitted,
    Refused { message: String, passing: bool },
}

named_enum!(ServerRole { Leader = "leader", Follower = "follower", Joining = "joining" });

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ServerView {
    pub address: String,
    pub role: ServerRole,
    /// Whether it answers the leader.
    pub up: bool,
    /// How many entries of the log it lacks.
    pub behind: u64,
}
