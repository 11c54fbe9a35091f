//! A Session: one client's connection. It takes one request at a time, and a slow client delays only itself.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;

use super::mailbox::{Behaviour, Mailbox, This};
use crate::messages::session::ToSession;
use crate::messages::supervisor::ClientArrival;
use crate::server::cluster::Cluster;
use crate::server::requests::Exchange;

pub struct Session;

impl Session {
    pub fn start(cluster: Arc<Cluster>, ClientArrival { caller, peer, connection, place }: ClientArrival) {
        let (mailbox, unstarted) =
            Mailbox::new(format!("{}, {peer}", caller.person.name), cluster.session_meter.clone());
        unstarted.start(Self);
        mailbox.send_when(Exchange::new(cluster, connection, caller, place).next_request().map(ToSession::from));
    }
}

impl Behaviour for Session {
    type Message = ToSession;

    fn handle(&mut self, message: ToSession, this: &mut This<Self>) {
        match message {
            ToSession::Request(exchange, request) => {
                let serving = AssertUnwindSafe(exchange.answer(request)).catch_unwind();
                this.mailbox.send_when(serving.map(|next| next.map_or(ToSession::Panicked, ToSession::from)));
            }
            ToSession::Closed => this.stop(),
            // Passed on so that it is counted like a panic in a handler.
            ToSession::Panicked => std::panic::resume_unwind(Box::new(())),
        }
    }

    fn recover(&mut self, this: &mut This<Self>) {
        this.stop();
    }
}
