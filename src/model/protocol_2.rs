//! Reading a Raft log that was written under protocol 2.
//!
//! That log has every record by position, where `#[serde(default)]` does nothing. A field that a logged type has gained since
//! then names [`absent`] as its `deserialize_with`, and the log's migration decodes the old entries inside [`decode`].

use std::cell::Cell;

use serde::{Deserialize, Deserializer};

thread_local! {
    static IS_DECODING: Cell<bool> = const { Cell::new(false) };
}

pub fn decode<T>(decode: impl FnOnce() -> T) -> T {
    IS_DECODING.set(true);
    let decoded = decode();
    IS_DECODING.set(false);
    decoded
}

pub fn is_decoding() -> bool {
    IS_DECODING.get()
}

/// Reads no bytes from an entry of protocol 2, and gives the field its default.
pub fn absent<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
    if IS_DECODING.get() { Ok(T::default()) } else { T::deserialize(deserializer) }
}
