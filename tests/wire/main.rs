//! Holds every message that crosses a socket, or lies in Raft's log, to the bytes that earlier versions sent.
//!
//! `stored/` has a file for each conversation and version. A line is a message's type, its bytes, and what they mean as JSON.
//!
//! - After adding a variant or a named field, run `ADD_MESSAGES=1 cargo test --test wire`, and commit the new lines.
//! - After renaming something in Rust alone, rename it in the lines' JSON. Their bytes never change.
//! - Any other failure is a change that would cut older peers off. Undo it, or raise the version in
//!   `messages/wire/version.rs`, delete the old file, and add the messages as above. A file whose version has not been
//!   released may be deleted without raising it.

mod growth;
mod sampler;

use std::collections::BTreeSet;
use std::io::Write;
use std::path::PathBuf;

use dunlin::messages::wire::version::Conversation;
use dunlin::messages::wire::{client, codec, hello, helper, node, raft, runner, tunnel};
use dunlin::model::limits::FRAME_BYTES;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Enough for random choices to reach each variant of each nested enum.
const SAMPLES: u64 = 4000;

#[test]
fn hello() {
    StoredMessages::in_file(format!("hello-{}", codec::PROTOCOL)).check::<hello::Hello>("Hello", Growth::Skipped);
}

#[test]
fn client() {
    let mut stored = StoredMessages::of(Conversation::Client);
    stored.check::<client::Request>("Request", Growth::Refused);
    stored.check::<client::Reply>("Reply", Growth::Skipped);
    stored.check::<Option<helper::ResultHeader>>("ResultHeader", Growth::Refused);
    stored.check::<tunnel::TunnelFrame>("TunnelFrame", Growth::Refused);
    stored.check::<tunnel::ToStep>("ToStep", Growth::Refused);
    stored.check::<tunnel::FromStep>("FromStep", Growth::Refused);
}

#[test]
fn node() {
    let mut stored = StoredMessages::of(Conversation::Node);
    stored.check::<node::ToAgent>("ToAgent", Growth::Refused);
    stored.check::<node::FromAgent>("FromAgent", Growth::Skipped);
    stored.check::<helper::HomeHelperRequest>("HomeHelperRequest", Growth::Skipped);
}

#[test]
fn runner() {
    let mut stored = StoredMessages::of(Conversation::Runner);
    stored.check::<runner::ToRunner>("ToRunner", Growth::Refused);
    stored.check::<runner::FromRunner>("FromRunner", Growth::Skipped);
    stored.check::<helper::TaskHelperRequest>("TaskHelperRequest", Growth::Refused);
}

#[test]
fn raft() {
    let mut stored = StoredMessages::of(Conversation::Raft);
    stored.check::<raft::Record>("Record", Growth::Skipped);
    stored.check::<raft::Call>("Call", Growth::Refused);
    stored.check::<openraft::raft::StreamAppendResult<raft::Servers>>("StreamAppendResult", Growth::Refused);
    stored.check::<openraft::raft::VoteResponse<raft::Servers>>("VoteResponse", Growth::Refused);
    stored.check::<openraft::raft::SnapshotResponse<raft::Servers>>("SnapshotResponse", Growth::Refused);
    stored.check::<openraft::raft::TransferLeaderResponse<raft::Servers>>("TransferLeaderResponse", Growth::Refused);
    stored.check::<raft::Progress>("Progress", Growth::Refused);
    stored.check::<raft::Inventory>("Inventory", Growth::Refused);
    stored.check::<raft::Decision>("Decision", Growth::Refused);
}

/// What an older reader does with a field that is new to it.
#[derive(Clone, Copy, PartialEq)]
enum Growth {
    /// So a message that uses nothing new must still be sent as the same bytes.
    Refused,
    /// In at least some of the message's records.
    Skipped,
}

struct StoredMessages {
    path: PathBuf,
    text: String,
    /// Each field and variant that a line has shown so far, as the name around it and its own.
    covered: BTreeSet<(String, String)>,
}

impl StoredMessages {
    fn of(conversation: Conversation) -> Self {
        Self::in_file(format!("{}-{}", conversation.name(), conversation.version()))
    }

    fn in_file(name: String) -> Self {
        let path = PathBuf::from(format!("{}/tests/wire/stored/{name}.txt", env!("CARGO_MANIFEST_DIR")));
        Self { text: std::fs::read_to_string(&path).unwrap_or_default(), path, covered: BTreeSet::new() }
    }

    fn check<T: Serialize + DeserializeOwned>(&mut self, name: &str, growth: Growth) {
        for (line, number) in self.text.lines().zip(1..) {
            let Some((hex, json)) = line.strip_prefix(&format!("{name} ")).and_then(|rest| rest.split_once(' ')) else {
                continue;
            };
            let place = format!("{}:{number}", self.path.display());
            let (bytes, meant): (_, Value) = (from_hex(hex), serde_json::from_str(json).unwrap());
            let message: T = decode(&bytes).unwrap_or_else(|error| panic!("{place} can no longer be read: {error}"));
            let read = serde_json::to_value(&message).unwrap();
            assert!(includes(&read, &meant), "{place} meant\n{meant}\nand is now read as\n{read}");
            let is_sent_alike = codec::encode(&message).unwrap() == bytes;
            assert!(is_sent_alike || growth == Growth::Skipped, "{place} is now sent as other bytes");
            cover(&mut self.covered, name, &meant);
        }
        for seed in 0..SAMPLES {
            let message: T = sampler::full(seed);
            let json = serde_json::to_value(&message).unwrap();
            if cover(&mut self.covered, name, &json) {
                assert!(std::env::var_os("ADD_MESSAGES").is_some(), "no stored message is like this {name}: {json}");
                let mut file = std::fs::File::options().create(true).append(true).open(&self.path).unwrap();
                writeln!(file, "{name} {} {json}", to_hex(&codec::encode(&message).unwrap())).unwrap();
            }
            // A field that is left out while it is empty would shift its neighbours in a record that goes by position.
            let bytes = codec::encode(&sampler::sparse::<T>(seed)).unwrap();
            assert!(codec::encode(&decode::<T>(&bytes).unwrap()).unwrap() == bytes, "{name}, seed {seed}");
        }
    }
}

/// As a frame, so that bytes which are left over are an error.
fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, codec::CodecError> {
    let frame = [&(bytes.len() as u32).to_be_bytes(), bytes].concat();
    codec::take_frame(&mut frame[..].into(), FRAME_BYTES).map(Option::unwrap)
}

/// Whether `now` says all that `then` did. It may have further fields.
fn includes(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            then.iter().all(|(name, then)| now.get(name).is_some_and(|now| includes(now, then)))
        }
        (Value::Array(now), Value::Array(then)) => {
            now.len() == then.len() && now.iter().zip(then).all(|(now, then)| includes(now, then))
        }
        _ => now == then,
    }
}

/// Returns whether `value` has a field or a variant that was not covered before. Made-up data begins with a digit.
fn cover(covered: &mut BTreeSet<(String, String)>, around: &str, value: &Value) -> bool {
    let is_name = |text: &str| text.starts_with(char::is_alphabetic);
    let mut is_new = false;
    match value {
        Value::String(variant) if is_name(variant) => is_new |= covered.insert((around.into(), variant.clone())),
        Value::Array(items) => items.iter().for_each(|item| is_new |= cover(covered, around, item)),
        Value::Object(fields) => {
            for (name, field) in fields {
                is_new |= is_name(name) && covered.insert((around.into(), name.clone()));
                is_new |= cover(covered, if is_name(name) { name } else { around }, field);
            }
        }
        _ => {}
    }
    is_new
}

fn to_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn from_hex(text: &str) -> Vec<u8> {
    (0..text.len()).step_by(2).map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap()).collect()
}
