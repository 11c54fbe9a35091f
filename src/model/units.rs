//! Sizes and durations, as users write and read them.

use std::time::Duration;

use super::{Invalid, invalid, whole_number};

const SIZE_FORMS: &str = "write a size with its unit, such as 512M, 4G or 4GiB";
const DURATION_FORMS: &str = "write a duration such as 90s, 5m, 1h30m, 2d or [D-]HH:MM:SS";
const SIZE_PREFIXES: [&str; 6] = ["", "K", "M", "G", "T", "P"];
const DURATION_UNITS: [(&str, u64); 5] = [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)];
/// Far beyond any real value, and small enough that sums over a cluster or a deadline cannot overflow.
const LARGEST_SIZE: u64 = 1 << 56;
const LONGEST_MILLIS: u64 = 100 * 366 * 86_400_000;

/// Every unit is a power of 1024.
pub fn parse_size(text: &str) -> Result<u64, Invalid> {
    let (number, unit) = split_number(text.trim());
    let unit = unit.trim_start().to_ascii_uppercase();
    let prefix = unit.strip_suffix("IB").filter(|prefix| !prefix.is_empty()).or(unit.strip_suffix('B'));
    let power = SIZE_PREFIXES.iter().position(|known| *known == prefix.unwrap_or(&unit));
    match power.filter(|_| !unit.is_empty()).and_then(|power| scale(number, 1 << (10 * power))) {
        Some(bytes) if bytes <= LARGEST_SIZE => Ok(bytes),
        Some(_) => invalid!("the largest size is {}", format_size(LARGEST_SIZE)),
        None => invalid!("{SIZE_FORMS}"),
    }
}

pub fn parse_duration(text: &str) -> Result<Duration, Invalid> {
    let text = text.trim();
    match if text.contains(':') { clock_millis(text) } else { unit_millis(&text.to_ascii_lowercase()) } {
        Some(millis) if millis <= LONGEST_MILLIS => Ok(Duration::from_millis(millis)),
        Some(_) => invalid!("the longest duration is 100 years"),
        None => invalid!("{DURATION_FORMS}"),
    }
}

fn clock_millis(text: &str) -> Option<u64> {
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let fields: Vec<u32> = clock.split(':').map(whole_number).collect::<Option<_>>()?;
    let [hours, minutes @ 0..60, seconds @ 0..60] = fields[..] else { return None };
    let hours = u64::from(whole_number::<u32>(days)?) * 24 + u64::from(hours);
    Some((hours * 3600 + u64::from(minutes * 60 + seconds)) * 1000)
}

fn unit_millis(mut text: &str) -> Option<u64> {
    // Sharing one iterator admits each unit once, largest first.
    let mut units = DURATION_UNITS.iter();
    let mut total = 0u64;
    loop {
        let (number, rest) = split_number(text);
        let (unit, rest) = rest.split_at(rest.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(rest.len()));
        total = total.saturating_add(scale(number, units.find(|(name, _)| *name == shortened(unit))?.1)?);
        text = rest.trim_start();
        if text.is_empty() {
            return Some(total);
        }
    }
}

fn shortened(unit: &str) -> &str {
    let is_spelled_out = ["sec", "second", "min", "minute", "hr", "hour", "day"].contains(&unit.trim_end_matches('s'));
    if is_spelled_out { &unit[..1] } else { unit }
}

fn split_number(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()))
}

fn scale(number: &str, unit: u64) -> Option<u64> {
    match number.parse::<u64>() {
        Ok(whole) => Some(whole.saturating_mul(unit)),
        Err(_) => Some((number.parse::<f64>().ok()? * unit as f64).round() as u64),
    }
}

pub fn format_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() as usize / 10).min(SIZE_PREFIXES.len() - 1);
    let number = format!("{:.1}", bytes as f64 / (1u64 << (10 * power)) as f64);
    format!("{}{}", number.trim_end_matches(".0"), if power == 0 { "B" } else { SIZE_PREFIXES[power] })
}

/// The two largest units that matter.
pub fn format_duration(span: Duration) -> String {
    let seconds = span.as_secs();
    let pair = |large, large_unit, small, small_unit| match small {
        0 => format!("{large}{large_unit}"),
        _ => format!("{large}{large_unit}{small}{small_unit}"),
    };
    match seconds {
        0 if span.as_millis() == 0 && !span.is_zero() => format!("{}µs", span.as_micros()),
        0 => format!("{}ms", span.as_millis()),
        1..60 => format!("{}s", (span.as_millis() / 100) as f64 / 10.0),
        60..3600 => pair(seconds / 60, "m", seconds % 60, "s"),
        3600..86_400 => pair(seconds / 3600, "h", seconds / 60 % 60, "m"),
        _ => pair(seconds / 86_400, "d", seconds / 3600 % 24, "h"),
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::ChaCha8Rng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn sizes_are_powers_of_1024() {
        for (text, bytes) in [("512M", 512 << 20), ("4G", 4 << 30), ("4GiB", 4 << 30), ("4 gb", 4 << 30)] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        assert_eq!(parse_size("1.5K"), Ok(1536));
        assert_eq!(parse_size("100B"), Ok(100));
        for text in ["", "4", "G", "-1G", "4X", "1.2.3G", "4iB", "4GG", "99999999999999999999P"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
        assert_eq!([100, 1536, 4 << 30].map(format_size), ["100B", "1.5K", "4G"]);
    }

    #[test]
    fn any_well_formed_value_is_exact_and_nothing_panics() {
        for seed in 0..5000 {
            let mut rng = ChaCha8Rng::seed_from_u64(seed);
            let (number, power) = (rng.random_range(0..1024u64), rng.random_range(1..5));
            let text = format!("{number}{}{}", SIZE_PREFIXES[power], ["", "B", "iB", "ib"][rng.random_range(0..4)]);
            assert_eq!(parse_size(&text), Ok(number << (10 * power)), "seed {seed}");
            assert_eq!(parse_size(&format_size(number << (10 * power))), parse_size(&text), "seed {seed}");

            let [days, hours, minutes, seconds] = [999, 24, 60, 60].map(|bound| rng.random_range(0..bound));
            let expected = Ok(Duration::from_secs(((days * 24 + hours) * 60 + minutes) * 60 + seconds));
            assert_eq!(parse_duration(&format!("{days}d{hours}h{minutes}m{seconds}s")), expected, "seed {seed}");
            assert_eq!(
                parse_duration(&format!("{days}-{hours:02}:{minutes:02}:{seconds:02}")),
                expected,
                "seed {seed}"
            );

            let pieces = ["0", "7", "99999999999", ".", ":", "-", ",", " ", "d", "h", "ms", "s", "G", "iB", "é", "e9"];
            let noise: String =
                (0..rng.random_range(0..7)).map(|_| pieces[rng.random_range(0..pieces.len())]).collect();
            let has_unit = noise.contains(|c: char| c.is_alphabetic() || c == ':');
            assert!(!parse_size(&noise).is_ok_and(|bytes| !has_unit || bytes > LARGEST_SIZE), "{noise:?}");
            assert!(
                !parse_duration(&noise).is_ok_and(|span| !has_unit || span.as_millis() > LONGEST_MILLIS.into()),
                "{noise:?}"
            );
            let array = noise.parse::<crate::model::array::Array>();
            assert!(array.is_err() || !noise.contains(char::is_alphabetic), "{noise:?}");
        }
    }

    #[test]
    fn durations_need_a_unit() {
        let cases = [("90s", 90), ("5m", 300), ("1h30m", 5400), ("2d", 172_800), ("1.5h", 5400), ("1h 30m", 5400)];
        for (text, seconds) in cases.into_iter().chain([("01:02:03", 3723), ("1-00:00:01", 86_401)]) {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(seconds)), "{text}");
        }
        assert_eq!(parse_duration("250ms"), Ok(Duration::from_millis(250)));
        for text in ["", "90", "10:00", "1h30", "5m5m", "30m1h", "-5s", "1:60:00", "s", "99999999d"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
        assert_eq!([2, 90, 3600].map(|s| format_duration(Duration::from_secs(s))), ["2s", "1m30s", "1h"]);
    }
}
