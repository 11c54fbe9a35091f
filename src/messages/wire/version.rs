//! The version of each conversation, and the rules that let a conversation grow without a new one.
//!
//! Two processes talk only if they have the same version of their conversation. There is no code for older versions, so a
//! new number makes both sides upgrade together. These changes need none:
//!
//! - A variant at the end of an enum. A server sends it to a node only if that node has the feature for it
//!   (`model/features.rs`), and to a client only in answer to a request that is as new.
//! - A field in a record that names its fields (`model/named/`). It needs a default. In a strict record it is also left
//!   out while it has that default, so only those who use it need a newer peer.
//!
//! Anything else goes by position, and cannot change. `tests/wire` holds every message to its stored bytes.

use super::codec::CodecError;

/// The preamble gives these by number, so their order is fixed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Conversation {
    /// A client with the server, and with a step at the other end of a tunnel.
    Client = 1,
    /// An Agent with the server, and a helper that the server has asked that Agent for.
    Node = 2,
    /// A runner with its Agent, and with the helpers that it starts.
    Runner = 3,
    /// Servers with each other, and the entries in `raft.db`.
    Raft = 4,
}

impl Conversation {
    pub const ALL: [Self; 4] = [Self::Client, Self::Node, Self::Runner, Self::Raft];

    pub const fn version(self) -> u8 {
        match self {
            Self::Client => 1,
            Self::Node => 1,
            Self::Runner => 1,
            // `raft.db` records it, and began at 2. A new one needs a migration in `store/replica/log.rs`.
            Self::Raft => 4,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Client => "client",
            Self::Node => "node",
            Self::Runner => "runner",
            Self::Raft => "raft",
        }
    }

    pub fn check(self, theirs: u8) -> Result<(), CodecError> {
        if theirs == self.version() { Ok(()) } else { Err(CodecError::Conversation(self, theirs)) }
    }
}
