//! `add` and `close`.

use super::{Exchange, Served, refuse};
use crate::messages::queue::QueueRequest;
use crate::messages::wire::client::{Addition, Reply};
use crate::model::target::Target;

impl Exchange {
    pub(super) async fn add_tasks(&mut self, target: Target, addition: Addition) -> Served {
        let [selection] = &self.resolve(vec![target]).await?[..] else { refuse!("add tasks to one job at a time") };
        let job = selection.job;
        self.own_job(job, "add tasks to it").await?;
        self.check_space()?;
        let added = self.request(|reply| QueueRequest::AddTasks { job, addition, reply }).await??;
        self.reply(Reply::Added(job, added))
    }

    pub(super) async fn close_jobs(&mut self, targets: Vec<Target>) -> Served {
        let mut closed = 0;
        for job in self.resolve(targets).await?.into_iter().map(|selection| selection.job) {
            closed += u64::from(self.request(|reply| QueueRequest::Close { job, reply }).await?);
        }
        self.reply(Reply::Edited(closed))
    }
}
