//! Listings for a screen or for HTTP: each answer is one bounded piece.

use super::listings::{Walk, node_views};
use super::resolve::array_of;
use super::{Exchange, Served, refuse};
use crate::messages::wire::client::{JobQuery, NodeQuery, Reply};
use crate::model::limits::NAME_BYTES;
use crate::model::state::State;
use crate::model::target::{Selection, Target};
use crate::store::PAGE_ROWS;

impl Exchange {
    pub(super) async fn job_page(&mut self, query: JobQuery) -> Served {
        if query.search.as_ref().is_some_and(|text| text.len() > NAME_BYTES) {
            refuse!("a search may have {NAME_BYTES} bytes at most");
        }
        let viewer = self.requester().confined_to().map(String::from);
        let (mut page, more) = self.read(move |store| Ok(store.job_page(&query, viewer.as_deref())?)).await?;
        self.prepare_jobs(&mut page).await;
        self.reply(Reply::Jobs(page))?;
        more.into_iter().try_for_each(|last| self.reply(Reply::Cursor(last.0)))
    }

    async fn one_job(&self, target: Target) -> Served<Selection> {
        let is_range = target.is_range();
        match self.resolve(vec![target]).await?.pop().filter(|_| !is_range) {
            Some(selection) => Ok(selection),
            None => refuse!("ask about one job at a time"),
        }
    }

    pub(super) async fn task_page(
        &mut self,
        target: Target,
        states: Vec<State>,
        after: Option<u32>,
        limit: usize,
    ) -> Served {
        let (selection, limit) = (self.one_job(target).await?, limit.clamp(1, PAGE_ROWS));
        let reading = self.read(move |store| {
            let array = array_of(store, selection.job)?;
            let first = after.map_or(0, |index| array.positions_between(0, index).end);
            let (mut walk, mut page) = (Walk::new(vec![selection.within(first..array.count())]), Vec::new());
            // One more item than the page holds is read, to show whether there is a next page.
            while page.len() <= limit
                && let Some(tasks) = walk.next_tasks(store, &states, limit + 1 - page.len())?
            {
                page.extend(tasks);
            }
            Ok(page)
        });
        let mut page = reading.await?;
        let more = (page.len() > limit).then(|| page[limit - 1].index);
        page.truncate(limit);
        self.reply(Reply::Tasks(page))?;
        more.into_iter().try_for_each(|last| self.reply(Reply::Cursor(last.into())))
    }

    pub(super) async fn timeline(&mut self, target: Target) -> Served {
        Target::require_whole(std::slice::from_ref(&target), "a timeline")?;
        let job = self.one_job(target).await?.job;
        let timeline = self.read(move |store| Ok(store.timeline(job, &array_of(store, job)?)?)).await?;
        self.reply(Reply::Timeline(timeline))
    }

    pub(super) async fn node_page(&mut self, query: NodeQuery) -> Served {
        let records = self.read(move |store| Ok(store.node_page(&query)?)).await?;
        self.reply(node_views(records, self.requester().is_admin))
    }

    pub(super) async fn node_map(&mut self) -> Served {
        let mut after = String::new();
        self.send_pages(move |store| {
            let page = store.node_loads(&after)?;
            Ok(page.last().map(|last| after.clone_from(&last.name)).map(|()| Reply::NodeMap(page)))
        })
        .await
    }
}
