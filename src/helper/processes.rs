//! Starting the processes of a step, and carrying their streams.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::io::FdFlags;
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde_bytes::ByteBuf;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader, Interest};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::mpsc;
use tokio::task::spawn_local;

use super::pmi::LINE_BYTES;
use super::step::StepContext;
use crate::exec::task_dir::NODE_VARIABLES;
use crate::exec::{context, hardware, threads};
use crate::messages::wire::tunnel::{FromStep, Launch, Ranks, Terminal, Window};
use crate::model::environment::{Environment, NO_LONE_RANKS, SHORT_TASK_FOLDER, TASK_VARIABLES};
use crate::model::spec::Stream;
use rustix::termios::{InputModes, OptionalActions, SpecialCodeIndex, tcgetattr, tcsetattr};

const READ_BYTES: usize = 64 << 10;
const GPU_VARIABLE: &str = "CUDA_VISIBLE_DEVICES";

/// How to start a step's processes on this node.
pub struct Recipe {
    words: Vec<OsString>,
    folder: PathBuf,
    environment: Option<Environment>,
}

pub struct Started {
    pub pid: Pid,
    /// The pipe or terminal for the process's input. Only the one process that gets input has this.
    pub input: Option<OwnedFd>,
    pub pmi: Option<OwnedWriteHalf>,
}

/// Where the processes' output goes, and where their PMI requests go, each with the place of its process.
#[derive(Clone)]
pub struct Outlets {
    pub output: mpsc::Sender<FromStep>,
    pub requests: mpsc::Sender<(usize, String)>,
}

impl Recipe {
    pub fn new(launch: &Launch, context: &StepContext) -> Self {
        let around = |scratch: &OsStr| {
            Some(Path::new(scratch).parent()?.as_os_str().as_bytes().to_vec()).filter(|path| path.len() > 1)
        };
        let theirs = launch.scratch.as_ref().and_then(|scratch| around(scratch.as_os_str()));
        let moved = theirs.zip(std::env::var_os("DUNLIN_SCRATCH").and_then(|scratch| around(&scratch)));
        let local =
            |text: &OsStr| moved.as_ref().map_or(text.into(), |(theirs, own)| replace(text.as_bytes(), theirs, own));
        let mut words: Vec<OsString> =
            context.command.iter().chain(&launch.command).map(|word| local(word.as_os_str())).collect();
        if words.is_empty() {
            words.push(std::env::var_os("SHELL").unwrap_or("/bin/sh".into()));
        }
        let environment = launch.environment.as_ref().map(|callers| {
            let mut variables: BTreeMap<OsString, OsString> =
                callers.pairs().map(|(name, value)| (name.into(), local(value))).collect();
            variables.extract_if(.., |name, value| is_callers_own(name, value)).for_each(drop);
            let is_local = |name: &OsString| TASK_VARIABLES.iter().chain(&NODE_VARIABLES).any(|local| name == local);
            let replaces_callers =
                |name: &OsString| callers.pairs().any(|(own, value)| own == name && is_callers_own(own, &local(value)));
            variables.extend(std::env::vars_os().filter(|(name, _)| is_local(name) || replaces_callers(name)));
            for name in context::HOST_NAME_VARIABLES {
                variables.entry(name.into()).and_modify(|value| *value = hardware::host_name().into());
            }
            Environment::of(variables)
        });
        let folder = launch.folder.as_ref().map_or(context.folder.clone(), |folder| local(folder.as_os_str()).into());
        Self { words, folder, environment }
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.words[0]);
        command.args(&self.words[1..]).current_dir(&self.folder);
        self.environment.iter().for_each(|environment| _ = command.env_clear().envs(environment.pairs()));
        command.env("PWD", &self.folder);
        command
    }

    pub fn explain(&self, error: &dyn std::error::Error) -> String {
        match self.folder.read_dir() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                format!("cannot enter {}: {error}", self.folder.display())
            }
            _ => format!("cannot run {}: {error}", self.words[0].display()),
        }
    }

    pub fn start_on_terminal(&self, terminal: &Terminal, outlets: &Outlets) -> io::Result<Started> {
        let (master, slave) = pty_process::blocking::open().map_err(io::Error::other)?;
        let master = OwnedFd::from(master);
        resize(&master, terminal.window)?;
        let mut settings = tcgetattr(&master)?;
        settings.special_codes[SpecialCodeIndex::VERASE] = terminal.erase;
        settings.input_modes.set(InputModes::IUTF8, terminal.is_utf8);
        tcsetattr(&master, OptionalActions::Now, &settings)?;
        let mut command = self.command();
        command.envs(terminal.kind.as_ref().map(|kind| ("TERM", kind.as_os_str())));
        let child = pty_process::blocking::Command::from(command).spawn(slave).map_err(io::Error::other)?;
        carry_output(master.try_clone()?, 0, Stream::Stdout, outlets)?;
        Ok(Started { pid: Pid::from_child(&child), input: Some(master), pmi: None })
    }

    /// The thread counts that dunlin has set are for the whole task, and a rank has only its part.
    fn thread_variables(&self, cpus: u64) -> Vec<(&'static str, String)> {
        let Some(environment) = &self.environment else { return Vec::new() };
        let is_default = environment.thread_defaults();
        let is_set =
            |name: &str| environment.get(name).is_some_and(|value| !is_default(name.as_bytes(), value.as_bytes()));
        threads::defaults(cpus, false, is_set)
    }

    /// Starts one process. `place` counts from 0 on this node. Each rank is bound to its part of the task's CPUs, if
    /// there are enough for all ranks.
    pub fn start(
        &self,
        place: usize,
        ranks: Option<&Ranks>,
        context: &StepContext,
        outlets: &Outlets,
    ) -> io::Result<Started> {
        let cpus = &context.cpus;
        let (mut command, rank) = (self.command(), ranks.map_or(0, |ranks| ranks.first) + place as u32);
        command.process_group(0).stdin(if rank == 0 { Stdio::piped() } else { Stdio::null() });
        let pmi = ranks.map(|ranks| offer_pmi(&mut command, ranks, rank)).transpose()?;
        if let Some(ranks) = ranks {
            command.envs(ranks.counters.iter().map(|(name, first)| (name, (*first as usize + place).to_string())));
            command.envs(own_gpus(ranks, place).map(|names| (GPU_VARIABLE, names)));
            let claimed = Some(ranks.cpus).filter(|cpus| *cpus > 0).unwrap_or(context.cpu_count);
            command.envs(self.thread_variables(claimed / u64::from(ranks.count.max(1))));
        }
        let each = ranks.map_or(0, |ranks| cpus.len() / ranks.count as usize);
        let mut child =
            on_cpus(&cpus[place * each..][..each], || command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn())?;
        let pipes = [child.stdout.take().map(OwnedFd::from), child.stderr.take().map(OwnedFd::from)];
        for (pipe, stream) in pipes.into_iter().flatten().zip([Stream::Stdout, Stream::Stderr]) {
            carry_output(pipe, rank, stream, outlets)?;
        }
        let pmi = pmi.map(|(ours, _)| carry_requests(ours, place, outlets));
        Ok(Started { pid: Pid::from_child(&child), input: child.stdin.take().map(OwnedFd::from), pmi })
    }
}

/// Whether a variable of the caller's is a path that only the caller's node has.
fn is_callers_own(name: &OsStr, value: &OsStr) -> bool {
    let is_path = context::PATH_VARIABLES.iter().any(|(known, _)| name == *known);
    is_path && (value.as_bytes().starts_with(SHORT_TASK_FOLDER.as_bytes()) || !Path::new(value).exists())
}

/// The GPUs that a rank may see. It is None for a rank that has all of the task's.
fn own_gpus(ranks: &Ranks, place: usize) -> Option<String> {
    let own = match ranks.gpus_per_rank as usize {
        0 => Some(&ranks.gpus[..]).filter(|gpus| !gpus.is_empty() || ranks.sees_no_gpus)?,
        each => ranks.gpus.chunks(each).nth(place)?,
    };
    let all = std::env::var(GPU_VARIABLE).ok()?;
    Some(own.iter().filter_map(|at| all.split(',').nth(*at as usize)).collect::<Vec<_>>().join(","))
}

fn replace(mut text: &[u8], old: &[u8], new: &[u8]) -> OsString {
    let mut replaced = Vec::new();
    while let Some(at) = text.windows(old.len()).position(|window| window == old) {
        replaced.extend([&text[..at], new].concat());
        text = &text[at + old.len()..];
    }
    OsString::from_vec([&replaced, text].concat())
}

/// Returns both ends of the rank's socket. The second is open across the next start only, so it must be dropped then.
fn offer_pmi(command: &mut Command, ranks: &Ranks, rank: u32) -> io::Result<(UnixStream, OwnedFd)> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    rustix::io::fcntl_setfd(&theirs, FdFlags::empty())?;
    let numbers = [
        (["PMI_RANK", "DUNLIN_RANK"], rank),
        (["PMI_SIZE", "DUNLIN_RANKS"], ranks.total),
        (["MPI_LOCALRANKID", "DUNLIN_LOCAL_RANK"], rank - ranks.first),
        (["MPI_LOCALNRANKS", "DUNLIN_LOCAL_RANKS"], ranks.count),
    ];
    numbers.iter().for_each(|(names, number)| _ = command.envs(names.map(|name| (name, number.to_string()))));
    command.env("PMI_FD", theirs.as_raw_fd().to_string());
    if ranks.total > 1 {
        // The namespace is refused only without a rank, and an agent that runs under PMIx has one.
        command.envs(NO_LONE_RANKS).env_remove("PMIX_RANK");
    }
    Ok((UnixStream::from_std(ours)?, theirs.into()))
}

/// Calls `start` with this thread bound to `cpus`, since a child inherits the CPUs of the thread that starts it. An
/// empty list binds nothing.
fn on_cpus<T>(cpus: &[usize], start: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    if cpus.is_empty() {
        return start();
    }
    let (before, mut set) = (sched_getaffinity(None)?, CpuSet::new());
    cpus.iter().for_each(|cpu| set.set(*cpu));
    sched_setaffinity(None, &set)?;
    let started = start();
    sched_setaffinity(None, &before)?;
    started
}

pub fn resize(terminal: impl AsFd, Window { rows, columns }: Window) -> io::Result<()> {
    let size = rustix::termios::Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(rustix::termios::tcsetwinsize(terminal, size)?)
}

#[allow(unsafe_code)]
fn watch(descriptor: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    rustix::io::ioctl_fionbio(&descriptor, true)?;
    // SAFETY: it is owned, so it stays open and the same.
    Ok(unsafe { AsyncFd::register(descriptor) }?)
}

fn carry_output(source: OwnedFd, rank: u32, stream: Stream, outlets: &Outlets) -> io::Result<()> {
    let (source, output) = (watch(source)?, outlets.output.clone());
    spawn_local(async move {
        let read = |source: &OwnedFd| {
            let mut data = Vec::with_capacity(READ_BYTES);
            rustix::io::read(source, rustix::buffer::spare_capacity(&mut data))?;
            Ok(ByteBuf::from(data))
        };
        // Reading from a terminal ends with an error, and not with an end of file.
        while let Ok(data) = source.async_io(Interest::READABLE, read).await
            && !data.is_empty()
            && output.send(FromStep::Output { rank, stream, data }).await.is_ok()
        {}
    });
    Ok(())
}

fn carry_requests(socket: UnixStream, place: usize, outlets: &Outlets) -> OwnedWriteHalf {
    let ((reader, writer), requests) = (socket.into_split(), outlets.requests.clone());
    spawn_local(async move {
        let mut reader = BufReader::new(reader);
        loop {
            let mut line = String::new();
            let read = (&mut reader).take(LINE_BYTES).read_line(&mut line).await;
            if read.is_err() || line.pop() != Some('\n') || requests.send((place, line)).await.is_err() {
                return;
            }
        }
    });
    writer
}

/// Writes input to a process, and confirms each piece, whether or not it could be written. An empty piece ends the
/// input.
pub fn carry_input(
    sink: OwnedFd,
    confirmations: mpsc::UnboundedSender<()>,
) -> io::Result<mpsc::UnboundedSender<ByteBuf>> {
    let (sink, (pieces, mut given)) = (watch(sink)?, mpsc::unbounded_channel::<ByteBuf>());
    spawn_local(async move {
        while let Some(piece) = given.recv().await.filter(|piece| !piece.is_empty()) {
            let mut rest = &piece[..];
            while !rest.is_empty()
                && let Ok(written) = sink.async_io(Interest::WRITABLE, |sink| Ok(rustix::io::write(sink, rest)?)).await
            {
                rest = &rest[written..];
            }
            let _ = confirmations.send(());
        }
    });
    Ok(pieces)
}
