//! From options and a command or script to a submission.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use super::expansion::EXPANDED_OPTIONS;
use super::job::{JobOptions, Memory};
use super::{SubmitContext, keys, placeholders, staging, sweep, warnings};
use crate::client::script::{Directive, Scheduler, Script};
use crate::messages::wire::client::Submission;
use crate::model::array::Array;
use crate::model::edit::Command;
use crate::model::need::Counted;
use crate::model::resources::Resources;
use crate::model::spec::{Intake, JobSpec, OnEnd, Program, Sink};
use crate::model::text::OsText;
use crate::model::{Invalid, invalid, limits};

/// By the extensions of their scripts.
const INTERPRETERS: [(&str, &str); 6] =
    [("py", "python3"), ("r", "Rscript"), ("jl", "julia"), ("pl", "perl"), ("rb", "ruby"), ("js", "node")];

/// What a job runs.
pub struct Work {
    /// The command, or what the script is called.
    pub path: PathBuf,
    pub script: Option<Script>,
    /// Where the script was read from.
    source: Option<OsText>,
    args: Vec<OsText>,
}

impl Work {
    pub fn command(words: impl IntoIterator<Item = impl Into<OsString>>) -> Result<Self, Invalid> {
        let mut words = words.into_iter().map(Into::into);
        let Some(first) = words.next() else { invalid!("there is nothing to run") };
        Ok(Self { path: first.into(), script: None, source: None, args: words.map(OsText::from).collect() })
    }

    /// The first word is its path.
    pub fn script_file(words: impl IntoIterator<Item = impl Into<OsString>>) -> Result<Self, Invalid> {
        let work = Self::command(words)?;
        let source = std::path::absolute(&work.path).ok().map(Into::into);
        Ok(Self { script: Some(Script::read(&work.path)?), source, ..work })
    }

    /// For dunlin's own commands, which have no option that names an interpreter.
    pub fn own_script_file(words: impl IntoIterator<Item = impl Into<OsString>>) -> Result<Self, Invalid> {
        let work = Self::script_file(words)?;
        let (path, kind) = (work.path.display(), work.path.extension().unwrap_or_default().to_ascii_lowercase());
        match INTERPRETERS.iter().find(|(extension, _)| kind == *extension) {
            _ if work.script.as_ref().is_some_and(|script| script.text.starts_with(b"#!")) => Ok(work),
            Some((_, program)) => {
                invalid!("{path} has no #! line, so a shell would run it; add one, or write: -- {program} {path}")
            }
            None if kind == "toml" => invalid!("{path} is no script; `dunlin flow {path}` submits a file of steps"),
            None => Ok(work),
        }
    }

    pub fn script_text(text: &str, args: Vec<String>) -> Result<Self, Invalid> {
        let (path, args) = (PathBuf::from("script"), args.into_iter().map(Into::into).collect());
        Ok(Self { script: Some(Script::clean(text.into(), &path)?), path, source: None, args })
    }

    /// One that a program has written, and that needs no cleaning.
    pub fn made_script(text: Vec<u8>) -> Self {
        Self { path: "script".into(), script: Some(Script { text }), source: None, args: Vec::new() }
    }

    pub fn default_name(&self) -> String {
        self.file_name().to_string().chars().take(100).collect()
    }

    fn file_name(&self) -> OsText {
        self.path.file_name().unwrap_or(self.path.as_os_str()).into()
    }

    pub fn into_parts(self) -> (Program, Option<OsText>, Vec<OsText>) {
        let file_name = self.file_name();
        let script = self.script.map(|script| Program::Script { file_name, text: OsText(script.text).into() });
        (script.unwrap_or(Program::Command(self.path.into())), self.source, self.args)
    }

    /// In place of a job's own. A script with no arguments keeps those that the job has.
    pub fn into_replacement(self, context: &SubmitContext) -> Command {
        if self.script.as_ref().is_some_and(|script| script.directives().next().is_some()) {
            let path = self.path.display();
            context.note(format!(
                "note: the option lines of {path} are not read again; give changes as --mem, --time and so on"
            ));
        }
        let (is_command, (program, source, args)) = (self.script.is_none(), self.into_parts());
        Command { program, source, args: Some(args).filter(|args| is_command || !args.is_empty()) }
    }
}

/// Stands for a `$` that is quoted, until the line's words have been expanded. No option can hold this byte.
const QUOTED_DOLLAR: u8 = 0;

/// Marks each `$` within single quotes or after a backslash, since splitting the line drops those.
fn mark_quoted_dollars(line: &[u8]) -> Vec<u8> {
    let (mut marked, mut quote, mut is_escaped) = (Vec::new(), None, false);
    for &byte in line {
        let was_escaped = std::mem::take(&mut is_escaped);
        match byte {
            b'$' if was_escaped || quote == Some(b'\'') => {
                marked.truncate(marked.len() - usize::from(was_escaped));
                marked.push(QUOTED_DOLLAR);
                continue;
            }
            _ if was_escaped => {}
            b'\\' if quote != Some(b'\'') => is_escaped = true,
            b'\'' | b'"' if quote.is_none() => quote = Some(byte),
            _ if quote == Some(byte) => quote = None,
            _ => {}
        }
        marked.push(byte);
    }
    marked
}

fn parse_line(line: &[u8], context: &SubmitContext) -> Result<JobOptions, Invalid> {
    let Some(mut words) = shlex::bytes::split(&mark_quoted_dollars(line)) else { invalid!("a quote is not closed") };
    let expanded = |word: &str| EXPANDED_OPTIONS.into_iter().find(|option| word.strip_prefix("--") == Some(option));
    let mut awaits_value = None;
    for word in &mut words {
        let text = str::from_utf8(word).unwrap_or_default().to_owned();
        let joined = text.split_once('=').and_then(|(option, value)| Some((expanded(option)?, value)));
        if let Some(option) = awaits_value.filter(|_| !text.is_empty()) {
            *word = context.expand_option(option, &text)?.into();
        } else if let Some((option, value)) = joined {
            *word = format!("--{option}={}", context.expand_option(option, value)?).into();
        }
        awaits_value = expanded(&text);
        word.iter_mut().filter(|byte| **byte == QUOTED_DOLLAR).for_each(|byte| *byte = b'$');
    }
    keys::parse_words(words.into_iter().map(OsString::from_vec).collect())
}

impl JobOptions {
    /// The command line wins over the script, and a later line over an earlier one.
    fn with_script(self, path: &Path, script: &Script, context: &SubmitContext) -> Result<Self, Invalid> {
        let path = path.display();
        let (own, foreign): (Vec<_>, Vec<_>) =
            script.directives().partition(|found| found.scheduler == Scheduler::Dunlin);
        if own.len() > limits::OPTION_LINES {
            invalid!("{path}: a script may have {} option lines at most", limits::OPTION_LINES);
        }
        let mut written = Self::default();
        for directive @ Directive { line, effective, .. } in own {
            if effective {
                written = parse_line(&directive.text(), context)
                    .map_err(|error| Invalid(format!("{path}:{line}: {error}")))?
                    .over(written);
            } else {
                context.note(format!(
                    "warning: {path}:{line} is ignored: an option line begins with #DUNLIN, before the first command"
                ));
            }
        }
        let options = self.over(written);
        match foreign.first().filter(|_| !options.ignore_directives) {
            Some(&Directive { line, scheduler: Scheduler::Other(name), effective: true, .. }) => invalid!(
                "{path}:{line}: dunlin does not read this {name} directive; write the options on #DUNLIN lines, \
                 or pass --ignore-directives"
            ),
            Some(&Directive { line, scheduler: Scheduler::Other(name), .. }) => {
                context.note(format!("warning: {path}:{line}: this {name} directive is ignored"));
            }
            _ => {}
        }
        Ok(options)
    }

    /// Returns the options too, with the script's among them. `weakest` counts where neither says anything.
    pub fn into_spec(mut self, work: Work, weakest: Self, context: &SubmitContext) -> Result<(JobSpec, Self), Invalid> {
        if let Some(script) = &work.script {
            self.ignore_directives |= weakest.ignore_directives;
            self = self.with_script(&work.path, script, context)?;
        }
        let default_name = work.default_name();
        let (program, source, args) = work.into_parts();
        let mut all = self.over(weakest);
        all.paths_mut().try_for_each(|path| context.expand_home_in(path))?;
        if !context.has_files && (all.each_line.is_some() || all.each_row.is_some() || !all.stage_in.is_empty()) {
            invalid!(
                "--each-line, --each-row and --stage-in name files of the submitter's, which cannot be read from here"
            );
        }
        let options = all.clone();
        let cwd = match &options.cwd {
            Some(given) => context.folder(Some(given))?,
            None => context.default_folder()?,
        };
        let mem = match &all.mem {
            Some(Memory::Size(size)) => *size,
            Some(Memory::Pattern(pattern)) if all.sweep_source().is_none() => {
                invalid!("--mem {pattern} needs --each-line or --each-row")
            }
            _ => 0,
        };
        let mut stage_in =
            options.stage_in.iter().map(|path| staging::staged_in(path, &cwd)).collect::<Result<Vec<_>, _>>()?;
        let mut seen = HashSet::new();
        stage_in.retain(|item| seen.insert((item.source.clone(), item.name.clone())));
        let mut spec = JobSpec {
            name: options.name.unwrap_or(default_name),
            program,
            source,
            args,
            cwd,
            env: options.env.into_iter().map(Into::into).collect(),
            umask: context.umask,
            array: options.array.unwrap_or_else(Array::single),
            max_running: options.max_running,
            resources: Resources { cpus: options.cpus.unwrap_or(1).into(), mem },
            time_limit_ms: options.time.map(|time| time.as_millis() as u64),
            stdout: sink(options.stdout, "/dev/stdout"),
            stderr: sink(options.stderr, "/dev/stderr"),
            retries: options.retries.unwrap_or(0),
            rerun: !options.no_rerun,
            gpus: options.gpus.unwrap_or_default(),
            counted: Counted::from_iter(options.resources).into_iter().filter(|(_, count)| *count > 0).collect(),
            exclusive: options.exclusive,
            require: options.require,
            partition: options.partition,
            account: options.account,
            priority: options.priority.unwrap_or(0),
            preemptible: options.preemptible,
            begin: options.begin,
            max_failures: options.max_failures,
            allowed_failures: options.allow_failures.unwrap_or(0),
            retry_mem: options.retry_mem,
            intake: match (options.open, options.hold) {
                (false, _) => Intake::Fixed,
                (true, false) => Intake::Open,
                (true, true) => Intake::Held,
            },
            nodes: options.nodes,
            scratch: options.scratch,
            stage_in,
            stage_out: options.stage_out.into_iter().map(Into::into).collect(),
            on_end: options
                .on_end
                .map(|code| context.default_folder().map(|folder| OnEnd { code: code.into(), folder }))
                .transpose()?,
            appends: options.append,
            warning: options.warn,
            stdin: options.stdin.map(Into::into),
            ..JobSpec::command("")
        };
        staging::keep_output_files(&mut spec);
        // A sweep's are checked once its columns are known.
        if all.sweep_source().is_none() && !all.keep_braces {
            placeholders::check(&spec, false)?;
        }
        Ok((spec, all))
    }

    /// `stays` says that the client stays to the job's end.
    pub fn into_submission(self, work: Work, stays: bool, context: &SubmitContext) -> Result<Submission, Invalid> {
        // A scratch folder lasts for as long as a `run` in it does.
        let cwd = stays.then(|| PathBuf::from("."));
        let (mut spec, options) = self.into_spec(work, Self { cwd, ..Self::default() }, context)?;
        let rows = options.sweep_source().map(|source| sweep::apply(&mut spec, source, &options, context));
        let rows = rows.transpose()?.unwrap_or_default();
        let environment = context.environment();
        spec.validate(&environment)?;
        let cancel_on_disconnect = stays && options.array.is_none() && spec.sweep.is_none() && !spec.is_open();
        staging::mention_shared_results(&spec, context);
        warnings::mention(&spec, context);
        Ok(Submission {
            spec,
            environment,
            rows,
            stays,
            cancel_on_disconnect,
            after: options.dependencies(),
            pairs_by_index: options.pair_by_index,
            hold: options.hold,
            key: options.key,
        })
    }
}

fn sink(path: Option<PathBuf>, itself: &str) -> Sink {
    match path.filter(|path| path != Path::new(itself)) {
        None => Sink::Capture,
        Some(path) if path.as_os_str().as_bytes() == b"none" => Sink::Discard,
        Some(path) => Sink::File(path.into()),
    }
}
