//! Wall-clock time as it is stored and shown. Deadlines never use it.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jiff::tz::TimeZone;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Invalid;

/// The user's, or None if their `TZ` is not understood.
static ZONE: LazyLock<Option<TimeZone>> = LazyLock::new(|| {
    // `TimeZone::system` lists the whole database of zones first, which takes as long as the rest of a command.
    let of_host = || TimeZone::tzif("local", &std::fs::read("/etc/localtime").ok()?).ok();
    let Some(name) = std::env::var_os("TZ") else { return Some(of_host().unwrap_or(TimeZone::UTC)) };
    let zone = TimeZone::try_system().ok();
    if zone.is_none() {
        eprintln!(
            "warning: TZ={name:?} is not understood, so times are shown in UTC; name a zone, as in TZ=Europe/Berlin"
        );
    }
    zone
});

/// For showing a time.
pub fn display_zone() -> TimeZone {
    ZONE.clone().unwrap_or(TimeZone::UTC)
}

/// For reading a time without an offset. A guess would start the job hours early or late.
pub fn local_zone() -> Result<&'static TimeZone, Invalid> {
    let advice = "TZ is not understood; name a zone there, or give the time an offset, as in 2027-03-01T08:00+01:00";
    ZONE.as_ref().ok_or_else(|| Invalid(advice.into()))
}

/// Microseconds since the Unix epoch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, schemars::JsonSchema)]
#[schemars(with = "String", description = "RFC 3339, in UTC.", extend("format" = "date-time"))]
pub struct Timestamp(pub i64);

impl Timestamp {
    /// Later than any real time.
    pub const NEVER: Self = Self(i64::MAX);

    pub fn now() -> Self {
        Self::of(SystemTime::now())
    }

    pub fn of(time: SystemTime) -> Self {
        Self(time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as i64))
    }

    /// For a time that a node has just reported. Its clock is more exact than the report's arrival, unless it is wrong.
    pub fn if_plausible(self, now: Self) -> Self {
        if self <= now && now.since(self) < Duration::from_secs(1) { self } else { now }
    }

    /// Zero if `earlier` is not earlier.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0).max(0) as u64)
    }

    pub fn minus(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(i64::try_from(span.as_micros()).unwrap_or(i64::MAX)))
    }

    pub fn plus(self, span: Duration) -> Self {
        Self(self.0.saturating_add(i64::try_from(span.as_micros()).unwrap_or(i64::MAX)))
    }

    /// None if it is out of range, or the user's zone is not known.
    pub fn of_local(time: jiff::civil::DateTime) -> Option<Self> {
        Some(Self(local_zone().ok()?.to_timestamp(time).ok()?.as_microsecond()))
    }

    pub fn to_jiff(self) -> jiff::Timestamp {
        jiff::Timestamp::from_microsecond(self.0).unwrap_or_default()
    }
}

/// RFC 3339, in UTC, with microseconds.
impl std::fmt::Display for Timestamp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:.6}", self.to_jiff())
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() { serializer.collect_str(self) } else { serializer.serialize_i64(self.0) }
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            return i64::deserialize(deserializer).map(Self);
        }
        let time: jiff::Timestamp = String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)?;
        Ok(Self(time.as_microsecond()))
    }
}
