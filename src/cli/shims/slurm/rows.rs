//! Jobs as Slurm lists them: a row for each task that has started, and one for those of an array that have not.

use std::io;
use std::path::Path;
use std::rc::Rc;

use super::values::size;
use crate::cli::error::Done;
use crate::cli::shims::getopt::Options;
use crate::client::Client;
use crate::messages::client::{Reply, Request};
use crate::messages::roll::{Entry, RollQuery};
use crate::messages::views::{JobView, TaskView};
use crate::messages::why::WaitReason;
use crate::model::array::Array;
use crate::model::guise::{Guise, Occasion, SOLE_PARTITION};
use crate::model::outcome::Reason;
use crate::model::resources::Share;
use crate::model::spec::{JobSpec, Sink};
use crate::model::state::State;
use crate::model::target::{Jobs, Target};
use crate::model::time::Timestamp;
use crate::model::{Invalid, hostlist};

#[derive(Clone)]
pub struct Row {
    head: Rc<(JobView, JobSpec)>,
    part: Part,
    /// It is the row of the batch script's own step.
    pub is_batch: bool,
}

#[derive(Clone)]
enum Part {
    Task(Box<TaskView>),
    /// With their indices.
    Several(State, String),
}

/// `12`, `12_3`, `12_[1-4]` or a task's number.
pub fn parse_id(text: &str) -> Option<Target> {
    let is_one = |target: &Target| matches!(target.jobs, Jobs::Ids(first, last) if first == last);
    text.trim_end_matches("_*").parse().ok().filter(|target| is_one(target) && !text.contains('.'))
}

pub fn parse_ids(words: &[String]) -> Result<Vec<Target>, Invalid> {
    words.iter().map(|word| parse_id(word).ok_or_else(|| Invalid(format!("Invalid job id {word}")))).collect()
}

pub async fn each(client: &mut Client, query: RollQuery, mut take: impl FnMut(Row) -> io::Result<()>) -> Done {
    let take_page = |reply| {
        for Entry { job, spec, tasks, unstarted } in if let Reply::Roll(page) = reply { page } else { Vec::new() } {
            let (head, unstarted) =
                (Rc::new((job, spec)), unstarted.into_iter().map(|(state, indices)| Part::Several(state, indices)));
            let parts = tasks.into_iter().map(|task| Part::Task(Box::new(task))).chain(unstarted);
            parts.map(|part| Row { head: head.clone(), part, is_batch: false }).try_for_each(&mut take)?;
        }
        Ok(())
    };
    client.call(&Request::Roll(query), take_page).await
}

/// The conditions that the listings and `scancel` have in common, and that the server does not apply.
pub struct Filter {
    pub states: Vec<&'static str>,
    partitions: Vec<String>,
    accounts: Vec<String>,
    qualities: Vec<String>,
    nodes: Vec<String>,
}

impl Filter {
    pub fn read(options: &Options) -> Result<Self, Invalid> {
        let nodes =
            options.list("nodelist").iter().map(|list| hostlist::expand(list)).collect::<Result<Vec<_>, _>>()?.concat();
        let states = super::values::parse_states(&options.list("states"))?;
        Ok(Self {
            states,
            partitions: options.list("partition"),
            accounts: options.list("account"),
            qualities: options.list("qos"),
            nodes,
        })
    }

    pub fn admits(&self, row: &Row) -> bool {
        let has = |list: &[String], value: &str| list.is_empty() || list.iter().any(|one| one == value);
        (self.states.is_empty() || self.states.contains(&row.state()))
            && has(&self.partitions, row.partition())
            && has(&self.accounts, row.account().unwrap_or_default())
            && has(&self.qualities, "normal")
            && (self.nodes.is_empty() || row.nodes().iter().any(|node| self.nodes.contains(node)))
    }
}

impl Row {
    pub fn job(&self) -> &JobView {
        &self.head.0
    }

    pub fn spec(&self) -> &JobSpec {
        &self.head.1
    }

    pub fn guise(&self) -> Option<&Guise> {
        self.spec().guise.as_deref()
    }

    pub fn task(&self) -> Option<&TaskView> {
        if let Part::Task(task) = &self.part { Some(task) } else { None }
    }

    pub fn into_batch_step(self) -> Self {
        Self { is_batch: true, ..self }
    }

    /// The whole array as one.
    pub fn summary(&self) -> Self {
        Self { part: Part::Several(self.job().state, String::new()), ..self.clone() }
    }

    /// One for each of its tasks.
    pub fn expanded(&self) -> impl Iterator<Item = Self> {
        let array = self.indices().parse().unwrap_or_else(|_| Array::single());
        array.all().map(move |at| match self.part {
            Part::Task(_) => self.clone(),
            Part::Several(state, _) => {
                Self { head: self.head.clone(), part: Part::Several(state, array.index_at(at).to_string()), ..*self }
            }
        })
    }

    pub fn indices(&self) -> String {
        match &self.part {
            Part::Task(task) => task.index.to_string(),
            Part::Several(_, indices) => indices.clone(),
        }
    }

    pub fn index(&self) -> Option<u32> {
        self.indices().parse().ok()
    }

    /// With the array's throttle, if they are several.
    pub fn index_text(&self) -> String {
        let throttle = self.spec().max_running.filter(|_| self.index().is_none());
        self.indices() + &throttle.map(|most| format!("%{most}")).unwrap_or_default()
    }

    pub fn target(&self) -> Target {
        Target { tasks: self.indices().parse().ok(), ..self.job().id.into() }
    }

    pub fn id(&self) -> String {
        match (self.spec().is_array(), self.index()) {
            (false, _) => self.job().id.to_string(),
            (true, Some(index)) => format!("{}_{index}", self.job().id),
            (true, None) => format!("{}_[{}]", self.job().id, self.index_text()),
        }
    }

    fn occasion<'a>(&'a self, shares: &'a [Share]) -> Occasion<'a> {
        let (job, index) = (self.job(), self.index().unwrap_or(0));
        Occasion { job: job.id, owner: &job.user, spec: self.spec(), index, attempt: 1, shares }
    }

    pub fn number(&self) -> u64 {
        self.index().map_or(self.job().id.0, |_| self.occasion(&[]).number())
    }

    pub fn native_state(&self) -> State {
        match &self.part {
            Part::Task(task) => task.state,
            Part::Several(state, _) => *state,
        }
    }

    pub fn state(&self) -> &'static str {
        match (self.native_state(), self.task().and_then(|task| task.reason)) {
            (State::Waiting | State::Held, _) => "PENDING",
            (State::Running, _) => "RUNNING",
            (State::Succeeded, _) => "COMPLETED",
            (State::Cancelled, _) => "CANCELLED",
            (State::Failed, Some(Reason::TimeLimit)) if self.is_batch => "CANCELLED",
            (State::Failed, Some(Reason::TimeLimit)) => "TIMEOUT",
            (State::Failed, Some(Reason::OutOfMemory)) => "OUT_OF_MEMORY",
            (State::Failed, Some(Reason::NodeLost)) => "NODE_FAIL",
            (State::Failed, _) => "FAILED",
        }
    }

    pub fn reason(&self) -> &'static str {
        match (self.native_state(), self.task().and_then(|task| task.reason), self.job().reason) {
            (State::Held, _, Some(WaitReason::AdminHold)) => "JobHeldAdmin",
            (State::Held, ..) => "JobHeldUser",
            (State::Waiting, _, Some(reason)) => match reason {
                WaitReason::Dependency => "Dependency",
                WaitReason::Begin => "BeginTime",
                WaitReason::MaxRunning => "JobArrayTaskLimit",
                WaitReason::Limit => "AssociationResourceLimit",
                WaitReason::Licence => "Licenses",
                WaitReason::NoNode => "PartitionConfig",
                WaitReason::Unavailable => "ReqNodeNotAvail",
                WaitReason::Priority => "Priority",
                WaitReason::Resources | WaitReason::Reserved | WaitReason::Preempting => "Resources",
                WaitReason::DiskFull => "SystemFailure",
                WaitReason::Held | WaitReason::AdminHold | WaitReason::Open | WaitReason::Starting => "None",
            },
            (State::Failed, Some(Reason::TimeLimit), _) => "TimeLimit",
            (State::Failed, Some(Reason::OutOfMemory), _) => "OutOfMemory",
            (State::Failed, Some(Reason::NodeLost), _) => "NodeDown",
            (State::Failed, Some(Reason::Launch), _) => "JobLaunchFailure",
            (State::Failed, ..) => "NonZeroExitCode",
            _ => "None",
        }
    }

    /// `CODE:SIGNAL`. The signal that ended a job for a cause belongs to its step.
    pub fn exit(&self) -> String {
        let Some(task) = self.task() else { return "0:0".into() };
        match task.reason {
            Some(Reason::Launch) => "1:0".into(),
            Some(Reason::Cancelled | Reason::TimeLimit) if !self.is_batch => "0:0".into(),
            _ => format!("{}:{}", task.exit_code.unwrap_or(0), task.signal.unwrap_or(0)),
        }
    }

    pub fn nodes(&self) -> &[String] {
        self.task()
            .map_or(&[], |task| if task.nodes.is_empty() || self.is_batch { task.node.as_slice() } else { &task.nodes })
    }

    pub fn node_list(&self) -> String {
        let mut nodes = self.nodes().to_vec();
        hostlist::sort(&mut nodes);
        hostlist::compress(&nodes)
    }

    pub fn node_count(&self) -> u64 {
        if self.is_batch { 1 } else { self.spec().width().into() }
    }

    pub fn cpus(&self) -> u64 {
        self.spec().resources.cpus * self.node_count()
    }

    pub fn ranks(&self) -> u64 {
        self.guise().and_then(|guise| guise.ranks).filter(|_| !self.is_batch).map_or(self.node_count(), u64::from)
    }

    pub fn partition(&self) -> &str {
        self.spec().partition.as_deref().unwrap_or(SOLE_PARTITION)
    }

    pub fn account(&self) -> Option<&str> {
        self.spec().account.as_deref().or(self.spec().note("account"))
    }

    pub fn started_at(&self) -> Option<Timestamp> {
        self.task()?.started_at
    }

    pub fn ended_at(&self) -> Option<Timestamp> {
        let own = self.task().and_then(|task| task.finished_at);
        own.or(self.job().finished_at).filter(|_| self.native_state().is_final())
    }

    /// Or when its limit runs out.
    pub fn end(&self) -> Option<Timestamp> {
        self.ended_at().or_else(|| Some(self.started_at()?.plus(self.spec().time_limit()?)))
    }

    pub fn elapsed(&self) -> u64 {
        self.started_at().map_or(0, |start| self.ended_at().unwrap_or_else(Timestamp::now).since(start).as_secs())
    }

    pub fn limit(&self) -> Option<u64> {
        self.spec().time_limit().map(|limit| limit.as_secs())
    }

    pub fn restarts(&self) -> u32 {
        self.task().map_or(0, |task| task.attempts.saturating_sub(1))
    }

    /// As it was asked for: for each CPU, or for each node.
    pub fn memory(&self) -> String {
        size(
            self.spec()
                .note("mem-per-cpu")
                .and_then(|mib| mib.parse::<u64>().ok())
                .map_or(self.spec().resources.mem, |mib| mib << 20),
        )
    }

    pub fn resources(&self) -> String {
        let (spec, nodes) = (self.spec(), self.node_count());
        let mem = (spec.resources.mem > 0).then(|| format!(",mem={}", size(spec.resources.mem.saturating_mul(nodes))));
        let gpus = (spec.gpus.0 > 0).then(|| format!(",gres/gpu={}", spec.gpus.count() * nodes as f64));
        format!(
            "cpu={0}{1},node={nodes},billing={0}{2}",
            self.cpus(),
            mem.unwrap_or_default(),
            gpus.unwrap_or_default()
        )
    }

    pub fn dependency(&self) -> Option<String> {
        let written = self.spec().note("dependency").filter(|_| self.job().reason == Some(WaitReason::Dependency))?;
        Some(written.split(',').map(|one| format!("{one}(unfulfilled)")).collect::<Vec<_>>().join(","))
    }

    pub fn command(&self) -> Option<String> {
        let spec = self.spec();
        let is_script = matches!(spec.program, crate::model::spec::Program::Script { .. });
        if is_script {
            spec.source.as_ref().map(ToString::to_string)
        } else {
            spec.command_line().next().map(ToString::to_string)
        }
    }

    pub fn file(&self, sink: &Sink) -> String {
        let shares = Vec::from_iter(self.nodes().first().map(|node| Share {
            node: node.clone(),
            resources: self.spec().resources,
            gpus: Vec::new(),
        }));
        let path = match sink {
            Sink::Capture => return String::new(),
            Sink::Discard => "/dev/null".into(),
            Sink::File(pattern) if self.guise().is_some() => self.occasion(&shares).path(&pattern.0, None).0,
            Sink::File(pattern) => pattern.clone(),
        };
        Path::new(self.spec().cwd.as_os_str()).join(path.as_os_str()).display().to_string()
    }

    /// The uid, the gid and the group's name, as this host knows them.
    pub fn owner(&self) -> [String; 3] {
        thread_local!(static KNOWN: std::cell::RefCell<std::collections::HashMap<String, [String; 3]>> = Default::default());
        let look_up = || {
            let user = nix::unistd::User::from_name(&self.job().user).ok()??;
            let group =
                nix::unistd::Group::from_gid(user.gid).ok().flatten().map_or(user.gid.to_string(), |group| group.name);
            Some([user.uid.to_string(), user.gid.to_string(), group])
        };
        KNOWN.with_borrow_mut(|known| {
            known
                .entry(self.job().user.clone())
                .or_insert_with(|| look_up().unwrap_or(["?"; 3].map(Into::into)))
                .clone()
        })
    }
}
