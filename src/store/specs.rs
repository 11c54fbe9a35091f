//! Jobs' specs, and the environments and long scripts that they share.

use rusqlite::{Connection, Row};

use super::Result;
use super::apply::execute;
use super::columns::Json;
use crate::model::ids::{Digest, JobId};
use crate::model::spec::{JobDefinition, JobSpec};
use crate::model::text::OsText;

/// SQLite reads all of a longer spec to compare its key, so one would slow the look-up of its neighbours.
const INLINE_SCRIPT_BYTES: usize = 1024;

/// Keeps the first revision, which a submit key is checked against, and the newest.
pub(super) fn write(db: &Connection, job: &JobDefinition) -> Result<usize> {
    let (mut spec, mut script) = (std::borrow::Cow::Borrowed(&job.spec), None);
    if job.revision > 1 {
        delete_after(db, job.id, 1)?;
    }
    if let Some(OsText(text)) = job.spec.program.script().filter(|text| text.0.len() > INLINE_SCRIPT_BYTES) {
        spec.to_mut().program.set_script(Vec::new());
        let digest = script.insert(Digest::of(text));
        execute(db, "INSERT OR IGNORE INTO scripts (digest, text) VALUES (?, ?)", (*digest, text))?;
    }
    let variables = &job.environment.0.0;
    let environment = Digest::of(variables);
    execute(db, "INSERT OR IGNORE INTO environments (digest, variables) VALUES (?, ?)", (environment, variables))?;
    let sql = "INSERT INTO specs VALUES
        (?, ?, (SELECT id FROM environments WHERE digest = ?), ?, (SELECT id FROM scripts WHERE digest = ?))";
    execute(db, sql, (job.id, job.revision, environment, Json(&*spec), script))
}

pub(super) fn delete(db: &Connection, job: JobId) -> Result<usize> {
    let sql = "DELETE FROM environments WHERE id IN (SELECT environment FROM specs WHERE job = ?1)
               AND NOT EXISTS (SELECT 1 FROM specs WHERE environment = environments.id AND job != ?1)";
    execute(db, sql, [job])?;
    delete_after(db, job, 0)
}

fn delete_after(db: &Connection, job: JobId, revision: u32) -> Result<usize> {
    let sql = "DELETE FROM scripts WHERE id IN (SELECT script FROM specs WHERE job = ?1 AND revision > ?2)
               AND NOT EXISTS (SELECT 1 FROM specs WHERE script = scripts.id AND (job != ?1 OR revision <= ?2))";
    execute(db, sql, (job, revision))?;
    execute(db, "DELETE FROM specs WHERE job = ? AND revision > ?", (job, revision))
}

/// From the first two columns, which are the spec and the text of its script.
pub(super) fn read(row: &Row) -> rusqlite::Result<JobSpec> {
    let Json::<JobSpec>(mut spec) = row.get(0)?;
    if let Some(stored) = row.get(1)? {
        spec.program.set_script(stored);
    }
    Ok(spec)
}
