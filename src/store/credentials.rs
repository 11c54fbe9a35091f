//! Reading what is known of tokens.

use rusqlite::Row;

use super::{Reader, Result};
use crate::messages::wire::hello::Credential;
use crate::model::ids::Digest;

impl Reader {
    pub fn credential(&self, digest: Digest) -> Result<Option<Credential>> {
        self.first("SELECT kind, user, tasks_only, created_at FROM credentials WHERE digest = ?", [digest], credential)
    }

    /// The oldest first, each with how many nodes last joined with it.
    pub fn credentials(&self) -> Result<Vec<(Digest, Credential, u64)>> {
        let sql = "SELECT kind, user, tasks_only, created_at, digest, coalesce(nodes, 0) FROM credentials
            LEFT JOIN (SELECT token_digest, count(*) AS nodes FROM node_records WHERE NOT removed GROUP BY token_digest)
            ON token_digest = digest ORDER BY created_at";
        self.all(sql, [], |row| Ok((row.get(4)?, credential(row)?, row.get(5)?)))
    }
}

fn credential(row: &Row) -> rusqlite::Result<Credential> {
    let (kind, user, tasks_only, created_at) = row.try_into()?;
    Ok(Credential { kind, user, tasks_only, created_at })
}
