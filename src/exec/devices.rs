//! Keeping a cgroup's processes from opening some GPUs. On v1 that is a list; on v2 it takes a BPF program.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::path::Path;

/// The major device number of `/dev/nvidia0` and the other GPUs.
const NVIDIA_MAJOR: i32 = 195;

/// Keeps the processes of a new group from opening the GPUs with these minor numbers.
pub fn deny_gpus(group: &Path, v2: bool, minors: &[u32]) -> io::Result<()> {
    if !v2 {
        return minors
            .iter()
            .try_for_each(|minor| fs::write(group.join("devices.deny"), format!("c {NVIDIA_MAJOR}:{minor} rwm")));
    }
    const PROG_LOAD: i32 = 5;
    const PROG_ATTACH: i32 = 8;
    const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
    const CGROUP_DEVICE: u32 = 6;
    /// The first fields of the kernel's `bpf_attr` for each call. It takes the rest as zero.
    #[repr(C)]
    struct Load(u32, u32, u64, u64);
    #[repr(C)]
    struct Attach(RawFd, RawFd, u32, u32);

    let (code, group) = (program(minors), File::open(group)?);
    let load = Load(PROG_TYPE_CGROUP_DEVICE, code.len() as u32, code.as_ptr() as u64, c"Dual MIT/GPL".as_ptr() as u64);
    // SAFETY: a successful load returns a new descriptor, which nothing else owns.
    let program = unsafe { OwnedFd::from_raw_fd(bpf(PROG_LOAD, &load)?) };
    bpf(PROG_ATTACH, &Attach(group.as_raw_fd(), program.as_raw_fd(), CGROUP_DEVICE, 0)).map(drop)
}

fn bpf<T>(command: i32, attributes: &T) -> io::Result<RawFd> {
    // SAFETY: for these two commands the kernel only reads the attributes, and what they point at.
    match unsafe { libc::syscall(libc::SYS_bpf, command, attributes, size_of::<T>()) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as RawFd),
    }
}

/// The kernel's `bpf_insn`.
#[repr(C)]
struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    value: i32,
}

/// Register 1 points at three words: the kind of device in the low half of the first, its major and its minor. Register 0 is
/// the verdict.
fn program(denied: &[u32]) -> Vec<Instruction> {
    const LOAD_WORD: u8 = 0x61;
    const AND: u8 = 0x57;
    const SET: u8 = 0xb7;
    const SKIP_UNLESS: u8 = 0x55;
    const EXIT: u8 = 0x95;
    const CHARACTER_DEVICE: i32 = 2;
    let instruction = |code, target: u8, source: u8, offset, value| {
        let registers = if cfg!(target_endian = "little") { source << 4 | target } else { target << 4 | source };
        Instruction { code, registers, offset, value }
    };
    let checks = 2 * denied.len() as i16;
    let mut code = vec![
        instruction(LOAD_WORD, 2, 1, 0, 0),
        instruction(LOAD_WORD, 3, 1, 4, 0),
        instruction(LOAD_WORD, 4, 1, 8, 0),
        instruction(AND, 2, 0, 0, 0xffff),
        instruction(SET, 0, 0, 0, 1),
        instruction(SKIP_UNLESS, 2, 0, checks + 1, CHARACTER_DEVICE),
        instruction(SKIP_UNLESS, 3, 0, checks, NVIDIA_MAJOR),
    ];
    code.extend(
        denied
            .iter()
            .flat_map(|minor| [instruction(SKIP_UNLESS, 4, 0, 1, *minor as i32), instruction(SET, 0, 0, 0, 0)]),
    );
    code.push(instruction(EXIT, 0, 0, 0, 0));
    code
}
