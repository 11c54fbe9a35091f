//! The one binary. Most of a command's time is its own start-up, which `startup` keeps short.

#![cfg_attr(not(test), no_main)]

#[cfg(not(test))]
mod startup;

use dunlin::exec::runner;

#[cfg_attr(test, expect(dead_code))]
fn run() -> u8 {
    // A runner needs nothing of the command line.
    if std::env::args_os().nth(1).is_some_and(|first| first == runner::ARGUMENT) {
        return runner::main().inspect_err(|error| eprintln!("dunlin: a runner failed: {error}")).is_err().into();
    }
    dunlin::cli::main()
}
