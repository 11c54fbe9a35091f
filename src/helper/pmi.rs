//! One node's part of PMI-1, the line protocol through which the ranks of MPICH and related libraries find each other.

use std::collections::HashMap;

use crate::messages::wire::tunnel::Ranks;

/// A request is no longer than this.
pub const LINE_BYTES: u64 = 4096;
/// The most bytes that a node's ranks may put between two barriers.
const MOST_FRESH_BYTES: usize = 8 << 20;

pub struct Pmi {
    ranks: Ranks,
    entries: HashMap<String, String>,
    /// The entries that this node's ranks have put since the last barrier.
    fresh: Vec<(String, String)>,
    fresh_bytes: usize,
    at_barrier: u32,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Response {
    Answer(String),
    Initialised(String),
    Finalised(String),
    /// A rank has reached the barrier. Once all of the node's ranks have, this carries their fresh entries.
    Barrier(Option<Vec<(String, String)>>),
    Abort(i32),
    /// There is nothing to answer yet, because the line is part of a longer request.
    None,
}

pub const BARRIER_OUT: &str = "cmd=barrier_out rc=0";

impl Pmi {
    pub fn new(ranks: Ranks) -> Self {
        let entries = [("PMI_process_mapping".into(), ranks.mapping.clone())].into();
        Self { ranks, entries, fresh: Vec::new(), fresh_bytes: 0, at_barrier: 0 }
    }

    pub fn respond(&mut self, line: &str) -> Response {
        // A value comes last, and may have spaces.
        let (fields, value) = line.split_once(" value=").unwrap_or((line, ""));
        let field = |name: &str| fields.split_whitespace().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        let key = field("key").unwrap_or_default();
        Response::Answer(match field("cmd") {
            Some("init") => {
                let rc = if field("pmi_version") == Some("1") { 0 } else { -1 };
                return Response::Initialised(format!("cmd=response_to_init pmi_version=1 pmi_subversion=1 rc={rc}"));
            }
            Some("get_maxes") => "cmd=maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024".into(),
            Some("get_appnum") => "cmd=appnum rc=0 appnum=0".into(),
            Some("get_universe_size") => format!("cmd=universe_size rc=0 size={}", self.ranks.total),
            Some("get_my_kvsname") => format!("cmd=my_kvsname rc=0 kvsname={}", self.ranks.space),
            Some("put") if self.fresh_bytes > MOST_FRESH_BYTES => "cmd=put_result rc=-1 msg=too_many_entries".into(),
            Some("put") => {
                self.entries.insert(key.into(), value.into());
                self.fresh.push((key.into(), value.into()));
                self.fresh_bytes += line.len();
                "cmd=put_result rc=0 msg=success".into()
            }
            Some("get") => match self.entries.get(key) {
                Some(value) => format!("cmd=get_result rc=0 msg=success value={value}"),
                None => "cmd=get_result rc=-1 msg=key_not_found value=unknown".into(),
            },
            Some("barrier_in") => {
                self.at_barrier += 1;
                return Response::Barrier(
                    (self.at_barrier == self.ranks.count).then(|| std::mem::take(&mut self.fresh)),
                );
            }
            Some("finalize") => return Response::Finalised("cmd=finalize_ack rc=0".into()),
            Some("abort") => return Response::Abort(field("exitcode").and_then(|code| code.parse().ok()).unwrap_or(1)),
            Some(other) => format!("cmd={}_result rc=-1 msg=not_supported", other.trim_end_matches("_name")),
            None if line.trim() == "endcmd" => "cmd=spawn_result rc=-1".into(),
            None => return Response::None,
        })
    }

    /// Ends a barrier with the entries of all nodes. Each rank must then be sent [`BARRIER_OUT`].
    pub fn release(&mut self, entries: Vec<(String, String)>) {
        self.entries.extend(entries);
        (self.at_barrier, self.fresh_bytes) = (0, 0);
    }
}
