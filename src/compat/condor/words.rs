//! The two syntaxes of `arguments` and `environment`. The newer is in double quotes.

use crate::model::{Invalid, invalid};

/// Within single quotes, blanks are plain. A quote of either kind is written twice.
fn quoted(text: &str) -> Result<Option<Vec<String>>, Invalid> {
    let Some(opened) = text.strip_prefix('"') else { return Ok(None) };
    let Some(inner) = opened.strip_suffix('"') else {
        invalid!("a value that begins with a double quote must end with one")
    };
    let (mut words, mut letters, mut word, mut is_quoted) =
        (Vec::new(), inner.chars().peekable(), None::<String>, false);
    while let Some(letter) = letters.next() {
        match letter {
            '"' if letters.next_if_eq(&'"').is_none() => invalid!("within double quotes, write one as \"\""),
            '\'' if !is_quoted || letters.next_if_eq(&'\'').is_none() => {
                word.get_or_insert_default();
                is_quoted = !is_quoted;
            }
            _ if letter.is_ascii_whitespace() && !is_quoted => words.extend(word.take()),
            _ => word.get_or_insert_default().push(letter),
        }
    }
    if is_quoted {
        invalid!("a single quote is not closed");
    }
    Ok(Some(words.into_iter().chain(word).collect()))
}

pub fn arguments(text: &str) -> Result<Vec<String>, Invalid> {
    match quoted(text.trim())? {
        Some(words) => Ok(words),
        None if text.replace("\\\"", "").contains(['"', '“', '”']) => {
            invalid!(
                "write a double quote as \\\", or put the whole value in plain double quotes, as in \"one 'two words'\""
            )
        }
        None => Ok(text.split_ascii_whitespace().map(|word| word.replace("\\\"", "\"")).collect()),
    }
}

/// Each is `NAME=VALUE`.
pub fn environment(text: &str) -> Result<Vec<String>, Invalid> {
    let older = || text.split(';').map(str::trim_start).filter(|entry| !entry.is_empty()).map(Into::into).collect();
    let entries = quoted(text)?.unwrap_or_else(older);
    match entries.iter().find(|entry| entry.find('=').is_none_or(|at| at == 0)) {
        Some(entry) => invalid!("{entry:?} is not NAME=VALUE"),
        None => Ok(entries),
    }
}

/// In the newer syntax, without the double quotes around it.
pub fn joined(words: &[String]) -> String {
    let is_plain = |word: &String| !word.is_empty() && !word.contains(|c: char| c.is_ascii_whitespace() || c == '\'');
    Vec::from_iter(
        words.iter().map(|word| if is_plain(word) { word.clone() } else { format!("'{}'", word.replace('\'', "''")) }),
    )
    .join(" ")
}
