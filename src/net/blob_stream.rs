//! A stream of bytes of any length over a connection, between two threads that may block on files.
//!
//! Blocks end with an empty one and the sender's verdict. The receiver answers with its own, early if it has failed.

use std::io::{self, BufRead, Read, Write};

use futures_util::FutureExt;
use tokio::sync::mpsc;

use super::connection::Connection;

pub const BLOCK_BYTES: usize = 256 << 10;
const BLOCKS_AHEAD: usize = 8;

type TransferResult = Result<(), String>;

#[derive(Debug, thiserror::Error)]
pub enum BlobStreamError {
    /// The connection failed, so trying again may work.
    #[error(transparent)]
    Connection(#[from] io::Error),
    /// The transfer failed at either end, and the connection can still be used.
    #[error("{0}")]
    Failed(String),
}

pub struct Packer {
    block: Vec<u8>,
    blocks: mpsc::Sender<Vec<u8>>,
}

impl Packer {
    /// Sends all of `source`, reading it straight into the blocks. Returns how many bytes there were.
    pub fn pour(&mut self, mut source: impl Read) -> io::Result<u64> {
        let mut total = 0;
        loop {
            let room = (BLOCK_BYTES - self.block.len()) as u64;
            let read = (&mut source).take(room).read_to_end(&mut self.block)? as u64;
            total += read;
            if read < room {
                return Ok(total);
            }
            self.flush()?;
        }
    }
}

impl Write for Packer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.pour(bytes).map(|length| length as usize)
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.block.is_empty() {
            return Ok(());
        }
        let full = std::mem::replace(&mut self.block, Vec::with_capacity(BLOCK_BYTES));
        self.blocks.blocking_send(full).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

/// The reading end of a stream. If the sender stops before its end, reading fails and does not just end.
pub struct Unpacker {
    block: io::Cursor<Vec<u8>>,
    blocks: mpsc::Receiver<Vec<u8>>,
    is_whole: bool,
}

impl BufRead for Unpacker {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if !self.is_whole && self.block.fill_buf()?.is_empty() {
            let block = self.blocks.blocking_recv().ok_or(io::ErrorKind::ConnectionAborted)?;
            (self.is_whole, self.block) = (block.is_empty(), io::Cursor::new(block));
        }
        self.block.fill_buf()
    }

    fn consume(&mut self, amount: usize) {
        self.block.consume(amount);
    }
}

impl Read for Unpacker {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(buffer)?;
        self.consume(length);
        Ok(length)
    }
}

impl Unpacker {
    /// Passes all that is left to `take`, a block at a time.
    pub fn drain(&mut self, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        while let block @ [_, ..] = self.fill_buf()? {
            let length = block.len();
            take(block)?;
            self.consume(length);
        }
        Ok(())
    }
}

fn flatten<T>(joined: Result<io::Result<T>, tokio::task::JoinError>) -> Result<T, String> {
    joined.unwrap_or_else(|panic| Err(panic.into())).map_err(|error| error.to_string())
}

/// Sends a stream, and returns once the receiver has dealt with all of it.
pub async fn send<T: Send + 'static>(
    connection: &mut Connection,
    produce: impl FnOnce(&mut Packer) -> io::Result<T> + Send + 'static,
) -> Result<T, BlobStreamError> {
    let (sender, mut blocks) = mpsc::channel(BLOCKS_AHEAD);
    let producing = tokio::task::spawn_blocking(move || {
        let mut packer = Packer { block: Vec::new(), blocks: sender };
        produce(&mut packer).and_then(|produced| packer.flush().map(|()| produced))
    });
    let mut early = None;
    while early.is_none()
        && let Some(block) = blocks.recv().await
    {
        connection.send_block(&block).await?;
        early = connection.receive_answer::<TransferResult>().now_or_never().transpose()?;
    }
    drop(blocks);
    let produced = flatten(producing.await);
    connection.send_block(&[]).await?;
    connection.send(&produced.as_ref().map(drop).map_err(String::clone)).await?;
    let theirs = match early {
        Some(early) => early,
        None => connection.receive_answer::<TransferResult>().await?,
    };
    theirs.and(produced).map_err(BlobStreamError::Failed)
}

/// Receives a stream. The sender hears of success only once `consume` has returned.
pub async fn receive<T: Send + 'static>(
    connection: &mut Connection,
    consume: impl FnOnce(&mut Unpacker) -> io::Result<T> + Send + 'static,
) -> Result<T, BlobStreamError> {
    let (sender, blocks) = mpsc::channel(BLOCKS_AHEAD);
    let consuming = tokio::task::spawn_blocking(move || {
        let mut unpacker = Unpacker { block: io::Cursor::default(), blocks, is_whole: false };
        consume(&mut unpacker).and_then(|consumed| unpacker.drain(|_| Ok(())).map(|()| consumed))
    });
    while let block = connection.receive_block(BLOCK_BYTES).await?
        && !block.is_empty()
    {
        if sender.send(block).await.is_err() {
            let failure = flatten(consuming.await).err().unwrap_or_default();
            connection.send(&TransferResult::Err(failure.clone())).await?;
            while !connection.receive_block(BLOCK_BYTES).await?.is_empty() {}
            return connection
                .receive_answer::<TransferResult>()
                .await
                .map(|_| Err(BlobStreamError::Failed(failure)))?;
        }
    }
    let theirs = connection.receive_answer::<TransferResult>().await?;
    if theirs.is_ok() {
        let _ = sender.send(Vec::new()).await;
    }
    drop(sender);
    let consumed = theirs.and(flatten(consuming.await));
    connection.send(&consumed.as_ref().map(drop).map_err(String::clone)).await?;
    consumed.map_err(BlobStreamError::Failed)
}
