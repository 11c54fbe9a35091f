//! The functions of macros, such as `$INT(Process, %03d)` and `$Fn(Item)`.

use super::macros::{Macros, value_of};
use crate::compat::job::classad::{Value, substring};
use crate::model::{Invalid, invalid};

const NAMES: [&str; 12] = [
    "",
    "$",
    "ENV",
    "INT",
    "REAL",
    "STRING",
    "EVAL",
    "CHOICE",
    "SUBSTR",
    "RANDOM_CHOICE",
    "RANDOM_INTEGER",
    "BASENAME",
];
const WIDEST: usize = 1000;

pub fn exists(name: &str) -> bool {
    NAMES.contains(&name)
        || name == "DIRNAME"
        || name.strip_prefix('F').is_some_and(|letters| letters.chars().all(|c| "fpdnxbqauw".contains(c)))
}

/// Macros within `body` have been expanded.
pub fn call(macros: &Macros, name: &str, body: &str) -> Result<String, Invalid> {
    let arguments = Vec::from_iter(body.split(',').map(str::trim));
    // An argument is a macro's name, or else stands for itself.
    let text = |word: &str| macros.raw(word).map_or(Ok(word.into()), |own| macros.expand(own));
    let named = |word: &str| macros.raw(word).map_or(Ok(String::new()), |own| macros.expand(own));
    let number = |word: &str| {
        value_of(&text(word)?)?.number().ok_or_else(|| Invalid(format!("${name}({body}): {word} is no number")))
    };
    let whole = |word: &str| match value_of(&text(word)?)? {
        Value::Int(exact) => Ok(exact),
        _ => number(word).map(|number| number as i64),
    };
    macros.has_varied.set(macros.has_varied.get() || name.starts_with("RANDOM"));
    Ok(match (name, &arguments[..]) {
        ("$", _) => match body.strip_prefix('[').and_then(|inner| inner.strip_suffix(']')).map(value_of).transpose()? {
            None | Some(Value::Undefined | Value::Error) => {
                invalid!("$$({body}), which is not known at submit, is not supported by dunlin")
            }
            Some(value) => value.plain(),
        },
        ("ENV", _) => {
            let (variable, otherwise) = body.split_once(':').unwrap_or((body, ""));
            std::env::var(variable.trim()).unwrap_or(otherwise.into())
        }
        ("INT", [word, format @ ..]) => formatted(format.first().unwrap_or(&"%d"), &Value::Int(whole(word)?))?,
        ("REAL", [word, format @ ..]) => formatted(format.first().unwrap_or(&"%g"), &Value::Real(number(word)?))?,
        ("STRING", [word, format @ ..]) => {
            let own = text(word)?;
            let value = value_of(&own).ok().filter(|value| matches!(value, Value::Text(_))).unwrap_or(Value::Text(own));
            formatted(format.first().unwrap_or(&"%s"), &value)?
        }
        ("EVAL", _) => value_of(&text(body.trim())?)?.plain(),
        ("CHOICE", [index, choices @ ..]) => {
            let list = if let [only] = choices { text(only)? } else { choices.join(",") };
            let chosen = usize::try_from(whole(index)?).ok().and_then(|at| list.split(',').nth(at));
            chosen.ok_or_else(|| Invalid(format!("$CHOICE({body}): the index is out of range")))?.trim().into()
        }
        ("SUBSTR", [word, from, length @ ..]) => {
            substring(&named(word)?, whole(from)?, length.first().map(|word| whole(word)).transpose()?)
        }
        ("RANDOM_CHOICE", choices) => choices[rand::random_range(0..choices.len())].into(),
        ("RANDOM_INTEGER", [least, most, step @ ..]) => {
            let (least, step) = (whole(least)?, step.first().map_or(Ok(1), |word| whole(word))?);
            let steps = whole(most)?.checked_sub(least).filter(|span| *span >= 0 && step > 0).map(|span| span / step);
            let Some(steps) = steps else { invalid!("$RANDOM_INTEGER({body}) has nothing to choose from") };
            (least + step * rand::random_range(0..=steps)).to_string()
        }
        ("BASENAME", [word]) => part_of_path("nx", &named(word)?),
        ("BASENAME", [word, suffix]) => {
            let file = part_of_path("nx", &named(word)?);
            file.strip_suffix(suffix).unwrap_or(&file).into()
        }
        ("DIRNAME", [word]) => part_of_path("p", &named(word)?),
        (_, [word]) if name.starts_with('F') => part_of_path(&name[1..], &named(word)?),
        _ => invalid!("${name}({body}) has the wrong number of arguments"),
    })
}

fn part_of_path(letters: &str, path: &str) -> String {
    let (has, mut path) = (|letter| letters.contains(letter), path.trim_matches('"').to_owned());
    if has('f') {
        path = std::path::absolute(&path).map_or(path, |full| full.display().to_string());
    }
    let (folder, file) = path.split_at(path.rfind('/').map_or(0, |at| at + 1));
    let (stem, extension) = file.split_at(file.rfind('.').unwrap_or(file.len()));
    let folders = Vec::from_iter(folder.split_inclusive('/'));
    let folder = if has('p') {
        folder.into()
    } else {
        folders[folders.len().saturating_sub(letters.matches('d').count())..].concat()
    };
    let mut part = [&*folder, if has('n') { stem } else { "" }, if has('x') { extension } else { "" }].concat();
    if !letters.contains(['p', 'd', 'n', 'x']) {
        part = path;
    } else if has('b') && !has('n') {
        part = if has('x') { part.trim_start_matches('.') } else { part.trim_end_matches('/') }.into();
    }
    let (part, quote) = (
        if has('w') { part.replace('/', "\\") } else { part },
        if !has('q') {
            ""
        } else if has('a') {
            "'"
        } else {
            "\""
        },
    );
    format!("{quote}{part}{quote}")
}

/// As `printf` would, with one conversion.
pub fn formatted(format: &str, value: &Value) -> Result<String, Invalid> {
    let format = format.replace("%%", "\0");
    let Some((before, rest)) = format.split_once('%') else { return Ok(format.replace('\0', "%")) };
    let (shape, rest) =
        rest.split_at(rest.find(|c: char| !c.is_ascii_digit() && !"-+. ".contains(c)).unwrap_or(rest.len()));
    let (mut letters, (width, precision)) =
        (rest.trim_start_matches('l').chars(), shape.split_once('.').unwrap_or((shape, "")));
    let size =
        |digits: &str| digits.trim_start_matches(['-', '+', ' ']).parse::<usize>().ok().map(|size| size.min(WIDEST));
    let (number, decimals) = (value.number().unwrap_or(0.0), size(precision));
    let whole = if let Value::Int(exact) = value { *exact } else { number as i64 };
    let text = match letters.next() {
        Some('d' | 'i' | 'u') => {
            format!("{}{:02$}", if whole < 0 { "-" } else { "" }, whole.unsigned_abs(), decimals.unwrap_or(0))
        }
        Some('x') => format!("{whole:x}"),
        Some('X') => format!("{whole:X}"),
        Some('o') => format!("{whole:o}"),
        Some('f') => format!("{number:.0$}", decimals.unwrap_or(6)),
        Some('g' | 'G') if decimals.is_none() => number.to_string(),
        Some('s' | 'v') => value.plain().chars().take(decimals.unwrap_or(usize::MAX)).collect(),
        Some('V') => value.to_string(),
        _ => invalid!("the format {format:?} is not supported by dunlin"),
    };
    let (text, room) =
        (if width.contains('+') && number >= 0.0 { format!("+{text}") } else { text }, size(width).unwrap_or(0));
    let padded = match text.split_at(usize::from(text.starts_with(['-', '+']))) {
        _ if width.starts_with('-') => format!("{text:room$}"),
        (sign, digits) if width.trim_start_matches('+').starts_with('0') => {
            format!("{sign}{digits:0>0$}", room.saturating_sub(sign.len()))
        }
        _ => format!("{text:>room$}"),
    };
    Ok([before, &padded, letters.as_str()].concat().replace('\0', "%"))
}
