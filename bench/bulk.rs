//! Fills a queue through the client library. This is set-up, and too slow by command line for 100,000 jobs.

use dunlin::client::Client;
use dunlin::messages::client::Submission;
use dunlin::model::resources::Resources;
use dunlin::model::spec::{Environment, JobSpec};
use dunlin::net::endpoint::Endpoint;
use dunlin::net::folder::Folder;
use futures_util::future::join_all;

use crate::cluster::Cluster;

const CLIENTS: usize = 64;

/// Submits `count` jobs of /bin/true. `describe` gives each one's array and resources.
pub fn submit(cluster: &Cluster, count: usize, hold: bool, describe: impl Fn(usize) -> (&'static str, Resources)) {
    let client = async |first| {
        let mut client = Client::new(Endpoint::Folder(Folder(cluster.path("cluster"))));
        for (array, resources) in (first..count).step_by(CLIENTS).map(&describe) {
            let spec = JobSpec { array: array.parse().expect("an array"), resources, ..JobSpec::command("/bin/true") };
            let submission = Submission { spec, environment: Environment::default(), hold, key: None };
            client.submit(submission).await.expect("the job is accepted");
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
    runtime.block_on(join_all((0..CLIENTS).map(client)));
}
