//! Identifiers. Each is its own type so that none can stand in for another.

use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[derive(schemars::JsonSchema)]
        pub struct $name(pub $inner);

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

id!(
    /// Counts up from 1 and is never reused.
    JobId(u64)
);
id!(
    /// A node, for as long as the cluster remembers its name.
    NodeId(u64)
);
id!(
    /// One connection of one node. Whatever is addressed to a closed link is dropped.
    LinkId(u64)
);
id!(
    /// Numbers a grant, so that a report about an earlier grant of the same task is recognised as stale.
    Fence(u64)
);
id!(
    /// A shape, for as long as any job has it.
    ShapeId(u64)
);
id!(
    /// A user under one account, or an account, as fair share knows them.
    ShareId(usize)
);
id!(
    /// The nodes that are kept for one waiting task.
    ReservationId(u64)
);
id!(
    /// A step within an attempt.
    StepId(u32)
);

impl StepId {
    /// The step that runs the job's command. Its outcome is the attempt's.
    pub const MAIN: StepId = StepId(0);
}

/// A task's place in its array, from 0. Users see its index instead.
pub type Position = u32;

/// One attempt of one task, as nodes and the Queue name it to each other.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AttemptKey {
    pub job: JobId,
    pub position: Position,
    pub fence: Fence,
}

/// Stands for a secret, of which the server keeps no more, or for some content.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    /// Enough to name a token or a node's cgroup by.
    pub fn short_hex(&self) -> String {
        self.hex()[..12].into()
    }

    pub fn hex(&self) -> String {
        self.0.iter().map(|byte| format!("{byte:02x}")).collect()
    }

    pub fn of(bytes: &[u8]) -> Self {
        let mut digest = [0; 32];
        digest.copy_from_slice(ring::digest::digest(&ring::digest::SHA256, bytes).as_ref());
        Self(digest)
    }
}
