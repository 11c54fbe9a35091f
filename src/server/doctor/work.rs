//! Work that does not get done.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::messages::findings::{Finding, Trouble};
use crate::messages::queue::{QueueQuery, Troubles};
use crate::messages::views::NodeTotals;
use crate::messages::why::WaitReason;
use crate::messages::wire::client::JobFilter;
use crate::model::ids::JobId;
use crate::model::time::Timestamp;
use crate::server::cluster::Cluster;
use crate::server::retention::what_to_prune;
use crate::store::Result;

const MOST_UNFIT_JOBS: usize = 5;
/// Only this many limits on output are reported, since the advice on each reads all jobs.
const MOST_OUTPUT_LIMITS: usize = 5;
const WAITING_FOR: Duration = Duration::from_secs(10);
/// CPUs count as idle if at least their number divided by the first value is idle, at two looks this far apart.
const IDLE: (u64, Duration) = (4, Duration::from_millis(200));

/// Finds the work that does not get done. It finds nothing if the Queue does not answer, which is a finding of its own.
pub async fn examine(cluster: &Cluster) -> Result<Vec<Finding>> {
    let (count, misfits) = cluster
        .queue
        .query_if_quick(|reply| QueueQuery::Misfits { most: MOST_UNFIT_JOBS, reply })
        .await
        .unwrap_or_default();
    let advice =
        "`dunlin why JOB` says what to change with `dunlin edit`; or add a node, raise the limit, or cancel it";
    let unfit = Finding::of(Trouble::UnfitJobs, format!("jobs that can never run: {count}"), misfits, advice)
        .filter(|_| !cluster.pools.awaits_nodes());
    let Troubles { lost_gpus: gpus, memory_left_behind: files, output_limits_reached: outputs } =
        cluster.queue.query_if_quick(|reply| QueueQuery::Troubles { reply }).await.unwrap_or_default();
    let outputs = cluster.readers.read(|store| {
        let advise = |(scope, limit)| Ok(format!("{limit}; {}", what_to_prune(store, &scope)?));
        outputs.into_iter().take(MOST_OUTPUT_LIMITS).map(advise).collect::<Result<Vec<_>>>()
    });
    let findings = [
        unfit,
        Finding::of(
            Trouble::LostGpus,
            "GPUs have fallen off the bus, and are not offered",
            gpus,
            "drain the node, and reset it",
        ),
        Finding::of(
            Trouble::FilesInMemory,
            "files in memory take room that tasks could use",
            files,
            "delete them, or have their owners do so; `ipcs -m` lists shared memory that is no file",
        ),
        Finding::of(
            Trouble::OutputLimit,
            "limits on captured output are reached, so output and tasks wait",
            outputs.await?,
            "prune, or raise the limit with `dunlin limit USER --output SIZE`",
        ),
        empty_partitions(cluster).await,
        idle_cpus(cluster).await?,
    ];
    Ok(findings.into_iter().flatten().collect())
}

/// With a pool, nodes come only while work waits, so an empty partition is no fault.
async fn empty_partitions(cluster: &Cluster) -> Option<Finding> {
    let partitions = cluster
        .queue
        .query_if_quick(|reply| QueueQuery::Partitions { reply })
        .await
        .filter(|_| cluster.pools.all().is_empty())?;
    let empty = partitions.into_iter().filter(|partition| partition.nodes == 0);
    Finding::of(
        Trouble::EmptyPartitions,
        "partitions have no nodes, so their jobs cannot start",
        empty.map(
            |partition| if partition.default { format!("{}, the default", partition.name) } else { partition.name },
        ),
        "compare their `nodes` and `require` with `dunlin nodes`; a name must match whole, with any domain",
    )
}

async fn idle_cpus(cluster: &Cluster) -> Result<Option<Finding>> {
    let idle = |totals: NodeTotals| {
        let idle = totals.cpus.saturating_sub(totals.cpus_used);
        (idle > 0 && idle * IDLE.0 >= totals.cpus).then_some((idle, totals.cpus))
    };
    if idle(cluster.stats.totals().nodes).is_none() {
        return Ok(None);
    }
    let oldest = cluster.readers.read(|store| store.jobs(&JobFilter::default(), None, JobId(0))).await?;
    let waiting =
        oldest.iter().filter(|job| job.tasks.waiting > 0 && Timestamp::now().since(job.submitted_at) >= WAITING_FOR);
    let jobs: Vec<JobId> = waiting.map(|job| job.id).collect();
    let asked = jobs.clone();
    let reasons =
        cluster.queue.query_if_quick(|reply| QueueQuery::WaitReasons { jobs: asked, reply }).await.unwrap_or_default();
    let mut by_reason: BTreeMap<(WaitReason, &str), Vec<JobId>> = BTreeMap::new();
    for (job, reason) in jobs.into_iter().zip(reasons) {
        reason
            .and_then(|reason| Some((reason, obstacle(reason)?)))
            .inspect(|key| by_reason.entry(*key).or_default().push(job));
    }
    let Some(first) = by_reason.values().flatten().min() else { return Ok(None) };
    tokio::time::sleep(IDLE.1).await;
    let Some((idle, all)) = idle(cluster.stats.totals().nodes) else { return Ok(None) };
    let evidence = by_reason.iter().map(|((_, obstacle), jobs)| match jobs[..] {
        [job] => format!("job {job}: {obstacle}"),
        _ => format!("job {} and {} more: {obstacle}", jobs[0], jobs.len() - 1),
    });
    let advice = format!("`dunlin why {first}` says what rules the idle nodes out");
    Ok(Finding::of(Trouble::IdleCpus, format!("{idle} of {all} CPUs are idle while work waits"), evidence, advice))
}

/// Words for why a job waits beside idle CPUs. It is None if the owner asked for the wait, if the wait is about to end,
/// or if another finding covers it.
fn obstacle(reason: WaitReason) -> Option<&'static str> {
    use WaitReason::*;
    match reason {
        Unavailable => Some("the nodes that would do are drained, benched, lost or due for maintenance"),
        Limit | Licence => Some("a limit is reached, or a licence is in use"),
        Reserved => Some("nodes are being emptied for it, and other jobs have no time limits that fit in meanwhile"),
        Resources | Priority => {
            Some("the idle CPUs are on nodes that lack something else, or are kept for another job")
        }
        Held | AdminHold | Dependency | Begin | Open | MaxRunning | NoNode | Preempting | DiskFull | Starting => None,
    }
}
