//! What a node's version of dunlin can do, so that a job goes only to nodes that understand all of it.
//!
//! Nodes are upgraded after their server, so a job may use an option that some of them do not know. A node lists its
//! features when it joins, and placement keeps a job off the nodes that lack one of [`JobSpec::features`]. A node that gets
//! such a job all the same refuses to read it, logs the field's name and connects again.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::spec::JobSpec;

/// A feature's name, and whether a job uses it.
type Feature = (&'static str, fn(&JobSpec) -> bool);

/// A row for each field of a job, variant or command that is newer than version 1 of the node's conversation. Every node
/// has all that is older, so there is no row yet. A name never changes.
const FEATURES: &[Feature] = &[];

/// Names rather than an enum, so that those of a newer node can be read.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Features(pub BTreeSet<String>);

impl Features {
    pub fn of_this_version() -> Self {
        Self(FEATURES.iter().map(|(name, _)| name.to_string()).collect())
    }

    /// The first of `needed` that is not among these. None means that a node with these may run the job.
    pub fn first_missing<'a>(&self, needed: &'a Self) -> Option<&'a str> {
        needed.0.iter().find(|name| !self.0.contains(*name)).map(String::as_str)
    }
}

impl JobSpec {
    /// What a node must have to run it.
    pub fn features(&self) -> Features {
        self.features_among(FEATURES)
    }

    fn features_among(&self, features: &[Feature]) -> Features {
        Features(features.iter().filter(|(_, is_used)| is_used(self)).map(|(name, _)| name.to_string()).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_needs_only_the_features_that_it_uses() {
        let table: &[Feature] = &[("scratch", |spec| spec.scratch), ("appends", |spec| spec.appends)];
        let plain = JobSpec::command("true");
        let needed = JobSpec { scratch: true, ..plain.clone() }.features_among(table);
        let node = |names: &[&str]| Features(names.iter().map(|name| name.to_string()).collect());
        assert_eq!(node(&["appends"]).first_missing(&needed), Some("scratch"));
        assert_eq!(node(&["scratch", "from-a-newer-version"]).first_missing(&needed), None);
        assert_eq!(node(&[]).first_missing(&plain.features_among(table)), None);
    }
}
