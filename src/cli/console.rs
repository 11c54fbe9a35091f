//! The caller's end of a step on one node or several: its streams and signals, the ranks' barriers, and their common end.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::error::{Done, Failure};
use super::keyboard::{self, Piece, RawMode};
use super::output::say;
use crate::client::ClientError;
use crate::client::tunnel::{Heard, Tunnel};
use crate::exec::signals::Signals;
use crate::messages::wire::tunnel::{
    AttachRequest, FromStep, Launch, MAIN_ATTACH_ID, Purpose, RankEnd, Rendezvous, ToStep,
};
use crate::model::ids::JobId;
use crate::model::spec::Stream;
use crate::net::endpoint::Endpoint;

/// Five minutes, for a server that has gone away.
pub const TRIES: u32 = 3000;
/// Between SIGTERM and SIGKILL, for ranks that are left after another has failed.
const GRACE: Duration = Duration::from_secs(2);
const TERM_GRACE: Duration = Duration::from_secs(10);
const PIECES_AHEAD: u32 = 8;
const KEYS_AHEAD: u32 = 1024;
/// As in ssh: Enter, a tilde and a dot.
const ESCAPE: &[u8] = b"\r~.";
const SILENT_WAIT: Duration = Duration::from_secs(1);
/// A rank that is killed or lost may have gone down with its node's part of the task, as for memory. The whole task is then
/// about to be ended, and the script must not go on with a cut-off result meanwhile.
const AWAIT_END_OF_TASK: Duration = Duration::from_secs(2);
const ENDING: [i32; 5] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT, libc::SIGALRM];
const LONGEST_HELD_LINE: usize = 64 << 10;

/// What is to run on one node.
pub struct Part {
    /// None is the task's first.
    pub node: Option<String>,
    pub attach_id: u64,
    pub launch: Launch,
}

pub struct Console {
    pub endpoint: Endpoint,
    pub job: JobId,
    pub index: u32,
    /// The first has the rank that gets input.
    pub parts: Vec<Part>,
    pub manner: Manner,
    pub tries: u32,
}

/// Takes a rank's output instead of this process's own streams, and says whether it did.
pub type Diversion = Box<dyn FnMut(u32, Stream, &[u8]) -> io::Result<bool>>;

#[derive(Default)]
pub struct Manner {
    /// Each line begins with its rank, in a column this wide.
    pub prefix: Option<usize>,
    pub diversion: Option<Diversion>,
    /// How long the other ranks may go on after the first has ended.
    pub patience: Option<Duration>,
    pub time_limit: Option<Duration>,
    /// Tells of every rank that fails, and gives its exit code, of which the highest counts. Otherwise the first does.
    pub obituary: Option<fn(u32, &str, &RankEnd) -> u8>,
    /// With that, the other ranks go on, unless they speak PMI and so would wait for the one that failed.
    pub spares_others: bool,
    /// Ranks that outlast a SIGTERM to this process are killed, as late as a cancel would.
    pub kills_on_term: bool,
}

enum News {
    Opened,
    Message(FromStep),
    Lost(ClientError),
}

#[derive(Default)]
struct Company {
    orders: Vec<mpsc::UnboundedSender<ToStep>>,
    /// Those that have yet to end, each with its node.
    running: BTreeMap<u32, String>,
    ranks: usize,
    /// The step is the job's own, whose end `run` reports.
    is_main: bool,
    was_interrupted: bool,
    /// The ranks are ending because they were told to, and whoever did that decides how long they may take.
    is_terminating: bool,
    /// Those that ended well without having spoken PMI to the end.
    unfinalised: Option<(u32, String)>,
    initialised: bool,
    barrier: (usize, Vec<(String, String)>),
    held: BTreeMap<(u32, Stream), Vec<u8>>,
    /// The exit code, after the first failure.
    failed: Option<u8>,
    /// When to end the ranks that are left; after a failure, by force.
    deadline: Option<Instant>,
    /// Of those that have had an obituary.
    worst: u8,
    manner: Manner,
}

pub enum Parting {
    /// With this exit code.
    Ended(u8),
    /// This process was told to end, by this signal.
    Interrupted(i32),
}

impl From<Parting> for Done {
    fn from(parting: Parting) -> Self {
        match parting {
            Parting::Ended(0) => Ok(()),
            Parting::Ended(code) => Err(Failure::Exit(code)),
            Parting::Interrupted(signal) => Err(Failure::Exit(128 + signal as u8)),
        }
    }
}

/// The caller's stdin, from when the step is there.
struct Input {
    pieces: mpsc::Receiver<Piece>,
    credit: u32,
    raw_mode: Option<RawMode>,
    last_keys: Vec<u8>,
}

impl Input {
    fn start(has_terminal: bool) -> Self {
        let raw_mode = has_terminal.then(RawMode::enter).flatten();
        // Keys must be read even while they cannot be sent, for the sake of the escape.
        let credit = if raw_mode.is_some() { KEYS_AHEAD } else { PIECES_AHEAD };
        Self { pieces: keyboard::listen(None), credit, raw_mode, last_keys: Vec::new() }
    }

    /// None once the escape has been typed.
    async fn next(&mut self) -> Option<Piece> {
        let Some(piece) = (if self.credit > 0 { self.pieces.recv().await } else { None }) else {
            return std::future::pending().await;
        };
        self.credit -= 1;
        self.last_keys.extend(piece.iter().filter(|_| self.raw_mode.is_some()).flatten());
        self.last_keys.drain(..self.last_keys.len().saturating_sub(ESCAPE.len()));
        (self.last_keys != ESCAPE).then_some(piece)
    }

    /// For a stop from outside. Whoever has the terminal meanwhile needs it as it was.
    fn suspend(&mut self) {
        let was_raw = self.raw_mode.take().is_some();
        let _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::STOP);
        self.raw_mode = was_raw.then(RawMode::enter).flatten();
    }
}

impl Console {
    pub async fn attend(mut self) -> Result<Parting, Failure> {
        let (has_terminal, is_main) =
            (self.parts[0].launch.terminal.is_some(), self.parts[0].attach_id == MAIN_ATTACH_ID);
        let is_in_task =
            self.parts[0].launch.inherited_limits.is_some() && std::env::var_os("DUNLIN_NODE_FILE").is_some();
        let others = if has_terminal { &[libc::SIGWINCH, libc::SIGTSTP][..] } else { &[] };
        let mut signals =
            Signals::catch(ENDING.iter().chain(&[libc::SIGUSR1, libc::SIGUSR2, libc::SIGXCPU]).chain(others).copied())?;
        let ((sender, mut news), mut company) =
            (mpsc::channel(16), Company { is_main, manner: std::mem::take(&mut self.manner), ..Company::default() });
        let mut ends_at = company.manner.time_limit.map(|limit| Instant::now() + limit);
        let nodes: Vec<String> = self.parts.iter().map(|part| part.node.clone().unwrap_or_default()).collect();
        // Dropped on every way out, which closes the tunnels.
        let mut carriers = tokio::task::JoinSet::new();
        for (at, part) in std::mem::take(&mut self.parts).into_iter().enumerate() {
            let ranks = part.launch.ranks.as_ref().map_or(0..1, |ranks| ranks.first..ranks.first + ranks.count);
            company.running.extend(ranks.map(|rank| (rank, nodes[at].clone())));
            let (orders, ordered) = mpsc::unbounded_channel();
            company.orders.push(orders);
            carriers.spawn_local(self.carry(at, part, ordered, sender.clone()));
        }
        company.ranks = company.running.len();
        let (mut input, mut unfinished, mut mention_at) =
            (None::<Input>, nodes.len(), is_main.then(|| Instant::now() + SILENT_WAIT));
        let mut was_cut_off = false;
        while unfinished > 0 {
            tokio::select! {
                Some((at, heard)) = news.recv() => match heard {
                    News::Opened if at > 0 => {}
                    News::Opened => {
                        (input, mention_at) = (Some(Input::start(has_terminal)), None);
                        company.tell_first(ToStep::Resize(keyboard::window()));
                    }
                    News::Message(FromStep::InputTaken) => input.iter_mut().for_each(|input| input.credit += 1),
                    News::Message(FromStep::Done) => unfinished -= 1,
                    News::Message(message) => {
                        let is_killed = |end: &RankEnd| end.exit_code() == 128 + libc::SIGKILL as u8;
                        was_cut_off |= company.failed.is_none() && matches!(&message, FromStep::Ended { end, .. } if is_killed(end));
                        company.take(message)?
                    }
                    News::Lost(ClientError::Refused(_, cause)) if nodes.len() == 1 && input.is_some() && !is_in_task => {
                        return Err(Failure::Refused(format!("lost the task: {cause}")));
                    }
                    News::Lost(error) if nodes.len() == 1 && !is_in_task => return Err(error.into()),
                    News::Lost(error) => {
                        (unfinished, was_cut_off) = (unfinished - 1, true);
                        company.lose(&nodes[at], &error);
                    }
                },
                Some(piece) = async { Some(input.as_mut()?.next().await) } => match piece {
                    Some(piece) => company.tell_first(ToStep::Input(piece?.into())),
                    None => return Ok(Parting::Interrupted(libc::SIGHUP)),
                },
                signal = signals.arrival() => match signal {
                    libc::SIGWINCH => company.tell_first(ToStep::Resize(keyboard::window())),
                    libc::SIGTSTP => input.iter_mut().for_each(Input::suspend),
                    _ if ENDING.contains(&signal) && (has_terminal || input.is_none() || !company.should_pass_on(signal)) => {
                        return Ok(Parting::Interrupted(signal));
                    }
                    _ => company.pass_on(signal),
                },
                () = sleep_until(mention_at.unwrap_or_else(Instant::now)), if mention_at.is_some() => {
                    mention_at = None;
                    say!("job {0} has yet to start; `dunlin why {0}` says why", self.job);
                }
                () = sleep_until(ends_at.unwrap_or_else(Instant::now)), if ends_at.is_some() => {
                    ends_at = None;
                    company.fail(128 + libc::SIGTERM as u8, || "the step has reached its time limit".into());
                }
                () = sleep_until(company.deadline.unwrap_or_else(Instant::now)), if company.deadline.is_some() => company.press(),
            }
        }
        drop(input);
        for ((rank, stream), mut line) in
            std::mem::take(&mut company.held).into_iter().filter(|(_, line)| !line.is_empty())
        {
            line.push(b'\n');
            company.manner.show(rank, stream, &line)?;
        }
        if was_cut_off && is_in_task && !company.is_terminating {
            let _ = tokio::time::timeout(AWAIT_END_OF_TASK, signals.arrival()).await;
        }
        Ok(Parting::Ended(company.failed.unwrap_or(0).max(company.worst)))
    }

    fn carry(
        &self,
        at: usize,
        Part { node, attach_id, launch }: Part,
        mut orders: mpsc::UnboundedReceiver<ToStep>,
        news: mpsc::Sender<(usize, News)>,
    ) -> impl Future<Output = ()> + use<> {
        let (rendezvous, attach_request) = (
            Rendezvous { job: self.job, attach_id, is_caller: true },
            AttachRequest { index: self.index, node, purpose: Purpose::Step },
        );
        let opening = Tunnel::open(self.endpoint.clone(), rendezvous, Some(attach_request), self.tries);
        async move {
            let carrying = async {
                let mut tunnel = opening.await?;
                tunnel.send(&ToStep::Launch(Box::new(launch)));
                let _ = news.send((at, News::Opened)).await;
                loop {
                    tokio::select! {
                        Some(order) = orders.recv() => tunnel.send(&order),
                        heard = tunnel.next() => match heard? {
                            Heard::Message(FromStep::Done) => return Ok(News::Message(FromStep::Done)),
                            Heard::Message(message) => _ = news.send((at, News::Message(message))).await,
                            Heard::Progress => {}
                        },
                    }
                }
            };
            let last = carrying.await.unwrap_or_else(News::Lost);
            let _ = news.send((at, last)).await;
        }
    }
}

impl Company {
    fn tell_first(&self, order: ToStep) {
        let _ = self.orders[0].send(order);
    }

    fn tell(&self, order: &ToStep) {
        self.orders.iter().for_each(|orders| _ = orders.send(order.clone()));
    }

    /// Not if nobody is left to get it; and a second Ctrl-C does not wait.
    fn should_pass_on(&self, signal: i32) -> bool {
        !(self.running.is_empty() || (signal == libc::SIGINT && self.was_interrupted))
    }

    fn pass_on(&mut self, signal: i32) {
        self.was_interrupted |= signal == libc::SIGINT;
        if signal == libc::SIGTERM {
            (self.is_terminating, self.deadline) =
                (true, self.manner.kills_on_term.then(|| Instant::now() + TERM_GRACE));
        }
        self.tell(&ToStep::Signal(signal));
    }

    fn lose(&mut self, node: &str, error: &ClientError) {
        let lost: Vec<u32> = self.running.extract_if(.., |_, own| own == node).map(|(rank, _)| rank).collect();
        let ranks = match lost[..] {
            [] => "the output of the ranks".into(),
            [rank] => format!("rank {rank}"),
            [first, .., last] => format!("ranks {first} to {last}"),
        };
        self.fail(1, || format!("lost {ranks} on {node}: {error}"));
    }

    fn take(&mut self, message: FromStep) -> io::Result<()> {
        match message {
            FromStep::Output { rank, stream, data } if self.ranks == 1 && self.manner.prefix.is_none() => {
                self.manner.show(rank, stream, &data)?
            }
            FromStep::Output { rank, stream, data } => {
                let held = self.held.entry((rank, stream)).or_default();
                held.extend_from_slice(&data);
                let unfinished = held.iter().rev().take_while(|byte| **byte != b'\n').count();
                let rest = held.split_off(held.len() - if unfinished < LONGEST_HELD_LINE { unfinished } else { 0 });
                self.manner.show(rank, stream, &std::mem::replace(held, rest))?;
            }
            FromStep::Barrier(entries) => {
                self.barrier.0 += 1;
                self.barrier.1.extend(entries);
                if self.barrier.0 == self.orders.len() {
                    let (_, entries) = std::mem::take(&mut self.barrier);
                    self.tell(&ToStep::Released(entries));
                }
            }
            FromStep::Initialised => self.initialised = true,
            FromStep::Ended { rank, end, finalised } => {
                if self.running.len() == self.ranks {
                    self.tell(&ToStep::Finishing);
                    self.deadline = self.deadline.or(self.manner.patience.map(|patience| Instant::now() + patience));
                }
                let node = self.running.remove(&rank).unwrap_or_default();
                if end != RankEnd::Exit(0) {
                    self.blame(rank, &node, &end);
                } else if !finalised {
                    self.unfinalised.get_or_insert((rank, node));
                }
            }
            FromStep::InputTaken | FromStep::Done => {}
        }
        if let Some((rank, node)) = self.unfinalised.take_if(|_| self.initialised && self.ranks > 1) {
            self.blame(rank, &node, &RankEnd::Deserted);
        }
        Ok(())
    }

    fn blame(&mut self, rank: u32, node: &str, end: &RankEnd) {
        if let Some(obituary) = self.manner.obituary {
            self.worst = self.worst.max(obituary(rank, node, end));
            if (self.initialised || !self.manner.spares_others) && self.failed.is_none() && !self.is_terminating {
                self.end_others(self.worst);
            }
            return;
        }
        match end {
            _ if self.is_terminating => self.failed = self.failed.or(Some(end.exit_code())),
            RankEnd::Signal(_) if self.ranks == 1 && !self.is_main && !self.was_interrupted => {
                self.fail(end.exit_code(), || format!("the command {end}"))
            }
            // A lone command speaks for itself, as it would in a shell.
            RankEnd::Exit(_) | RankEnd::Signal(_) if self.ranks == 1 => self.failed = Some(end.exit_code()),
            RankEnd::Unstarted(cause) if self.ranks == 1 => self.fail(end.exit_code(), || cause.clone()),
            RankEnd::Hung(_) if self.failed.is_some() => say!("rank {rank} on {node} {end}, and cannot be killed"),
            _ => self.fail(end.exit_code(), || format!("rank {rank} on {node} {end}")),
        }
    }

    /// Only the first failure is told. The others follow from it.
    fn fail(&mut self, code: u8, cause: impl FnOnce() -> String) {
        if self.failed.is_none() {
            say!("error: {}{}", cause(), if self.running.is_empty() { "" } else { "; ending the other ranks" });
            self.end_others(code);
        }
    }

    fn end_others(&mut self, code: u8) {
        (self.failed, self.deadline) = (Some(code), (!self.is_terminating).then(|| Instant::now() + GRACE));
        self.tell(&ToStep::Signal(libc::SIGTERM));
    }

    fn press(&mut self) {
        self.deadline = None;
        if self.is_terminating && self.manner.kills_on_term {
            return self.tell(&ToStep::Signal(libc::SIGKILL));
        }
        match self.running.first_key_value().filter(|_| self.failed.is_none()).map(|(rank, node)| (*rank, node.clone()))
        {
            Some((rank, node)) => {
                self.fail(1, || format!("rank {rank} on {node} has not ended within --wait of the first"))
            }
            None if self.failed.is_some() => self.tell(&ToStep::Signal(libc::SIGKILL)),
            None => {}
        }
    }
}

impl Manner {
    fn show(&mut self, rank: u32, stream: Stream, text: &[u8]) -> io::Result<()> {
        let prefixed = self.prefix.map(|width| {
            let prefixed = |line: &[u8]| {
                [format!("{rank:width$}: ").as_bytes(), line.strip_suffix(b"\n").unwrap_or(line), b"\n"].concat()
            };
            text.split_inclusive(|byte| *byte == b'\n').flat_map(prefixed).collect::<Vec<u8>>()
        });
        let text = prefixed.as_deref().unwrap_or(text);
        match stream {
            _ if self.diversion.as_mut().map_or(Ok(false), |divert| divert(rank, stream, text))? => Ok(()),
            Stream::Stderr => io::stderr().write_all(text),
            Stream::Stdout => io::stdout().write_all(text).and_then(|()| io::stdout().flush()),
        }
    }
}
