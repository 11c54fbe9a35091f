//! Running tasks on a node: the runner process, and what it needs of the operating system.

mod attached_steps;
pub mod cgroup;
pub mod context;
pub mod cpus;
pub mod devices;
pub mod gpus;
pub mod hardware;
pub mod home;
mod hook;
mod launch;
pub mod leftovers;
pub mod memory;
mod memory_gauge;
mod oom;
pub mod process;
pub mod runner;
pub mod shared_memory;
pub mod signals;
mod spawn;
mod step;
pub mod task_dir;
pub mod threads;
pub mod tree;
pub mod users;
