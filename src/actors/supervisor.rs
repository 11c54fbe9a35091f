//! The Supervisor: builds the actor tree, gives each node a shard, and stops the server.
//!
//! A panicked actor rebuilds itself behind its mailbox. The Supervisor counts that, and gives up when it keeps happening.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix_rt::{Arbiter, ArbiterHandle};
use tokio::sync::oneshot;

use super::mailbox::{Behaviour, Mailbox, This};
use super::meter::Meter;
use super::negotiator::Negotiator;
use super::node::NodeActor;
use super::queue::{Peers, QueueActor};
use super::session::Session;
use super::store::StoreActor;
use crate::messages::negotiator::ToNegotiator;
use crate::messages::node::Link;
use crate::messages::queue::QueueRequest;
use crate::messages::supervisor::{Arrival, ToSupervisor};
use crate::model::ids::LinkId;
use crate::model::policy::Policy;
use crate::sched::queue::{JOBS_PER_ROUND, QueueSettings};
use crate::server::cluster::{Cluster, Core, ServerSettings};
use crate::server::raft::Replica;
use crate::server::stats::ClusterStats;
use crate::server::watches::Watches;
use crate::store::{self, Reader, Space, Writer};

const MOST_RESTARTS: usize = 10;
/// The lease that a server grants as it stops, so that tasks go on through an upgrade or a reboot.
const PARTING_LEASE: Duration = Duration::from_secs(15 * 60);
/// How long it waits for nodes to take that, and hang up.
const PARTING_PATIENCE: Duration = Duration::from_secs(3);
const RESTART_MEMORY: Duration = Duration::from_secs(60);

/// Ok after a shutdown that was asked for.
pub type Ending = Result<(), String>;

struct ShardHandle {
    arbiter: ArbiterHandle,
    negotiator: Mailbox<ToNegotiator>,
    nodes: usize,
}

pub struct Supervisor {
    cluster: Arc<Cluster>,
    shards: Vec<ShardHandle>,
    last_link: u64,
    stopping: bool,
    restarts: VecDeque<Instant>,
    ending: Option<oneshot::Sender<Ending>>,
}

impl Supervisor {
    /// Starts the whole tree. The Supervisor itself runs on the current Arbiter.
    pub fn start(
        settings: ServerSettings,
        policy: Arc<Policy>,
        replica: Option<Arc<Replica>>,
    ) -> store::Result<(Arc<Cluster>, oneshot::Receiver<Ending>)> {
        let location = settings.store.clone();
        let writer = match &replica {
            Some(replica) => replica.writer.clone(),
            None => Arc::new(Writer::open(&location, settings.has_run)?.into()),
        };
        let space = Arc::new(Space::new(location.clone()));
        location.staged().remove_unfinished();
        let (snapshot, pools) = Reader::open(&location).and_then(|store| Ok((store.snapshot()?, store.pools()?)))?;
        let watches = Arc::new(Watches::default());
        let stats = Arc::new(ClusterStats::new(
            crate::model::locked(&writer)
                .totals_cache()
                .map(|totals_cache| totals_cache.totals.clone())
                .unwrap_or_default(),
        ));

        let mut meters = Vec::new();
        let mut meter = |name: &str| meters.push_mut(Meter::single(name)).clone();
        let (supervisor, unstarted_supervisor) = Mailbox::new("supervisor", meter("supervisor"));
        let (queue, unstarted_queue) = Mailbox::new("queue", meter("queue"));
        let (mut negotiators, mut shards) = (Vec::new(), Vec::new());
        for index in 0..settings.shards {
            let name = format!("negotiator-{index}");
            let (mailbox, unstarted) = Mailbox::new(&name, meter(&name));
            let negotiator = Negotiator::new(index, queue.clone(), supervisor.clone());
            let arbiter = on_own_arbiter(name, move || unstarted.start(negotiator))?;
            shards.push(ShardHandle { arbiter, negotiator: mailbox.clone(), nodes: 0 });
            negotiators.push(mailbox);
        }
        let (store, unstarted_store) = Mailbox::new("store", meter("store"));
        let store_actor = StoreActor {
            writer,
            replica: replica.clone(),
            location: location.clone(),
            queue: queue.clone(),
            supervisor: supervisor.clone(),
            watches: watches.clone(),
            stats: stats.clone(),
            space: space.clone(),
            stalled: None,
        };
        on_own_arbiter("store".into(), move || unstarted_store.start(store_actor))?;
        let queue_settings = QueueSettings {
            shards: settings.shards,
            jobs_per_round: JOBS_PER_ROUND,
            lease: settings.lease,
            bench_time: settings.bench_time,
            shared: settings.shared,
            seed: rand::random(),
        };
        let queue_actor = QueueActor::new(
            queue_settings,
            policy.clone(),
            snapshot,
            Peers { store, negotiators, supervisor: supervisor.clone(), watches: watches.clone() },
        );
        on_own_arbiter("queue".into(), move || unstarted_queue.start(queue_actor))?;

        let core = Core { supervisor, queue, watches, stats, space, meters };
        let cluster = Cluster::start(settings, policy, replica, pools, core);
        let (ending, ended) = oneshot::channel();
        let restarts = VecDeque::new();
        unstarted_supervisor.start(Self {
            cluster: cluster.clone(),
            shards,
            last_link: 0,
            stopping: false,
            restarts,
            ending: Some(ending),
        });
        Ok((cluster, ended))
    }

    fn assign(&mut self, arrival: Box<Arrival>) {
        let emptiest = self.shards.iter_mut().enumerate().min_by_key(|(_, shard)| shard.nodes);
        let Some((shard, ShardHandle { arbiter, negotiator, nodes })) = emptiest else { return };
        *nodes += 1;
        self.last_link += 1;
        let (cluster, link) = (self.cluster.clone(), Link { id: LinkId(self.last_link), shard });
        let negotiator = negotiator.clone();
        arbiter.spawn_fn(move || NodeActor::start(cluster, link, negotiator, *arrival));
    }

    fn count_restart(&mut self, actor: &str) {
        self.restarts.retain(|at| at.elapsed() < RESTART_MEMORY);
        self.restarts.push_back(Instant::now());
        if self.restarts.len() > MOST_RESTARTS {
            self.end(Err(format!("giving up: {actor} keeps failing; the log above says why")));
        }
    }

    fn end(&mut self, ending: Ending) {
        if let Some(sender) = self.ending.take() {
            let _ = sender.send(ending);
        }
    }
}

fn on_own_arbiter(name: String, start: impl FnOnce() + Send + 'static) -> std::io::Result<ArbiterHandle> {
    let arbiter = Arbiter::builder().name(move |_, _| name.clone()).try_build()?;
    arbiter.spawn_fn(start);
    Ok(arbiter.handle())
}

impl Behaviour for Supervisor {
    type Message = ToSupervisor;

    fn handle(&mut self, message: ToSupervisor, this: &mut This<Self>) {
        match message {
            ToSupervisor::ClientArrived(arrival) => Session::start(self.cluster.clone(), *arrival),
            ToSupervisor::NodeArrived(_) if self.stopping => {}
            ToSupervisor::NodeArrived(arrival) => self.assign(arrival),
            ToSupervisor::NodeLeft(link) => self.shards[link.shard].nodes -= 1,
            ToSupervisor::Restarted(actor) => self.count_restart(&actor),
            ToSupervisor::Fatal(cause) => self.end(Err(cause)),
            ToSupervisor::Shutdown => {
                self.stopping = true;
                let queue = self.cluster.queue.clone();
                actix_rt::spawn(async move {
                    queue.request(|reply| QueueRequest::ExtendLeases { lease: PARTING_LEASE, reply }).await
                });
                this.mailbox.send_after(PARTING_PATIENCE, ToSupervisor::StopWaitingForNodes);
            }
            ToSupervisor::StopWaitingForNodes => self.end(Ok(())),
        }
        // Nothing needs flushing: whatever was acknowledged is on disk already.
        if self.stopping && self.shards.iter().all(|shard| shard.nodes == 0) {
            self.end(Ok(()));
        }
    }

    /// Its counts only balance load, so they stay as they are.
    fn recover(&mut self, this: &mut This<Self>) {
        self.count_restart(this.mailbox.name());
    }
}
