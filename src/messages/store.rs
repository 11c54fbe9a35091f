//! The Store's mailbox.

use std::sync::mpsc;

use super::batch::{Batch, Snapshot};
use crate::store;

/// Runs once the commit that it reflects is on disk, and is dropped if that commit is given up.
pub type AfterCommit = Box<dyn FnOnce() + Send>;

pub enum ToStore {
    Commit(Batch, Vec<AfterCommit>),
    TryAgain,
    /// Comes after any commit that is still on its way, so the snapshot includes it.
    Load(mpsc::Sender<store::Result<Snapshot>>),
}
