//! A helper on the host that a job came from. Its stdin leads to the server.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::fs::{MemfdFlags, Mode, memfd_create};
use rustix::process::{Signal, getpid};
use tokio::net::UnixStream;
use tokio::signal::unix::{SignalKind, signal};

use crate::client::{self, archive, staging};
use crate::compat::condor_log_writer::CondorLogWriter;
use crate::compat::job::user_log::LOG_WRITER_IDLE;
use crate::exec::{process, tree, users};
use crate::messages::wire::helper::HomeHelperRequest;
use crate::model::environment::Environment;
use crate::model::text::OsText;
use crate::net::blob_stream;
use crate::net::connection::{Connection, Stream};
use std::path::PathBuf;

const NOTICE_TIME: Duration = Duration::from_secs(60);

/// The main function of a helper on the host that a job came from. Returns the exit code.
pub fn at_home(user: Option<String>, group: Option<String>) -> u8 {
    let changed = process::close_inherited_descriptors().map_err(|error| error.to_string()).and_then(|()| {
        let Some(user) = user else { return Ok(()) };
        let login = users::login_with_group(&user, group.as_deref())
            .map_err(|cause| format!("the user {user} {cause} on the host that the job came from"))?;
        users::become_user(&login).map_err(|error| format!("cannot become {user}: {error}"))
    });
    client::block_on(obey(changed)).flatten().is_err().into()
}

async fn obey(changed_user: Result<(), String>) -> io::Result<()> {
    let socket = std::os::unix::net::UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.set_nonblocking(true)?;
    let mut server = Connection::new(Stream::Unix(UnixStream::from_std(socket)?));
    let Some(order) = server.receive().await? else { return Ok(()) };
    let enter = |()| match &order {
        HomeHelperRequest::Notify { folder, umask, .. } | HomeHelperRequest::Deliver { folder, umask } => {
            rustix::process::umask(Mode::from_bits_truncate(*umask));
            std::env::set_current_dir(folder.as_os_str()).map_err(|error| format!("cannot enter {folder}: {error}"))
        }
        HomeHelperRequest::Send(_) | HomeHelperRequest::Log(_) => Ok(()),
    };
    match (changed_user.and_then(enter), order) {
        (Ok(()), HomeHelperRequest::Send(paths)) => {
            server.send(&Ok::<(), String>(())).await?;
            let paths: Vec<PathBuf> = paths.iter().map(|path| path.as_os_str().into()).collect();
            blob_stream::send(&mut server, move |packer| archive::pack(&paths, true, packer))
                .await
                .map_err(io::Error::other)
        }
        (Ok(()), HomeHelperRequest::Log(mut page)) => {
            // Writing logs runs at a low priority, so that a flood of events gives way to what people are waiting for.
            let _ = rustix::process::nice(5);
            let mut log_writer = CondorLogWriter::new();
            loop {
                server.send(&log_writer.write(*page)).await?;
                let Ok(Ok(Some(HomeHelperRequest::Log(next)))) =
                    tokio::time::timeout(LOG_WRITER_IDLE, server.receive()).await
                else {
                    return Ok(());
                };
                page = next;
            }
        }
        (Ok(()), HomeHelperRequest::Notify { code, environment, .. }) => {
            server.send(&notify(&code, &environment).await.map_err(|error| error.to_string())).await
        }
        (Ok(()), HomeHelperRequest::Deliver { .. }) => {
            server.send(&Ok::<(), String>(())).await?;
            staging::take_results(&mut server).await.map(drop).map_err(io::Error::other)
        }
        (failure, _) => server.send(&failure).await,
    }
}

/// Runs a job's `--on-end` command. Like a task, that leaves no process behind.
async fn notify(code: &OsText, environment: &Environment) -> io::Result<()> {
    let said = File::from(memfd_create(c"on-end", MemfdFlags::CLOEXEC)?);
    let mut child_ended = signal(SignalKind::child())?;
    rustix::process::setsid()?;
    process::become_subreaper()?;
    let mut command = Command::new("/bin/sh");
    command.arg("-c").arg(code.as_os_str()).envs(environment.pairs());
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(said.try_clone()?).spawn()?;
    let ending = tokio::time::timeout(NOTICE_TIME, async {
        loop {
            match child.try_wait().transpose() {
                Some(status) => return status,
                None => child_ended.recv().await,
            };
        }
    });
    let ended = ending.await;
    // Leftover processes get time to finish, such as the `sendmail` that `mail` hands its message to.
    let leaving = async {
        while !matches!(process::reap(), process::Reaped::NoChildren) {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    let _ = tokio::time::timeout(if ended.is_ok() { NOTICE_TIME } else { Duration::ZERO }, leaving).await;
    tree::signal_descendants(getpid(), Signal::KILL);
    let status = ended.map_err(|_| io::Error::other(format!("it took over {NOTICE_TIME:?}")))??;
    let mut text = [0; 200];
    let length = said.read_at(&mut text, 0)?;
    let first_line = String::from_utf8_lossy(&text[..length]).lines().next().map(|line| format!(": {line}"));
    if status.success() { Ok(()) } else { Err(io::Error::other(format!("{status}{}", first_line.unwrap_or_default()))) }
}
