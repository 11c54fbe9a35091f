-- Users are known by name, which means the same on every host.
CREATE TABLE newest_pruned_by_name (
    user TEXT PRIMARY KEY,
    job  INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
INSERT INTO newest_pruned_by_name
SELECT user, max(job) FROM newest_pruned JOIN (SELECT DISTINCT uid, user FROM job_records) USING (uid) GROUP BY user;
DROP TABLE newest_pruned;
ALTER TABLE newest_pruned_by_name RENAME TO newest_pruned;

DROP INDEX jobs_by_key;
ALTER TABLE job_records DROP COLUMN uid;
CREATE INDEX jobs_by_key ON job_records (user, submit_key) WHERE submit_key IS NOT NULL;

ALTER TABLE job_records ADD COLUMN account TEXT;
ALTER TABLE job_records ADD COLUMN partition TEXT;
ALTER TABLE job_records ADD COLUMN priority INTEGER NOT NULL DEFAULT 0;
ALTER TABLE job_records ADD COLUMN gpus INTEGER NOT NULL DEFAULT 0; -- thousandths
ALTER TABLE job_records ADD COLUMN admin_hold INTEGER NOT NULL DEFAULT 0;
ALTER TABLE job_records ADD COLUMN output_bytes INTEGER NOT NULL DEFAULT 0;
UPDATE job_records SET output_bytes = (SELECT coalesce(sum(length), 0) FROM output WHERE job = job_records.id)
WHERE id NOT IN (SELECT job FROM pruned);

ALTER TABLE allocations ADD COLUMN gpus TEXT; -- JSON: the devices

ALTER TABLE node_records ADD COLUMN token_digest BLOB;
ALTER TABLE node_records ADD COLUMN window TEXT; -- JSON
ALTER TABLE node_records ADD COLUMN reserved_for TEXT;
ALTER TABLE node_records ADD COLUMN unprivileged TEXT;
ALTER TABLE node_records ADD COLUMN facts TEXT NOT NULL DEFAULT '{}'; -- JSON
ALTER TABLE node_records ADD COLUMN confines_gpus INTEGER NOT NULL DEFAULT 0;
ALTER TABLE node_records ADD COLUMN gpus_used TEXT NOT NULL DEFAULT '[]'; -- JSON: thousandths of each device
ALTER TABLE node_records ADD COLUMN resources_used TEXT NOT NULL DEFAULT '{}'; -- JSON

ALTER TABLE credentials ADD COLUMN user TEXT;
ALTER TABLE credentials ADD COLUMN tasks_only INTEGER NOT NULL DEFAULT 0;

-- In the next three, '' stands for no account, user or partition.

-- What ended attempts used, within each hour since the epoch. Pruning leaves it.
CREATE TABLE usage (
    hour        INTEGER NOT NULL,
    user        TEXT NOT NULL,
    account     TEXT NOT NULL,
    first_at    INTEGER NOT NULL,
    last_at     INTEGER NOT NULL,
    attempts    INTEGER NOT NULL,
    cpu_seconds REAL NOT NULL,
    mem_seconds REAL NOT NULL,
    gpu_seconds REAL NOT NULL,
    PRIMARY KEY (hour, user, account)
) STRICT, WITHOUT ROWID;
INSERT INTO usage
SELECT s.finished_at / 3600000000 AS hour, j.user, '', min(s.started_at), max(s.finished_at), count(*),
    total(a.cpus * max(0, s.finished_at - s.started_at) / 1e6), total(a.mem * (max(0, s.finished_at - s.started_at) / 1e6)), 0
FROM job_records j JOIN steps s ON s.job = j.id JOIN allocations a ON a.job = j.id AND a.fence = s.fence
WHERE s.started_at NOT NULL AND s.finished_at NOT NULL GROUP BY hour, j.user;

-- Fair share's decayed usage, as it stood at a time.
CREATE TABLE balances (
    account     TEXT NOT NULL,
    user        TEXT NOT NULL,
    at          INTEGER NOT NULL,
    cpu_seconds REAL NOT NULL,
    mem_seconds REAL NOT NULL,
    gpu_seconds REAL NOT NULL,
    PRIMARY KEY (account, user)
) STRICT, WITHOUT ROWID;

-- The sums of job_records.output_bytes.
CREATE TABLE output_totals (
    user      TEXT NOT NULL,
    account   TEXT NOT NULL,
    partition TEXT NOT NULL,
    bytes     INTEGER NOT NULL,
    PRIMARY KEY (user, account, partition)
) STRICT, WITHOUT ROWID;
INSERT INTO output_totals SELECT user, '', '', sum(output_bytes) FROM job_records GROUP BY user;

CREATE TABLE caps (
    user   TEXT PRIMARY KEY,
    limits TEXT NOT NULL -- JSON
) STRICT, WITHOUT ROWID;

-- Whether they wait for a dependency or a time, or were cancelled because of a dependency.
ALTER TABLE task_runs ADD COLUMN dependent INTEGER NOT NULL DEFAULT 0;

-- An index over what the specs say.
CREATE TABLE dependencies (
    parent INTEGER NOT NULL,
    job    INTEGER NOT NULL,
    PRIMARY KEY (parent, job)
) STRICT, WITHOUT ROWID;
CREATE INDEX dependencies_by_job ON dependencies (job);

-- Each user's newest flow of each name. Its jobs have the ids from first to last.
CREATE TABLE flows (
    first INTEGER PRIMARY KEY,
    last  INTEGER NOT NULL,
    user  TEXT NOT NULL,
    name  TEXT NOT NULL,
    UNIQUE (user, name)
) STRICT;

CREATE TABLE sweeps (
    id  INTEGER PRIMARY KEY,
    job INTEGER -- NULL while its rows arrive, and once they are to be deleted
) STRICT;
CREATE INDEX sweeps_by_job ON sweeps (job);

CREATE TABLE sweep_rows (
    sweep  INTEGER NOT NULL,
    number INTEGER NOT NULL,
    cells  BLOB NOT NULL, -- each followed by a NUL
    PRIMARY KEY (sweep, number)
) STRICT, WITHOUT ROWID;

-- How often these tasks have run out of memory, and been given more.
ALTER TABLE task_runs ADD COLUMN enlargements INTEGER NOT NULL DEFAULT 0;

-- Attempts with several nodes, until the last of them has given the attempt up.
CREATE TABLE crews (
    job   INTEGER NOT NULL,
    fence INTEGER NOT NULL,
    crew  TEXT NOT NULL, -- JSON
    PRIMARY KEY (job, fence)
) STRICT, WITHOUT ROWID;

-- Jobs whose --on-end command is due, or has failed.
CREATE TABLE notices (
    job     INTEGER PRIMARY KEY,
    ended   INTEGER NOT NULL, -- which of its ends
    failure TEXT
) STRICT;

-- The files in staged/in that each job needs.
CREATE TABLE staged (
    file TEXT NOT NULL,
    job  INTEGER NOT NULL,
    PRIMARY KEY (file, job)
) STRICT, WITHOUT ROWID;
CREATE INDEX staged_by_job ON staged (job);
