//! Requests that wait: for tasks to end, for their output, or for nodes to fall idle. Commits wake them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::listings::existing_node;
use super::resolve::{Unpruned, array_of, check_access};
use super::{Exchange, Failure, Served, notes, refuse};
use crate::messages::queue::QueueRequest;
use crate::messages::wire::client::{Follow, Reply, Unsuccessful, Watch, Watched};
use crate::model::ids::JobId;
use crate::model::node::Avoided;
use crate::model::state::{Counts, State};
use crate::model::target::Selection;
use crate::server::watches::Interest;
use crate::store::Reader;

/// How often a watch looks at progress, which only the progress bar needs. A job's end, and output, wake it at once.
const PROGRESS_EVERY: Duration = Duration::from_millis(100);
const JOBS_PER_READ: usize = 256;
/// More jobs than this are waited for a batch at a time, since each that is watched takes some hundred bytes.
const JOBS_PER_WATCH: usize = 10_000;

/// One watched job.
struct WatchedJob {
    selection: Selection,
    counts: Counts,
    follow: Option<Follow>,
    /// Whether the job had ended at the last look.
    has_ended: bool,
    /// Whether there is output that the last look did not get to.
    behind: bool,
    unpruned: Unpruned,
    /// The nodes that the job avoids, as the client was last told.
    avoids: Vec<Avoided>,
}

impl WatchedJob {
    fn is_over(&self) -> bool {
        self.has_ended && !self.behind
    }

    /// Reads how the job stands now, and adds what the client should hear of that.
    fn look(&mut self, store: &Reader, replies: &mut Vec<Reply>) -> Served {
        let (selection, job) = (&self.selection, self.selection.job);
        let Some(view) = store.job(job)? else { refuse!("job {job} has been pruned") };
        let counts = store.counts(selection, view.tasks)?;
        self.counts = counts;
        let is_whole = selection.positions.is_none();
        self.has_ended = if is_whole { view.finished_at.is_some() } else { counts.unfinished() == 0 };
        let has_succeeded = if is_whole { view.state == State::Succeeded } else { counts.succeeded == counts.total };
        for avoided in view.avoids.iter().filter(|avoided| counts.unfinished() > 0 && !self.avoids.contains(avoided)) {
            replies.push(Reply::Avoids(job, avoided.clone()));
        }
        self.avoids = view.avoids;
        if let Some(Follow { streams, attempt: only, after }) = &mut self.follow {
            self.unpruned.check(store, job)?;
            let array = selection.positions.as_ref().map(|_| array_of(store, job)).transpose()?;
            let is_selected = |index| {
                array.as_ref().is_none_or(|array| array.position_of(index).is_some_and(|at| selection.contains(at)))
            };
            let wanted = |index, attempt, stream| {
                streams.contains(&stream) && only.is_none_or(|only| only == attempt) && is_selected(index)
            };
            let chunks;
            (chunks, self.behind) = store.output_after(job, after, wanted)?;
            replies.extend((!chunks.is_empty()).then_some(Reply::Output(chunks)));
        }
        if self.is_over() {
            replies.extend(notes::on_attempts(store, &self.selection)?.into_iter().map(Reply::Note));
            if let Some(Follow { streams, attempt, .. }) = &self.follow {
                replies.extend(notes::on_gap(store, &self.selection, streams, *attempt, &[])?.map(Reply::Incomplete));
            }
        }
        if self.is_over() && !has_succeeded {
            replies.push(Reply::Unsuccessful(Unsuccessful {
                job,
                counts,
                example: store.first_unsuccessful(selection)?.map(Box::new),
            }));
        }
        Ok(())
    }
}

impl Exchange {
    pub(super) async fn watch(&mut self, Watch { watched, progress, output, cancel_on_disconnect }: Watch) -> Served {
        let until_none_left = matches!(watched, Watched::All(_));
        let mut selections = match watched {
            Watched::Named(targets) => {
                let selections = self.resolve(targets).await?;
                self.reply(Reply::Resolved(selections.clone()))?;
                selections
            }
            Watched::Resolved(selections) | Watched::All(selections) if self.requester().is_admin => selections,
            Watched::Resolved(selections) | Watched::All(selections) => {
                let by = self.requester();
                self.read(move |store| {
                    // A job that does not exist yet could come to be another user's.
                    let newest = JobId(store.counters()?.job);
                    if let Some(missing) = selections.iter().find(|one| one.job > newest) {
                        refuse!(Missing: "there is no job {}", missing.job);
                    }
                    selections.iter().try_for_each(|one| check_access(store, &by, one.job)).map(|()| selections)
                })
                .await?
            }
        };
        if output.is_some() && (until_none_left || selections.len() != 1) {
            refuse!("output can be followed for one job at a time");
        }
        self.tie_to_client(selections.first().filter(|_| cancel_on_disconnect).map(|selection| selection.job));
        let mut total = Counts::default();
        loop {
            let mut later = Vec::new();
            for batch in selections.chunks(JOBS_PER_WATCH).skip(1).filter(|_| progress) {
                total.replace(Counts::default(), *later.push_mut(self.count_tasks(batch.to_vec()).await?));
            }
            let mut counted = [Counts::default()].into_iter().chain(later);
            for batch in selections.chunks(JOBS_PER_WATCH) {
                total.replace(counted.next().unwrap_or_default(), Counts::default());
                self.await_end(batch.to_vec(), &mut total, progress, &output).await?;
                if batch.len() == JOBS_PER_WATCH {
                    self.connection.flush().await?;
                }
            }
            // Tasks may have submitted more.
            selections = if until_none_left { self.resolve(Vec::new()).await? } else { Vec::new() };
            if selections.is_empty() {
                self.tie_to_client(None);
                return self.reply(Reply::Progress(total));
            }
            self.reply(Reply::Resolved(selections.clone()))?;
        }
    }

    /// Counts the selected tasks, so that the progress bar covers the jobs that are not watched yet.
    async fn count_tasks(&self, selections: Vec<Selection>) -> Served<Counts> {
        self.read(move |store| {
            let mut total = Counts::default();
            for selection in &selections {
                if let Some(view) = store.job(selection.job)? {
                    total.replace(Counts::default(), store.counts(selection, view.tasks)?);
                }
            }
            Ok(total)
        })
        .await
    }

    async fn await_end(
        &mut self,
        selections: Vec<Selection>,
        total: &mut Counts,
        progress: bool,
        output: &Option<Follow>,
    ) -> Served {
        // A selected part of a job can end with any change of that job, so nodes must report its results at once.
        let parts: Vec<JobId> = selections.iter().filter(|one| one.positions.is_some()).map(|one| one.job).collect();
        let partial = !parts.is_empty();
        if partial {
            self.cluster.queue.request(|reply| QueueRequest::WatchClosely { jobs: parts, reply }).await;
        }
        let entry = |selection| WatchedJob {
            selection,
            counts: Counts::default(),
            follow: output.clone(),
            has_ended: false,
            behind: false,
            unpruned: Unpruned::default(),
            avoids: Vec::new(),
        };
        let mut open: BTreeMap<JobId, WatchedJob> =
            selections.into_iter().map(|selection| (selection.job, entry(selection))).collect();
        let interest = Interest { progress: partial, output: output.is_some() };
        let subscription = self.cluster.watches.subscribe(open.keys().copied().collect(), interest);
        let (mut shown, mut held_output, mut known_held) =
            (*total, self.cluster.watches.held_output.subscribe(), BTreeSet::new());
        loop {
            let mut changed: Vec<WatchedJob> =
                subscription.take_changed().iter().rev().filter_map(|job| open.remove(job)).collect();
            while !changed.is_empty() {
                let entries = changed.split_off(changed.len().saturating_sub(JOBS_PER_READ));
                for entry in self.look(entries, total).await? {
                    if entry.behind {
                        self.connection.flush().await?;
                        changed.push(entry);
                    } else if !entry.is_over() {
                        open.insert(entry.selection.job, entry);
                    }
                }
            }
            if open.is_empty() {
                return Ok(());
            }
            let held: BTreeSet<JobId> =
                held_output.borrow_and_update().iter().copied().filter(|job| open.contains_key(job)).collect();
            if let Some(job) = held.difference(&known_held).next() {
                self.mention_held_output(*job).await?;
            }
            known_held = held;
            if progress && std::mem::replace(&mut shown, *total) != *total {
                self.reply(Reply::Progress(*total))?;
            }
            self.connection.flush().await?;
            tokio::select! {
                () = subscription.woken() => {}
                _ = held_output.changed() => {}
                () = async { tokio::time::sleep(PROGRESS_EVERY).await }, if progress => {}
                () = self.connection.interrupted() => return Err(Failure::Connection),
            }
        }
    }

    async fn look(&mut self, mut entries: Vec<WatchedJob>, total: &mut Counts) -> Served<Vec<WatchedJob>> {
        entries.iter().for_each(|entry| total.replace(entry.counts, Counts::default()));
        let looking = self.read(move |store| {
            let mut replies = Vec::new();
            entries.iter_mut().try_for_each(|entry| entry.look(store, &mut replies))?;
            Ok((entries, replies))
        });
        let (entries, replies) = looking.await?;
        entries.iter().for_each(|entry| total.replace(Counts::default(), entry.counts));
        replies.into_iter().try_for_each(|reply| self.reply(reply))?;
        Ok(entries)
    }

    pub(super) async fn await_notice(&mut self, job: JobId) -> Served {
        self.own_job(job, "wait for its notice").await?;
        let changes = self.cluster.watches.subscribe(vec![job], Interest { progress: false, output: false });
        while self.read(move |store| Ok(store.is_notice_due(job)?)).await? {
            tokio::select! {
                () = changes.woken() => {}
                () = self.connection.interrupted() => return Err(Failure::Connection),
            }
        }
        self.mention_what_is_left(job).await
    }

    pub(super) async fn await_idle(&mut self, mut names: Vec<String>) -> Served {
        let watches = self.cluster.watches.clone();
        loop {
            let changed = watches.nodes.notified();
            names = self
                .read(move |store| {
                    while let Some(name) = names.last()
                        && !existing_node(store, name)?.has_tasks()
                    {
                        names.pop();
                    }
                    Ok(names)
                })
                .await?;
            if names.is_empty() {
                return Ok(());
            }
            tokio::select! {
                () = changed => {}
                () = self.connection.interrupted() => return Err(Failure::Connection),
            }
        }
    }
}
