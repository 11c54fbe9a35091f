//! Jobs in the words of PBS.

use std::collections::{BTreeSet, HashMap};

use super::records::{Attributes, attributes};
use super::{id_of, parse_id};
use crate::cli::error::Failure;
use crate::client::Client;
use crate::compat::job::{CLUSTER_NAME, System};
use crate::compat::rows::{self, Row};
use crate::compat::text::{CALENDAR, clock, local};
use crate::messages::why::WaitReason;
use crate::messages::wire::compat_listing::{CompatListingQuery, Depth};
use crate::model::ids::JobId;
use crate::model::outcome::Reason;
use crate::model::state::State;
use crate::model::target::{Jobs, Target};
use crate::model::time::Timestamp;

/// A job, the whole of an array, or one task of it.
pub struct Listed {
    pub system: System,
    pub row: Row,
}

/// For each id, the part of it that is named and its job, finished or not, if there is one.
pub async fn find(client: &mut Client, ids: &[String]) -> Result<Vec<(Target, Option<Row>)>, Failure> {
    let parse = |id: &String| {
        parse_id(id).ok_or_else(|| {
            Failure::Refused(format!("illegally formed job identifier: {id}; write 12, 12.dunlin or 12[3]"))
        })
    };
    let targets = ids.iter().map(parse).collect::<Result<Vec<_>, _>>()?;
    let query = CompatListingQuery {
        targets: targets.clone(),
        ended_since: Some(Timestamp(0)),
        depth: Depth::Jobs,
        ..CompatListingQuery::default()
    };
    let found = if ids.is_empty() { Vec::new() } else { rows::all(client, query).await? };
    let by_id: HashMap<JobId, Row> = found.into_iter().map(|row| (row.job().id, row)).collect();
    let job_of = |target: &Target| {
        let row = if let Jobs::Ids(id, _) = target.jobs { by_id.get(&id)? } else { return None };
        target
            .tasks
            .as_ref()
            .is_none_or(|tasks| row.spec().array.select(tasks).is_ok_and(|spans| !spans.is_empty()))
            .then(|| row.clone())
    };
    Ok(targets.into_iter().map(|target| (target.clone(), job_of(&target))).collect())
}

/// From the rows of whole jobs. `wholes` are the arrays that get a line of their own, and `parted` whose tasks do.
pub fn arrange(
    system: System,
    rows: Vec<Row>,
    wholes: impl Fn(JobId) -> bool,
    parted: impl Fn(JobId) -> bool,
) -> Vec<Listed> {
    let (mut listed, mut seen) = (Vec::new(), BTreeSet::new());
    for row in rows {
        let id = row.job().id;
        if !row.spec().is_array() || row.indices().is_empty() {
            listed.push(row);
            continue;
        }
        listed.extend((wholes(id) && seen.insert(id)).then(|| row.summary()));
        listed.extend(parted(id).then(|| row.expanded()).into_iter().flatten());
    }
    listed.sort_by_cached_key(|row| (row.job().id, row.index()));
    listed.into_iter().map(|row| Listed { system, row }).collect()
}

impl Listed {
    fn is_whole_array(&self) -> bool {
        self.row.spec().is_array() && self.row.index().is_none()
    }

    pub fn id(&self) -> String {
        id_of(self.row.job().id, self.row.spec().is_array().then(|| self.row.indices()).as_deref())
    }

    pub fn state(&self) -> &'static str {
        let (job, is_pro) = (self.row.job(), self.system == System::PbsPro);
        match (self.row.native_state(), job.reason) {
            (state, _) if state.is_final() && !is_pro => "C",
            (state, _) if state.is_final() && job.finished_at.is_none() => "X",
            (state, _) if state.is_final() => "F",
            (State::Running | State::Waiting, _) if is_pro && self.is_whole_array() && job.started_at.is_some() => "B",
            (State::Running, _) => "R",
            (State::Held, _) | (_, Some(WaitReason::Dependency)) => "H",
            (_, Some(WaitReason::Begin)) => "W",
            _ => "Q",
        }
    }

    pub fn hosts(&self) -> String {
        let cpus = self.row.spec().resources.cpus;
        let on = |node: &String| match self.system {
            _ if cpus == 1 => format!("{node}/0"),
            System::PbsPro => format!("{node}/0*{cpus}"),
            _ => format!("{node}/0-{}", cpus - 1),
        };
        Vec::from_iter(self.row.nodes().iter().map(on)).join("+")
    }

    /// Below zero, the server has ended it.
    fn exit_status(&self) -> Option<i32> {
        let (task, is_pro) = (self.row.task().filter(|task| task.state.is_final())?, self.system == System::PbsPro);
        Some(match task.reason {
            Some(Reason::TimeLimit) => {
                if is_pro {
                    -29
                } else {
                    -11
                }
            }
            Some(Reason::OutOfMemory) => {
                if is_pro {
                    -27
                } else {
                    -10
                }
            }
            _ => task.signal.map(|signal| 256 + signal).or(task.exit_code).unwrap_or(-1),
        })
    }

    pub fn attributes(&self) -> Attributes {
        let (row, job, spec, is_pro) = (&self.row, self.row.job(), self.row.spec(), self.system == System::PbsPro);
        let (time, ended) =
            (|at: Option<Timestamp>| at.map(|at| local(at, CALENDAR)), row.task().filter(|task| task.state.is_final()));
        let (host, flag) = (spec.note("submit-host").unwrap_or(CLUSTER_NAME), |is: bool| {
            Some(if is { "True" } else { "False" }.into())
        });
        let path = |sink| Some(row.file(sink)).filter(|path| !path.is_empty()).map(|path| format!("{host}:{path}"));
        let mut all = attributes([
            ("Job_Name", Some(job.name.clone())),
            ("Job_Owner", Some(format!("{}@{host}", job.user))),
            ("resources_used.cput", ended.map(|_| clock(row.cpu_seconds() as u64))),
            ("resources_used.mem", ended.map(|_| format!("{}kb", row.peak_mem() >> 10))),
            ("resources_used.walltime", row.started_at().map(|_| clock(row.elapsed()))),
            ("job_state", Some(self.state().into())),
            ("queue", Some(row.queue(self.system).into())),
            ("server", Some(CLUSTER_NAME.into())),
            ("Account_Name", row.account().map(Into::into)),
            ("ctime", time(Some(job.submitted_at))),
            ("depend", spec.note("depend").map(Into::into)),
            ("Error_Path", path(&spec.stderr)),
            ("exec_host", Some(self.hosts())),
            ("Execution_Time", time(spec.begin)),
            (
                "Hold_Types",
                Some(
                    if row.native_state() == State::Held {
                        "u"
                    } else if self.state() == "H" {
                        "s"
                    } else {
                        "n"
                    }
                    .into(),
                ),
            ),
            ("Output_Path", path(&spec.stdout)),
            ("Priority", Some(spec.priority.to_string())),
            ("qtime", time(Some(job.submitted_at))),
            ("Rerunable", flag(spec.rerun)),
            ("Resource_List.ncpus", Some(row.cpus().to_string())),
            ("Resource_List.nodect", Some(row.node_count().to_string())),
            ("Resource_List.walltime", row.limit().map(clock)),
        ]);
        let asked =
            spec.compat.iter().flat_map(|compat| &compat.notes).filter(|(name, _)| name.starts_with("Resource_List."));
        all.extend(Vec::from_iter(
            asked
                .filter(|(name, _)| all.iter().all(|(own, _)| own != *name))
                .map(|(name, value)| (name.clone(), value.clone())),
        ));
        let either = |pro, torque| if is_pro { pro } else { torque };
        all.extend(attributes([
            (
                "Variable_List",
                spec.note("submit-dir").map(|folder| format!("PBS_O_WORKDIR={folder},PBS_O_HOST={host}")),
            ),
            ("comment", job.reason.filter(|_| row.task().is_none()).map(|reason| format!("Not Running: {reason}"))),
            (either("stime", "start_time"), time(row.started_at())),
            (either("run_count", "start_count"), row.task().map(|task| task.attempts.to_string())),
            (either("Exit_status", "exit_status"), self.exit_status().map(|status| status.to_string())),
            (either("obittime", "comp_time"), time(row.ended_at())),
            ("array", flag(true).filter(|_| is_pro && self.is_whole_array())),
            (
                either("array_indices_submitted", "job_array_request"),
                self.is_whole_array().then(|| spec.array.to_string()),
            ),
            (
                either("array_index", "job_array_id"),
                row.index().filter(|_| spec.is_array()).map(|index| index.to_string()),
            ),
        ]));
        all
    }
}
