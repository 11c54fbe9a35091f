//! The submitter's context: what a task inherits besides variables and the umask, and which variables hold only on the
//! submitter's host.
//!
//! The context travels in the job's environment. So it is stored once for many
//! jobs, and a submit key does not compare it.

use std::ffi::CStr;

use nix::unistd::Group;
use rustix::process::{Gid, Resource, Rlimit, getgid, getgroups, getrlimit, getuid};

use super::hardware;
use crate::model::environment::{Environment, FROM_PREEMPTIBLE, HOST_VARIABLES};
use crate::model::text::OsText;

const HOST: &str = "DUNLIN_SUBMIT_HOST";
const GROUP: &str = "DUNLIN_SUBMIT_GROUP";
const LIMITS: &str = "DUNLIN_SUBMIT_LIMITS";
const UNLIMITED: &str = "unlimited";

const ALWAYS_PASSED: [(&str, Resource); 4] =
    [("stack", Resource::Stack), ("core", Resource::Core), ("nofile", Resource::Nofile), ("fsize", Resource::Fsize)];
/// Admins cap these to protect a login host. Such a cap would kill a long job or break InfiniBand, so a soft limit is
/// passed on only if it lies below the hard one, which shows that the user chose it.
const PASSED_IF_CHOSEN: [(&str, Resource); 4] =
    [("memlock", Resource::Memlock), ("as", Resource::As), ("data", Resource::Data), ("cpu", Resource::Cpu)];

/// Shells export the host's name in these.
pub const HOST_NAME_VARIABLES: [&str; 2] = ["HOSTNAME", "HOST"];
/// A task keeps each of these variables only if it can write to the path that it names. Otherwise it gets the fallback
/// beside it, or nothing.
pub const PATH_VARIABLES: [(&str, Option<&CStr>); 5] = [
    ("TMPDIR", Some(c"TMPDIR=/tmp")),
    ("TMP", Some(c"TMP=/tmp")),
    ("TEMP", Some(c"TEMP=/tmp")),
    ("XDG_RUNTIME_DIR", None),
    ("SSH_AUTH_SOCK", None),
];

/// Captures this process's context, as variables for the environment of a job that it submits.
pub fn capture() -> Vec<(OsText, OsText)> {
    let is_chosen = |(_, resource): &&(&str, Resource)| {
        let Rlimit { current, maximum } = getrlimit(*resource);
        current.is_none() || current != maximum
    };
    let limits = ALWAYS_PASSED.iter().chain(PASSED_IF_CHOSEN.iter().filter(is_chosen)).map(|(name, resource)| {
        format!("{name}={}", getrlimit(*resource).current.map_or(UNLIMITED.into(), |limit| limit.to_string()))
    });
    let mut variables = vec![(HOST, hardware::host_name()), (LIMITS, limits.collect::<Vec<_>>().join(","))];
    variables.extend(std::env::var(FROM_PREEMPTIBLE).map(|value| (FROM_PREEMPTIBLE, value)));
    // A look-up would slow every submit, and is needless for a user who has only a group of their own.
    let is_own = |gid: &Gid| gid.as_raw() == getuid().as_raw();
    if !(is_own(&getgid()) && getgroups().is_ok_and(|groups| groups.iter().all(is_own)))
        && let Ok(Some(group)) = Group::from_gid(getgid().as_raw().into())
    {
        variables.push((GROUP, group.name));
    }
    variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

/// The name of the submitter's primary group, as `newgrp` or `sg` had set it.
pub fn group(environment: &Environment) -> Option<&str> {
    environment.get(GROUP)
}

/// The submitter's soft limits, as far as this host's hard ones allow. Those that this process has already are left out.
pub fn limits(environment: &Environment) -> Vec<(Resource, Rlimit)> {
    let parse = |entry: &str| {
        let (name, value) = entry.split_once('=')?;
        let (_, resource) = ALWAYS_PASSED.iter().chain(&PASSED_IF_CHOSEN).find(|(known, _)| *known == name)?;
        let wanted: Option<u64> = if value == UNLIMITED { None } else { Some(value.parse().ok()?) };
        let own = getrlimit(*resource);
        let limit = Rlimit { current: wanted.into_iter().chain(own.maximum).min(), ..own };
        (limit != own).then_some((*resource, limit))
    };
    environment.get(LIMITS).unwrap_or_default().split(',').filter_map(parse).collect()
}

/// The inherited variables that would be false on this host.
pub fn foreign_variables(environment: &Environment) -> &'static [&'static str] {
    if environment.get(HOST).is_some_and(|host| host != hardware::host_name()) { &HOST_VARIABLES } else { &[] }
}
