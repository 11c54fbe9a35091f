//! The table of results, in Markdown, and the statistics that go into it.

use std::process::ExitCode;

pub struct Report {
    missed: usize,
}

/// What the ratio of dunlin's figure to the other must be.
#[derive(Clone, Copy)]
pub enum Goal {
    AtLeast(f64),
    AtMost(f64),
    None,
}

impl Report {
    pub fn start() -> Self {
        println!("| workload | dunlin | beside | ratio | goal |\n|---|---|---|---|---|");
        Self { missed: 0 }
    }

    /// `other` is what dunlin is compared with, if that was measured.
    pub fn row(&mut self, workload: &str, ours: f64, (name, other): (&str, Option<f64>), goal: Goal) {
        let Some(other) = other else { return println!("| {workload} | {} | | | |", figure(ours)) };
        let ratio = ours / other;
        let (goal, met) = match goal {
            Goal::AtLeast(bound) => (format!("≥ {bound}"), ratio >= bound),
            Goal::AtMost(bound) => (format!("≤ {bound}"), ratio <= bound),
            Goal::None => (String::new(), true),
        };
        self.missed += usize::from(!met);
        let verdict = if met { "" } else { " **missed**" };
        println!("| {workload} | {} | {name} {} | {} | {goal}{verdict} |", figure(ours), figure(other), figure(ratio));
    }

    pub fn figure(&mut self, workload: &str, ours: f64) {
        self.row(workload, ours, ("", None), Goal::None);
    }

    pub fn finish(self) -> ExitCode {
        if self.missed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    }
}

/// At least three significant digits.
fn figure(value: f64) -> String {
    let decimals = (2.0 - value.abs().max(1e-4).log10().floor()).max(0.0) as usize;
    format!("{value:.decimals$}")
}

pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}

pub fn median(values: &[f64]) -> f64 {
    quantile(values, 0.5)
}

pub fn worst(values: &[f64]) -> f64 {
    quantile(values, 1.0)
}

/// Runs `round` for each contender in turn, several times over, so that a change in the machine's mood falls on all
/// alike. Returns, for each contender, the median of each figure.
pub fn interleaved<C: Copy, const N: usize>(
    contenders: &[C],
    rounds: usize,
    mut round: impl FnMut(C) -> [f64; N],
) -> Vec<[f64; N]> {
    let rounds = std::env::var("ROUNDS").map_or(rounds, |text| text.parse().expect("ROUNDS is a number"));
    let results: Vec<Vec<[f64; N]>> = (0..rounds).map(|_| contenders.iter().map(|one| round(*one)).collect()).collect();
    let medians =
        |at: usize| std::array::from_fn(|figure| median(&results.iter().map(|r| r[at][figure]).collect::<Vec<_>>()));
    (0..contenders.len()).map(medians).collect()
}
