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
    failure TEXT
) STRICT;

-- The files in staged/in that each job needs.
CREATE TABLE staged (
    file TEXT NOT NULL,
    job  INTEGER NOT NULL,
    PRIMARY KEY (file, job)
) STRICT, WITHOUT ROWID;
CREATE INDEX staged_by_job ON staged (job);
