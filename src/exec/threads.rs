//! The variables by which libraries size their thread pools. Without them, most start a thread for each of the host's CPUs.

use crate::model::environment::THREAD_DEFAULTS;

/// OpenBLAS, MKL, BLIS and PyTorch fall back on `OMP_NUM_THREADS`. Their own variables stay unset, since they would win
/// over a script's `export OMP_NUM_THREADS`. All of these libraries heed the CPU affinity if nothing is set.
const HEED_AFFINITY: [&str; 6] = [
    "OMP_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "LOKY_MAX_CPU_COUNT",
    "GOMAXPROCS",
];
/// `os.cpu_count()` ignores the CPU affinity, and `multiprocessing` goes by that count.
const IGNORE_AFFINITY: [&str; 1] = ["PYTHON_CPU_COUNT"];

/// The variables for a process that has this many CPUs, but for those that the user has set. The last one lists the others.
pub fn defaults(cpus: u64, is_confined: bool, is_set: impl Fn(&str) -> bool) -> Vec<(&'static str, String)> {
    // `mpirun` binds each rank to a part of a confined task's CPUs, and a count for the whole task would be too high there.
    let by_affinity = if is_confined && cpus > 1 { &[] } else { &HEED_AFFINITY[..] };
    let names: Vec<&str> = by_affinity.iter().chain(&IGNORE_AFFINITY).copied().filter(|name| !is_set(name)).collect();
    let counts = names.iter().map(|name| (*name, cpus.max(1).to_string()));
    counts.chain([(THREAD_DEFAULTS, format!("{}:{}", cpus.max(1), names.join(",")))]).collect()
}
