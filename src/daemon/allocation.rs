//! What an agent that runs inside another scheduler's job has been given.

use std::process::Command;
use std::time::Duration;

use super::config::AgentConfig;
use crate::exec::hardware;
use crate::model::units::parse_duration;
use crate::model::{Invalid, invalid};

fn number(name: &str) -> Option<u64> {
    std::env::var(name).ok()?.parse().ok()
}

/// Fills in what the configuration leaves open. Returns the time that is left, where the scheduler tells.
pub fn take_over(config: &mut AgentConfig) -> Result<Option<Duration>, Invalid> {
    let Some(cpus) = ["SLURM_CPUS_ON_NODE", "NCPUS", "PBS_NUM_PPN", "NSLOTS"].into_iter().find_map(number) else {
        invalid!("--in-allocation needs the variables of a job of Slurm, PBS or Grid Engine");
    };
    let of_slurm =
        number("SLURM_MEM_PER_NODE").or(number("SLURM_MEM_PER_CPU").map(|each| each * cpus)).filter(|mib| *mib > 0);
    let (all, host_cpus) = (hardware::memory(), hardware::installed_cpus());
    // Unless a cgroup has cut it down already, the host's memory is shared out by CPUs.
    let share = all.min(hardware::installed_memory() / host_cpus * cpus.min(host_cpus));
    (config.cpus, config.mem) =
        (config.cpus.or(cpus.try_into().ok()), config.mem.or(of_slurm.map(|mib| mib << 20)).or(Some(share)));
    // A job that was given none must not take the host's.
    let has_gpus = std::env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|devices| !devices.is_empty());
    config.gpus = config.gpus.or(number("SLURM_GPUS_ON_NODE").map(|count| count as u32)).or((!has_gpus).then_some(0));
    Ok(left_by_slurm().or(number("PBS_WALLTIME").map(Duration::from_secs)))
}

fn left_by_slurm() -> Option<Duration> {
    let listing =
        Command::new("squeue").args(["-h", "-o", "%L", "-j", &std::env::var("SLURM_JOB_ID").ok()?]).output().ok()?;
    let left = String::from_utf8_lossy(&listing.stdout).trim().to_owned();
    parse_duration(&if left.matches(':').count() == 1 { format!("0:{left}") } else { left }).ok()
}
