//! Starts a process with `clone(CLONE_VM | CLONE_VFORK)`: the project's one delicate piece of `unsafe`.
//!
//! `posix_spawn` cannot set a umask or a parent-death signal, or say which step failed, and `fork` copies page tables.
//! Here the child borrows the runner's memory until it executes, while the runner is suspended. So the child must not
//! allocate, lock or unwind: it makes system calls on data prepared beforehand. Nor may a signal handler run in it,
//! so a `Spawner` can be had only by blocking every signal and removing every handler.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;
use std::{io, ptr};

use rustix::fs::{Access, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Pid, Resource, Rlimit, Signal};
use rustix::thread::CpuSet;

use super::process::{drop_capabilities, set_signal_mask, since_boot, take_over_signals};
use crate::messages::wire::runner::Login;

pub const SHELL: &CStr = c"/bin/sh";
const STACK_BYTES: usize = 64 << 10;

pub struct Plan<'a> {
    /// The paths of the program, which are tried in turn, as `execvp` does.
    pub programs: &'a [CString],
    pub argv: &'a [CString],
    pub envp: Vec<&'a CStr>,
    /// Further variables, which the child keeps only if it can write to their path.
    pub checked_variables: &'a [CheckedVariable],
    pub cwd: &'a CStr,
    pub umask: u32,
    pub limits: &'a [(Resource, Rlimit)],
    /// When the node's lease ends, as time since boot. The child checks this late, since any of its steps can hang on a
    /// file system beyond that time.
    pub lease_end: Option<Duration>,
    /// The child joins its cgroups by writing to these.
    pub cgroups: &'a [BorrowedFd<'a>],
    pub affinity: Option<CpuSet>,
    /// The user that the child becomes before it touches any path.
    pub login: Option<&'a Login>,
    pub stdin: BorrowedFd<'a>,
    /// A file that the child opens in place of `stdin`.
    pub stdin_file: Option<CString>,
    pub stdout: Outlet<'a>,
    pub stderr: Outlet<'a>,
}

pub struct CheckedVariable {
    pub entry: CString,
    pub path: CString,
    /// The entry to use if the path cannot be written to. None drops the variable.
    pub fallback: Option<&'static CStr>,
}

pub enum Outlet<'a> {
    Descriptor(BorrowedFd<'a>),
    /// Opened by the child, so that a relative path starts at its folder and its umask applies.
    File {
        path: CString,
        folders: Vec<CString>,
        truncate: bool,
    },
}

impl Outlet<'_> {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        if let Self::Descriptor(descriptor) = self { Some(*descriptor) } else { None }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Process,
    Lease,
    Folder,
    Stdin,
    Stdout,
    Stderr,
    Program,
}

struct Child<'a> {
    plan: &'a Plan<'a>,
    /// The shell, a place for the program's path, then the arguments; from its second entry on, the plain argv.
    argv: Vec<*const c_char>,
    /// Ends with a null pointer for each checked variable, and one more.
    envp: Vec<*const c_char>,
    failure: Option<(Stage, Errno)>,
}

/// The child's stack. Below it lies a page that cannot be touched, so that an overflow kills the child and leaves the
/// runner's memory alone.
struct Stack {
    mapping: *mut c_void,
    length: usize,
}

impl Stack {
    fn new() -> io::Result<Self> {
        let guard = rustix::param::page_size();
        let (length, flags) = (guard + STACK_BYTES, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_STACK);
        // SAFETY: the kernel chooses the address, so the mapping replaces nothing.
        let mapping = unsafe { libc::mmap(ptr::null_mut(), length, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
        if mapping == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let stack = Self { mapping, length };
        // SAFETY: this is the first page of that mapping, which nothing uses.
        if unsafe { libc::mprotect(mapping, guard, libc::PROT_NONE) } == -1 {
            return Err(io::Error::last_os_error());
        }
        Ok(stack)
    }

    /// Stacks grow down.
    fn top(&self) -> *mut c_void {
        self.mapping.wrapping_byte_add(self.length)
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        // SAFETY: a child uses the mapping only during `spawn`, which borrows it.
        unsafe { libc::munmap(self.mapping, self.length) };
    }
}

/// Neither `Send` nor `Sync`, since a signal mask belongs to one thread and the stack serves one child at a time.
pub struct Spawner {
    stack: Stack,
    /// Readable while a SIGCHLD is pending.
    pub child_ended: OwnedFd,
}

impl Spawner {
    /// Takes over this process's signals for good. Fails if the process has other threads.
    pub fn new() -> io::Result<Self> {
        if std::fs::read_dir("/proc/self/task")?.count() > 1 {
            return Err(io::Error::other("only a process with one thread can start tasks"));
        }
        Ok(Self { stack: Stack::new()?, child_ended: take_over_signals()? })
    }

    /// On a failure the child has been reaped.
    pub fn spawn(&self, plan: &Plan) -> Result<Pid, (Stage, io::Error)> {
        // `execute` needs a place for the program's path.
        if plan.argv.is_empty() {
            return Err((Stage::Program, Errno::INVAL.into()));
        }
        let argv = [SHELL].into_iter().chain(plan.argv.iter().map(CString::as_c_str));
        let mut envp = pointers(plan.envp.iter().copied());
        envp.resize(envp.len() + plan.checked_variables.len(), ptr::null());
        let mut child = Child { plan, argv: pointers(argv), envp, failure: None };
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
        // SAFETY: this thread is suspended until the child has executed or ended, so the stack and `child` outlive their use
        // and nothing else touches them.
        let pid = unsafe { libc::clone(enter, self.stack.top(), flags, (&raw mut child).cast()) };
        let pid = Pid::from_raw(pid.max(0)).ok_or_else(|| (Stage::Process, io::Error::last_os_error()))?;
        let Some((stage, errno)) = child.failure else { return Ok(pid) };
        let _ = rustix::process::waitpid(Some(pid), rustix::process::WaitOptions::empty());
        Err((stage, errno.into()))
    }
}

fn pointers<'a>(strings: impl Iterator<Item = &'a CStr>) -> Vec<*const c_char> {
    strings.map(CStr::as_ptr).chain([ptr::null()]).collect()
}

extern "C" fn enter(child: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes its `Child`, and does not run until this process is done with it.
    let child = unsafe { &mut *child.cast::<Child>() };
    child.failure =
        Some(prepare(child.plan, &mut child.envp).err().unwrap_or_else(|| (Stage::Program, execute(child))));
    127
}

fn prepare(plan: &Plan, envp: &mut [*const c_char]) -> Result<(), (Stage, Errno)> {
    let at = |stage| move |errno| (stage, errno);
    rustix::process::setsid().map_err(at(Stage::Process))?;
    for cgroup in plan.cgroups {
        rustix::io::write(cgroup, b"0").map_err(at(Stage::Process))?;
    }
    plan.affinity
        .iter()
        .try_for_each(|cpus| rustix::thread::sched_setaffinity(None, cpus))
        .map_err(at(Stage::Process))?;
    plan.login.into_iter().try_for_each(become_user).map_err(at(Stage::Process))?;
    // This kills the task if its runner and the Agent are killed together. It comes after the change of user, which
    // would clear it.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).map_err(at(Stage::Process))?;
    rustix::process::umask(Mode::from_bits_truncate(plan.umask));
    rustix::stdio::dup2_stdin(plan.stdin).map_err(at(Stage::Process))?;
    // The runner's own streams go before any file is opened, since a path such as /dev/stdout would lead to them.
    rustix::stdio::dup2_stdout(plan.stdout.descriptor().unwrap_or(plan.stdin)).map_err(at(Stage::Process))?;
    rustix::stdio::dup2_stderr(plan.stderr.descriptor().unwrap_or(plan.stdin)).map_err(at(Stage::Process))?;
    rustix::process::chdir(plan.cwd).map_err(at(Stage::Folder))?;
    redirect(&plan.stdout, |to| rustix::stdio::dup2_stdout(to)).map_err(at(Stage::Stdout))?;
    redirect(&plan.stderr, |to| rustix::stdio::dup2_stderr(to)).map_err(at(Stage::Stderr))?;
    if let Some(path) = &plan.stdin_file {
        let file = rustix::fs::open(path.as_c_str(), OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOCTTY, Mode::empty());
        file.and_then(rustix::stdio::dup2_stdin).map_err(at(Stage::Stdin))?;
    }
    let kept = plan.checked_variables.iter().filter_map(|CheckedVariable { entry, path, fallback }| {
        if rustix::fs::access(path.as_c_str(), Access::WRITE_OK).is_ok() { Some(entry.as_c_str()) } else { *fallback }
    });
    envp.iter_mut().skip(plan.envp.len()).zip(kept).for_each(|(place, entry)| *place = entry.as_ptr());
    if plan.lease_end.is_some_and(|end| since_boot() >= end) {
        return Err((Stage::Lease, Errno::TIMEDOUT));
    }
    // Files are emptied only after the lease has been checked, since without it the file may be another attempt's. A
    // pipe or a device cannot be emptied.
    for (outlet, stream, stage) in
        [(&plan.stdout, rustix::stdio::stdout(), Stage::Stdout), (&plan.stderr, rustix::stdio::stderr(), Stage::Stderr)]
    {
        if matches!(outlet, Outlet::File { truncate: true, .. }) {
            rustix::fs::ftruncate(stream, 0)
                .or_else(|errno| if errno == Errno::INVAL { Ok(()) } else { Err((stage, errno)) })?;
        }
    }
    for (resource, limit) in plan.limits {
        rustix::process::setrlimit(*resource, *limit).map_err(at(Stage::Process))?;
    }
    set_signal_mask(0);
    Ok(())
}

/// The child still has the runner's memory, which is root's. Keeping the saved uid, until `execve` replaces it, keeps the user
/// from attaching to the child; and not being dumpable keeps its own /proc files closed to it.
fn become_user(Login { uid, gid, groups }: &Login) -> Result<(), Errno> {
    // The child leaves the Agent's folder first, or /proc/self/cwd would lead the user into it.
    rustix::process::chdir(c"/")?;
    let check = |result| if result == -1 { Err(last_errno()) } else { Ok(()) };
    // SAFETY: the kernel only reads the list. The calls are raw because glibc's would signal the runner's threads.
    unsafe {
        check(libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()))?;
        check(libc::syscall(libc::SYS_setresgid, *gid, *gid, *gid))?;
        check(libc::syscall(libc::SYS_setresuid, *uid, *uid, 0))?;
    }
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    drop_capabilities()
}

fn last_errno() -> Errno {
    Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::INVAL)
}

fn redirect(outlet: &Outlet, dup: fn(BorrowedFd) -> Result<(), Errno>) -> Result<(), Errno> {
    match outlet {
        Outlet::Descriptor(_) => Ok(()),
        Outlet::File { path, folders, .. } => dup(open(path, folders)?.as_fd()),
    }
}

fn open(path: &CStr, folders: &[CString]) -> Result<OwnedFd, Errno> {
    // Appending keeps writers that share a file from overwriting each other.
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND | OFlags::CLOEXEC | OFlags::NOCTTY;
    let open = || rustix::fs::open(path, flags, Mode::from_bits_truncate(0o666));
    match open() {
        Err(Errno::NOENT) => {}
        other => return other,
    }
    for folder in folders {
        match rustix::fs::mkdir(folder.as_c_str(), Mode::from_bits_truncate(0o777)) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(errno) => return Err(errno),
        }
    }
    open()
}

/// Returns only if no program could be executed.
fn execute(child: &mut Child) -> Errno {
    let envp = child.envp.as_ptr();
    let execve = |program: &CStr, argv: &[*const c_char]| {
        // SAFETY: both arrays end in a null pointer, and point at strings that the plan keeps alive.
        unsafe { libc::execve(program.as_ptr(), argv.as_ptr(), envp) };
        last_errno()
    };
    let mut telling = Errno::NOENT;
    for program in child.plan.programs {
        match execve(program, &child.argv[1..]) {
            Errno::NOENT | Errno::NOTDIR => {}
            Errno::ACCESS => telling = Errno::ACCESS,
            // As in a shell, a file with no #! line is a shell script.
            Errno::NOEXEC => {
                child.argv[1] = program.as_ptr();
                return execve(SHELL, &child.argv);
            }
            other => return other,
        }
    }
    telling
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_with_threads_gets_no_spawner() {
        let refused = std::thread::spawn(|| Spawner::new().is_err());
        assert!(refused.join().unwrap());
    }

    #[test]
    fn the_stack_ends_at_a_page_that_cannot_be_touched() {
        let (stack, maps) = (Stack::new().unwrap(), std::fs::read_to_string("/proc/self/maps").unwrap());
        let rights_at = |address: usize| {
            maps.lines().find_map(|line| {
                let (range, rest) = line.split_once(' ')?;
                let (start, end) = range.split_once('-')?;
                let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).unwrap());
                (start..end).contains(&address).then(|| &rest[..4])
            })
        };
        let (top, bottom) = (stack.top().addr(), stack.top().addr() - STACK_BYTES);
        assert_eq!([top - 1, bottom, bottom - 1].map(rights_at), ["rw-p", "rw-p", "---p"].map(Some));
    }
}
