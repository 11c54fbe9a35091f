//! One job or one node in full, as JSON shows it.

use schemars::JsonSchema;
use serde::Serialize;

use super::{Client, ClientError, pick};
use crate::messages::views::{Consumption, JobView, NodeTask, NodeView};
use crate::messages::why::Cause;
use crate::messages::wire::client::{Reply, Request};
use crate::model::dependency::Dependency;
use crate::model::need::Counted;
use crate::model::spec::JobSpec;
use crate::model::target::Target;
use crate::model::time::Timestamp;

#[derive(Serialize, JsonSchema)]
pub struct JobDetail {
    #[serde(flatten)]
    pub view: JobView,
    pub command: Vec<String>,
    pub cwd: String,
    pub array: String,
    pub cpus: u64,
    pub mem: u64,
    pub gpus: f64,
    pub resources: Counted,
    pub require: Option<String>,
    pub exclusive: bool,
    pub preemptible: bool,
    pub lifted: bool,
    pub time_limit_seconds: Option<f64>,
    pub max_running: Option<u32>,
    pub retries: u32,
    pub rerun: bool,
    pub after: Vec<Dependency>,
    pub begin: Option<Timestamp>,
    pub max_failures: Option<u32>,
    pub allowed_failures: u32,
    pub open: bool,
    pub nodes: u32,
    pub used: Option<Consumption>,
    pub failures: Vec<Cause>,
}

impl JobDetail {
    pub fn new(view: JobView, spec: &JobSpec, used: Option<Consumption>, failures: Vec<Cause>) -> Self {
        Self {
            view,
            command: spec.command_line().map(ToString::to_string).collect(),
            cwd: spec.cwd.to_string(),
            array: spec.array.to_string(),
            cpus: spec.resources.cpus,
            mem: spec.resources.mem,
            gpus: spec.gpus.count(),
            resources: spec.counted.clone(),
            require: spec.require.clone(),
            exclusive: spec.exclusive,
            preemptible: spec.preemptible,
            lifted: spec.admin_priority > 0,
            time_limit_seconds: spec.time_limit_ms.map(|limit| limit as f64 / 1000.0),
            max_running: spec.max_running,
            retries: spec.retries,
            rerun: spec.rerun,
            after: spec.after.clone(),
            begin: spec.begin,
            max_failures: spec.max_failures,
            allowed_failures: spec.allowed_failures,
            open: spec.is_open(),
            nodes: spec.width(),
            used,
            failures,
        }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct NodeDetail {
    #[serde(flatten)]
    pub node: NodeView,
    pub tasks: Vec<NodeTask>,
}

impl Client {
    /// Without its failures, which `why` has.
    pub async fn job_detail(&mut self, target: Target) -> Result<JobDetail, ClientError> {
        if target.is_range() {
            return Err(ClientError::invalid("ask about one job at a time"));
        }
        let pick = |reply| match reply {
            Reply::Job(view, spec, used) => Some(JobDetail::new(*view, &spec, used, Vec::new())),
            _ => None,
        };
        self.ask(&Request::Job(target), pick).await
    }

    pub async fn node(&mut self, name: &str) -> Result<NodeView, ClientError> {
        self.ask(&Request::Nodes(vec![name.into()]), |reply| pick!(Nodes)(reply)?.pop()).await
    }

    pub async fn node_detail(&mut self, name: &str) -> Result<NodeDetail, ClientError> {
        let node = self.node(name).await?;
        Ok(NodeDetail { node, tasks: self.ask(&Request::NodeTasks(name.into()), pick!(NodeTasks)).await? })
    }
}
