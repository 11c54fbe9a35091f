//! A seeded mix of wide and narrow, long and short jobs. The simulation replays it, and so do real clusters.

use std::time::Duration;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

pub struct Mix {
    pub nodes: usize,
    pub cpus: u64,
    pub jobs: usize,
    pub users: u32,
    /// The shortest job's length.
    pub unit: Duration,
}

pub struct Planned {
    pub arrives: Duration,
    pub user: u32,
    pub cpus: u64,
    pub length: Duration,
    pub limit: Duration,
}

/// Waits are in seconds.
#[derive(Clone, Copy)]
pub struct Judged {
    /// In percent, from the first submit to the last end.
    pub utilisation: f64,
    pub mean_wait: f64,
    /// Of jobs that take less than half of a node, and of the others.
    pub narrow_wait: f64,
    pub wide_wait: f64,
}

/// A fifth of the jobs take half of a node or all of it, and a fifth are long. Users ask for up to twice the time that they
/// need. Work arrives as fast as the cluster could do it with no gaps.
pub fn generate(mix: &Mix, seed: u64) -> Vec<Planned> {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let mut jobs: Vec<Planned> = (0..mix.jobs)
        .map(|_| {
            let cpus = if rng.random_bool(0.2) {
                mix.cpus / rng.random_range(1..=2)
            } else {
                rng.random_range(1..=mix.cpus / 4)
            };
            let units = if rng.random_bool(0.2) { rng.random_range(6..=12) } else { rng.random_range(1..=3) };
            let (length, limit) = (mix.unit * units, mix.unit * rng.random_range(units + 1..=2 * units));
            Planned { arrives: Duration::ZERO, user: rng.random_range(0..mix.users), cpus, length, limit }
        })
        .collect();
    let span = Duration::from_secs_f64(work(&jobs) / (mix.nodes as u64 * mix.cpus) as f64);
    let mut arrivals: Vec<Duration> = jobs.iter().map(|_| span.mul_f64(rng.random())).collect();
    arrivals.sort();
    jobs.iter_mut().zip(arrivals).for_each(|(job, arrives)| job.arrives = arrives);
    jobs
}

fn work(jobs: &[Planned]) -> f64 {
    jobs.iter().map(|job| job.cpus as f64 * job.length.as_secs_f64()).sum()
}

pub fn judge(mix: &Mix, jobs: &[Planned], starts: &[Duration]) -> Judged {
    let end = jobs.iter().zip(starts).map(|(job, start)| *start + job.length).max().unwrap_or_default();
    let mean_wait = |counts: &dyn Fn(u64) -> bool| {
        let chosen = jobs.iter().zip(starts).filter(|(job, _)| counts(job.cpus));
        let waits: Vec<f64> = chosen.map(|(job, start)| start.saturating_sub(job.arrives).as_secs_f64()).collect();
        waits.iter().sum::<f64>() / waits.len() as f64
    };
    Judged {
        utilisation: 100.0 * work(jobs) / (mix.nodes as u64 * mix.cpus) as f64 / end.as_secs_f64(),
        mean_wait: mean_wait(&|_| true),
        narrow_wait: mean_wait(&|cpus| cpus < mix.cpus / 2),
        wide_wait: mean_wait(&|cpus| cpus >= mix.cpus / 2),
    }
}
