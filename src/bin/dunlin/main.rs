//! The one binary. Most of a command's time is its own start-up, which `startup` keeps short.

#![cfg_attr(not(test), no_main)]

#[cfg(not(test))]
mod startup;

use dunlin::exec::runner;
use dunlin::messages::wire::helper::{HOME_HELPER, TASK_HELPER};

#[cfg_attr(test, expect(dead_code))]
fn run() -> u8 {
    // These need nothing of the command line.
    match std::env::args_os().nth(1).as_deref().and_then(std::ffi::OsStr::to_str) {
        Some(runner::ARGUMENT) => {
            runner::main().inspect_err(|error| eprintln!("dunlin: a runner failed: {error}")).is_err().into()
        }
        Some(TASK_HELPER) => dunlin::helper::within_task(),
        Some(HOME_HELPER) => dunlin::helper::at_home(std::env::args().nth(2), std::env::args().nth(3)),
        _ => dunlin::cli::main(),
    }
}
