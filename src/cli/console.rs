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
use crate::daemon::Signals;
use crate::messages::tunnel::{FromStep, Launch, Purpose, RankEnd, Rendezvous, Summons, ToStep};
use crate::model::ids::JobId;
use crate::model::spec::Stream;
use crate::net::endpoint::Endpoint;

/// Five minutes, for a server that has gone away.
pub const TRIES: u32 = 3000;
/// Between SIGTERM and SIGKILL, for ranks that are left after another has failed.
const GRACE: Duration = Duration::from_secs(2);
const PIECES_AHEAD: u32 = 8;
const LONGEST_HELD_LINE: usize = 64 << 10;

/// What is to run on one node.
pub struct Part {
    /// None is the task's first.
    pub node: Option<String>,
    pub call: u64,
    pub launch: Launch,
}

pub struct Console {
    pub endpoint: Endpoint,
    pub job: JobId,
    pub index: u32,
    /// The first has the rank that gets input.
    pub parts: Vec<Part>,
    pub prefix: bool,
    /// How long the other ranks may go on after the first has ended.
    pub patience: Option<Duration>,
    pub tries: u32,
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
    /// Those that ended well without having spoken PMI to the end.
    unfinalised: Option<(u32, String)>,
    initialised: bool,
    barrier: (usize, Vec<(String, String)>),
    held: BTreeMap<(u32, Stream), Vec<u8>>,
    /// The exit code, after the first failure.
    failed: Option<u8>,
    /// When to end the ranks that are left; after a failure, by force.
    deadline: Option<Instant>,
}

impl Console {
    pub async fn attend(mut self) -> Done {
        let has_terminal = self.parts[0].launch.terminal.is_some();
        let ending = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT];
        let mut signals = Signals::catch(ending.into_iter().chain([libc::SIGUSR1, libc::SIGUSR2, libc::SIGWINCH]))?;
        let ((sender, mut news), mut company) = (mpsc::channel(16), Company::default());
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
        let (mut input, mut credit, mut raw_mode, mut interrupts) = (None::<mpsc::Receiver<Piece>>, 0, None, 0);
        let mut unfinished = nodes.len();
        while unfinished > 0 {
            tokio::select! {
                Some((at, heard)) = news.recv() => match heard {
                    News::Opened if at > 0 => {}
                    News::Opened => {
                        raw_mode = has_terminal.then(RawMode::enter);
                        (input, credit) = (Some(keyboard::listen(None)), PIECES_AHEAD);
                        company.tell_first(ToStep::Resize(keyboard::window()));
                    }
                    News::Message(FromStep::InputTaken) => credit += 1,
                    News::Message(FromStep::Done) => unfinished -= 1,
                    News::Message(message) => company.take(message, &self)?,
                    News::Lost(error) if nodes.len() == 1 => return Err(lost(error)),
                    News::Lost(error) => {
                        unfinished -= 1;
                        company.running.retain(|_, node| *node != nodes[at]);
                        company.fail(1, || format!("the ranks on {} are lost: {error}", nodes[at]));
                    }
                },
                Some(piece) = async { input.as_mut()?.recv().await }, if credit > 0 => {
                    credit -= 1;
                    company.tell_first(ToStep::Input(piece?.into()));
                }
                signal = signals.arrival() => match signal {
                    libc::SIGWINCH => company.tell_first(ToStep::Resize(keyboard::window())),
                    // A second Ctrl-C does not wait.
                    _ if ending.contains(&signal) && (has_terminal || input.is_none() || (signal == libc::SIGINT && interrupts > 0)) => {
                        return Err(Failure::Exit(128 + signal as u8));
                    }
                    _ => {
                        interrupts += u32::from(signal == libc::SIGINT);
                        company.tell(&ToStep::Signal(signal));
                    }
                },
                () = sleep_until(company.deadline.unwrap_or_else(Instant::now)), if company.deadline.is_some() => company.press(),
            }
        }
        drop(raw_mode);
        for ((rank, stream), line) in std::mem::take(&mut company.held) {
            show(rank, stream, &line, self.prefix)?;
        }
        company.failed.map_or(Ok(()), |code| Err(Failure::Exit(code)))
    }

    fn carry(
        &self,
        at: usize,
        Part { node, call, launch }: Part,
        mut orders: mpsc::UnboundedReceiver<ToStep>,
        news: mpsc::Sender<(usize, News)>,
    ) -> impl Future<Output = ()> + use<> {
        let (rendezvous, summons) = (
            Rendezvous { job: self.job, call, is_caller: true },
            Summons { index: self.index, node, purpose: Purpose::Step },
        );
        let opening = Tunnel::open(self.endpoint.clone(), rendezvous, Some(summons), self.tries);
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

fn lost(error: ClientError) -> Failure {
    match error {
        ClientError::Refused(cause) => Failure::Refused(format!("lost the task: {cause}")),
        unreachable => unreachable.into(),
    }
}

impl Company {
    fn tell_first(&self, order: ToStep) {
        let _ = self.orders[0].send(order);
    }

    fn tell(&self, order: &ToStep) {
        self.orders.iter().for_each(|orders| _ = orders.send(order.clone()));
    }

    fn take(&mut self, message: FromStep, console: &Console) -> io::Result<()> {
        match message {
            FromStep::Output { rank, stream, data } if self.ranks == 1 && !console.prefix => {
                show(rank, stream, &data, false)?
            }
            FromStep::Output { rank, stream, data } => {
                let held = self.held.entry((rank, stream)).or_default();
                held.extend_from_slice(&data);
                let unfinished = held.iter().rev().take_while(|byte| **byte != b'\n').count();
                let rest = held.split_off(held.len() - if unfinished < LONGEST_HELD_LINE { unfinished } else { 0 });
                show(rank, stream, &std::mem::replace(held, rest), console.prefix)?;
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
                    self.deadline = self.deadline.or(console.patience.map(|patience| Instant::now() + patience));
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
        match end {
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
            (self.failed, self.deadline) = (Some(code), Some(Instant::now() + GRACE));
            self.tell(&ToStep::Signal(libc::SIGTERM));
        }
    }

    fn press(&mut self) {
        self.deadline = None;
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

fn show(rank: u32, stream: Stream, text: &[u8], prefix: bool) -> io::Result<()> {
    let lines = text.split_inclusive(|byte| *byte == b'\n');
    let prefixed =
        |line: &[u8]| [format!("{rank}: ").as_bytes(), line.strip_suffix(b"\n").unwrap_or(line), b"\n"].concat();
    let text = if prefix { &lines.flat_map(prefixed).collect::<Vec<u8>>() } else { text };
    match stream {
        Stream::Stderr => io::stderr().write_all(text),
        Stream::Stdout => io::stdout().write_all(text).and_then(|()| io::stdout().flush()),
    }
}
