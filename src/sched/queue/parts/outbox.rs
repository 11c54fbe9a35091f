//! What leaves the Queue: changes for the store, messages for shards, and commands for nodes.

use crate::messages::batch::{Batch, Change, Counters};
use crate::messages::negotiator::ToShard;
use crate::messages::node::Dispatch;
use crate::model::ids::{Fence, JobId, NodeId};
use crate::model::time::Timestamp;

pub struct Outbox {
    counters: Counters,
    changes: Vec<Change>,
    to_shards: Vec<(usize, ToShard)>,
    to_nodes: Vec<Dispatch>,
}

impl Outbox {
    pub fn new(counters: Counters) -> Self {
        Self { counters, changes: Vec::new(), to_shards: Vec::new(), to_nodes: Vec::new() }
    }

    pub fn epoch(&self) -> u64 {
        self.counters.epoch
    }

    /// The id that the next job will get.
    pub fn next_job_id(&self) -> JobId {
        JobId(self.counters.job + 1)
    }

    pub fn use_job_id(&mut self, id: JobId) {
        self.counters.job = id.0;
    }

    pub fn new_node_id(&mut self) -> NodeId {
        self.counters.node += 1;
        NodeId(self.counters.node)
    }

    pub fn new_fence(&mut self) -> Fence {
        self.counters.fence += 1;
        Fence(self.counters.fence)
    }

    pub fn new_chunk_id(&mut self) -> u64 {
        self.counters.chunk += 1;
        self.counters.chunk
    }

    pub fn store(&mut self, change: Change) {
        self.changes.push(change);
    }

    pub fn changes_mut(&mut self) -> &mut Vec<Change> {
        &mut self.changes
    }

    pub fn tell_shard(&mut self, shard: usize, message: ToShard) {
        self.to_shards.push((shard, message));
    }

    pub fn tell_node(&mut self, dispatch: Dispatch) {
        self.to_nodes.push(dispatch);
    }

    pub fn take_shard_messages(&mut self) -> Vec<(usize, ToShard)> {
        std::mem::take(&mut self.to_shards)
    }

    /// The changes so far, and the commands that must wait for their commit.
    pub fn take_batch(&mut self, now: Timestamp) -> (Option<Batch>, Vec<Dispatch>) {
        let dispatches = std::mem::take(&mut self.to_nodes);
        if self.changes.is_empty() {
            return (None, dispatches);
        }
        self.counters.sequence += 1;
        (Some(Batch { counters: self.counters, at: now, changes: std::mem::take(&mut self.changes) }), dispatches)
    }
}
