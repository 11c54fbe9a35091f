//! `backup`: a new folder that a server can be started in, and that is there whole or not at all.

use std::fs::File;
use std::path::{Path, PathBuf};

use super::{Exchange, Failure, Served, refuse};
use crate::model::text::OsText;
use crate::net::folder::Folder;
use crate::store::backup::copy_durably;
use crate::store::{self, Location, Reader};

impl Exchange {
    pub(super) async fn backup(&mut self, target: OsText) -> Served {
        let target = PathBuf::from(target.as_os_str());
        let source = self.cluster.settings.store.clone();
        let probed = target.clone();
        let exists = tokio::task::spawn_blocking(move || probed.exists()).await.unwrap_or(true);
        if !target.is_absolute() || exists || target.starts_with(source.segments().folder()) {
            refuse!("{} exists already, or cannot hold a backup; name a new folder", target.display());
        }
        let _no_purge = self.cluster.retention.purging.lock().await;
        let failure = format!("cannot back up to {}", target.display());
        let copying = tokio::task::spawn_blocking(move || copy(&source, &target));
        let copied = copying.await.unwrap_or_else(|panic| Err(std::io::Error::from(panic).into()));
        copied.map_err(|error| Failure::unable(format!("{failure}: {error}")))
    }
}

fn copy(source: &Location, target: &Path) -> store::Result<()> {
    let parent = target.parent().unwrap_or(target);
    std::fs::create_dir_all(parent)?;
    let mut unfinished = tempfile::TempDir::with_prefix_in(".dunlin-backup-", parent)?;
    let (from, to) = (Folder(source.folder().into()), Folder(unfinished.path().into()));
    copy_durably(&from.keys(), &to.keys())?;
    copy_durably(&from.owner_token(), &to.owner_token())?;
    File::create(to.lock())?;
    Reader::open(source)?.back_up(source, &to.0)?;
    std::fs::rename(&to.0, target)?;
    unfinished.disable_cleanup(true);
    Ok(File::open(parent)?.sync_all()?)
}
