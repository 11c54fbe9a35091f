//! The tables of `sacct`, `sacctmgr` and `sshare`: columns with a rule beneath their titles, or values between bars.

use std::io::{self, Write};

use crate::compat::columns::{self, Column, Field, Layout};
use crate::compat::getopt::Options;
use crate::model::Invalid;

/// Each item is `NAME[%[-]WIDTH]`. `usual` gives the widths that are not ten, in the same form; a negative one is flush left.
pub fn layout<R>(
    items: &[String],
    fields: &'static [Field<R>],
    usual: &str,
    options: &Options,
) -> Result<Layout<R>, Invalid> {
    let style = options.last_of(&["parsable", "parsable2"]);
    let separator = if style.is_some() { options.text("delimiter").unwrap_or("|".into()) } else { " ".into() };
    let column = |item: &str| {
        let (name, given) = item.split_once('%').map_or((item, None), |(name, width)| (name, Some(width)));
        let field = columns::by_name(fields, name)?;
        let usual = usual.split_ascii_whitespace().find_map(|item| item.strip_prefix(field.title)?.strip_prefix('%'));
        let width = given.or(usual).unwrap_or("10");
        let (is_right, width) = (!width.starts_with('-'), columns::width(width.trim_start_matches('-'))?);
        Ok(Column {
            field,
            width: if style.is_some() { 0 } else { width },
            is_right,
            grows: false,
            suffix: separator.clone(),
        })
    };
    let mut columns =
        items.iter().flat_map(|item| item.split_whitespace()).map(column).collect::<Result<Vec<_>, Invalid>>()?;
    columns.last_mut().filter(|_| style == Some("parsable2")).into_iter().for_each(|last| last.suffix.clear());
    Ok(Layout { prefix: String::new(), columns, marks_cuts: true })
}

pub fn write_header<R>(layout: &Layout<R>, options: &Options, out: &mut impl Write) -> io::Result<()> {
    if options.has("noheader") {
        return Ok(());
    }
    layout.write_header(out)?;
    match options.last_of(&["parsable", "parsable2"]) {
        None => layout.write(out, false, |column| "-".repeat(column.width)),
        Some(_) => Ok(()),
    }
}
