//! What `edit` changes of a job.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::environment::variable_name;
use super::named;
use super::need::{Counted, Gpus};
use super::spec::{JobSpec, Program};
use super::text::OsText;

/// None leaves a thing as it is, and an inner None takes it away.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edit {
    pub cpus: Option<u32>,
    pub mem: Option<u64>,
    /// A row that gives more than `mem` keeps that.
    pub mem_is_floor: bool,
    pub gpus: Option<Gpus>,
    /// A count of zero takes that resource away.
    pub counted: Counted,
    pub exclusive: Option<bool>,
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "named::present")]
    pub require: Option<Option<String>>,
    pub partition: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "named::present")]
    pub time_limit_ms: Option<Option<u64>>,
    pub priority: Option<i32>,
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "named::present")]
    pub max_running: Option<Option<u32>>,
    /// On top of the job's own.
    pub env: Vec<OsText>,
    pub command: Option<Command>,
    pub cwd: Option<OsText>,
    pub name: Option<String>,
    /// For a job with a `CompatSpec`.
    pub notes: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Command {
    pub program: Program,
    pub source: Option<OsText>,
    pub args: Option<Vec<OsText>>,
}

impl Edit {
    /// Whether it changes what each task gets, and not merely when.
    pub fn changes_tasks(&self) -> bool {
        let (name, notes) = (self.name.clone(), self.notes.clone());
        *self != Self { priority: self.priority, max_running: self.max_running, name, notes, ..Self::default() }
    }

    /// Whether it chooses what runs, which only the job's owner may.
    pub fn changes_code(&self) -> bool {
        // A name can be part of an output file's.
        self.command.is_some()
            || self.cwd.is_some()
            || !self.env.is_empty()
            || self.name.is_some()
            || !self.notes.is_empty()
    }

    /// Whether it puts a command that names nothing of its task in the place of one that does.
    pub fn makes_tasks_alike(&self, spec: &JobSpec) -> bool {
        let names_its_task = |spec: &JobSpec| {
            let script = spec.program.script();
            let has_variable = |text: &OsText| {
                ["DUNLIN_TASK_ID", "DUNLIN_ITEM", "DUNLIN_COL_"].iter().any(|name| text.to_string().contains(name))
            };
            let has_value = |word: &OsText| spec.sweep.as_ref().is_some_and(|sweep| sweep.used_in(&word.0).is_some());
            spec.command_line().chain(script).any(has_variable) || spec.command_line().chain(&spec.env).any(has_value)
        };
        let mut new = spec.clone();
        self.apply(&mut new);
        // A script that keeps the arguments is a mended program, not one task's values written out.
        self.command.as_ref().is_some_and(|command| command.args.is_some())
            && names_its_task(spec)
            && !names_its_task(&new)
    }

    pub fn apply(&self, spec: &mut JobSpec) {
        spec.resources.cpus = self.cpus.map_or(spec.resources.cpus, u64::from);
        spec.resources.mem = self.mem.unwrap_or(spec.resources.mem);
        if let Some((mem, rows)) = self.mem.zip(spec.row_mem.clone()) {
            spec.row_mem = self.mem_is_floor.then(|| Arc::new(rows.at_least(mem)));
            spec.resources.mem = spec.row_mem.as_ref().map_or(mem, |rows| rows.largest());
        }
        self.name.iter().for_each(|name| spec.name.clone_from(name));
        spec.compat.iter_mut().for_each(|compat| compat.notes.extend(self.notes.clone()));
        spec.gpus = self.gpus.unwrap_or(spec.gpus);
        spec.counted.extend(self.counted.clone());
        spec.counted.retain(|_, count| *count > 0);
        spec.exclusive = self.exclusive.unwrap_or(spec.exclusive);
        spec.require = self.require.clone().unwrap_or(spec.require.take());
        spec.partition = self.partition.clone().or(spec.partition.take());
        spec.time_limit_ms = self.time_limit_ms.unwrap_or(spec.time_limit_ms);
        spec.priority = self.priority.unwrap_or(spec.priority);
        spec.max_running = self.max_running.unwrap_or(spec.max_running);
        self.cwd.iter().for_each(|cwd| spec.cwd.clone_from(cwd));
        let folder = self.cwd.as_ref().filter(|_| !spec.is_staged());
        let env = Vec::from_iter(
            folder.map(|cwd| OsText([b"PWD=", &cwd.0[..]].concat())).into_iter().chain(self.env.clone()),
        );
        let replaced: HashSet<&[u8]> = env.iter().map(|entry| variable_name(&entry.0)).collect();
        spec.env.retain(|entry| !replaced.contains(variable_name(&entry.0)));
        spec.env.extend(env);
        if let Some(Command { program, source, args }) = self.command.clone() {
            (spec.program, spec.source) = (program, source);
            spec.args = args.unwrap_or(std::mem::take(&mut spec.args));
        }
    }
}
