//! Connections that have shown no good credential yet. They give way to others, as they do on the server's own sockets.

use std::any::Any;
use std::cell::RefCell;
use std::os::fd::AsFd;
use std::sync::Arc;

use actix_tls::accept::rustls_0_23::TlsStream;
use actix_web::HttpRequest;
use rustix::net::{Shutdown, shutdown};
use tokio::net::TcpStream;

use crate::server::greetings::{Greeting, Greetings, Stage};

/// Kept with each connection. It is empty once a request has been let in.
pub struct Stranger(RefCell<Option<Greeting>>);

impl Stranger {
    pub fn meet(greetings: &Arc<Greetings>, connection: &dyn Any) -> Option<Self> {
        let under_tls = || connection.downcast_ref::<TlsStream<TcpStream>>().map(|stream| stream.get_ref().0);
        let stream = connection.downcast_ref::<TcpStream>().or_else(under_tls)?;
        let socket = stream.as_fd().try_clone_to_owned().ok()?;
        let ((greeting, evicted), greetings) =
            (greetings.begin(stream.peer_addr().ok()?.ip().into()), greetings.clone());
        actix_rt::spawn(async move { greetings.make_room().await });
        actix_rt::spawn(async move { evicted.await.map(|()| shutdown(socket, Shutdown::Both)) });
        Some(Self(RefCell::new(Some(greeting))))
    }

    /// The connection keeps its place while its credential is checked, and needs none once that has passed.
    pub async fn vet<T, E>(request: &HttpRequest, check: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        let Some(Self(place)) = request.conn_data::<Self>() else { return check.await };
        let greeting = place.take().inspect(|greeting| greeting.reach(Stage::Heard));
        check.await.inspect_err(|_| *place.borrow_mut() = greeting.inspect(|greeting| greeting.reach(Stage::Silent)))
    }
}
