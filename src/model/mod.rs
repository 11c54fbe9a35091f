//! Plain values: ids, job specs, resources and task sets. Nothing here does I/O.

pub mod array;
pub mod dependency;
pub mod edit;
pub mod environment;
pub mod features;
pub mod gang;
pub mod hostlist;
pub mod ids;
pub mod limits;
pub mod memory;
pub mod named;
pub mod need;
pub mod node;
pub mod node_resources;
pub mod outcome;
pub mod pairing;
pub mod policy;
pub mod pool;
pub mod protocol_2;
pub mod requirement;
pub mod resources;
pub mod shape;
pub mod signal;
pub mod spec;
pub mod staging;
pub mod state;
pub mod steps;
pub mod sub_queue;
pub mod sweep;
pub mod target;
pub mod task_map;
pub mod text;
pub mod time;
pub mod timeline;
pub mod units;
pub mod usage;
mod validation;

/// A value that a user wrote, and what is wrong with it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

/// Returns early with an [`Invalid`].
macro_rules! invalid {
    ($($message:tt)*) => { return Err($crate::model::Invalid(format!($($message)*))) };
}
pub(crate) use invalid;

/// Parses digits only: `str::parse` would also take a sign.
fn whole_number<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok()).flatten()
}

/// A panic under one of these locks leaves nothing half done.
pub fn locked<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
