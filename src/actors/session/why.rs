//! `why`: the Queue says why tasks wait, and the store why they failed.

use super::{Exchange, Served, refuse};
use crate::messages::client::Reply;
use crate::messages::views::TaskView;
use crate::messages::why::{Cause, Why};
use crate::model::outcome::Reason;
use crate::model::spec::{JobSpec, Sink};
use crate::model::target::Target;
use crate::model::units::{format_duration, format_size};

const MOST_CAUSES: usize = 5;

impl Exchange {
    pub(super) async fn why(&mut self, target: Target) -> Served {
        if target.is_range() {
            refuse!("ask about one job at a time");
        }
        for selection in self.resolve(vec![target]).await? {
            let job = selection.job;
            let reading = self.read(move |store| {
                let Some((view, spec)) = store.job(job)?.zip(store.spec(job)?) else {
                    refuse!("there is no job {job}")
                };
                let causes = store.failures(&selection, &spec.array)?.into_iter().take(MOST_CAUSES);
                let failures = causes.map(|(cause, task)| Cause { advice: advice(&task, &spec), ..cause });
                Ok((store.counts(&selection, view.tasks)?, failures.collect()))
            });
            let (counts, failures) = reading.await?;
            let waiting =
                if counts.waiting + counts.held > 0 { self.change(move |queue| queue.why(job)).await? } else { None };
            self.reply(Reply::Why(Box::new(Why { job, state: counts.state(), waiting, failures })))?;
        }
        Ok(())
    }
}

fn advice(task: &TaskView, spec: &JobSpec) -> Option<String> {
    let (job, index) = (task.job, task.index);
    Some(match (task.reason?, &spec.stderr) {
        (Reason::Exit | Reason::Signal, Sink::Capture) => format!("see `dunlin logs {job}.{index} --stderr`"),
        (Reason::Exit | Reason::Signal, Sink::File(path)) => format!("see {path}"),
        (Reason::OutOfMemory, _) if spec.resources.mem > 0 => format!("it had {}", format_size(spec.resources.mem)),
        (Reason::TimeLimit, _) => format!("it had {}; ask for more with --time", format_duration(spec.time_limit()?)),
        (Reason::OutputLimit, _) => format!("only then `dunlin retry {job}`"),
        (Reason::NodeLost, _) => format!("`dunlin retry {job}` queues it again"),
        _ => return None,
    })
}
