//! The parts of a node's Agent: its state machine, its unsent events and their journal, and what runs its tasks.

pub mod dial;
pub mod executor;
pub mod health;
pub mod journal;
pub mod outbox;
pub mod relay;
pub mod run_queues;
pub mod runners;
pub mod scripts;
pub mod simulated;
pub mod state;
