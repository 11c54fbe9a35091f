//! A private Slurm cluster on loopback.

use std::path::Path;
use std::process::{Command, Stdio};

use crate::cluster::{command, timed, wait_until};

/// For Slurm's own `squeue`, or dunlin's.
pub fn await_empty_queue(squeue: impl Fn() -> Command) {
    let listing = || squeue().arg("-h").stdout(Stdio::piped()).output();
    wait_until("the queue is empty", || listing().is_ok_and(|listing| listing.stdout.is_empty()));
}

pub struct Slurm(tempfile::TempDir);

impl Slurm {
    /// `settings` are variables of bench/peers/slurm. Without any, it is tuned for short jobs.
    pub fn start(nodes: usize, cpus: u64, settings: &[(&str, &str)]) -> Option<Self> {
        if !Path::new("/usr/sbin/slurmctld").exists() {
            eprintln!("Slurm is not installed, so it is left out");
            return None;
        }
        let slurm = crate::shared::is_root("Slurm").then(|| Self(tempfile::tempdir().expect("a temporary folder")))?;
        timed(slurm.script("up").args([nodes.to_string(), cpus.to_string()]).envs(settings.iter().copied()));
        Some(slurm)
    }

    pub fn folder(&self) -> &Path {
        self.0.path()
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = command(program);
        command.env("SLURM_CONF", self.folder().join("slurm.conf"));
        command
    }

    fn script(&self, action: &str) -> Command {
        let mut script = command(concat!(env!("CARGO_MANIFEST_DIR"), "/bench/peers/slurm"));
        script.arg(action).arg(self.folder());
        script
    }
}

impl Drop for Slurm {
    fn drop(&mut self) {
        let _ = self.script("down").status();
    }
}
