//! The calling process's own state: signals, descriptors, limits, children and clock.

#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit};

use crate::messages::wire::tunnel::InheritedLimits;
use crate::model::outcome::Usage;
use rustix::fs::Mode;

const SIGNALS: libc::c_int = 64;

/// Unlike `Instant`, this clock goes on while the host is suspended, as a lease must.
pub fn since_boot() -> Duration {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

/// Runs this very binary again, even if the file has since been replaced.
pub fn own_binary() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("dunlin");
    command
}

/// Where this process's binary lay. After an upgrade, another lies there.
pub fn installed_binary() -> io::Result<std::path::PathBuf> {
    Ok(std::env::current_exe()?.to_string_lossy().trim_end_matches(" (deleted)").into())
}

/// Raises the soft limit on open files. Returns the limit as it was, where None means no limit.
pub fn raise_open_file_limit() -> io::Result<Option<u64>> {
    let limit = rustix::process::getrlimit(Resource::Nofile);
    set_open_file_limit(limit.maximum)?;
    Ok(limit.current)
}

pub fn set_open_file_limit(current: Option<u64>) -> io::Result<()> {
    let limit = Rlimit { current, ..rustix::process::getrlimit(Resource::Nofile) };
    Ok(rustix::process::setrlimit(Resource::Nofile, limit)?)
}

/// Reports of output come and go by the megabyte. By itself glibc would return their pages each time, and fault them in again.
pub fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    for (parameter, bytes) in [(libc::M_MMAP_THRESHOLD, 32 << 20), (libc::M_TRIM_THRESHOLD, 64 << 20)] {
        // SAFETY: it touches only the allocator's settings, under the allocator's lock.
        unsafe { libc::mallopt(parameter, bytes) };
    }
}

const PASSED_LIMITS: [Resource; 4] = [Resource::Stack, Resource::Memlock, Resource::Core, Resource::Nofile];

/// This process's umask. The only way to read it is to set it.
pub fn umask() -> u32 {
    let mask = rustix::process::umask(Mode::all());
    rustix::process::umask(mask);
    mask.bits()
}

pub fn inherited_limits() -> InheritedLimits {
    InheritedLimits {
        umask: umask(),
        limits: PASSED_LIMITS.map(|resource| rustix::process::getrlimit(resource).current),
    }
}

/// Takes on a client's limits, as far as this process's hard limits allow.
pub fn adopt(inherited_limits: &InheritedLimits) -> io::Result<()> {
    rustix::process::umask(Mode::from_bits_truncate(inherited_limits.umask));
    PASSED_LIMITS.into_iter().zip(inherited_limits.limits).try_for_each(|(resource, wanted)| {
        let maximum = rustix::process::getrlimit(resource).maximum;
        Ok(rustix::process::setrlimit(resource, Rlimit { current: wanted.into_iter().chain(maximum).min(), maximum })?)
    })
}

/// Makes orphaned descendants become this process's children, so that none can escape it.
pub fn become_subreaper() -> io::Result<()> {
    Ok(rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?)
}

/// Closes every descriptor above stderr. Only for the start of a process, before it has opened any of its own.
pub fn close_inherited_descriptors() -> io::Result<()> {
    let entries = std::fs::read_dir("/proc/self/fd")?;
    let open: Vec<RawFd> = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|descriptor| *descriptor > 2) {
        // SAFETY: nothing in this process owns these. The listing's own is closed already, which only gives EBADF.
        unsafe { libc::close(descriptor) };
    }
    Ok(())
}

/// Blocks every signal and gives each its default action, so that a child has only to unblock them. Returns a
/// descriptor that is readable while a SIGCHLD is pending.
pub(super) fn take_over_signals() -> io::Result<OwnedFd> {
    set_signal_mask(u64::MAX);
    let default_action = [0u64; 4];
    let child_ended = 1u64 << (libc::SIGCHLD - 1);
    // SAFETY: the kernel only reads these values, and all zeroes is its `sigaction` for SIG_DFL. The calls are raw
    // because glibc hides two signals, which its posix_spawn leaves ignored.
    unsafe {
        for signal in 1..=SIGNALS {
            libc::syscall(libc::SYS_rt_sigaction, signal, &default_action, 0usize, size_of::<u64>());
        }
        match libc::syscall(libc::SYS_signalfd4, -1, &child_ended, size_of::<u64>(), libc::SFD_CLOEXEC) {
            -1 => Err(io::Error::last_os_error()),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor as RawFd)),
        }
    }
}

/// Whether SIGTERM, which must be blocked, has come since the last call.
pub fn take_sigterm() -> bool {
    let (sigterm, at_once) = (1u64 << (libc::SIGTERM - 1), libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: the kernel only reads these values.
    unsafe { libc::syscall(libc::SYS_rt_sigtimedwait, &sigterm, 0usize, &at_once, size_of::<u64>()) > 0 }
}

/// Children inherit the session's keys, such as the Kerberos tickets of whoever started the Agent. Where this fails, the kernel has no
/// keyrings or forbids them.
pub fn leave_session_keyring() {
    // SAFETY: with no name this reads no memory.
    unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, 0usize) };
}

/// Drops the inheritable capabilities, and with them the ambient ones, which a service manager may have given.
pub fn drop_capabilities() -> rustix::io::Result<()> {
    let none = rustix::thread::CapabilitySet::empty();
    rustix::thread::set_capabilities(
        None,
        rustix::thread::CapabilitySets { effective: none, permitted: none, inheritable: none },
    )
}

/// Ends this process as that signal would, but without a core dump.
pub fn die_of(signal: libc::c_int) {
    let _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
    // SAFETY: neither call touches memory.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}

/// Sends a signal, which unlike with rustix may be a real-time one. A negative id is that of a process group.
pub fn send_signal(id: i32, signal: libc::c_int) {
    // SAFETY: it touches no memory.
    unsafe { libc::kill(id, signal) };
}

/// Whether the two processes have one address space.
pub fn share_memory(one: Pid, other: Pid) -> bool {
    const KCMP_VM: libc::c_int = 1;
    // SAFETY: it touches no memory.
    unsafe { libc::syscall(libc::SYS_kcmp, one.as_raw_pid(), other.as_raw_pid(), KCMP_VM, 0usize, 0usize) == 0 }
}

/// Until this is dropped, the thread gets a CPU ahead of all ordinary ones. Its children do not.
pub struct RealTime(());

impl RealTime {
    /// Gives None where real-time priority is not allowed, or where someone has chosen a policy for the process.
    pub fn begin() -> Option<Self> {
        // SAFETY: it touches no memory.
        let is_ordinary = unsafe { libc::sched_getscheduler(0) } == libc::SCHED_OTHER;
        (is_ordinary && set_scheduler(libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK, 1)).then(|| Self(()))
    }
}

impl Drop for RealTime {
    fn drop(&mut self) {
        set_scheduler(libc::SCHED_OTHER, 0);
    }
}

fn set_scheduler(policy: libc::c_int, sched_priority: libc::c_int) -> bool {
    // SAFETY: the kernel only reads the parameter.
    unsafe { libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority }) == 0 }
}

/// Ignores a signal until a handler is installed. Unlike a handler, this outlasts an `exec`.
pub fn ignore(signal: libc::c_int) {
    // SAFETY: it touches no memory.
    unsafe { libc::signal(signal, libc::SIG_IGN) };
}

pub fn is_ignored(signal: libc::c_int) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action this only writes the present one, and all zeroes is a valid `sigaction`.
    unsafe {
        libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

pub(super) fn set_signal_mask(blocked: u64) {
    // SAFETY: the kernel only reads the mask.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &blocked, 0usize, size_of::<u64>()) };
}

/// The blocks of 512 bytes that this process's reaped children have read from disks and written to them.
pub fn blocks_of_children() -> u64 {
    let mut usage = MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: the pointer is valid for writes, and all zeroes is a valid `rusage`.
    let usage = unsafe {
        libc::getrusage(libc::RUSAGE_CHILDREN, usage.as_mut_ptr());
        usage.assume_init()
    };
    (usage.ru_inblock + usage.ru_oublock) as u64
}

pub enum Reaped {
    Child(Pid, ExitStatus, Usage),
    NoneEnded,
    NoChildren,
}

/// Collects one child that has ended, without waiting.
pub fn reap() -> Reaped {
    let (mut status, mut usage) = (0, MaybeUninit::<libc::rusage>::zeroed());
    // SAFETY: both pointers are valid for writes, and all zeroes is a valid `rusage`.
    let (pid, usage) = unsafe {
        (libc::wait4(-1, &mut status, libc::WNOHANG | libc::__WALL, usage.as_mut_ptr()), usage.assume_init())
    };
    let Some(pid) = Pid::from_raw(pid.max(0)) else {
        return if pid == 0 { Reaped::NoneEnded } else { Reaped::NoChildren };
    };
    let micros = |time: libc::timeval| time.tv_sec * 1_000_000 + time.tv_usec;
    let usage = Usage { cpu_micros: micros(usage.ru_utime) + micros(usage.ru_stime), peak_mem: usage.ru_maxrss * 1024 };
    Reaped::Child(pid, ExitStatus::from_raw(status), usage)
}
