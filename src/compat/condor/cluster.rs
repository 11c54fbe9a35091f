//! The tasks of a submit file, gathered into one job.

use std::collections::HashSet;
use std::ffi::OsString;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::description::{Lines, Reader};
use super::items::Queue;
use super::macros::{Macros, truth};
use super::{files, request};
use crate::cli::error::Failure;
use crate::cli::output::say;
use crate::client::options::spec::Work;
use crate::compat::job::System;
use crate::compat::job::task_override::{JOB_MARK, RETRY_MARK, TaskOverride};
use crate::compat::submit;
use crate::compat::text::matches_pattern;
use crate::messages::wire::client::Submission;
use crate::messages::wire::compat_listing::PartitionInfo;
use crate::model::ids::Digest;
use crate::model::limits::{ROW_BYTES, SUBMIT_BYTES, SWEEP_ROWS, TASKS_PER_JOB};
use crate::model::spec::Sink;
use crate::model::sweep::{StoredRows, Sweep};
use crate::model::text::OsText;
use crate::model::{Invalid, invalid};

const THREAD_VARIABLES: [&str; 3] = ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"];

pub struct Cluster {
    /// The folder that it is submitted from.
    here: String,
    /// Whether its files must be there now. In a graph, an earlier job may make them.
    checks_files: bool,
    /// From the first task on.
    submission: Option<Submission>,
    common: Vec<Option<String>>,
    /// Stretches of tasks that are alike.
    rows: Vec<(OsText, u32)>,
    pub count: u32,
    programs: HashSet<String>,
    checked: HashSet<String>,
    logs: HashSet<String>,
    /// For stdout and stderr, unless two tasks share one.
    files: [Option<HashSet<String>>; 2],
    /// The folder that all results come back beneath.
    base: Option<PathBuf>,
}

/// What is given beside the file.
#[derive(Default)]
pub struct Extras {
    pub prepended: Vec<String>,
    pub appended: Vec<String>,
    /// In place of a `queue` statement.
    pub queue: Option<String>,
    /// Macros that need not be used.
    pub provided: Vec<(String, String)>,
    pub is_in_graph: bool,
    pub follows_others: bool,
}

fn is_known(path: &str) -> bool {
    !path.contains(JOB_MARK) && !path.contains(RETRY_MARK)
}

impl Cluster {
    /// Paths start at this process's folder.
    pub fn read(lines: Lines, name: &str, extras: Extras) -> Result<Self, Invalid> {
        let here = crate::cli::job_args::context().folder(None)?.to_string();
        let (submission, common, rows, count, programs, checked, logs, base) = Default::default();
        let (files, checks_files) = ([(); 2].map(|()| Some(HashSet::new())), !extras.is_in_graph);
        let mut cluster =
            Self { here, checks_files, submission, common, rows, count, programs, checked, logs, files, base };
        let (origin, mut queues) = (std::rc::Rc::<str>::from("command line"), 0);
        let mut on_queue = |macros: &mut Macros, queue: Queue| {
            queues += 1;
            if queue.reads_files && extras.follows_others {
                invalid!(
                    "items from files or commands are not supported by dunlin after a parent or a PRE script, which could change them; list them here"
                );
            }
            cluster.add(macros, &queue)
        };
        let appended = extras.appended.into_iter().map(|line| (origin.clone(), line)).collect();
        let mut reader = Reader { macros: Macros::new(), appended, on_queue: &mut on_queue, includes: 0 };
        reader.macros.provide("SUBMIT_FILE", name, false);
        extras.provided.iter().for_each(|(name, text)| reader.macros.provide(name, text, false));
        extras.prepended.iter().try_for_each(|line| reader.assign(&origin, line))?;
        reader.read(lines, 0)?;
        extras
            .queue
            .as_ref()
            .map(|text| reader.statement(&origin, &format!("queue {text}"), &mut Lines::of(b"", "")?, 0))
            .transpose()?;
        let macros = reader.macros;
        match queues {
            0 => invalid!("{name} has no queue statement"),
            2.. if extras.queue.is_some() => invalid!("-queue does not go with a file that has a queue statement"),
            _ => {}
        }
        for (origin, name) in macros.unused().filter(|_| cluster.count > 0 && checks_files) {
            say!("WARNING: {origin}: {name} was unused. Is it a typo?");
        }
        Ok(cluster)
    }

    fn add(&mut self, macros: &mut Macros, queue: &Queue) -> Result<(), Invalid> {
        let total = u64::from(self.count) + u64::from(queue.count) * queue.items.len() as u64;
        if total > TASKS_PER_JOB {
            invalid!("a cluster may have {TASKS_PER_JOB} jobs at most");
        }
        let steps = queue.items.iter().flat_map(|item| (0..queue.count).map(move |step| (item, step)));
        for ((place, item), step) in steps.take((total - u64::from(self.count)) as usize) {
            queue.names.iter().zip(queue.values(item)).for_each(|(name, value)| macros.provide(name, value, true));
            let numbers = [
                ("Process", self.count as usize),
                ("ProcId", self.count as usize),
                ("Step", step as usize),
                ("Row", *place),
                ("ItemIndex", *place),
            ];
            numbers.into_iter().for_each(|(name, number)| macros.provide(name, &number.to_string(), true));
            if step == 0 && queue.items.first().is_some_and(|(first, _)| first == place) {
                request::IDLE.split_ascii_whitespace().try_for_each(|name| macros.get(name).map(drop))?;
            }
            macros.has_varied.set(false);
            request::check_commands(macros)?;
            let task_override = self.describe(macros)?;
            let alike = if macros.has_varied.get() { 1 } else { total as u32 - self.count };
            self.note(&task_override, alike)?;
            if alike > 1 {
                break;
            } else if total > SWEEP_ROWS as u64 {
                invalid!("a cluster whose jobs differ may have {SWEEP_ROWS} at most");
            }
        }
        queue.names.iter().for_each(|name| macros.provide(name, "", false));
        Ok(())
    }

    fn describe(&mut self, macros: &Macros) -> Result<TaskOverride, Invalid> {
        let transfers = files::transfers(macros)?;
        let (task_override, common) =
            (files::task_override(macros, &self.here, transfers)?, request::COMMON.map(|names| macros.get(names)));
        let (ad, common) =
            (request::own_ad(macros, &task_override)?, common.into_iter().collect::<Result<Vec<_>, _>>()?);
        let Submission { spec, .. } = match &mut self.submission {
            Some(submission) => submission,
            None => {
                let mut spec =
                    submit::job(System::Condor, Work::command([task_override.program.replace(JOB_MARK, "")])?, None);
                let mut compat = spec.compat.take().unwrap_or_default();
                request::apply_common(macros, &ad, &mut spec, &mut compat.notes)?;
                (compat.transfers, compat.task_override) = (transfers, Some(task_override.to_row()));
                (spec.compat, spec.cwd, spec.stdout, spec.stderr) =
                    (Some(compat), (&self.here).into(), Sink::Discard, Sink::Discard);
                self.common.clone_from(&common);
                let (environment, hold) =
                    (submit::environment(inherited(macros)?), macros.flag("hold")?.unwrap_or(false));
                self.submission.insert(Submission { environment, hold, ..spec.into() })
            }
        };
        let differing =
            request::COMMON.iter().zip(common.iter().zip(&self.common)).find(|(_, (own, first))| own != first);
        if let Some(names) =
            differing.map(|(names, _)| *names).or((transfers != spec.transfers()).then_some("should_transfer_files"))
        {
            return Err(macros
                .blame(names, "a value that differs within a cluster is not supported by dunlin; submit them apart"));
        }
        request::cover(macros, &ad, spec)?;
        let program =
            (macros.flag("transfer_executable")? != Some(false)).then_some((&task_override.program, "executable"));
        let inputs = task_override.inputs.iter().map(|(source, _)| (source, "transfer_input_files"));
        let paths = program
            .into_iter()
            .chain([(&task_override.folder, "initial_dir"), (&task_override.streams[0], "input")])
            .chain(inputs);
        let is_due =
            |path: &String| self.checks_files && !path.is_empty() && is_known(path) && !self.checked.contains(path);
        if let Some((path, names)) = paths.into_iter().find(|(path, _)| is_due(path) && !Path::new(path).exists()) {
            return Err(macros.blame(names, format!("{path} does not exist")));
        }
        self.checked.extend([task_override.program.clone(), task_override.folder.clone()]);
        Ok(task_override)
    }

    fn note(&mut self, task_override: &TaskOverride, alike: u32) -> Result<(), Invalid> {
        let row = task_override.to_row();
        match self.rows.last_mut().filter(|(last, _)| *last == row) {
            Some((_, count)) => *count += alike,
            None => self.rows.push((row, alike)),
        }
        self.count += alike;
        self.programs.insert(task_override.program.clone());
        self.logs.extend(task_override.logs.iter().cloned());
        for (files, path) in self.files.iter_mut().zip(&task_override.streams[1..]) {
            files.take_if(|files| alike > 1 || !files.insert(path.clone()));
        }
        for folder in task_override.outputs.iter().flat_map(|(_, target, _)| Path::new(target).parent()) {
            let folder = PathBuf::from_iter(folder.iter().take_while(|part| is_known(&part.to_string_lossy())));
            let base = self.base.take().unwrap_or_else(|| self.here.clone().into());
            self.base =
                Some(base.iter().zip(&folder).take_while(|(one, other)| one == other).map(|(part, _)| part).collect());
        }
        if self.rows.len() > 1 && self.rows.iter().rev().take(2).any(|(row, _)| row.0.len() > ROW_BYTES) {
            invalid!(
                "where jobs differ, the arguments, environment and paths of each may total {} KiB",
                ROW_BYTES >> 10
            );
        }
        Ok(())
    }

    pub fn names_an_account(&self) -> bool {
        self.submission.as_ref().is_some_and(|submission| submission.spec.account.is_some())
    }

    /// None if it queues nothing.
    pub fn into_submission(self, partition_info: &PartitionInfo) -> Result<Option<Submission>, Failure> {
        let Some(mut submission) = self.submission else { return Ok(None) };
        let spec = &mut submission.spec;
        let mut compat = spec.compat.take().unwrap_or_default();
        submit::settle_queue(partition_info, spec, &mut compat)?;
        (compat.is_array, compat.has_logs) = (self.count > 1, !self.logs.is_empty());
        (spec.compat, spec.array) = (Some(compat), format!("0-{}", self.count - 1).parse()?);
        self.base.into_iter().for_each(|base| spec.cwd = base.into());
        for program in &self.programs {
            match mended(program)?.map(Work::into_parts) {
                Some((script, source, _)) if self.programs.len() == 1 => (spec.program, spec.source) = (script, source),
                Some(_) => {
                    return Err(Failure::Refused(format!(
                        "{program} has CRLF or is not executable, which is mended only where all jobs run the same"
                    )));
                }
                None => {}
            }
        }
        let set = Vec::from_iter(submission.environment.pairs().map(|(name, _)| name.to_owned()));
        let unset = THREAD_VARIABLES.into_iter().filter(|name| !set.contains(&name.into()));
        spec.env.extend(unset.map(|name| format!("{name}={}", spec.resources.cpus).into()));
        if self.rows.len() > 1 {
            if self.count as usize > SWEEP_ROWS {
                return Err(Failure::Refused(format!("a cluster whose jobs differ may have {SWEEP_ROWS} at most")));
            }
            submission.rows =
                self.rows.into_iter().flat_map(|(row, count)| std::iter::repeat_n(row, count as usize)).collect();
            let own_files = self.files.map(|files| files.is_some());
            spec.sweep = Some(Sweep {
                source: None,
                columns: Vec::new(),
                digest: Digest::default(),
                cwd: None,
                own_files,
                own_results: Vec::new(),
                stored: StoredRows::default(),
            });
        }
        spec.validate(&submission.environment)?;
        for path in &self.logs {
            check_log(path).map_err(|error| {
                Failure::Refused(format!("cannot write to the log {}: {error}", path.replace(JOB_MARK, "$(Cluster)")))
            })?;
        }
        Ok(Some(submission))
    }
}

/// It is made with its first event.
fn check_log(path: &str) -> std::io::Result<()> {
    let there = Path::new(path).ancestors().find(|part| part.exists()).unwrap_or(Path::new("/"));
    if there.is_dir() == (there == Path::new(path)) {
        return Err(
            if there.is_dir() { std::io::ErrorKind::IsADirectory } else { std::io::ErrorKind::NotADirectory }.into()
        );
    }
    Ok(rustix::fs::access(there, rustix::fs::Access::WRITE_OK)?)
}

/// A script that cannot run where it lies, since it is not executable or has CRLF.
pub fn mended(program: &str) -> Result<Option<Work>, Invalid> {
    let mut start = [0; 5];
    let found = std::fs::File::open(program).and_then(|mut file| file.read(&mut start).and_then(|_| file.metadata()));
    let is_script = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&start).starts_with(b"#!");
    let Some(found) = found.ok().filter(|found| is_script && found.len() <= SUBMIT_BYTES as u64) else {
        return Ok(None);
    };
    let work = Work::script_file([program])?;
    let is_clean = work.script.as_ref().is_some_and(|script| script.text.len() as u64 == found.len());
    Ok((!is_clean || found.mode() & 0o111 == 0).then_some(work))
}

/// By `getenv`, which is true, false, or patterns of names.
fn inherited(macros: &Macros) -> Result<Vec<(OsString, OsString)>, Invalid> {
    let text = macros.get("getenv")?.unwrap_or("false".into());
    if let Ok(all) = truth(&text) {
        return Ok(submit::variables(all, []));
    }
    let (left_out, taken): (Vec<&str>, Vec<&str>) =
        text.split([',', ';', ' ']).filter(|word| !word.is_empty()).partition(|word| word.starts_with('!'));
    let fits = |patterns: &[&str], name: &str| {
        patterns
            .iter()
            .any(|pattern| matches_pattern(&pattern.trim_start_matches('!').to_lowercase(), &name.to_lowercase()))
    };
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let names = Vec::from_iter(names.filter(|name| (taken.is_empty() || fits(&taken, name)) && !fits(&left_out, name)));
    Ok(submit::variables(false, names.iter().map(String::as_bytes)))
}
