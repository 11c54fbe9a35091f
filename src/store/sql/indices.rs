//! `array_indices(job, first, count)`: a table-valued function with the task indices at those positions of a job's
//! array. It is how the `tasks` view shows tasks that have no row of their own.

#![allow(unsafe_code)]

use std::borrow::Cow;
use std::ffi::{CStr, c_int};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use rusqlite::vtab::{Context, Filters, IndexConstraintOp, IndexInfo, Module, VTab, VTabConnection, VTabCursor};
use rusqlite::{Connection, Error, Result, ffi};

use crate::model::array::Array;
use crate::model::ids::{JobId, Position};
use crate::model::locked;
use crate::store::Reader;

const ARGUMENTS: usize = 3;
/// Marks, in the plan's text, what each argument after those three bounds.
const EQUAL: char = '=';
const ABOVE: char = '>';
const BELOW: char = '<';

/// Arrays never change, so they can be read outside the query's own snapshot.
pub fn register(connection: &Connection, specs: Reader) -> Result<()> {
    const MODULE: Module<Table> = Module::eponymous_only_module();
    connection.create_module(c"array_indices", &MODULE, Some(Arc::new(Mutex::new(specs))))
}

#[repr(C)]
struct Table {
    base: ffi::sqlite3_vtab,
    specs: Arc<Mutex<Reader>>,
}

#[repr(C)]
struct Cursor<'a> {
    base: ffi::sqlite3_vtab_cursor,
    specs: &'a Mutex<Reader>,
    job: Option<(JobId, Array)>,
    /// SQLite may read them back, to check them again.
    arguments: [i64; ARGUMENTS],
    positions: Range<Position>,
}

// SAFETY: the pointers in `base` belong to SQLite, which uses a connection from one thread at a time.
unsafe impl Send for Table {}

// SAFETY: it is `repr(C)`, and begins with SQLite's own structure.
unsafe impl VTab for Table {
    type Aux = Arc<Mutex<Reader>>;
    type Cursor<'a> = Cursor<'a>;

    fn connect(
        _: &mut VTabConnection,
        specs: Option<&Self::Aux>,
        _: &str,
        _: &str,
        _: &str,
        _: &[&str],
    ) -> Result<(Cow<'static, CStr>, Self)> {
        let table = Self { base: ffi::sqlite3_vtab::default(), specs: specs.cloned().ok_or(Error::InvalidQuery)? };
        Ok((c"CREATE TABLE x(task_index INTEGER, job HIDDEN, first HIDDEN, count HIDDEN)".into(), table))
    }

    /// Passes bounds on the index down, so that one task of a huge array is found at once. SQLite checks them again.
    fn best_index(&self, info: &mut IndexInfo) -> Result<bool> {
        use IndexConstraintOp::*;
        let (mut given, mut bounds) = ([false; ARGUMENTS], String::new());
        for (constraint, mut usage) in info.constraints_and_usages().filter(|(constraint, _)| constraint.is_usable()) {
            let bound = match (constraint.column(), constraint.operator()) {
                (column @ 1.., SQLITE_INDEX_CONSTRAINT_EQ)
                    if !std::mem::replace(&mut given[column as usize - 1], true) =>
                {
                    usage.set_argv_index(column);
                    usage.set_omit(true);
                    continue;
                }
                (0, SQLITE_INDEX_CONSTRAINT_EQ) => EQUAL,
                (0, SQLITE_INDEX_CONSTRAINT_GT | SQLITE_INDEX_CONSTRAINT_GE) => ABOVE,
                (0, SQLITE_INDEX_CONSTRAINT_LT | SQLITE_INDEX_CONSTRAINT_LE) => BELOW,
                _ => continue,
            };
            bounds.push(bound);
            usage.set_argv_index((ARGUMENTS + bounds.len()) as c_int);
        }
        let rows = if bounds.contains(EQUAL) { 1 } else { 1000 / (1 + bounds.len() as i64) };
        info.set_estimated_rows(rows);
        info.set_estimated_cost(rows as f64);
        info.set_idx_str(&bounds)?;
        Ok(!given.contains(&false))
    }

    fn open(&self) -> Result<Cursor<'_>> {
        Ok(Cursor {
            base: ffi::sqlite3_vtab_cursor::default(),
            specs: &self.specs,
            job: None,
            arguments: [0; ARGUMENTS],
            positions: 0..0,
        })
    }
}

// SAFETY: it is `repr(C)`, and begins with SQLite's own structure.
unsafe impl VTabCursor for Cursor<'_> {
    fn filter(&mut self, _: c_int, bounds: Option<&CStr>, arguments: &Filters<'_>) -> Result<()> {
        let (job, first, count): (JobId, u32, u32) = (arguments.get(0)?, arguments.get(1)?, arguments.get(2)?);
        if self.job.as_ref().is_none_or(|(known, _)| *known != job) {
            let spec = locked(self.specs).spec(job);
            self.job = spec.map_err(|error| Error::ModuleError(error.to_string()))?.map(|spec| (job, spec.array));
        }
        self.arguments = [job.0 as i64, first.into(), count.into()];
        let (mut low, mut high) = (0, i64::from(u32::MAX));
        for (bound, value) in bounds.unwrap_or_default().to_bytes().iter().zip(arguments.iter().skip(ARGUMENTS)) {
            let number = value
                .as_f64()
                .ok()
                .or_else(|| value.as_str().ok()?.parse().ok().filter(|number: &f64| number.is_finite()));
            let Some(value) = value.as_i64().ok().or(number.map(|number| number.floor() as i64)) else { continue };
            low = if *bound == BELOW as u8 { low } else { low.max(value) };
            high = if *bound == ABOVE as u8 { high } else { high.min(value) };
        }
        let array = self.job.as_ref().filter(|_| low <= high);
        let bounded = array.map_or(0..0, |(_, array)| array.positions_between(low as u32, high as u32));
        self.positions = bounded.start.max(first)..bounded.end.min(first.saturating_add(count));
        Ok(())
    }

    fn next(&mut self) -> Result<()> {
        self.positions.start += 1;
        Ok(())
    }

    fn eof(&self) -> bool {
        self.positions.is_empty()
    }

    fn column(&self, context: &mut Context, column: c_int) -> Result<()> {
        match column as usize {
            0 => context.set_result(self.job.as_ref().map(|(_, array)| array.index_at(self.positions.start))),
            hidden => context.set_result(self.arguments[hidden - 1]),
        }
    }

    fn rowid(&self) -> Result<i64> {
        Ok(self.positions.start.into())
    }
}
