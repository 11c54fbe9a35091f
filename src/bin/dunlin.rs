use std::process::ExitCode;

use dunlin::exec::runner;

fn main() -> ExitCode {
    // A runner is started for every busy slot, so it skips the command line's set-up.
    if std::env::args_os().nth(1).is_some_and(|first| first == runner::ARGUMENT) {
        return runner::main().map_or_else(
            |error| {
                eprintln!("dunlin: a runner failed: {error}");
                ExitCode::FAILURE
            },
            |()| ExitCode::SUCCESS,
        );
    }
    dunlin::cli::main()
}
