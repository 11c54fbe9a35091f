//! A point in time, as users write it.

use jiff::civil::Time;

use crate::model::Invalid;
use crate::model::time::{Timestamp, display_zone, local_zone};
use crate::model::units::parse_duration;

/// Times without an offset are local, and a time of day is the next such.
pub fn parse_moment(text: &str) -> Result<Timestamp, Invalid> {
    let (text, now) = (text.trim(), Timestamp::now());
    let local = Timestamp::of_local;
    let from_now = text.strip_prefix("now").unwrap_or(text).strip_prefix('+').or((!text.contains(':')).then_some(text));
    let time_of_day = || {
        let time: Time = format!("{text:0>5}").parse().ok().filter(|_| text.contains(':'))?;
        let today = display_zone().to_datetime(now.to_jiff()).date();
        local(today.to_datetime(time))
            .filter(|at| *at > now)
            .or_else(|| local(today.tomorrow().ok()?.to_datetime(time)))
    };
    (text == "now")
        .then_some(now)
        .or_else(|| Some(now.plus(parse_duration(from_now?).ok()?)))
        .or_else(|| Some(Timestamp(text.parse::<jiff::Timestamp>().ok()?.as_microsecond())))
        .or_else(|| local(text.parse().ok().filter(|_| text.contains('-'))?))
        .or_else(time_of_day)
        .ok_or_else(|| {
            let advice = "write a time as 2027-03-01T08:00, as 08:00, or from now as +2h";
            local_zone().err().unwrap_or(Invalid(advice.into()))
        })
}
