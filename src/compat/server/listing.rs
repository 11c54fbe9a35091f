//! Jobs with their tasks, for other schedulers' listings. Tasks that have not started cost by their runs.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::summaries::JobSummaries;
use crate::messages::queue::QueueQuery;
use crate::messages::wire::client::Reply;
use crate::messages::wire::compat_listing::{CompatListingPage, CompatListingQuery, Depth, ListedJob};
use crate::model::array::Part;
use crate::model::ids::{JobId, Position};
use crate::model::spec::JobSpec;
use crate::model::state::State;
use crate::model::target::Jobs;
use crate::server::requests::{Exchange, Served};
use crate::store::{PAGE_ROWS, Reader};

const UNFINISHED: &[State] = &[State::Waiting, State::Held, State::Running];
/// A page is small enough that the client works on one while the next is read.
const JOBS_PER_PAGE: usize = 500;

struct CompatListing {
    query: CompatListingQuery,
    viewer: Option<String>,
    /// The jobs that are left to list. It is None until they have been looked up.
    jobs: Option<VecDeque<JobId>>,
    /// How many jobs to look up for the next page.
    ahead: usize,
    /// For a first job that is partly listed: the positions that are left, and in the next field those found unstarted.
    spans: Option<VecDeque<Range<Position>>>,
    unstarted: BTreeMap<State, Vec<Part>>,
}

impl CompatListing {
    fn wanted_spans(&self, id: JobId, spec: &JobSpec) -> Served<VecDeque<Range<Position>>> {
        let own = self
            .query
            .targets
            .iter()
            .filter(|target| matches!(target.jobs, Jobs::Ids(first, last) if (first..=last).contains(&id)));
        let parts: Option<Vec<_>> = own.map(|target| target.tasks.as_ref()).collect();
        let Some(parts) = parts.filter(|parts| !parts.is_empty()) else { return Ok([spec.array.all()].into()) };
        let spans = parts.into_iter().map(|wanted| spec.array.select(wanted)).collect::<Result<Vec<_>, _>>()?;
        Ok(crate::server::requests::resolve::merged(spans.concat()).into())
    }

    fn next_page(&mut self, store: &Reader, summaries: &JobSummaries) -> Served<CompatListingPage> {
        let mut jobs = match self.jobs.take() {
            Some(jobs) => jobs,
            None => {
                let ids = store.compat_listing(&self.query, self.viewer.as_deref())?;
                if self.query.newest_first { ids.into_iter().rev().collect() } else { ids.into() }
            }
        };
        // This reads twice as many jobs as the last page had, so that few are read in vain.
        let ids = Vec::from_iter(jobs.iter().copied().take(self.ahead));
        let mut views: FxHashMap<JobId, _> =
            store.these_jobs(ids.clone())?.into_iter().map(|found| (found.0.id, found)).collect();
        let (mut page, mut places, mut rows) = (CompatListingPage::default(), FxHashMap::default(), 0);
        for id in ids {
            let found = views.remove(&id).map(|(job, revision)| {
                let spec = if self.query.is_summary {
                    summaries.of(store, id, revision)
                } else {
                    store.spec(id).map(|spec| spec.map(Arc::new))
                };
                spec.map(|spec| Some((job, spec?)))
            });
            if let Some((job, spec)) = found.transpose()?.flatten() {
                let is_own = self.viewer.as_ref().is_none_or(|viewer| *viewer == job.user);
                let sweep = spec.sweep.as_ref().filter(|_| is_own && self.query.depth == Depth::Rows);
                // The entry keeps the spec alive, so that no other comes to have its address.
                let (place, _) = places.entry((Arc::as_ptr(&spec), is_own)).or_insert_with(|| {
                    page.specs.push(Arc::new(if is_own { spec.outline() } else { spec.outline().public_part() }));
                    (page.specs.len() - 1, spec.clone())
                });
                let mut entry = ListedJob { job, spec: *place, tasks: Vec::new(), unstarted: Vec::new() };
                if self.query.depth != Depth::Jobs {
                    rows += self.add_tasks(store, &mut entry, &spec, is_own, sweep.is_some())?;
                }
                sweep.map(|sweep| store.add_values(sweep, spec.row_offset(), &mut entry.tasks)).transpose()?;
                page.entries.push(entry);
            } else {
                (self.spans, self.unstarted) = Default::default();
            }
            if jobs.pop_front_if(|_| self.spans.is_none()).is_none() || rows >= PAGE_ROWS {
                break;
            }
        }
        (self.jobs, self.ahead) = (Some(jobs), (2 * page.entries.len()).clamp(16, JOBS_PER_PAGE));
        Ok(page)
    }

    /// Adds up to a page of the job's tasks to its entry. Returns how many rows that took.
    fn add_tasks(
        &mut self,
        store: &Reader,
        entry: &mut ListedJob,
        spec: &JobSpec,
        is_own: bool,
        lists_each: bool,
    ) -> Served<usize> {
        let (id, array, counts) = (entry.job.id, &spec.array, entry.job.tasks);
        let common =
            [State::Waiting, State::Held].into_iter().find(|state| counts.of(*state) == counts.total && !lists_each);
        if let Some(state) = common.filter(|_| self.spans.is_none() && self.query.targets.is_empty()) {
            entry.unstarted.push((state, array.to_string()));
            return Ok(0);
        }
        let mut spans = self.spans.take().map_or_else(|| self.wanted_spans(id, spec), Ok)?;
        let visible = if is_own && self.query.ended_since.is_some() { State::ALL } else { UNFINISHED };
        let wanted = Vec::from_iter(visible.iter().copied().filter(|state| state.passes(&self.query.states)));
        let (states, mut rows) = (if wanted.is_empty() { visible } else { &wanted }, 0);
        let mut note = |state, span| self.unstarted.entry(state).or_default().extend(array.parts_of(span));
        if let Some(state) = common {
            spans.drain(..).for_each(|span| note(state, span));
        }
        while let Some(span) = spans.front_mut().filter(|_| rows < PAGE_ROWS) {
            let ranges = store.ranges(id, span.clone(), states, PAGE_ROWS)?;
            let is_all = ranges.len() < PAGE_ROWS;
            for range in ranges {
                let state = range.status.state();
                let never_ran = state == State::Cancelled && range.status.counts.attempts == 0;
                if !lists_each && (never_ran || matches!(state, State::Waiting | State::Held)) {
                    (span.start, rows) = (range.span.end, rows + 1);
                    note(state, range.span);
                } else {
                    let part = range.clipped(&(0..range.span.start.saturating_add(PAGE_ROWS as u32)));
                    entry.tasks.extend(store.task_views(id, array, &part)?);
                    (span.start, rows) = (part.span.end, rows + part.span.len());
                }
                if rows >= PAGE_ROWS {
                    break;
                }
            }
            spans.pop_front_if(|_| is_all && rows < PAGE_ROWS);
        }
        for task in entry.tasks.iter_mut().filter(|_| spec.width() > 1) {
            task.nodes = store.nodes_of(id, task.index)?;
        }
        if !spans.is_empty() {
            self.spans = Some(spans);
            return Ok(rows);
        }
        let text = |mut parts: Vec<Part>| {
            parts.dedup_by(|next, kept| kept.absorb(*next));
            parts.iter().map(Part::to_string).collect::<Vec<_>>().join(",")
        };
        entry.unstarted =
            std::mem::take(&mut self.unstarted).into_iter().map(|(state, parts)| (state, text(parts))).collect();
        Ok(rows)
    }
}

impl Exchange {
    pub(crate) async fn compat_listing(&mut self, query: CompatListingQuery) -> Served {
        let viewer = self.requester().confined_to().map(String::from);
        let mut compat_listing =
            CompatListing { query, viewer, jobs: None, ahead: JOBS_PER_PAGE, spans: None, unstarted: BTreeMap::new() };
        loop {
            let mut page;
            let cluster = self.cluster.clone();
            (page, compat_listing) = self
                .read(move |store| Ok((compat_listing.next_page(store, &cluster.summaries)?, compat_listing)))
                .await?;
            self.prepare_jobs(page.entries.iter_mut().map(|entry| &mut entry.job)).await;
            self.reply(Reply::CompatListing(page))?;
            if compat_listing.jobs.as_ref().is_some_and(VecDeque::is_empty) {
                return Ok(());
            }
            self.connection.flush().await?;
        }
    }

    pub(crate) async fn partition_info(&mut self, with_members: bool) -> Served {
        let mut partition_info = self
            .cluster
            .queue
            .query(|reply| QueueQuery::PartitionInfo { with_members, reply })
            .await
            .ok_or(crate::server::requests::Failure::Connection)?;
        let (policy, person) = (self.cluster.policy(), &self.caller.person);
        let chosen = policy.users.get(&person.name).and_then(|user| user.account.as_ref());
        let own =
            policy.accounts.iter().filter(|(name, account)| account.users.include(person) && Some(*name) != chosen);
        partition_info.own_accounts = chosen.into_iter().chain(own.map(|(name, _)| name)).cloned().collect();
        partition_info.accounts = policy.accounts.keys().cloned().collect();
        self.reply(Reply::PartitionInfo(partition_info))
    }
}
