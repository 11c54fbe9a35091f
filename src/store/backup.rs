//! Copying a live store.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use rusqlite::OpenFlags;

use super::location::DATABASE;
use super::{Location, Reader, Result};

impl Reader {
    /// Copies one committed state into the empty folder `target`. Nothing may be swept meanwhile.
    pub fn back_up(&self, source: &Location, target: &Path) -> Result<()> {
        let folder = File::open(target)?;
        self.connection.execute("VACUUM INTO ?", [Location::short_path(&folder)])?;
        // A copy that is started beside the cluster would cancel their allocations.
        Location::connect_to(&folder, DATABASE, OpenFlags::SQLITE_OPEN_READ_WRITE)?
            .execute_batch("PRAGMA secure_delete = ON; DELETE FROM pools")?;
        File::open(Location::database_in(target))?.sync_all()?;
        // Segments only grow, and were synced before the rows just copied, so a later copy has all that those point at.
        for folder in
            [source.segments().folder(), source.staged().folder()].into_iter().filter(|folder| folder.exists())
        {
            copy_durably(folder, &target.join(folder.file_name().unwrap_or_default()))?;
        }
        Ok(folder.sync_all()?)
    }
}

pub fn copy_durably(from: &Path, to: &Path) -> io::Result<()> {
    if from.is_dir() {
        fs::create_dir(to)?;
        from.read_dir()?
            .try_for_each(|entry| entry.and_then(|entry| copy_durably(&entry.path(), &to.join(entry.file_name()))))?;
    } else {
        match fs::copy(from, to) {
            // A staged file that has been delivered meanwhile.
            Err(error) if error.kind() == io::ErrorKind::NotFound && !from.exists() => return Ok(()),
            copied => copied?,
        };
    }
    File::open(to)?.sync_all()
}
