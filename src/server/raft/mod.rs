//! This server as one of several. Raft runs on an Arbiter of its own, and only the leader has the other actors.

pub mod files;
pub mod forward;
pub mod members;
mod peers;
mod upkeep;

use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::time::Duration;

use actix_rt::{Arbiter, ArbiterHandle};
use anyhow::{anyhow, bail};
use openraft::async_runtime::WatchReceiver;
use openraft::impls::ProgressResponder;
use openraft::type_config::alias::CommittedLeaderIdOf;
use openraft::{ChangeMembers, Config, Instant, Raft, RaftMetrics, ReadPolicy, SnapshotPolicy, StepDownPolicy};
use tokio::sync::{oneshot, watch};
use tokio::time::{sleep, timeout};

use self::forward::Route;
use self::peers::Network;
use crate::messages::batch::Batch;
use crate::messages::wire::codec;
use crate::messages::wire::raft::{FOUNDER, RaftIdentity, RaftMember, Record, Sealed, Servers};
use crate::net::token::Token;
use crate::store::replica::{Image, Log, Machine};
use crate::store::{Location, StoreError, Writer};

const HEARTBEAT: Duration = Duration::from_millis(100);
/// No follower votes for this long after it has heard from the leader. It then waits between `SHORTEST_WAIT` and this
/// before it stands for election.
const LEASE: Duration = Duration::from_millis(800);
const SHORTEST_WAIT: Duration = Duration::from_millis(400);
/// The log keeps at least so many entries or bytes, whichever is less, for a server that has been away.
const KEPT: (u64, u64) = (50_000, 128 << 20);

pub struct Replica {
    raft: Raft<Servers, Machine>,
    arbiter: ArbiterHandle,
    pub identity: RaftIdentity,
    pub log: Log,
    pub writer: Arc<Mutex<Writer>>,
    location: Location,
    /// The token of the cluster's owner, which all the servers have.
    token: Token,
    /// The term in which this process leads. A process leads for one term at most, and then starts afresh.
    term: OnceLock<CommittedLeaderIdOf<Servers>>,
    route: watch::Sender<Route>,
    /// Held so that removing a file and keeping another of its name reach the log in the order in which they were
    /// decided.
    file_turn: tokio::sync::Mutex<()>,
    member_turn: tokio::sync::Mutex<()>,
}

fn config() -> anyhow::Result<Config> {
    let config = Config {
        heartbeat_interval: HEARTBEAT.as_millis() as u64,
        election_timeout_min: SHORTEST_WAIT.as_millis() as u64,
        election_timeout_max: LEASE.as_millis() as u64,
        // A server that comes back must not unseat a leader that works.
        enable_pre_vote: Some(true),
        enable_leader_restore: Some(false),
        install_snapshot_timeout: 86_400_000,
        snapshot_policy: SnapshotPolicy::LogsSinceLast(KEPT.0 / 5),
        max_in_snapshot_log_to_keep: KEPT.0,
        // A leader that is removed stays for this many milliseconds, to answer whoever removed it.
        removed_leader_step_down: StepDownPolicy::After(500),
        ..Config::default()
    };
    Ok(config.validate()?)
}

impl Replica {
    pub async fn start(location: Location, has_run: bool, token: Token, own: RaftMember) -> anyhow::Result<Arc<Self>> {
        let (log, identity) = Log::open(&location).map_err(|error| match error {
            StoreError::DamagedLog(..) => anyhow!(
                "{error}. Remove this server with `dunlin servers --remove`, and join it again from an empty folder"
            ),
            _ => anyhow!("cannot use {}: {error}", Log::file(location.folder()).display()),
        })?;
        let machine = Writer::open(&location, has_run).and_then(|writer| Machine::new(writer, location.clone(), &log));
        let machine = machine.map_err(|error| anyhow!(location.explain(&error)))?;
        Image::remove_leftovers(&location)?;
        let (writer, applied_bytes) = (machine.writer.clone(), machine.applied_bytes.clone());
        let arbiter = Arbiter::builder().name(|_, _| "raft".to_owned()).try_build()?.handle();
        let (network, (started, raft)) =
            (Network { token: token.clone(), cluster: identity.cluster }, oneshot::channel());
        let starting = Raft::new(identity.id, Arc::new(config()?), network, log.clone(), machine);
        arbiter.spawn(async { drop(started.send(starting.await)) });
        let raft: Raft<Servers, Machine> = raft.await??;
        let known = raft
            .with_raft_state(move |state| state.membership_state.effective().get_node(&identity.id).cloned())
            .await?;
        if let Some(known) =
            known.filter(|known| !known.addresses.iter().any(|address| own.addresses.contains(address)))
            && log.was_admitted()?
        {
            bail!(
                "the cluster knows this server at {}, not {}; start it with its --listen and --advertise as before",
                known.name(),
                own.name()
            );
        }
        if !raft.is_initialized().await? && identity.id == FOUNDER {
            raft.initialize(std::collections::BTreeMap::from([(FOUNDER, own)])).await?;
        } else if raft.voter_ids().eq([identity.id]) {
            raft.trigger().elect(false).await?;
        }
        let (term, file_turn, member_turn) = Default::default();
        let route = watch::Sender::new(Route::Nowhere);
        let replica = Arc::new(Self {
            raft,
            arbiter,
            identity,
            log,
            writer,
            location,
            token,
            term,
            route,
            file_turn,
            member_turn,
        });
        actix_rt::spawn(replica.clone().follow_leader());
        actix_rt::spawn(replica.clone().keep_log_short(applied_bytes));
        actix_rt::spawn(replica.clone().follow_prunes());
        Ok(replica)
    }

    fn metrics(&self) -> RaftMetrics<Servers> {
        self.raft.metrics().borrow_watched().clone()
    }

    async fn until(&self, holds: impl Fn(&RaftMetrics<Servers>) -> bool) {
        let mut metrics = self.raft.metrics();
        while !holds(&metrics.borrow_and_update()) {
            if metrics.changed().await.is_err() {
                std::future::pending::<()>().await;
            }
        }
    }

    /// Resolves with the cause if Raft cannot go on.
    pub async fn failure(&self) -> String {
        while self.raft.metrics().borrow_watched().running_state.is_ok() {
            sleep(HEARTBEAT).await;
        }
        self.metrics().running_state.err().map(|fatal| fatal.to_string()).unwrap_or_default()
    }

    /// Resolves once this server leads, and its store has all that was ever acknowledged.
    pub async fn take_office(&self) {
        loop {
            self.until(|metrics| metrics.state.is_leader()).await;
            let term = || self.raft.as_leader().ok().map(|leader| leader.to_committed_leader_id());
            let (before, caught_up) =
                (term(), timeout(LEASE, self.raft.ensure_linearizable(ReadPolicy::ReadIndex)).await);
            if let (Some(before), Ok(Ok(_))) = (before.filter(|before| term() == Some(*before)), caught_up) {
                self.term.get_or_init(|| before);
                return;
            }
            sleep(HEARTBEAT / 4).await;
        }
    }

    /// Lets callers in. Resolves when this server no longer leads.
    pub async fn serve(self: &Arc<Self>) {
        self.route.send_replace(Route::Here);
        if self.metrics().membership_config.get_joint_config().len() > 1 {
            // The last leader was lost in the middle of a change of members, which an empty one completes.
            let raft = self.raft.clone();
            actix_rt::spawn(async move { raft.change_membership(ChangeMembers::AddVoterIds([].into()), false).await });
        }
        while self.had_majority_within(2 * LEASE) {
            sleep(HEARTBEAT / 2).await;
        }
    }

    /// Whether no other server can have begun to lead yet.
    pub fn surely_leads(&self) -> bool {
        self.had_majority_within(LEASE)
    }

    fn had_majority_within(&self, span: Duration) -> bool {
        self.raft.as_leader().is_ok_and(|leader| {
            self.term.get() == Some(&leader.to_committed_leader_id())
                && (leader.last_quorum_acked().is_some_and(|at| at.elapsed() < span)
                    || self.raft.voter_ids().eq([self.identity.id]))
        })
    }

    /// Passes the lead to another server before this one stops, so that the cluster need not wait for an election.
    pub async fn hand_over(&self) {
        let metrics = self.metrics();
        let progress = metrics.replication.iter().flatten();
        let heirs =
            progress.filter(|(id, _)| **id != self.identity.id && self.raft.voter_ids().any(|voter| voter == **id));
        if let Some((&heir, _)) = heirs.max_by_key(|(id, reached)| (members::is_up(&metrics, **id), **reached))
            && self.raft.trigger().transfer_leader(heir).await.is_ok()
        {
            let _ = timeout(LEASE, self.until(|metrics| metrics.current_leader == Some(heir))).await;
        }
    }

    /// Writes a record to the log, and returns once a majority has it on disk and this server has applied it. If this
    /// server stops leading first, the record's fate is unknown. The call then never returns, and whoever waited loses
    /// their connection and asks the next leader.
    async fn write(&self, record: &Record) -> Result<(), String> {
        let sealed = Sealed(Arc::new(codec::encode(record).map_err(|error| error.to_string())?.into()));
        let (responder, written) = ProgressResponder::complete_only();
        if let Some(&term) = self.term.get()
            && self.raft.write(sealed).with_leader(term).responder(responder).await.is_ok()
            && let Ok(Ok(applied)) = written.await
        {
            return applied.data;
        }
        std::future::pending().await
    }

    /// Commits a batch through the log. This blocks, as a commit on a single server does.
    pub fn commit(self: &Arc<Self>, batch: Batch) -> (Batch, Result<(), String>) {
        let (replica, (done, outcome)) = (self.clone(), mpsc::channel());
        self.arbiter.spawn(async move {
            let record = Record::Batch(batch);
            let written = replica.write(&record).await;
            if let Record::Batch(batch) = record {
                let _ = done.send((batch, written));
            }
        });
        // The channel closes only while the process is ending.
        outcome.recv().unwrap_or_else(|_| {
            loop {
                std::thread::park()
            }
        })
    }
}
