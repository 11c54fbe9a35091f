//! A Session's mailbox. Only the Session itself sends to it.

use super::wire::client::Request;
use crate::server::requests::{Exchange, NextRequest};

pub enum ToSession {
    Request(Box<Exchange>, Request),
    Closed,
    Panicked,
}

impl From<NextRequest> for ToSession {
    fn from(next: NextRequest) -> Self {
        next.map_or(Self::Closed, |(exchange, request)| Self::Request(exchange, request))
    }
}
