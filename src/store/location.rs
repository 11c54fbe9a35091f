//! Where a store's files are, and opening its database in a folder of any depth.
//!
//! SQLite resolves a path in full, and refuses one of over 512 bytes. So the database is named through a descriptor of
//! its folder, and opened by a copy of SQLite's own VFS that takes a path as it is.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags, ffi};

use super::segments::Segments;
use super::staged::Staged;
use super::{Result, StoreError};

pub(super) const DATABASE: &str = "store.db";
const VFS: &CStr = c"dunlin";

#[derive(Debug, Clone)]
pub struct Location {
    folder: PathBuf,
    /// Never closed: SQLite goes by the path until its last connection has gone, and must not find another folder there.
    handle: &'static File,
}

impl Location {
    pub fn new(folder: &Path) -> std::io::Result<Self> {
        Ok(Self { folder: folder.into(), handle: Box::leak(Box::new(File::open(folder)?)) })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub(super) fn handle(&self) -> &File {
        self.handle
    }

    pub fn database(&self) -> PathBuf {
        Self::database_in(&self.folder)
    }

    pub(super) fn database_in(folder: &Path) -> PathBuf {
        folder.join(DATABASE)
    }

    pub(super) fn short_path(folder: &File) -> String {
        format!("/proc/self/fd/{}/{DATABASE}", folder.as_raw_fd())
    }

    /// Names the file, and for damage the way forward.
    pub fn explain(&self, error: &StoreError) -> String {
        let file = self.database();
        if let StoreError::DamagedLog(..) = error {
            return format!(
                "{error}. Move the folder aside, and put a copy of a `dunlin backup` in its place. Without one, work on \
                 copies of the folder: in one run `sqlite3 {DATABASE} 'PRAGMA integrity_check'`, which drops the log from \
                 the damage on, and in another remove the log first. Take the one that is ok and has more jobs, and remove \
                 its {}",
                super::mark::FILE
            );
        }
        if !error.is_damage() {
            return format!("cannot use {}: {error}", file.display());
        }
        format!(
            "{} is damaged: {error}. Move the folder aside, and put a copy of a `dunlin backup` in its place; \
             without one, `sqlite3 {DATABASE} .recover` may save most of it, or start afresh in an empty folder",
            file.display()
        )
    }

    pub fn log(&self) -> PathBuf {
        self.folder.join(format!("{DATABASE}-wal"))
    }

    pub fn segments(&self) -> Segments {
        Segments::new(self.folder.join("output"))
    }

    pub fn staged(&self) -> Staged {
        Staged(self.folder.join("staged"))
    }

    pub(super) fn connect(&self, flags: OpenFlags) -> Result<Connection> {
        Self::connect_to(self.handle, DATABASE, flags)
    }

    /// The folder must stay open for as long as the connection.
    pub(super) fn connect_to(folder: &File, name: &str, flags: OpenFlags) -> Result<Connection> {
        static REGISTER: Once = Once::new();
        REGISTER.call_once(|| {
            super::sql::memory::install();
            register_vfs();
        });
        let path = format!("/proc/self/fd/{}/{name}", folder.as_raw_fd());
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
