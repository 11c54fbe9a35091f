//! `condor_submit_dag`. A DAG is jobs that depend on each other, so nothing need run to drive it.

use std::ffi::OsString;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;

use rustix::fs::{MemfdFlags, memfd_create};

use super::cluster::{Cluster, Extras, mended};
use super::dag::{self, Node};
use super::description::Lines;
use super::{grammar, read_options, words};
use crate::cli::Place;
use crate::cli::error::{Done, Failure};
use crate::cli::output::print_line;
use crate::client::Client;
use crate::compat::getopt::{Grammar, Options};
use crate::compat::job::task_override::RETRY_MARK;
use crate::compat::{as_text, own_name, partition_info, quiet_client, rows, submit};
use crate::messages::wire::client::Submission;
use crate::messages::wire::compat_listing::{CompatListingQuery, Depth, PartitionInfo};
use crate::model::dependency::After;
use crate::model::ids::JobId;
use crate::model::limits::DEPENDENCIES;
use crate::model::target::{Action, Target};
use crate::model::time::Timestamp;
use crate::model::{Invalid, invalid};

pub const GRAMMAR: Grammar = grammar(
    "batch-name=            -  yes
     force                  -  yes
     help                   -  yes
     version                -  yes
     debug=                 -  idle
     import_env             -  idle
     maxidle=               -  idle
     notification=          -  idle
     suppress_notification  -  idle
     update_submit          -  idle
     verbose                -  idle
     append=                -  no
     autorescue=            -  no
     config=                -  no
     dorescuefrom=          -  no
     maxjobs=               -  no
     maxpost=               -  no
     maxpre=                -  no
     no_submit              -  no
     usedagdir              -  no",
);

/// The jobs of one node. A node that is done has none.
#[derive(Default)]
struct Jobs {
    pre: Option<Submission>,
    main: Option<Submission>,
}

struct Dag<'a> {
    /// Absolute.
    path: String,
    options: &'a Options,
    partition_info: PartitionInfo,
}

impl Dag<'_> {
    /// A job of one command, in this process's folder. `macros` are further commands of its submit file.
    fn command(&self, node: &str, words: &[String], macros: &[(&str, String)]) -> Result<Submission, Failure> {
        let arguments = format!("\"{}\"", words::joined(&words[1..]).replace('"', "\"\""));
        let own = [("executable", words[0].clone()), ("arguments", arguments), ("getenv", "true".into())];
        let provided =
            own.iter().chain(macros).map(|(name, text)| (name.to_string(), text.replace('$', "$(DOLLAR)"))).collect();
        let extras = Extras { provided, is_in_graph: true, ..Extras::default() };
        let mut submission = self.adopt(node, Cluster::read(Lines::of(b"queue", node)?, node, extras)?)?;
        submission.spec.appends = true;
        Ok(submission)
    }

    fn adopt(&self, node: &str, cluster: Cluster) -> Result<Submission, Failure> {
        let mut submission = cluster
            .into_submission(&self.partition_info)?
            .ok_or_else(|| Failure::Refused(format!("{node} queues no job")))?;
        let file = Path::new(&self.path).file_name().unwrap_or_default().to_string_lossy();
        let notes =
            [("node".into(), node.into()), ("batch".into(), self.options.text("batch-name").unwrap_or(file.into()))];
        submission.spec.compat.iter_mut().for_each(|compat| compat.notes.extend(notes.clone()));
        submission.spec.name = node.into();
        Ok(submission)
    }

    /// `job` is the node's own, for a POST script.
    fn script(&self, node: &Node, words: &[String], job: Option<JobId>) -> Result<Submission, Failure> {
        let fill = |word: &String| match &*word.to_ascii_uppercase() {
            "$JOB" | "$NODE" => node.name.clone(),
            "$RETRY" => RETRY_MARK.into(),
            "$MAX_RETRIES" => node.retries.unwrap_or(0).to_string(),
            "$CLUSTERID" => job.map_or(0, |job| job.0).to_string(),
            "$JOBID" => format!("{}.0", job.map_or(0, |job| job.0)),
            "$PRE_SCRIPT_RETURN" => if node.pre.is_empty() { "-1" } else { "0" }.into(),
            _ => word.clone(),
        };
        let mut words = Vec::from_iter(words.iter().map(fill));
        words[0] = std::path::absolute(&words[0])?.display().to_string();
        words.splice(..0, job.into_iter().flat_map(|job| ["condor_dagman".into(), job.to_string()]));
        let file = format!("{}.dagman.out", self.path);
        let macros =
            [("max_retries", node.retries.unwrap_or(0).to_string()), ("output", file.clone()), ("error", file)];
        let submission =
            self.command(&format!("{}.{}", node.name, if job.is_some() { "post" } else { "pre" }), &words, &macros)?;
        Ok(if job.is_some() { served_by_dunlin(submission) } else { submission })
    }

    fn jobs(&self, node: &Node) -> Result<Jobs, Failure> {
        let name = &node.name;
        let main = if node.is_noop {
            self.command(name, &["/bin/true".into()], &[])?
        } else {
            let lines = |is_early: bool| {
                node.variables
                    .iter()
                    .filter(move |(.., own)| *own == is_early)
                    .map(|(name, value, _)| format!("{name} = {value}"))
            };
            let own = [("max_retries", node.retries.map(i64::from)), ("priority", node.priority.map(i64::from))];
            let own = own.into_iter().filter_map(|(name, value)| Some(format!("{name} = {}", value?)));
            let provided = [
                ("JOB", name.clone()),
                ("DAG_NODE_NAME", name.clone()),
                ("dagman_log", format!("{}.nodes.log", self.path)),
            ];
            // Using one of these is then refused.
            let late = ["DAGManJobId", "DAG_STATUS", "FAILED_COUNT"].map(|name| (name, format!("$$({name})")));
            let provided = provided.into_iter().chain(late).map(|(name, text)| (name.into(), text)).collect();
            let extras = Extras {
                prepended: lines(true).collect(),
                appended: lines(false).chain(own).collect(),
                queue: None,
                provided,
                is_in_graph: true,
                follows_others: !node.parents.is_empty() || !node.pre.is_empty(),
            };
            let lines =
                Lines::read(node.file.as_ref()).map_err(|cause| Invalid(format!("{}: {cause}", node.origin)))?;
            self.adopt(name, Cluster::read(lines, &node.file, extras)?)?
        };
        Ok(Jobs {
            pre: (!node.pre.is_empty()).then(|| self.script(node, &node.pre, None)).transpose()?,
            main: Some(main),
        })
    }

    /// Each job is noted in `made` as soon as it is there. Gives the one that stands for the DAG.
    async fn send(
        &self,
        client: &mut Client,
        nodes: Vec<(&Node, Jobs)>,
        made: &mut Vec<JobId>,
    ) -> Result<JobId, Failure> {
        let (home, mut outcomes) = (std::env::current_dir()?, Vec::<Option<JobId>>::new());
        let mut send = async |submission, after: Vec<(After, JobId)>| {
            let after = after.into_iter().map(|(kind, job)| (kind, Target::from(job))).collect();
            submit::send(client, Submission { after, ..submission }).await.inspect(|job| made.push(*job))
        };
        let mut all = Vec::new();
        for (node, Jobs { pre, main }) in nodes {
            let mut after = Vec::from_iter(node.parents.iter().filter_map(|at| Some((After::Success, outcomes[*at]?))));
            if let Some(pre) = pre {
                after = vec![(After::Success, send(pre, after).await?)];
                all.push(after[0].1);
            }
            let mut outcome = None;
            if let Some(main) = main {
                let job = send(main, after.clone()).await?;
                all.push(job);
                outcome = Some(job);
            }
            if let Some(job) = outcome.filter(|_| !node.post.is_empty()) {
                let post = in_folder(&home, node, || self.script(node, &node.post, Some(job)))?;
                after.push((After::End, job));
                outcome = Some(send(post, after).await?);
                all.extend(outcome);
            }
            outcomes.push(outcome);
        }
        let ids = Vec::from_iter(outcomes.iter().flatten().map(ToString::to_string));
        let words = if ids.is_empty() {
            vec!["dunlin".into(), "--version".into()]
        } else {
            [vec!["dunlin".into(), "wait".into()], ids].concat()
        };
        let files = [("log", "dagman.log"), ("output", "dagman.out"), ("error", "dagman.out")]
            .map(|(name, end)| (name, format!("{}.{end}", self.path)));
        let mut whole = served_by_dunlin(self.command("condor_dagman", &words, &files)?);
        whole.spec.compat.iter_mut().for_each(|compat| _ = compat.notes.insert("dag".into(), self.path.clone()));
        Ok(send(whole, all.into_iter().map(|job| (After::End, job)).collect()).await?)
    }
}

fn served_by_dunlin(mut submission: Submission) -> Submission {
    submission.spec.compat.iter_mut().for_each(|compat| compat.is_own_program = true);
    submission
}

/// A node's paths start at its `DIR`.
fn in_folder<T>(home: &Path, node: &Node, work: impl FnOnce() -> Result<T, Failure>) -> Result<T, Failure> {
    std::env::set_current_dir(home.join(&node.folder))
        .map_err(|error| Failure::Refused(format!("{}: {}: {error}", node.origin, node.folder)))?;
    let done = work();
    std::env::set_current_dir(home).map_err(Failure::from).and(done)
}

fn check_size(nodes: &[Node]) -> Result<(), Invalid> {
    if nodes
        .iter()
        .map(|node| 1 + usize::from(!node.pre.is_empty()) + usize::from(!node.post.is_empty()))
        .sum::<usize>()
        > DEPENDENCIES
    {
        invalid!("a DAG may have {DEPENDENCIES} jobs and scripts at most");
    }
    Ok(())
}

pub async fn submit(place: Place, words: Vec<OsString>) -> Done {
    let (options, operands) = read_options(GRAMMAR, words)?;
    let [file] = &operands[..] else { return Err(Failure::Usage("name one DAG file".into())) };
    let (nodes, log) = (dag::read(Lines::read(file.as_ref())?, file)?, format!("{file}.dagman.log"));
    check_size(&nodes)?;
    if Path::new(&log).exists() && !options.has("force") {
        return Err(Failure::Refused(format!(
            "{log} is there, so this DAG has been submitted before; pass -force to run all of it again"
        )));
    }
    let (mut client, home) = (quiet_client(&place)?, std::env::current_dir()?);
    let dag = Dag {
        path: std::path::absolute(file)?.display().to_string(),
        options: &options,
        partition_info: partition_info(&mut client, false).await?,
    };
    let unfinished = rows::all(
        &mut client,
        CompatListingQuery { users: vec![own_name()], depth: Depth::Jobs, ..CompatListingQuery::default() },
    )
    .await?;
    if let Some(row) = unfinished.iter().find(|row| row.spec().note("dag") == Some(&dag.path)) {
        return Err(Failure::Refused(format!("{file} is still running, as cluster {}", row.job().id)));
    }
    let (mut prepared, mut made) = (Vec::new(), Vec::new());
    for node in &nodes {
        prepared.push((node, if node.is_done { Jobs::default() } else { in_folder(&home, node, || dag.jobs(node))? }));
    }
    ["dagman.log", "dagman.out", "nodes.log"]
        .iter()
        .for_each(|end| _ = std::fs::rename(format!("{file}.{end}"), format!("{file}.{end}.old")));
    match dag.send(&mut client, prepared, &mut made).await {
        Ok(job) => Ok(print_line(format!(
            "Log of the life of the DAG: {log}\n\nSubmitting job(s).\n1 job(s) submitted to cluster {job}."
        ))?),
        Err(failure) => rows::control(&mut client, Action::Cancel, made.into_iter().map(Target::from).collect())
            .await
            .and(Err(failure)),
    }
}

/// `JOB PROGRAM [ARGUMENT...]`, where `$RETURN` becomes how that job has ended.
pub async fn run_post_script(place: Place, words: Vec<OsString>) -> Done {
    let words = as_text(&words);
    let [job, program, arguments @ ..] = &words[..] else { return Err(Failure::Usage("use condor_submit_dag".into())) };
    let query = CompatListingQuery {
        targets: vec![job.parse()?],
        ended_since: Some(Timestamp(0)),
        ..CompatListingQuery::default()
    };
    let code = |row: &rows::Row| {
        row.task().and_then(|task| task.signal.map(|signal| -signal).or(task.exit_code)).unwrap_or(-1002)
    };
    let code = rows::all(&mut quiet_client(&place)?, query)
        .await?
        .iter()
        .map(code)
        .find(|code| *code != 0)
        .unwrap_or(0)
        .to_string();
    let arguments = arguments.iter().map(|word| if word.eq_ignore_ascii_case("$RETURN") { &code } else { word });
    let mut copy = std::fs::File::from(memfd_create(c"script", MemfdFlags::empty()).map_err(std::io::Error::from)?);
    let script =
        mended(program)?.and_then(|work| work.script).map(|script| copy.write_all(&script.text)).transpose()?;
    let path = script.map_or(program.clone(), |()| format!("/proc/self/fd/{}", copy.as_raw_fd()));
    Err(Failure::Refused(format!("cannot run {program}: {}", std::process::Command::new(path).args(arguments).exec())))
}
