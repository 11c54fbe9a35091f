//! The ways to a server, and opening a connection along one.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::net::TcpStream;

use super::connection::{Connection, Stream, notice_silence};
use super::folder::Folder;
use super::lock::Holder;
use super::server_list::ServerList;
use super::token::Token;
use super::{identity, unix};
use crate::messages::wire::hello::{Hello, Role, Secret};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Each address of a token gets this head start on the next, unless it fails sooner.
const STAGGER: Duration = Duration::from_millis(200);

#[derive(Debug, Clone)]
pub enum Endpoint {
    Folder(Folder),
    Token(Token),
    ServerList(Arc<ServerList>),
    /// An Agent's socket, as a task sees it.
    Socket(PathBuf),
    /// The server's socket, as its HTTP server uses it for the holder of this secret.
    Web(Folder, Secret),
}

impl Endpoint {
    /// The hello is queued, and leaves with the first flush.
    pub async fn connect(&self, role: Role) -> io::Result<Connection> {
        let (stream, secret) = match self {
            Self::Socket(path) => (Stream::Unix(unix::connect(path).await?), None),
            Self::Web(folder, secret) => (Stream::Unix(unix::connect(&folder.socket()).await?), Some(*secret)),
            Self::Token(token) => (dial(token, matches!(role, Role::Peer(_))).await?, Some(token.secret)),
            Self::ServerList(server_list) => {
                let token = server_list.token();
                (dial(&token, false).await?, Some(token.secret))
            }
            Self::Folder(folder) => match unix::connect(&folder.socket()).await {
                Ok(stream) => (Stream::Unix(stream), None),
                // The folder is shared with the host that the server runs on.
                Err(_) if Holder::recorded(&folder.lock()).is_some_and(|holder| holder.is_elsewhere()) => {
                    let token = Token::read(&folder.owner_token()).map_err(io::Error::other)?;
                    (dial(&token, false).await?, Some(token.secret))
                }
                Err(error) => return Err(error),
            },
        };
        let role = if matches!(self, Self::Web(..)) { Role::Web } else { role };
        let mut connection = Connection::calling(stream, role.conversation());
        connection.queue(&Hello { secret, role })?;
        Ok(connection)
    }
}

impl std::fmt::Display for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Folder(folder) => write!(f, "in {}", folder.0.display()),
            Self::Web(..) => f.write_str("behind this address"),
            Self::Token(token) => write!(f, "at {}", token.addresses.join(" or ")),
            Self::ServerList(server_list) => Self::Token(server_list.token()).fmt(f),
            Self::Socket(path) => write!(f, "through {}", path.display()),
        }
    }
}

pub async fn dial(token: &Token, is_peer: bool) -> io::Result<Stream> {
    let attempt = |address: String| async move {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        if token.fails_over {
            notice_silence(&socket, Duration::from_secs(1), Duration::from_secs(1), 3)?;
        }
        identity::secure(socket, &token.authority, is_peer).await
    };
    let racing = async {
        let (mut untried, mut attempts) = (token.addresses.iter().cloned(), FuturesUnordered::new());
        let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
        loop {
            attempts.extend(untried.next().map(attempt));
            match tokio::time::timeout(STAGGER, attempts.next()).await {
                Ok(Some(Ok(stream))) => return Ok(stream),
                Ok(Some(Err(error))) => failure = error,
                Ok(None) => return Err(failure),
                Err(_) => {}
            }
        }
    };
    Ok(Stream::Tls(Box::new(tokio::time::timeout(CONNECT_TIMEOUT, racing).await??)))
}
