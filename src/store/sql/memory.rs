//! A limit on the memory that SQLite takes for one query.
//!
//! SQLite's own limit is for the whole process, so a greedy query would make the writer fail. Each query has a thread of its
//! own, so this wraps SQLite's allocator and counts by thread.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use rusqlite::ffi;

struct Allocator {
    allocate: unsafe extern "C" fn(c_int) -> *mut c_void,
    free: unsafe extern "C" fn(*mut c_void),
    resize: unsafe extern "C" fn(*mut c_void, c_int) -> *mut c_void,
    size_of: unsafe extern "C" fn(*mut c_void) -> c_int,
}

/// SQLite's own.
static INNER: OnceLock<Allocator> = OnceLock::new();

thread_local! {
    /// How many more bytes this thread may take. None is no limit.
    static BYTES_LEFT: Cell<Option<i64>> = const { Cell::new(None) };
}

pub fn limit_this_thread(bytes: u64) {
    BYTES_LEFT.set(Some(bytes as i64));
}

/// Returns whether the thread may have that much more. A negative number gives memory back.
fn charge(bytes: c_int) -> bool {
    let Some(left) = BYTES_LEFT.get() else { return true };
    let fits = i64::from(bytes) <= left;
    if fits {
        BYTES_LEFT.set(Some(left - i64::from(bytes)));
    }
    fits
}

fn inner() -> &'static Allocator {
    INNER.wait()
}

unsafe extern "C" fn allocate(bytes: c_int) -> *mut c_void {
    // SAFETY: this and the next two pass on what SQLite has passed in, to the allocator that it had before.
    if charge(bytes) { unsafe { (inner().allocate)(bytes) } } else { std::ptr::null_mut() }
}

unsafe extern "C" fn free(block: *mut c_void) {
    // SAFETY: as above.
    unsafe {
        charge(-(inner().size_of)(block));
        (inner().free)(block)
    }
}

unsafe extern "C" fn resize(block: *mut c_void, bytes: c_int) -> *mut c_void {
    // SAFETY: as above.
    unsafe {
        if charge(bytes - (inner().size_of)(block)) { (inner().resize)(block, bytes) } else { std::ptr::null_mut() }
    }
}

/// Once, before SQLite is first used. After that SQLite refuses, and nothing changes.
pub fn install() {
    // SAFETY: all zeroes is a table without functions. SQLite fills it in, and copies the one that it is given.
    unsafe {
        let mut methods: ffi::sqlite3_mem_methods = std::mem::zeroed();
        ffi::sqlite3_config(ffi::SQLITE_CONFIG_GETMALLOC, &raw mut methods);
        let (Some(own_allocate), Some(own_free), Some(own_resize), Some(size_of)) =
            (methods.xMalloc, methods.xFree, methods.xRealloc, methods.xSize)
        else {
            return;
        };
        INNER.get_or_init(|| Allocator { allocate: own_allocate, free: own_free, resize: own_resize, size_of });
        methods.xMalloc = Some(allocate);
        methods.xFree = Some(free);
        methods.xRealloc = Some(resize);
        ffi::sqlite3_config(ffi::SQLITE_CONFIG_MALLOC, &raw const methods);
    }
}
