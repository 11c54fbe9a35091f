//! The command line. It only translates: arguments into requests, and replies into text or JSON.

mod additions;
mod backup;
pub(crate) mod console;
mod control;
mod daemons;
pub(crate) mod doctor;
mod edit;
mod embedded;
pub(crate) mod error;
mod events;
mod flow;
pub(crate) mod job_args;
mod jobs;
pub(crate) mod keyboard;
mod logs;
mod manual;
mod nodes;
pub(crate) mod output;
mod ping;
mod policy;
mod pool;
pub(crate) mod progress;
mod prune;
mod retry;
pub(crate) mod run;
mod servers;
mod shares;
mod signal;
mod sql;
mod staging;
mod status;
pub(crate) mod steps;
mod submit;
mod suggestions;
mod tokens;
mod top;
mod up;
mod wait;
mod web;
pub(crate) mod why;

use std::future::ready;
use std::path::{Path, PathBuf};

use clap::{Parser, Subcommand};
use futures_util::future::LocalBoxFuture;

use self::error::Done;
use crate::client::{self, Client};
use crate::compat;
use crate::messages::wire::helper::REMOTE_SHELL;
use crate::model::target::Action;
use crate::net::endpoint::Endpoint;

const AFTER_HELP: &str = "\
Examples:
  dunlin run --array 1-100 -- sh -c 'echo task $DUNLIN_TASK_ID'    needs no cluster
  dunlin up                                                        a lasting cluster on this host
  dunlin submit --cpus 4 --mem 8G --time 2h job.sh

Name a job as 7 or last, several as 3-9, a task as 7.42, and several as 7.1-100.";

/// A fast, durable batch scheduler for compute clusters
#[derive(Parser)]
#[command(name = "dunlin", version, after_help = AFTER_HELP, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// The cluster's folder [env: DUNLIN_DIR] [default: $XDG_STATE_HOME/dunlin]
    #[arg(long, global = true, display_order = 500)]
    dir: Option<PathBuf>,
}

// Deferred, so that a call builds the options of its own command only.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Submit a job, show its output, and wait for it
    Run(run::Run),
    /// Submit a command or a script, and print the job's id
    Submit(submit::Submit),
    /// Submit a file of steps that depend on each other, all or none
    Flow(flow::SubmitFlow),
    /// Wait until jobs or tasks have ended
    Wait(wait::Wait),
    /// List unfinished jobs
    Jobs(jobs::ListJobs),
    /// Show one job
    Job(jobs::ShowJob),
    /// List a job's tasks
    Tasks(jobs::ListTasks),
    /// Say why a job waits, or why it failed
    Why(why::Ask),
    /// Print captured output
    Logs(logs::Logs),
    /// Cancel jobs or tasks
    Cancel(control::Control),
    /// Keep waiting tasks from starting
    Hold(control::Control),
    /// Let held tasks start
    Release(control::Control),
    /// Queue a job's failed and cancelled tasks again
    Retry(retry::Retry),
    /// End running tasks, and queue them again at no cost in retries
    Requeue(control::Control),
    /// Change a waiting job, which keeps its id and its place
    Edit(edit::EditJobs),
    /// Add tasks to a job that is open
    Add(additions::Add),
    /// Let an open job end once its tasks have
    Close(additions::Close),
    /// Open a shell, or run a command, inside a running task
    Attach(steps::Attach),
    /// Send a signal to running tasks
    Signal(signal::SendSignal),
    /// Inside a task: start a parallel program's ranks on its nodes
    Exec(steps::Exec),
    /// Bring back results that the server could not deliver
    Fetch(staging::Fetch),
    /// Show who goes first, by fair share
    Shares(shares::Shares),
    /// Show what users or accounts have used
    Usage(shares::Usage),
    /// List limits and licences, and how much of each is used
    Limits(policy::Listed),
    /// List partitions
    Partitions(policy::Listed),
    /// Query jobs, tasks, attempts and nodes with read-only SQL
    Sql(sql::Sql),
    /// Remove finished jobs, or their output, from the history
    Prune(prune::Prune),
    /// Start a server and a node on this host, in the background
    Up(up::Up),
    /// Stop what `up` started
    Down,
    /// Show nodes, queue and problems at a glance, then the actors' mailboxes
    Status(status::Status),
    /// Say what is wrong with the cluster, and what to do
    Doctor(doctor::Doctor),
    /// Watch jobs, nodes and mailboxes on the terminal
    Top,
    /// Print an address that logs you in to the dashboard
    Web(web::Web),
    /// List what has happened to jobs and nodes, or follow it
    Events(events::Events),
    /// List nodes
    Nodes(nodes::ListNodes),
    /// Show one node, with its tasks
    Node(nodes::ShowNode),
    /// Stop placing work on nodes
    Drain(nodes::Drain),
    /// Place work on drained nodes again
    Resume(nodes::Names),
    /// Forget dead nodes
    Remove(nodes::Names),
    /// Keep nodes for one user
    Reserve(nodes::Reserve),
    /// Give reserved nodes back to all
    Unreserve(nodes::Names),
    /// Cap one user's work, whatever the configuration says
    Limit(policy::Limit),
    /// Have the server read its configuration again
    Reload,
    /// Run the server in the foreground
    Server(daemons::Server),
    /// Make this host a node, in the foreground
    Agent(daemons::Agent),
    /// Make, list or revoke the tokens with which other hosts reach this cluster
    Token(tokens::Tokens),
    /// List the cluster's servers, or remove one
    Servers(servers::Servers),
    /// Get nodes from Slurm, PBS, Grid Engine or a cloud while work waits
    Pool(pool::Pool),
    /// Print a shell's completions, or write the man pages
    Manual(manual::Manual),
    /// Fill a folder with another scheduler's commands, such as sbatch
    Shims(compat::Shims),
    /// Copy the live store, with its output and keys, to a new folder
    Backup(backup::Backup),
    /// Time round trips to the server, by size
    Ping(ping::Ping),
}

fn client_of(endpoint: Endpoint) -> Client {
    let mut client = Client::new(endpoint);
    client.on_note = Box::new(|note| output::say!("warning: {note}"));
    client
}

/// What the global options say about where the cluster is.
pub struct Place(pub Option<PathBuf>);

impl Place {
    pub fn client(&self) -> Result<Client, error::Failure> {
        Ok(client_of(client::locate(self.0.clone())?))
    }

    fn folder(&self) -> Result<crate::net::folder::Folder, error::Failure> {
        Ok(client::folder(self.0.clone())?)
    }
}

/// Returns the exit code.
pub fn main() -> u8 {
    let (name, named_folder) = (std::env::args_os().next().unwrap_or_default(), std::env::var_os("DUNLIN_DIR"));
    let named_folder = named_folder.filter(|dir| !dir.is_empty()).map(PathBuf::from);
    if Path::new(&name).ends_with(REMOTE_SHELL) {
        return block_on(steps::remote_shell()).map_or_else(error::Failure::report, |()| 0);
    }
    if let Some(shim) = compat::named(Path::new(&name)) {
        return compat::run(shim, Place(named_folder));
    }
    let cli = Cli::try_parse().unwrap_or_else(|error| suggestions::improve(error).exit());
    let place = Place(cli.dir.or(named_folder));
    let done = match cli.command {
        Command::Server(server) => server.execute(&place),
        Command::Agent(agent) => agent.execute(&place),
        command => block_on(dispatch(command, &place)),
    };
    done.map_or_else(error::Failure::report, |()| 0)
}

pub(crate) fn block_on(command: impl Future<Output = Done>) -> Done {
    client::block_on(command)?
}

/// Boxed one by one: as a single future, every command would touch the stack that all of them need.
fn dispatch(command: Command, place: &Place) -> LocalBoxFuture<'_, Done> {
    match command {
        Command::Run(run) => Box::pin(run.execute(place)),
        Command::Submit(submit) => Box::pin(submit.execute(place)),
        Command::Flow(flow) => Box::pin(flow.execute(place)),
        Command::Wait(wait) => Box::pin(wait.execute(place)),
        Command::Jobs(list) => Box::pin(list.execute(place)),
        Command::Job(show) => Box::pin(show.execute(place)),
        Command::Tasks(list) => Box::pin(list.execute(place)),
        Command::Logs(logs) => Box::pin(logs.execute(place)),
        Command::Cancel(control) => Box::pin(control.execute(Action::Cancel, place)),
        Command::Hold(control) => Box::pin(control.execute(Action::Hold, place)),
        Command::Release(control) => Box::pin(control.execute(Action::Release, place)),
        Command::Requeue(control) => Box::pin(control.execute(Action::Requeue, place)),
        Command::Servers(servers) => Box::pin(servers.execute(place)),
        Command::Pool(pool) => Box::pin(pool.execute(place)),
        Command::Manual(manual) => Box::pin(ready(manual.execute())),
        Command::Shims(shims) => Box::pin(ready(shims.execute())),
        Command::Retry(retry) => Box::pin(retry.execute(place)),
        Command::Why(ask) => Box::pin(ask.execute(place)),
        Command::Edit(edit) => Box::pin(edit.execute(place)),
        Command::Add(add) => Box::pin(add.execute(place)),
        Command::Close(close) => Box::pin(close.execute(place)),
        Command::Attach(attach) => Box::pin(attach.execute(place)),
        Command::Signal(signal) => Box::pin(signal.execute(place)),
        Command::Exec(exec) => Box::pin(exec.execute()),
        Command::Fetch(fetch) => Box::pin(fetch.execute(place)),
        Command::Shares(shares) => Box::pin(shares.execute(place)),
        Command::Usage(usage) => Box::pin(usage.execute(place)),
        Command::Limits(list) => Box::pin(list.limits(place)),
        Command::Partitions(list) => Box::pin(list.partitions(place)),
        Command::Limit(limit) => Box::pin(limit.execute(place)),
        Command::Reload => Box::pin(policy::reload(place)),
        Command::Reserve(reserve) => Box::pin(reserve.execute(place)),
        Command::Unreserve(names) => Box::pin(names.unreserve(place)),
        Command::Sql(sql) => Box::pin(sql.execute(place)),
        Command::Prune(prune) => Box::pin(prune.execute(place)),
        Command::Backup(backup) => Box::pin(backup.execute(place)),
        Command::Ping(ping) => Box::pin(ping.execute(place)),
        Command::Up(up) => Box::pin(up.execute(place)),
        Command::Down => Box::pin(up::down(place)),
        Command::Status(status) => Box::pin(status.execute(place)),
        Command::Doctor(doctor) => Box::pin(doctor.execute(place)),
        Command::Top => Box::pin(top::execute(place)),
        Command::Web(web) => Box::pin(web.execute(place)),
        Command::Events(events) => Box::pin(events.execute(place)),
        Command::Nodes(list) => Box::pin(list.execute(place)),
        Command::Node(show) => Box::pin(show.execute(place)),
        Command::Drain(drain) => Box::pin(drain.execute(place)),
        Command::Resume(names) => Box::pin(names.resume(place)),
        Command::Remove(names) => Box::pin(names.remove(place)),
        Command::Token(token) => Box::pin(token.execute(place)),
        Command::Server(_) | Command::Agent(_) => unreachable!("daemons run on an actix system of their own"),
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn no_options_clash() {
        super::Cli::command().debug_assert();
    }
}
