//! The conversation between a client and a step that it has started inside a task. The server only passes it on.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::model::environment::Environment;
use crate::model::ids::JobId;
use crate::model::named;
use crate::model::spec::Stream;
use crate::model::text::OsText;

/// The call of the terminal that a `--pty` job begins with.
pub const MAIN_ATTACH_ID: u64 = 0;

/// Where the two ends of a tunnel find each other. Both must be the job's owner.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Rendezvous {
    pub job: JobId,
    pub attach_id: u64,
    pub is_caller: bool,
}

/// Whom a caller wants at the other end.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttachRequest {
    pub index: u32,
    /// None is the task's first.
    pub node: Option<String>,
    pub purpose: Purpose,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    Step,
    /// To feed the task's stdin. `matters` says that another attempt could not do without what is sent.
    Input {
        matters: bool,
    },
}

/// What the server passes on. Each end keeps what it has sent until it is acknowledged, so a tunnel outlasts a restart.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum TunnelFrame {
    /// Each end's first after a meeting: how many messages it has taken so far.
    Resume(u64),
    Message(ByteBuf),
    Taken(u64),
    /// From the server: the other end has closed.
    Gone,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum ToStep {
    /// The first message.
    Launch(#[serde(with = "named::strict")] Box<Launch>),
    /// Empty is the end. Only a few go ahead of their `InputTaken`, so that input which nobody reads holds nothing else up.
    Input(ByteBuf),
    Resize(Window),
    Signal(i32),
    /// Every rank has reached the barrier, with these entries.
    Released(Vec<(String, String)>),
    /// A rank has ended, so one that hangs from now on is given up.
    Finishing,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Launch {
    /// Empty is the job's own command on the main call, and otherwise a shell.
    pub command: Vec<OsText>,
    /// In place of the task's own, apart from what dunlin sets on each node.
    pub environment: Option<Environment>,
    /// In place of the task's.
    pub folder: Option<OsText>,
    /// The caller's own scratch folder. Wherever that is named, each node puts its own.
    pub scratch: Option<OsText>,
    pub terminal: Option<Terminal>,
    pub inherited_limits: Option<InheritedLimits>,
    pub ranks: Option<Ranks>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    pub rows: u16,
    pub columns: u16,
}

/// The caller's.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Terminal {
    pub window: Window,
    /// `TERM`.
    pub kind: Option<OsText>,
    /// The key that erases, and whether a character can be several bytes.
    pub erase: u8,
    pub is_utf8: bool,
}

/// What a child inherits of the caller, besides its environment.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct InheritedLimits {
    pub umask: u32,
    /// The soft limits on the stack, locked memory, core files and open files. None is no limit.
    pub limits: [Option<u64>; 4],
}

/// One node's part of a parallel program.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Ranks {
    pub first: u32,
    pub count: u32,
    pub total: u32,
    /// The CPUs that these ranks have claimed together. Zero is all of the task's.
    pub cpus: u64,
    /// The same on all nodes: the name of the program's key-value space, and its `PMI_process_mapping`.
    pub space: String,
    pub mapping: String,
    /// Further variables that count the ranks, each with its value for this node's first.
    pub counters: Vec<(String, u32)>,
    /// By their places among the task's. Empty is all.
    pub gpus: Vec<u32>,
    /// With none, the ranks share them.
    pub gpus_per_rank: u32,
    pub sees_no_gpus: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum FromStep {
    Output {
        rank: u32,
        stream: Stream,
        data: ByteBuf,
    },
    InputTaken,
    /// All ranks of this node have reached the barrier, with these entries.
    Barrier(Vec<(String, String)>),
    /// A rank has begun to speak PMI, so all must see that through.
    Initialised,
    Ended {
        rank: u32,
        end: RankEnd,
        finalised: bool,
    },
    /// The last message.
    Done,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum RankEnd {
    Exit(i32),
    Signal(i32),
    Unstarted(String),
    Aborted(i32),
    /// It exited with 0 before `MPI_Finalize`, where the others would wait for it for ever.
    Deserted,
    /// In the kernel, at this place.
    Hung(String),
}

impl RankEnd {
    /// As a shell would give it.
    pub fn exit_code(&self) -> u8 {
        match *self {
            Self::Exit(code) => code as u8,
            Self::Signal(signal) => 128 + signal as u8,
            Self::Unstarted(_) => 127,
            Self::Aborted(code) => (code as u8).max(1),
            Self::Deserted | Self::Hung(_) => 1,
        }
    }
}

impl std::fmt::Display for RankEnd {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Exit(code) => write!(f, "exited with code {code}"),
            Self::Signal(signal) => write!(f, "was killed by signal {signal}"),
            Self::Unstarted(cause) => write!(f, "did not start: {cause}"),
            Self::Aborted(code) => write!(f, "called MPI_Abort with code {code}"),
            Self::Deserted => write!(f, "exited without calling MPI_Finalize"),
            Self::Hung(place) => write!(f, "hangs in the kernel ({place})"),
        }
    }
}
