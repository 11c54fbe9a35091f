//! What `top` asks of the cluster. Each listing is one page, however large the cluster.

use crate::cli::output::plural;
use crate::client::details::{JobDetail, NodeDetail};
use crate::client::{Client, ClientError, pick};
use crate::messages::monitoring::{History, Span};
use crate::messages::views::{JobView, NodeView, StatusView, TaskView};
use crate::messages::why::Why;
use crate::messages::wire::client::{JobQuery, LogQuery, NodeQuery, Request};
use crate::model::ids::JobId;
use crate::model::node::NodeState;
use crate::model::spec::Stream;
use crate::model::state::State;
use crate::model::target::{Action, Target};

const PAGE: usize = 200;
const OUTPUT_BYTES: u64 = 128 << 10;

#[derive(Clone, PartialEq)]
pub enum View {
    Jobs { finished_too: bool },
    Nodes { troubled_only: bool },
    Actors,
    Job { id: JobId, only: Option<State> },
    Node(String),
    Output { job: JobId, index: u32, stream: Stream },
}

#[derive(Clone, PartialEq)]
pub struct Wanted {
    pub view: View,
    pub search: String,
    /// Where the page before ends.
    pub after: Option<String>,
}

pub enum Content {
    Jobs(Vec<JobView>),
    Nodes(Vec<NodeView>),
    Actors,
    Job(Box<(JobDetail, Why)>, Vec<TaskView>),
    Node(Box<NodeDetail>),
    Output(String),
}

pub struct Fetched {
    pub status: StatusView,
    pub history: History,
    /// Or why the caller cannot see it.
    pub content: Result<Content, String>,
    /// Where this page ends, if another follows.
    pub next: Option<String>,
}

pub async fn fetch(client: &mut Client, wanted: &Wanted) -> Result<Fetched, ClientError> {
    let status = *client.ask(&Request::Status, pick!(Status)).await?;
    let history = client.ask(&Request::History(Span::Minutes), pick!(History)).await?;
    let (content, next) = match content(client, wanted).await {
        Ok((content, next)) => (Ok(content), next),
        Err(ClientError::Refused(_, cause)) => (Err(cause), None),
        Err(error) => return Err(error),
    };
    Ok(Fetched { status, history, content, next })
}

async fn content(
    client: &mut Client,
    Wanted { view, search, after }: &Wanted,
) -> Result<(Content, Option<String>), ClientError> {
    let number = after.as_ref().and_then(|after| after.parse::<u64>().ok());
    let text = |cursor: Option<u64>| cursor.map(|cursor| cursor.to_string());
    Ok(match view.clone() {
        View::Jobs { finished_too } => {
            let (search, after) = (Some(search.clone()).filter(|text| !text.is_empty()), number.map(JobId));
            let query = JobQuery {
                finished_too,
                newest_first: finished_too,
                search,
                after,
                limit: PAGE,
                ..JobQuery::default()
            };
            let page = client.full_job_page(&query).await?;
            (Content::Jobs(page.items), text(page.cursor))
        }
        View::Nodes { troubled_only } => {
            let states =
                NodeState::ALL.iter().copied().filter(|state| troubled_only && *state != NodeState::Up).collect();
            let query =
                NodeQuery { states, search: search.clone(), after: after.clone().unwrap_or_default(), limit: PAGE + 1 };
            let mut nodes = client.ask(&Request::NodePage(query), pick!(Nodes)).await?;
            let next = (nodes.len() > PAGE).then(|| nodes[PAGE - 1].name.clone());
            nodes.truncate(PAGE);
            (Content::Nodes(nodes), next)
        }
        View::Actors => (Content::Actors, None),
        View::Job { id, only } => {
            let (job, why) =
                (client.job_detail(id.into()).await?, client.ask(&Request::Why(id.into()), pick!(Why)).await?);
            let (states, after) = (Vec::from_iter(only), number.map(|index| index as u32));
            let page =
                client.page(&Request::TaskPage { target: id.into(), states, after, limit: PAGE }, pick!(Tasks)).await?;
            (Content::Job(Box::new((job, *why)), page.items), text(page.cursor))
        }
        View::Node(name) => (Content::Node(Box::new(client.node_detail(&name).await?)), None),
        View::Output { job, index, stream } => {
            let target = Target { tasks: index.to_string().parse().ok(), ..job.into() };
            let query = LogQuery {
                target,
                stream,
                states: Vec::new(),
                attempt: None,
                tail: None,
                tail_bytes: Some(OUTPUT_BYTES),
            };
            let chunks = client.page(&Request::Logs(query), pick!(Output)).await?.items;
            (
                Content::Output(
                    String::from_utf8_lossy(&chunks.into_iter().flat_map(|chunk| chunk.data).collect::<Vec<_>>())
                        .into(),
                ),
                None,
            )
        }
    })
}

/// Says what came of it.
pub async fn act(mut client: Client, action: Action, job: JobId) -> String {
    let selector = Target::from(job).into();
    let (verb, done) = match action {
        Action::Retry => {
            ("queued again", client.ask(&Request::Retry(selector, Box::default()), pick!(Controlled)).await)
        }
        _ => ("cancelled", client.control(action, selector).await),
    };
    match done {
        Ok(done) => done.refusal.unwrap_or(format!("job {job}: {verb} {}", plural(done.tasks, "task"))),
        Err(error) => error.to_string(),
    }
}
