//! What the HTTP server gets of the rest. All else it asks through the server's socket, as any client does.

use std::sync::Arc;
use std::time::Duration;

use super::disk_space::DiskSpace;
use super::logins::Logins;
use crate::actors::meter::Meter;

/// An actor that has made no progress for this long counts as stuck.
pub const STUCK_AFTER: Duration = Duration::from_secs(2);

pub struct HttpHandles {
    /// How many connections it may have open at once.
    pub most_connections: usize,
    pub logins: Arc<Logins>,
    pub meters: Vec<Arc<Meter>>,
    pub space: Arc<DiskSpace>,
}

impl HttpHandles {
    /// Whether no actor is stuck, and the disk has room for new work.
    pub async fn is_serving(&self) -> bool {
        let is_stuck =
            self.meters.iter().filter_map(|meter| meter.standstill()).any(|(_, length)| length >= STUCK_AFTER);
        !is_stuck && self.space.read().await.shortage.is_none()
    }
}
