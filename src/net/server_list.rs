//! A node's token, with the servers that the node has been told of since it was made.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use super::folder::write_durably;
use super::token::Token;
use crate::model::locked;

#[derive(Debug)]
pub struct ServerList {
    given: Token,
    learnt: Mutex<Vec<String>>,
    /// Where the addresses are stored. The lock keeps two writes apart.
    file: Mutex<PathBuf>,
}

impl ServerList {
    /// Reads the addresses that `file` has stored, unless they are another cluster's.
    pub fn new(given: Token, file: PathBuf) -> Self {
        let stored =
            std::fs::read(&file).ok().and_then(|text| serde_json::from_slice::<(Vec<u8>, Vec<String>)>(&text).ok());
        let learnt = stored.filter(|(authority, _)| *authority == given.authority).unwrap_or_default().1;
        Self { given, learnt: Mutex::new(learnt), file: Mutex::new(file) }
    }

    pub fn token(&self) -> Token {
        let mut addresses = locked(&self.learnt).clone();
        let fails_over = self.given.fails_over || !addresses.is_empty();
        let others = Vec::from_iter(self.given.addresses.iter().filter(|given| !addresses.contains(given)).cloned());
        addresses.extend(others);
        Token { addresses, fails_over, ..self.given.clone() }
    }

    /// Another thread stores the addresses, so that the Agent does not wait for its disk.
    pub fn learn(self: &Arc<Self>, addresses: Vec<String>) {
        let old = std::mem::replace(&mut *locked(&self.learnt), addresses.clone());
        // The order changes with each leader, which is not worth a write.
        if old.len() != addresses.len() || !old.iter().all(|address| addresses.contains(address)) {
            let this = self.clone();
            tokio::task::spawn_blocking(move || this.store());
        }
    }

    fn store(&self) {
        let file = locked(&self.file);
        let text = serde_json::to_vec(&(&self.given.authority, &*locked(&self.learnt))).unwrap_or_default();
        if let Err(error) = write_durably(&file, &text) {
            tracing::warn!(%error, "cannot store the servers' addresses");
        }
    }
}
