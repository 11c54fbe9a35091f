//! How much more a user may stage. Adding up their files takes long, so it is done only when a cheap bound does not settle it.

use std::collections::HashMap;
use std::io;
use std::sync::Mutex;

use crate::model::locked;
use crate::model::policy::{Measure, Policy, Scope};
use crate::model::units::format_size;
use crate::store::Location;

/// For each user, an upper bound on the bytes of their staged input. Arrivals are added at once, and removals show only
/// at the next count.
#[derive(Default)]
pub struct StagedBytes(Mutex<HashMap<String, u64>>);

/// Checks one arriving file against its user's limit. A user's staged files may take as much as their captured output.
pub struct Allowance<'a> {
    totals: &'a StagedBytes,
    location: &'a Location,
    user: &'a str,
    limit: Option<u64>,
    earlier: Option<u64>,
    has_counted: bool,
}

impl<'a> Allowance<'a> {
    pub fn new(totals: &'a StagedBytes, location: &'a Location, policy: &Policy, user: &'a str) -> Self {
        let limit = policy.limits_of(&Scope::User(user.into())).0.get(&Measure::Output).copied();
        let earlier = locked(&totals.0).get(user).copied();
        Self { totals, location, user, limit, earlier, has_counted: false }
    }

    pub fn check(&mut self, length: u64) -> io::Result<()> {
        let Self { totals, location, user, limit: Some(limit), .. } = *self else { return Ok(()) };
        let fits = |earlier: Option<u64>| earlier.is_some_and(|earlier| earlier + length <= limit);
        if !fits(self.earlier) && !std::mem::replace(&mut self.has_counted, true) {
            let bytes = *self.earlier.insert(location.staged().input_bytes_of(user)?);
            locked(&totals.0).insert(user.into(), bytes);
        }
        if fits(self.earlier) {
            return Ok(());
        }
        Err(io::Error::other(format!("the staged files of {user} are limited to {}", format_size(limit))))
    }

    pub fn spend(self, length: u64) {
        locked(&self.totals.0).entry(self.user.into()).and_modify(|bytes| *bytes += length);
    }
}
