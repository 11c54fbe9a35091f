//! `--each-line` and `--each-row`.

use crate::model::memory::RowMemory;
use crate::model::units::parse_size;
use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use super::Desk;
use super::job::{JobOptions, Memory};
use crate::client::table::Table;
use crate::model::array::Array;
use crate::model::ids::{Digest, JobId};
use crate::model::spec::{JobSpec, Sink};
use crate::model::sweep::{StoredRows, Sweep, placeholders};
use crate::model::text::OsText;
use crate::model::{Invalid, invalid};

pub enum Source<'a> {
    Lines(&'a Path),
    Rows(&'a Path),
    Given(&'a Table),
}

/// Makes a sweep of the job, and returns its rows.
pub fn apply(spec: &mut JobSpec, source: Source, options: &JobOptions, desk: &Desk) -> Result<Vec<OsText>, Invalid> {
    let cwd = options.cwd.as_ref().map(OsText::from);
    let mem = if let Some(Memory::Pattern(pattern)) = &options.mem { Some(pattern) } else { None };
    let (files, mem) = ([&spec.stdout, &spec.stderr].map(Sink::path), mem.map(OsText::from));
    let paths = || cwd.iter().chain(files.into_iter().flatten()).chain(&spec.stage_out).chain(&spec.stdin);
    let templates = || spec.command_line().chain(&spec.env).chain(paths()).chain(&mem);
    let script = spec.program.script();
    let variables: Vec<String> =
        templates().chain(script).flat_map(|text| column_variables(&text.to_string())).collect();
    let file = match source {
        Source::Lines(path) | Source::Rows(path) if path != "-" => std::path::absolute(path).ok(),
        _ => None,
    };
    let Table { columns, rows, title_until } = match source {
        Source::Given(table) => table.clone(),
        Source::Lines(path) => Table::of_lines(path)?,
        Source::Rows(path) => {
            let names = templates().flat_map(|template| placeholders(&template.0));
            Table::of_rows(path, &names.chain(variables.iter().cloned()).collect::<Vec<_>>())?
        }
    };
    title_until
        .inspect(|line| desk.note(format!("the header is on line {line}; what is above it is taken for a title")));
    let array = options.array.clone().map_or_else(|| format!("1-{}", rows.len()).parse(), Ok)?;
    if array.index_at(0) == 0 || array.index_at(array.count() - 1) as usize > rows.len() {
        invalid!("--array selects among the rows, which count from 1 to {}", rows.len());
    }
    let digest = Digest::of(&rows.iter().flat_map(|row| &row.0).copied().collect::<Vec<u8>>());
    let mut sweep = Sweep {
        columns,
        digest,
        source: file.map(Into::into),
        cwd: None,
        own_files: [false; 2],
        own_results: Vec::new(),
        stored: StoredRows::default(),
    };
    warn_of_unknown_names(
        &sweep,
        &templates().flat_map(|template| placeholders(&template.0)).collect::<Vec<_>>(),
        &variables,
        &rows[0],
        desk,
    );
    sweep.cwd = cwd.clone().filter(|cwd| sweep.used_in(&cwd.0).is_some());
    if sweep.cwd.is_some() && spec.is_staged() {
        invalid!("with staging a task runs in its scratch folder, so --cwd cannot come from its row");
    }
    // Rows that are added later may clash.
    let verdict = |path| if spec.is_open() { Err(None) } else { is_one_each(&sweep, path, &array, &rows) };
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
                desk.note(format!("note: rows {one} and {other} share a file, so all tasks append to {path}"))
            }
            _ => {}
        }
    }
    sweep.own_files = verdicts.map(|verdict| verdict.is_ok());
    sweep.own_results = own_results;
    if let Some(pattern) = &mem {
        let memory = memory_of_rows(&sweep, pattern, &array, &rows)?;
        (spec.resources.mem, spec.row_mem) = (memory.largest(), Some(Arc::new(memory)));
    }
    if sweep.cwd.is_some() {
        spec.cwd = desk.folder(None)?;
    }
    (spec.array, spec.sweep) = (array, Some(sweep));
    for index in spec.array.all().filter(|_| !spec.stage_out.is_empty()).map(|at| spec.array.index_at(at)) {
        spec.results(JobId(1), index, 1, Some(&rows[index as usize - 1]))?;
    }
    Ok(rows)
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

/// They are no error: a program may read the variables itself, and braces may be its own.
fn warn_of_unknown_names(sweep: &Sweep, placeholders: &[String], variables: &[String], any_row: &OsText, desk: &Desk) {
    let columns = sweep.columns.join(", ");
    let (used, other): (Vec<_>, Vec<_>) = placeholders.iter().partition(|name| sweep.column(name.as_bytes()).is_some());
    let is_word = |name: &&&String| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_');
    let set = sweep.variables(any_row);
    let is_set = |name: &&String| set.iter().any(|entry| entry.starts_with(format!("DUNLIN_COL_{name}=").as_bytes()));
    if columns.is_empty() {
        return;
    }
    if let Some(name) = variables.iter().find(|name| !name.is_empty() && !is_set(name)) {
        desk.note(format!("warning: DUNLIN_COL_{name} will not be set; the columns are {columns}"));
    } else if let Some(name) =
        other.iter().filter(is_word).find(|name| !["job", "task", "attempt", "print"].contains(&name.as_str()))
    {
        desk.note(format!("warning: {{{name}}} stays as it is; the columns are {columns}"));
    } else if used.is_empty() && variables.is_empty() {
        desk.note(format!(
            "warning: the command names none of the columns ({columns}); tasks get them only as DUNLIN_COL_<name>"
        ));
    }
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
        Some((seen.insert(Path::new(".").join(cwd.as_os_str()).join(path.as_os_str()), index)?, index))
    });
    clash.map_or(Ok(()), |clash| Err(Some(clash)))
}

fn column_variables(text: &str) -> Vec<String> {
    let name = |rest: &str| rest.chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect();
    text.split("DUNLIN_COL_").skip(1).map(name).collect()
}
