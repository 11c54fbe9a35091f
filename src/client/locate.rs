//! Finding the cluster that a command is meant for.

use std::path::PathBuf;

use crate::model::Invalid;
use crate::net::endpoint::Endpoint;
use crate::net::folder::Folder;
use crate::net::system;
use crate::net::token::Token;

/// The folder that was named, or the standard one.
pub fn folder(named: Option<PathBuf>) -> Result<Folder, Invalid> {
    let folder = named.or_else(|| Some(Folder::standard()?.0));
    let folder = folder.ok_or_else(|| Invalid("there is no home folder; name the cluster's with DUNLIN_DIR".into()))?;
    std::path::absolute(&folder).map(Folder).map_err(|error| Invalid(format!("{}: {error}", folder.display())))
}

/// A named folder that holds a cluster, then `DUNLIN_TOKEN`, then `DUNLIN_SOCKET`, then the standard folder. A
/// folder with no server but a node leads to that node's cluster. With none of these, the host's system-wide socket.
pub fn locate(named: Option<PathBuf>) -> Result<Endpoint, Invalid> {
    let named = named.map(Folder);
    if let Some(folder) = named.as_ref().filter(|folder| folder.holds_cluster()) {
        return Ok(Endpoint::Folder(folder.clone()));
    }
    let socket = std::env::var_os("DUNLIN_SOCKET").filter(|socket| !socket.is_empty());
    Ok(match (Token::from_environment()?, named, socket) {
        (Some(token), ..) => Endpoint::Token(token),
        (None, None, Some(socket)) => Endpoint::Socket(socket.into()),
        (None, named, _) => {
            let is_named = named.is_some();
            let folder = named.map_or_else(|| folder(None), Ok);
            let node = folder.as_ref().ok().and_then(Folder::lone_node).map(|node| node.socket());
            // A home that is not the caller's, as after `su`, holds no cluster of theirs.
            let is_own = is_named || folder.as_ref().is_ok_and(|folder| folder.lock().exists());
            // A node's host belongs to its cluster even while the agent is down.
            let stopped_node = || folder.as_ref().ok()?.stopped_node().map(|node| node.socket());
            match node.or_else(|| (!is_own).then(system::socket)?).or_else(stopped_node) {
                Some(socket) => Endpoint::Socket(socket),
                None => Endpoint::Folder(folder?),
            }
        }
    })
}
