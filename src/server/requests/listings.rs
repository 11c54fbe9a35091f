//! Requests that only read. Long answers go out in pages, so their size costs the server no memory.

use std::collections::VecDeque;
use std::ops::Range;

use super::resolve::{Only, Unpruned, resolve, spec_of};
use super::{Exchange, Served, notes, refuse};
use crate::messages::queue::QueueQuery;
use crate::messages::views::{JobView, TaskView};
use crate::messages::wire::client::{JobFilter, LogQuery, Reply};
use crate::model::array::{Array, Part};
use crate::model::ids::{JobId, Position};
use crate::model::node::NodeRecord;
use crate::model::state::{Counts, State};
use crate::model::sweep::Sweep;
use crate::model::target::{Selection, Target};
use crate::store::{LogCursor, PAGE_ROWS, Reader, StoreError};

/// Goes through the selected spans of the selected jobs, in order.
pub(super) struct Walk {
    jobs: VecDeque<Selection>,
    job: JobId,
    array: Array,
    sweep: Option<(Sweep, u32)>,
    has_several_nodes: bool,
    spans: VecDeque<Range<Position>>,
    unpruned: Unpruned,
}

impl Walk {
    pub fn new(jobs: Vec<Selection>) -> Self {
        Self {
            jobs: jobs.into(),
            job: JobId(0),
            array: Array::single(),
            sweep: None,
            has_several_nodes: false,
            spans: VecDeque::new(),
            unpruned: Unpruned::default(),
        }
    }

    /// Calls `read` on the present span, which it moves forward, and goes to the next whenever that gives nothing.
    fn next_page<T>(
        &mut self,
        store: &Reader,
        mut read: impl FnMut(JobId, &Array, &mut Range<Position>) -> Served<Vec<T>>,
    ) -> Served<Option<Vec<T>>> {
        loop {
            if let Some(span) = self.spans.front_mut() {
                self.unpruned.check(store, self.job)?;
                let page = read(self.job, &self.array, span)?;
                if !page.is_empty() {
                    return Ok(Some(page));
                }
                self.spans.pop_front();
            } else if let Some(selection) = self.jobs.pop_front() {
                let spec = spec_of(store, selection.job)?;
                self.has_several_nodes = spec.width() > 1;
                let row_offset = spec.row_offset();
                (self.job, self.array, self.sweep) =
                    (selection.job, spec.array, spec.sweep.map(|sweep| (sweep, row_offset)));
                self.spans = selection.positions.unwrap_or_else(|| vec![self.array.all()]).into();
            } else {
                return Ok(None);
            }
        }
    }

    pub fn next_tasks(&mut self, store: &Reader, states: &[State], limit: usize) -> Served<Option<Vec<TaskView>>> {
        let Some(mut page) =
            self.next_page(store, |job, array, span| Ok(store.tasks(job, array, span, states, limit)?))?
        else {
            return Ok(None);
        };
        self.sweep.iter().try_for_each(|(sweep, row_offset)| store.add_values(sweep, *row_offset, &mut page))?;
        for task in page.iter_mut().filter(|task| self.has_several_nodes && task.node.is_some()) {
            task.nodes = store.nodes_of(task.job, task.index)?;
        }
        Ok(Some(page))
    }

    /// The next page of task ranges in one of `states`, each as `convert` makes it.
    fn next_ranges<T>(
        &mut self,
        store: &Reader,
        states: &[State],
        convert: impl Fn(JobId, &Array, Range<Position>) -> T,
    ) -> Served<Option<Vec<T>>> {
        self.next_page(store, |job, array, span| {
            let spans: Vec<_> = match states {
                [] => Some(span.clone()).filter(|span| !span.is_empty()).into_iter().collect(),
                _ => store.ranges(job, span.clone(), states, PAGE_ROWS)?.into_iter().map(|range| range.span).collect(),
            };
            span.start = spans.last().map_or(span.end, |last| last.end);
            Ok(spans.into_iter().map(|span| convert(job, array, span)).collect())
        })
    }
}

pub fn node_views(mut records: Vec<NodeRecord>, is_admin: bool) -> Reply {
    // The full reason for benching a node quotes some user's failure, which is not for everyone to see.
    let reasons = records.iter_mut().filter_map(|record| record.bench.as_mut().filter(|_| !is_admin));
    reasons.for_each(|reason| *reason = "tasks fail here that succeed elsewhere".into());
    Reply::Nodes(records.into_iter().map(Into::into).collect())
}

pub fn existing_node(store: &Reader, name: &str) -> Served<NodeRecord> {
    match store.node(name)? {
        Some(record) => Ok(record),
        None => refuse!(Missing: "there is no node named {name}"),
    }
}

impl Exchange {
    pub(super) async fn resolve(&self, targets: Vec<Target>) -> Served<Vec<Selection>> {
        let by = self.requester();
        self.read(move |store| resolve(store, &by, &targets, &Only::default())).await
    }

    pub(super) async fn jobs(&mut self, filter: JobFilter) -> Served {
        let (by, mut after) = (self.requester(), JobId(0));
        loop {
            let (filter, viewer) = (filter.clone(), by.confined_to().map(String::from));
            let mut page = self.read(move |store| Ok(store.jobs(&filter, viewer.as_deref(), after)?)).await?;
            self.prepare_jobs(&mut page).await;
            let last = page.get(PAGE_ROWS - 1).map(|last| last.id);
            self.reply(Reply::Jobs(page))?;
            let Some(last) = last else { return Ok(()) };
            after = last;
            self.connection.flush().await?;
        }
    }

    /// Adds to each job why it waits, and takes out what this caller may not see.
    pub(crate) async fn prepare_jobs(&self, page: impl IntoIterator<Item = &mut JobView>) {
        let (by, mut waiting) = (self.requester(), Vec::from_iter(page));
        // The causes of a job's wait can name paths and commands.
        waiting
            .iter_mut()
            .filter(|job| by.confined_to().is_some_and(|own| own != job.user))
            .for_each(|job| job.avoids.clear());
        waiting
            .retain(|job| job.tasks.waiting + job.tasks.held > 0 || matches!(job.state, State::Waiting | State::Held));
        let ids: Vec<JobId> = waiting.iter().map(|job| job.id).collect();
        if !ids.is_empty() {
            let reasons = self.cluster.queue.query_if_quick(|reply| QueueQuery::WaitReasons { jobs: ids, reply }).await;
            waiting.iter_mut().zip(reasons.unwrap_or_default()).for_each(|(job, reason)| job.reason = reason);
        }
    }

    pub(super) async fn job(&mut self, target: Target) -> Served {
        for selection in self.resolve(vec![target]).await? {
            let job = selection.job;
            let reading = self.read(move |store| {
                Ok((
                    store.job(job)?.zip(store.spec(job)?),
                    store.consumption(job)?,
                    notes::on_attempts(store, &selection)?,
                ))
            });
            if let (Some((mut view, spec)), used, notes) = reading.await? {
                self.prepare_jobs([&mut view]).await;
                self.mention_held_output(job).await?;
                notes.into_iter().try_for_each(|note| self.reply(Reply::Note(note)))?;
                if spec.needs_origin() {
                    self.mention_what_is_left(job).await?;
                }
                self.connection.send(&Reply::Job(Box::new(view), Box::new(spec), used)).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn mention_what_is_left(&mut self, job: JobId) -> Served {
        let staged = self.cluster.settings.store.staged();
        let reading = self.read(move |store| {
            let failure = store.notice_failure(job)?;
            let has_logs = failure.is_some() && store.spec(job)?.is_some_and(|spec| spec.has_logs());
            Ok((
                failure,
                if has_logs { "log" } else { "--on-end command" },
                staged.results(job).map_err(StoreError::from)?,
            ))
        });
        let (failure, deed, results) = reading.await?;
        let failure = failure.map(|failure| format!("the {deed} of job {job} failed: {failure}"));
        let results =
            (!results.is_empty()).then(|| format!("results of job {job} wait on the server for `dunlin fetch {job}`"));
        failure.into_iter().chain(results).try_for_each(|note| self.reply(Reply::Note(note)))
    }

    pub(super) async fn tasks(&mut self, target: Target, states: Vec<State>) -> Served {
        let mut walk = Walk::new(self.resolve(vec![target]).await?);
        self.send_pages(move |store| Ok(walk.next_tasks(store, &states, PAGE_ROWS)?.map(Reply::Tasks))).await
    }

    pub(super) async fn task_ids(&mut self, target: Target, states: Vec<State>) -> Served {
        if target.is_range() {
            refuse!("indices are listed for one job at a time");
        }
        let mut walk = Walk::new(self.resolve(vec![target]).await?);
        self.send_pages(move |store| {
            let ranges = walk.next_ranges(store, &states, |_, array, span| array.parts_of(span).collect::<Vec<_>>())?;
            Ok(ranges.map(|ranges| {
                let mut parts: Vec<Part> = ranges.into_iter().flatten().collect();
                parts.dedup_by(|next, kept| kept.absorb(*next));
                Reply::TaskIds(parts.iter().map(Part::to_string).collect())
            }))
        })
        .await
    }

    pub(super) async fn logs(&mut self, query: LogQuery) -> Served {
        let (by, target) = (self.requester(), query.target.clone());
        let (selections, newest) = self
            .read(move |store| Ok((resolve(store, &by, &[target], &Only::default())?, store.counters()?.chunk)))
            .await?;
        self.reply(Reply::Resolved(selections.clone()))?;
        self.reply(Reply::Cursor(newest))?;
        let mut walk = Walk::new(selections.clone());
        let (mut cursors, stream, attempt, states) =
            (VecDeque::new(), query.stream, query.attempt, query.states.clone());
        self.send_pages(move |store| {
            loop {
                while let Some(cursor) = cursors.front_mut() {
                    walk.unpruned.check(store, walk.job)?;
                    let page = store.logs(&query, cursor)?;
                    if !page.is_empty() {
                        return Ok(Some(Reply::Output(page)));
                    }
                    cursors.pop_front();
                }
                let more = walk.next_ranges(store, &query.states, |job, array, span| {
                    LogCursor::new(job, array.index_at(span.start), array.index_at(span.end - 1), newest)
                })?;
                let Some(more) = more else { return Ok(None) };
                cursors = more.into();
            }
        })
        .await?;
        let first = selections.first().map(|selection| selection.job);
        let reading = self.read(move |store| {
            let (mut sum, mut missing) = (Counts::default(), None);
            for selection in &selections {
                let whole = store.job(selection.job)?.map(|job| job.tasks).unwrap_or_default();
                sum.replace(Counts::default(), store.counts(selection, whole)?);
                if missing.is_none() {
                    missing = notes::on_gap(store, selection, &[stream], attempt, &states)?;
                }
            }
            Ok((sum, missing))
        });
        let (counts, missing) = reading.await?;
        if let Some(job) = first {
            self.mention_held_output(job).await?;
        }
        missing.into_iter().try_for_each(|cause| self.reply(Reply::Incomplete(cause)))?;
        self.reply(Reply::Progress(counts))
    }

    pub(super) async fn nodes(&mut self, names: Vec<String>) -> Served {
        let is_admin = self.requester().is_admin;
        let views = move |records| node_views(records, is_admin);
        if !names.is_empty() {
            let mut names = names.into_iter();
            return self
                .send_pages(move |store| {
                    let page = names.by_ref().take(PAGE_ROWS).map(|name| existing_node(store, &name));
                    Ok(Some(page.collect::<Served<Vec<_>>>()?).filter(|page| !page.is_empty()).map(views))
                })
                .await;
        }
        let mut after = Some(String::new());
        self.send_pages(move |store| {
            let Some(from) = &after else { return Ok(None) };
            let page = store.nodes(from)?;
            after = page.get(PAGE_ROWS - 1).map(|last| last.spec.name.clone());
            Ok(Some(views(page)))
        })
        .await
    }

    pub(super) async fn node_tasks(&mut self, name: String) -> Served {
        let tasks = self.read(move |store| Ok(store.tasks_running_on(existing_node(store, &name)?.id)?)).await?;
        self.reply(Reply::NodeTasks(tasks))
    }
}
