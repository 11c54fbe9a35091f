//! This process's stdin and terminal, for commands that pass them on to a task.

use std::io::{self, IsTerminal};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, InputModes, OptionalActions, SpecialCodeIndex, Termios};
use tokio::sync::mpsc;

use crate::messages::wire::tunnel::{Terminal, Window};

const READ_BYTES: usize = 64 << 10;
const BACKGROUND_PAUSE: Duration = Duration::from_millis(200);

/// Empty is the end.
pub type Piece = io::Result<Vec<u8>>;

fn is_readable(patience: Option<&Timespec>) -> bool {
    rustix::event::poll(&mut [PollFd::new(&stdin(), PollFlags::IN)], patience).is_ok_and(|ready| ready > 0)
}

/// None if there was nothing after all.
fn read() -> Option<Piece> {
    let mut data = Vec::with_capacity(READ_BYTES);
    match rustix::io::read(stdin(), rustix::buffer::spare_capacity(&mut data)) {
        Err(Errno::INTR | Errno::AGAIN) => None,
        // It is not open for reading, as under `nohup`.
        Ok(_) | Err(Errno::BADF) => Some(Ok(data)),
        Err(errno) => Some(Err(errno.into())),
    }
}

/// What a pipe or a file has ready.
pub fn peek() -> Option<Piece> {
    (!io::stdin().is_terminal() && is_readable(Some(&Timespec::default()))).then(read)?
}

/// Reads on a thread of its own, since stdin is shared with other processes and must stay blocking.
pub fn listen(first: Option<Vec<u8>>) -> mpsc::Receiver<Piece> {
    let (pieces, heard) = mpsc::channel(1);
    std::thread::spawn(move || {
        let next = || loop {
            is_readable(None);
            // Reading its terminal would stop a command that runs in the background.
            if termios::tcgetpgrp(stdin()).is_ok_and(|group| group != rustix::process::getpgrp()) {
                std::thread::sleep(BACKGROUND_PAUSE);
            } else if let Some(piece) = read() {
                return piece;
            }
        };
        for piece in first.map(Ok).into_iter().chain(std::iter::repeat_with(next)) {
            let is_last = !piece.as_ref().is_ok_and(|data| !data.is_empty());
            if pieces.blocking_send(piece).is_err() || is_last {
                return;
            }
        }
    });
    heard
}

pub fn window() -> Window {
    let size = [stdin(), stdout(), stderr()].into_iter().find_map(|stream| termios::tcgetwinsize(stream).ok());
    size.map_or(Window { rows: 24, columns: 80 }, |size| Window { rows: size.ws_row, columns: size.ws_col })
}

pub fn terminal() -> Terminal {
    let settings = termios::tcgetattr(stdin()).ok();
    Terminal {
        window: window(),
        kind: std::env::var_os("TERM").map(Into::into),
        erase: settings.as_ref().map_or(0x7f, |settings| settings.special_codes[SpecialCodeIndex::VERASE]),
        is_utf8: settings.is_none_or(|settings| settings.input_modes.contains(InputModes::IUTF8)),
    }
}

/// While this lasts, every key goes to the task, Ctrl-C too.
pub struct RawMode(Termios);

impl RawMode {
    /// None if stdin is no terminal.
    pub fn enter() -> Option<Self> {
        let before = termios::tcgetattr(stdin()).ok()?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Now, &raw).ok().map(|()| Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}
