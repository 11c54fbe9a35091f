//! `pool`.

use std::ffi::OsString;
use std::time::Duration;

use clap::{Args, Subcommand};

use super::Place;
use super::error::{Done, Failure};
use super::job_args::context;
use super::output::{Row, print_rows, say};
use crate::client::options::job::parse_pair;
use crate::client::{Client, pick};
use crate::messages::views::PoolView;
use crate::messages::wire::client::Request;
use crate::messages::wire::hello::TokenKind;
use crate::model::pool::{PoolSettings, Provider, Stage};
use crate::model::units::{format_duration, parse_duration, parse_size};
use crate::net::token::Token;

#[derive(Args)]
pub struct Pool {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Ask for allocations while work waits, run a node in each, and give them up when idle
    Add(Box<Add>),
    /// List the pools
    List {
        /// Print JSON, with each allocation
        #[arg(long)]
        json: bool,
    },
    /// Ask for no more, and give each allocation up once its tasks have ended
    Remove {
        name: String,
        /// Forget its allocations, which you must then end yourself
        #[arg(long)]
        force: bool,
    },
}

#[derive(Args)]
struct Add {
    /// slurm, pbs, gridengine, or commands for a cloud
    provider: Provider,
    /// It names its nodes too [default: the provider]
    #[arg(long)]
    name: Option<String>,
    /// How long each allocation is asked for
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    time: Duration,
    /// The most allocations at once, each of one node
    #[arg(long, value_name = "N")]
    max: u32,
    /// The most of those that have yet to start
    #[arg(long, value_name = "N", default_value_t = 4)]
    max_queued: u32,
    /// Give an allocation up once it has had no use for so long
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "2m")]
    idle: Duration,
    /// CPUs that each node offers [default: its allocation's]
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// Memory that each node offers [default: its allocation's]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    mem: Option<u64>,
    /// GPUs that each node offers [default: its allocation's]
    #[arg(long, value_name = "N")]
    gpus: Option<u32>,
    /// A label for each node, beside pool=NAME
    #[arg(long = "label", value_name = "K=V", value_parser = parse_pair::<String>)]
    labels: Vec<(String, String)>,
    /// Shell code that makes a machine named $DUNLIN_NODE, and has it run the script on its stdin
    #[arg(long, value_name = "CODE", requires = "stop", conflicts_with = "options")]
    start: Option<OsString>,
    /// Shell code that removes that machine, and succeeds if there is none
    #[arg(long, value_name = "CODE", requires = "start")]
    stop: Option<OsString>,
    /// For sbatch or qsub
    #[arg(last = true)]
    options: Vec<OsString>,
}

impl Row for PoolView {
    const HEADER: &[&str] = &["NAME", "PROVIDER", "TIME", "MAX", "QUEUED", "RUNNING", "ENDING", "NOTE"];

    fn cells(&self) -> Vec<String> {
        let count =
            |stages: &[Stage]| self.allocations.iter().filter(|one| stages.contains(&one.stage)).count().to_string();
        let note = self.removed.then(|| "being removed".into()).or(self.trouble.clone()).unwrap_or_default();
        let (time, ending) =
            (format_duration(Duration::from_secs(self.time_seconds)), count(&[Stage::Draining, Stage::Ending]));
        vec![
            self.name.clone(),
            self.provider.to_string(),
            time,
            self.max.to_string(),
            count(&[Stage::Queued]),
            count(&[Stage::Running]),
            ending,
            note,
        ]
    }
}

impl Pool {
    pub async fn execute(self, place: &Place) -> Done {
        let mut client = place.client()?;
        match self.command {
            Command::Add(add) => add.execute(&mut client).await,
            Command::List { json } => {
                Ok(print_rows(&client.ask(&Request::Pools, pick!(Pools)).await?, json, "no pools")?)
            }
            Command::Remove { name, force } => {
                client.tell(&Request::RemovePool { name: name.clone(), force }).await?;
                say!(
                    "the pool {name} asks for no more, and goes {}",
                    if force { "without its allocations" } else { "once they have been given up" }
                );
                Ok(())
            }
        }
    }
}

impl Add {
    async fn execute(self, client: &mut Client) -> Done {
        if self.start.is_some() != (self.provider == Provider::Commands) {
            return Err(Failure::Usage("--start and --stop go with the provider commands, which needs them".into()));
        }
        let (context, name) = (context(), self.name.unwrap_or(self.provider.to_string()));
        let mut settings = PoolSettings {
            name: name.clone(),
            provider: self.provider,
            time: self.time,
            most: self.max,
            most_queued: self.max_queued,
            idle: self.idle,
            cpus: self.cpus,
            mem: self.mem,
            gpus: self.gpus,
            labels: self.labels.into_iter().collect(),
            words: self.start.into_iter().chain(self.stop).chain(self.options).map(Into::into).collect(),
            environment: context.environment(),
            folder: context.folder(None)?,
            binary: std::env::current_exe()?.into(),
            token: String::new(),
        };
        settings.validate()?;
        settings.token =
            client.ask(&Request::Token { kind: TokenKind::Node, user: None, tasks_only: true }, pick!(Token)).await?;
        let token: Token = settings.token.parse()?;
        if let Err(refusal) = client.tell(&Request::AddPool(Box::new(settings))).await {
            client.tell(&Request::Revoke(vec![token.secret.digest().short_hex()])).await?;
            return Err(refusal.into());
        }
        if token.is_for_this_host() {
            say!(
                "warning: nodes on other hosts cannot reach the server; start it with --listen 0.0.0.0:PORT, and add the pool anew"
            );
        }
        say!("added the pool {name}; it asks for nodes when work waits for them");
        Ok(())
    }
}
