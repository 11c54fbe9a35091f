//! What an actor spends its time on, and for whom.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::model::ids::JobId;

/// An actor is saturated while it spends this much of each such span in handlers.
const SATURATED: (f64, Duration) = (0.7, Duration::from_secs(1));
const MOST_ACTIVITIES: usize = 256;

tokio::task_local! {
    /// The request that a Session is serving, to which whatever it asks of the Queue is put down.
    pub static REQUEST: Activity;
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Activity {
    pub what: &'static str,
    pub cause: Cause,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Cause {
    Unknown,
    User(Arc<str>),
    Job(JobId),
}

impl Activity {
    pub fn plain(what: &'static str) -> Self {
        Self { what, cause: Cause::Unknown }
    }

    pub fn for_job(what: &'static str, job: Option<JobId>) -> Self {
        Self { what, cause: job.map_or(Cause::Unknown, Cause::Job) }
    }

    pub fn of_caller() -> Self {
        REQUEST.try_with(Self::clone).unwrap_or(Self::plain("housekeeping"))
    }
}

impl fmt::Display for Activity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cause {
            Cause::Unknown => f.write_str(self.what),
            Cause::User(user) => write!(f, "`{}` of the user {user}", self.what),
            Cause::Job(job) => write!(f, "{} for job {job}", self.what),
        }
    }
}

/// The present stretch in which an actor has had next to no rest.
pub struct BusyPeriod {
    span_began: Instant,
    span_busy: Duration,
    /// None unless the last span was saturated.
    since: Option<Instant>,
    spent: FxHashMap<Activity, Duration>,
}

pub struct Saturation {
    pub length: Duration,
    /// The largest first, each with its part of the actor's work.
    pub activities: Vec<(Activity, f64)>,
}

impl BusyPeriod {
    pub fn new(now: Instant) -> Self {
        Self { span_began: now, span_busy: Duration::ZERO, since: None, spent: FxHashMap::default() }
    }

    pub fn record(&mut self, activity: Activity, took: Duration, now: Instant) {
        self.span_busy += took;
        if self.since.is_some() {
            let is_new = self.spent.len() >= MOST_ACTIVITIES && !self.spent.contains_key(&activity);
            *self.spent.entry(if is_new { Activity::plain(activity.what) } else { activity }).or_default() += took;
        }
        let span = now.saturating_duration_since(self.span_began);
        if span >= SATURATED.1 {
            if self.span_busy.div_duration_f64(span) >= SATURATED.0 {
                self.since.get_or_insert(self.span_began);
            } else {
                self.since = None;
                self.spent.clear();
            }
            (self.span_began, self.span_busy) = (now, Duration::ZERO);
        }
    }

    pub fn saturation(&self, now: Instant) -> Option<Saturation> {
        let since = self.since.filter(|_| now.saturating_duration_since(self.span_began) < 2 * SATURATED.1)?;
        let total: Duration = self.spent.values().sum();
        let mut activities: Vec<_> =
            self.spent.iter().map(|(activity, took)| (activity.clone(), took.div_duration_f64(total))).collect();
        activities.sort_by(|(_, one), (_, other)| other.total_cmp(one));
        Some(Saturation { length: now - since, activities })
    }
}
