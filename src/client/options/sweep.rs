//! `--each-line` and `--each-row`.

use std::borrow::Cow;
use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::job::{JobOptions, Memory};
use super::values::Uses;
use super::variables::mentions;
use super::{SubmitContext, placeholders};
use crate::client::table::Table;
use crate::model::array::Array;
use crate::model::ids::{Digest, JobId};
use crate::model::memory::RowMemory;
use crate::model::spec::{JobSpec, Sink};
use crate::model::sweep::{StoredRows, Sweep, placeholders};
use crate::model::text::OsText;
use crate::model::units::parse_size;
use crate::model::{Invalid, invalid};

pub enum Source<'a> {
    Lines(&'a Path),
    Rows(&'a Path),
    Given(&'a Table),
}

/// Makes a sweep of the job, and returns its rows.
pub fn apply(
    spec: &mut JobSpec,
    source: Source,
    options: &JobOptions,
    context: &SubmitContext,
) -> Result<Vec<OsText>, Invalid> {
    let cwd = options.cwd.as_ref().map(OsText::from);
    let mem = if let Some(Memory::Pattern(pattern)) = &options.mem { Some(OsText::from(pattern)) } else { None };
    let file = match source {
        Source::Lines(path) | Source::Rows(path) if path != "-" => std::path::absolute(path).ok(),
        _ => None,
    };
    let table = match source {
        Source::Given(table) => Cow::Borrowed(table),
        Source::Lines(path) => Cow::Owned(Table::of_lines(path)?),
        Source::Rows(path) => Cow::Owned(Table::of_rows(path, &wanted_columns(spec, cwd.iter().chain(&mem)))?),
    };
    table.notes.iter().for_each(|note| context.note(note.clone()));
    let rows = &table.rows;
    let array = options.array.clone().map_or_else(|| format!("1-{}", rows.len()).parse(), Ok)?;
    if array.index_at(0) == 0 || array.index_at(array.count() - 1) as usize > rows.len() {
        invalid!("--array selects among the rows, which count from 1 to {}", rows.len());
    }
    let mut sweep = Sweep {
        columns: table.columns.clone(),
        digest: Digest::of(&rows.iter().flat_map(|row| &row.0).copied().collect::<Vec<u8>>()),
        source: file.map(Into::into),
        cwd,
        own_files: [false; 2],
        own_results: Vec::new(),
        stored: StoredRows::default(),
    };
    (spec.array, spec.sweep) = (array.clone(), Some(sweep.clone()));
    sweep.check_size(spec)?;
    let uses = Uses::of(spec, &sweep);
    let uses_values = !uses.is_empty() || mem.is_some();
    if !options.keep_braces {
        placeholders::check(spec, uses_values)?;
    }
    if let Some(warning) = uses.check_variables(&sweep)? {
        context.note(warning);
    } else if !uses_values && !sweep.columns.is_empty() {
        let columns = sweep.describe_columns();
        context.note(format!(
            "warning: the command names none of the columns ({columns}); tasks get them only as DUNLIN_COL_<name>"
        ));
    }
    uses.check(&table, rows, array.all().map(|at| array.index_at(at)))?;
    sweep.cwd = sweep.cwd.take().filter(|cwd| sweep.used_in(&cwd.0).is_some());
    let files = [&spec.stdout, &spec.stderr].map(Sink::path);
    if sweep.cwd.is_some() && spec.is_staged() {
        invalid!("with staging a task runs in its scratch folder, so --cwd cannot come from its row");
    }
    // Rows that are added later may clash.
    let verdict = |path| if spec.is_open() { Err(None) } else { is_one_each(&sweep, path, &array, rows) };
    let own_results = spec.stage_out.iter().filter(|path| verdict(path).is_ok()).cloned().collect();
    let varies = |path: &OsText| sweep.used_in(&path.0).is_some() || !path.0.starts_with(b"/");
    let verdicts = files.map(|path| path.map_or(Err(None), verdict));
    for (path, verdict) in files.into_iter().zip(verdicts).filter(|_| !spec.is_staged() && !spec.appends) {
        match (path, verdict) {
            // No file could then be emptied, and each would keep what earlier jobs wrote.
            (Some(path), Err(Some((one, other)))) if varies(path) && !placeholders(&path.0).contains(&"job".into()) => {
                invalid!(
                    "rows {one} and {other} would share a file by {path}; put {{task}} in its name, or pass --append"
                )
            }
            (Some(path), Err(Some((one, other)))) => {
                context.note(format!("note: rows {one} and {other} share a file, so all tasks append to {path}"))
            }
            _ => {}
        }
    }
    sweep.own_files = verdicts.map(|verdict| verdict.is_ok());
    sweep.own_results = own_results;
    if let Some(pattern) = &mem {
        let memory = memory_of_rows(&sweep, pattern, &array, rows)?;
        (spec.resources.mem, spec.row_mem) = (memory.largest(), Some(Arc::new(memory)));
    }
    if sweep.cwd.is_some() {
        spec.cwd = context.folder(None)?;
    }
    spec.sweep = Some(sweep);
    for index in spec.array.all().filter(|_| !spec.stage_out.is_empty()).map(|at| spec.array.index_at(at)) {
        spec.results(JobId(1), index, 1, Some(&rows[index as usize - 1]))?;
    }
    Ok(table.into_owned().rows)
}

/// The names that the job may mean as columns. `options` are the templates that are not in the spec.
fn wanted_columns<'a>(spec: &'a JobSpec, options: impl Iterator<Item = &'a OsText>) -> Vec<String> {
    let mut names: Vec<String> =
        spec.templates().chain(options).flat_map(|template| placeholders(&template.0)).collect();
    for text in spec.templates().chain(spec.program.script()).map(ToString::to_string) {
        names
            .extend(mentions(&text).filter_map(|mention| mention.variable.strip_prefix("DUNLIN_COL_")).map(Into::into));
    }
    names
}

/// A row that `--array` leaves out is not looked at.
fn memory_of_rows(sweep: &Sweep, pattern: &OsText, array: &Array, rows: &[OsText]) -> Result<RowMemory, Invalid> {
    let size = |(number, row): (u32, &OsText)| {
        let text = OsText(sweep.expand(&pattern.0, row)).to_string();
        match array.position_of(number).map(|_| parse_size(&text)) {
            None => Ok(0),
            Some(Ok(0)) => invalid!("--mem {pattern} is zero in row {number}"),
            Some(size) => {
                size.map_err(|cause| Invalid(format!("--mem {pattern} is '{text}' in row {number}: {cause}")))
            }
        }
    };
    RowMemory::new((1..).zip(rows).map(size))
}

/// Whether the values give each task a file of its own. If not, perhaps two rows that share one.
fn is_one_each(sweep: &Sweep, path: &OsText, array: &Array, rows: &[OsText]) -> Result<(), Option<(u32, u32)>> {
    let cwd = sweep.cwd.clone().unwrap_or_default();
    if sweep.used_in(&path.0).is_none() && cwd.0.is_empty() || placeholders(&path.0).contains(&"task".into()) {
        return Err(None);
    }
    let mut seen = HashMap::new();
    let clash = array.all().map(|at| array.index_at(at)).find_map(|index| {
        let [cwd, path] = [&cwd, path].map(|part| OsText(sweep.expand(&part.0, &rows[index as usize - 1])));
        let file: PathBuf = Path::new(".").join(cwd.as_os_str()).join(path.as_os_str()).components().collect();
        Some((seen.insert(Digest::of(file.as_os_str().as_bytes()), index)?, index))
    });
    clash.map_or(Ok(()), |clash| Err(Some(clash)))
}
