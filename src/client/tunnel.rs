//! One end of a tunnel through the server. No message is lost or repeated when the server restarts.

use std::collections::VecDeque;
use std::io;
use std::marker::PhantomData;

use bytes::BytesMut;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;
use tokio::sync::mpsc;

use super::{Client, ClientError};
use crate::messages::wire::client::Request;
use crate::messages::wire::codec;
use crate::messages::wire::tunnel::{AttachRequest, Rendezvous, TunnelFrame};
use crate::model::limits::FRAME_BYTES;
use crate::net::connection::{Connection, Duplex};
use crate::net::endpoint::Endpoint;

/// How much may be on its way before `has_room` says no.
const WINDOW: usize = 1 << 20;

fn charge(message: &[u8]) -> usize {
    message.len() + 256
}

pub enum Heard<T> {
    Message(T),
    /// Only that `has_room` may have changed.
    Progress,
}

enum Event {
    TunnelFrame(io::Result<TunnelFrame>),
    Met(Result<Box<Connection>, ClientError>),
}

/// It must be listened to all along, also by an end that only sends. Dropping it closes it.
pub struct Tunnel<In, Out> {
    endpoint: Endpoint,
    rendezvous: Rendezvous,
    /// How often to try for a cluster that cannot be reached.
    tries: u32,
    link: Option<Duplex<TunnelFrame>>,
    /// The other end has said where to go on.
    resumed: bool,
    events: (mpsc::UnboundedSender<Event>, mpsc::UnboundedReceiver<Event>),
    /// What the other end is not known to have taken, and how many messages came before.
    kept: VecDeque<ByteBuf>,
    kept_bytes: usize,
    confirmed: u64,
    taken: u64,
    untold_bytes: usize,
    messages: PhantomData<(In, Out)>,
}

async fn meet(endpoint: Endpoint, request: Request, tries: u32) -> Result<Connection, ClientError> {
    Client::new(endpoint).persist(tries, async |client| client.begin(&request).await).await
}

impl<In: DeserializeOwned, Out: Serialize> Tunnel<In, Out> {
    /// Returns once the other end is there.
    pub async fn open(
        endpoint: Endpoint,
        rendezvous: Rendezvous,
        attach_request: Option<AttachRequest>,
        tries: u32,
    ) -> Result<Self, ClientError> {
        let connection = meet(endpoint.clone(), Request::Meet(rendezvous, attach_request), tries).await?;
        let mut tunnel = Self {
            endpoint,
            rendezvous,
            tries,
            link: None,
            resumed: false,
            events: mpsc::unbounded_channel(),
            kept: VecDeque::new(),
            kept_bytes: 0,
            confirmed: 0,
            taken: 0,
            untold_bytes: 0,
            messages: PhantomData,
        };
        tunnel.link_up(connection);
        Ok(tunnel)
    }

    fn link_up(&mut self, connection: Connection) {
        let events = self.events.0.clone();
        let link = connection.into_duplex(move |frame| drop(events.send(Event::TunnelFrame(frame))));
        link.send(TunnelFrame::Resume(self.taken));
        self.link = Some(link);
    }

    pub fn has_room(&self) -> bool {
        self.kept_bytes < WINDOW
    }

    pub fn send(&mut self, message: &Out) {
        let mut frame = ByteBuf::new();
        codec::put_frame(&mut frame, message).expect("a step's messages are far below the limit of a frame");
        self.link.iter().filter(|_| self.resumed).for_each(|link| link.send(TunnelFrame::Message(frame.clone())));
        self.kept_bytes += charge(&frame);
        self.kept.push_back(frame);
    }

    fn confirm(&mut self, count: u64) {
        while self.confirmed < count
            && let Some(message) = self.kept.pop_front()
        {
            (self.confirmed, self.kept_bytes) = (self.confirmed + 1, self.kept_bytes - charge(&message));
        }
    }

    /// Safe to cancel. An error is final.
    pub async fn next(&mut self) -> Result<Heard<In>, ClientError> {
        match self.events.1.recv().await.expect("the tunnel has a sender of its own") {
            Event::TunnelFrame(Ok(TunnelFrame::Message(frame))) => {
                (self.taken, self.untold_bytes) = (self.taken + 1, self.untold_bytes + charge(&frame));
                if let Some(link) = self.link.as_ref().filter(|_| self.untold_bytes >= WINDOW / 4) {
                    link.send(TunnelFrame::Taken(self.taken));
                    self.untold_bytes = 0;
                }
                let message = codec::take_frame(&mut BytesMut::from(&frame[..]), FRAME_BYTES).ok().flatten();
                return message.map(Heard::Message).ok_or(ClientError::invalid("the other end makes no sense"));
            }
            Event::TunnelFrame(Ok(TunnelFrame::Taken(count))) => self.confirm(count),
            Event::TunnelFrame(Ok(TunnelFrame::Resume(count))) => {
                self.confirm(count);
                self.resumed = true;
                self.link
                    .iter()
                    .for_each(|link| self.kept.iter().for_each(|frame| link.send(TunnelFrame::Message(frame.clone()))));
            }
            Event::TunnelFrame(Ok(TunnelFrame::Gone)) => return Err(ClientError::invalid("the other end has gone")),
            Event::TunnelFrame(Err(_)) => {
                (self.link, self.resumed) = (None, false);
                let meeting = meet(self.endpoint.clone(), Request::Meet(self.rendezvous, None), self.tries);
                let events = self.events.0.clone();
                tokio::task::spawn_local(async move { events.send(Event::Met(meeting.await.map(Box::new))).ok() });
            }
            Event::Met(connection) => self.link_up(*connection?),
        }
        Ok(Heard::Progress)
    }

    /// Keeps what has been sent going until the other end closes.
    pub async fn linger(mut self) {
        while self.next().await.is_ok() {}
    }
}
