//! Loads one shared library instead of three, and skips the part of Rust's start-up that reads `/proc/self/maps`.
//!
//! glibc itself stays shared, because user and host names must resolve through the system's own modules.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};
use std::io::Write;

// The unwinder, linked in, in place of libgcc_s.
#[cfg(target_env = "gnu")]
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle,+whole-archive")]
unsafe extern "C" {}

/// All that is used of libm.
#[unsafe(no_mangle)]
extern "C" fn pow(base: f64, exponent: f64) -> f64 {
    libm::pow(base, exponent)
}

/// Does what Rust's own entry would, except for preparing a message about stack overflows.
#[unsafe(no_mangle)]
extern "C" fn main(_: c_int, _: *const *const c_char) -> c_int {
    // SAFETY: no other thread exists yet, and these calls touch no memory but the constant path.
    unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_IGN);
        // Otherwise the next file opened would take the place of a standard stream that was closed.
        for stream in 0..3 {
            if libc::fcntl(stream, libc::F_GETFD) == -1 {
                libc::open(c"/dev/null".as_ptr(), libc::O_RDWR);
            }
        }
    }
    let code = std::panic::catch_unwind(super::run).unwrap_or(101);
    let _ = std::io::stdout().flush();
    code.into()
}
