//! What an actor spends its time on, and for whom.

use std::fmt;
use std::sync::Arc;

use crate::model::ids::JobId;

tokio::task_local! {
    /// The request that a Session is serving, to which whatever it asks of the Queue is put down.
    pub static REQUEST: Activity;
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Activity {
    pub what: &'static str,
    pub cause: Cause,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Cause {
    Unknown,
    User(Arc<str>),
    Job(JobId),
}

impl Activity {
    pub fn plain(what: &'static str) -> Self {
        Self { what, cause: Cause::Unknown }
    }

    pub fn for_job(what: &'static str, job: Option<JobId>) -> Self {
        Self { what, cause: job.map_or(Cause::Unknown, Cause::Job) }
    }

    pub fn of_caller() -> Self {
        REQUEST.try_with(Self::clone).unwrap_or(Self::plain("housekeeping"))
    }
}

impl fmt::Display for Activity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cause {
            Cause::Unknown => f.write_str(self.what),
            Cause::User(user) => write!(f, "`{}` of the user {user}", self.what),
            Cause::Job(job) => write!(f, "{} for job {job}", self.what),
        }
    }
}
