//! What people type who know another scheduler, or none. By spelling alone, `stop` would lead to `top`.

use clap::error::{ContextKind, ContextValue};

/// What is meant, then the guesses.
const COMMANDS: [(&str, &[&str]); 8] = [
    ("jobs", &["ls", "list", "ps", "queue", "q", "history", "squeue", "qstat"]),
    ("job", &["show", "info", "describe", "inspect"]),
    ("cancel", &["kill", "rm", "delete", "del", "abort", "scancel", "qdel"]),
    ("logs", &["log", "output", "cat", "tail"]),
    ("submit", &["sub", "batch", "sbatch", "qsub"]),
    ("retry", &["rerun", "resubmit", "restart"]),
    ("up", &["start", "init"]),
    ("down", &["stop", "shutdown"]),
];
const OPTIONS: [(&str, &[&str]); 8] = [
    ("--cpus", &["--cores", "--threads", "--cpus-per-task", "-c"]),
    ("--mem", &["--memory", "--ram"]),
    ("--time", &["--timeout", "--walltime", "--time-limit", "-t"]),
    ("--max-running", &["--max-parallel", "--parallel", "--jobs", "-j"]),
    ("--retries", &["--retry"]),
    ("--each-row", &["--csv"]),
    ("--stdout", &["--output", "--out", "-o"]),
    ("--stderr", &["--error", "--err", "-e"]),
];

fn meant(table: &[(&str, &[&str])], typed: Option<&ContextValue>) -> Option<String> {
    let typed = typed?.to_string();
    table.iter().find(|(_, guesses)| guesses.contains(&typed.as_str())).map(|(meant, _)| meant.to_string())
}

pub fn improve(mut error: clap::Error) -> clap::Error {
    if let Some(command) = meant(&COMMANDS, error.get(ContextKind::InvalidSubcommand)) {
        error.insert(ContextKind::SuggestedSubcommand, ContextValue::String(command));
    }
    let is_for_job = error.get(ContextKind::Usage).is_some_and(|usage| usage.to_string().contains("<SCRIPT"));
    if let Some(option) = meant(&OPTIONS, error.get(ContextKind::InvalidArg)).filter(|_| is_for_job) {
        error.insert(ContextKind::SuggestedArg, ContextValue::String(option));
    }
    // It says to put `--` before the word, which would make a command of it.
    error.remove(ContextKind::Suggested);
    error
}
