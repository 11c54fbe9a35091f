//! The parts of the Queue. Each owns its state and changes no other part: it returns what follows, and the Queue passes
//! that on. A part may read another, and `tests/layers.rs` checks that their imports form no circle.

pub mod accounting;
pub mod allocations;
pub mod dependencies;
pub mod dispatcher;
pub mod health;
pub mod job;
pub mod job_table;
pub mod nodes;
pub mod outbox;
pub mod pending;
pub mod quotas;
pub mod reservations;
pub mod shapes;
pub mod shares;
