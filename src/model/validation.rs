//! What makes a spec fit to be submitted.

use std::path::Path;

use super::environment::{Environment, TASK_VARIABLES, variable_name};
use super::ids::JobId;
use super::memory::Growth;
use super::node::validate_word;
use super::spec::{Input, JobSpec, Program, Sink};
use super::{Invalid, invalid, limits};

impl JobSpec {
    /// The checks that hold whichever front end made the spec.
    pub fn validate(&self, inherited: &Environment) -> Result<(), Invalid> {
        let paths = [&self.stdout, &self.stderr].into_iter().filter_map(Sink::path);
        let mut bytes = inherited.0.0.len();
        for text in self
            .command_line()
            .chain(&self.env)
            .chain(paths)
            .chain([&self.cwd])
            .chain(&self.stdin)
            .chain(&self.stage_out)
            .chain(self.on_end.iter().flat_map(|on_end| [&on_end.code, &on_end.folder]))
            .chain(self.stage_in.iter().flat_map(|one| [&one.source, &one.name]))
            .chain(self.sweep.iter().flat_map(|sweep| &sweep.cwd))
        {
            bytes += text.0.len() + 1;
            if text.0.contains(&0) {
                invalid!("arguments, variables and paths cannot hold a NUL byte");
            }
        }
        if let Program::Script { file_name, text } = &self.program {
            bytes += text.0.len();
            if Path::new(file_name.as_os_str()).file_name() != Some(file_name.as_os_str()) {
                invalid!("'{file_name}' is not a plain file name");
            }
        }
        self.sweep.as_ref().map_or(Ok(()), |sweep| sweep.check_size(self))?;
        let notes = self.compat.iter().flat_map(|compat| &compat.notes);
        if let Some((name, _)) = notes.clone().find(|(_, text)| text.len() > limits::ROW_BYTES || text.contains('\0')) {
            invalid!("--{name} may have {} KiB at most, and no NUL byte", limits::ROW_BYTES >> 10);
        }
        let task_override = self.compat.iter().flat_map(|compat| &compat.task_override);
        bytes += task_override.map(|task_override| task_override.0.len()).sum::<usize>();
        self.task_override(JobId(1), 1, None)?;
        if bytes + notes.map(|(name, text)| name.len() + text.len()).sum::<usize>() > limits::SUBMIT_BYTES {
            invalid!("script, arguments and environment may total {} MiB at most", limits::SUBMIT_BYTES >> 20);
        }
        if self.name.len() > limits::NAME_BYTES || self.name.contains('\0') {
            invalid!("a job's name may have {} bytes at most, and no NUL", limits::NAME_BYTES);
        }
        if self.resources.cpus == 0 || self.max_running == Some(0) || self.time_limit_ms == Some(0) {
            invalid!("--cpus, --max-running and --time must be above zero");
        }
        if self.resources.cpus > u32::MAX.into() || self.resources.mem > i64::MAX as u64 {
            invalid!("no machine has {}", self.resources);
        }
        self.gpus.validate()?;
        if self.counted.len() > limits::RESOURCES_PER_JOB {
            invalid!("a job may ask for {} kinds of resource at most", limits::RESOURCES_PER_JOB);
        }
        for (name, count) in &self.counted {
            validate_word("a resource's name", name)?;
            if let Some(option) =
                ["cpus", "mem", "gpus"].iter().find(|own| [name.clone(), format!("{name}s")].contains(&own.to_string()))
            {
                invalid!("ask for that with --{option}, not with --resource");
            }
            if !(1..=u32::MAX.into()).contains(count) {
                invalid!("ask for 1 to {} of {name}", u32::MAX);
            }
        }
        if !self.cwd.0.starts_with(b"/") {
            invalid!("the working folder '{}' is not an absolute path", self.cwd);
        }
        for entry in &self.env {
            let name = variable_name(&entry.0);
            if name.is_empty() || name.len() == entry.0.len() {
                invalid!("write --env as NAME=VALUE, not '{entry}'");
            }
            if let Some(name) = TASK_VARIABLES.iter().find(|own| own.as_bytes() == name) {
                invalid!("dunlin sets {name} itself");
            }
        }
        self.validate_combination()?;
        self.validate_staging()?;
        self.sweep.as_ref().map_or(Ok(()), |sweep| sweep.validate(self))
    }

    fn validate_combination(&self) -> Result<(), Invalid> {
        if !(1..=limits::NODES_PER_TASK).contains(&self.width()) {
            invalid!("ask for 1 to {} nodes", limits::NODES_PER_TASK);
        }
        if self.retry_mem.map(Growth::validate).transpose()?.is_some() && self.resources.mem == 0 {
            invalid!("--retry-mem needs a --mem to start from");
        }
        if self.varies_in_memory() && (self.exclusive || self.width() > 1) {
            invalid!(
                "with --exclusive or --nodes, all tasks have the same memory; give --mem one size, without --retry-mem"
            );
        }
        if self.row_mem.as_ref().is_some_and(|rows| rows.largest() != self.resources.mem || self.is_open()) {
            invalid!("give --mem one size for a job that is --open");
        }
        if self.input != Input::Nothing && self.stdin.is_some() {
            invalid!("--stdin does not go with --pty");
        }
        if self.input != Input::Nothing && !self.is_lone_task() {
            invalid!("--pty is for one task");
        }
        Ok(())
    }
}
