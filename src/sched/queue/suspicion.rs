//! Black holes: nodes on which tasks fail that succeed elsewhere.
//!
//! A job that fails on one node, too often for chance, avoids it. Once that job succeeds elsewhere, it accuses the node.
//! Enough accusations, with no success on the node between them, bench it. It comes back by itself, on probation: it gets
//! one task, and the rest only if that one does well.
//!
//! Any user can make their jobs fail on a node. So on a shared cluster it takes the jobs of two users, or those of root.

use std::collections::{BTreeMap, BTreeSet};

use super::Queue;
use super::membership::TICK;
use crate::messages::batch::Change;
use crate::model::ids::{JobId, NodeId};
use crate::model::node::Avoided;
use crate::model::outcome::{Outcome, Reason};
use crate::model::policy::ROOT;

/// A run of failures is put down to the node when the job's failures elsewhere make it less likely than this.
const CHANCE: f64 = 1e-4;
const SHORTEST_STREAK: u32 = 3;
/// A task that cannot start is tried on this many nodes before the job is taken to be at fault.
const NODES_TRIED: usize = 3;
/// The word of a job that could not start, or kept failing, weighs more than that of one retried task.
const STRONG: u32 = 3;
const WEAK: u32 = 1;
const WEAK_TICKS: u32 = 10;
const ENOUGH_TO_BENCH: u32 = 2 * STRONG;
/// Each failed probation doubles the time on the bench, this often at most.
const MOST_DOUBLINGS: u32 = 5;
/// A task on probation that has run this long counts as doing well.
const PROBATION_TICKS: u32 = 10;

/// How a job has fared.
#[derive(Debug, Default)]
pub struct Track {
    successes: u64,
    failures: u64,
    /// Failures on each node since the job last succeeded there.
    streaks: BTreeMap<NodeId, u32>,
    succeeded_on: BTreeSet<NodeId>,
    pub avoided: BTreeMap<NodeId, Grudge>,
    /// It has failed to start wherever it was tried.
    at_fault: bool,
}

#[derive(Debug)]
pub struct Grudge {
    cause: String,
    /// Zero once it has been brought against the node.
    weight: u32,
    /// A weak one does not last.
    ticks_left: Option<u32>,
}

impl Track {
    /// Prefetching would only feed a node more victims.
    pub fn is_failing_on(&self, node: NodeId) -> bool {
        self.streaks.get(&node).is_some_and(|streak| *streak >= SHORTEST_STREAK || !self.succeeded_on.contains(&node))
    }

    /// `running` tasks elsewhere count as evidence too: a black hole is through many before any of them ends.
    fn is_beyond_chance(&self, node: NodeId, running: u64) -> bool {
        let streak = self.streaks.get(&node).copied().unwrap_or(0);
        let failed = (self.failures - u64::from(streak)) as f64;
        let rate = (failed + 1.0) / (failed + (self.successes + running) as f64 + 2.0);
        streak >= SHORTEST_STREAK && rate.powi(streak.min(1000) as i32) < CHANCE
    }
}

/// How a node has fared.
#[derive(Debug, Default)]
pub struct Reputation {
    /// Each with its job's owner, and its weight.
    accusations: BTreeMap<JobId, (String, u32)>,
    /// The users whose jobs have benched it by failing on probation.
    failed_probes: BTreeSet<String>,
    benchings: u32,
    pub trial: Option<Trial>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trial {
    Benched { ticks_left: u32 },
    AwaitingProbe,
    Probing { ticks: u32 },
}

impl Reputation {
    pub fn may_get_work(&self) -> bool {
        matches!(self.trial, None | Some(Trial::AwaitingProbe))
    }
}

impl Queue {
    pub(super) fn note_success(&mut self, id: JobId, node: NodeId) {
        let track = &mut self.job_mut(id).track;
        track.successes += 1;
        track.streaks.remove(&node);
        track.succeeded_on.insert(node);
        let unheard = track.avoided.iter_mut().filter(|(other, grudge)| **other != node && grudge.weight > 0);
        let charges: Vec<_> =
            unheard.map(|(other, grudge)| (*other, std::mem::take(&mut grudge.weight), grudge.cause.clone())).collect();
        charges.into_iter().for_each(|(other, weight, cause)| self.accuse(other, id, weight, &cause));
        let reputation = &mut self.member_mut(node).reputation;
        reputation.accusations.clear();
        if matches!(reputation.trial, Some(Trial::Probing { .. })) {
            self.acquit(node);
        }
    }

    /// Returns whether the task never started and is to be tried elsewhere, at no cost to its retries.
    pub(super) fn note_failure(&mut self, id: JobId, node: NodeId, outcome: &Outcome, has_retries: bool) -> bool {
        let Some(reason @ (Reason::Launch | Reason::Exit | Reason::Signal)) = outcome.reason else { return false };
        let was_probe = matches!(self.members[&node].reputation.trial, Some(Trial::Probing { .. }));
        let job = self.job_mut(id);
        let running = job.tasks.counts().running.saturating_sub(job.holding(node).tasks.into());
        let track = &mut job.track;
        track.failures += 1;
        *track.streaks.entry(node).or_default() += 1;
        let worth_a_try = !track.at_fault && track.avoided.len() + 1 < NODES_TRIED;
        let weight = match reason {
            _ if track.is_beyond_chance(node, running) => Some(STRONG),
            Reason::Launch => (worth_a_try || track.successes + running > track.failures).then_some(STRONG),
            // A retry goes elsewhere, and so does the rest of a job whose task was a probe.
            _ => ((has_retries || was_probe) && worth_a_try && !track.succeeded_on.contains(&node)).then_some(WEAK),
        };
        let avoids = track.avoided.contains_key(&node)
            || weight.is_some_and(|weight| {
                self.avoid(
                    id,
                    node,
                    Grudge { cause: outcome.describe(), weight, ticks_left: (weight == WEAK).then_some(WEAK_TICKS) },
                )
            });
        if !avoids {
            self.reconsider_grudges(id, reason == Reason::Launch, running);
        }
        avoids && reason == Reason::Launch
    }

    /// Does nothing if the job would have nowhere else to go.
    fn avoid(&mut self, id: JobId, node: NodeId, grudge: Grudge) -> bool {
        let can = self.has_node_besides(id, Some(node));
        if can {
            self.job_mut(id).track.avoided.insert(node, grudge);
            self.publish_grudges(id);
        }
        can
    }

    /// The job has failed on yet another node, which makes its earlier failures look less like their nodes' fault.
    fn reconsider_grudges(&mut self, id: JobId, failed_to_start: bool, running: u64) {
        let track = &mut self.job_mut(id).track;
        track.at_fault |= failed_to_start;
        let doubtful: Vec<NodeId> =
            track.avoided.keys().copied().filter(|node| !track.is_beyond_chance(*node, running)).collect();
        // What one failure to start has shown stands, unless the job cannot start here either.
        let lifted = doubtful.into_iter().filter(|node| {
            failed_to_start
                || track.avoided[node].ticks_left.is_some()
                || track.streaks.get(node) >= Some(&SHORTEST_STREAK)
        });
        lifted.collect::<Vec<_>>().into_iter().for_each(|node| self.forgive(id, node));
    }

    fn forgive(&mut self, id: JobId, node: NodeId) {
        if self.job_mut(id).track.avoided.remove(&node).is_some() {
            self.publish_grudges(id);
        }
    }

    fn has_node_besides(&self, id: JobId, this: Option<NodeId>) -> bool {
        let job = &self.jobs[&id];
        let mut others =
            self.members.iter().filter(|(node, _)| Some(**node) != this && !job.track.avoided.contains_key(node));
        let shape = &self.shapes[job.entry.shape].shape;
        others.any(|(node, member)| {
            member.is_open() && shape.nodes.contains(node.0 as usize) && member.site.capacity.could_fit(&shape.need)
        })
    }

    fn publish_grudges(&mut self, id: JobId) {
        let grudges = &self.jobs[&id].track.avoided;
        let named = |(node, grudge): (&NodeId, &Grudge)| {
            Some(Avoided { node: self.members.get(node)?.record.spec.name.clone(), cause: grudge.cause.clone() })
        };
        self.changes.push(Change::Avoids { job: id, nodes: grudges.iter().filter_map(named).collect() });
        if grudges.is_empty() {
            self.avoiding.remove(&id);
        } else {
            self.avoiding.insert(id);
        }
        self.reshape(id);
    }

    fn accuse(&mut self, node: NodeId, id: JobId, weight: u32, cause: &str) {
        let Some(member) = self.members.get_mut(&node).filter(|member| member.record.bench.is_none()) else { return };
        let (owner, reputation) = (&self.jobs[&id].definition.owner, &mut member.reputation);
        let is_trusted = |user: &str| !self.settings.shared || user == ROOT;
        if reputation.trial.is_some() {
            if is_trusted(owner) || reputation.failed_probes.insert(owner.clone()) {
                self.bench(node, format!("job {id} failed here too, and succeeds elsewhere: {cause}"));
            }
            return;
        }
        let accusations = &mut reputation.accusations;
        let weight_of =
            |user: &str| accusations.values().filter(|(own, _)| own == user).map(|(_, weight)| weight).sum::<u32>();
        // One user's word counts for half of what it takes.
        let room = if is_trusted(owner) { weight } else { STRONG.saturating_sub(weight_of(owner)) };
        if room > 0 {
            let (_, charged) = accusations.entry(id).or_insert_with(|| (owner.clone(), 0));
            *charged = weight.min(*charged + room);
        }
        if accusations.values().map(|(_, weight)| weight).sum::<u32>() >= ENOUGH_TO_BENCH {
            let jobs = accusations.keys().map(ToString::to_string).collect::<Vec<_>>().join(", ");
            self.bench(node, format!("tasks of jobs {jobs} fail here and succeed elsewhere: {cause}"));
        }
    }

    pub(super) fn bench(&mut self, node: NodeId, reason: String) {
        let ticks = self.settings.bench_time.div_duration_f64(TICK).ceil().clamp(1.0, 1e6) as u32;
        let member = self.member_mut(node);
        let reputation = &mut member.reputation;
        reputation.trial = Some(Trial::Benched { ticks_left: ticks << reputation.benchings.min(MOST_DOUBLINGS) });
        reputation.benchings += 1;
        reputation.accusations.clear();
        member.record.bench = Some(reason);
        self.after_verdict(node);
    }

    fn acquit(&mut self, node: NodeId) {
        self.member_mut(node).reputation = Reputation::default();
        self.after_verdict(node);
    }

    /// Returns how many of these slots the node may have.
    pub(super) fn slots_on_trial(&mut self, node: NodeId, slots: u32) -> u32 {
        let trial = &mut self.member_mut(node).reputation.trial;
        if slots == 0 || *trial != Some(Trial::AwaitingProbe) {
            return slots;
        }
        *trial = Some(Trial::Probing { ticks: 0 });
        self.after_verdict(node);
        1
    }

    /// Its jobs are resupplied afterwards, since this may be called in the middle of a change to one of them.
    fn after_verdict(&mut self, node: NodeId) {
        self.changed_nodes.insert(node);
        match self.members[&node].reputation.trial {
            Some(Trial::Benched { .. } | Trial::Probing { .. }) => self.on_trial.insert(node),
            Some(Trial::AwaitingProbe) | None => self.on_trial.remove(&node),
        };
        self.tell_whether_open(node);
    }

    pub(super) fn age_suspicions(&mut self) {
        for node in self.on_trial.clone() {
            let Some(member) = self.members.get_mut(&node) else {
                self.on_trial.remove(&node);
                continue;
            };
            member.reputation.trial = match member.reputation.trial {
                Some(Trial::Benched { ticks_left: ticks_left @ 2.. }) => {
                    Some(Trial::Benched { ticks_left: ticks_left - 1 })
                }
                Some(Trial::Probing { ticks: PROBATION_TICKS.. }) => {
                    member.reputation = Reputation::default();
                    None
                }
                Some(Trial::Probing { ticks }) if !member.jobs.is_empty() => Some(Trial::Probing { ticks: ticks + 1 }),
                _ => Some(Trial::AwaitingProbe),
            };
            if member.reputation.may_get_work() {
                if member.record.bench.take().is_some() {
                    self.avoiding.clone().into_iter().for_each(|id| self.forgive(id, node));
                }
                self.after_verdict(node);
            }
        }
        for id in self.avoiding.clone() {
            let has_choice = self.has_node_besides(id, None);
            let grudges = &mut self.job_mut(id).track.avoided;
            grudges.values_mut().for_each(|grudge| grudge.ticks_left = grudge.ticks_left.map(|ticks| ticks - 1));
            if grudges.extract_if(.., |_, grudge| !has_choice || grudge.ticks_left == Some(0)).count() > 0 {
                self.publish_grudges(id);
            }
        }
    }
}
