//! The statements that a batch runs for every job or task.
//!
//! Taking a statement from the connection's cache and giving it back costs about as much as running a simple one. So a
//! batch takes each of these once, and keeps it to its end.

use rusqlite::{CachedStatement, Connection, Params, ToSql};

use super::Result;

/// Starting a statement costs more than inserting a row, so one statement inserts this many.
const GROUP_ROWS: usize = 16;

/// The statements that insert one row into a table, and a group of rows.
pub(super) struct BulkInsert {
    one: String,
    group: String,
}

impl BulkInsert {
    pub fn new(table: &str, columns: usize) -> Self {
        let row = format!("({})", vec!["?"; columns].join(", "));
        // `OR FAIL` spares SQLite a journal with which to undo half a statement. An error undoes the whole batch anyway.
        let insert = |rows| format!("INSERT OR FAIL INTO {table} VALUES {}", vec![&*row; rows].join(", "));
        Self { one: insert(1), group: insert(GROUP_ROWS) }
    }
}

/// Takes the values of one row.
type RowSink<'a> = &'a mut dyn FnMut(&[&dyn ToSql]) -> rusqlite::Result<()>;

pub(super) struct Statements<'db> {
    pub db: &'db Connection,
    /// A dozen at most. They are told apart by the address of their text.
    taken: Vec<(&'static str, CachedStatement<'db>)>,
}

impl<'db> Statements<'db> {
    pub fn new(db: &'db Connection) -> Self {
        Self { db, taken: Vec::new() }
    }

    pub fn get(&mut self, sql: &'static str) -> Result<&mut CachedStatement<'db>> {
        let place = self.taken.iter().position(|(known, _)| std::ptr::eq(*known, sql)).unwrap_or(self.taken.len());
        if place == self.taken.len() {
            self.taken.push((sql, self.db.prepare_cached(sql)?));
        }
        Ok(&mut self.taken[place].1)
    }

    pub fn execute(&mut self, sql: &'static str, params: impl Params) -> Result<usize> {
        Ok(self.get(sql)?.execute(params)?)
    }

    /// Inserts a row for each item, in order. `to_row` passes the item's values to the function that it is given.
    pub fn insert_all<T>(
        &mut self,
        insert: &'static BulkInsert,
        mut items: impl ExactSizeIterator<Item = T>,
        to_row: impl Fn(T, RowSink) -> rusqlite::Result<()>,
    ) -> Result<()> {
        while items.len() > 0 {
            let (sql, rows) = if items.len() >= GROUP_ROWS { (&insert.group, GROUP_ROWS) } else { (&insert.one, 1) };
            let (statement, mut bound) = (self.get(sql)?, 0);
            let mut bind = |values: &[&dyn ToSql]| {
                values.iter().try_for_each(|value| {
                    bound += 1;
                    statement.raw_bind_parameter(bound, value)
                })
            };
            items.by_ref().take(rows).try_for_each(|item| to_row(item, &mut bind))?;
            statement.raw_execute()?;
        }
        Ok(())
    }
}
