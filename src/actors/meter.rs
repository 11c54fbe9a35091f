//! Mailbox metrics of one actor, or of all actors of one kind. They can be read while the actor is stuck.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use rustc_hash::FxHashMap;

use crate::messages::activity::Activity;
use crate::messages::views::{ActorView, WorstActor};
use crate::model::locked;

/// Percentiles and the busy share cover the present window and the one before it.
const WINDOW: Duration = Duration::from_secs(30);
pub const PANIC_VARIABLE: &str = "DUNLIN_PANIC";
const LONGEST_MICROS: u64 = 3_600_000_000;

pub struct Meter {
    name: String,
    summed: bool,
    pub(super) actors: AtomicU64,
    pub(super) depth: AtomicU64,
    pub(super) restarts: AtomicU64,
    handled: AtomicU64,
    /// Nanoseconds in handlers, and that messages have waited.
    spent: [AtomicU64; 2],
    /// `DUNLIN_PANIC=queue:100` makes that actor panic on its 100th message, to show that it is healed.
    panic_at: Option<u64>,
    /// The earlier window, then the present one.
    windows: Mutex<[Window; 2]>,
    /// Only for one actor, like the next two.
    work: Mutex<Work>,
    born: Instant,
    /// In microseconds from then: when a message was last taken, or came to an empty mailbox.
    moved_at: AtomicU64,
}

struct Work {
    present: Option<(Activity, Instant)>,
    busy_period: BusyPeriod,
}

/// What `doctor` wants to know of one actor.
pub struct ActorHealth {
    pub standstill: Option<(Option<Activity>, Duration)>,
    pub saturation: Option<Saturation>,
    pub recent_messages: u64,
    pub handle_median: Duration,
}

struct Window {
    began: Instant,
    wait: Histogram<u32>,
    handle: Histogram<u32>,
    busy: Duration,
    worst: Option<WorstActor>,
}

impl Window {
    fn new(began: Instant) -> Self {
        let histogram = || Histogram::new_with_max(LONGEST_MICROS, 2).expect("the bounds are constant");
        Self { began, wait: histogram(), handle: histogram(), busy: Duration::ZERO, worst: None }
    }
}

impl Meter {
    pub fn single(name: &str) -> Arc<Self> {
        Self::new(name, false)
    }

    pub fn summed(name: &str) -> Arc<Self> {
        Self::new(name, true)
    }

    fn new(name: &str, summed: bool) -> Arc<Self> {
        let now = Instant::now();
        let [actors, depth, restarts, handled] = [0; 4].map(AtomicU64::new);
        let windows = Mutex::new([Window::new(now), Window::new(now)]);
        let panic_at = std::env::var(PANIC_VARIABLE)
            .ok()
            .and_then(|drill| drill.strip_prefix(name)?.strip_prefix(':')?.parse().ok());
        let (work, moved_at) =
            (Mutex::new(Work { present: None, busy_period: BusyPeriod::new(now) }), AtomicU64::new(0));
        Arc::new(Self {
            name: name.into(),
            summed,
            actors,
            depth,
            restarts,
            handled,
            spent: Default::default(),
            panic_at,
            windows,
            work,
            born: now,
            moved_at,
        })
    }

    pub(super) fn note_arrival(&self, now: Instant) {
        // Before the depth rises, or a message to an idle actor would seem for a moment to have waited since the last.
        if self.depth.load(Ordering::Relaxed) == 0 {
            self.note_movement(now);
        }
        self.depth.fetch_add(1, Ordering::Release);
    }

    fn note_movement(&self, now: Instant) {
        self.moved_at.store(now.saturating_duration_since(self.born).as_micros() as u64, Ordering::Relaxed);
    }

    pub(super) fn begin(&self, activity: impl FnOnce() -> Activity, now: Instant) {
        if !self.summed {
            self.note_movement(now);
            locked(&self.work).present = Some((activity(), now));
        }
    }

    /// For how long it has been on one message, or without one has taken none of those that wait. None for a sum of actors.
    pub fn standstill(&self) -> Option<(Option<Activity>, Duration)> {
        let has_mail = !self.summed && self.depth.load(Ordering::Acquire) > 0;
        let waiting =
            has_mail.then(|| (None, self.born + Duration::from_micros(self.moved_at.load(Ordering::Relaxed))));
        let present = locked(&self.work).present.clone().map(|(activity, since)| (Some(activity), since));
        present.or(waiting).map(|(activity, since)| (activity, since.elapsed()))
    }

    /// None for a sum of actors.
    pub fn health(&self) -> Option<ActorHealth> {
        let now = Instant::now();
        let handle = {
            let [earlier, present] = &*self.windows(now);
            earlier.handle.clone() + &present.handle
        };
        (!self.summed).then(|| ActorHealth {
            standstill: self.standstill(),
            saturation: self.saturation(now),
            recent_messages: handle.len(),
            handle_median: Duration::from_micros(handle.value_at_quantile(0.5)),
        })
    }

    fn saturation(&self, now: Instant) -> Option<Saturation> {
        locked(&self.work).busy_period.saturation(now)
    }

    /// Since the start: in handlers, and by messages that waited.
    pub fn spent(&self) -> (Duration, Duration) {
        self.spent.each_ref().map(|nanos| Duration::from_nanos(nanos.load(Ordering::Relaxed))).into()
    }

    pub(super) fn count(&self) {
        let number = self.handled.fetch_add(1, Ordering::Relaxed) + 1;
        assert!(self.panic_at != Some(number), "a drill, asked for by {PANIC_VARIABLE}");
    }

    pub(super) fn record(&self, actor: &str, wait: Duration, began: Instant) {
        let now = Instant::now();
        let (wait_us, handle_us) = (wait.as_micros() as u64, (now - began).as_micros() as u64);
        for (sum, span) in self.spent.iter().zip([now - began, wait]) {
            sum.fetch_add(span.as_nanos() as u64, Ordering::Relaxed);
        }
        if !self.summed {
            let Work { present, busy_period } = &mut *locked(&self.work);
            present.take().into_iter().for_each(|(activity, _)| busy_period.record(activity, now - began, now));
        }
        let window = &mut self.windows(now)[1];
        window.wait.saturating_record(wait_us);
        window.handle.saturating_record(handle_us);
        window.busy += now - began;
        let latency_us = wait_us + handle_us;
        if self.summed && window.worst.as_ref().is_none_or(|worst| latency_us > worst.latency_us) {
            window.worst = Some(WorstActor { name: actor.into(), latency_us });
        }
    }

    pub fn view(&self) -> ActorView {
        let now = Instant::now();
        let [earlier, present] = &*self.windows(now);
        let p99 =
            |earlier: &Histogram<u32>, present: &Histogram<u32>| (earlier.clone() + present).value_at_quantile(0.99);
        ActorView {
            name: self.name.clone(),
            count: self.actors.load(Ordering::Relaxed),
            depth: self.depth.load(Ordering::Relaxed),
            handled: self.handled.load(Ordering::Relaxed),
            wait_p99_us: p99(&earlier.wait, &present.wait),
            handle_p99_us: p99(&earlier.handle, &present.handle),
            busy: (earlier.busy + present.busy).div_duration_f64(now - earlier.began).min(1.0),
            restarts: self.restarts.load(Ordering::Relaxed),
            worst: earlier.worst.iter().chain(&present.worst).max_by_key(|worst| worst.latency_us).cloned(),
        }
    }

    fn windows(&self, now: Instant) -> MutexGuard<'_, [Window; 2]> {
        let mut windows = locked(&self.windows);
        let age = now.saturating_duration_since(windows[1].began);
        if age >= WINDOW {
            let past = std::mem::replace(&mut windows[1], Window::new(now));
            windows[0] = if age < 2 * WINDOW { past } else { Window::new(now - WINDOW) };
        }
        windows
    }
}

/// An actor is saturated while it spends this much of each such span in handlers.
const SATURATED: (f64, Duration) = (0.7, Duration::from_secs(1));
const MOST_ACTIVITIES: usize = 256;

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
