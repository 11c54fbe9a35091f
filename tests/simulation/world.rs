//! A whole cluster: what users and faults do to it, and what must hold after every step.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use dunlin::messages::negotiator::ToShard;
use dunlin::messages::node::{Dispatch, Link};
use dunlin::messages::queue::Requester;
use dunlin::messages::why::Waiting;
use dunlin::messages::wire::client::{Addition, NodeAction, Submission};
use dunlin::messages::wire::node::{Command, Event, FromAgent, ToAgent};
use dunlin::model::dependency::{After, Dependency};
use dunlin::model::edit::Edit;
use dunlin::model::ids::{AttemptKey, JobId, LinkId};
use dunlin::model::memory::{Growth, RowMemory};
use dunlin::model::need::{Amount, Counted, Gpus};
use dunlin::model::node::{NodeSpec, Window};
use dunlin::model::policy::{Limits, Measure, Person, Policy, UserRules};
use dunlin::model::resources::Resources;
use dunlin::model::spec::{Intake, JobSpec};
use dunlin::model::state::State;
use dunlin::model::target::{Action, Selection};
use dunlin::sched::queue::{JOBS_PER_ROUND, Queue, QueueSettings, TICK};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use crate::disk::Disk;
use crate::node::{Node, Wire};
use crate::server::{LEASE, Server, through_codec, timestamp};

const STEP: Duration = Duration::from_millis(100);
/// Time passes faster once faults have stopped, so that a seed stays quick.
const LAST_STEPS: Duration = Duration::from_millis(1000);
const MIB: u64 = 1 << 20;
const LARGEST: Resources = Resources { cpus: 4, mem: 8 * MIB };
pub const LICENCE: &str = "licence";
const LICENCES: u64 = 3;
const LIMITED_USER: (&str, u64) = ("carol", 5);

pub struct World {
    pub rng: ChaCha8Rng,
    pub now: Duration,
    pub step: Duration,
    pub disk: Disk,
    disk_full: bool,
    settings: QueueSettings,
    /// Whether a commit waits for the shards' answers, as the Queue actor's does for a moment.
    pub commits_wait: bool,
    policy: Arc<Policy>,
    /// Whether its jobs come from several users, and use all that a shared cluster has.
    is_shared: bool,
    /// After every step, which takes long with many tasks.
    pub is_checked: bool,
    pub server: Option<Server>,
    pub nodes: Vec<Node>,
    links: BTreeMap<LinkId, Connection>,
    last_link: u64,
    /// In the order of their starts.
    pub started: Vec<(Duration, AttemptKey)>,
    /// Grants of jobs of one task that had to wait on their node for another job's slot.
    pub prefetched_jobs: usize,
}

/// The server's end of a node's connection.
struct Connection {
    node: usize,
    shard: usize,
    silent_steps: u32,
}

impl World {
    pub fn with_nodes(seed: u64, shards: usize, policy: Policy, nodes: impl IntoIterator<Item = NodeSpec>) -> Self {
        Self::with_round_size(seed, shards, JOBS_PER_ROUND, policy, nodes)
    }

    pub fn with_round_size(
        seed: u64,
        shards: usize,
        jobs_per_round: usize,
        policy: Policy,
        nodes: impl IntoIterator<Item = NodeSpec>,
    ) -> Self {
        let (disk, policy) = (Disk::default(), Arc::new(policy));
        let settings = QueueSettings { shards, jobs_per_round, lease: LEASE, bench_time: LEASE, shared: true, seed };
        Self {
            rng: ChaCha8Rng::seed_from_u64(seed),
            now: STEP,
            step: STEP,
            server: Some(Server::start(&disk, &policy, settings, STEP)),
            disk,
            disk_full: false,
            settings,
            commits_wait: (seed / 2).is_multiple_of(3),
            policy,
            is_shared: false,
            is_checked: true,
            nodes: nodes.into_iter().enumerate().map(|(number, spec)| Node::new(number, spec)).collect(),
            links: BTreeMap::new(),
            last_link: 0,
            started: Vec::new(),
            prefetched_jobs: 0,
        }
    }

    pub fn new(seed: u64, shards: usize, nodes: usize, is_shared: bool) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(!seed);
        let node = |number: usize| NodeSpec {
            capacity: if number == 0 {
                LARGEST
            } else {
                Resources { cpus: rng.random_range(1..=4), mem: rng.random_range(2..=8) * MIB }
            },
            gpus: [2, 0, 1][number % 3],
            resources: [("disk".into(), 2 - number as u64 % 2)].into(),
            labels: [("side".into(), (number % 2).to_string())].into(),
            ..NodeSpec::default()
        };
        let limited =
            UserRules { weight: 1.0, account: None, limits: Limits([(Measure::Cpus, LIMITED_USER.1)].into()) };
        let policy = Policy {
            backfill: !is_shared || seed % 8 != 7,
            users: [(LIMITED_USER.0.into(), limited)].into(),
            licences: [(LICENCE.into(), LICENCES)].into(),
            ..Policy::default()
        };
        Self {
            is_shared,
            ..Self::with_round_size(
                seed,
                shards,
                [JOBS_PER_ROUND, 2][(seed / 6 % 2) as usize],
                policy,
                (0..nodes).map(node).collect::<Vec<_>>(),
            )
        }
    }

    pub fn queue(&mut self) -> &mut Queue {
        &mut self.server.as_mut().unwrap().queue
    }

    pub fn submit_as(&mut self, user: &str, spec: JobSpec, hold: bool) -> JobId {
        let parents = self.disk.endings(&spec);
        self.queue().submit(user.into(), Submission { hold, ..spec.into() }, &parents, 0).unwrap().job
    }

    fn submit(&mut self, resources: Resources, plain: bool) {
        let rng = &mut self.rng;
        let mut spec = JobSpec {
            name: if plain { 60_000 } else { [5, 5, 50, 900][rng.random_range(0..4)] }.to_string(),
            array: format!("1-{}", [1, 3, 10, 60][rng.random_range(0..if plain { 3 } else { 4 })]).parse().unwrap(),
            max_running: (!plain && rng.random_bool(0.3)).then(|| rng.random_range(1..5)),
            resources,
            retries: rng.random_range(0..2),
            rerun: plain || rng.random_bool(0.8),
            ..JobSpec::command("task")
        };
        let (mut user, hold) = ("alice", !plain && rng.random_bool(0.1));
        if !plain && rng.random_bool(0.1) {
            spec.intake = Intake::Open;
        }
        if self.is_shared {
            user = ["alice", "bob", LIMITED_USER.0][rng.random_range(0..3)];
            spec.account = (user != "alice").then(|| "lab".into());
            spec.gpus = Gpus([0, 0, 0, 0, 300, 500, 1000, 2000][rng.random_range(0..8)]);
            let counts = [LICENCE, "disk"].map(|name| (name.into(), rng.random_range(0..10u64).saturating_sub(7)));
            spec.counted = counts.into_iter().filter(|(_, count)| *count > 0).collect();
            spec.exclusive = rng.random_bool(0.1);
            spec.require = rng.random_bool(0.2).then(|| "labels.side == '0'".into());
            spec.time_limit_ms = rng.random_bool(0.5).then(|| rng.random_range(500..5000));
            spec.preemptible = spec.rerun && rng.random_bool(0.3);
            (spec.priority, spec.admin_priority) = (rng.random_range(-1..2), rng.random_bool(0.1).into());
            match rng.random_range(0..10) {
                // Small enough for any node, and for the limits.
                0..3 => {
                    (spec.nodes, spec.resources) = (Some(rng.random_range(2..=3)), Resources { cpus: 1, mem: MIB });
                    (spec.gpus, spec.require, spec.exclusive) =
                        (Gpus(0), None, spec.exclusive && user != LIMITED_USER.0);
                    spec.counted.values_mut().for_each(|count| *count = 1);
                    if spec.nodes == Some(2) && rng.random_bool(0.3) {
                        spec.gpus = Gpus(500);
                    }
                }
                3 => {
                    let rows = RowMemory::new(spec.array.all().map(|_| Ok(rng.random_range(1..=8) * MIB))).unwrap();
                    (spec.resources.mem, spec.row_mem, spec.exclusive) = (rows.largest(), Some(Arc::new(rows)), false);
                    spec.intake = Intake::Fixed;
                    spec.retry_mem = rng.random_bool(0.5).then_some(Growth(200));
                }
                4 => (spec.resources.mem, spec.retry_mem, spec.exclusive) = (MIB, Some(Growth(200)), false),
                _ => {}
            }
            for (&job, parent) in self.disk.jobs.iter().rev().take(4) {
                let kind = After::ALL[rng.random_range(0..After::ALL.len())];
                let is_covered = !spec.is_open() && parent.definition.spec.array.count() >= spec.array.count();
                let pairs = !kind.pairs_tasks() || is_covered;
                spec.after.extend((pairs && rng.random_bool(0.15)).then_some(Dependency { job, kind }));
            }
            spec.begin = rng.random_bool(0.1).then(|| timestamp(self.now + 10 * STEP));
        }
        if self.server.as_ref().is_some_and(|server| server.queue.knows_parents(&spec, &self.disk.endings(&spec))) {
            self.submit_as(user, spec, hold);
        }
    }

    /// Many short jobs of one task, all alike, which nodes come to prefetch.
    pub fn submit_burst(&mut self) {
        let (user, cpus) = [("alice", 1), ("alice", 2), (LIMITED_USER.0, 1)][self.rng.random_range(0..3)];
        let counted = Counted::from_iter(self.rng.random_bool(0.2).then(|| (LICENCE.into(), 1)));
        let (resources, retries) = (Resources { cpus, mem: MIB }, self.rng.random_range(0..2));
        let (name, array) = ("5".into(), "1".parse().unwrap());
        let spec = JobSpec { name, array, resources, counted, retries, ..JobSpec::command("task") };
        for _ in 0..if self.server.is_some() { self.rng.random_range(20..100) } else { 0 } {
            self.submit_as(user, spec.clone(), false);
        }
    }

    pub fn maybe_use(&mut self) {
        if self.rng.random_bool(0.06) {
            let resources = Resources {
                cpus: [1, 1, 1, 2, 4][self.rng.random_range(0..5)],
                mem: self.rng.random_range(0..4) * MIB,
            };
            self.submit(resources, false);
        }
        if self.server.is_some() && !self.disk.jobs.is_empty() && self.rng.random_bool(0.2) {
            let job = JobId((self.disk.jobs.len() as u64).saturating_sub(self.rng.random_range(0..6)).max(1));
            match self.rng.random_range(0..8) {
                0 => _ = self.queue().close(job),
                1 => _ = self.queue().add_tasks(job, Addition::Count(3)),
                _ => self.control(job),
            }
            self.check_queue();
        }
    }

    fn control(&mut self, job: JobId) {
        use Action::{Cancel, Hold, Release, Requeue, Retry};
        let action = [Cancel, Hold, Release, Release, Retry, Requeue][self.rng.random_range(0..6)];
        let start = self.rng.random_range(0..40);
        let positions = self.rng.random_bool(0.6).then(|| std::iter::once(start..start + 10).collect());
        // The check of a dependant's start goes by the disk, which must see an end before a retry undoes it.
        if action == Retry && self.is_shared {
            self.commit_all();
        }
        let queue = &mut self.server.as_mut().unwrap().queue;
        if action == Retry && self.disk.jobs[&job].has_finished() {
            queue.restore_job(self.disk.stored(&self.disk.jobs[&job]));
        }
        queue.control(action, &Selection { job, positions }, &[], &admin());
        if self.is_shared && self.rng.random_bool(0.5) {
            let cpus = (self.rng.random_bool(0.5) && self.disk.jobs[&job].definition.spec.nodes.is_none())
                .then(|| self.rng.random_range(1..4));
            let edit = Edit { cpus, priority: Some(self.rng.random_range(-1..2)), ..Edit::default() };
            let _ = queue.edit(job, &edit, &Person::default(), true);
            // It must never panic, whatever state the job is in.
            self.why(job);
        }
        // A session keeps its turn on a job until its retry is on disk.
        if action == Retry {
            self.commit_all();
        }
    }

    pub fn why(&self, job: JobId) -> Option<Waiting> {
        let Server { queue, shards, .. } = self.server.as_ref()?;
        let shape = queue.shape_to_explain(job);
        let snapshot = |shape| shards.iter().flat_map(move |one| one.shard.snapshot(shape, timestamp(self.now)));
        queue.why(job, &Vec::from_iter(shape.as_deref().into_iter().flat_map(snapshot)))
    }

    fn commit_all(&mut self) {
        let commits_wait = std::mem::replace(&mut self.commits_wait, false);
        while self.step(0) {}
        self.commits_wait = commits_wait;
    }

    /// Reloads the policy with other limits, plans maintenance, or has a pool's node come and go.
    pub fn maybe_administer(&mut self) {
        let (at, now) = (self.rng.random_range(0..self.nodes.len()), timestamp(self.now));
        let Some(Server { queue, .. }) = &mut self.server else { return };
        match self.rng.random_range(0..100) {
            0 => {
                let mut policy = Policy::clone(&self.policy);
                policy.backfill ^= true;
                policy.licences.insert(LICENCE.into(), self.rng.random_range(0..=LICENCES));
                queue.set_policy(Arc::new(policy));
            }
            1 => queue.set_policy(self.policy.clone()),
            2 => {
                let from = now.plus(self.rng.random_range(0..40) * STEP);
                let window = Window { from, until: Some(from.plus(20 * STEP)), begun: false, reason: String::new() };
                let _ = queue.change_nodes(&NodeAction::DrainAt(window), &[self.nodes[at].join.spec.name.clone()]);
            }
            // A pool's node has an allocation that ends. Its Agent leaves by then.
            3 if self.nodes[at].join.spec.expires_at.is_none() => {
                self.nodes[at].join.spec.expires_at = Some(now.plus(self.rng.random_range(10..80) * STEP));
                self.nodes[at].restart();
            }
            _ => {}
        }
        self.check_queue();
    }

    fn start_server(&mut self) {
        self.settings.seed = self.rng.random();
        self.server = Some(Server::start(&self.disk, &self.policy, self.settings, self.now));
    }

    fn check_queue(&self) {
        if let Some(server) = self.server.as_ref().filter(|_| self.is_checked) {
            server.queue.check_invariants();
        }
    }

    pub fn maybe_break(&mut self) {
        let at = self.rng.random_range(0..self.nodes.len());
        let name = [self.nodes[at].join.spec.name.clone()];
        match (self.rng.random_range(0..250), &mut self.server) {
            (0..2, Some(_)) => {
                self.server = None;
                self.links.clear();
            }
            (0..12, None) => self.start_server(),
            (12..14, Some(server)) => server.crash_shard(self.rng.random_range(0..self.settings.shards)),
            (51, Some(server)) => server.shards[self.rng.random_range(0..self.settings.shards)].is_stuck = true,
            (52..58, Some(server)) => server.shards.iter_mut().for_each(|shard| shard.is_stuck = false),
            (14..16, _) => self.nodes[at].restart(),
            (16..18, _) => _ = self.nodes[at].state.leave(),
            (18..26, _) => self.nodes[at].cut_off ^= true,
            (26..32, _) => self.hang_up(at),
            (32..34, Some(server)) => {
                drop(server.queue.change_nodes(&NodeAction::Drain { reason: String::new() }, &name))
            }
            (34..40, Some(server)) => drop(server.queue.change_nodes(&NodeAction::Resume, &name)),
            (40..46, Some(server)) => drop(server.queue.change_nodes(&NodeAction::Remove, &name)),
            (46..48, Some(server)) => {
                self.disk_full ^= true;
                server.queue.set_paused(self.disk_full && self.rng.random_bool(0.5));
            }
            (48..50, _) => self.nodes[at].is_black_hole ^= true,
            (50, Some(server)) => {
                server.queue.extend_leases(4 * LEASE);
                self.stir();
                self.server = None;
                self.links.clear();
            }
            _ => {}
        }
    }

    /// The node gives its connection up. The server does not notice yet.
    fn hang_up(&mut self, at: usize) {
        if self.nodes[at].wire.take().is_some() {
            self.nodes[at].state.disconnected();
        }
    }

    pub fn heal(&mut self) {
        self.disk_full = false;
        if self.server.is_none() {
            self.start_server();
        }
        let server = self.server.as_mut().unwrap();
        server.queue.set_paused(false);
        server.queue.set_policy(self.policy.clone());
        server.shards.iter_mut().for_each(|shard| shard.is_stuck = false);
        self.nodes.iter_mut().for_each(|node| (node.cut_off, node.is_black_hole) = (false, false));
    }

    /// Moves some of the messages, in any order.
    pub fn stir(&mut self) {
        for _ in 0..self.rng.random_range(0..60) {
            let part = self.rng.random_range(0..self.parts());
            self.step(part);
        }
    }

    /// Moves all of the messages.
    pub fn settle(&mut self) {
        for _ in 0..10_000 {
            self.stir();
            if !(0..self.parts()).any(|part| self.step(part)) {
                return self.server.iter().filter(|_| self.is_checked).for_each(Server::assert_shards_agree);
            }
        }
        panic!("the messages never end");
    }

    fn parts(&self) -> usize {
        1 + self.settings.shards + 2 * self.nodes.len()
    }

    /// Returns whether this part of the cluster had anything to do.
    fn step(&mut self, part: usize) -> bool {
        let Some(server) = &mut self.server else { return false };
        match part.checked_sub(1 + self.settings.shards) {
            None => {
                // The Queue may handle several updates before it gets to this.
                let was_behind = server.queue.is_behind();
                if part == 0 || self.rng.random_bool(0.7) || was_behind {
                    server.drain_queue();
                }
                let has_moved = match part {
                    0 => server.step_store(&mut self.disk, self.commits_wait).map(|all| self.send(all)).is_some(),
                    _ => server.step_shard(part - 1, self.rng.random_bool(0.5)),
                };
                for link in self.server.iter_mut().flat_map(|server| std::mem::take(&mut server.closed)) {
                    self.links.remove(&link);
                }
                if has_moved || was_behind {
                    self.check_queue();
                }
                has_moved || was_behind
            }
            Some(end) if self.nodes[end / 2].cut_off => false,
            Some(end) if end % 2 == 0 => self.step_upwards(end / 2),
            Some(end) => self.step_downwards(end / 2),
        }
    }

    fn send(&mut self, dispatches: Vec<Dispatch>) {
        for Dispatch { link, command, job } in through_codec(dispatches) {
            if let (Command::Grant(grant), Some(job)) = (&command, &job) {
                self.prefetched_jobs += usize::from(grant.wait.is_some() && job.spec.is_lone_task());
            }
            if let Some(wire) =
                self.nodes.iter_mut().find_map(|node| node.wire.as_mut().filter(|wire| wire.link == link))
            {
                wire.down.extend(job.map(ToAgent::Define).into_iter().chain([ToAgent::Command(command)]));
            }
        }
    }

    fn step_upwards(&mut self, at: usize) -> bool {
        let (Some(server), node) = (&mut self.server, &mut self.nodes[at]) else { return false };
        let Some(wire) = &mut node.wire else {
            self.last_link += 1;
            let link = Link { id: LinkId(self.last_link), shard: self.rng.random_range(0..self.settings.shards) };
            let (link, join) = through_codec((link, node.join.clone()));
            let Ok(replaced) = server.queue.join(link, join, None) else { return false };
            // The answer to a join waits for a commit, and the Queue sends its messages to the shards before that.
            server.drain_queue();
            self.links.retain(|link, _| Some(*link) != replaced);
            self.links.insert(link.id, Connection { node: at, shard: link.shard, silent_steps: 0 });
            node.wire = Some(Wire { link: link.id, up: VecDeque::new(), down: VecDeque::new() });
            node.state.connected(LEASE, self.now);
            self.act(at);
            return true;
        };
        match (wire.up.pop_front(), self.links.get_mut(&wire.link)) {
            (None, _) => return false,
            (Some(_), None) => self.hang_up(at),
            (Some(FromAgent::Heartbeat(sent_at)), Some(connection)) => {
                connection.silent_steps = 0;
                wire.down.push_back(ToAgent::HeartbeatSeen(sent_at));
            }
            (Some(FromAgent::Report(events)), Some(_))
                if self.disk_full && events.iter().any(|event| matches!(event, Event::Output(_))) =>
            {
                wire.down.push_back(ToAgent::OutputRefused);
            }
            (Some(FromAgent::Echo(..)), _) => unreachable!("nobody asks for one"),
            (Some(FromAgent::Report(events)), Some(connection)) => {
                server.tell_shard(connection.shard, ToShard::Report(wire.link, events))
            }
        }
        true
    }

    fn step_downwards(&mut self, at: usize) -> bool {
        let Some(message) = self.nodes[at].wire.as_mut().and_then(|wire| wire.down.pop_front()) else { return false };
        self.nodes[at].receive(message, self.now);
        self.act(at);
        true
    }

    fn act(&mut self, at: usize) {
        for key in self.nodes[at].act(self.now, &mut self.rng) {
            self.started.push((self.now, key));
            let state = self.disk.jobs[&key.job].state_of(key.position);
            assert!(state != State::Succeeded, "{key:?} starts with a result on record");
            self.disk.assert_may_start(key, timestamp(self.now));
        }
        if self.nodes[at].state.has_left() {
            self.nodes[at].restart();
        }
        if self.is_checked {
            self.check_processes();
        }
    }

    pub fn advance(&mut self) {
        for at in 0..self.nodes.len() {
            let node = &mut self.nodes[at];
            node.advance(self.now, self.step, &mut self.rng);
            if node.join.spec.expires_at.take_if(|at| *at <= timestamp(self.now)).is_some() {
                node.state.leave();
            }
            node.wire.iter_mut().for_each(|wire| wire.up.push_back(FromAgent::Heartbeat(self.now)));
        }
        self.now += self.step;
        self.server.iter_mut().for_each(|server| server.set_time(self.now));
        (0..self.nodes.len()).for_each(|at| self.act(at));
        let Some(server) = &mut self.server else { return };
        // Sometimes the server hears of a broken connection at once, long before the node's lease ends.
        let reset = self.rng.random_bool(0.2);
        for (link, connection) in self.links.extract_if(.., |_, connection| {
            connection.silent_steps += 1;
            connection.silent_steps > 15 || (reset && self.nodes[connection.node].cut_off)
        }) {
            server.tell_shard(connection.shard, ToShard::Disconnected(link));
        }
        if self.now.as_millis().is_multiple_of(TICK.as_millis()) {
            server.queue.tick();
            self.check_queue();
        }
    }

    fn check_processes(&self) {
        let mut places = BTreeMap::new();
        let mut per_job: BTreeMap<JobId, u32> = BTreeMap::new();
        for node in &self.nodes {
            assert!(
                node.capacity().covers(&node.used()),
                "{} is over capacity: {:?}",
                node.join.spec.name,
                node.used()
            );
            // A task that may not run again is never frozen, and only a user's `retry` starts it elsewhere.
            let rerunnable = node.processes.iter().filter(|(_, process)| process.start.job.spec.rerun);
            for (key, process) in rerunnable.filter(|(_, process)| node.makes_progress(process, self.now)) {
                if let Some(other) = places.insert((key.job, key.position), key.fence) {
                    assert!(other == key.fence && process.start.job.spec.width() > 1, "{key:?} runs in two places");
                    continue;
                }
                let running = per_job.entry(key.job).or_default();
                *running += 1;
                assert!(
                    process.start.job.spec.max_running.is_none_or(|most| *running <= most),
                    "{key:?} is one too many"
                );
            }
        }
    }

    /// Only without faults: a frozen task still holds its licence, although its successor has been given one.
    pub fn assert_limits_hold(&self) {
        let starts = || self.nodes.iter().flat_map(|node| node.processes.values()).map(|process| &process.start);
        assert!(starts().flat_map(|start| start.job.spec.counted.get(LICENCE)).sum::<u64>() <= LICENCES);
        let own = starts().filter(|start| start.job.owner == LIMITED_USER.0);
        assert!(own.map(|start| start.resources.cpus).sum::<u64>() <= LIMITED_USER.1);
    }

    /// Prefetched tasks count as waiting. Room on a reserved node is not wasted.
    pub fn assert_no_room_is_wasted(&mut self) {
        let kept = self.queue().reserved_nodes();
        for job in self.disk.unfinished() {
            let (id, spec) = (job.definition.id, &job.definition.spec);
            let processes = self.nodes.iter().flat_map(|node| node.processes.keys()).filter(|key| key.job == id);
            let running: BTreeSet<u32> = processes.map(|key| key.position).collect();
            let waits = spec.array.all().any(|at| job.state_of(at) == State::Waiting && !running.contains(&at));
            if waits && spec.max_running.is_none_or(|most| (running.len() as u32) < most) {
                let is_shunned =
                    |name: &String| job.avoids.contains(name) || self.disk.is_benched(name) || kept.contains(name);
                let has_room = |node: &&Node| {
                    !is_shunned(&node.join.spec.name) && node.capacity().room_for(&spec.need(), &node.used()) > 0
                };
                let idle = self.nodes.iter().find(has_room).map(|node| &node.join.spec.name);
                assert_eq!(idle, None, "job {id} waits: {:?}\n{:?}", self.why(id), job.ranges.values());
            }
        }
    }

    pub fn assert_backlog_starts_in_order(mut self) {
        self.settle();
        let shape = Resources { cpus: self.rng.random_range(1..=2), mem: self.rng.random_range(0..4) * MIB };
        for _ in 0..20 {
            self.submit(shape, true);
            if self.rng.random_bool(0.3) {
                self.stir();
            }
        }
        self.settle();
        self.assert_no_room_is_wasted();
        let running: BTreeSet<_> =
            self.nodes.iter().flat_map(|node| node.processes.keys()).map(|key| (key.job, key.position)).collect();
        let all = self.disk.jobs.iter().flat_map(|(id, job)| job.definition.spec.array.all().map(|at| (*id, at)));
        assert!(!running.is_empty() && all.take(running.len()).eq(running));
    }

    /// Once faults stop, and holds and drains are lifted, everything finishes and nothing stays charged.
    pub fn run_to_the_end(&mut self) {
        self.nodes.iter_mut().for_each(|node| node.is_erratic = false);
        for _ in 0..20_000 {
            if self.now.as_millis().is_multiple_of(TICK.as_millis()) {
                self.step = LAST_STEPS;
            }
            self.settle();
            let idle = self.nodes.iter().all(|node| node.state.is_admitted() && node.processes.is_empty());
            if idle && self.disk.unfinished().next().is_none() {
                return self.disk.nodes.values().for_each(|node| assert_eq!(node.used, Amount::default()));
            }
            let queue = &mut self.server.as_mut().unwrap().queue;
            for node in self.disk.nodes.values().filter(|node| node.drain.is_some()) {
                queue.change_nodes(&NodeAction::Resume, std::slice::from_ref(&node.spec.name)).unwrap();
            }
            for job in self.disk.unfinished().filter(|job| job.counts.held > 0) {
                queue.control(Action::Release, &Selection::whole(job.definition.id), &[], &admin());
            }
            for job in self.disk.unfinished().filter(|job| job.definition.spec.is_open()) {
                queue.close(job.definition.id);
            }
            self.advance();
        }
        let jobs: Vec<_> = self
            .disk
            .unfinished()
            .map(|job| (job.definition.id, job.definition.spec.resources, &job.ranges))
            .take(2)
            .collect();
        let nodes: Vec<_> = self.nodes.iter().map(|node| (node.state.is_admitted(), node.processes.len())).collect();
        panic!(
            "never finished: {jobs:?} on {nodes:?}, {:?}",
            self.disk.nodes.values().map(|node| (node.state(), &node.used)).collect::<Vec<_>>()
        );
    }
}

pub fn admin() -> Requester {
    Requester { name: "root".into(), is_admin: true }
}
