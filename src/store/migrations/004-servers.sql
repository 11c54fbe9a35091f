CREATE TABLE pools (
    name TEXT PRIMARY KEY,
    pool TEXT NOT NULL -- JSON
) STRICT;

-- With several servers: how far their log has been applied, as JSON.
ALTER TABLE counters ADD COLUMN applied TEXT;
