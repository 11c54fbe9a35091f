//! Fills a queue through the client library. This is set-up, and too slow by command line for 100,000 jobs.

use dunlin::client::Client;
use dunlin::messages::wire::client::{Reply, Request, Submission};
use dunlin::messages::wire::hello::TokenKind;
use dunlin::model::resources::Resources;
use dunlin::model::spec::JobSpec;
use dunlin::net::endpoint::Endpoint;
use dunlin::net::folder::Folder;
use dunlin::net::token::Token;
use futures_util::future::join_all;
use tokio::sync::OnceCell;

use crate::cluster::Cluster;

const CLIENTS: usize = 64;

/// Submits `count` jobs of /bin/true. `describe` gives each one's array and resources.
pub fn submit(cluster: &Cluster, count: usize, hold: bool, describe: impl Fn(usize) -> (&'static str, Resources)) {
    let client = async |first| {
        let mut client = Client::new(Endpoint::Folder(Folder(cluster.path("cluster"))));
        for (array, resources) in (first..count).step_by(CLIENTS).map(&describe) {
            let spec = JobSpec { array: array.parse().expect("an array"), resources, ..JobSpec::command("/bin/true") };
            let submission = Submission { hold, ..spec.into() };
            client.submit(submission).await.expect("the job is accepted");
        }
    };
    side_by_side(client);
}

/// Each user submits this job `each` times, with a token.
pub fn submit_as_users(cluster: &Cluster, users: usize, each: usize, spec: &JobSpec) {
    let owner = || Client::new(Endpoint::Folder(Folder(cluster.path("cluster"))));
    for user in 0..users {
        let request = Request::Token { kind: TokenKind::Client, user: Some(format!("user{user}")), tasks_only: false };
        let token = OnceCell::new();
        let clients = CLIENTS.min(each.div_ceil(12));
        side_by_side(async |number| {
            let make = async || {
                let text =
                    owner().ask(&request, |reply| if let Reply::Token(text) = reply { Some(text) } else { None }).await;
                text.expect("a token").parse::<Token>().expect("a whole one")
            };
            let mut client = Client::new(Endpoint::Token(token.get_or_init(make).await.clone()));
            for _ in (number..each).step_by(clients).filter(|_| number < clients) {
                let submission = Submission::from(spec.clone());
                client.submit(submission).await.expect("the job is accepted");
            }
        });
    }
}

fn side_by_side(client: impl AsyncFn(usize)) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
    runtime.block_on(join_all((0..CLIENTS).map(|number| client(number))));
}
