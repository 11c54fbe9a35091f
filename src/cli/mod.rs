//! The command line. It only translates: arguments into requests, and replies into text or JSON.

mod additions;
mod backup;
mod console;
mod control;
mod daemons;
mod doctor;
mod edit;
mod embedded;
mod error;
mod events;
mod flow;
mod job_args;
mod jobs;
mod keyboard;
mod logs;
mod manual;
mod nodes;
mod output;
mod ping;
mod policy;
mod pool;
mod progress;
mod prune;
mod retry;
mod run;
mod servers;
mod shares;
mod shims;
mod signal;
mod sql;
mod staging;
mod status;
mod steps;
mod submit;
mod tokens;
mod top;
mod up;
mod wait;
mod web;
mod why;

use crate::messages::errand::REMOTE_SHELL;
use std::path::{Path, PathBuf};

use clap::{Parser, Subcommand};

use self::error::Done;
use crate::client::{self, Client};
use crate::model::target::Action;
use crate::net::endpoint::Endpoint;

const AFTER_HELP: &str = "\
Examples:
  dunlin run --array 1-100 -- sh -c 'echo task $DUNLIN_TASK_ID'    needs no set-up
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
    Shims(shims::Shims),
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
struct Place(Option<PathBuf>);

impl Place {
    fn client(&self) -> Result<Client, error::Failure> {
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
    if let Some(shim) = shims::named(Path::new(&name)) {
        return shims::run(shim, Place(named_folder));
    }
    let cli = Cli::parse();
    let place = Place(cli.dir.or(named_folder));
    let done = match cli.command {
        Command::Server(server) => server.execute(&place),
        Command::Agent(agent) => agent.execute(&place),
        command => block_on(dispatch(command, &place)),
    };
    done.map_or_else(error::Failure::report, |()| 0)
}

fn block_on(command: impl Future<Output = Done>) -> Done {
    client::block_on(command)?
}

async fn dispatch(command: Command, place: &Place) -> Done {
    match command {
        Command::Run(run) => run.execute(place).await,
        Command::Submit(submit) => submit.execute(place).await,
        Command::Flow(flow) => flow.execute(place).await,
        Command::Wait(wait) => wait.execute(place).await,
        Command::Jobs(list) => list.execute(place).await,
        Command::Job(show) => show.execute(place).await,
        Command::Tasks(list) => list.execute(place).await,
        Command::Logs(logs) => logs.execute(place).await,
        Command::Cancel(control) => control.execute(Action::Cancel, place).await,
        Command::Hold(control) => control.execute(Action::Hold, place).await,
        Command::Release(control) => control.execute(Action::Release, place).await,
        Command::Requeue(control) => control.execute(Action::Requeue, place).await,
        Command::Servers(servers) => servers.execute(place).await,
        Command::Pool(pool) => pool.execute(place).await,
        Command::Manual(manual) => manual.execute(),
        Command::Shims(shims) => shims.execute(),
        Command::Retry(retry) => retry.execute(place).await,
        Command::Why(ask) => ask.execute(place).await,
        Command::Edit(edit) => edit.execute(place).await,
        Command::Add(add) => add.execute(place).await,
        Command::Close(close) => close.execute(place).await,
        Command::Attach(attach) => attach.execute(place).await,
        Command::Signal(signal) => signal.execute(place).await,
        Command::Exec(exec) => exec.execute().await,
        Command::Fetch(fetch) => fetch.execute(place).await,
        Command::Shares(shares) => shares.execute(place).await,
        Command::Usage(usage) => usage.execute(place).await,
        Command::Limits(list) => list.limits(place).await,
        Command::Partitions(list) => list.partitions(place).await,
        Command::Limit(limit) => limit.execute(place).await,
        Command::Reload => policy::reload(place).await,
        Command::Reserve(reserve) => reserve.execute(place).await,
        Command::Unreserve(names) => names.unreserve(place).await,
        Command::Sql(sql) => sql.execute(place).await,
        Command::Prune(prune) => prune.execute(place).await,
        Command::Backup(backup) => backup.execute(place).await,
        Command::Ping(ping) => ping.execute(place).await,
        Command::Up(up) => up.execute(place).await,
        Command::Down => up::down(place),
        Command::Status(status) => status.execute(place).await,
        Command::Doctor(doctor) => doctor.execute(place).await,
        Command::Top => top::execute(place).await,
        Command::Web(web) => web.execute(place).await,
        Command::Events(events) => events.execute(place).await,
        Command::Nodes(list) => list.execute(place).await,
        Command::Node(show) => show.execute(place).await,
        Command::Drain(drain) => drain.execute(place).await,
        Command::Resume(names) => names.resume(place).await,
        Command::Remove(names) => names.remove(place).await,
        Command::Token(token) => token.execute(place).await,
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
