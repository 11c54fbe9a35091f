-- The schema of format 4, the first that was released. Each later format is a migration beside this file.
-- Times are microseconds since the Unix epoch. Sizes are bytes.

-- One row: the last value given out, of each.
CREATE TABLE counters (
    epoch    INTEGER NOT NULL,
    sequence INTEGER NOT NULL,
    job      INTEGER NOT NULL,
    node     INTEGER NOT NULL,
    fence    INTEGER NOT NULL,
    chunk    INTEGER NOT NULL,
    applied  TEXT -- JSON: with several servers, how far their log has been applied
) STRICT;
INSERT INTO counters VALUES (0, 0, 0, 0, 0, 0, NULL);

CREATE TABLE job_records (
    id           INTEGER PRIMARY KEY,
    name         TEXT NOT NULL,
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
    cancelled    INTEGER NOT NULL DEFAULT 0,
    account      TEXT,
    partition    TEXT,
    priority     INTEGER NOT NULL DEFAULT 0,
    gpus         INTEGER NOT NULL DEFAULT 0, -- thousandths
    admin_hold   INTEGER NOT NULL DEFAULT 0,
    output_bytes INTEGER NOT NULL DEFAULT 0
) STRICT;
-- Its NULL entries are the unfinished jobs, in order of id.
CREATE INDEX jobs_by_end ON job_records (finished_at);
CREATE INDEX jobs_by_key ON job_records (user, submit_key) WHERE submit_key IS NOT NULL;
CREATE INDEX running_jobs ON job_records (id) WHERE running > 0;

CREATE TABLE specs (
    job         INTEGER NOT NULL,
    revision    INTEGER NOT NULL,
    environment INTEGER NOT NULL,
    spec        TEXT NOT NULL, -- JSON
    script      INTEGER,
    PRIMARY KEY (job, revision)
) STRICT, WITHOUT ROWID;
CREATE INDEX specs_by_environment ON specs (environment);
CREATE INDEX specs_by_script ON specs (script) WHERE script NOT NULL;

-- Each long script, once. The specs that name it leave its text out.
CREATE TABLE scripts (
    id     INTEGER PRIMARY KEY,
    digest BLOB NOT NULL UNIQUE,
    text   BLOB NOT NULL
) STRICT;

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
    -- Whether they wait for a dependency or a time, or were cancelled because of a dependency:
    dependent    INTEGER NOT NULL DEFAULT 0,
    -- How often they have run out of memory, and been given more:
    enlargements INTEGER NOT NULL DEFAULT 0,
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
    gpus  TEXT, -- JSON: the devices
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
    pins_cpus   INTEGER NOT NULL,
    token_digest   BLOB,
    window         TEXT, -- JSON
    reserved_for   TEXT,
    unprivileged   TEXT,
    facts          TEXT NOT NULL DEFAULT '{}', -- JSON
    confines_gpus  INTEGER NOT NULL DEFAULT 0,
    gpus_used      TEXT NOT NULL DEFAULT '[]', -- JSON: thousandths of each device
    resources_used TEXT NOT NULL DEFAULT '{}' -- JSON
) STRICT;
CREATE INDEX nodes_by_name ON node_records (name);

CREATE TABLE credentials (
    digest     BLOB PRIMARY KEY,
    kind       TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    user       TEXT,
    tasks_only INTEGER NOT NULL DEFAULT 0
) STRICT, WITHOUT ROWID;

-- Jobs whose rows are still to be swept away.
CREATE TABLE pruned (
    job         INTEGER PRIMARY KEY,
    output_only INTEGER NOT NULL
) STRICT;

-- Each user's newest job that was pruned, so that `last` never comes to mean an older one.
CREATE TABLE newest_pruned (
    user TEXT PRIMARY KEY,
    job  INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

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

CREATE TABLE caps (
    user   TEXT PRIMARY KEY,
    limits TEXT NOT NULL -- JSON
) STRICT, WITHOUT ROWID;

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

-- What has happened to jobs and nodes. Only the newest are kept, so the ids have no gaps.
CREATE TABLE events (
    id      INTEGER PRIMARY KEY,
    at      INTEGER NOT NULL,
    kind    TEXT NOT NULL,
    job     INTEGER, -- NULL for a node
    subject TEXT NOT NULL -- the job's user, or the node's name
) STRICT;

CREATE TABLE pools (
    name TEXT PRIMARY KEY,
    pool TEXT NOT NULL -- JSON
) STRICT;
