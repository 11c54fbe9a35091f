//! Jobs as other schedulers list them: a row for each task that has started, and one for those of an array that have not.

use std::io;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use super::job::{AttemptContext, CompatSpec, System};
use crate::cli::error::{Done, Failure};
use crate::client::Client;
use crate::messages::views::{JobView, TaskView};
use crate::messages::wire::client::{Reply, Request};
use crate::messages::wire::compat_listing::{CompatListingPage, CompatListingQuery, Depth, ListedJob};
use crate::model::array::Array;
use crate::model::resources::Share;
use crate::model::spec::{JobSpec, Sink};
use crate::model::state::State;
use crate::model::target::{Action, Selector, Target};
use crate::model::time::Timestamp;

#[derive(Clone)]
pub struct Row {
    head: Rc<(JobView, Arc<JobSpec>)>,
    part: Part,
    /// It is the row of the batch script's own step.
    pub is_batch: bool,
}

#[derive(Clone)]
enum Part {
    Task(Box<TaskView>),
    /// With their indices.
    Several(State, String),
}

/// Of a query for jobs alone, a row for each.
pub async fn each(client: &mut Client, query: CompatListingQuery, mut take: impl FnMut(Row) -> io::Result<()>) -> Done {
    let is_summary = query.depth == Depth::Jobs;
    let take_page = |reply| {
        let CompatListingPage { specs, entries } =
            if let Reply::CompatListing(page) = reply { page } else { CompatListingPage::default() };
        for ListedJob { job, spec, tasks, mut unstarted } in entries {
            let spec = specs[spec].clone();
            unstarted.extend(is_summary.then(|| (job.state, String::new())));
            let (head, unstarted) =
                (Rc::new((job, spec)), unstarted.into_iter().map(|(state, indices)| Part::Several(state, indices)));
            let parts = tasks.into_iter().map(|task| Part::Task(Box::new(task))).chain(unstarted);
            parts.map(|part| Row { head: head.clone(), part, is_batch: false }).try_for_each(&mut take)?;
        }
        Ok(())
    };
    client.call(&Request::CompatListing(query), take_page).await
}

pub async fn all(client: &mut Client, query: CompatListingQuery) -> Result<Vec<Row>, Failure> {
    let mut rows = Vec::new();
    let keep = |row| {
        rows.push(row);
        Ok(())
    };
    each(client, query, keep).await.map(|()| rows)
}

/// No targets are no jobs. Returns how many tasks it has changed.
pub async fn control(client: &mut Client, action: Action, targets: Vec<Target>) -> Result<u64, Failure> {
    if targets.is_empty() {
        return Ok(0);
    }
    let done = client.control(action, Selector { targets, ..Selector::default() }).await?;
    done.refusal.map_or(Ok(done.tasks), |cause| Err(Failure::Refused(cause)))
}

impl Row {
    pub fn queue(&self, system: System) -> &str {
        self.spec().partition.as_deref().unwrap_or(system.sole_queue())
    }

    /// For a table whose readers split it at blanks.
    pub fn name_as_word(&self) -> String {
        Some(self.job().name.replace(char::is_whitespace, "_")).filter(|name| !name.is_empty()).unwrap_or("_".into())
    }

    pub fn cpu_seconds(&self) -> f64 {
        self.task().and_then(|task| task.cpu_seconds).unwrap_or(0.0)
    }

    pub fn peak_mem(&self) -> u64 {
        self.task().and_then(|task| task.peak_mem).unwrap_or(0) as u64
    }

    pub fn job(&self) -> &JobView {
        &self.head.0
    }

    pub fn spec(&self) -> &JobSpec {
        &self.head.1
    }

    pub fn compat(&self) -> Option<&CompatSpec> {
        self.spec().compat.as_deref()
    }

    pub fn task(&self) -> Option<&TaskView> {
        if let Part::Task(task) = &self.part { Some(task) } else { None }
    }

    pub fn into_batch_step(self) -> Self {
        Self { is_batch: true, ..self }
    }

    /// The whole array as one.
    pub fn summary(&self) -> Self {
        Self { part: Part::Several(self.job().state, String::new()), ..self.clone() }
    }

    /// One for each of its tasks.
    pub fn expanded(&self) -> impl Iterator<Item = Self> {
        let array = self.indices().parse().unwrap_or_else(|_| Array::single());
        array.all().map(move |at| match self.part {
            Part::Task(_) => self.clone(),
            Part::Several(state, _) => {
                Self { head: self.head.clone(), part: Part::Several(state, array.index_at(at).to_string()), ..*self }
            }
        })
    }

    pub fn indices(&self) -> String {
        match &self.part {
            Part::Task(task) => task.index.to_string(),
            Part::Several(_, indices) => indices.clone(),
        }
    }

    pub fn index(&self) -> Option<u32> {
        match &self.part {
            Part::Task(task) => Some(task.index),
            Part::Several(_, indices) => indices.parse().ok(),
        }
    }

    pub fn target(&self) -> Target {
        Target { tasks: self.indices().parse().ok(), ..self.job().id.into() }
    }

    pub fn attempt_context<'a>(&'a self, shares: &'a [Share]) -> AttemptContext<'a> {
        let (job, index) = (self.job(), self.index().unwrap_or(0));
        AttemptContext { job: job.id, owner: &job.user, spec: self.spec(), index, attempt: 1, shares }
    }

    pub fn native_state(&self) -> State {
        match &self.part {
            Part::Task(task) => task.state,
            Part::Several(state, _) => *state,
        }
    }

    pub fn nodes(&self) -> &[String] {
        self.task()
            .map_or(&[], |task| if task.nodes.is_empty() || self.is_batch { task.node.as_slice() } else { &task.nodes })
    }

    pub fn node_count(&self) -> u64 {
        if self.is_batch { 1 } else { self.spec().width().into() }
    }

    pub fn cpus(&self) -> u64 {
        self.spec().resources.cpus * self.node_count()
    }

    pub fn ranks(&self) -> u64 {
        self.compat().and_then(|compat| compat.ranks).filter(|_| !self.is_batch).map_or(self.node_count(), u64::from)
    }

    pub fn account(&self) -> Option<&str> {
        self.spec().account.as_deref().or(self.spec().note("account"))
    }

    pub fn started_at(&self) -> Option<Timestamp> {
        self.task()?.started_at
    }

    pub fn ended_at(&self) -> Option<Timestamp> {
        let own = self.task().and_then(|task| task.finished_at);
        own.or(self.job().finished_at).filter(|_| self.native_state().is_final())
    }

    /// Or when its limit runs out.
    pub fn end(&self) -> Option<Timestamp> {
        self.ended_at().or_else(|| Some(self.started_at()?.plus(self.spec().time_limit()?)))
    }

    pub fn elapsed(&self) -> u64 {
        self.started_at().map_or(0, |start| self.ended_at().unwrap_or_else(Timestamp::now).since(start).as_secs())
    }

    pub fn limit(&self) -> Option<u64> {
        self.spec().time_limit().map(|limit| limit.as_secs())
    }

    pub fn command(&self) -> Option<String> {
        let spec = self.spec();
        let is_script = matches!(spec.program, crate::model::spec::Program::Script { .. });
        if is_script {
            spec.source.as_ref().map(ToString::to_string)
        } else {
            spec.command_line().next().map(ToString::to_string)
        }
    }

    pub fn file(&self, sink: &Sink) -> String {
        let shares = Vec::from_iter(self.nodes().first().map(|node| Share {
            node: node.clone(),
            resources: self.spec().resources,
            gpus: Vec::new(),
        }));
        let path = match sink {
            Sink::Capture => return String::new(),
            Sink::Discard => "/dev/null".into(),
            Sink::File(pattern) if self.compat().is_some() => self.attempt_context(&shares).path(&pattern.0, None).0,
            Sink::File(pattern) => pattern.clone(),
        };
        Path::new(self.spec().cwd.as_os_str()).join(path.as_os_str()).display().to_string()
    }

    /// The uid, the gid and the group's name, as this host knows them.
    pub fn owner(&self) -> [String; 3] {
        thread_local!(static KNOWN: std::cell::RefCell<std::collections::HashMap<String, [String; 3]>> = Default::default());
        let look_up = || {
            let user = nix::unistd::User::from_name(&self.job().user).ok()??;
            let group =
                nix::unistd::Group::from_gid(user.gid).ok().flatten().map_or(user.gid.to_string(), |group| group.name);
            Some([user.uid.to_string(), user.gid.to_string(), group])
        };
        KNOWN.with_borrow_mut(|known| {
            known
                .entry(self.job().user.clone())
                .or_insert_with(|| look_up().unwrap_or(["?"; 3].map(Into::into)))
                .clone()
        })
    }
}
