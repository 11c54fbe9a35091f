//! HTTP: the API, the metrics and the dashboard, on threads of their own.
//!
//! It has no rights of its own. Each caller gets a client of the server's socket, for which only their credential speaks.

mod call;
mod changes;
mod cluster;
mod dashboard;
mod fields;
mod jobs;
mod nodes;
mod openapi;
mod router;
mod strangers;
mod streams;
mod submit;
mod tls;

use std::net::TcpListener;
use std::path::PathBuf;

use actix_web::middleware::DefaultHeaders;
use actix_web::{App, HttpServer, web};

use self::call::{Kept, Shared};
use self::router::Router;
use self::strangers::Stranger;
use crate::messages::monitoring::HttpSite;
use crate::model::limits::STALL_TIME;
use crate::net::folder::Folder;
use crate::server::greetings::Greetings;
use crate::server::http::HttpHandles;

/// So that one large request holds up only some of the others.
const WORKERS: usize = 2;
const KEEP_ALIVE: std::time::Duration = std::time::Duration::from_secs(60);
/// Short, since a connection cannot be made to give way before its handshake is over.
const HANDSHAKE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(1);
const HEADERS: [(&str, &str); 5] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
    ("cache-control", "no-store"),
];

pub struct Settings {
    pub folder: Folder,
    /// By which this host is reached, the best first.
    pub names: Vec<String>,
    /// A certificate and its key.
    pub pem_files: Option<(PathBuf, PathBuf)>,
}

fn router() -> Router {
    let mut router = Router::default();
    [jobs::route, submit::route, changes::route, streams::route, nodes::route, cluster::route]
        .iter()
        .for_each(|route| route(&mut router));
    router
}

pub fn start(handles: HttpHandles, listener: TcpListener, settings: Settings) -> anyhow::Result<HttpSite> {
    let address = listener.local_addr()?;
    let is_loopback = address.ip().is_loopback();
    let tls = (!is_loopback || settings.pem_files.is_some()).then(|| tls::load(&settings)).transpose()?;
    // Each connection inherits this, and is closed by the kernel when its reader has taken nothing for so long.
    rustix::net::sockopt::set_tcp_user_timeout(&listener, STALL_TIME.as_millis() as u32)?;
    let connections = handles.most_connections;
    let shared = web::Data::new(Shared::new(handles, settings.folder, address.port(), tls.is_some(), connections));
    let server = HttpServer::new(move || {
        let headers = HEADERS.into_iter().fold(DefaultHeaders::new(), DefaultHeaders::add);
        App::new()
            .app_data(shared.clone())
            .wrap(headers)
            .configure(dashboard::mount)
            .configure(|app| router().mount(app))
    });
    let greetings = Greetings::new(connections / 4);
    let server = server
        .workers(WORKERS)
        .max_connections(connections.div_ceil(WORKERS))
        .keep_alive(KEEP_ALIVE)
        .tls_handshake_timeout(HANDSHAKE_TIMEOUT)
        .tcp_nodelay(true)
        .h1_allow_half_closed(false)
        .on_connect(move |connection, data| {
            data.insert(Kept::default());
            Stranger::meet(&greetings, connection).map(|stranger| data.insert(stranger));
        })
        .disable_signals();
    let (scheme, server, fingerprint) = match tls {
        Some((config, fingerprint)) => ("https", server.listen_rustls_0_23(listener, config)?, fingerprint),
        None => ("http", server.listen(listener)?, None),
    };
    actix_rt::spawn(server.run());
    let host = &settings.names[0];
    let url = format!(
        "{scheme}://{}:{}",
        if host.contains(':') { format!("[{host}]") } else { host.clone() },
        address.port()
    );
    tracing::info!(url, "serving HTTP");
    Ok(HttpSite { url, is_loopback, fingerprint })
}
