//! The cluster's totals as of the last commit, and their course over time. Commits drive it, so it needs no timer.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use prometheus_client::metrics::histogram::Histogram;

use crate::messages::batch::{Batch, Change};
use crate::messages::monitoring::{History, Point, Span};
use crate::model::locked;
use crate::model::outcome::Reason;
use crate::model::time::Timestamp;
use crate::store::{Totals, TotalsCache};

/// For each `Span`: the seconds of a step, and how many steps are kept.
const SERIES: [(u64, usize); 3] = [(2, 150), (30, 120), (600, 144)];
const COMMIT_BOUNDS: [f64; 13] = [0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5, 10.0];
const START_BOUNDS: [f64; 15] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0, 15.0, 60.0, 300.0, 1800.0, 7200.0, 86400.0];

pub struct ClusterStats {
    readings: Mutex<Readings>,
    pub commit_seconds: Histogram,
    pub start_seconds: Histogram,
}

struct Readings {
    totals: Totals,
    /// The attempts that have ended since the server started, counted by why they failed. None counts those that
    /// succeeded.
    attempts: BTreeMap<Option<Reason>, u64>,
    series: [Series; 3],
}

struct Series {
    step: Duration,
    capacity: usize,
    points: VecDeque<Point>,
    /// The step that is under way. It has sums where a finished one has means.
    open: Point,
    ends: Instant,
    counted_until: Instant,
    start_micros: hdrhistogram::Histogram<u32>,
}

impl Series {
    fn new((seconds, capacity): (u64, usize)) -> Self {
        let (step, now) = (Duration::from_secs(seconds), Instant::now());
        let start_micros = hdrhistogram::Histogram::new_with_max(1 << 45, 2).expect("the bounds are constant");
        Self {
            step,
            capacity,
            points: VecDeque::new(),
            open: Point::default(),
            ends: now + step,
            counted_until: now,
            start_micros,
        }
    }

    /// Brings the series up to `now`, given that the cluster's totals have been `totals` since the last call.
    fn advance(&mut self, now: Instant, totals: &Totals) {
        loop {
            let until = now.min(self.ends);
            let span = until - std::mem::replace(&mut self.counted_until, until);
            self.open.cpus_used += totals.nodes.cpus_used as f64 * span.as_secs_f64();
            if now < self.ends {
                return;
            }
            self.close(Timestamp::now().minus(now - self.ends), totals);
            // After a long silence most steps are skipped, since they would only be dropped again.
            let missed = ((now - self.ends).as_secs() / self.step.as_secs()).saturating_sub(self.capacity as u64);
            self.counted_until += self.step * missed as u32;
            self.ends = self.counted_until + self.step;
        }
    }

    fn close(&mut self, at: Timestamp, totals: &Totals) {
        let (sums, seconds, starts) = (std::mem::take(&mut self.open), self.step.as_secs_f64(), &mut self.start_micros);
        let start = |share| (!starts.is_empty()).then(|| starts.value_at_quantile(share) as f64 / 1e6);
        if self.points.len() == self.capacity {
            self.points.pop_front();
        }
        self.points.push_back(Point {
            at,
            succeeded: sums.succeeded / seconds,
            failed: sums.failed / seconds,
            cpus_used: sums.cpus_used / seconds,
            cpus: totals.nodes.cpus,
            waiting_tasks: totals.queue.tasks.waiting,
            start_median_seconds: start(0.5),
            start_worst_seconds: start(1.0),
        });
        starts.reset();
    }
}

impl ClusterStats {
    pub fn new(totals: Totals) -> Self {
        Self {
            readings: Mutex::new(Readings { totals, attempts: BTreeMap::new(), series: SERIES.map(Series::new) }),
            commit_seconds: Histogram::new(COMMIT_BOUNDS),
            start_seconds: Histogram::new(START_BOUNDS),
        }
    }

    pub fn observe(&self, batch: &Batch, totals_cache: &TotalsCache, took: Duration) {
        self.commit_seconds.observe(took.as_secs_f64());
        totals_cache.start_waits.iter().for_each(|wait| self.start_seconds.observe(wait.as_secs_f64()));
        let Readings { totals, attempts, series } = &mut *locked(&self.readings);
        let (mut succeeded, mut failed, now) = (0, 0, Instant::now());
        for change in &batch.changes {
            match if let Change::StepEnded { outcome, .. } = change { outcome.reason } else { continue } {
                None => succeeded += 1,
                Some(reason) => {
                    failed += u64::from(!matches!(
                        reason,
                        Reason::Cancelled | Reason::Preempted | Reason::Requeued | Reason::Evicted
                    ));
                    *attempts.entry(Some(reason)).or_default() += 1;
                }
            }
        }
        *attempts.entry(None).or_default() += succeeded;
        for series in series {
            series.advance(now, totals);
            series.open.succeeded += succeeded as f64;
            series.open.failed += failed as f64;
            totals_cache
                .start_waits
                .iter()
                .for_each(|wait| series.start_micros.saturating_record(wait.as_micros() as u64));
        }
        totals.clone_from(&totals_cache.totals);
    }

    pub fn totals(&self) -> Totals {
        locked(&self.readings).totals.clone()
    }

    pub fn attempts(&self, reason: Option<Reason>) -> u64 {
        locked(&self.readings).attempts.get(&reason).copied().unwrap_or(0)
    }

    pub fn history(&self, span: Span) -> History {
        let Readings { totals, series, .. } = &mut *locked(&self.readings);
        let series = &mut series[span as usize];
        series.advance(Instant::now(), totals);
        History { step_seconds: series.step.as_secs(), capacity: series.capacity, points: series.points.clone().into() }
    }
}
