//! ClassAds as `-long`, `-json`, `-af` and `-format` print them.

use std::collections::BTreeSet;
use std::io::{self, Write};

use super::functions::formatted;
use crate::cli::output::printable;
use crate::compat::getopt::Options;
use crate::compat::job::classad::{Ad, Expr, Value};
use crate::model::Invalid;

enum Form {
    Long,
    Json,
    /// With the letters after the colon.
    Auto(String, Vec<Expr>),
    Formats(Vec<(String, Expr)>),
}

pub struct Printer {
    form: Form,
    /// In lower case. None is all.
    pub wanted: Option<BTreeSet<String>>,
    count: usize,
    /// Columns under headings are as wide as their widest value.
    table: Vec<Vec<String>>,
}

/// `D+HH:MM:SS`.
pub fn span(seconds: u64) -> String {
    format!("{}+{:02}:{:02}:{:02}", seconds / 86_400, seconds / 3600 % 24, seconds / 60 % 60, seconds % 60)
}

fn as_json(expression: &Expr) -> serde_json::Value {
    match expression {
        Expr::Literal(Value::Undefined) => serde_json::Value::Null,
        Expr::Literal(Value::Bool(flag)) => (*flag).into(),
        Expr::Literal(Value::Int(number)) => (*number).into(),
        Expr::Literal(Value::Real(number)) => (*number).into(),
        Expr::Literal(Value::Text(text)) => text.as_str().into(),
        other => format!("/Expr({other})/").into(),
    }
}

impl Printer {
    /// None if the options ask for none of these.
    pub fn of(options: &Options) -> Result<Option<Self>, Invalid> {
        let parse = |text: &str| text.parse::<Expr>().map_err(|cause| Invalid(format!("{text}: {cause}")));
        let (mut letters, mut columns, mut formats) = (String::new(), Vec::new(), Vec::new());
        for words in options.all("af") {
            letters.push_str(words.split('\0').next().unwrap_or_default());
            columns.extend(words.split('\0').skip(1).map(parse).collect::<Result<Vec<_>, _>>()?);
        }
        for (format, text) in options
            .all("format")
            .filter_map(|pair| pair.split_once('\0').map(|(one, other)| (one.to_owned(), other.to_owned())))
        {
            formatted(&format, &Value::Int(0))?;
            formats.push((format.replace("\\n", "\n").replace("\\t", "\t"), parse(&text)?));
        }
        let named = BTreeSet::from_iter(
            columns.iter().chain(formats.iter().map(|(_, expression)| expression)).flat_map(Expr::names),
        );
        let listed = options
            .has("attributes")
            .then(|| options.list("attributes").iter().map(|name| name.to_ascii_lowercase()).collect());
        let (form, wanted) = match (options.has("json"), options.has("long"), options.has("af"), options.has("format"))
        {
            (true, ..) => (Form::Json, listed.or(options.has("af").then_some(named))),
            (_, true, ..) => (Form::Long, listed),
            (.., true, true) => return Err(Invalid("-af together with -format is not supported by dunlin".into())),
            (.., true, _) => (Form::Auto(letters, columns), Some(named)),
            (.., true) => (Form::Formats(formats), Some(named)),
            _ => return Ok(None),
        };
        Ok(Some(Self { form, wanted, count: 0, table: Vec::new() }))
    }

    pub fn write(&mut self, out: &mut impl Write, id: &str, ad: &Ad) -> io::Result<()> {
        self.count += 1;
        let mut shown = ad
            .iter()
            .filter(|(name, _)| self.wanted.as_ref().is_none_or(|wanted| wanted.contains(&name.to_ascii_lowercase())));
        match &self.form {
            Form::Long => {
                shown.try_for_each(|(name, expression)| {
                    writeln!(out, "{name} = {}", printable(&expression.to_string()))
                })?;
                writeln!(out)
            }
            Form::Json => {
                let object = serde_json::Value::from_iter(shown.map(|(name, expression)| (name, as_json(expression))));
                writeln!(out, "{}\n{object:#}", if self.count == 1 { "[" } else { "," })
            }
            Form::Formats(formats) => {
                formats.iter().try_for_each(|(format, expression)| match ad.evaluate(expression) {
                    Value::Undefined if !format.contains(['v', 'V']) => Ok(()),
                    Value::Text(text) => {
                        write!(out, "{}", formatted(format, &Value::Text(printable(&text).into())).unwrap_or_default())
                    }
                    value => write!(out, "{}", formatted(format, &value).unwrap_or_default()),
                })
            }
            Form::Auto(letters, columns) => {
                let has = |letter| letters.contains(letter);
                let cell = |column: &Expr| {
                    let text = match column {
                        Expr::Name(_, name) if has('r') => ad.get(name).map_or("undefined".into(), Expr::to_string),
                        _ if has('V') || has('r') => ad.evaluate(column).to_string(),
                        _ => ad.evaluate(column).plain(),
                    };
                    printable(&if has('l') { format!("{column} = {text}") } else { text }).into_owned()
                };
                let cells = Vec::from_iter(has('j').then(|| id.into()).into_iter().chain(columns.iter().map(cell)));
                if has('h') {
                    let titles = has('j').then(|| " ID".into()).into_iter().chain(columns.iter().map(Expr::to_string));
                    self.table.extend((self.count == 1).then(|| titles.collect()).into_iter().chain([cells]));
                    return Ok(());
                }
                let separator = [(',', ","), ('n', "\n"), ('t', "\t")]
                    .into_iter()
                    .filter(|(letter, _)| has(*letter))
                    .map(|(_, text)| text);
                let separator = String::from_iter(separator) + if has('n') || has('t') { "" } else { " " };
                writeln!(out, "{}{}", if has('g') { "\n" } else { "" }, cells.join(&separator))
            }
        }
    }

    pub fn finish(self, out: &mut impl Write) -> io::Result<()> {
        let width = |at: usize| self.table.iter().map(|cells| cells[at].chars().count()).max().unwrap_or(0);
        let widths = Vec::from_iter((0..self.table.first().map_or(0, Vec::len)).map(width));
        for cells in &self.table {
            writeln!(
                out,
                "{}",
                String::from_iter(cells.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$} "))).trim_end()
            )?;
        }
        if matches!(self.form, Form::Json) && self.count > 0 { writeln!(out, "]") } else { Ok(()) }
    }
}
