//! Other schedulers' commands. The one binary serves them under their names, and they only translate.

mod columns;
mod getopt;
mod slurm;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use clap::{Args, ValueEnum};
use futures_util::future::LocalBoxFuture;

use super::Place;
use super::error::{Done, Failure};
use super::output::say;

#[derive(Args)]
pub struct Shims {
    /// Whose commands
    system: System,
    /// The folder, to be put first on PATH
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum System {
    Slurm,
}

pub struct Shim {
    name: &'static str,
    /// The exit code after wrong options.
    usage_code: u8,
    main: fn(Place, Vec<OsString>) -> LocalBoxFuture<'static, Done>,
}

pub fn named(program: &Path) -> Option<&'static Shim> {
    slurm::COMMANDS.iter().find(|shim| program.ends_with(shim.name))
}

impl Shim {
    /// Returns the exit code.
    pub fn run(&self, place: Place) -> u8 {
        let (code, message) = match super::block_on((self.main)(place, std::env::args_os().skip(1).collect())) {
            Ok(()) | Err(Failure::ClosedPipe) => return 0,
            Err(Failure::Exit(code)) => return code,
            Err(Failure::Usage(message)) => (self.usage_code, message),
            Err(Failure::Refused(message) | Failure::Unreachable(message) | Failure::TimedOut(message)) => (1, message),
        };
        say!("{}: error: {message}", self.name);
        code
    }
}

impl Shims {
    pub fn execute(self) -> Done {
        let (System::Slurm, binary) = (self.system, std::env::current_exe()?);
        let links: Vec<PathBuf> = slurm::COMMANDS.iter().map(|shim| self.folder.join(shim.name)).collect();
        link(&binary, &self.folder, &links)?;
        let folder = std::path::absolute(&self.folder)?;
        say!(
            "made {} commands; to use them: export PATH={}:$PATH",
            links.len(),
            shlex::try_quote(&folder.to_string_lossy()).unwrap_or_default()
        );
        Ok(())
    }
}

/// Only links to a dunlin are replaced, so the real commands come to no harm.
fn link(binary: &Path, folder: &Path, links: &[PathBuf]) -> anyhow::Result<()> {
    let is_ours = |link: &Path| link.read_link().is_ok_and(|target| target.file_name() == binary.file_name());
    if let Some(other) = links.iter().find(|link| link.symlink_metadata().is_ok() && !is_ours(link)) {
        bail!("{} is there already, and is not dunlin's; choose another folder", other.display());
    }
    std::fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    for link in links.iter().filter(|link| link.read_link().ok().as_deref() != Some(binary)) {
        let _ = std::fs::remove_file(link);
        std::os::unix::fs::symlink(binary, link).with_context(|| format!("cannot make {}", link.display()))?;
    }
    Ok(())
}
