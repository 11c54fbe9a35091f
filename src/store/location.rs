//! Where a store's files are, and opening its database in a folder of any depth.
//!
//! SQLite resolves a path in full, and refuses one of over 512 bytes. So the database is named through a descriptor of
//! its folder, and opened by a copy of SQLite's own VFS that takes a path as it is.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::fs::File;
use std::os::fd::{IntoRawFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags, ffi};

use super::Result;
use super::segments::Segments;

const DATABASE: &str = "store.db";
const VFS: &CStr = c"dunlin";

#[derive(Debug, Clone)]
pub struct Location {
    folder: PathBuf,
    /// Never closed: SQLite goes by the path until its last connection has gone, and must not find another folder there.
    handle: RawFd,
}

impl Location {
    pub fn new(folder: &Path) -> std::io::Result<Self> {
        Ok(Self { folder: folder.into(), handle: File::open(folder)?.into_raw_fd() })
    }

    pub fn database(&self) -> PathBuf {
        self.folder.join(DATABASE)
    }

    pub(super) fn log(&self) -> PathBuf {
        self.folder.join(format!("{DATABASE}-wal"))
    }

    pub fn segments(&self) -> Segments {
        Segments::new(self.folder.join("output"))
    }

    pub(super) fn connect(&self, flags: OpenFlags) -> Result<Connection> {
        static REGISTER: Once = Once::new();
        REGISTER.call_once(register_vfs);
        let path = format!("/proc/self/fd/{}/{DATABASE}", self.handle);
        let connection = Connection::open_with_flags_and_vfs(path, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX, VFS)?;
        connection.set_prepared_statement_cache_capacity(64);
        connection.busy_timeout(Duration::from_secs(5))?;
        // Otherwise a statement with a bound LIMIT or range may be compiled again at each use.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
        Ok(connection)
    }
}

fn register_vfs() {
    unsafe extern "C" fn as_it_is(
        _: *mut ffi::sqlite3_vfs,
        path: *const c_char,
        room: c_int,
        out: *mut c_char,
    ) -> c_int {
        // SAFETY: SQLite passes a C string, and `room` bytes at `out`.
        unsafe { ffi::sqlite3_snprintf(room, out, c"%s".as_ptr(), path) };
        ffi::SQLITE_OK
    }
    // SAFETY: the default VFS always exists, and the copy is never freed. If registering fails, so does opening.
    unsafe {
        let standard = *ffi::sqlite3_vfs_find(std::ptr::null());
        let vfs = ffi::sqlite3_vfs { zName: VFS.as_ptr(), xFullPathname: Some(as_it_is), ..standard };
        ffi::sqlite3_vfs_register(Box::into_raw(Box::new(vfs)), 0);
    }
}
