//! Raft's calls between servers: making them, and answering them.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, StreamAppendResult, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{SnapshotOf, VoteOf};
use openraft::{RaftNetworkFactory, RaftNetworkV2, Snapshot};
use serde::de::DeserializeOwned;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Replica;
use crate::messages::wire::codec;
use crate::messages::wire::hello::Role;
use crate::messages::wire::raft::{Call, Inventory, Progress, RaftIdentity, RaftMember, Servers};
use crate::net::connection::Connection;
use crate::net::endpoint::Endpoint;
use crate::net::token::Token;
use crate::store::replica::{Hashes, Image, files_in, hash_of, link_files, list_files};

/// A call to another server gets this long, and more for a large one. After that a new connection is quicker than
/// waiting out TCP's growing pauses.
const PATIENCE: Duration = Duration::from_secs(2);
const SLOWEST_BYTES_PER_SECOND: f64 = 2e6;
const BLOCK_BYTES: u64 = 1 << 20;

pub struct Network {
    pub token: Token,
    pub cluster: u64,
}

pub struct Peer {
    endpoint: Endpoint,
    identity: RaftIdentity,
    /// The connection is kept only after a call that was completed.
    connection: Option<Connection>,
}

impl RaftNetworkFactory<Servers> for Network {
    type Network = Peer;

    async fn new_client(&mut self, id: u64, member: &RaftMember) -> Peer {
        self.peer(id, member)
    }
}

impl Network {
    fn peer(&self, id: u64, member: &RaftMember) -> Peer {
        let endpoint = Endpoint::Token(Token { addresses: member.addresses.clone(), ..self.token.clone() });
        Peer { endpoint, identity: RaftIdentity { cluster: self.cluster, id }, connection: None }
    }
}

fn unreachable(error: io::Error) -> Unreachable<Servers> {
    Unreachable::new(&error)
}

impl Peer {
    async fn send(&mut self, call: &[u8]) -> io::Result<Connection> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.endpoint.connect(Role::Peer(self.identity)).await?,
        };
        connection.send_block(call).await.map(|()| connection)
    }

    async fn call<T: DeserializeOwned>(&mut self, call: Call) -> Result<T, RPCError<Servers>> {
        let calling = async {
            let call = codec::encode(&call)?;
            let exchange = async {
                let mut connection = self.send(&call).await?;
                connection.receive_answer().await.inspect(|_| self.connection = Some(connection))
            };
            timeout(PATIENCE + Duration::from_secs_f64(call.len() as f64 / SLOWEST_BYTES_PER_SECOND), exchange).await?
        };
        calling.await.map_err(|error| unreachable(error).into())
    }

    pub async fn progress(&mut self) -> Option<Progress> {
        self.call(Call::Progress).await.ok()
    }

    pub async fn inventory(&mut self) -> io::Result<Inventory> {
        let exchange = async {
            let mut connection = self.send(&codec::encode(&Call::Inventory)?).await?;
            connection.receive_answer::<()>().await?;
            Ok(codec::decode(&connection.receive_block(usize::MAX).await?)?)
        };
        timeout(30 * PATIENCE, exchange).await?
    }

    async fn send_image(&mut self, vote: VoteOf<Servers>, image: Image) -> io::Result<SnapshotResponse<Servers>> {
        // Nothing is copied for a server that is down.
        self.endpoint.connect(Role::Peer(self.identity)).await?;
        let copying = spawn_blocking(move || {
            let folder = image.into_folder()?;
            crate::store::Result::Ok((Image::meta_of(folder.path())?, files_in(folder.path(), "".as_ref())?, folder))
        });
        let (meta, files, folder) = copying.await?.map_err(io::Error::other)?;
        let mut connection = self.send(&codec::encode(&Call::Snapshot(vote, meta))?).await?;
        connection.receive_answer::<()>().await?;
        let theirs: Hashes = codec::decode(&connection.receive_block(usize::MAX).await?)?;
        for name in files {
            let (path, their_hash) = (folder.path().join(&name), theirs.get(&name).copied());
            let file = Arc::new(File::open(&path)?);
            let is_same = their_hash.is_some() && their_hash == Some(spawn_blocking(move || hash_of(&path)).await??);
            connection.queue(&Some((name, is_same)))?;
            if is_same {
                continue;
            }
            loop {
                let (file, mut block) = (file.clone(), Vec::new());
                let block =
                    spawn_blocking(move || (&*file).take(BLOCK_BYTES).read_to_end(&mut block).map(|_| block)).await??;
                timeout(30 * PATIENCE, connection.send_block(&block)).await??;
                if block.is_empty() {
                    break;
                }
            }
        }
        connection.send(&None::<(PathBuf, bool)>).await?;
        connection.give_up_after(30 * PATIENCE)?;
        connection.receive_answer().await
    }
}

impl RaftNetworkV2<Servers> for Peer {
    type SnapshotData = Image;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Servers>,
        _: RPCOption,
    ) -> Result<AppendResult<Servers>, RPCError<Servers>> {
        Ok(self.call::<StreamAppendResult<Servers>>(Call::Append(request)).await?.map_err(Into::into))
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Servers>,
        _: RPCOption,
    ) -> Result<VoteResponse<Servers>, RPCError<Servers>> {
        self.call(Call::Vote(request)).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Servers>,
        _: RPCOption,
    ) -> Result<VoteResponse<Servers>, RPCError<Servers>> {
        self.call(Call::PreVote(request)).await
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Servers>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Servers>, RPCError<Servers>> {
        self.call(Call::TakeOver(request)).await
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Servers>,
        snapshot: SnapshotOf<Servers, Image>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Servers>, StreamingError<Servers>> {
        tokio::select! {
            sent = self.send_image(vote, snapshot.snapshot) => sent.map_err(|error| unreachable(error).into()),
            closed = cancel => Err(closed.into()),
        }
    }
}

impl Replica {
    pub(super) fn peer(&self, id: u64) -> Option<Peer> {
        let network = Network { token: self.token.clone(), cluster: self.identity.cluster };
        self.metrics().membership_config.get_node(&id).map(|member| network.peer(id, member))
    }

    fn applied(&self) -> Option<u64> {
        self.metrics().last_applied.map(|entry| entry.index)
    }

    /// Answers another server's calls. The caller must have shown the owner's secret.
    pub async fn answer_peer(self: Arc<Self>, mut connection: Connection) -> io::Result<()> {
        let raft = &self.raft;
        loop {
            match codec::decode(&connection.receive_block(usize::MAX).await?)? {
                Call::Append(request) => {
                    let appended = raft.append_entries(request).await.map_err(io::Error::other)?;
                    let appended: StreamAppendResult<Servers> = appended.map_err(Into::into);
                    connection.queue(&appended)
                }
                Call::Vote(request) => connection.queue(&raft.vote(request).await.map_err(io::Error::other)?),
                Call::PreVote(request) => connection.queue(&raft.pre_vote(request).await.map_err(io::Error::other)?),
                Call::TakeOver(request) => {
                    connection.queue(&raft.handle_transfer_leader(request).await.map_err(io::Error::other)?)
                }
                Call::Snapshot(vote, meta) => {
                    let snapshot = match self.receive_image(&mut connection).await {
                        Ok(snapshot) => Snapshot { meta, snapshot },
                        Err(error) => return Err(self.give_up_image(error).await),
                    };
                    connection.queue(&raft.install_full_snapshot(vote, snapshot).await.map_err(io::Error::other)?)
                }
                Call::Progress => {
                    connection.queue(&Progress { applied: self.applied(), lacks_room: self.log.room.is_short() })
                }
                Call::Inventory => {
                    let (applied, folder) = (self.applied().unwrap_or(0), self.location.folder().to_owned());
                    let files = spawn_blocking(move || list_files(&folder)).await??;
                    connection.queue(&())?;
                    connection.send_block(&codec::encode(&Inventory { applied, files })?).await
                }
            }?;
            connection.flush().await?;
        }
    }

    /// Handles a failed copy of the store. The pause keeps the leader from copying its whole store again at once.
    async fn give_up_image(&self, error: io::Error) -> io::Error {
        tracing::error!(%error, "cannot copy the store from the leader");
        if matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) {
            self.log.room.note_lack();
        }
        tokio::time::sleep(PATIENCE).await;
        error
    }

    async fn receive_image(&self, connection: &mut Connection) -> io::Result<Image> {
        tracing::info!("copying the store from the leader");
        let folder = Image::new_folder(&self.location)?;
        // The files that this server has are linked into the copy, so that it needs room only for those that differ.
        let (root, copy) = (self.location.folder().to_owned(), folder.path().to_owned());
        let mut unconfirmed = spawn_blocking(move || link_files(&root, &copy)).await??;
        connection.queue(&())?;
        connection.send_block(&codec::encode(&unconfirmed)?).await?;
        while let Some((name, is_same)) = connection.receive_answer::<Option<(PathBuf, bool)>>().await? {
            let (path, is_linked) = (folder.path().join(&name), unconfirmed.remove(&name).is_some());
            if is_same {
                continue;
            }
            if is_linked {
                std::fs::remove_file(&path)?;
            }
            path.parent().map(std::fs::create_dir_all).transpose()?;
            let file = Arc::new(File::create(path)?);
            while let block = connection.receive_block(BLOCK_BYTES as usize).await?
                && !block.is_empty()
            {
                let file = file.clone();
                spawn_blocking(move || (&*file).write_all(&block)).await??;
            }
        }
        unconfirmed.keys().try_for_each(|name| std::fs::remove_file(folder.path().join(name)))?;
        Ok(Image::Copied(folder))
    }
}
