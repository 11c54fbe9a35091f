-- Captured output that a task printed and the store does not have.
CREATE TABLE output_gaps (
    job        INTEGER NOT NULL,
    task_index INTEGER NOT NULL,
    attempt    INTEGER NOT NULL,
    stream     INTEGER NOT NULL,
    offset     INTEGER NOT NULL,
    length     INTEGER, -- NULL where the attempt was lost, and may have printed more
    PRIMARY KEY (job, task_index, attempt, stream, offset)
) STRICT, WITHOUT ROWID;
INSERT OR IGNORE INTO output_gaps
SELECT job, task_index, attempt, stream, expected, offset - expected
FROM (SELECT job, task_index, attempt, stream, offset,
             lag(offset + length, 1, 0) OVER (PARTITION BY job, stream, task_index, attempt ORDER BY offset) AS expected
      FROM output WHERE step = 0)
WHERE offset > expected;

-- The attempts that their owner should hear of, even if the job succeeds.
CREATE INDEX steps_with_notes ON steps (job, task_index)
WHERE error NOT NULL AND (reason IS NULL OR reason = 'exit' OR reason = 'evicted');

ALTER TABLE job_records ADD COLUMN nodes INTEGER NOT NULL DEFAULT 1;
ALTER TABLE job_records ADD COLUMN time_limit_ms INTEGER;
UPDATE job_records SET (nodes, time_limit_ms) =
    (SELECT coalesce(spec ->> 'nodes', 1), spec ->> 'time_limit_ms' FROM specs
     WHERE job = job_records.id AND revision = job_records.revision);

-- The job's, at the time of the grant.
ALTER TABLE allocations ADD COLUMN time_limit_ms INTEGER;
UPDATE allocations SET time_limit_ms = (SELECT time_limit_ms FROM job_records WHERE id = job)
WHERE job IN (SELECT id FROM job_records WHERE time_limit_ms NOT NULL);
