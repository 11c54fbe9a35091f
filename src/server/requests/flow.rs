//! Submits of flows: all steps or none.

use super::submit::check_parent_count;
use super::upload::Upload;
use super::{Exchange, Failure, Served, refuse};
use crate::messages::queue::QueueRequest;
use crate::messages::wire::client::{Flow, Reply, Submitted};
use crate::model::dependency::{check_counterparts, validate_flow_name, validate_step_name};
use crate::model::limits;
use crate::model::spec::Input;

impl Exchange {
    pub(super) async fn submit_flow(&mut self, mut flow: Flow, nonce: i64, repeated: bool) -> Served {
        validate_flow_name(&flow.name)?;
        if !(1..=limits::FLOW_STEPS).contains(&flow.steps.len()) {
            refuse!("a flow has 1 to {} steps", limits::FLOW_STEPS);
        }
        let mut note = None;
        for at in 0..flow.steps.len() {
            let name = flow.steps[at].spec.name.clone();
            let checking = async {
                validate_step_name(&name)?;
                if flow.steps[at].spec.is_open() || flow.steps[at].spec.input != Input::Nothing {
                    refuse!("a step cannot be open or interactive");
                }
                Upload::attach_to(None, &mut flow.steps[at].spec)?;
                check_parent_count(flow.steps[at].after.len())?;
                for &(kind, parent) in &flow.steps[at].after {
                    let Some(parent) = flow.steps[..at].get(parent) else { refuse!("it depends on a later step") };
                    if kind.pairs_tasks() {
                        check_counterparts(&flow.steps[at].spec.array, &parent.spec.array, &parent.spec.name)?;
                    }
                }
                self.admit(&mut flow.steps[at].spec, &flow.environment, false).await
            };
            match checking.await {
                Err(Failure::Refused(kind, cause)) => {
                    return Err(Failure::Refused(kind, format!("step {name}: {cause}")));
                }
                checked => note = note.or(checked?),
            }
        }
        let submitted = self.submit_flow_once(flow, nonce, repeated).await?;
        self.staged.clear();
        note.into_iter().try_for_each(|note| self.reply(Reply::Note(note.into())))?;
        self.reply(Reply::Submitted(submitted))
    }

    async fn submit_flow_once(&self, flow: Flow, nonce: i64, repeated: bool) -> Served<Submitted> {
        let (owner, name) = (self.caller.person.name.clone(), flow.name.clone());
        let _turn = self.cluster.job_locks.take((&owner, &name)).await;
        if let Some(job) = self.made_by_first_try(nonce, repeated).await? {
            return Ok(Submitted { job, misfit: None });
        }
        let user = owner.clone();
        let checking = self.read(move |store| match store.flow(&user, &name)? {
            Some((first, last)) if store.has_unfinished_between(first, last)? => {
                refuse!("your flow {name} has not finished; `dunlin cancel {name}`, or give this one another --name")
            }
            _ => Ok(()),
        });
        checking.await?;
        self.check_space()?;
        let submitted = self
            .cluster
            .queue
            .request(|reply| QueueRequest::SubmitFlow { owner, flow: Box::new(flow), nonce, reply })
            .await;
        Ok(submitted.ok_or(Failure::Connection)??)
    }
}
