CREATE TABLE pools (
    name TEXT PRIMARY KEY,
    pool TEXT NOT NULL -- JSON
) STRICT;

-- With several servers: how far their log has been applied, as JSON.
ALTER TABLE counters ADD COLUMN applied TEXT;

-- Each long script, once. The specs that name it leave its text out.
CREATE TABLE scripts (
    id     INTEGER PRIMARY KEY,
    digest BLOB NOT NULL UNIQUE,
    text   BLOB NOT NULL
) STRICT;
ALTER TABLE specs ADD COLUMN script INTEGER;
CREATE INDEX specs_by_script ON specs (script) WHERE script NOT NULL;
