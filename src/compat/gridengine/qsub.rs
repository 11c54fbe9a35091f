//! `qsub` and `qrsh`.

use std::ffi::OsString;
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{job_grammar, read_options, request};
use crate::cli::error::{Done, Failure};
use crate::cli::output::{print_line, printable, say};
use crate::cli::{Place, run, steps};
use crate::client::Client;
use crate::client::options::spec::Work;
use crate::client::script::{Directive, Scheduler, Script};
use crate::compat::getopt::{Grammar, Options};
use crate::compat::waiting::Waiting;
use crate::compat::{bare_error, quiet_client, rows, submit};
use crate::messages::wire::compat_listing::CompatListingQuery;
use crate::model::Invalid;
use crate::model::ids::JobId;
use crate::model::spec::{JobSpec, Sink};
use crate::model::target::Action;
use crate::model::time::Timestamp;

const QSUB: Grammar = job_grammar('s');
const PATH_NAMES: [(&str, &str); 6] = [
    ("$JOB_ID", "%A"),
    ("$JOB_NAME", "%x"),
    ("$TASK_ID", "%a"),
    ("$SGE_TASK_ID", "%a"),
    ("$USER", "%u"),
    ("$HOSTNAME", "%N"),
];
/// For `-now y`.
const PATIENCE: Duration = Duration::from_secs(5);

/// A `-soft` among them does not reach the options from elsewhere.
fn directives(path: &Path, lines: &[Directive]) -> Result<Options, Invalid> {
    Ok(submit::directives(QSUB, path, lines.iter())?.and("hard"))
}

/// Options in a file of their own.
fn options_in(path: &Path) -> Result<Options, Invalid> {
    let text = Script::read(path)?.text;
    let lines = text.split(|byte| *byte == b'\n').zip(1..);
    let lines = Vec::from_iter(lines.map(|(options, line)| Directive {
        line,
        scheduler: Scheduler::Other(""),
        options,
        effective: true,
    }));
    directives(path, &lines)
}

/// With the options of the files that `-@` names.
fn with_files(options: Options) -> Result<Options, Invalid> {
    let files = options
        .all("@")
        .try_fold(Options::default(), |all, path| Ok::<_, Invalid>(all.under(options_in(path.as_ref())?)))?;
    Ok(files.under(options))
}

/// The user's own, and then this folder's.
fn defaults() -> Result<Options, Invalid> {
    let files = std::env::home_dir().into_iter().chain([PathBuf::new()]).map(|folder| folder.join(".sge_request"));
    files.filter(|file| file.exists()).try_fold(Options::default(), |all, file| Ok(all.under(options_in(&file)?)))
}

/// With the name that its job has.
fn command(words: Vec<OsString>, shell: Option<String>) -> Result<(Work, Option<String>), Invalid> {
    let code = words.join(" ".as_ref());
    let first =
        code.to_string_lossy().split([' ', ';']).next().and_then(|path| path.rsplit('/').next()).map(Into::into);
    let Some(shell) = shell.filter(|_| !words.is_empty()) else { return Ok((Work::command(words)?, None)) };
    Ok((Work::command([shell.into(), "-c".into(), code])?, first))
}

pub async fn qsub(place: Place, words: Vec<OsString>) -> Done {
    let (given, operands) = read_options(QSUB, words)?;
    let (defaults, given) = (defaults()?, with_files(given)?);
    let outer = defaults.clone().under(given.clone()).after_last("clear");
    let (mut work, name) = match outer.flag("b")? {
        Some(true) => command(
            operands,
            (outer.flag("shell")? != Some(false)).then(|| outer.text("S").unwrap_or_else(submit::login_shell)),
        )?,
        _ => {
            submit::script(operands).map_err(|cause| bare_error(14, &format!("Unable to read script file: {cause}")))?
        }
    };
    let mut lines = submit::lines_with(&work, &outer.raw("C").map_or("#$".into(), |prefix| prefix.to_string_lossy()));
    // Grid Engine reads them anywhere.
    lines.iter_mut().for_each(|line| line.effective = true);
    let options = defaults.under(with_files(directives(&work.path, &lines)?)?).under(given).after_last("clear");
    let verifies = options.text("w").unwrap_or_default();
    if options.flag("now")? == Some(true) || ["v", "p"].contains(&&*verifies) {
        return Err(Failure::Usage("-now y, -w v and -w p are not supported by dunlin's qsub".into()));
    }
    submit::choose_shell(&mut work, options.text("S"));
    let mut client = quiet_client(&place)?;
    let mut submission = request::submission(&options, work, name, &mut client).await?;
    let (range, syncs) = (take_array(&options, &mut submission.spec)?, options.flag("sync")? == Some(true));
    take_files(&options, &mut submission.spec)?;
    let name = printable(&submission.spec.name).into_owned();
    let job = if verifies == "e" {
        let submitted = client.submit(submission).await?;
        if let Some(misfit) = submitted.misfit {
            rows::control(&mut client, Action::Cancel, vec![submitted.job.into()]).await?;
            return Err(Failure::Refused(format!("no suitable queues: {misfit}")));
        }
        submitted.job
    } else {
        submit::send(&mut client, submission).await?
    };
    print_line(match (options.has("terse"), range) {
        (true, None) => job.to_string(),
        (true, Some(range)) => format!("{job}.{range}"),
        (false, None) => format!("Your job {job} (\"{name}\") has been submitted"),
        (false, Some(range)) => format!("Your job-array {job}.{range} (\"{name}\") has been submitted"),
    })?;
    if syncs { sync(&mut client, job).await } else { Ok(()) }
}

/// Gives the range as it is shown.
fn take_array(options: &Options, spec: &mut JobSpec) -> Result<Option<String>, Failure> {
    let read = |text: &str| {
        let (ends, step) = text.split_once(':').unwrap_or((text, "1"));
        let (first, last) = ends.split_once('-').unwrap_or((ends, ends));
        Some([first.parse::<u32>().ok()?, last.parse().ok()?, step.parse().ok().filter(|step| *step > 0)?])
    };
    spec.max_running = options.read("tc", |text| text.parse().ok())?.filter(|most| *most > 0);
    let Some([one, other, step]) = options.read("t", read)? else { return Ok(None) };
    if one.min(other) == 0 {
        return Err(Failure::Refused("job rejected: 0 is an invalid task id".into()));
    }
    let range = format!("{}-{}:{step}", one.min(other), one.max(other));
    spec.array = range.parse()?;
    for compat in spec.compat.iter_mut() {
        compat.is_array = true;
        compat.notes.insert("step".into(), step.to_string());
    }
    Ok(Some(range))
}

fn take_files(options: &Options, spec: &mut JobSpec) -> Done {
    let (base, is_array) = (PathBuf::from(spec.cwd.as_os_str()), spec.is_array());
    let names = PATH_NAMES.map(|(name, letter)| (name, if letter == "%a" && !is_array { "undefined" } else { letter }));
    let file = |letter: &str| {
        let usual = format!("%x.{letter}%A{}", if is_array { ".%a" } else { "" });
        submit::output_file(&options.text(letter).unwrap_or_default(), &base, &names, &usual)
    };
    (spec.stdout, spec.stderr) = (file("o"), file(if options.flag("j")? == Some(true) { "o" } else { "e" }));
    spec.stdin = options.text("i").map(|_| file("i")).as_ref().and_then(Sink::path).cloned();
    Ok(())
}

/// Exits with the code of the first task that failed.
async fn sync(client: &mut Client, job: JobId) -> Done {
    submit::succeeds(client, job).await?;
    let (query, mut first) = (
        CompatListingQuery {
            targets: vec![job.into()],
            ended_since: Some(Timestamp(0)),
            ..CompatListingQuery::default()
        },
        0,
    );
    let tell = |row: rows::Row| {
        let id = if row.spec().is_array() { format!("{job}.{}", row.indices()) } else { job.to_string() };
        let code = match row.task().map(|task| (task.signal, task.exit_code)) {
            Some((None, Some(0))) => return writeln!(std::io::stdout(), "Job {id} exited with exit code 0."),
            Some((Some(signal), _)) => {
                say!("Job {id} exited because of signal {signal}");
                128 + signal
            }
            Some((None, Some(code))) => {
                say!("Job {id} exited with exit code {code}.");
                code
            }
            _ => {
                say!("Unable to run job {id}");
                1
            }
        };
        first = if first == 0 { code as u8 } else { first };
        Ok(())
    };
    rows::each(client, query, tell).await?;
    if first == 0 { Ok(()) } else { Err(Failure::Exit(first)) }
}

pub async fn qrsh(place: Place, words: Vec<OsString>) -> Done {
    let (given, operands) = read_options(job_grammar('r'), words)?;
    if given.has("nostdin") {
        rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?).map_err(std::io::Error::from)?;
    }
    if given.has("inherit") {
        return steps::on_node(operands.into_iter()).await;
    }
    let options = defaults()?.under(given).after_last("clear");
    if options.flag("b")? == Some(false) {
        return Err(Failure::Usage("-b n is not supported by dunlin's qrsh".into()));
    }
    let has_terminal = options.flag("pty")?.unwrap_or(operands.is_empty() && std::io::stdin().is_terminal());
    let (work, name) = match operands.is_empty() {
        true => (Work::command([submit::login_shell(), "-l".into()])?, Some("QRLOGIN".into())),
        false => command(operands, (!options.has("noshell")).then(submit::login_shell))?,
    };
    let mut client = quiet_client(&place)?;
    let mut submission = request::submission(&options, work, name, &mut client).await?;
    (submission.spec.rerun, submission.stays, submission.cancel_on_disconnect) = (false, true, true);
    let (first_input, patience) =
        (run::choose_input(&mut submission, has_terminal)?, options.flag("now")?.unwrap_or(true).then_some(PATIENCE));
    let host = Waiting { command: "qrsh", endpoint: client.endpoint().clone(), is_quiet: true, patience };
    run::run_on(client, submission, first_input, host).await
}
