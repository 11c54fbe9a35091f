-- What `dunlin sql` shows. These are temporary views, so they can change without a migration. docs/sql.md documents them.
-- viewer() is NULL for an admin.

CREATE TEMP VIEW jobs AS
SELECT id, name, user, state,
       rfc3339(submitted_at) AS submitted_at, rfc3339(started_at) AS started_at, rfc3339(finished_at) AS finished_at,
       cpus, mem, gpus / 1000.0 AS gpus, account, partition, priority, output_bytes,
       waiting + held + running + succeeded + failed + cancelled AS tasks,
       waiting, held, running, succeeded, failed, cancelled, nodes, time_limit_ms / 1e3 AS time_limit_seconds
FROM job_records
WHERE finished_at IS NULL OR user = coalesce(viewer(), user);

-- A row for each position of each run, joined to its latest attempt. A task that waits shows none.
CREATE TEMP VIEW tasks AS
SELECT j.id AS job_id, i.task_index, r.state, j.user, a.node,
       coalesce(s.attempt, r.attempts) AS attempts,
       s.exit_code, s.signal, iif(r.state = 'cancelled', iif(r.dependent, 'dependency', 'cancelled'), s.reason) AS reason, s.error,
       rfc3339(s.started_at) AS started_at, rfc3339(s.finished_at) AS finished_at,
       (s.finished_at - s.started_at) / 1e6 AS seconds,
       coalesce(a.cpus, j.cpus) AS cpus, coalesce(a.mem, j.mem) AS mem, s.cpu_micros / 1e6 AS cpu_seconds, s.peak_mem,
       iif(a.job IS NULL, j.gpus / 1000.0, gpus_held(a.gpus, j.gpus)) AS gpus, j.account, j.partition,
       j.nodes, iif(a.job IS NULL, j.time_limit_ms, a.time_limit_ms) / 1e3 AS time_limit_seconds
FROM job_records j
CROSS JOIN task_runs r ON r.job = j.id
CROSS JOIN array_indices(r.job, r.first, r.count) i
LEFT JOIN steps s ON r.state NOT IN ('waiting', 'held') AND s.job = j.id AND s.task_index = i.task_index AND s.step = 0
    AND s.attempt = iif(r.state = 'succeeded',
                        (SELECT max(attempt) FROM steps WHERE job = j.id AND task_index = i.task_index), r.attempts)
LEFT JOIN allocations a ON a.job = j.id AND a.fence = s.fence AND a.rank = 0
WHERE j.user = coalesce(viewer(), j.user);

CREATE TEMP VIEW attempts AS
SELECT j.id AS job_id, s.task_index, s.attempt,
       CASE WHEN s.finished_at IS NULL THEN 'running' WHEN s.reason IS NULL THEN 'succeeded'
            WHEN s.reason = 'cancelled' THEN 'cancelled' ELSE 'failed' END AS state,
       j.user, a.node, s.exit_code, s.signal, s.reason, s.error,
       rfc3339(s.started_at) AS started_at, rfc3339(s.finished_at) AS finished_at,
       (s.finished_at - s.started_at) / 1e6 AS seconds,
       a.cpus, a.mem, s.cpu_micros / 1e6 AS cpu_seconds, s.peak_mem, gpus_held(a.gpus, j.gpus) AS gpus, j.account, j.partition,
       j.nodes, a.time_limit_ms / 1e3 AS time_limit_seconds,
       (SELECT sum(cpus) FROM allocations WHERE job = j.id AND fence = s.fence) AS total_cpus,
       (SELECT sum(mem) FROM allocations WHERE job = j.id AND fence = s.fence) AS total_mem,
       (SELECT sum(gpus_held(gpus, j.gpus)) FROM allocations WHERE job = j.id AND fence = s.fence) AS total_gpus
FROM job_records j
CROSS JOIN steps s ON s.job = j.id AND s.step = 0
LEFT JOIN allocations a ON a.job = j.id AND a.fence = s.fence AND a.rank = 0
WHERE j.user = coalesce(viewer(), j.user);

CREATE TEMP VIEW nodes AS
SELECT name, state, drain AS drain_reason, cpus, cpus_used, mem, mem_used, gpus, resources, labels, stuck_tasks, simulated,
       rfc3339(since) AS since, reserved_for
FROM node_records
WHERE NOT removed;
