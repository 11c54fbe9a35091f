//! Serves the requests that a Session reads from its client.
//!
//! Changes go to the Queue. Everything else is read from the store, which holds exactly what has been acknowledged.

mod additions;
mod administration;
mod attach;
mod backup;
mod changes;
mod events;
mod flow;
mod listings;
pub mod notes;
mod pages;
pub(crate) mod resolve;
mod retry;
mod sql;
mod staging;
mod status;
mod submit;
mod tokens;
mod upload;
mod watch;
mod web;
mod why;

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;

use super::admission::{Place, Share};
use super::caller::{Caller, MONITOR, Trust};
use super::cluster::Cluster;
use super::staging_gc::Pin;
use super::{doctor, metrics};
use crate::messages::activity::{Activity, Cause, REQUEST};
use crate::messages::queue::{self, QueueRequest, Requester};
use crate::messages::wire::client::{ErrorKind, Reply, Request};
use crate::model::Invalid;
use crate::model::ids::{Digest, JobId};
use crate::net::connection::Connection;
use crate::store::{Reader, StoreError};

/// All that serving a request needs. It is with the request while that is served, so requests never overlap.
pub struct Exchange {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) connection: Connection,
    pub(crate) caller: Caller,
    upload: Option<upload::Upload>,
    /// The archives that have been sent for the next submit.
    staged: HashMap<Digest, Pin>,
    /// The job that ends with this connection.
    cancel_on_disconnect: Option<JobId>,
    step: Option<super::steps::Claim>,
    share: Arc<Share>,
    _place: Place,
}

pub(crate) enum Failure {
    Refused(ErrorKind, String),
    /// The connection has failed or must be closed, so the client gets no answer.
    Connection,
}

pub(crate) type Served<T = ()> = Result<T, Failure>;

impl Failure {
    fn invalid(message: String) -> Self {
        Self::Refused(ErrorKind::Invalid, message)
    }

    fn unable(message: String) -> Self {
        Self::Refused(ErrorKind::Unable, message)
    }
}

impl From<io::Error> for Failure {
    fn from(_: io::Error) -> Self {
        Self::Connection
    }
}

impl From<Invalid> for Failure {
    fn from(invalid: Invalid) -> Self {
        Self::invalid(invalid.0)
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        Self::unable(format!("the server cannot use its store: {error}"))
    }
}

macro_rules! refuse {
    ($kind:ident: $($message:tt)*) => {
        return Err($crate::server::requests::Failure::Refused($crate::messages::wire::client::ErrorKind::$kind, format!($($message)*)))
    };
    ($($message:tt)*) => { $crate::server::requests::refuse!(Invalid: $($message)*) };
}
use refuse;

/// The client's next request, with the exchange that is to serve it. None once the connection has ended.
pub type NextRequest = Option<(Box<Exchange>, Request)>;

impl Exchange {
    pub fn new(cluster: Arc<Cluster>, connection: Connection, caller: Caller, place: Place) -> Box<Self> {
        Box::new(Self {
            share: cluster.admission.share_of(&caller.person.name, caller.is_admin(&cluster.auth)),
            cluster,
            connection,
            caller,
            upload: None,
            staged: HashMap::new(),
            cancel_on_disconnect: None,
            step: None,
            _place: place,
        })
    }

    pub async fn next_request(mut self: Box<Self>) -> NextRequest {
        match self.connection.receive().await {
            Ok(Some(request)) => Some((self, request)),
            Ok(None) => self.close(),
            Err(error) => {
                let _ = self.connection.send(&Reply::Refused(ErrorKind::Invalid, error.to_string())).await;
                self.close()
            }
        }
    }

    pub async fn answer(mut self: Box<Self>, request: Request) -> NextRequest {
        let (token, login, mut revoked) = (self.caller.token, self.caller.login, self.cluster.revoked.subscribe());
        // Only streams are cut off when a token is revoked. A change that was cut off would let go of its locks too
        // early, and it ends soon anyway.
        let may_stream = token.or(login).is_some()
            && matches!(
                request,
                Request::Watch(_) | Request::Sql { .. } | Request::Logs(_) | Request::Meet(..) | Request::Events { .. }
            );
        let is_revoked = |revoked: &HashSet<Digest>| token.iter().chain(&login).any(|secret| revoked.contains(secret));
        if is_revoked(&revoked.borrow()) || login.is_some_and(|key| self.cluster.logins.caller(key).is_none()) {
            let cause = if login.is_some() { "this login has ended" } else { "this token has been revoked" };
            let _ = self.connection.send(&Reply::Refused(ErrorKind::Stranger, cause.into())).await;
            return self.close();
        }
        let activity = Activity { what: request.name(), cause: Cause::User(self.caller.person.name.as_str().into()) };
        self.cluster.traffic.count(activity.clone());
        let served = tokio::select! {
            served = REQUEST.scope(activity, self.serve(request)) => served,
            _ = revoked.wait_for(is_revoked), if may_stream => Err(Failure::Connection),
        };
        let last = match served {
            Ok(()) => Reply::Done,
            Err(Failure::Refused(kind, message)) => Reply::Refused(kind, message),
            Err(Failure::Connection) => return self.close(),
        };
        match self.connection.send(&last).await {
            Ok(()) => self.next_request().await,
            Err(_) => self.close(),
        }
    }

    async fn serve(&mut self, request: Request) -> Served {
        self.caller.renew(&self.cluster.auth).await?;
        self.authorize(&request)?;
        // These requests go by `space.last()`. Measuring here, and not for each job, keeps the jobs of one request in
        // order.
        if matches!(
            request,
            Request::Submit { .. }
                | Request::SubmitMany { .. }
                | Request::Flow { .. }
                | Request::Rows { .. }
                | Request::Add(..)
                | Request::Metrics
                | Request::Doctor(_)
        ) {
            self.cluster.space.read().await;
        }
        match request {
            Request::Submit { submission, nonce, repeated } => self.submit(*submission, nonce, repeated).await,
            Request::Flow { flow, nonce, repeated } => self.submit_flow(*flow, nonce, repeated).await,
            Request::Rows { first, rows } => self.take_rows(first, rows).await,
            Request::StageIn => self.stage_in().await,
            Request::Staged(job, digest) => self.send_staged(job, digest).await,
            Request::AddPool(settings) => self.add_pool(*settings).await,
            Request::RemovePool { name, force } => self.remove_pool(name, force).await,
            Request::Servers => self.reply(Reply::Servers(self.cluster.membership.list())),
            Request::RemoveServer(name) => self.remove_server(name).await,
            Request::Pools => self.list_pools(),
            Request::VacatePools => self.vacate_pools().await,
            Request::Inputs(key) => self.send_inputs(key).await,
            Request::StageOut(key, ending) => self.stage_out(key, ending).await,
            Request::Checkpoint(key) => self.send_checkpoint(key).await,
            Request::Results(targets) => self.send_results(targets).await,
            Request::Meet(rendezvous, attach_request) => self.meet(rendezvous, attach_request).await,
            Request::Allocation(target) => self.allocation(target).await,
            Request::Step(key, need) => self.step(key, need).await,
            Request::CompatListing(query) => self.compat_listing(query).await,
            Request::PartitionInfo { with_members } => self.partition_info(with_members).await,
            Request::Signal(targets, signal) => self.signal(targets, signal).await,
            Request::Add(target, addition) => self.add_tasks(target, addition).await,
            Request::Close(targets) => self.close_jobs(targets).await,
            Request::Backup(target) => self.backup(target).await,
            Request::Control(action, selector) => self.control(action, selector).await,
            Request::Retry(selector, fix) => self.retry(selector, *fix).await,
            Request::ChangeNodes(action, names) => self.change_nodes(action, names).await,
            Request::Token { kind, user, tasks_only } => self.token(kind, user, tasks_only).await,
            Request::Tokens => self.tokens().await,
            Request::Revoke(ids) => self.revoke(ids).await,
            Request::Edit(targets, edit) => self.edit(targets, *edit).await,
            Request::Why(target) => self.why(target).await,
            Request::Shares => self.show(|reply| QueueRequest::Shares { reply }, Reply::Shares).await,
            Request::Limits => self.show(|reply| QueueRequest::Limits { reply }, Reply::Limits).await,
            Request::Partitions => self.show(|reply| QueueRequest::Partitions { reply }, Reply::Partitions).await,
            Request::Usage { since, by_account } => self.usage(since, by_account).await,
            Request::Cap(user, limits) => self.cap(user, limits).await,
            Request::Reload => self.reload().await,
            Request::Watch(watch) => self.watch(watch).await,
            Request::AwaitIdle(names) => self.await_idle(names).await,
            Request::AwaitNotice(job) => self.await_notice(job).await,
            Request::Jobs(filter) => self.jobs(filter).await,
            Request::SubmitMany { submissions, nonce, repeated } => {
                self.submit_many(submissions, nonce, repeated).await
            }
            Request::JobPage(query) => self.job_page(query).await,
            Request::TaskPage { target, states, after, limit } => self.task_page(target, states, after, limit).await,
            Request::NodePage(query) => self.node_page(query).await,
            Request::NodeMap => self.node_map().await,
            Request::Timeline(target) => self.timeline(target).await,
            Request::History(span) => self.reply(Reply::History(self.cluster.stats.history(span))),
            Request::Events { start, limit } => self.events(start, limit).await,
            Request::Metrics => {
                let Cluster { stats, meters, space, started_at, .. } = &*self.cluster;
                self.reply(Reply::Metrics(metrics::render(stats, meters, &space.last(), *started_at)))
            }
            Request::Profile => self.profile().await,
            Request::LogIn => self.log_in(),
            Request::LogOut => self.log_out(),
            Request::Job(target) => self.job(target).await,
            Request::Tasks { target, states } => self.tasks(target, states).await,
            Request::TaskIds { target, states } => self.task_ids(target, states).await,
            Request::Logs(query) => self.logs(query).await,
            Request::Nodes(names) => self.nodes(names).await,
            Request::NodeTasks(name) => self.node_tasks(name).await,
            Request::Sql { query, limit } => self.sql(query, limit).await,
            Request::Prune { targets, older_than, output_only } => self.prune(targets, older_than, output_only).await,
            Request::Ping(payload) => self.reply(Reply::Pong(payload)),
            Request::Status => self.status().await,
            Request::Doctor(nodes) => {
                let diagnosis = doctor::examine(&self.cluster, &nodes).await?;
                self.reply(Reply::Diagnosis(diagnosis))
            }
        }
    }

    /// Which kinds of request the caller may make. Whose jobs they may name is up to `resolve`.
    fn authorize(&self, request: &Request) -> Served {
        use Request::*;
        let is_direct = self.caller.trust == Trust::Direct;
        match request {
            Jobs(_) | Nodes(_) | NodeTasks(_) | AwaitIdle(_) | Status | Ping(_) => {}
            Shares | Usage { .. } | Limits | Partitions | CompatListing(_) | PartitionInfo { .. } => {}
            JobPage(_) | NodePage(_) | NodeMap | History(_) | Events { .. } | Metrics | Profile | LogIn | LogOut => {}
            _ if self.caller.person.name == MONITOR => {
                refuse!(Forbidden: "a monitor's token shows only what every user sees")
            }
            _ if self.caller.trust == Trust::Onlooker => refuse!(Forbidden:
                "this node may not speak for {}; use the server's host, or a token from `dunlin token user`",
                self.caller.person.name
            ),
            Submit { .. } | Flow { .. } | Rows { .. } | Control(..) | Retry(..) | Edit(..) | Prune { .. } => {}
            StageIn | Staged(..) | Inputs(_) | StageOut(..) | Checkpoint(_) | Results(_) | Meet(..) | Allocation(_)
            | Signal(..) | Add(..) | Close(_) => {}
            Watch(_) | AwaitNotice(_) | Job(_) | Why(_) | Tasks { .. } | TaskIds { .. } | Logs(_) | Sql { .. } => {}
            SubmitMany { .. } | TaskPage { .. } | Timeline(_) | Step(..) => {}
            Token { .. } | Tokens | Revoke(_) | Backup(_) if !is_direct => {
                refuse!(Forbidden: "tokens and backups are not handled through a node; run this on the server's host")
            }
            Token { .. } | Tokens | Revoke(_) => {}
            // A backup is written as the server's user to where the caller says, and holds the cluster's keys.
            Backup(_) if self.caller.person.name != self.cluster.settings.owner => {
                refuse!(Forbidden: "only {} can make a backup", self.cluster.settings.owner)
            }
            // A pool's commands run as the server's user.
            AddPool(_) if !is_direct || self.caller.person.name != self.cluster.settings.owner => {
                refuse!(Forbidden: "only {} can add a pool, and not through a node", self.cluster.settings.owner)
            }
            AddPool(_)
            | RemovePool { .. }
            | Pools
            | VacatePools
            | Servers
            | RemoveServer(_)
            | Backup(_)
            | ChangeNodes(..)
            | Cap(..)
            | Reload
            | Doctor(_) => self.require_admin("do that")?,
        }
        Ok(())
    }

    fn require_admin(&self, deed: &str) -> Served {
        match self.caller.trust {
            _ if self.caller.is_admin(&self.cluster.auth) => Ok(()),
            Trust::Direct => refuse!(Forbidden: "only an admin can {deed}"),
            _ => refuse!(Forbidden: "only an admin can {deed}, on the server's host or with a token of their own"),
        }
    }

    /// Refuses everyone but the job's owner. It guards what amounts to running a command as that owner, which not even
    /// an admin may do.
    fn require_owner(&self, job: JobId, owner: &str, deed: &str) -> Served {
        if self.caller.person.name != owner {
            refuse!(Forbidden: "job {job} belongs to {owner}, and only they can {deed}");
        }
        Ok(())
    }

    async fn own_job(&self, job: JobId, deed: &str) -> Served {
        match self.read(move |store| Ok(store.owner(job)?)).await? {
            Some(owner) => self.require_owner(job, &owner, deed),
            None => refuse!(Missing: "there is no job {job}"),
        }
    }

    pub(crate) fn requester(&self) -> Requester {
        // An onlooker gets the empty name, which no user has, and so owns no job.
        let name = if self.caller.trust == Trust::Onlooker { String::new() } else { self.caller.person.name.clone() };
        Requester { name, is_admin: self.caller.is_admin(&self.cluster.auth) }
    }

    /// Gives the Queue's answer once that is on disk.
    async fn request<T>(&self, build: impl FnOnce(queue::Reply<T>) -> QueueRequest) -> Served<T> {
        let result = self.cluster.queue.request(build).await;
        result.ok_or_else(|| Failure::unable("the server could not store this change; its log says why".into()))
    }

    /// Queues a reply. It leaves with the next flush, at the latest with the end of the answer.
    pub(crate) fn reply(&mut self, reply: Reply) -> Served {
        Ok(self.connection.queue(&reply)?)
    }

    pub(crate) async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Reader) -> Served<T> + Send + 'static,
    ) -> Served<T> {
        let _turn = self.share.read_turn().await;
        self.cluster.readers.read(read).await
    }

    /// Sends pages until `next` has none, reading on only as fast as the client takes them.
    pub(crate) async fn send_pages(
        &mut self,
        mut next: impl FnMut(&Reader) -> Served<Option<Reply>> + Send + 'static,
    ) -> Served {
        loop {
            // Two pages are read at a time, so that a listing of one page takes one trip to the store.
            let pages;
            (next, pages) = self
                .read(move |store| {
                    let pages = std::iter::from_fn(|| next(store).transpose()).take(2).collect::<Served<Vec<_>>>()?;
                    Ok((next, pages))
                })
                .await?;
            let finished = pages.len() < 2;
            pages.into_iter().try_for_each(|page| self.reply(page))?;
            if finished {
                return Ok(());
            }
            self.connection.flush().await?;
        }
    }
}
