//! What `scontrol show` prints: lines of `Key=Value`.

use super::VERSION;
use super::rows::Row;
use super::sinfo::{features, gres, state_name};
use super::squeue::MIN_JOB_AGE;
use super::values::{long_span, moment, or_null, size};
use crate::compat::job::CLUSTER_NAME;
use crate::compat::nodes::Group;
use crate::messages::views::NodeView;
use crate::model::limits::TASKS_PER_JOB;
use crate::model::spec::Program;
use crate::model::time::Timestamp;

pub fn job(row: &Row) -> Vec<String> {
    let (job, spec, [uid, gid, group]) = (row.job(), row.spec(), row.owner());
    let (note, time) = (|name| or_null(spec.note(name)), |at| moment(at, "Unknown"));
    let throttle = spec.max_running.map(|most| format!(" ArrayTaskThrottle={most}")).unwrap_or_default();
    let array = spec.is_array().then(|| format!(" ArrayJobId={} ArrayTaskId={}{throttle}", job.id, row.index_text()));
    let is_batch = matches!(spec.program, Program::Script { .. });
    let memory = if spec.note("mem-per-cpu").is_some() { "MinMemoryCPU" } else { "MinMemoryNode" };
    let lines = [
        Some(format!("JobId={}{} JobName={}", row.number(), array.unwrap_or_default(), job.name)),
        Some(format!("UserId={}({uid}) GroupId={group}({gid}) MCS_label=N/A", job.user)),
        Some(format!(
            "Priority={} Nice={} Account={} QOS=normal",
            spec.priority,
            -i64::from(spec.priority),
            or_null(row.account())
        )),
        Some(format!(
            "JobState={} Reason={} Dependency={}",
            row.state(),
            row.reason(),
            or_null(row.dependency().as_deref())
        )),
        Some(format!(
            "Requeue={} Restarts={} BatchFlag={} Reboot=0 ExitCode={}",
            u8::from(spec.rerun),
            row.restarts(),
            u8::from(is_batch),
            row.exit()
        )),
        Some(format!(
            "RunTime={} TimeLimit={} TimeMin=N/A",
            long_span(row.elapsed()),
            row.limit().map_or("UNLIMITED".into(), long_span)
        )),
        Some(format!(
            "SubmitTime={} EligibleTime={}",
            time(Some(job.submitted_at)),
            time(spec.begin.or(Some(job.submitted_at)))
        )),
        Some(format!("StartTime={} EndTime={} Deadline=N/A", time(row.started_at()), time(row.end()))),
        Some(format!("Partition={} AllocNode:Sid={}:0", row.partition(), note("submit-host"))),
        Some(format!("ReqNodeList={} ExcNodeList={}", note("nodelist"), note("exclude"))),
        Some(format!("NodeList={}", row.node_list())),
        row.nodes().first().map(|node| format!("BatchHost={node}")),
        Some(format!(
            "NumNodes={} NumCPUs={} NumTasks={} CPUs/Task={} ReqB:S:C:T=0:0:*:*",
            row.node_count(),
            row.cpus(),
            row.ranks(),
            row.compat().and_then(|compat| compat.cpus_per_rank).unwrap_or(1)
        )),
        Some(format!("TRES={}", row.resources())),
        Some(format!("MinCPUsNode={} {memory}={} MinTmpDiskNode=0", spec.resources.cpus, row.memory())),
        Some(format!("Features={} DelayBoot=00:00:00", note("constraint"))),
        Some(format!(
            "OverSubscribe={} Contiguous=0 Licenses={} Network=(null)",
            if spec.exclusive { "NO" } else { "OK" },
            note("licenses")
        )),
        Some(format!("Command={}", or_null(row.command().as_deref()))),
        Some(format!("WorkDir={}", spec.cwd)),
        spec.note("comment").map(|comment| format!("Comment={comment}")),
        is_batch.then(|| format!("StdErr={}", row.file(&spec.stderr))),
        is_batch.then(|| "StdIn=/dev/null".into()),
        is_batch.then(|| format!("StdOut={}", row.file(&spec.stdout))),
    ];
    lines.into_iter().flatten().collect()
}

fn resources(cpus: u64, mem: u64, gpus: f64) -> String {
    let parts = [
        (cpus > 0).then(|| format!("cpu={cpus}")),
        (mem > 0).then(|| format!("mem={}", size(mem >> 20 << 20))),
        (gpus > 0.0).then(|| format!("gres/gpu={gpus}")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(",")
}

pub fn node(node: &NodeView, partitions: &[&str]) -> Vec<String> {
    let state = match state_name(node) {
        "draining" => "MIXED+DRAIN".into(),
        "drained" => "IDLE+DRAIN".into(),
        "down*" => "DOWN+NOT_RESPONDING".into(),
        other => other.to_uppercase(),
    };
    let (name, cpus) = (&node.name, node.cpus);
    let lines = [
        format!("NodeName={name} Arch={} CoresPerSocket=1", node.facts.arch),
        format!("CPUAlloc={} CPUEfctv={cpus} CPUTot={cpus} CPULoad=N/A", node.cpus_used),
        format!("AvailableFeatures={}", features(node)),
        format!("ActiveFeatures={}", features(node)),
        format!("Gres={}", gres(node)),
        format!("NodeAddr={name} NodeHostName={name} Version={VERSION}"),
        format!("OS=Linux {}", node.facts.kernel),
        format!(
            "RealMemory={} AllocMem={} FreeMem={} Sockets={cpus} Boards=1",
            node.mem >> 20,
            node.mem_used >> 20,
            node.mem.saturating_sub(node.mem_used) >> 20
        ),
        format!("State={state} ThreadsPerCore=1 TmpDisk=0 Weight=1 Owner=N/A MCS_label=N/A"),
        format!("Partitions={}", partitions.join(",")),
        format!("SlurmdStartTime={}", moment(Some(node.since), "")),
        format!("CfgTRES={}", resources(cpus, node.mem, node.gpus.into())),
        format!("AllocTRES={}", resources(node.cpus_used, node.mem_used, node.gpus_used)),
    ];
    lines.into_iter().chain(node.reason.iter().map(|reason| format!("Reason={reason}"))).collect()
}

pub fn partition(group: &Group) -> Vec<String> {
    let (view, nodes) = (&group.partition, group.nodes.len());
    let sum = |read: fn(&NodeView) -> u64| group.nodes.iter().map(|node| read(node)).fold(0, u64::saturating_add);
    let (cpus, time) = (sum(|node| node.cpus), |seconds: Option<f64>, none: &str| {
        seconds.map_or(none.into(), |seconds| long_span(seconds as u64))
    });
    let gpus = Some(sum(|node| node.gpus.into())).filter(|gpus| *gpus > 0).map(|gpus| format!(",gres/gpu={gpus}"));
    vec![
        format!("PartitionName={}", view.name),
        format!(
            "AllowGroups=ALL AllowAccounts={} AllowQos=ALL",
            view.accounts.as_ref().map_or("ALL".into(), |accounts| accounts.join(","))
        ),
        format!("AllocNodes=ALL Default={} QoS=N/A", if view.default { "YES" } else { "NO" }),
        format!(
            "DefaultTime={} DisableRootJobs=NO ExclusiveUser=NO GraceTime=0 Hidden=NO",
            time(view.default_time_seconds, "NONE")
        ),
        format!(
            "MaxNodes=UNLIMITED MaxTime={} MinNodes=0 LLN=NO MaxCPUsPerNode=UNLIMITED",
            time(view.max_time_seconds, "UNLIMITED")
        ),
        format!("Nodes={}", or_null(Some(&group.node_list()))),
        "PriorityJobFactor=1 PriorityTier=1 RootOnly=NO ReqResv=NO OverSubscribe=NO".into(),
        format!("OverTimeLimit=NONE PreemptMode={}", if view.preemptible { "REQUEUE" } else { "OFF" }),
        format!("State=UP TotalCPUs={cpus} TotalNodes={nodes} SelectTypeParameters=NONE"),
        "JobDefaults=(null)".into(),
        format!(
            "DefMemPerNode={} MaxMemPerNode=UNLIMITED",
            view.default_mem.map_or("UNLIMITED".into(), |bytes| (bytes >> 20).to_string())
        ),
        format!(
            "TRES={},node={nodes},billing={cpus}{}",
            resources(cpus, sum(|node| node.mem >> 20 << 20), 0.0),
            gpus.unwrap_or_default()
        ),
    ]
}

/// Those of Slurm's settings that programs ask for, as far as they describe dunlin.
pub fn configuration() -> Vec<String> {
    let settings = [
        ("AccountingStorageType", "accounting_storage/slurmdbd".into()),
        ("ClusterName", CLUSTER_NAME.into()),
        ("DependencyParameters", "kill_invalid_depend".into()),
        ("JobRequeue", "1".into()),
        ("MaxArraySize", TASKS_PER_JOB.to_string()),
        ("MinJobAge", format!("{} sec", MIN_JOB_AGE.as_secs())),
        ("MpiDefault", "pmi2".into()),
        ("SelectType", "select/cons_tres".into()),
        ("SelectTypeParameters", "CR_CPU_MEMORY".into()),
        ("SLURM_VERSION", VERSION.to_owned()),
    ];
    let title = format!("Configuration data as of {}", moment(Some(Timestamp::now()), ""));
    [title].into_iter().chain(settings.map(|(name, value)| format!("{name:23} = {value}"))).collect()
}
