//! `qdel`, `qhold` and `qrls`.

use std::ffi::OsString;

use super::{FINISHED_JOB, UNKNOWN_JOB, jobs, read_options};
use crate::cli::Place;
use crate::cli::error::{Done, Failure};
use crate::cli::output::say;
use crate::compat::getopt::Grammar;
use crate::compat::job::System;
use crate::compat::{as_text, quiet_client, rows};
use crate::model::target::{Action, Selector, Target};

pub const GRAMMAR: Grammar = Grammar::of(
    "help     -  yes
     t=       t  yes   t
     version  -  yes
     a        a  idle  t
     h=       h  idle
     m=       m  idle  t
     p        p  idle  t
     W=       W  idle
     x        x  no    p",
);

pub async fn main(system: System, action: Action, place: Place, words: Vec<OsString>) -> Done {
    let ((options, operands), mut client) = (read_options(GRAMMAR, system, words)?, quiet_client(&place)?);
    let (ids, range) = (as_text(&operands), options.read("t", |range| range.parse().ok())?);
    match &ids[..] {
        [] => return Err(Failure::Usage("name a job".into())),
        [word] if system == System::Torque && word.eq_ignore_ascii_case("all") && range.is_none() => {
            return Ok(client.control(action, Selector::default()).await.map(drop)?);
        }
        _ => {}
    }
    let (mut targets, mut code) = (Vec::new(), 0);
    for (id, (target, row)) in ids.iter().zip(jobs::find(&mut client, &ids).await?) {
        let (cause, own_code) = match row.map(|row| row.job().finished_at) {
            None => ("Unknown Job Id", UNKNOWN_JOB),
            Some(Some(_)) => ("Job has finished", if system == System::PbsPro { FINISHED_JOB } else { 170 }),
            Some(None) => {
                targets.push(Target { tasks: target.tasks.or(range.clone()), jobs: target.jobs });
                continue;
            }
        };
        say!("{cause} {id}");
        code = own_code;
    }
    rows::control(&mut client, action, targets).await?;
    if code == 0 { Ok(()) } else { Err(Failure::Exit(code)) }
}
