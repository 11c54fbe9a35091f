//! The actix shells around the state machines, and the [`mailbox::Mailbox`] through which each is reached.

pub mod activity;
pub mod admission;
pub mod agent;
pub mod attendance;
mod briefs;
pub mod caller;
pub mod cluster;
pub mod depot;
pub mod doctor;
pub mod errands;
pub mod janitor;
pub mod listener;
pub mod logins;
pub mod mailbox;
pub mod meter;
mod metrics;
pub mod negotiator;
pub mod node;
mod pools;
pub mod pulse;
pub mod queue;
pub mod readers;
pub mod replica;
pub mod roster;
mod scribe;
pub mod session;
pub mod steps;
pub mod store;
pub mod supervisor;
pub mod traffic;
pub mod watches;

/// A panic under one of these locks leaves nothing half done.
pub fn locked<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
