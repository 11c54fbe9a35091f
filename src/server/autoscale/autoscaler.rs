//! Keeps as many allocations of one pool as the work calls for.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::OptionFuture;
use futures_util::{FutureExt, StreamExt, stream};

use super::pools::{Pools, TICK};
use super::provider::{self, Fault};
use crate::actors::mailbox::Mailbox;
use crate::messages::batch::Change;
use crate::messages::queue::{NodeChangeError, QueueQuery, QueueRequest, ScaleDemand, ToQueue};
use crate::messages::wire::client::NodeAction;
use crate::model::locked;
use crate::model::node::{NodeRecord, NodeState, Presence};
use crate::model::pool::{Allocation, Pool, Provider, Stage};
use crate::model::time::Timestamp;
use crate::net::token::Token;
use crate::server::node_connections::NodeConnections;
use crate::server::raft::members::Membership;
use crate::server::watches::Watches;

/// The shortest and the longest pause between two listings of the provider. They keep the load on a site's scheduler
/// low.
const LIST_EVERY: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(60));
/// If the answer to a submit was lost, its allocation would show in a listing within this time.
const DOUBT: Duration = Duration::from_secs(150);
/// How long a node that a pool's own command has started gets to join.
const JOIN_WITHIN: Duration = Duration::from_secs(20 * 60);
const GIVEN_UP_AT_ONCE: usize = 32;

/// What all autoscalers share.
pub struct Autoscaling {
    pub pools: Arc<Pools>,
    pub queue: Mailbox<ToQueue>,
    pub watches: Arc<Watches>,
    pub membership: Arc<Membership>,
    pub node_connections: Arc<NodeConnections>,
    /// Where each allocation writes its log.
    pub log_folder: PathBuf,
}

struct Autoscaler {
    shared: Arc<Autoscaling>,
    pool: Pool,
    /// For each allocation, by its tag, since when no work has needed it.
    unneeded: HashMap<String, Instant>,
    /// When the provider was last listed. The next field says when the pool last made a change that a listing should
    /// show.
    listed_at: Option<Instant>,
    stirred_at: Instant,
}

pub async fn run(shared: Arc<Autoscaling>, pool: Pool) {
    let (watches, mut is_quiet) = (shared.watches.clone(), true);
    let mut autoscaler =
        Autoscaler { shared, pool, unneeded: HashMap::new(), listed_at: None, stirred_at: Instant::now() };
    loop {
        let event = watches.events.notified();
        match autoscaler.tend().await {
            // On a quiet cluster, the first job does not wait for a tick.
            Ok(true) if is_quiet => is_quiet = tokio::time::timeout(TICK, event).await.is_err(),
            Ok(true) => {
                tokio::time::sleep(TICK).await;
                is_quiet = event.now_or_never().is_none();
            }
            Ok(false) => return,
            Err(error) => {
                tracing::warn!(pool = autoscaler.pool.settings.name, %error, "cannot store a pool");
                tokio::time::sleep(LIST_EVERY.0).await;
            }
        }
    }
}

impl Autoscaler {
    /// Looks at the demand once, and asks for allocations or gives them up. Returns false once the pool is gone.
    async fn tend(&mut self) -> io::Result<bool> {
        let (name, shared) = (self.pool.settings.name.clone(), self.shared.clone());
        let removal = locked(&shared.pools.all).get(&name).map(|stored| (stored.is_removed, stored.is_abandoned));
        (self.pool.is_removed, self.pool.is_abandoned) = removal.unwrap_or((true, true));
        if self.pool.is_abandoned || (self.pool.is_removed && self.pool.allocations.is_empty()) {
            let revoked = Vec::from_iter(
                self.pool.settings.token.parse::<Token>().map(|token| Change::Revoked(token.secret.digest())),
            );
            shared.queue.record(revoked).await;
            return shared.pools.change(&name, Option::take).await.map(|_| false);
        }
        let pool = self.pool.clone();
        let Some(demand) = shared.queue.query(|reply| QueueQuery::Demand { pool: Box::new(pool), reply }).await else {
            return Ok(true);
        };
        let spare = self.follow_nodes(&demand).await;
        self.follow_provider().await;
        let (settings, now) = (&self.pool.settings, Timestamp::now());
        let (queued, taken) =
            (self.pool.count(Stage::Queued), self.pool.allocations.iter().filter(|one| one.is_likely()).count() as u32);
        // Only one allocation is asked for at a time after a failure, and until a node has shown what the pool's nodes
        // are like.
        let at_once = if self.pool.failures > 0 || (self.pool.seen.is_none() && settings.cpus.is_none()) {
            1
        } else {
            settings.most_queued
        };
        let has_room = taken < settings.most && queued < at_once && now >= self.pool.next_try && !self.pool.is_removed;
        if has_room && !shared.pools.is_vacating() && demand.nodes_wanted > queued + spare {
            self.ask().await?;
        }
        self.save().await.map(|()| true)
    }

    async fn save(&self) -> io::Result<()> {
        let (pools, own) = (&self.shared.pools, &self.pool);
        let is_same = |stored: &Pool| {
            (&stored.allocations, stored.failures, &stored.seen, &stored.listing_trouble)
                == (&own.allocations, own.failures, &own.seen, &own.listing_trouble)
        };
        if locked(&pools.all).get(&own.settings.name).is_none_or(is_same) {
            return Ok(());
        }
        let replace = |stored: &mut Pool| {
            *stored = Pool { is_removed: stored.is_removed, is_abandoned: stored.is_abandoned, ..own.clone() }
        };
        self.shared.pools.change(&own.settings.name, |stored| stored.as_mut().map(replace)).await.map(drop)
    }

    fn log(&self, allocation: &Allocation) -> PathBuf {
        self.shared.log_folder.join(format!("{}.log", allocation.node))
    }

    fn fail(&mut self, cause: impl ToString) {
        let cause = cause.to_string();
        tracing::warn!(pool = self.pool.settings.name, cause, "a pool has failed");
        self.pool.fail(cause, Timestamp::now());
    }

    async fn change_node(&self, action: NodeAction, name: &str) -> bool {
        let names = vec![name.to_owned()];
        let changed = self.shared.queue.request(|reply| QueueRequest::ChangeNodes { action, names, reply }).await;
        matches!(changed, Some(Ok(()) | Err(NodeChangeError::UnknownNode(_))))
    }

    /// Moves each allocation to the stage that its node shows. Returns how many nodes are idle but kept for work that
    /// needs several.
    async fn follow_nodes(&mut self, demand: &ScaleDemand) -> u32 {
        let (mut spare, mut queued, patience) =
            (0, 0, if self.pool.is_removed { Duration::ZERO } else { self.pool.settings.idle.max(TICK) });
        for (at, node) in demand.nodes.iter().enumerate() {
            let (Allocation { tag, node: name, stage, .. }, is_busy) =
                (self.pool.allocations[at].clone(), node.as_ref().is_some_and(|(_, is_busy)| *is_busy));
            let record: Option<&NodeRecord> = node.as_ref().map(|(record, _)| record);
            let is_spare = stage == Stage::Running
                && !is_busy
                && demand.is_for_gangs
                && record.is_some_and(|node| node.state() == NodeState::Up);
            (spare, queued) = (spare + u32::from(is_spare), queued + u32::from(stage == Stage::Queued));
            if !self.pool.is_removed
                && (is_busy || is_spare || (stage == Stage::Queued && queued <= demand.nodes_wanted))
            {
                self.unneeded.remove(&tag);
            }
            let is_unneeded = self.unneeded.entry(tag).or_insert_with(Instant::now).elapsed() >= patience;
            let next = match (stage, record) {
                (Stage::Queued | Stage::Running | Stage::Draining, _) if self.shared.pools.is_vacating() => {
                    Stage::Ending
                }
                (Stage::Queued, Some(record)) => {
                    (self.pool.seen, self.pool.failures, self.pool.trouble) = (Some(record.spec.clone()), 0, None);
                    (self.pool.next_try, spare) = (Timestamp(0), spare + 1);
                    Stage::Running
                }
                (Stage::Queued, None) if is_unneeded => Stage::Ending,
                (Stage::Running | Stage::Draining, _) if record.is_none_or(|node| node.presence == Presence::Gone) => {
                    Stage::Ending
                }
                // The node is drained first, so that no task starts there while it is given up.
                (Stage::Running, _)
                    if is_unneeded
                        && self
                            .change_node(NodeAction::Drain { reason: "its pool is giving it up".into() }, &name)
                            .await =>
                {
                    Stage::Draining
                }
                (Stage::Draining, _) if !is_busy => Stage::Ending,
                _ => continue,
            };
            self.pool.allocations[at].stage = next;
            if next == Stage::Ending {
                (self.listed_at, self.stirred_at) = (None, Instant::now());
            }
        }
        spare
    }

    /// Gives up what is ending, and forgets what has ended.
    async fn follow_provider(&mut self) {
        let pause = (self.stirred_at.elapsed() / 2).clamp(LIST_EVERY.0, LIST_EVERY.1);
        if self.pool.allocations.is_empty() || self.listed_at.is_some_and(|at| at.elapsed() < pause) {
            return;
        }
        let listing = provider::list(&self.pool.settings, &self.shared.membership.owner, &self.pool.allocations).await;
        self.listed_at = Some(Instant::now());
        self.pool.listing_trouble = listing.as_ref().err().map(Fault::to_string);
        let Ok(listing) = listing else {
            // One of several clusters may be down. What is ending is cancelled all the same, and forgotten once a listing agrees.
            let ending = self.pool.allocations.iter().filter(|allocation| allocation.stage == Stage::Ending);
            let giving_up = stream::iter(ending).map(|allocation| provider::give_up(&self.pool.settings, allocation));
            giving_up.buffered(GIVEN_UP_AT_ONCE).count().await;
            return;
        };
        let mut reviewed = Vec::new();
        for mut allocation in std::mem::take(&mut self.pool.allocations) {
            let (age, listed) = (
                Timestamp::now().since(allocation.asked_at),
                listing.as_ref().map(|listing| listing.get(&allocation.tag)),
            );
            allocation.id = allocation.id.or(listed.flatten().map(|(id, _)| id.clone()));
            let (has_ended, is_stuck) = match listed {
                // The allocation's node is connected, so the allocation exists, whatever keeps it out of the listing.
                Some(None)
                    if self.shared.node_connections.connected().iter().any(|node| node.name() == allocation.node) =>
                {
                    (false, false)
                }
                Some(found) => (
                    found.is_none() && (allocation.id.is_some() || age > DOUBT),
                    found.is_some_and(|(_, is_stuck)| *is_stuck),
                ),
                None => (false, age > if allocation.id.is_some() { JOIN_WITHIN } else { DOUBT }),
            };
            let is_stillborn = allocation.stage == Stage::Queued && (has_ended || is_stuck);
            if is_stillborn {
                self.fail(format!(
                    "no node has joined from {}: {}",
                    allocation.node,
                    last_line(self.log(&allocation)).await
                ));
            }
            if has_ended || is_stillborn {
                allocation.stage = Stage::Ending;
            }
            reviewed.push((allocation, has_ended, is_stillborn));
        }
        let giving_up = reviewed.iter().map(async |(allocation, has_ended, is_stillborn)| {
            // An allocation that is missing from the listing before its node has joined may only be hidden, so it is
            // cancelled before it is forgotten.
            let is_due = allocation.stage == Stage::Ending && (!has_ended || *is_stillborn);
            OptionFuture::from(is_due.then(|| provider::give_up(&self.pool.settings, allocation))).await
        });
        let results: Vec<_> = stream::iter(giving_up).buffered(GIVEN_UP_AT_ONCE).collect().await;
        for ((allocation, mut has_ended, is_stillborn), result) in reviewed.into_iter().zip(results) {
            match result {
                // A start that an earlier server began may have yet to make its machine.
                Some(Ok(())) if listing.is_none() => {
                    has_ended = allocation.id.is_some() || Timestamp::now().since(allocation.asked_at) > DOUBT;
                }
                // An allocation that has just ended cannot be cancelled, and the next listing shows that.
                Some(Err(cause)) if listing.is_some() => tracing::debug!(%cause, "cannot give up an allocation"),
                Some(Err(cause)) => self.fail(cause),
                _ => {}
            }
            if has_ended && self.change_node(NodeAction::Remove, &allocation.node).await {
                self.unneeded.remove(&allocation.tag);
                let log = self.log(&allocation);
                (!is_stillborn).then(|| tokio::task::spawn_blocking(move || std::fs::remove_file(log)));
            } else {
                self.pool.allocations.push(allocation);
            }
        }
    }

    async fn ask(&mut self) -> io::Result<()> {
        let suffix = format!("{:08x}", rand::random::<u32>());
        let (tag, node) = (format!("dl{suffix}"), format!("{}-{suffix}", self.pool.settings.name));
        let allocation = Allocation { tag, node, id: None, asked_at: Timestamp::now(), stage: Stage::Queued };
        let log = self.log(&allocation);
        let folder = self.shared.log_folder.clone();
        tokio::task::spawn_blocking(|| std::fs::create_dir_all(folder)).await??;
        self.pool.allocations.push(allocation.clone());
        self.save().await.inspect_err(|_| drop(self.pool.allocations.pop()))?;
        let mut settings = self.pool.settings.clone();
        // The cluster may have other servers than when the pool was added.
        if let Ok(token) = settings.token.parse() {
            settings.token = self.shared.membership.with_servers(token).to_string();
        }
        let (asked, at) = (provider::ask(&settings, &allocation, &log).await, self.pool.allocations.len() - 1);
        self.stirred_at = Instant::now();
        match asked {
            Ok(id) => self.pool.allocations[at].id = Some(id),
            Err(cause) => {
                self.pool.allocations.pop();
                // The allocation may have been made despite the error, so it is looked for and given up. A pool's own
                // start command is known to have ended, so its id is set.
                let id = (settings.provider == Provider::Commands).then(|| allocation.node.clone());
                self.pool.allocations.extend(matches!(cause, Fault::Failed(_)).then_some(Allocation {
                    stage: Stage::Ending,
                    id,
                    ..allocation
                }));
                self.fail(cause);
            }
        }
        Ok(())
    }
}

async fn last_line(log: PathBuf) -> String {
    let read = move || {
        let text = std::fs::read(&log).unwrap_or_default();
        let last = String::from_utf8_lossy(&text)
            .lines()
            .next_back()
            .map(|line| format!("{line:.300}; see {}", log.display()));
        last.unwrap_or("it has written nothing".into())
    };
    tokio::task::spawn_blocking(read).await.unwrap_or_default()
}
