//! A node: the Agent's real state machine, with processes that are only a remaining time.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use dunlin::agent::state::{AgentState, Start};
use dunlin::messages::wire::hello::{Join, Secret};
use dunlin::messages::wire::node::{Content, Event, FromAgent, Output, ToAgent};
use dunlin::messages::wire::runner::StopCause;
use dunlin::model::ids::{AttemptKey, Digest, LinkId, StepId};
use dunlin::model::need::Amount;
use dunlin::model::node::NodeSpec;
use dunlin::model::outcome::{Outcome, Reason, Usage};
use dunlin::model::spec::Stream;
use dunlin::model::time::Timestamp;
use rand::RngExt;
use rand::rngs::ChaCha8Rng;

pub struct Node {
    pub join: Join,
    pub state: AgentState,
    pub processes: BTreeMap<AttemptKey, Process>,
    pub wire: Option<Wire>,
    /// Packets to and from it are held up.
    pub cut_off: bool,
    pub is_black_hole: bool,
    /// Without this, each task takes just its usual length, and succeeds.
    pub is_erratic: bool,
}

pub struct Wire {
    pub link: LinkId,
    pub up: VecDeque<FromAgent>,
    pub down: VecDeque<ToAgent>,
}

pub struct Process {
    pub start: Start,
    began: Timestamp,
    length: Duration,
    left: Duration,
    announced: bool,
    printed: u64,
    pub stop: Option<StopCause>,
}

impl Node {
    pub fn new(number: usize, spec: NodeSpec) -> Self {
        let spec = NodeSpec { name: format!("n{number}"), ..spec };
        let join = Join { spec, key: Secret([number as u8; 32]), instance: 0, lock_id: Digest([0; 32]) };
        Self {
            join,
            state: AgentState::default(),
            processes: BTreeMap::new(),
            wire: None,
            cut_off: false,
            is_black_hole: false,
            is_erratic: true,
        }
    }

    /// Its runners kill their trees, and a new Agent takes the lock.
    pub fn restart(&mut self) {
        self.join.instance += 1;
        (self.state, self.wire) = (AgentState::default(), None);
        self.processes.clear();
    }

    pub fn receive(&mut self, message: ToAgent, now: Duration) {
        match message {
            ToAgent::HeartbeatSeen(at) => self.state.heartbeat_seen(at),
            ToAgent::OutputRefused => self.state.outbox_mut().hold_output(),
            ToAgent::Define(job) => self.state.define(job),
            ToAgent::Command(command) => self.state.obey(command, now),
            other => unreachable!("{other:?}"),
        }
    }

    /// What the Agent does whenever its mailbox is drained. Returns the tasks that it started.
    pub fn act(&mut self, now: Duration, rng: &mut ChaCha8Rng) -> Vec<AttemptKey> {
        for (key, cause) in self.state.take_stops() {
            let Some(process) = self.processes.get_mut(&key) else { continue };
            process.stop.get_or_insert(cause);
            process.left = process.left.min(Duration::from_millis(300));
            if cause == StopCause::Disowned {
                self.end(key, rng);
            }
        }
        let mut started = Vec::new();
        while let Some(start) = self.state.next_start(now) {
            // A job's name is its tasks' usual length. Now and then one takes far longer.
            let usual: u64 = start.job.spec.name.parse().unwrap();
            let length = Duration::from_millis(if self.is_erratic && rng.random_bool(0.03) { 8000 } else { 0 } + usual);
            let length = if start.follows { Duration::from_secs(1 << 30) } else { length };
            let limit = start.job.spec.time_limit().filter(|limit| *limit < length);
            let (length, stop) = (limit.unwrap_or(length), limit.map(|_| StopCause::TimeLimit));
            started.extend((!start.follows).then_some(start.key));
            self.processes.insert(
                start.key,
                Process {
                    start,
                    began: Timestamp(0).plus(now),
                    length,
                    left: length,
                    announced: false,
                    printed: 0,
                    stop,
                },
            );
        }
        self.state.expire_prefetched(now);
        if let Some(wire) = &mut self.wire {
            wire.up.extend(self.state.take_report().map(FromAgent::Report));
        }
        started
    }

    /// A process of a task that may run again is frozen at the end of the lease.
    pub fn makes_progress(&self, process: &Process, now: Duration) -> bool {
        now < self.state.lease_end() || !process.start.job.spec.rerun
    }

    pub fn advance(&mut self, now: Duration, by: Duration, rng: &mut ChaCha8Rng) {
        for key in self.processes.keys().copied().collect::<Vec<_>>() {
            let ranges = self.makes_progress(&self.processes[&key], now);
            let process = self.processes.get_mut(&key).unwrap();
            process.left = process.left.saturating_sub(if ranges { by } else { Duration::ZERO });
            if process.left.is_zero() || (!ranges && process.stop.is_some()) {
                self.end(key, rng);
            } else if !std::mem::replace(&mut process.announced, true) {
                self.state.record(key.job, Event::Started { key, step: StepId::MAIN, at: process.began });
            } else if ranges && self.is_erratic && !process.start.follows && rng.random_bool(0.2) {
                let (offset, content) = (process.printed, Content::Bytes(vec![0; 3]));
                process.printed += content.length();
                self.state.record(
                    key.job,
                    Event::Output(Output { key, step: StepId::MAIN, stream: Stream::Stdout, offset, content }),
                );
            }
        }
        self.state.outbox_mut().hurry();
        if rng.random_bool(0.2) {
            self.state.outbox_mut().release_output();
        }
    }

    fn end(&mut self, key: AttemptKey, rng: &mut ChaCha8Rng) {
        let process = self.processes.remove(&key).unwrap();
        let reason = match process.stop {
            None if self.is_black_hole => Some(if process.announced { Reason::Exit } else { Reason::Launch }),
            None if process.start.job.spec.retry_mem.is_some() && rng.random_bool(0.3) => Some(Reason::OutOfMemory),
            None => (self.is_erratic && rng.random_bool(0.1)).then_some(Reason::Exit),
            Some(cause) => cause.overrule(Outcome::default()).reason,
        };
        let (started_at, finished_at) =
            (Some(process.began), process.began.plus(process.length.min(Duration::from_secs(3600))));
        let interrupted = process.stop == Some(StopCause::Shutdown);
        // Its usage carries how much it printed, for the disk to check.
        let usage = Some(Usage { cpu_micros: 0, peak_mem: process.printed as i64 });
        self.state.ended(
            key,
            Outcome { started_at, finished_at, reason, interrupted, usage, ..Outcome::default() },
            Default::default(),
        );
    }

    pub fn used(&self) -> Amount {
        self.processes.values().fold(Amount::default(), |sum, Process { start, .. }| {
            let need = start.job.spec.need();
            let (held, asked) = (start.gpus.len() as u32, need.gpus.split().0);
            assert!(held == asked || (need.exclusive && held > asked), "it has the GPUs that it asked for");
            assert!(start.resources.cpus >= need.resources.cpus, "it has the CPUs that it asked for");
            let first = start.job.spec.memory_of(start.key.position, 0);
            assert!(start.resources.mem >= first || need.exclusive, "it has the memory that it asked for");
            sum.plus(&need.times(start.resources, 1)).plus(&need.of_devices(&start.gpus))
        })
    }

    /// Licences aside, which are not the node's.
    pub fn capacity(&self) -> Amount {
        let mut capacity = self.join.spec.amount();
        capacity.counted.insert(crate::world::LICENCE.into(), u64::MAX);
        capacity
    }
}
