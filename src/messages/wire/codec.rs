//! The wire format: a fixed preamble, then frames of a big-endian `u32` length and one bincode value.
//!
//! This is the only module that names bincode.

use bytes::{Buf, BytesMut};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::version::Conversation;
use crate::model::limits::FRAME_BYTES;

/// The version of the preamble, the framing and `Hello`. All that follows has the version of its [`Conversation`].
pub const PROTOCOL: u16 = 4;
const MAGIC: &[u8; 6] = b"DUNLIN";
const HEADER: usize = size_of::<u32>();
/// bincode charges each integer at full width, however short it is on the wire.
const DECODE_LIMIT: usize = 8 * FRAME_BYTES;

#[derive(Debug, thiserror::Error)]
pub enum CodecError {
    #[error("the peer does not speak dunlin's protocol")]
    Foreign,
    #[error("the peer speaks protocol {0} and this dunlin speaks {PROTOCOL}; install the same version on both")]
    Version(u16),
    #[error("the peer speaks version {} of the {} protocol and this dunlin speaks {}; upgrade the older one", .1, .0.name(), .0.version())]
    Conversation(Conversation, u8),
    #[error("a message of {length} bytes is over the limit of {limit}")]
    Oversized { length: usize, limit: usize },
    #[error("malformed message: {0}; if its sender is a newer dunlin, upgrade the side that receives it")]
    Malformed(String),
}

impl From<CodecError> for std::io::Error {
    fn from(error: CodecError) -> Self {
        Self::new(std::io::ErrorKind::InvalidData, error)
    }
}

/// The magic word, [`PROTOCOL`], the conversation that a caller wants or else zero, and the sender's version of each one.
/// The side that answers sends all its versions because it does not know yet who is calling.
pub fn put_preamble(out: &mut Vec<u8>, wanted: Option<Conversation>) {
    out.extend_from_slice(MAGIC);
    out.extend_from_slice(&PROTOCOL.to_be_bytes());
    out.push(wanted.map_or(0, |wanted| wanted as u8));
    out.extend(Conversation::ALL.map(Conversation::version));
}

/// Compares the versions of `conversation` alone, after setting it to the one that the peer wants, if it names any. Returns
/// false if more bytes are needed.
pub fn take_preamble(input: &mut BytesMut, conversation: &mut Option<Conversation>) -> Result<bool, CodecError> {
    if input.iter().zip(MAGIC).any(|(got, expected)| got != expected) {
        return Err(CodecError::Foreign);
    }
    let Some((protocol, rest)) = input.get(MAGIC.len()..).and_then(<[u8]>::split_first_chunk) else { return Ok(false) };
    if *protocol != PROTOCOL.to_be_bytes() {
        return Err(CodecError::Version(u16::from_be_bytes(*protocol)));
    }
    let Some(([wanted, versions @ ..], rest)) = rest.split_first_chunk::<{ 1 + Conversation::ALL.len() }>() else {
        return Ok(false);
    };
    if *wanted != 0 {
        let known = Conversation::ALL.into_iter().find(|known| *known as u8 == *wanted);
        *conversation = Some(known.ok_or(CodecError::Foreign)?);
    }
    if let Some(conversation) = *conversation {
        conversation.check(versions[conversation as usize - 1])?;
    }
    input.advance(input.len() - rest.len());
    Ok(true)
}

/// For what may be larger than a frame.
pub fn encode(value: &impl Serialize) -> Result<Vec<u8>, CodecError> {
    bincode::serde::encode_to_vec(value, bincode::config::standard())
        .map_err(|error| CodecError::Malformed(error.to_string()))
}

/// Only for what a server has encoded: it has no limit.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, CodecError> {
    let decoded = bincode::serde::decode_from_slice(bytes, bincode::config::standard());
    decoded.map(|(value, _)| value).map_err(|error| CodecError::Malformed(error.to_string()))
}

/// Appends one frame, or nothing on an error.
pub fn put_frame(out: &mut Vec<u8>, message: &impl Serialize) -> Result<(), CodecError> {
    let start = out.len();
    out.extend_from_slice(&[0; HEADER]);
    let error = match bincode::serde::encode_into_std_write(message, out, bincode::config::standard()) {
        Ok(length) if length <= FRAME_BYTES => {
            out[start..start + HEADER].copy_from_slice(&(length as u32).to_be_bytes());
            return Ok(());
        }
        Ok(length) => CodecError::Oversized { length, limit: FRAME_BYTES },
        Err(error) => CodecError::Malformed(error.to_string()),
    };
    out.truncate(start);
    Err(error)
}

/// Takes one frame off `input`, or returns None if more bytes are needed. An announced length reserves nothing.
pub fn take_frame<T: DeserializeOwned>(input: &mut BytesMut, limit: usize) -> Result<Option<T>, CodecError> {
    let Some((header, rest)) = input.split_first_chunk::<HEADER>() else { return Ok(None) };
    let length = u32::from_be_bytes(*header) as usize;
    if length > limit {
        return Err(CodecError::Oversized { length, limit });
    }
    let Some(body) = rest.get(..length) else { return Ok(None) };
    let config = bincode::config::standard().with_limit::<DECODE_LIMIT>();
    let (message, used) =
        bincode::serde::decode_from_slice(body, config).map_err(|error| CodecError::Malformed(error.to_string()))?;
    if used != length {
        return Err(CodecError::Malformed(format!("{} bytes left over", length - used)));
    }
    input.advance(HEADER + length);
    Ok(Some(message))
}

#[cfg(test)]
mod tests {
    use rand::rngs::ChaCha8Rng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::messages::wire::client::Request;
    use crate::messages::wire::hello::Hello;
    use crate::messages::wire::node::FromAgent;
    use crate::model::spec::JobSpec;
    use crate::model::text::OsText;

    #[test]
    fn frames_survive_any_cutting_and_damage_stays_within_its_frame() {
        let mut refused = 0;
        for seed in 0..2000 {
            let mut rng = ChaCha8Rng::seed_from_u64(seed);
            let mut text = || OsText((0..rng.random_range(0..300)).map(|_| rng.random()).collect());
            let specs = [(); 3].map(|()| JobSpec { args: vec![text(), text()], cwd: text(), ..JobSpec::command("x") });
            let mut bytes = Vec::new();
            specs.iter().for_each(|spec| put_frame(&mut bytes, spec).unwrap());
            let (mut input, mut taken) = (BytesMut::new(), Vec::<JobSpec>::new());
            for piece in bytes.chunks(rng.random_range(1..500)) {
                input.extend_from_slice(piece);
                taken.extend(std::iter::from_fn(|| take_frame(&mut input, FRAME_BYTES).unwrap()));
            }
            assert_eq!(taken, specs, "seed {seed}");

            let body = u32::from_be_bytes(bytes[..HEADER].try_into().unwrap());
            for announced in [rng.random_range(0..body), body + rng.random_range(1..10)] {
                let mut input = BytesMut::from(&bytes[..]);
                input[..HEADER].copy_from_slice(&announced.to_be_bytes());
                let taken = take_frame::<JobSpec>(&mut input, FRAME_BYTES);
                assert!(matches!(taken, Err(CodecError::Malformed(_))), "seed {seed}: a wrong length gave {taken:?}");
            }

            for _ in 0..4 {
                bytes[rng.random_range(HEADER..HEADER + body as usize)] =
                    [0, 1, 5, 250, 252, 253, 255][rng.random_range(0..7)];
            }
            /// A frame has no checksum, so damage may give another value. The next frame must then be whole.
            fn is_refused<T: DeserializeOwned>(bytes: &[u8], next: &JobSpec) -> bool {
                let mut input = BytesMut::from(bytes);
                let Ok(taken) = take_frame::<T>(&mut input, FRAME_BYTES) else { return true };
                assert!(taken.is_some());
                assert_eq!(take_frame(&mut input, FRAME_BYTES).unwrap().as_ref(), Some(next));
                false
            }
            let others = [is_refused::<Request>, is_refused::<Hello>, is_refused::<FromAgent>];
            assert!(others.iter().all(|is_refused| is_refused(&bytes, &specs[1])), "seed {seed}");
            refused += u32::from(is_refused::<JobSpec>(&bytes, &specs[1]));
        }
        assert!((1..2000).contains(&refused), "damage of both kinds is tried");
    }

    #[test]
    fn a_length_inside_a_frame_reserves_nothing() {
        let mut frame = Vec::new();
        put_frame(&mut frame, &(1u64 << 60)).unwrap();
        let input = || BytesMut::from(&frame[..]);
        assert!(matches!(take_frame::<String>(&mut input(), 100), Err(CodecError::Malformed(_))));
        assert!(matches!(take_frame::<OsText>(&mut input(), 100), Err(CodecError::Malformed(_))));
        assert!(matches!(take_frame::<Vec<u64>>(&mut input(), 100), Err(CodecError::Malformed(_))));
    }

    #[test]
    fn a_frame_is_taken_only_once_it_is_whole() {
        let mut bytes = Vec::new();
        put_frame(&mut bytes, &(7u64, "seven")).unwrap();
        let mut input = BytesMut::new();
        for byte in bytes {
            assert_eq!(take_frame::<(u64, String)>(&mut input, 100).unwrap(), None);
            input.extend_from_slice(&[byte]);
        }
        assert_eq!(take_frame(&mut input, 100).unwrap(), Some((7u64, "seven".to_owned())));
        assert!(input.is_empty());
    }

    #[test]
    fn only_the_version_of_the_conversation_in_hand_matters() {
        for (changed, place) in Conversation::ALL.into_iter().zip(9..) {
            for wanted in Conversation::ALL {
                // As a server reads a caller's preamble, and as a caller reads a server's.
                for (named, mut own) in [(Some(wanted), None), (None, Some(wanted))] {
                    let mut bytes = Vec::new();
                    put_preamble(&mut bytes, named);
                    bytes[place] = 99;
                    assert!((0..bytes.len()).all(|cut| !take_preamble(&mut bytes[..cut].into(), &mut own).unwrap()));
                    match take_preamble(&mut bytes[..].into(), &mut own) {
                        Ok(is_whole) => assert!(is_whole && changed != wanted),
                        Err(error) => assert!(matches!(error, CodecError::Conversation(of, 99) if of == wanted)),
                    }
                }
            }
        }
    }

    #[test]
    fn bad_frames_are_errors() {
        let take = |bytes: &[u8]| take_frame::<u8>(&mut BytesMut::from(bytes), 100);
        assert!(matches!(take(&[0, 0, 0, 101]), Err(CodecError::Oversized { .. })));
        assert!(matches!(take(&[0, 0, 0, 2, 1, 1]), Err(CodecError::Malformed(_))));
        assert!(matches!(take(&[0, 0, 0, 0]), Err(CodecError::Malformed(_))));
        assert!(matches!(take_preamble(&mut BytesMut::from("GET"), &mut None), Err(CodecError::Foreign)));
        assert!(matches!(take_preamble(&mut BytesMut::from("DUNLIN\x01\0"), &mut None), Err(CodecError::Version(256))));
    }
}
