//! A retry with another command or variable, which gets the checks that a submit gets.

use super::options::{placeholders, values::Uses};
use super::{Client, ClientError, pick};
use crate::messages::wire::client::{Controlled, Reply, Request};
use crate::model::Invalid;
use crate::model::edit::Edit;
use crate::model::state::State;
use crate::model::target::Selector;

impl Client {
    pub async fn retry<E: From<ClientError> + From<Invalid>>(
        &mut self,
        selector: Selector,
        fix: Edit,
        keeps_braces: bool,
    ) -> Result<Controlled, E> {
        if let [target] = &selector.targets[..]
            && !target.is_range()
            && (fix.command.is_some() || !fix.env.is_empty())
        {
            let pick = |reply| if let Reply::Job(_, spec, _) = reply { Some(spec) } else { None };
            let mut spec = self.ask(&Request::Job(target.clone()), pick).await?;
            fix.apply(&mut spec);
            spec.sweep.iter().try_for_each(|sweep| sweep.check_size(&spec))?;
            let uses = spec.sweep.as_ref().map(|sweep| Uses::of(&spec, sweep)).unwrap_or_default();
            // The old command's braces have passed already.
            if !keeps_braces && fix.command.is_some() {
                placeholders::check(&spec, !uses.is_empty())?;
            }
            if let Some(sweep) = &spec.sweep {
                uses.check_variables(sweep)?;
            }
            if let Some(sweep) = spec.sweep.as_ref().filter(|_| uses.has_paths()) {
                let ended = || vec![State::Failed, State::Cancelled];
                let states = if selector.states.is_empty() { ended() } else { selector.states.clone() };
                self.call(&Request::Tasks { target: target.clone(), states }, |reply| {
                    for task in pick!(Tasks)(reply).into_iter().flatten() {
                        let row = task.row.unwrap_or_default();
                        let cells = sweep.columns.iter().map(|name| row.get(name).map_or(&b""[..], String::as_bytes));
                        if let Some(fault) = uses.fault_of(&Vec::from_iter(cells), false) {
                            return Err(E::from(Invalid(format!("row {}: {fault}", task.index))));
                        }
                    }
                    Ok(())
                })
                .await?;
            }
        }
        Ok(self.ask(&Request::Retry(selector, Box::new(fix)), pick!(Controlled)).await?)
    }
}
