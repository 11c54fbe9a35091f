//! Times, sizes and markup, as several schedulers read and write them.

use jiff::civil::DateTime;

use crate::cli::output::printable;
use crate::model::time::{Timestamp, display_zone};

/// As C's `ctime` writes it.
pub const CALENDAR: &str = "%a %b %e %H:%M:%S %Y";

pub fn local(time: Timestamp, format: &str) -> String {
    let mut text = String::new();
    let time = jiff::fmt::strtime::BrokenDownTime::from(&time.to_jiff().to_zoned_datetime(display_zone()));
    time.format(format, &mut text).map_or_else(|_| format.into(), |()| text)
}

/// `HH:MM:SS`, with any number of hours.
pub fn clock(seconds: u64) -> String {
    format!("{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

/// `[[[DAYS:]HOURS:]MINUTES:]SECONDS`, in milliseconds. An empty field is zero, and the inner None is no limit.
pub fn parse_clock(text: &str) -> Option<Option<u64>> {
    if text.eq_ignore_ascii_case("infinity") {
        return Some(None);
    }
    let field = |digits: &str| format!("0{digits}").parse::<u32>().ok().map(u64::from);
    let fields: Vec<u64> = text.split('.').next()?.split(':').map(field).collect::<Option<_>>()?;
    let units = fields.iter().rev().zip([1, 60, 3600, 86_400]);
    let seconds: u64 =
        (fields.len() <= 4).then(|| units.map(|(field, unit)| field * unit).sum()).filter(|_| !text.is_empty())?;
    (seconds < 100 * 366 * 86_400).then(|| Some(seconds * 1000).filter(|limit| *limit > 0))
}

/// `[[[[CC]YY]MM]DD]hhmm[.SS]`. What is left out is today's, but a time of day alone that has passed is tomorrow's.
pub fn parse_digits_of_time(text: &str) -> Option<Timestamp> {
    let (digits, seconds) = text.split_once('.').unwrap_or((text, "00"));
    let (now, missing) =
        (Timestamp::now(), 12_usize.checked_sub(digits.len()).filter(|missing| missing % 2 == 0 && *missing <= 8)?);
    let time =
        DateTime::strptime("%Y%m%d%H%M.%S", format!("{}{digits}.{seconds}", &local(now, "%Y%m%d")[..missing])).ok()?;
    let at = Timestamp::of_local;
    at(time).filter(|at| missing < 8 || *at > now).or_else(|| at(time.tomorrow().ok()?))
}

/// A number and a suffix, which `unit_of` knows, in bytes.
pub fn parse_amount(text: &str, unit_of: impl FnOnce(&str) -> Option<u64>) -> Option<u64> {
    let number = text.trim().trim_end_matches(char::is_alphabetic);
    let bytes = number.trim().parse::<f64>().ok()? * unit_of(&text.trim()[number.len()..])? as f64;
    (0.0..1e18).contains(&bytes).then(|| libm::ceil(bytes) as u64)
}

/// `k`, `Mb`, `GiB` and so on, in any case, and all in powers of 1024.
pub fn binary_unit(suffix: &str) -> Option<u64> {
    let suffix = suffix.to_lowercase();
    ["", "k", "m", "g", "t", "p"]
        .iter()
        .position(|letter| *letter == suffix.trim_end_matches('b').trim_end_matches('i'))
        .map(|power| 1 << (10 * power))
}

pub fn in_xml(text: &str) -> String {
    printable(text)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('\'', "&apos;")
        .replace('"', "&quot;")
}

pub fn element(name: &str, text: &str) -> String {
    format!("<{name}>{}</{name}>", in_xml(text))
}

/// With `*`, `?` and `[...]`.
pub fn matches_pattern(pattern: &str, text: &str) -> bool {
    pattern == text || glob::Pattern::new(pattern).is_ok_and(|pattern| pattern.matches(text))
}

/// At commas, but not those within quotes, which stay.
pub fn split_quoted(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut is_quoted = false;
    list.split(move |byte| {
        is_quoted ^= b"'\"".contains(byte);
        *byte == b',' && !is_quoted
    })
}
