//! Times, sizes and states, as Slurm reads and writes them.

use std::sync::LazyLock;
use std::time::Duration;

use jiff::civil::{Date, Time};

use crate::compat::text::local;
use crate::model::signal::{Reach, TaskSignal, Warning};
use crate::model::time::{Timestamp, display_zone};
use crate::model::units::parse_size;
use crate::model::{Invalid, invalid};

/// Each with its short form.
const STATES: &str = "PENDING PD RUNNING R SUSPENDED S COMPLETING CG COMPLETED CD CANCELLED CA FAILED F TIMEOUT TO NODE_FAIL NF \
    OUT_OF_MEMORY OOM PREEMPTED PR BOOT_FAIL BF DEADLINE DL CONFIGURING CF REQUEUED RQ REQUEUE_HOLD RH REQUEUE_FED RF RESIZING RS \
    RESV_DEL_HOLD RD REVOKED RV SIGNALING SI SPECIAL_EXIT SE STAGE_OUT SO STOPPED ST";
const UNITS: [(&str, u64); 5] =
    [("seconds", 1), ("minutes", 60), ("hours", 3600), ("days", 86_400), ("weeks", 604_800)];
const HOURS: [(&str, i8); 5] = [("midnight", 0), ("elevenses", 11), ("noon", 12), ("fika", 15), ("teatime", 16)];

fn states() -> impl Iterator<Item = (&'static str, &'static str)> {
    STATES.split_ascii_whitespace().step_by(2).zip(STATES.split_ascii_whitespace().skip(1).step_by(2))
}

pub fn short_state(state: &str) -> &'static str {
    states().find(|(long, _)| *long == state).map_or("?", |(_, short)| short)
}

/// In their long forms.
pub fn parse_states(words: &[String]) -> Result<Vec<&'static str>, Invalid> {
    let mut chosen = Vec::new();
    for word in words {
        let named =
            states().filter(|(long, short)| [*long, *short, "all"].iter().any(|name| name.eq_ignore_ascii_case(word)));
        match Vec::from_iter(named.map(|(long, _)| long)) {
            none if none.is_empty() => invalid!("Invalid job state specified: {word}"),
            named => chosen.extend(named),
        }
    }
    Ok(chosen)
}

/// In milliseconds, rounded up to minutes. The inner None is no limit.
pub fn parse_limit(text: &str) -> Option<Option<u64>> {
    if ["-1", "infinite", "unlimited"].iter().any(|word| word.eq_ignore_ascii_case(text)) {
        return Some(None);
    }
    let (days, clock) = text.split_once('-').map_or((None, text), |(days, clock)| (Some(days), clock));
    let number = |field: &str| field.parse::<u32>().ok().map(u64::from);
    let fields: Vec<u64> = clock.split(':').map(number).collect::<Option<_>>()?;
    let units: &[u64] = match (days, fields.len()) {
        (_, 4..) => return None,
        (None, ..=2) => &[60, 1],
        _ => &[3600, 60, 1],
    };
    let seconds = days.map_or(Some(0), number)? * 86_400
        + fields.iter().zip(units).map(|(field, unit)| field * unit).sum::<u64>();
    (seconds < 100 * 366 * 86_400).then(|| Some(seconds.div_ceil(60) * 60_000).filter(|limit| *limit > 0))
}

/// A bare number is MiB.
pub fn parse_memory(text: &str) -> Option<u64> {
    let is_bare = text.ends_with(|c: char| c.is_ascii_digit());
    parse_size(&format!("{text}{}", if is_bare { "M" } else { "" })).ok().map(|bytes| bytes.next_multiple_of(1 << 20))
}

/// `[B:]SIGNAL[@SECONDS]`.
pub fn parse_warning(text: &str) -> Option<Warning> {
    let (flags, rest) = text.split_once(':').unwrap_or(("", text));
    let (name, seconds) = rest.split_once('@').unwrap_or((rest, "60"));
    let reach = if flags.contains(['B', 'b']) { Reach::Command } else { Reach::Steps };
    let warning = Warning {
        signal: TaskSignal { number: TaskSignal::number_of(name)?, reach },
        lead_ms: 1000 * u64::from(seconds.parse::<u16>().ok()?),
    };
    flags.chars().all(|flag| "BbRr".contains(flag)).then_some(warning)
}

/// A time of day alone is today's; `looks_ahead` makes one that has passed tomorrow's.
pub fn parse_moment(text: &str, looks_ahead: bool) -> Option<Timestamp> {
    let (text, now) = (text.to_ascii_lowercase(), Timestamp::now());
    if let Some(offset) = text.strip_prefix("now") {
        let unit = offset.trim_start_matches(['+', '-']).trim_start_matches(|c: char| c.is_ascii_digit());
        let count: i32 = if offset.is_empty() { 0 } else { offset[..offset.len() - unit.len()].parse().ok()? };
        let span = Duration::from_secs(
            UNITS.iter().find(|(name, _)| name.starts_with(unit.trim()))?.1 * u64::from(count.unsigned_abs()),
        );
        return Some(if count < 0 { now.minus(span) } else { now.plus(span) });
    }
    let today = display_zone().to_datetime(now.to_jiff()).date();
    let at = Timestamp::of_local;
    let on_any_day = |time: Time| {
        at(today.to_datetime(time))
            .filter(|at| !looks_ahead || *at > now)
            .or_else(|| at(today.tomorrow().ok()?.to_datetime(time)))
    };
    let (date, time) = match text.rsplit_once(['t', '-', ' ']).filter(|(_, time)| time.contains(':')) {
        Some((date, time)) => (date, parse_clock(time)?),
        None => match parse_clock(&text) {
            Some(time) => return on_any_day(time),
            None => (&*text, Time::midnight()),
        },
    };
    at(parse_date(date, today)?.to_datetime(time))
}

fn parse_clock(text: &str) -> Option<Time> {
    if let Some((_, hour)) = HOURS.iter().find(|(name, _)| *name == text) {
        return Time::new(*hour, 0, 0, 0).ok();
    }
    ["%I:%M:%S%p", "%I:%M%p", "%I%p", "%H:%M:%S", "%H:%M"]
        .iter()
        .find_map(|form| Time::strptime(form, text.replace(' ', "")).ok())
}

fn parse_date(text: &str, today: Date) -> Option<Date> {
    let in_this_year = |form: &&str| Date::strptime(format!("{form} %Y"), format!("{text} {}", today.year())).ok();
    match text {
        "today" => Some(today),
        "tomorrow" => today.tomorrow().ok(),
        _ => ["%m/%d", "%m.%d", "%m%d"].iter().find_map(in_this_year).or_else(|| {
            ["%Y-%m-%d", "%m/%d/%y", "%m.%d.%y", "%m%d%y"].iter().find_map(|form| Date::strptime(form, text).ok())
        }),
    }
}

/// As `SLURM_TIME_FORMAT` says, if that is a format for `strftime`.
pub fn moment(time: Option<Timestamp>, otherwise: &str) -> String {
    static FORMAT: LazyLock<Option<String>> =
        LazyLock::new(|| std::env::var("SLURM_TIME_FORMAT").ok().filter(|format| format.contains('%')));
    time.map_or(otherwise.into(), |time| local(time, FORMAT.as_deref().unwrap_or("%Y-%m-%dT%H:%M:%S")))
}

pub fn date_line() -> String {
    local(Timestamp::now(), "%a %b %d %H:%M:%S %Y")
}

/// `[D-]HH:MM:SS`.
pub fn long_span(seconds: u64) -> String {
    let clock = format!("{:02}:{:02}:{:02}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
    if seconds < 86_400 { clock } else { format!("{}-{clock}", seconds / 86_400) }
}

/// Without leading zeros, down to `M:SS`.
pub fn short_span(seconds: u64) -> String {
    let long = long_span(seconds);
    let text = long.strip_prefix("00:").unwrap_or(&long);
    text.strip_prefix('0').unwrap_or(text).into()
}

/// In the largest unit that leaves a whole number.
pub fn size(bytes: u64) -> String {
    let power = (2..5).rfind(|power| bytes.is_multiple_of(1 << (10 * power))).unwrap_or(2);
    if bytes == 0 { "0".into() } else { format!("{}{}", bytes.div_ceil(1 << (10 * power)), ["M", "G", "T"][power - 2]) }
}

pub fn or_null(text: Option<&str>) -> String {
    text.filter(|text| !text.is_empty()).unwrap_or("(null)").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_have_six_forms_and_round_up_to_minutes() {
        let minutes = ["90", "1:30", "1:00:00", "1-2", "1-2:3", "1-2:3:4", "0", "UNLIMITED"]
            .map(|text| parse_limit(text).unwrap().map(|limit| limit / 60_000));
        assert_eq!(minutes, [Some(90), Some(2), Some(60), Some(1560), Some(1563), Some(1564), None, None]);
        assert_eq!(["soon", "1:2:3:4", "1-", "5m", "-5"].map(parse_limit), [None; 5]);
        assert_eq!([0, 59, 600, 3600, 90_061].map(short_span), ["0:00", "0:59", "10:00", "1:00:00", "1-01:01:01"]);
    }

    #[test]
    fn moments_are_read_in_slurms_forms() {
        let read = |text| parse_moment(text, true).map(|at| local(at, "%F %T"));
        for text in ["2031-02-03T16:05", "02/03/31-16:05:00", "020331-4:05pm"] {
            assert_eq!(read(text).unwrap(), "2031-02-03 16:05:00", "{text}");
        }
        assert!(read("teatime").unwrap().ends_with("16:00:00") && read("tomorrow").unwrap().ends_with("00:00:00"));
        let ahead = |text| parse_moment(text, true).unwrap().since(Timestamp::now()).as_secs_f64().round();
        assert_eq!(
            ["now", "now+90", "now+2hours", "now+1minute", "now-1day"].map(ahead),
            [0.0, 90.0, 7200.0, 60.0, 0.0]
        );
        assert_eq!(["now+", "now+1year", "25:00", "x"].map(read), [None, None, None, None]);
    }
}
