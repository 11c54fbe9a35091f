//! Starting a daemon from another dunlin process, and hearing from it when it is ready.
//!
//! The daemon answers on its stdout: one line for success, or why it could not start.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::process::{Child, Stdio};

use anyhow::{Context, bail};

use crate::exec::process;
use crate::model::state::named_enum;
use crate::net::folder::Folder;

const READY: &str = "ready\n";

named_enum!(
    /// Who started a daemon.
    Launch {
        // A user or a service manager.
        Foreground = "foreground",
        // `dunlin up`.
        Background = "background",
        // `dunlin run`. It lives only as long as its stdin is open, so it ends with its client, however that ends.
        Embedded = "embedded",
    }
);

impl Launch {
    /// `daemon` is `server` or `agent`. Returns once it is ready.
    pub fn start(self, daemon: &str, folder: &Folder, options: &[OsString]) -> anyhow::Result<Child> {
        let path = folder.log(daemon);
        let log = File::options().create(true).append(true).mode(0o600).open(&path);
        let mut command = process::own_binary();
        command
            .args([daemon, "--launch", self.name(), "--dir"])
            .arg(&folder.0)
            .args(options)
            .env_remove("DUNLIN_TOKEN");
        command.stdin(if self == Self::Embedded { Stdio::piped() } else { Stdio::null() }).stdout(Stdio::piped());
        command.stderr(log.with_context(|| format!("cannot write to {}", path.display()))?);
        let mut child = command.spawn().with_context(|| format!("cannot start the {daemon}"))?;
        let mut answer = String::new();
        BufReader::new(child.stdout.take().context("its stdout is a pipe")?).read_line(&mut answer)?;
        if answer != READY {
            child.wait()?;
            match answer.trim() {
                "" => bail!("the {daemon} ended as it started; see {}", path.display()),
                cause => bail!("{cause}"),
            }
        }
        Ok(child)
    }

    /// Whether the daemon is there for every user of the host.
    pub fn serves_all(self) -> bool {
        self != Self::Embedded && crate::net::unix::own_uid() == 0
    }

    /// The daemon's first act: it lets go of its starter's terminal and descriptors.
    pub fn detach(self) -> io::Result<()> {
        if self != Self::Foreground {
            process::close_inherited_descriptors()?;
            // It fails for an Agent that has started itself afresh, and so leads a session already.
            let _ = rustix::process::setsid();
            // Started through /proc/self/exe, it would be listed as "exe".
            rustix::thread::set_name(c"dunlin")?;
        }
        Ok(())
    }

    pub fn announce_ready(self) {
        // Holding on to the starter's folder would keep its file system from being unmounted.
        if self == Self::Background {
            let _ = std::env::set_current_dir("/");
        }
        self.answer(READY);
    }

    pub fn announce_failure(self, error: &anyhow::Error) {
        self.answer(&format!("{error:#}\n"));
    }

    fn answer(self, line: &str) {
        if self != Self::Foreground {
            // The starter may have gone, which is no reason to stop.
            let _ = io::stdout().write_all(line.as_bytes());
        }
    }

    /// Resolves when the daemon is asked to stop. The signal handlers are in place once this returns.
    pub fn stop_requested(self) -> io::Result<impl Future<Output = ()>> {
        let signalled = crate::exec::signals::termination(false)?;
        let (orphaned, is_orphaned) = tokio::sync::oneshot::channel();
        if self == Self::Embedded {
            std::thread::Builder::new().spawn(|| orphaned.send(io::stdin().read(&mut [0]).is_ok()))?;
        }
        Ok(async move {
            tokio::select! {
                _ = signalled => {}
                Ok(_) = is_orphaned => {}
            }
        })
    }
}
