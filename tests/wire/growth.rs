//! What this version does with the messages of a newer one.
//!
//! A newer field is imitated by changing the name of an optional one in the bytes, which keeps their length.

use std::sync::Arc;

use dunlin::messages::views::TaskView;
use dunlin::messages::wire::client::{JobFilter, Reply, Request};
use dunlin::messages::wire::hello::{Hello, Join, Role};
use dunlin::messages::wire::node::ToAgent;
use dunlin::messages::wire::runner::ToRunner;
use dunlin::messages::wire::{codec, raft};
use dunlin::model::outcome::{Outcome, Reason};
use dunlin::model::spec::{JobDefinition, JobSpec};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{decode, sampler};

/// Reads the message with `name` in capitals.
fn with_newer<T: Serialize + DeserializeOwned>(name: &str, message: &T) -> Result<T, String> {
    let mut bytes = codec::encode(message).unwrap();
    let at = bytes.windows(name.len()).position(|window| window == name.as_bytes()).unwrap();
    bytes[at..][..name.len()].make_ascii_uppercase();
    decode(&bytes).map_err(|error| error.to_string())
}

fn assert_refused<T: Serialize + DeserializeOwned>(name: &str, message: &T) {
    let error = with_newer(name, message).err().expect("it is refused");
    assert!(error.contains(&name.to_uppercase()) && error.contains("upgrade"), "{error}");
}

#[test]
fn a_job_with_a_newer_field_is_refused_by_a_server_a_node_and_a_follower() {
    let job: Arc<JobDefinition> = sampler::full(0);
    let submit = Request::Submit { submission: Box::new(job.spec.clone().into()), nonce: 0, repeated: false };
    let changes = vec![dunlin::messages::batch::Change::Revised(job.clone())];
    let record = raft::Record::Batch(dunlin::messages::batch::Batch { changes, ..sampler::sparse(0) });
    // One field of the spec itself, and one of a record within it.
    for field in ["max_failures", "own_results"] {
        assert_refused(field, &submit);
        assert_refused(field, &ToAgent::Define(job.clone()));
        assert_refused(field, &record);
    }
}

#[test]
fn a_request_with_a_newer_filter_is_refused() {
    assert_refused("finished_since", &Request::Jobs(sampler::full::<JobFilter>(0)));
}

#[test]
fn a_client_skips_what_is_newer_in_a_reply() {
    let spec: JobSpec = sampler::full(0);
    let reply = Reply::Job(sampler::full(0), Box::new(spec.clone()), None);
    let Ok(Reply::Job(_, read, _)) = with_newer("max_failures", &reply) else { panic!("it is read") };
    assert_eq!(*read, JobSpec { max_failures: None, ..spec.clone() });
    // The reply has not made this thread lenient.
    assert_refused("max_failures", &spec);

    let task = TaskView { reason: Some(Reason::Evicted), ..sampler::full(0) };
    let Ok(Reply::Tasks(read)) = with_newer("peak_mem", &Reply::Tasks(vec![task.clone()])) else {
        panic!("it is read")
    };
    assert_eq!((read[0].reason, read[0].peak_mem, read[0].index), (task.reason, None, task.index));
    let mut bytes = codec::encode(&Reply::Tasks(vec![task])).unwrap();
    let at = bytes.windows(7).position(|window| window == b"evicted").unwrap();
    bytes[at] = b'x';
    assert!(matches!(decode(&bytes), Ok(Reply::Tasks(read)) if read[0].reason.is_none()));
}

#[test]
fn a_server_skips_what_is_newer_in_a_nodes_spec_and_in_an_outcome() {
    let join: Box<Join> = sampler::full(0);
    let hello = Hello { secret: None, role: Role::Node(join.clone()) };
    let Role::Node(read) = with_newer("expires_at", &hello).unwrap().role else { panic!("it is a node") };
    assert_eq!((read.spec.expires_at, read.spec.features), (None, join.spec.features));
    let outcome: Outcome = sampler::full(0);
    assert_eq!(with_newer("signal", &Outcome { reason: None, ..outcome.clone() }).unwrap().usage, outcome.usage);
}

#[test]
fn a_runner_refuses_an_agent_of_another_version() {
    let mut bytes = codec::encode(&ToRunner::Setup(sampler::full(0))).unwrap();
    bytes[1] = 99;
    assert!(decode::<ToRunner>(&bytes).unwrap_err().to_string().contains("version 99 of the runner protocol"));
}

#[test]
fn a_deeply_nested_unknown_field_does_not_overflow_the_stack() {
    // A map whose one field holds a list within a list, and so on.
    let record = [&[0x81, 0xa1, b'x'][..], &[0x91; 100_000], &[0]].concat();
    let bytes = codec::encode(&serde_bytes::Bytes::new(&record)).unwrap();
    assert!(decode::<Outcome>(&bytes).unwrap_err().to_string().contains("missing field"));
    assert!(decode::<JobSpec>(&bytes).unwrap_err().to_string().contains("unknown field `x`"));
}
