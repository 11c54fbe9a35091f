//! A cluster's folder, and what is where in it.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::lock::Holder;
use super::unix::own_uid;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Folder(pub PathBuf);

impl Folder {
    /// The default folder, which is `$XDG_STATE_HOME/dunlin`.
    pub fn standard() -> Option<Self> {
        let state = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        state.or_else(|| Some(std::env::home_dir()?.join(".local/state"))).map(|state| Self(state.join("dunlin")))
    }

    /// Makes the folder. Only the caller may be able to change it, since whoever can write to it could swap the keys or
    /// the socket.
    pub fn create(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        let metadata = self.0.metadata()?;
        if metadata.uid() != own_uid() || metadata.mode() & 0o002 != 0 {
            let message = "it belongs to another user, or anyone can write to it; choose a folder of your own";
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
        }
        Ok(())
    }

    /// Whether a server has ever started here. A folder that cannot be read may well hold one.
    pub fn holds_cluster(&self) -> bool {
        self.lock().try_exists().unwrap_or(true)
    }

    /// In a folder that has no server, finds a node that serves a socket.
    pub fn lone_node(&self) -> Option<Folder> {
        let nodes = (!self.holds_cluster()).then(|| self.nodes().read_dir().ok())??;
        let serving = nodes.flatten().map(|entry| Folder(entry.path())).filter(|node| node.socket().exists());
        // A shared home holds the folders of other hosts' nodes too.
        serving.max_by_key(|node| Holder::current(&node.lock()).is_some_and(|holder| !holder.is_elsewhere()))
    }

    /// In a folder that has no server, finds a node that has run here before.
    pub fn stopped_node(&self) -> Option<Folder> {
        let nodes = (!self.holds_cluster()).then(|| self.nodes().read_dir().ok())??;
        nodes.flatten().map(|entry| Folder(entry.path())).find(|node| node.keys().exists())
    }

    pub fn socket(&self) -> PathBuf {
        self.0.join("socket")
    }

    pub fn lock(&self) -> PathBuf {
        self.0.join("lock")
    }

    /// The file with the server's keys, or in a node's folder with the node's.
    pub fn keys(&self) -> PathBuf {
        self.0.join("keys.json")
    }

    /// The file with the token that lets the owner in from other hosts that share the folder. It also records the port.
    pub fn owner_token(&self) -> PathBuf {
        self.0.join("owner.token")
    }

    pub fn log(&self, daemon: &str) -> PathBuf {
        self.0.join(format!("{daemon}.log"))
    }

    pub fn nodes(&self) -> PathBuf {
        self.0.join("nodes")
    }

    /// A node's own folder, which has a lock, keys and a socket like the cluster's.
    pub fn node(&self, name: &str) -> Folder {
        Folder(self.nodes().join(name))
    }
}

/// Replaces the file whole or not at all, with one that only its owner can read.
pub fn write_durably(path: &Path, contents: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(contents)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(folder)?.sync_all()
}

/// A JSON file that is made once, by the holder of its folder's lock.
pub fn read_or_create<T: Serialize + DeserializeOwned>(
    path: &Path,
    create: impl FnOnce() -> io::Result<T>,
) -> io::Result<T> {
    if path.try_exists()? {
        return Ok(serde_json::from_slice(&std::fs::read(path)?)?);
    }
    let value = create()?;
    write_durably(path, &serde_json::to_vec(&value)?)?;
    Ok(value)
}
