//! `shims`. Each command is a link to a link that is named after its system, which leads to the binary.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use clap::Args;

use super::{SYSTEMS, Shim};
use crate::cli::error::Done;
use crate::cli::output::say;

const PREFIX: &str = ".dunlin-";
/// As many as the kernel follows.
const MOST_LINKS: usize = 40;

#[derive(Args)]
pub struct Shims {
    /// Whose commands
    #[arg(value_parser = SYSTEMS.map(|(name, ..)| name))]
    system: String,
    /// The folder, to be put first on PATH
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

impl Shims {
    pub fn execute(self) -> Done {
        let shims = SYSTEMS.iter().find(|(name, ..)| *name == self.system).map_or(&[][..], |(.., shims)| shims);
        link(&std::env::current_exe()?, &self.folder, &format!("{PREFIX}{}", self.system), shims)?;
        let folder = std::path::absolute(&self.folder)?.display().to_string();
        say!(
            "made {} commands; to use them: export PATH={}:$PATH",
            shims.len(),
            shlex::try_quote(&folder).unwrap_or_default()
        );
        Ok(())
    }
}

/// Only this system's own links are replaced, so other commands come to no harm.
fn link(binary: &Path, folder: &Path, hub: &str, shims: &[Shim]) -> anyhow::Result<()> {
    let links = Vec::from_iter(shims.iter().map(|shim| (folder.join(shim.name), Path::new(hub))));
    let is_right = |(link, target): &(PathBuf, &Path)| link.read_link().is_ok_and(|found| found == *target);
    if let Some((other, _)) = links.iter().find(|link| link.0.symlink_metadata().is_ok() && !is_right(link)) {
        bail!("{} is there already, and is another's; choose another folder", other.display());
    }
    std::fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    for (link, target) in links.into_iter().chain([(folder.join(hub), binary)]).filter(|link| !is_right(link)) {
        let _ = std::fs::remove_file(&link);
        std::os::unix::fs::symlink(target, &link).with_context(|| format!("cannot make {}", link.display()))?;
    }
    Ok(())
}

/// The link named after a system, of those that this process was started through.
fn own_hub() -> Option<PathBuf> {
    let called = std::path::absolute(OsStr::from_bytes(rustix::param::linux_execfn().to_bytes())).ok();
    let links = std::iter::successors(called, |link| Some(link.parent()?.join(link.read_link().ok()?)));
    links
        .take(MOST_LINKS)
        .find(|link| link.file_name().is_some_and(|name| name.as_bytes().starts_with(PREFIX.as_bytes())))
}

pub fn own_system() -> Option<String> {
    Some(own_hub()?.file_name()?.to_str()?.strip_prefix(PREFIX)?.into())
}

/// The one with the commands.
pub fn own_folder() -> Option<PathBuf> {
    own_hub()?.parent().map(Into::into)
}
