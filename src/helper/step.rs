//! A step that a client has attached to a task: a shell on a terminal, a command, or one node's ranks of a parallel program.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::time::Duration;

use rustix::process::{Pid, Signal, getpid};
use serde_bytes::ByteBuf;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::OwnedWriteHalf;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::pmi::{BARRIER_OUT, Pmi, Response};
use super::processes::{self, Outlets, Recipe, Started};
use crate::client::tunnel::{Heard, Tunnel};
use crate::exec::leftovers::{self, Leftovers};
use crate::exec::process::{self, Reaped, since_boot};
use crate::exec::tree;
use crate::messages::wire::runner::STUCK_AFTER;
use crate::messages::wire::tunnel::{FromStep, Launch, RankEnd, ToStep};
use crate::model::text::OsText;

/// Once another rank has ended, one that waits in the kernel without ever getting to run is given up after this long.
const HUNG_AFTER: Duration = Duration::from_secs(20);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// When a task is ended, the client may hear of that a little before this node's runner does.
const RUNNER_LAG: Duration = Duration::from_millis(250);

/// What the runner has told the helper about the task.
pub struct StepContext {
    pub folder: PathBuf,
    pub command: Vec<OsText>,
    pub cpus: Vec<usize>,
    pub cpu_count: u64,
}

struct RankProcess {
    rank: u32,
    /// The process's id, or None once it has been reaped.
    pid: Option<Pid>,
    end: Option<RankEnd>,
    pmi: Option<OwnedWriteHalf>,
    finalised: bool,
    /// Since when the process's tree has made no progress, and the count of its work at that time.
    stalled: Option<(Instant, u64)>,
}

struct Step {
    tunnel: Tunnel<ToStep, FromStep>,
    members: Vec<RankProcess>,
    input: Option<mpsc::UnboundedSender<ByteBuf>>,
    terminal: Option<OwnedFd>,
    pmi: Option<Pmi>,
    initialised: bool,
    is_finishing: bool,
    killed_at: Option<Instant>,
    /// When to send SIGTERM. The processes get it only once, whether their runner or their client sends it.
    terminate_at: Option<Instant>,
    is_terminated: bool,
    has_children: bool,
    /// The last input did not end its line.
    is_mid_line: bool,
}

/// Runs the step for a client. Returns the exit code of its first process, or dies of the same signal.
pub async fn serve(mut tunnel: Tunnel<ToStep, FromStep>, context: StepContext) -> anyhow::Result<u8> {
    let launch = loop {
        if let Heard::Message(ToStep::Launch(launch)) = tunnel.next().await? {
            break launch;
        }
    };
    process::become_subreaper()?;
    let (mut child_ended, mut terminated) = (signal(SignalKind::child())?, signal(SignalKind::terminate())?);
    let ((output, mut printed), (requests, mut requested)) = (mpsc::channel(4), mpsc::channel(64));
    let (confirmations, mut confirmed) = mpsc::unbounded_channel();
    let mut step = Step::start(tunnel, &launch, &context, &Outlets { output, requests }, &confirmations)?;
    // A plain command may leave a daemon in the task, as it could through ssh.
    let ends_leftovers = launch.terminal.is_some() || launch.ranks.is_some();
    let (mut is_printing, mut check_at, mut pressure) = (true, None, [Signal::TERM, Signal::KILL].into_iter());
    let (mut gives_up, mut leftovers) = (false, None);
    while !gives_up && (is_printing || !step.has_ended() || (ends_leftovers && step.has_children)) {
        tokio::select! {
            biased;
            Some((place, line)) = requested.recv() => step.on_request(place, &line).await,
            _ = terminated.recv() => step.on_termination(),
            _ = child_ended.recv() => {
                let had_ended = step.has_ended();
                step.reap();
                if step.has_ended() && !had_ended {
                    leftovers = Some(Leftovers::new(since_boot())).filter(|_| ends_leftovers);
                    check_at = Some(Instant::now() + leftovers::CHECK_INTERVAL);
                }
            }
            heard = step.tunnel.next() => match heard {
                Ok(Heard::Message(message)) => step.obey(message).await,
                Ok(Heard::Progress) => {}
                Err(_) => return Ok(step.hang_up().await),
            },
            Some(()) = confirmed.recv() => step.tunnel.send(&FromStep::InputTaken),
            () = until(step.terminate_at) => {
                (step.terminate_at, step.is_terminated) = (None, true);
                step.signal(libc::SIGTERM);
            }
            () = until(check_at) => {
                check_at = Some(Instant::now() + CHECK_INTERVAL);
                step.look_for_hung();
                leftovers.take_if(|leftovers| step.gives_up_on(leftovers));
                if leftovers.is_some() {
                    check_at = Some(Instant::now() + leftovers::CHECK_INTERVAL);
                } else if step.has_ended() && ends_leftovers {
                    match pressure.next() {
                        Some(signal) => _ = tree::signal_descendants(getpid(), signal),
                        // Any process that is left after that cannot be waited for.
                        None => gives_up = printed.is_empty() && step.tunnel.has_room(),
                    }
                }
            }
            output = printed.recv(), if is_printing && step.tunnel.has_room() => match output {
                Some(output) => step.tunnel.send(&output),
                None => is_printing = false,
            },
        }
        let needs_checks = step.is_finishing || step.killed_at.is_some() || step.has_ended();
        check_at = check_at.or(needs_checks.then(|| Instant::now() + CHECK_INTERVAL));
    }
    step.tunnel.send(&FromStep::Done);
    let end = step.members[0].end.clone();
    step.tunnel.linger().await;
    Ok(imitate(end))
}

async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

fn imitate(end: Option<RankEnd>) -> u8 {
    if let Some(RankEnd::Signal(signal)) = end {
        process::die_of(signal);
    }
    end.map_or(1, |end| end.exit_code())
}

impl Step {
    fn start(
        tunnel: Tunnel<ToStep, FromStep>,
        launch: &Launch,
        context: &StepContext,
        outlets: &Outlets,
        confirmations: &mpsc::UnboundedSender<()>,
    ) -> std::io::Result<Self> {
        let (recipe, ranks) = (Recipe::new(launch, context), launch.ranks.as_ref());
        let mut step = Self {
            tunnel,
            members: Vec::new(),
            input: None,
            terminal: None,
            pmi: ranks.cloned().map(Pmi::new),
            initialised: false,
            is_finishing: false,
            killed_at: None,
            terminate_at: None,
            is_terminated: false,
            has_children: false,
            is_mid_line: false,
        };
        launch.inherited_limits.iter().try_for_each(process::adopt)?;
        // Each rank takes three descriptors here, and more for its connections to the others. The caller's limit stays if it will do.
        let needed = ranks.map_or(0, |ranks| 100 + 3 * u64::from(ranks.count) + 2 * u64::from(ranks.total));
        if rustix::process::getrlimit(rustix::process::Resource::Nofile).current.is_some_and(|limit| limit < needed) {
            process::raise_open_file_limit()?;
        }
        let mut failure = None;
        for (place, rank) in ranks.map_or(0..1, |ranks| ranks.first..ranks.first + ranks.count.max(1)).enumerate() {
            step.members.push(RankProcess { rank, pid: None, end: None, pmi: None, finalised: false, stalled: None });
            let started = match (&failure, &launch.terminal) {
                (Some(cause), _) => Err(String::clone(cause)),
                (None, Some(terminal)) => {
                    recipe.start_on_terminal(terminal, outlets).map_err(|error| recipe.explain(&error))
                }
                (None, None) => recipe.start(place, ranks, context, outlets).map_err(|error| recipe.explain(&error)),
            };
            match started {
                Ok(Started { pid, input, pmi }) => {
                    step.has_children = true;
                    (step.members[place].pid, step.members[place].pmi) = (Some(pid), pmi);
                    if let Some(input) = input {
                        step.terminal = launch.terminal.as_ref().map(|_| input.try_clone()).transpose()?;
                        step.input = Some(processes::carry_input(input, confirmations.clone())?);
                    }
                }
                Err(cause) => step.end(place, RankEnd::Unstarted(failure.insert(cause).clone())),
            }
        }
        Ok(step)
    }

    fn has_ended(&self) -> bool {
        self.members.iter().all(|member| member.end.is_some())
    }

    /// Whether the step stops waiting for its leftover processes. If so, it names them to its runner for the task's
    /// record. A step that is being killed waits for none.
    fn gives_up_on(&self, leftovers: &mut Leftovers) -> bool {
        let processes = tree::with_descendants(tree::children(getpid()));
        let is_time_up = leftovers.is_time_up(&processes, since_boot());
        if is_time_up && let Some(note) = leftovers::describe(&processes) {
            let _ = writeln!(std::io::stdout(), "{note}");
        }
        is_time_up || self.killed_at.is_some()
    }

    fn end(&mut self, place: usize, end: RankEnd) {
        let member = &mut self.members[place];
        if member.end.is_none() {
            self.tunnel.send(&FromStep::Ended { rank: member.rank, end: end.clone(), finalised: member.finalised });
            member.end = Some(end);
        }
    }

    fn reap(&mut self) {
        loop {
            let reaped = process::reap();
            self.has_children = !matches!(reaped, Reaped::NoChildren);
            let Reaped::Child(pid, status, _) = reaped else { return };
            if let Some(place) = self.members.iter().position(|member| member.pid == Some(pid)) {
                self.members[place].pid = None;
                self.end(
                    place,
                    status.code().map_or_else(|| RankEnd::Signal(status.signal().unwrap_or(0)), RankEnd::Exit),
                );
            }
        }
    }

    /// Handles SIGTERM. The runner has sent that to the step's processes too, but an interactive shell ignores it.
    fn on_termination(&mut self) {
        (self.terminate_at, self.is_terminated) = (None, true);
        self.terminal.iter().for_each(|_| self.signal(libc::SIGHUP));
    }

    fn signal(&self, signal: i32) {
        self.members
            .iter()
            .filter_map(|member| member.pid)
            .for_each(|pid| process::send_signal(-pid.as_raw_pid(), signal));
    }

    async fn obey(&mut self, message: ToStep) {
        match (message, &self.terminal) {
            // A terminal has no end but Ctrl-D at the start of a line.
            (ToStep::Input(data), Some(_)) if data.is_empty() => {
                self.input.iter().for_each(|input| _ = input.send(vec![4; 1 + usize::from(self.is_mid_line)].into()))
            }
            (ToStep::Input(data), _) => {
                self.is_mid_line = !data.ends_with(b"\n") && !data.ends_with(b"\r");
                self.input.iter().for_each(|input| _ = input.send(data.clone()))
            }
            (ToStep::Signal(libc::SIGTERM), _) => {
                self.terminate_at = (!self.is_terminated).then(|| Instant::now() + RUNNER_LAG)
            }
            (ToStep::Resize(window), Some(terminal)) => _ = processes::resize(terminal, window),
            (ToStep::Signal(libc::SIGKILL), _) => {
                tree::signal_descendants(getpid(), Signal::KILL);
                self.killed_at.get_or_insert_with(Instant::now);
            }
            // These are how `--warn` and users tell a program to save its state.
            (ToStep::Signal(signal @ (libc::SIGUSR1 | libc::SIGUSR2 | libc::SIGALRM | libc::SIGXCPU)), _) => {
                self.members.iter().filter_map(|member| member.pid).for_each(|pid| drop(tree::notify(pid, signal)))
            }
            (ToStep::Signal(signal), _) => self.signal(signal),
            (ToStep::Released(entries), _) => {
                self.pmi.as_mut().map(|pmi| pmi.release(entries)).unwrap_or_default();
                for place in 0..self.members.len() {
                    self.answer(place, BARRIER_OUT).await;
                }
            }
            (ToStep::Finishing, _) => self.is_finishing = true,
            (ToStep::Launch(_) | ToStep::Resize(_), _) => {}
        }
    }

    async fn answer(&mut self, place: usize, line: &str) {
        if let Some(socket) = &mut self.members[place].pmi {
            let _ = socket.write_all(format!("{line}\n").as_bytes()).await;
        }
    }

    async fn on_request(&mut self, place: usize, line: &str) {
        match self.pmi.as_mut().map_or(Response::None, |pmi| pmi.respond(line)) {
            Response::Answer(answer) => self.answer(place, &answer).await,
            Response::Initialised(answer) => {
                if !std::mem::replace(&mut self.initialised, true) {
                    self.tunnel.send(&FromStep::Initialised);
                }
                self.members[place].finalised = false;
                self.answer(place, &answer).await;
            }
            Response::Finalised(answer) => {
                self.members[place].finalised = true;
                self.answer(place, &answer).await;
            }
            Response::Barrier(Some(entries)) => self.tunnel.send(&FromStep::Barrier(entries)),
            Response::Abort(code) => self.end(place, RankEnd::Aborted(code)),
            Response::Barrier(None) | Response::None => {}
        }
    }

    fn look_for_hung(&mut self) {
        let has_outlived_kill = self.killed_at.is_some_and(|at| at.elapsed() >= STUCK_AFTER);
        for place in 0..self.members.len() {
            let member = &mut self.members[place];
            let Some(stall) = member.pid.filter(|_| member.end.is_none()).map(tree::stall) else { continue };
            let (wchan, count) = stall.unzip();
            member.stalled = count
                .map(|count| member.stalled.filter(|(_, known)| *known == count).unwrap_or((Instant::now(), count)));
            if has_outlived_kill || member.stalled.is_some_and(|(since, _)| since.elapsed() >= HUNG_AFTER) {
                self.end(place, RankEnd::Hung(wchan.unwrap_or_default()));
            }
        }
    }

    /// Ends a step whose client has gone, and returns the exit code.
    async fn hang_up(mut self) -> u8 {
        tree::signal_descendants(getpid(), Signal::HUP);
        tree::signal_descendants(getpid(), Signal::CONT);
        let given_up_at = Instant::now() + CHECK_INTERVAL;
        while !self.has_ended() && Instant::now() < given_up_at {
            tokio::time::sleep(Duration::from_millis(10)).await;
            self.reap();
        }
        tree::signal_descendants(getpid(), Signal::KILL);
        imitate(Some(RankEnd::Signal(libc::SIGHUP)))
    }
}
