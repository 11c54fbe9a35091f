//! What a job is: everything that was submitted. An edit makes a new revision of it.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::array::Array;
use super::dependency::Dependency;
use super::environment::Environment;
use super::ids::{JobId, Position};
use super::memory::{Growth, RowMemory};
use super::named::{self, is_default, named_record};
use super::need::{Counted, Gpus, Need};
use super::policy::QuotaSubject;
use super::resources::Resources;
use super::signal::Warning;
use super::staging::{Origin, StagedIn};
use super::state::{Counts, State};
use super::sweep::{Sweep, fill};
use super::text::OsText;
use super::time::Timestamp;
use crate::compat::job::CompatSpec;

/// Its JSON is the stored form, and it travels with named fields. A new field has a default and is left out while it has
/// that, is `protocol_2::absent`, and gets a row in `features.rs` if a node must act on it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct JobSpec {
    pub name: String,
    pub program: Program,
    /// Where its script was read from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<OsText>,
    pub args: Vec<OsText>,
    pub cwd: OsText,
    /// `NAME=VALUE`, laid over the inherited environment.
    pub env: Vec<OsText>,
    pub umask: u32,
    pub array: Array,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_running: Option<u32>,
    pub resources: Resources,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_limit_ms: Option<u64>,
    pub stdout: Sink,
    pub stderr: Sink,
    pub retries: u32,
    /// Whether a task runs again after its node is lost.
    pub rerun: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub gpus: Gpus,
    #[serde(default, skip_serializing_if = "is_default")]
    pub counted: Counted,
    #[serde(default, skip_serializing_if = "is_default")]
    pub exclusive: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub require: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partition: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub account: Option<String>,
    /// Among its owner's jobs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub priority: i32,
    /// Above other users' jobs. The server sets it, for admins.
    #[serde(default, rename = "lift", skip_serializing_if = "is_default")]
    pub admin_priority: i32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub preemptible: bool,
    /// The server sets it, from what the user wrote.
    #[serde(default, skip_serializing_if = "is_default")]
    pub after: Vec<Dependency>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub begin: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sweep: Option<Sweep>,
    /// Once this many tasks have failed, those that have not started are cancelled.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_failures: Option<u32>,
    /// The job succeeds despite this many failed tasks.
    #[serde(default, skip_serializing_if = "is_default")]
    pub allowed_failures: u32,
    /// In place of `resources.mem`, which is then the largest of these.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub row_mem: Option<Arc<RowMemory>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_mem: Option<Growth>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub intake: Intake,
    /// Each task takes what it needs on this many nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nodes: Option<u32>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub input: Input,
    #[serde(default, skip_serializing_if = "is_default")]
    pub scratch: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub stage_in: Vec<StagedIn>,
    /// Paths in the scratch folder, which expand like those of output files.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stage_out: Vec<OsText>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_end: Option<OnEnd>,
    /// Where that runs, and where results go. The server sets it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
    /// Output files are not emptied first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub appends: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warning: Option<Warning>,
    #[serde(rename = "guise", skip_serializing_if = "Option::is_none")]
    pub compat: Option<Box<CompatSpec>>,
    /// A file on the node, which expands like those of output.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stdin: Option<OsText>,
}

named_record!(JobSpec, named::strict::deserialize);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct OnEnd {
    /// For a shell.
    pub code: OsText,
    /// The submitter's.
    pub folder: OsText,
}

/// Whether tasks can be added. While they can, the job does not end.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Intake {
    #[default]
    Fixed,
    Open,
    /// Open, and new tasks are held.
    Held,
    Closed,
    /// Closed by a cancel, so the job has not succeeded even if all of its tasks have.
    Cancelled,
}

/// What a task has for stdin. Other than nothing, it comes from the client that submitted the job.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    #[default]
    Nothing,
    /// A pipe that the client has sent nothing for yet.
    Open,
    /// The client has, and cannot do so again.
    Taken,
    Terminal,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Program {
    /// A path, or a name to look up in the task's `PATH`.
    Command(OsText),
    Script {
        file_name: OsText,
        text: Arc<OsText>,
    },
}

impl Program {
    pub fn script(&self) -> Option<&OsText> {
        if let Self::Script { text, .. } = self { Some(text) } else { None }
    }

    /// Does nothing to a command.
    pub fn set_script(&mut self, new: Vec<u8>) {
        if let Self::Script { text, .. } = self {
            *text = Arc::new(OsText(new));
        }
    }
}

/// Where an output stream goes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sink {
    Capture,
    Discard,
    /// A path on the node, in which `{job}`, `{task}` and `{attempt}` expand.
    File(OsText),
}

impl Sink {
    pub fn path(&self) -> Option<&OsText> {
        if let Self::File(path) = self { Some(path) } else { None }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl JobSpec {
    /// One task of this command, in the root folder, with every option at its default.
    pub fn command(command: impl Into<OsText>) -> Self {
        let command = command.into();
        Self {
            name: command.to_string(),
            program: Program::Command(command),
            source: None,
            args: Vec::new(),
            cwd: "/".into(),
            env: Vec::new(),
            umask: 0o022,
            array: Array::single(),
            max_running: None,
            resources: Resources { cpus: 1, mem: 0 },
            time_limit_ms: None,
            stdout: Sink::Capture,
            stderr: Sink::Capture,
            retries: 0,
            rerun: true,
            gpus: Gpus::default(),
            counted: Counted::new(),
            exclusive: false,
            require: None,
            partition: None,
            account: None,
            priority: 0,
            admin_priority: 0,
            preemptible: false,
            after: Vec::new(),
            begin: None,
            sweep: None,
            max_failures: None,
            allowed_failures: 0,
            row_mem: None,
            retry_mem: None,
            intake: Intake::Fixed,
            nodes: None,
            input: Input::Nothing,
            scratch: false,
            stage_in: Vec::new(),
            stage_out: Vec::new(),
            on_end: None,
            origin: None,
            appends: false,
            warning: None,
            compat: None,
            stdin: None,
        }
    }

    /// Without what is bulky.
    pub fn outline(&self) -> Self {
        let program = match &self.program {
            Program::Script { file_name, .. } => Program::Script { file_name: file_name.clone(), text: Arc::default() },
            command => command.clone(),
        };
        let (args, env, sweep, row_mem, stage_in, stage_out, on_end) = Default::default();
        let (name, source, cwd, array) = (self.name.clone(), self.source.clone(), self.cwd.clone(), self.array.clone());
        let (stdout, stderr, counted, require) =
            (self.stdout.clone(), self.stderr.clone(), self.counted.clone(), self.require.clone());
        let (partition, account, after, compat) =
            (self.partition.clone(), self.account.clone(), self.after.clone(), self.compat.clone());
        Self {
            program,
            args,
            env,
            sweep,
            row_mem,
            stage_in,
            stage_out,
            on_end,
            name,
            source,
            cwd,
            array,
            stdout,
            stderr,
            counted,
            require,
            partition,
            account,
            after,
            compat,
            origin: None,
            stdin: self.stdin.clone(),
            ..*self
        }
    }

    /// What it takes, without the names and paths that set it apart from its like.
    pub fn summary(self) -> Self {
        const KEPT_NOTES: [&str; 3] = ["account", "batch", "leave-in-queue"];
        let compat = self.compat.clone().map(|mut compat| {
            compat.notes.retain(|name, _| KEPT_NOTES.contains(&name.as_str()));
            compat.task_override.iter_mut().for_each(|task_override| *task_override = OsText::default());
            compat
        });
        let program = match self.program {
            Program::Script { .. } => Program::Script { file_name: OsText::default(), text: Arc::default() },
            Program::Command(_) => Program::Command(OsText::default()),
        };
        Self { name: String::new(), program, compat, ..self.public_part() }
    }

    /// What every user may know of it.
    pub fn public_part(self) -> Self {
        let Self {
            name,
            array,
            max_running,
            resources,
            time_limit_ms,
            gpus,
            exclusive,
            partition,
            account,
            priority,
            nodes,
            intake,
            ..
        } = self;
        let compat = self
            .compat
            .map(|compat| Box::new(CompatSpec { notes: Default::default(), task_override: None, ..*compat }));
        Self {
            name,
            array,
            max_running,
            resources,
            time_limit_ms,
            gpus,
            exclusive,
            partition,
            account,
            priority,
            nodes,
            intake,
            compat,
            cwd: OsText::default(),
            ..Self::command("")
        }
    }

    pub fn need(&self) -> Need {
        Need { resources: self.resources, gpus: self.gpus, counted: self.counted.clone(), exclusive: self.exclusive }
    }

    /// How many nodes each task has.
    pub fn width(&self) -> u32 {
        self.nodes.unwrap_or(1)
    }

    /// Among its owner's jobs. Someone is waiting at a terminal, so that goes first.
    pub fn urgency(&self) -> i32 {
        self.priority.saturating_add(if self.input == Input::Terminal { 1 << 30 } else { 0 })
    }

    pub fn varies_in_memory(&self) -> bool {
        self.row_mem.is_some() || self.retry_mem.is_some()
    }

    /// For a task that has run out of it this often.
    pub fn memory_of(&self, position: Position, enlargements: u32) -> u64 {
        let first = self.row_mem.as_ref().and_then(|rows| rows.of(self.array.index_at(position)));
        let first = first.unwrap_or(self.resources.mem);
        self.retry_mem.map_or(first, |growth| growth.apply(first, enlargements))
    }

    /// Whether each task has a slot and a grant to itself, so that slots are neither refilled nor prefetched for.
    pub fn has_own_grants(&self) -> bool {
        self.gpus.0 > 0 || self.exclusive || self.nodes.is_some() || self.varies_in_memory()
    }

    pub fn is_lone_task(&self) -> bool {
        self.array.count() == 1 && self.intake == Intake::Fixed
    }

    pub fn is_open(&self) -> bool {
        matches!(self.intake, Intake::Open | Intake::Held)
    }

    /// Whether a task has used up something that a further attempt would need.
    pub fn has_spent_input(&self) -> bool {
        matches!(self.input, Input::Taken | Input::Terminal)
    }

    /// Of the job, when its tasks stand like this.
    pub fn state(&self, counts: Counts) -> State {
        match (counts.excusing(self.allowed_failures).state(), self.intake) {
            (state, Intake::Open) if state.is_final() => State::Waiting,
            (state, Intake::Held) if state.is_final() => State::Held,
            (State::Succeeded, Intake::Cancelled) => State::Cancelled,
            (state, _) => state,
        }
    }

    /// Expands `{job}`, `{task}`, `{attempt}` and a sweep's values.
    pub fn fill_path(&self, pattern: &OsText, job: JobId, index: u32, attempt: u32, row: Option<&OsText>) -> OsText {
        OsText(fill(&pattern.0, |name| match name {
            b"job" => Some(job.to_string().into_bytes()),
            b"task" => Some(index.to_string().into_bytes()),
            b"attempt" => Some(attempt.to_string().into_bytes()),
            _ => Some(self.sweep.as_ref()?.value(name, row?)?.to_vec()),
        }))
    }

    pub fn time_limit(&self) -> Option<Duration> {
        self.time_limit_ms.map(Duration::from_millis)
    }

    /// Whether its tasks wait for anything but room.
    pub fn is_conditional(&self) -> bool {
        !self.after.is_empty() || self.begin.is_some()
    }

    /// Whether something is done for it on the host that it came from.
    pub fn needs_origin(&self) -> bool {
        self.on_end.is_some() || !self.stage_out.is_empty() || self.transfers() || self.has_logs()
    }

    /// The paths in which placeholders expand.
    pub fn path_templates(&self) -> impl Iterator<Item = &OsText> {
        let cwd = self.sweep.iter().flat_map(|sweep| &sweep.cwd);
        cwd.chain(self.stdout.path()).chain(self.stderr.path()).chain(&self.stdin).chain(&self.stage_out)
    }

    /// Everything in which a sweep's placeholders expand.
    pub fn templates(&self) -> impl Iterator<Item = &OsText> {
        self.command_line().chain(&self.env).chain(self.path_templates())
    }

    pub fn captures_output(&self) -> bool {
        self.stdout == Sink::Capture || self.stderr == Sink::Capture
    }

    /// The program or script, then its arguments.
    pub fn command_line(&self) -> impl Iterator<Item = &OsText> {
        let (Program::Command(first) | Program::Script { file_name: first, .. }) = &self.program;
        [first].into_iter().chain(&self.args)
    }
}

/// A job as the Queue accepted it, and as it travels to nodes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct JobDefinition {
    pub id: JobId,
    pub revision: u32,
    /// Users are known by name, on every host.
    pub owner: String,
    pub submitted_at: Timestamp,
    pub spec: JobSpec,
    pub environment: Arc<Environment>,
}

named_record!(JobDefinition, named::strict::deserialize);

impl JobDefinition {
    /// For a runner, which has the script as a file and needs only its `#!` line.
    pub fn abridged(self: &Arc<Self>) -> Arc<Self> {
        let Some(script) = self.spec.program.script() else { return self.clone() };
        let mut job = Self::clone(self);
        job.spec.program.set_script(script.0.iter().copied().take_while(|byte| *byte != b'\n').collect());
        Arc::new(job)
    }

    pub fn quota_subject(&self) -> QuotaSubject {
        QuotaSubject {
            user: self.owner.clone(),
            account: self.spec.account.clone(),
            partition: self.spec.partition.clone(),
        }
    }
}
