//! The actix shells around the state machines, and the [`mailbox::Mailbox`] through which each is reached.

pub mod admission;
pub mod agent;
pub mod attendance;
pub mod caller;
pub mod cluster;
pub mod depot;
pub mod errands;
pub mod janitor;
pub mod listener;
pub mod mailbox;
pub mod meter;
pub mod negotiator;
pub mod node;
pub mod queue;
pub mod readers;
pub mod session;
pub mod store;
pub mod supervisor;
pub mod watches;

/// A panic under one of these locks leaves nothing half done.
fn locked<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
