//! `condor_rm`, `condor_hold` and `condor_release`.

use std::collections::BTreeMap;
use std::ffi::OsString;

use super::ads::Proc;
use super::read_options;
use super::selection::{GRAMMAR, Selection};
use crate::cli::Place;
use crate::cli::error::{Done, Failure};
use crate::cli::output::{print_line, printable, say};
use crate::client::{Client, pick};
use crate::compat::{own_name, quiet_client, rows};
use crate::messages::wire::client::Request;
use crate::messages::wire::compat_listing::{CompatListingQuery, Depth};
use crate::model::ids::JobId;
use crate::model::state::State;
use crate::model::target::{Action, Jobs, Target};
use crate::model::time::Timestamp;

pub async fn main(action: Action, place: Place, words: Vec<OsString>) -> Done {
    let ((options, operands), mut client) = (read_options(GRAMMAR.only('c'), words)?, quiet_client(&place)?);
    let Selection { targets, users, constraint } = Selection::read(&options, &operands)?;
    if (constraint.is_some() || options.has("all")) && targets.len() + users.len() > 0 {
        return Err(Failure::Usage("give either jobs and users, or -constraint, or -all".into()));
    }
    let (verb, done) = match action {
        Action::Cancel => ("remove", "marked for removal"),
        Action::Hold => ("hold", "held"),
        _ => ("release", "released"),
    };
    // Each of these is tried, and reported, by itself.
    let of = |targets, users| Selection { targets, users, constraint: None };
    let mut requests =
        Vec::from_iter(targets.into_iter().map(|target| (describe(&target), of(vec![target], Vec::new()))));
    requests.extend(
        users
            .into_iter()
            .map(|user| (format!("All jobs of user \"{}\"", printable(&user)), of(Vec::new(), vec![user]))),
    );
    if constraint.is_some() || options.has("all") {
        let users = Vec::from_iter((!client.ask(&Request::Profile, pick!(Profile)).await?.admin).then(own_name));
        let subject = constraint
            .as_ref()
            .map_or("All jobs".into(), |constraint| format!("All jobs matching constraint {constraint}"));
        requests.push((subject, Selection { targets: Vec::new(), users, constraint }));
    }
    if requests.is_empty() {
        return Err(Failure::Usage("name jobs or a user, or give -constraint or -all".into()));
    }
    let mut is_wanting = false;
    for (subject, selection) in requests {
        if change(&mut client, action, &selection).await?
            || options.has("forcex") && has_ended(&mut client, selection.targets).await?
        {
            print_line(format!("{subject} {}{done}", if subject.starts_with("All") { "have been " } else { "" }))?;
        } else {
            is_wanting = true;
            say!("Couldn't find/{verb} {}", subject.replacen("All", "all", 1).replacen("Job", "job", 1));
        }
    }
    if is_wanting { Err(Failure::Exit(1)) } else { Ok(()) }
}

fn describe(target: &Target) -> String {
    let job = if let Jobs::Ids(job, _) = target.jobs { job.0 } else { 0 };
    target.tasks.as_ref().map_or(format!("All jobs in cluster {job}"), |index| format!("Job {job}.{index}"))
}

async fn has_ended(client: &mut Client, targets: Vec<Target>) -> Result<bool, Failure> {
    let query = CompatListingQuery {
        targets,
        ended_since: Some(Timestamp(0)),
        depth: Depth::Jobs,
        ..CompatListingQuery::default()
    };
    Ok(!query.targets.is_empty() && !rows::all(client, query).await?.is_empty())
}

/// Returns whether it has applied to any.
async fn change(client: &mut Client, action: Action, selection: &Selection) -> Result<bool, Failure> {
    let (mut chosen, mut nodes, mut any_runs) = (BTreeMap::<JobId, Vec<String>>::new(), Vec::new(), false);
    let is_whole = selection.constraint.is_none() && selection.targets.iter().all(|target| target.tasks.is_none());
    let note = |proc: Proc| {
        let row = proc.row;
        let is_held = row.native_state() == State::Held;
        if action == Action::Cancel || is_held == (action == Action::Release) {
            any_runs |= row.native_state() == State::Running && row.spec().rerun;
            chosen.entry(row.job().id).or_default().extend((!is_whole).then(|| row.indices()));
            // A graph goes with the job that stands for it.
            nodes.extend(
                row.spec().after.iter().filter(|_| row.spec().note("dag").is_some()).map(|node| Target::from(node.job)),
            );
        }
        Ok(())
    };
    selection.each(client, CompatListingQuery::default(), false, note).await?;
    let target = |(job, indices): (JobId, Vec<String>)| {
        Ok(Target { tasks: (!is_whole).then(|| indices.join(",").parse()).transpose()?, ..job.into() })
    };
    let mut targets = chosen.into_iter().map(target).collect::<Result<Vec<_>, Failure>>()?;
    let (applies, stops) = (!targets.is_empty(), action == Action::Hold && any_runs);
    targets.extend(nodes);
    rows::control(client, action, targets.clone()).await?;
    if stops {
        // One that must not run again is left to finish.
        let _ = rows::control(client, Action::Requeue, targets).await;
    }
    Ok(applies)
}
