//! The first frame on a connection to the server: who is calling.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use serde::{Deserialize, Serialize};

use super::raft::{Application, RaftIdentity};
use super::version::Conversation;
use crate::model::ids::Digest;
use crate::model::named;
use crate::model::node::NodeSpec;
use crate::model::time::Timestamp;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Hello {
    /// A token's secret. A Unix socket needs none: the kernel says who the peer is.
    pub secret: Option<Secret>,
    pub role: Role,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Role {
    /// Requests follow at once. A refusal arrives as the reply to the first.
    Client,
    Node(#[serde(with = "named")] Box<Join>),
    /// An Agent passes on a client from its own socket. That client's preamble and hello follow.
    Relay {
        node: String,
        key: Secret,
        /// Who the node's kernel says is calling.
        user: String,
    },
    /// An Agent connects a helper that the server has asked for. The helper's preamble follows.
    Helper(Secret),
    /// The HTTP server passes on a client, for whom only the secret speaks: a token's, or a login's.
    Web,
    /// Another server passes on a client, who its kernel says is this user.
    Vouched(String),
    /// Another server calls the one with this identity.
    Peer(RaftIdentity),
    Applicant(#[serde(with = "named")] Application),
}

impl Role {
    pub fn conversation(&self) -> Conversation {
        match self {
            Self::Client | Self::Web | Self::Vouched(_) => Conversation::Client,
            Self::Node(_) | Self::Relay { .. } | Self::Helper(_) => Conversation::Node,
            Self::Peer(_) | Self::Applicant(_) => Conversation::Raft,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Join {
    pub spec: NodeSpec,
    /// Made by the node and kept in its folder. It proves that a name is claimed by the same node as before.
    pub key: Secret,
    /// Drawn anew at each start of the Agent.
    pub instance: i64,
    /// Names the lock that the Agent holds. An Agent with the same one has outlived the last, and all of its tasks.
    pub lock_id: Digest,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secret(pub [u8; 32]);

impl Secret {
    pub fn generate() -> Self {
        Self(rand::random())
    }

    pub fn digest(&self) -> Digest {
        Digest::of(&self.0)
    }

    pub fn encode(&self) -> String {
        BASE64.encode(self.0)
    }

    pub fn decode(text: &str) -> Option<Self> {
        BASE64.decode(text).ok()?.try_into().ok().map(Self)
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Secret(..)")
    }
}

crate::model::state::named_enum!(
    /// What a token lets its holder be.
    TokenKind { Node = "node", Client = "client", Monitor = "monitor", Server = "server" }
);

/// What the server knows of a token.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credential {
    pub kind: TokenKind,
    /// Whom a client's token stands for. None is the server's own user.
    pub user: Option<String>,
    /// A node with this token passes on only those users whose tasks it is running.
    pub tasks_only: bool,
    pub created_at: Timestamp,
}
