//! Listings, a page at a time.

use super::{Client, ClientError, pick};
use crate::messages::views::JobView;
use crate::messages::wire::client::{JobQuery, Reply, Request};
use crate::model::ids::JobId;

pub struct Page<T> {
    pub items: Vec<T>,
    /// Where to go on.
    pub cursor: Option<u64>,
}

impl Client {
    pub async fn page<T>(
        &mut self,
        request: &Request,
        pick: impl Fn(Reply) -> Option<Vec<T>>,
    ) -> Result<Page<T>, ClientError> {
        let mut page = Page { items: Vec::new(), cursor: None };
        for reply in self.gather(request, Some).await? {
            match reply {
                Reply::Cursor(cursor) => page.cursor = Some(cursor),
                reply => page.items.extend(pick(reply).into_iter().flatten()),
            }
        }
        Ok(page)
    }

    /// Searches on until the page is full, or no job is left.
    pub async fn full_job_page(&mut self, query: &JobQuery) -> Result<Page<JobView>, ClientError> {
        let (mut items, mut after) = (Vec::new(), query.after);
        loop {
            let rest = JobQuery { after, limit: query.limit - items.len(), ..query.clone() };
            let page = self.page(&Request::JobPage(rest), pick!(Jobs)).await?;
            items.extend(page.items);
            if items.len() >= query.limit || page.cursor.is_none() {
                return Ok(Page { items, cursor: page.cursor });
            }
            after = page.cursor.map(JobId);
        }
    }
}
