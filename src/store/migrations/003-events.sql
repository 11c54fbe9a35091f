-- What has happened to jobs and nodes. Only the newest are kept, so the ids have no gaps.
CREATE TABLE events (
    id      INTEGER PRIMARY KEY,
    at      INTEGER NOT NULL,
    kind    TEXT NOT NULL,
    job     INTEGER, -- NULL for a node
    subject TEXT NOT NULL -- the job's user, or the node's name
) STRICT;

CREATE INDEX running_jobs ON job_records (id) WHERE running > 0;
