//! A real scheduler, with 8 CPUs, on loopback.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard};

use dunlin::model::locked;

/// They use fixed ports.
static TURNS: [Mutex<()>; 2] = [Mutex::new(()), Mutex::new(())];

pub struct Peer {
    script: PathBuf,
    folder: tempfile::TempDir,
    _turn: MutexGuard<'static, ()>,
}

pub fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

impl Peer {
    pub fn start(system: &str, settings: &[(&str, &str)]) -> Self {
        let turn = locked(&TURNS[usize::from(system == "slurm")]);
        let peer = Self {
            script: in_project(&format!("bench/peers/{system}")),
            folder: tempfile::tempdir().unwrap(),
            _turn: turn,
        };
        assert!(peer.command("up").args(["2", "4"]).envs(settings.iter().copied()).status().unwrap().success());
        peer
    }

    fn command(&self, action: &str) -> Command {
        let mut command = Command::new(&self.script);
        command.arg(action).arg(self.folder.path());
        command
    }

    /// Shell code after which its commands reach it.
    pub fn setup(&self) -> String {
        String::from_utf8(self.command("env").output().unwrap().stdout).unwrap()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.command("down").status().unwrap();
    }
}
