-- Times are microseconds since the Unix epoch. Sizes are bytes.

-- One row: the last value given out, of each.
CREATE TABLE counters (
    epoch    INTEGER NOT NULL,
    sequence INTEGER NOT NULL,
    job      INTEGER NOT NULL,
    node     INTEGER NOT NULL,
    fence    INTEGER NOT NULL,
    chunk    INTEGER NOT NULL
) STRICT;
INSERT INTO counters VALUES (0, 0, 0, 0, 0, 0);

CREATE TABLE job_records (
    id           INTEGER PRIMARY KEY,
    name         TEXT NOT NULL,
    uid          INTEGER NOT NULL,
    user         TEXT NOT NULL,
    submit_key   TEXT,
    nonce        INTEGER NOT NULL,
    avoids       TEXT, -- JSON
    prunings     INTEGER NOT NULL DEFAULT 0, -- of its output
    revision     INTEGER NOT NULL,
    cpus         INTEGER NOT NULL,
    mem          INTEGER NOT NULL,
    state        TEXT NOT NULL,
    submitted_at INTEGER NOT NULL,
    started_at   INTEGER,
    finished_at  INTEGER,
    waiting      INTEGER NOT NULL DEFAULT 0,
    held         INTEGER NOT NULL DEFAULT 0,
    running      INTEGER NOT NULL DEFAULT 0,
    succeeded    INTEGER NOT NULL DEFAULT 0,
    failed       INTEGER NOT NULL DEFAULT 0,
    cancelled    INTEGER NOT NULL DEFAULT 0
) STRICT;
-- Its NULL entries are the unfinished jobs, in order of id.
CREATE INDEX jobs_by_end ON job_records (finished_at);
CREATE UNIQUE INDEX jobs_by_key ON job_records (uid, submit_key) WHERE submit_key IS NOT NULL;

CREATE TABLE specs (
    job         INTEGER NOT NULL,
    revision    INTEGER NOT NULL,
    environment INTEGER NOT NULL,
    spec        TEXT NOT NULL, -- JSON
    PRIMARY KEY (job, revision)
) STRICT, WITHOUT ROWID;
CREATE INDEX specs_by_environment ON specs (environment);

CREATE TABLE environments (
    id        INTEGER PRIMARY KEY,
    digest    BLOB NOT NULL UNIQUE,
    variables BLOB NOT NULL -- NUL-terminated NAME=VALUE entries
) STRICT;

-- The tasks at positions first to first + count - 1 of a job's array all stand like this.
CREATE TABLE task_runs (
    job      INTEGER NOT NULL,
    first    INTEGER NOT NULL,
    count    INTEGER NOT NULL,
    state    TEXT NOT NULL,
    attempts INTEGER NOT NULL,
    failures INTEGER NOT NULL,
    losses   INTEGER NOT NULL,
    -- Set if the node and fence are those of a lapsed grant, to whether it had started:
    lapsed   INTEGER,
    -- Only while a node holds them, or may come back with them:
    node     INTEGER,
    fence    INTEGER,
    ordered  TEXT,
    PRIMARY KEY (job, first)
) STRICT, WITHOUT ROWID;

-- What each attempt under a fence holds: a row for each of its nodes.
CREATE TABLE allocations (
    job   INTEGER NOT NULL,
    fence INTEGER NOT NULL,
    rank  INTEGER NOT NULL,
    node  TEXT NOT NULL,
    cpus  INTEGER NOT NULL,
    mem   INTEGER NOT NULL,
    PRIMARY KEY (job, fence, rank)
) STRICT, WITHOUT ROWID;

-- Step 0 runs the job's command, and its row is the attempt's record.
CREATE TABLE steps (
    job         INTEGER NOT NULL,
    task_index  INTEGER NOT NULL,
    attempt     INTEGER NOT NULL,
    step        INTEGER NOT NULL,
    fence       INTEGER NOT NULL,
    started_at  INTEGER,
    finished_at INTEGER,
    reason      TEXT,
    exit_code   INTEGER,
    signal      INTEGER,
    error       TEXT,
    cpu_micros  INTEGER,
    peak_mem    INTEGER,
    PRIMARY KEY (job, task_index, attempt, step)
) STRICT, WITHOUT ROWID;

-- A chunk's bytes are either in data, or at a position in the file output/JOB/SEGMENT.
CREATE TABLE output (
    id         INTEGER PRIMARY KEY,
    job        INTEGER NOT NULL,
    task_index INTEGER NOT NULL,
    attempt    INTEGER NOT NULL,
    step       INTEGER NOT NULL,
    stream     INTEGER NOT NULL, -- 1 is stdout, 2 is stderr
    offset     INTEGER NOT NULL,
    length     INTEGER NOT NULL,
    segment    INTEGER,
    position   INTEGER,
    data       BLOB,
    UNIQUE (job, stream, task_index, attempt, step, offset)
) STRICT;
CREATE INDEX output_by_arrival ON output (job);

CREATE TABLE node_records (
    id          INTEGER PRIMARY KEY,
    name        TEXT NOT NULL,
    state       TEXT NOT NULL,
    cpus        INTEGER NOT NULL,
    mem         INTEGER NOT NULL,
    cpus_used   INTEGER NOT NULL,
    mem_used    INTEGER NOT NULL,
    stuck_tasks INTEGER NOT NULL,
    gpus        INTEGER NOT NULL,
    resources   TEXT NOT NULL, -- JSON
    labels      TEXT NOT NULL, -- JSON
    simulated   INTEGER NOT NULL,
    key_digest  BLOB NOT NULL,
    instance    INTEGER NOT NULL,
    presence    TEXT NOT NULL,
    since       INTEGER NOT NULL,
    drain       TEXT,
    removed     INTEGER NOT NULL,
    seat        BLOB NOT NULL,
    lease_ms    INTEGER NOT NULL,
    ailment     TEXT,
    bench       TEXT,
    stuck       TEXT NOT NULL, -- JSON
    enforcement TEXT NOT NULL,
    pins_cpus   INTEGER NOT NULL
) STRICT;
CREATE INDEX nodes_by_name ON node_records (name);

CREATE TABLE credentials (
    digest     BLOB PRIMARY KEY,
    kind       TEXT NOT NULL,
    created_at INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

-- Jobs whose rows are still to be swept away.
CREATE TABLE pruned (
    job         INTEGER PRIMARY KEY,
    output_only INTEGER NOT NULL
) STRICT;

-- Each user's newest job that was pruned, so that `last` never comes to mean an older one.
CREATE TABLE newest_pruned (
    uid INTEGER PRIMARY KEY,
    job INTEGER NOT NULL
) STRICT;
