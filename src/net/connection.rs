//! Frames over a Unix socket or TLS.

use std::io;
use std::os::fd::AsFd;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use rustix::net::sockopt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::mpsc;
use tokio_rustls::TlsStream;

use crate::messages::wire::codec;
use crate::messages::wire::version::Conversation;
use crate::model::limits::FRAME_BYTES;

/// The size of a read buffer. It is small because a server holds one of these for each of its nodes.
const READ_BYTES: usize = 4 << 10;
/// Buffers that have grown beyond this are given back once they are empty.
const KEPT_BYTES: usize = 64 << 10;

pub enum Stream {
    Unix(UnixStream),
    Tls(Box<TlsStream<TcpStream>>),
}

pub struct Connection {
    stream: Stream,
    input: Input,
    output: Vec<u8>,
}

#[derive(Default)]
struct Input {
    bytes: BytesMut,
    awaits_preamble: bool,
    /// Known from the start to the caller, and from the caller's preamble to the side that answers.
    conversation: Option<Conversation>,
}

impl Input {
    /// None at the end of the stream. Safe to cancel.
    async fn next<T: DeserializeOwned>(
        &mut self,
        from: &mut (impl AsyncRead + Unpin),
        limit: usize,
    ) -> io::Result<Option<T>> {
        loop {
            self.awaits_preamble =
                self.awaits_preamble && !codec::take_preamble(&mut self.bytes, &mut self.conversation)?;
            if !self.awaits_preamble
                && let Some(message) = codec::take_frame(&mut self.bytes, limit)?
            {
                return Ok(Some(message));
            }
            if self.bytes.is_empty() && self.bytes.try_reclaim(4 * KEPT_BYTES) {
                self.bytes = BytesMut::new();
            }
            self.bytes.reserve(READ_BYTES);
            match from.read_buf(&mut self.bytes).await {
                Ok(0) => return Ok(None),
                // Frames mark their own ends, so TLS's closing notice adds nothing.
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
                other => other?,
            };
        }
    }
}

async fn write_out(to: &mut (impl AsyncWrite + Unpin), output: &mut Vec<u8>) -> io::Result<()> {
    let written = to.write_all(output).await;
    output.clear();
    output.shrink_to(KEPT_BYTES);
    written?;
    to.flush().await
}

impl Connection {
    /// For the side that answers, or that passes a caller on.
    pub fn new(stream: Stream) -> Self {
        Self::with_preamble(stream, None)
    }

    pub fn calling(stream: Stream, conversation: Conversation) -> Self {
        Self::with_preamble(stream, Some(conversation))
    }

    /// Each side begins with the preamble, which leaves with the first frame.
    fn with_preamble(stream: Stream, conversation: Option<Conversation>) -> Self {
        let mut connection = Self::within_one_binary(stream);
        codec::put_preamble(&mut connection.output, conversation);
        connection.input.conversation = conversation;
        connection.expect_preamble();
        connection
    }

    /// Both ends are known to speak the same protocol, so there is no preamble.
    pub fn within_one_binary(stream: Stream) -> Self {
        Self { stream, input: Input::default(), output: Vec::new() }
    }

    pub fn expect_preamble(&mut self) {
        self.input.awaits_preamble = true;
    }

    /// Queues a message, which is sent with the next flush.
    pub fn queue(&mut self, message: &impl Serialize) -> io::Result<()> {
        Ok(codec::put_frame(&mut self.output, message)?)
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        write_out(&mut self.stream, &mut self.output).await
    }

    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.queue(message)?;
        self.flush().await
    }

    /// None once the peer has closed. Safe to cancel.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        self.receive_within(FRAME_BYTES).await
    }

    /// Like `receive`, for a peer that must not close first. Safe to cancel.
    pub async fn receive_answer<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        self.receive().await?.ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
    }

    pub async fn receive_within<T: DeserializeOwned>(&mut self, limit: usize) -> io::Result<Option<T>> {
        self.input.next(&mut self.stream, limit).await
    }

    /// Sends bytes as they are, after their length: bulk data is not worth copying into a frame.
    pub async fn send_block(&mut self, block: &[u8]) -> io::Result<()> {
        self.output.extend((block.len() as u32).to_be_bytes());
        self.flush().await?;
        self.stream.write_all(block).await?;
        self.stream.flush().await
    }

    /// Receives what `send_block` has sent. A frame must have been received before.
    pub async fn receive_block(&mut self, limit: usize) -> io::Result<Vec<u8>> {
        let mut source = AsyncReadExt::chain(&self.input.bytes[..], &mut self.stream);
        let length = source.read_u32().await? as usize;
        if length > limit {
            return Err(codec::CodecError::Oversized { length, limit }.into());
        }
        let mut block = Vec::with_capacity(length);
        while let missing @ 1.. = length - block.len() {
            if (&mut source).take(missing as u64).read_buf(&mut block).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        self.input.bytes.advance((size_of::<u32>() + length).min(self.input.bytes.len()));
        Ok(block)
    }

    /// Passes messages on both ways, each only as fast as it is taken. Returns whether it was `outgoing` that ended, rather
    /// than the connection.
    pub async fn relay<T: Serialize + DeserializeOwned>(
        &mut self,
        incoming: mpsc::Sender<T>,
        outgoing: &mut mpsc::Receiver<T>,
    ) -> bool {
        let (mut reader, mut writer) = tokio::io::split(&mut self.stream);
        let read = async {
            while let Ok(Some(message)) = self.input.next(&mut reader, FRAME_BYTES).await {
                let _ = incoming.send(message).await;
            }
        };
        let write = async {
            while let Some(message) = outgoing.recv().await {
                codec::put_frame(&mut self.output, &message)?;
                write_out(&mut writer, &mut self.output).await?;
            }
            io::Result::Ok(())
        };
        // After a failure to write, what the peer has sent is still to be read.
        tokio::select! {
            () = read => false,
            Ok(()) = write => true,
        }
    }

    /// Ends when a peer that should be silent closes, or sends anything.
    pub async fn interrupted(&mut self) {
        let _ = self.stream.read_u8().await;
    }

    /// Gives the bare stream. Nothing may have been read yet, and all must have been flushed.
    pub fn into_stream(self) -> Stream {
        self.stream
    }

    /// Gives the bare stream, and what has been read ahead. What is queued is dropped.
    pub fn into_parts(self) -> (Stream, BytesMut) {
        (self.stream, self.input.bytes)
    }

    /// For a peer that always reads at once: the connection breaks within `patience` and a second of its host falling silent.
    pub fn give_up_after(&self, patience: Duration) -> io::Result<()> {
        let Stream::Tls(tls) = &self.stream else { return Ok(()) };
        notice_silence(tls.get_ref().0, Duration::from_secs(1), Duration::from_secs(1), 1)?;
        Ok(sockopt::set_tcp_user_timeout(tls.get_ref().0, patience.as_millis() as u32)?)
    }

    /// Makes the current thread, rather than the one that accepted the connection, wait for its socket.
    pub fn move_here(&mut self) -> io::Result<()> {
        match &mut self.stream {
            Stream::Unix(socket) => *socket = UnixStream::from_std(socket.as_fd().try_clone_to_owned()?.into())?,
            Stream::Tls(tls) => {
                let socket = tls.get_mut().0;
                *socket = TcpStream::from_std(socket.as_fd().try_clone_to_owned()?.into())?;
            }
        }
        Ok(())
    }

    /// Carries messages both ways until either side ends. The last thing delivered is an error, if only that the peer
    /// closed. Dropping the sender closes the connection at once.
    pub fn into_duplex<In, Out>(self, mut deliver: impl FnMut(io::Result<In>) + 'static) -> Duplex<Out>
    where
        In: DeserializeOwned + 'static,
        Out: Serialize + 'static,
    {
        let (sender, mut outgoing) = mpsc::unbounded_channel::<Out>();
        let Self { stream, mut input, mut output } = self;
        let (mut reader, mut writer) = tokio::io::split(stream);
        let task = tokio::task::spawn_local(async move {
            let read = async {
                loop {
                    match input.next(&mut reader, FRAME_BYTES).await {
                        Ok(Some(message)) => deliver(Ok(message)),
                        Ok(None) => return io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed"),
                        Err(error) => return error,
                    }
                }
            };
            let write = async {
                while let Some(message) = outgoing.recv().await {
                    codec::put_frame(&mut output, &message)?;
                    if outgoing.is_empty() || output.len() >= KEPT_BYTES {
                        write_out(&mut writer, &mut output).await?;
                    }
                }
                io::Result::Ok(())
            };
            let error = tokio::select! {
                biased;
                Err(error) = write => error,
                error = read => error,
            };
            deliver(Err(error));
        });
        Duplex { sender, task: task.abort_handle() }
    }
}

/// The kernel probes a peer that has been silent for `idle`, and gives up after so many probes.
pub fn notice_silence(socket: &TcpStream, idle: Duration, interval: Duration, probes: u32) -> rustix::io::Result<()> {
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, idle)?;
    sockopt::set_tcp_keepintvl(socket, interval)?;
    sockopt::set_tcp_keepcnt(socket, probes)
}

pub struct Duplex<Out> {
    sender: mpsc::UnboundedSender<Out>,
    task: tokio::task::AbortHandle,
}

impl<Out> Duplex<Out> {
    /// Queues a message. A failure to send it is delivered as an error on the receiving side.
    pub fn send(&self, message: Out) {
        let _ = self.sender.send(message);
    }
}

impl<Out> Drop for Duplex<Out> {
    fn drop(&mut self) {
        self.task.abort();
    }
}

macro_rules! either {
    ($stream:ident.$method:ident($($argument:ident),*)) => {
        match $stream.get_mut() {
            Stream::Unix(inner) => Pin::new(inner).$method($($argument),*),
            Stream::Tls(inner) => Pin::new(inner).$method($($argument),*),
        }
    };
}

impl AsyncRead for Stream {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        either!(self.poll_read(cx, buffer))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        either!(self.poll_write(cx, bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(self.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(self.poll_shutdown(cx))
    }
}
