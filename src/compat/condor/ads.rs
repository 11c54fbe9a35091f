//! A task as a job's ClassAd.

use std::cell::OnceCell;
use std::collections::BTreeSet;

use super::words;
use crate::compat::job::classad::{Ad, Expr};
use crate::compat::job::task_override::{JOB_MARK, TaskOverride};
use crate::compat::rows::Row;
use crate::messages::views::TaskView;
use crate::model::outcome::Reason;
use crate::model::state::State;
use crate::model::time::Timestamp;

/// What HTCondor calls a job.
pub struct Proc {
    pub row: Row,
    task_override: OnceCell<TaskOverride>,
}

impl From<Row> for Proc {
    fn from(row: Row) -> Self {
        Self { row, task_override: OnceCell::new() }
    }
}

impl Proc {
    /// For a job that came another way, as much as fits.
    pub fn task_override(&self) -> &TaskOverride {
        let (row, spec) = (&self.row, self.row.spec());
        self.task_override.get_or_init(|| {
            let own = spec.task_override(
                row.job().id,
                row.task().map_or(1, |task| task.attempts),
                row.task().and_then(|task| task.item.as_deref()).map(str::as_bytes),
            );
            own.ok().flatten().unwrap_or_else(|| TaskOverride {
                program: row.command().filter(|command| !command.is_empty()).unwrap_or_else(|| row.name_as_word()),
                folder: spec.cwd.to_string(),
                streams: [String::new(), row.file(&spec.stdout), row.file(&spec.stderr)],
                ..TaskOverride::default()
            })
        })
    }

    /// 1 is idle, 2 running, 3 removed, 4 completed and 5 held. An exit code is no failure here.
    pub fn status(&self) -> usize {
        match (self.row.native_state(), self.row.task().and_then(|task| task.reason)) {
            (State::Waiting, _) => 1,
            (State::Running, _) => 2,
            (State::Held, _) => 5,
            (State::Succeeded, _) | (State::Failed, Some(Reason::Exit | Reason::Signal)) => 4,
            _ => 3,
        }
    }

    pub fn id(&self) -> String {
        format!("{}.{}", self.row.job().id, self.row.indices())
    }

    pub fn batch_name(&self) -> Option<String> {
        let (spec, is_own) = (self.row.spec(), self.row.compat().is_some_and(|compat| compat.task_override.is_some()));
        let noted = spec.note("batch").map(|name| name.replace(JOB_MARK, &self.row.job().id.to_string()));
        noted.or((!is_own).then(|| self.row.job().name.clone()))
    }

    /// With None, all of its attributes. Otherwise at least those, which are in lower case.
    pub fn ad(&self, wanted: Option<&BTreeSet<String>>) -> Ad {
        let own = |name: &String| ATTRIBUTES.iter().find(|(own, _)| own.eq_ignore_ascii_case(name));
        let (mut ad, known) =
            (Ad::default(), wanted.and_then(|names| names.iter().map(own).collect::<Option<Vec<_>>>()));
        for (name, text) in
            self.task_override_if(known.is_none()).iter().flat_map(|task_override| &task_override.attributes)
        {
            text.parse::<Expr>().into_iter().for_each(|expression| ad.set(name, expression));
        }
        for (name, read) in known.unwrap_or_else(|| ATTRIBUTES.iter().collect()) {
            read(self).into_iter().for_each(|value| ad.set(name, value));
        }
        ad
    }

    fn task_override_if(&self, is_needed: bool) -> Option<&TaskOverride> {
        is_needed.then(|| self.task_override())
    }

    fn stream(&self, at: usize) -> Option<Expr> {
        let TaskOverride { folder, streams, .. } = self.task_override();
        let path = streams[at].strip_prefix(&format!("{folder}/")).unwrap_or(&streams[at]);
        Some(if path.is_empty() { "/dev/null" } else { path }.into())
    }

    fn ended(&self) -> Option<&TaskView> {
        self.row.task().filter(|_| self.status() == 4)
    }
}

fn second(time: Option<Timestamp>) -> Option<Expr> {
    time.map(|time| time.to_jiff().as_second().into())
}

fn number(number: impl Into<i64>) -> Option<Expr> {
    Some(number.into().into())
}

/// Whether tasks that stand alike, and have no rows, agree in all of these.
pub fn are_common(names: &BTreeSet<String>) -> bool {
    names.iter().all(|name| {
        !["procid", "globaljobid"].contains(&name.as_str())
            && ATTRIBUTES.iter().any(|(own, _)| own.eq_ignore_ascii_case(name))
    })
}

type Attribute = (&'static str, fn(&Proc) -> Option<Expr>);

static ATTRIBUTES: &[Attribute] = &[
    ("AcctGroup", |proc| proc.row.account().map(Into::into)),
    ("Args", |proc| Some(proc.task_override().args.join(" ").into())),
    ("Arguments", |proc| Some(words::joined(&proc.task_override().args).into())),
    ("ClusterId", |proc| Some(proc.row.job().id.0.into())),
    ("Cmd", |proc| Some(proc.task_override().program.as_str().into())),
    ("CompletionDate", |proc| second(proc.row.ended_at().filter(|_| proc.status() == 4))),
    ("CurrentTime", |_| second(Some(Timestamp::now()))),
    ("DAGNodeName", |proc| proc.row.spec().note("node").map(Into::into)),
    ("EnteredCurrentStatus", |proc| {
        second(proc.row.ended_at().or(proc.row.started_at()).or(Some(proc.row.job().submitted_at)))
    }),
    ("Environment", |proc| Some(words::joined(&proc.task_override().env).into())),
    ("Err", |proc| proc.stream(2)),
    ("ExitBySignal", |proc| Some(proc.ended().is_some_and(|task| task.signal.is_some()).into())),
    ("ExitCode", |proc| number(proc.ended()?.exit_code?)),
    ("ExitSignal", |proc| number(proc.ended()?.signal?)),
    ("GlobalJobId", |proc| {
        Some(format!("dunlin#{}#{}", proc.id(), proc.row.job().submitted_at.to_jiff().as_second()).into())
    }),
    ("HoldReason", |proc| (proc.status() == 5).then(|| "via condor_hold".into())),
    ("HoldReasonCode", |proc| number(1).filter(|_| proc.status() == 5)),
    ("In", |proc| proc.stream(0)),
    ("Iwd", |proc| Some(proc.task_override().folder.as_str().into())),
    ("JobBatchName", |proc| proc.batch_name().map(Into::into)),
    ("JobCurrentStartDate", |proc| second(proc.row.started_at())),
    ("JobPrio", |proc| number(proc.row.spec().priority)),
    ("JobStartDate", |proc| second(proc.row.started_at())),
    ("JobStatus", |proc| number(proc.status() as u8)),
    ("JobUniverse", |_| number(5)),
    ("LastRemoteHost", |proc| {
        Some(format!("slot1@{}", proc.row.nodes().first().filter(|_| proc.status() != 2)?).into())
    }),
    ("MemoryUsage", |proc| proc.ended().map(|_| proc.row.peak_mem().div_ceil(1 << 20).into())),
    ("MyType", |_| Some("Job".into())),
    ("NumJobStarts", |proc| number(proc.row.task().map_or(0, |task| task.attempts))),
    ("Out", |proc| proc.stream(1)),
    ("Owner", |proc| Some(proc.row.job().user.as_str().into())),
    ("ProcId", |proc| number(proc.row.index()?)),
    ("QDate", |proc| second(Some(proc.row.job().submitted_at))),
    ("RemoteHost", |proc| Some(format!("slot1@{}", proc.row.nodes().first().filter(|_| proc.status() == 2)?).into())),
    ("RemoteUserCpu", |proc| Some(proc.row.cpu_seconds().into())),
    ("RemoteWallClockTime", |proc| Some((proc.row.elapsed() as f64).into())),
    ("RemoveReason", |proc| {
        let cause = |task: &TaskView| task.error.clone().or(task.reason.map(|reason| reason.to_string()));
        (proc.status() == 3).then(|| proc.row.task().and_then(cause).unwrap_or("cancelled".into()).into())
    }),
    ("RequestCpus", |proc| Some(proc.row.spec().resources.cpus.into())),
    ("RequestGPUs", |proc| {
        number(libm::ceil(proc.row.spec().gpus.count()) as u32).filter(|_| proc.row.spec().gpus.0 > 0)
    }),
    ("RequestMemory", |proc| Some((proc.row.spec().resources.mem >> 20).into())),
    ("Requirements", |proc| proc.row.spec().note("requirements").unwrap_or("true").parse().ok()),
    ("TotalSubmitProcs", |proc| Some(proc.row.job().tasks.total.into())),
    ("TransferInput", |proc| {
        Some(Vec::from_iter(proc.task_override().inputs.iter().map(|(source, _)| source.as_str())).join(","))
            .filter(|list| !list.is_empty())
            .map(Into::into)
    }),
    ("UserLog", |proc| proc.task_override().logs.first().map(|path| path.as_str().into())),
];
