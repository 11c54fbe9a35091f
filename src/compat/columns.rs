//! Tables whose columns the user chooses, in a format such as `%.8i %j` or a list of names.

use std::io::{self, Write};

use crate::cli::output::printable;
use crate::model::{Invalid, invalid};

pub struct Field<R> {
    /// Its letters in a format.
    pub letters: &'static str,
    /// Its names in a list, with spaces between.
    pub names: &'static str,
    pub title: &'static str,
    pub read: fn(&R) -> String,
}

pub const fn field<R>(
    letters: &'static str,
    names: &'static str,
    title: &'static str,
    read: fn(&R) -> String,
) -> Field<R> {
    Field { letters, names, title, read }
}

pub struct Column<R: 'static> {
    pub field: &'static Field<R>,
    /// Zero is as wide as each value.
    pub width: usize,
    pub is_right: bool,
    /// It is to be widened until all values fit.
    pub grows: bool,
    pub suffix: String,
}

pub struct Layout<R: 'static> {
    pub prefix: String,
    pub columns: Vec<Column<R>>,
    /// A value that is cut ends in a plus.
    pub marks_cuts: bool,
}

const WIDEST: usize = 4096;
static BLANKS: [u8; WIDEST] = [b' '; WIDEST];

pub fn by_letter<R>(fields: &'static [Field<R>], letter: char) -> Result<&'static Field<R>, Invalid> {
    let known = fields.iter().find(|field| field.letters.contains(letter));
    known.ok_or_else(|| Invalid(format!("Invalid format specification: {letter}")))
}

/// In any case. Failing a whole name, the first that begins so.
pub fn by_name<R>(fields: &'static [Field<R>], name: &str) -> Result<&'static Field<R>, Invalid> {
    let with = |fits: &dyn Fn(&str) -> bool| fields.iter().find(|field| field.names.split(' ').any(fits));
    let begins =
        |own: &str| !name.is_empty() && own.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name));
    let known = with(&|own| begins(own) && own.len() == name.len()).or_else(|| with(&begins));
    known.ok_or_else(|| Invalid(format!("Invalid field requested: \"{name}\"")))
}

/// `[.][WIDTH]`, and what follows it.
fn shape(text: &str) -> Result<(bool, usize, &str), Invalid> {
    let digits = text.trim_start_matches(['.', '-']);
    let rest = digits.trim_start_matches(|c: char| c.is_ascii_digit());
    Ok((text.starts_with('.'), width(&digits[..digits.len() - rest.len()])?, rest))
}

pub fn width(digits: &str) -> Result<usize, Invalid> {
    match format!("0{digits}").parse() {
        Ok(width @ ..=WIDEST) => Ok(width),
        _ => invalid!("a column's width is a number up to {WIDEST}, not {digits}"),
    }
}

impl<R> Layout<R> {
    /// `%[#][.][WIDTH]LETTER`, with any text between.
    pub fn of_format(format: &str, fields: &'static [Field<R>]) -> Result<Self, Invalid> {
        if format == "%all" {
            return Self::of_format(
                &fields
                    .iter()
                    .flat_map(|field| field.letters.chars())
                    .map(|letter| format!("%{letter}"))
                    .collect::<Vec<_>>()
                    .join("|"),
                fields,
            );
        }
        let mut pieces = format.split('%');
        let prefix = pieces.next().unwrap_or_default().into();
        let column = |piece: &str| {
            let (is_right, width, rest) = shape(piece.trim_start_matches('#'))?;
            let mut letters = rest.chars();
            let field = by_letter(fields, letters.next().unwrap_or('%'))?;
            Ok(Column { field, width, is_right, grows: piece.starts_with('#'), suffix: letters.collect() })
        };
        Ok(Self { prefix, columns: pieces.map(column).collect::<Result<_, Invalid>>()?, marks_cuts: false })
    }

    /// `NAME[:[.][WIDTH][SUFFIX]]`, with commas between.
    pub fn of_names(list: &str, fields: &'static [Field<R>]) -> Result<Self, Invalid> {
        let column = |item: &str| {
            let (name, rest) = item.split_once(':').unwrap_or((item, "20"));
            let (is_right, width, suffix) = shape(rest)?;
            Ok(Column { field: by_name(fields, name.trim())?, width, is_right, grows: false, suffix: suffix.into() })
        };
        let columns = list.split(',').filter(|item| !item.is_empty()).map(column).collect::<Result<_, Invalid>>()?;
        Ok(Self { prefix: String::new(), columns, marks_cuts: false })
    }

    /// Whether all its columns have one of these titles.
    pub fn is_within(&self, titles: &str) -> bool {
        self.columns.iter().all(|column| titles.split_ascii_whitespace().any(|title| title == column.field.title))
    }

    pub fn fit<'a>(&mut self, rows: impl Iterator<Item = &'a R> + Clone) {
        for column in self.columns.iter_mut().filter(|column| column.grows) {
            let widths = rows.clone().map(|row| (column.field.read)(row).chars().count());
            column.width = widths.fold(column.width.max(column.field.title.len()), usize::max).min(WIDEST);
        }
    }

    pub fn write_header(&self, out: &mut impl Write) -> io::Result<()> {
        self.write(out, false, |column| column.field.title.into())
    }

    pub fn write_row(&self, out: &mut impl Write, row: &R) -> io::Result<()> {
        self.write(out, self.marks_cuts, |column| (column.field.read)(row))
    }

    pub fn write(
        &self,
        out: &mut impl Write,
        marks_cuts: bool,
        value: impl Fn(&Column<R>) -> String,
    ) -> io::Result<()> {
        out.write_all(self.prefix.as_bytes())?;
        for column @ Column { width, suffix, .. } in &self.columns {
            let value = value(column);
            let text = printable(&value);
            let (is_marked, room) = (
                marks_cuts && *width > 0 && text.chars().nth(*width).is_some(),
                width.saturating_sub(text.chars().count()),
            );
            let end = text
                .char_indices()
                .nth(width - usize::from(is_marked))
                .filter(|_| *width > 0)
                .map_or(text.len(), |(end, _)| end);
            let (text, blanks) = (&text.as_bytes()[..end], &BLANKS[..room]);
            let pieces = if column.is_right { [blanks, text] } else { [text, blanks] };
            pieces
                .into_iter()
                .chain([if is_marked { &b"+"[..] } else { b"" }, suffix.as_bytes()])
                .try_for_each(|piece| out.write_all(piece))?;
        }
        out.write_all(b"\n")
    }
}

/// By keys such as `P,-t`. Numbers compare as numbers.
pub fn sort<R>(rows: &mut [R], keys: &[String], fields: &'static [Field<R>]) -> Result<(), Invalid> {
    for key in keys.iter().rev() {
        let name = key.trim_start_matches(['+', '-', '#']);
        let field = name.parse().map_or_else(|_| by_name(fields, name), |letter| by_letter(fields, letter))?;
        let order = |row: &R| {
            let text = (field.read)(row);
            let pieces = text.as_bytes().chunk_by(|one, next| one.is_ascii_digit() == next.is_ascii_digit());
            pieces
                .map(|piece| (if piece[0].is_ascii_digit() { piece.len() } else { usize::MAX }, piece.to_vec()))
                .collect::<Vec<_>>()
        };
        if key.starts_with('-') {
            rows.sort_by_cached_key(|row| std::cmp::Reverse(order(row)))
        } else {
            rows.sort_by_cached_key(order)
        }
    }
    Ok(())
}
