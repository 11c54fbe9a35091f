//! `pbsdsh`: a copy of a program for each line of the node file.

use std::ffi::OsString;

use super::read_options;
use crate::cli::console::{Console, Manner};
use crate::cli::error::{Done, Failure};
use crate::cli::output::say;
use crate::cli::steps::{as_this_process, own_console, parts_of};
use crate::compat::getopt::Grammar;
use crate::compat::job::System;
use crate::messages::wire::tunnel::{Launch, RankEnd};
use crate::model::steps::StepPart;

pub const GRAMMAR: Grammar = Grammar::of(
    "c=       c  yes
     h=       h  yes   t
     help     -  yes
     n=       n  yes
     s        s  yes
     u        u  yes   t
     version  -  yes
     E        E  idle  t
     o        o  idle
     v        v  idle
     e=       e  no",
)
.in_order();

fn obituary(rank: u32, node: &str, end: &RankEnd) -> u8 {
    say!("pbsdsh: task {rank} on {node} {end}");
    end.exit_code()
}

pub async fn main(system: System, words: Vec<OsString>) -> Done {
    let (options, command) = read_options(GRAMMAR, system, words)?;
    if command.is_empty() {
        return Err(Failure::Usage("name a program".into()));
    }
    let (_, allocation) = own_console()?.allocation().await?;
    // For each line, the place of its node.
    let slots = allocation
        .attempt_context()
        .slots()
        .enumerate()
        .flat_map(|(place, (_, slots))| std::iter::repeat_n(place, slots as usize))
        .collect::<Vec<_>>();
    let mut lines = Vec::from_iter(0..slots.len());
    if let Some(copies) = options.count::<u16>("c")? {
        lines = lines.into_iter().cycle().take(copies.into()).collect();
    } else if let Some(line) = options.read("n", |text| text.parse::<usize>().ok())? {
        lines = vec![line % slots.len()];
    } else if let Some(host) = options.text("h") {
        let first = slots.iter().position(|place| allocation.shares[*place].node == host);
        lines = vec![first.ok_or_else(|| Failure::Refused(format!("{host} is not one of the job's nodes")))?];
    }
    lines.dedup_by_key(|line| if options.has("u") { slots[*line] } else { *line });
    let (launch, mut worst) =
        (Launch { command: command.into_iter().map(Into::into).collect(), ..as_this_process() }, Ok(()));
    for round in lines.chunks(if options.has("s") { 1 } else { lines.len() }) {
        let stretches = Vec::from_iter(round.chunk_by(|one, next| slots[*one] == slots[*next] && one + 1 == *next));
        let placed = stretches.iter().map(|lines| StepPart {
            place: slots[lines[0]],
            ranks: lines.len() as u32,
            cpus: 0,
            gpus: Vec::new(),
        });
        let mut parts = parts_of(&allocation.shares, placed.collect(), &launch);
        for (part, lines) in parts.iter_mut().zip(stretches) {
            let own = format!("PBS_NODENUM={}\0", if system == System::PbsPro { lines[0] } else { slots[lines[0]] });
            part.launch.environment.iter_mut().for_each(|environment| environment.0.0.extend(own.bytes()));
            if let Some(ranks) = &mut part.launch.ranks {
                let number = if system == System::PbsPro { "PBS_NODENUM" } else { "PBS_VNODENUM" };
                ranks.counters = vec![(number.into(), lines[0] as u32), ("PBS_TASKNUM".into(), ranks.first + 2)];
            }
        }
        let manner = Manner { obituary: Some(obituary), spares_others: true, ..Manner::default() };
        worst = worst.and(Console { parts, manner, ..own_console()? }.attend().await?.into());
    }
    worst
}
