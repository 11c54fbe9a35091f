//! Tells damage inside SQLite's write-ahead log from a torn end.
//!
//! SQLite stops at the first frame whose checksum is wrong, and drops all that follows without a word. After a crash that is
//! right, since only the last transaction can be torn, and it was never acknowledged. But a transaction begins only once the
//! one before is synced. So if a transaction begins beyond the bad frame, what was acknowledged is damaged.
//!
//! The format is in section 4 of <https://sqlite.org/fileformat2.html>.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use super::{Result, StoreError};

const HEADER_BYTES: usize = 32;
const FRAME_HEADER_BYTES: usize = 24;
/// Its lowest bit says that checksums read big-endian words.
const MAGIC: u32 = 0x377f_0682;
/// For a log whose header is damaged. dunlin never sets another.
const DEFAULT_PAGE_BYTES: usize = 4096;

type Pair = [u32; 2];

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

fn pair(bytes: &[u8], at: usize) -> Pair {
    [word(bytes, at), word(bytes, at + 4)]
}

fn checksum([mut one, mut other]: Pair, bytes: &[u8], is_big_endian: bool) -> Pair {
    let read = if is_big_endian { u32::from_be_bytes } else { u32::from_le_bytes };
    for [first, second] in bytes.as_chunks::<4>().0.as_chunks::<2>().0 {
        one = one.wrapping_add(read(*first)).wrapping_add(other);
        other = other.wrapping_add(read(*second)).wrapping_add(one);
    }
    [one, other]
}

/// Returns false at the end of the file.
fn fill(log: &mut impl Read, buffer: &mut [u8]) -> io::Result<bool> {
    match log.read_exact(buffer) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
        read => read.map(|()| true),
    }
}

/// Only for a database that syncs every commit, and before anything writes to it.
pub fn check(path: &Path) -> Result<()> {
    if !path.exists() {
        return Ok(());
    }
    let (mut log, mut header) = (BufReader::with_capacity(1 << 16, File::open(path)?), [0; HEADER_BYTES]);
    if !fill(&mut log, &mut header)? {
        return Ok(());
    }
    let has_magic = word(&header, 0) & !1 == MAGIC;
    let is_big_endian = if has_magic { header[3] & 1 == 1 } else { cfg!(target_endian = "big") };
    let has_header = has_magic && checksum([0, 0], &header[..24], is_big_endian) == pair(&header, 24);
    let mut frame =
        vec![0; FRAME_HEADER_BYTES + if has_header { word(&header, 8) as usize } else { DEFAULT_PAGE_BYTES }];
    // The salts tell this round's frames from those that are left over from before the log last started over.
    let (mut salts, mut previous_checksum, mut follows_commit) = (pair(&header, 16), pair(&header, 24), false);
    let (mut offset, mut first_bad) = (HEADER_BYTES as u64, (!has_header).then_some(0));
    while fill(&mut log, &mut frame)? {
        let is_current = word(&frame, 0) != 0 && pair(&frame, 8) == salts;
        let is_sound = is_current && {
            let of_header = checksum(previous_checksum, &frame[..8], is_big_endian);
            checksum(of_header, &frame[FRAME_HEADER_BYTES..], is_big_endian) == pair(&frame, 16)
        };
        match first_bad {
            Some(offset) if is_sound && follows_commit => {
                let cause = format!("byte {offset} begins a bad frame, and acknowledged changes lie beyond it");
                return Err(StoreError::DamagedLog(path.into(), cause));
            }
            None if !is_sound => first_bad = Some(offset),
            _ => {}
        }
        (previous_checksum, follows_commit) = (pair(&frame, 16), word(&frame, 4) != 0);
        if !has_header {
            salts = pair(&frame, 8);
        }
        offset += frame.len() as u64;
    }
    Ok(())
}
