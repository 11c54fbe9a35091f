//! Commands inside a task that runs: `attach`, `exec`, and what `mpirun` takes for `rsh`.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::num::NonZero;
use std::time::Duration;

use clap::{Args, value_parser};

use super::Place;
use super::console::{Console, Manner, Part, TRIES};
use super::error::{Done, Failure};
use super::keyboard;
use crate::client::{Client, pick};
use crate::messages::wire::client::{Allocation, Reply, Request};
use crate::messages::wire::tunnel::{Launch, Ranks};
use crate::model::environment::Environment;
use crate::model::ids::JobId;
use crate::model::limits::RANKS;
use crate::model::resources::Share;
use crate::model::steps::{StepNeed, StepPart};
use crate::model::target::Target;
use crate::model::units::parse_duration;
use crate::net::endpoint::Endpoint;

#[derive(Args)]
pub struct Attach {
    /// One running task
    #[arg(value_name = "JOB[.TASK]")]
    target: Target,
    /// Which of its nodes [default: the first]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Give the command a terminal, even if this one has none
    #[arg(long)]
    pty: bool,
    /// Run this instead of a shell
    #[arg(value_name = "COMMAND", trailing_var_arg = true)]
    words: Vec<OsString>,
}

#[derive(Args)]
pub struct Exec {
    /// How many ranks in all [default: one for each CPU]
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u32).range(1..=RANKS.into()))]
    ranks: Option<u32>,
    /// How many ranks on each node
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=RANKS.into()))]
    per_node: Option<u32>,
    /// Wait until each rank can have N CPUs that no other such step has [default: share them with all]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    cpus: Option<u32>,
    /// Begin each line of output with its rank
    #[arg(long)]
    prefix: bool,
    /// Fail if ranks still run this long after the first has ended
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    wait: Option<Duration>,
    /// The program and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    words: Vec<OsString>,
}

pub fn part(node: Option<String>, launch: Launch) -> Part {
    Part { node, attach_id: rand::random::<NonZero<u64>>().get(), launch }
}

impl Attach {
    pub async fn execute(self, place: &Place) -> Done {
        let mut client = place.client()?;
        let allocation = client.ask(&Request::Allocation(self.target), pick!(Allocation)).await?;
        let (job, index) = (allocation.key.job, allocation.index);
        let has_terminal =
            self.pty || (io::stdin().is_terminal() && (self.words.is_empty() || io::stdout().is_terminal()));
        let command = self.words.into_iter().map(Into::into).collect();
        let parts = vec![part(
            self.node,
            Launch { command, terminal: has_terminal.then(keyboard::terminal), ..Launch::default() },
        )];
        Console { endpoint: client.endpoint().clone(), job, index, parts, manner: Manner::default(), tries: TRIES }
            .attend()
            .await?
            .into()
    }
}

/// With no parts yet. Whatever else the environment says, it goes through the task's own node, and never gives the server up.
pub fn own_console() -> Result<Console, Failure> {
    let number = |name| std::env::var(name).ok()?.parse::<u64>().ok();
    match (std::env::var_os("DUNLIN_SOCKET"), number("DUNLIN_JOB_ID"), number("DUNLIN_TASK_ID")) {
        (Some(socket), Some(job), Some(index)) => Ok(Console {
            endpoint: Endpoint::Socket(socket.into()),
            job: JobId(job),
            index: index as u32,
            parts: Vec::new(),
            manner: Manner::default(),
            tries: u32::MAX,
        }),
        _ => {
            Err(Failure::Usage("this works inside a task, as in `dunlin run --nodes 2 -- dunlin exec hostname`".into()))
        }
    }
}

pub fn as_this_process() -> Launch {
    let (environment, scratch) =
        (Some(Environment::of(std::env::vars_os())), std::env::var_os("DUNLIN_SCRATCH").map(Into::into));
    Launch {
        environment,
        scratch,
        inherited_limits: Some(crate::exec::process::inherited_limits()),
        ..Launch::default()
    }
}

impl Console {
    /// Of its task. The client holds whatever is claimed with it.
    pub async fn allocation(&self) -> Result<(Client, Box<Allocation>), Failure> {
        let (request, mut client) =
            (Request::Allocation(format!("{}.{}", self.job, self.index).parse()?), Client::new(self.endpoint.clone()));
        let allocation =
            client.persist(self.tries, async |client| client.ask(&request, pick!(Allocation)).await).await?;
        Ok((client, allocation))
    }

    /// Waits for room. Gives the step's number, and its parts.
    pub async fn claim(
        &self,
        client: &mut Client,
        allocation: &Allocation,
        need: StepNeed,
    ) -> Result<(u32, Vec<StepPart>), Failure> {
        let request = Request::Step(allocation.key, need);
        let pick = |reply| if let Reply::Step(number, parts) = reply { Some((number, parts)) } else { None };
        Ok(client.persist(self.tries, async |client| client.ask(&request, pick).await).await?)
    }
}

pub fn parts_of(shares: &[Share], placed: Vec<StepPart>, launch: &Launch) -> Vec<Part> {
    let counts: Vec<u32> = placed.iter().map(|part| part.ranks).collect();
    let (total, space, mapping) =
        (counts.iter().sum(), format!("dunlin_{:x}", rand::random::<u64>()), mapping(&counts));
    let mut next = 0;
    let parts = placed.into_iter().map(|StepPart { place, ranks: count, cpus, gpus }| {
        let (first, space, mapping) = (next, space.clone(), mapping.clone());
        next += count;
        let ranks = Some(Ranks {
            first,
            count,
            total,
            cpus,
            space,
            mapping,
            counters: Vec::new(),
            gpus,
            gpus_per_rank: 0,
            sees_no_gpus: false,
        });
        part(Some(shares[place].node.clone()), Launch { ranks, ..launch.clone() })
    });
    parts.collect()
}

impl Exec {
    pub async fn execute(self) -> Done {
        let console = own_console()?;
        let (mut client, allocation) = console.allocation().await?;
        let counts = spread(&allocation.shares, self.ranks, self.per_node, self.cpus.unwrap_or(1))?;
        let (placed, _claim) = match self.cpus {
            Some(cpus_per_rank) => {
                let (ranks, nodes) = (counts.iter().sum(), counts.len() as u32);
                let need =
                    StepNeed { ranks, nodes, most_per_node: self.per_node, cpus_per_rank, ..StepNeed::default() };
                (console.claim(&mut client, &allocation, need).await?.1, Some(client))
            }
            None => {
                drop(client);
                (
                    counts
                        .into_iter()
                        .enumerate()
                        .map(|(place, ranks)| StepPart { place, ranks, cpus: 0, gpus: Vec::new() })
                        .collect(),
                    None,
                )
            }
        };
        let launch = Launch {
            command: self.words.into_iter().map(Into::into).collect(),
            folder: std::env::current_dir().ok().map(Into::into),
            ..as_this_process()
        };
        let manner = Manner { prefix: self.prefix.then_some(0), patience: self.wait, ..Manner::default() };
        Console { parts: parts_of(&allocation.shares, placed, &launch), manner, ..console }.attend().await?.into()
    }
}

/// How many ranks each of the first nodes gets.
fn spread(shares: &[Share], total: Option<u32>, per_node: Option<u32>, cpus: u32) -> Result<Vec<u32>, Failure> {
    let nodes = shares.len() as u32;
    let mut counts: Vec<u32> = match (total, per_node) {
        (None, None) => shares.iter().map(|share| (share.resources.cpus as u32 / cpus).max(1)).collect(),
        (None, Some(each)) => vec![each; shares.len()],
        (Some(total), None) => (0..nodes).map(|at| total / nodes + u32::from(at < total % nodes)).collect(),
        (Some(total), Some(each)) if total.div_ceil(each) > nodes => {
            return Err(Failure::Usage(format!(
                "{total} ranks at {each} on each node need {} nodes, and the task has {nodes}",
                total.div_ceil(each)
            )));
        }
        (Some(total), Some(each)) => (0..total.div_ceil(each)).map(|at| each.min(total - at * each)).collect(),
    };
    counts.retain(|count| *count > 0);
    if counts.iter().map(|count| u64::from(*count)).sum::<u64>() > RANKS.into() {
        return Err(Failure::Usage(format!("a program may have {RANKS} ranks at most")));
    }
    Ok(counts)
}

/// As `PMI_process_mapping` has it: stretches of a first node, how many nodes, and ranks on each. Empty if that would be
/// longer than a value may be, and the ranks then work it out by themselves.
fn mapping(counts: &[u32]) -> String {
    let mut first = 0;
    let stretches = counts.chunk_by(|one, next| one == next).map(|alike| {
        first += alike.len();
        format!(",({},{},{})", first - alike.len(), alike.len(), alike[0])
    });
    Some(format!("(vector{})", stretches.collect::<String>())).filter(|text| text.len() < 1000).unwrap_or_default()
}

/// `[OPTION…] NODE WORD…`, where the words are shell code.
pub async fn remote_shell() -> Done {
    on_node(std::env::args_os().skip(1).skip_while(|word| word.as_encoded_bytes().starts_with(b"-"))).await
}

pub async fn on_node(mut words: impl Iterator<Item = OsString>) -> Done {
    let node = words.next().ok_or(Failure::Usage("name a node and a command".into()))?.to_string_lossy().into();
    let command = vec!["/bin/sh".into(), "-c".into(), words.collect::<Vec<_>>().join(" ".as_ref()).into()];
    let parts = vec![part(Some(node), Launch { command, ..as_this_process() })];
    Console { parts, ..own_console()? }.attend().await?.into()
}
