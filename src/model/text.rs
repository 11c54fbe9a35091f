//! Arguments, paths and variables: bytes that are usually, but not always, UTF-8.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Reads up to `limit` bytes of a file that a user has saved. A byte-order mark is dropped, and UTF-16 behind one is converted.
pub fn read_as_utf8(source: impl Read, limit: u64) -> std::io::Result<Vec<u8>> {
    let reader = encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source);
    let mut bytes = Vec::new();
    reader.take(limit).read_to_end(&mut bytes).map(|_| bytes)
}

/// In JSON a string where it is UTF-8, and an array of bytes otherwise.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct OsText(pub Vec<u8>);

impl OsText {
    pub fn as_os_str(&self) -> &OsStr {
        OsStr::from_bytes(&self.0)
    }
}

impl<T: Into<OsString>> From<T> for OsText {
    fn from(text: T) -> Self {
        Self(text.into().into_vec())
    }
}

impl std::fmt::Display for OsText {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.as_os_str().display().fmt(f)
    }
}

impl Serialize for OsText {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match serializer.is_human_readable().then(|| str::from_utf8(&self.0)) {
            Some(Ok(text)) => serializer.serialize_str(text),
            _ => serializer.serialize_bytes(&self.0),
        }
    }
}

impl<'de> Deserialize<'de> for OsText {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        serde_bytes::deserialize(deserializer).map(Self)
    }
}
