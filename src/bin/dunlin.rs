//! The one binary: the command line, the daemons, and the processes that those start.

use std::process::ExitCode;

use dunlin::exec::runner;
use dunlin::messages::wire::helper::{HOME_HELPER, TASK_HELPER};

fn main() -> ExitCode {
    // These need nothing of the command line.
    let code: u8 = match std::env::args_os().nth(1).as_deref().and_then(std::ffi::OsStr::to_str) {
        Some(runner::ARGUMENT) => {
            runner::main().inspect_err(|error| eprintln!("dunlin: a runner failed: {error}")).is_err().into()
        }
        Some(TASK_HELPER) => dunlin::helper::within_task(),
        Some(HOME_HELPER) => dunlin::helper::at_home(std::env::args().nth(2), std::env::args().nth(3)),
        _ => dunlin::cli::main(),
    };
    code.into()
}
