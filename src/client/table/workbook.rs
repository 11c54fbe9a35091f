//! A table in an .xlsx file. Its sheet is written out as CSV, and then read by the same rules.

use std::io::Cursor;

use calamine::{DataRef, ExcelDateTime, Reader, SheetType, SheetVisible, Xlsx, XlsxError};

use super::Table;
use super::delimited::{Numbering, Reading, Wanted};
use crate::model::{Invalid, invalid, limits};

type Workbook<'a> = Xlsx<Cursor<&'a [u8]>>;

/// An .xlsx file is a ZIP archive.
pub fn is_workbook(bytes: &[u8]) -> bool {
    bytes.starts_with(b"PK\x03\x04")
}

fn unreadable(error: XlsxError) -> Invalid {
    Invalid(format!("it cannot be read as .xlsx ({error}); save it as that, or as CSV UTF-8"))
}

/// Of several sheets, the one that has the command's columns.
pub fn read(bytes: &[u8], wanted: &Wanted) -> Result<Table, Invalid> {
    let mut workbook: Workbook = Xlsx::new(Cursor::new(bytes)).map_err(unreadable)?;
    let mut sheets = Vec::new();
    for sheet in workbook.sheets_metadata().to_vec() {
        if sheet.typ == SheetType::WorkSheet && sheet.visible == SheetVisible::Visible {
            sheets.push((as_csv(&mut workbook, &sheet.name)?, sheet.name));
        }
    }
    let mut readings =
        Vec::from_iter(sheets.iter().map(|(text, name)| (Reading::of(text, b',', Numbering::Records, wanted), name)));
    readings.retain(|(reading, _)| !reading.is_empty());
    let has_several = readings.len() > 1;
    if readings.iter().any(|(reading, _)| reading.has_wanted_column()) {
        readings.retain(|(reading, _)| reading.has_wanted_column());
    }
    match &readings[..] {
        [] => Ok(Table::default()),
        [(reading, name)] => {
            check_formulas(&mut workbook, name)?;
            check_merged_cells(&mut workbook, name, reading.header_line())?;
            let mut table = reading.table()?;
            if has_several {
                table.notes.push(format!("the rows are those of the sheet {name:?}"));
            }
            Ok(table)
        }
        [(_, one), (_, other), ..] => {
            invalid!("the sheets {one:?} and {other:?} could both be the table; hide one, or save the other by itself")
        }
    }
}

/// Cell by cell: a sheet as a whole would take memory for every empty cell up to its last.
fn as_csv(workbook: &mut Workbook, sheet: &str) -> Result<String, Invalid> {
    let mut cells = workbook.worksheet_cells_reader(sheet).map_err(unreadable)?;
    // The place that the text has reached, and the last column that any row so far has had.
    let (mut text, mut row, mut column, mut last_column) = (String::from("\"\""), 0, 0, 0);
    while let Some((cell, style)) = cells.next_cell_with_style_id().map_err(unreadable)? {
        let format = cells.styles().get(style).and_then(|style| style.number_format.as_ref());
        let value = as_text(cell.get_value(), format.map_or("", |format| &format.format_code));
        let position = cell.get_position();
        if value.is_empty() {
            continue;
        }
        if value.contains('\0') || position < (row, column) {
            invalid!("line {} of the sheet {sheet:?} is damaged", position.0 + 1);
        }
        while row < position.0 && text.len() as u64 <= limits::SWEEP_BYTES {
            text += &",\"\"".repeat((last_column - column) as usize);
            text += "\n\"\"";
            (row, column) = (row + 1, 0);
        }
        text += &",\"\"".repeat((position.1 - column) as usize);
        (column, last_column) = (position.1, last_column.max(position.1));
        // The value goes between the last two quotes.
        text.insert_str(text.len() - 1, &value.replace('"', "\"\""));
        if text.len() as u64 > limits::SWEEP_BYTES {
            invalid!("as text, the sheet {sheet:?} is over the limit of {} MiB", limits::SWEEP_BYTES >> 20);
        }
    }
    Ok(text + &",\"\"".repeat((last_column - column) as usize))
}

/// A program that writes a workbook leaves its formulas without values, or with zeros.
fn check_formulas(workbook: &mut Workbook, sheet: &str) -> Result<(), Invalid> {
    let advice = "a formula has no value yet; open the file in a spreadsheet, and save it";
    let (mut first_line, mut are_all_zero) = (None, true);
    let mut cells = workbook.worksheet_cells_reader(sheet).map_err(unreadable)?;
    while let Some(cell) = cells.next_cell_with_formula().map_err(unreadable)? {
        let (Some(formula), line) = (cell.formula, cell.pos.0 + 1) else { continue };
        if sums_up_own_column(&formula, cell.pos.1) {
            invalid!("line {line}: it looks like a total; take it out");
        }
        if cell.value == DataRef::Empty {
            invalid!("line {line}: {advice}");
        }
        first_line.get_or_insert(line);
        are_all_zero &= cell.value == DataRef::Float(0.0);
    }
    match first_line {
        Some(line) if are_all_zero => invalid!("line {line}: {advice}"),
        _ => Ok(()),
    }
}

/// As `SUM(B2:B9)` does in column B, whatever its row's label is.
fn sums_up_own_column(formula: &str, column: u32) -> bool {
    let Some((function, arguments)) = formula.split_once('(') else { return false };
    let range = arguments.trim_end_matches(')').rsplit(',').next().unwrap_or_default();
    let letters =
        Vec::from_iter(range.split(':').map(|end| end.trim_matches(|c: char| c == '$' || c.is_ascii_digit())));
    let own = char::from_u32(u32::from('A') + column).unwrap_or_default().to_string();
    ["SUM", "SUBTOTAL", "AVERAGE", "MEDIAN"].contains(&function) && letters == [&own, &own]
}

/// Only the first of merged cells has the value that all of them show.
fn check_merged_cells(workbook: &mut Workbook, sheet: &str, header_line: u32) -> Result<(), Invalid> {
    let merged = workbook.merge_cells_by_sheet_name(sheet).map_err(unreadable)?;
    match merged.iter().map(|cells| cells.start.0 + 1).filter(|line| *line > header_line).min() {
        Some(line) => invalid!("line {line}: cells are merged; unmerge them, and give each its value"),
        None => Ok(()),
    }
}

fn as_text(value: &DataRef, format: &str) -> String {
    match value {
        DataRef::Empty => String::new(),
        DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => text.clone(),
        DataRef::SharedString(text) => text.to_string(),
        DataRef::Bool(truth) => truth.to_string().to_uppercase(),
        DataRef::Error(error) => error.to_string(),
        DataRef::DateTime(time) => time_as_text(time),
        DataRef::Int(number) => number_as_text(*number as f64, format),
        DataRef::Float(number) => number_as_text(*number, format),
    }
}

/// A spreadsheet shows 15 digits, so 0.1 + 0.2 is 0.3. The formats `000` and `"S"000` make a sample's name of 7: `S007`.
fn number_as_text(number: f64, format: &str) -> String {
    let shown = format!("{number:.14e}").parse().unwrap_or(number);
    let format = format.split(';').next().unwrap_or_default();
    let (prefix, digits) = format.strip_prefix('"').and_then(|rest| rest.split_once('"')).unwrap_or(("", format));
    if digits.bytes().all(|byte| byte == b'0') {
        format!("{prefix}{shown:00$}", digits.len())
    } else {
        shown.to_string()
    }
}

/// In ISO 8601's order, whatever the sheet shows.
fn time_as_text(time: &ExcelDateTime) -> String {
    let (year, month, day, hour, minute, second, _) = time.to_ymd_hms_milli();
    if time.is_duration() || time.as_f64() < 1.0 {
        let seconds = (time.as_f64() * 86_400.0).round() as i64;
        format!("{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
    } else if (hour, minute, second) == (0, 0, 0) {
        format!("{year:04}-{month:02}-{day:02}")
    } else {
        format!("{year:04}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}")
    }
}
