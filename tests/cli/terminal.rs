//! A real terminal, with a command as the leader of its session.

use std::os::fd::{AsFd, OwnedFd};
use std::process::{Child, Command};

use pty_process::blocking::Pts;
use rustix::termios::{Winsize, tcgetattr, tcsetwinsize};

use crate::common::*;

pub struct Terminal {
    master: OwnedFd,
    _slave: Pts,
    child: Child,
    settings: String,
    /// What has been shown and not expected yet.
    screen: String,
    emulator: vt100::Parser,
}

impl Terminal {
    pub fn start(mut command: Command) -> Self {
        let (master, slave) = pty_process::blocking::open().unwrap();
        master.resize(pty_process::Size::new(30, 100)).unwrap();
        rustix::io::ioctl_fionbio(&master, true).unwrap();
        let settings = format!("{:?}", tcgetattr(&master).unwrap());
        command.env("TERM", "vt100");
        let child = pty_process::blocking::Command::from(command).spawn_borrowed(&slave).unwrap();
        Self {
            master: master.into(),
            _slave: slave,
            child,
            settings,
            screen: String::new(),
            emulator: vt100::Parser::new(30.try_into().unwrap(), 100.try_into().unwrap(), 0),
        }
    }

    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    pub fn press(&self, keys: &str) {
        assert_eq!(rustix::io::write(&self.master, keys.as_bytes()), Ok(keys.len()));
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        tcsetwinsize(self.master.as_fd(), Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })
            .unwrap();
    }

    pub fn has_shown(&mut self, text: &str) -> bool {
        let mut buffer = [0; 4096];
        while let Ok(length @ 1..) = rustix::io::read(&self.master, &mut buffer) {
            self.emulator.process(&buffer[..length]);
            self.screen.push_str(&String::from_utf8_lossy(&buffer[..length]));
        }
        self.screen.find(text).map(|at| drop(self.screen.drain(..at + text.len()))).is_some()
    }

    #[track_caller]
    pub fn expect(&mut self, text: &str) {
        until(&format!("the terminal shows {text:?}"), || self.has_shown(text));
    }

    /// For a program that draws: all of these are on the screen at once.
    #[track_caller]
    pub fn expect_screen(&mut self, phrases: &[&str]) {
        until(&format!("the screen has {phrases:?}"), || {
            self.has_shown("\0");
            self.screen =
                self.emulator.screen().contents().lines().map(|line| format!("{}\n", line.trim_end())).collect();
            phrases.iter().all(|phrase| self.screen.contains(phrase))
        });
    }

    pub fn is_as_it_was(&self) -> bool {
        format!("{:?}", tcgetattr(&self.master).unwrap()) == self.settings
    }

    /// Gives the exit code, and asserts that the terminal is as it was.
    #[track_caller]
    pub fn finish(&mut self) -> Option<i32> {
        let status = eventually("the command ends", || {
            self.has_shown("\0");
            self.child.try_wait().unwrap()
        });
        assert!(self.is_as_it_was());
        status.code()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
        if std::thread::panicking() {
            eprintln!("--- the terminal\n{}", self.screen);
        }
    }
}
