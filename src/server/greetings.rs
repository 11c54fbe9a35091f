//! The connections of one listener that have yet to say who is calling.
//!
//! Their number is bounded, since each takes a descriptor. When all places are taken, the caller who has the most of them
//! loses their oldest connection. So silent connections keep nobody out, while a crowd of nodes that all join at once only waits.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv6Addr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use crate::model::locked;

/// How long a connection may keep a place that another needs: while it says nothing, and while its TLS handshake lasts.
const PATIENCE_WHILE_SILENT: Duration = Duration::from_millis(100);
const PATIENCE_IN_HANDSHAKE: Duration = Duration::from_millis(500);
/// The time for either stage, for a caller who has no more than a quarter of the places.
const PATIENCE_WITHIN_SHARE: Duration = Duration::from_secs(2);

/// All that is known of a caller before their hello.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Source {
    User(u32),
    Host(IpAddr),
}

impl From<IpAddr> for Source {
    /// IPv6 addresses count by their /64 network, since one host can have all of it.
    fn from(address: IpAddr) -> Self {
        Self::Host(match address.to_canonical() {
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
            address => address,
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Silent,
    InHandshake,
    /// The hello has come, and it is the server that takes time. Such a connection keeps its place.
    Heard,
}

struct Pending {
    since: Instant,
    stage: Stage,
    evict: oneshot::Sender<()>,
}

#[derive(Default)]
struct State {
    /// The connections of each source, by the order of their arrival.
    by_source: HashMap<Source, BTreeMap<u64, Pending>>,
    count: usize,
    arrivals: u64,
}

pub struct Greetings {
    places: usize,
    state: Mutex<State>,
    freed: Notify,
}

/// Holds a place until it is dropped.
pub struct Greeting {
    greetings: Arc<Greetings>,
    source: Source,
    number: u64,
}

impl State {
    fn remove(&mut self, source: Source, number: u64) -> Option<Pending> {
        let own = self.by_source.get_mut(&source)?;
        let pending = own.remove(&number)?;
        if own.is_empty() {
            self.by_source.remove(&source);
        }
        self.count -= 1;
        Some(pending)
    }
}

impl Greetings {
    pub fn new(places: usize) -> Arc<Self> {
        Arc::new(Self { places, state: Mutex::default(), freed: Notify::new() })
    }

    /// Gives a new connection a place. The receiver gets a message if that connection must be closed.
    pub fn begin(self: &Arc<Self>, source: Source) -> (Greeting, oneshot::Receiver<()>) {
        let ((evict, evicted), mut state) = (oneshot::channel(), locked(&self.state));
        (state.arrivals, state.count) = (state.arrivals + 1, state.count + 1);
        let (number, pending) = (state.arrivals, Pending { since: Instant::now(), stage: Stage::Silent, evict });
        state.by_source.entry(source).or_default().insert(number, pending);
        (Greeting { greetings: self.clone(), source, number }, evicted)
    }

    /// Returns once no more connections are being greeted than there are places.
    pub async fn make_room(&self) {
        while locked(&self.state).count > self.places {
            // A connection whose bytes have arrived gets its turn to read them first.
            tokio::task::yield_now().await;
            if let Some(next_try) = self.evict_one() {
                let _ = tokio::time::timeout_at(next_try, self.freed.notified()).await;
            }
        }
    }

    /// Closes the connection that is most overdue. If none is overdue yet, gives the moment to look again.
    fn evict_one(&self) -> Option<Instant> {
        let (mut state, now) = (locked(&self.state), Instant::now());
        if state.count <= self.places {
            return None;
        }
        let candidates = state.by_source.iter().filter_map(|(source, own)| {
            let (number, oldest) = own.iter().find(|(_, pending)| pending.stage != Stage::Heard)?;
            let patience = match oldest.stage {
                _ if own.len() <= self.places / 4 => PATIENCE_WITHIN_SHARE,
                Stage::Silent => PATIENCE_WHILE_SILENT,
                _ => PATIENCE_IN_HANDSHAKE,
            };
            Some((own.len(), oldest.since + patience, *source, *number))
        });
        match candidates.max_by_key(|(held, due, ..)| (*held, std::cmp::Reverse(*due))) {
            Some((_, due, source, number)) if due <= now => {
                state.remove(source, number).map(|pending| pending.evict.send(()));
                None
            }
            Some((_, due, ..)) => Some(due),
            None => Some(now + PATIENCE_WHILE_SILENT),
        }
    }
}

impl Greeting {
    pub fn reach(&self, stage: Stage) {
        let mut state = locked(&self.greetings.state);
        if let Some(pending) = state.by_source.get_mut(&self.source).and_then(|own| own.get_mut(&self.number)) {
            pending.stage = stage;
        }
    }
}

impl Drop for Greeting {
    fn drop(&mut self) {
        locked(&self.greetings.state).remove(self.source, self.number);
        self.greetings.freed.notify_one();
    }
}
