//! Running tasks on a node: the runner process, and what it needs of the operating system.

pub mod cgroup;
pub mod hardware;
mod launch;
pub mod memory;
pub mod process;
pub mod runner;
mod spawn;
mod step;
pub mod tree;
