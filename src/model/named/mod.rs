//! Records that name their fields, inside a frame that does not.
//!
//! bincode goes by position, so a struct that gains a field can no longer be read by the version before. A record that is
//! expected to grow therefore travels as one byte string, which holds a MessagePack map from field names to values. A
//! reader gives a missing field its default, and chooses what to do about one that it does not know.
//!
//! A field of a message opts in with `#[serde(with = "named")]` or `#[serde(with = "named::strict")]`. A type that is part
//! of many messages opts in once, with [`named_record`].

mod reader;

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;

use serde::de::{DeserializeOwned, Visitor};
use serde::ser::Error as _;
use serde::{Deserializer, Serialize, Serializer};

thread_local! {
    /// Whether a record that skips unknown fields is being read. A job's spec is strict, except as part of a listing.
    static SKIPS_UNKNOWN: Cell<bool> = const { Cell::new(false) };
}

pub fn serialize<T: Serialize, S: Serializer>(record: &T, serializer: S) -> Result<S::Ok, S::Error> {
    if serializer.is_human_readable() {
        return record.serialize(serializer);
    }
    let mut bytes = Vec::with_capacity(256);
    rmp_serde::encode::write_named(&mut bytes, record).map_err(S::Error::custom)?;
    serializer.serialize_bytes(&bytes)
}

/// Skips the fields that this version does not know, also in the records within. That is right for what only informs the
/// reader, such as a listing.
pub fn deserialize<'de, T: DeserializeOwned, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
    let was_skipping = SKIPS_UNKNOWN.replace(true);
    let record = deserializer.deserialize_bytes(Unpack(PhantomData));
    SKIPS_UNKNOWN.set(was_skipping);
    record
}

/// Refuses a field that this version does not know. That is right for what asks the reader to do something: a job must
/// not lose an option, nor a `cancel` one of its filters.
pub mod strict {
    pub use super::serialize;
    use super::*;

    pub fn deserialize<'de, T: DeserializeOwned, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
        deserializer.deserialize_bytes(Unpack(PhantomData))
    }
}

/// For `skip_serializing_if`. A field that is left out while it has its default troubles no older reader.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// For `deserialize_with` on an optional name from a list that grows: a name that this version lacks reads as None.
pub fn none_if_unknown<'de, T: std::str::FromStr, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    let name: Option<String> = serde::Deserialize::deserialize(deserializer)?;
    Ok(name.and_then(|name| name.parse().ok()))
}

/// For `deserialize_with` on an `Option<Option<_>>` that is left out while it is None. MessagePack has only one nil, so
/// `Some(None)` would otherwise come back as None.
pub fn present<'de, T: serde::Deserialize<'de>, D: Deserializer<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

struct Unpack<T>(PhantomData<T>);

impl<'de, T: DeserializeOwned> Visitor<'de> for Unpack<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a record with named fields")
    }

    fn visit_bytes<E: serde::de::Error>(self, bytes: &[u8]) -> Result<T, E> {
        reader::read(bytes, SKIPS_UNKNOWN.get()).map_err(E::custom)
    }

    /// The codec never calls this. It lets `tests/wire` make up a record field by field.
    fn visit_newtype_struct<D: Deserializer<'de>>(self, deserializer: D) -> Result<T, D::Error> {
        T::deserialize(deserializer)
    }
}

/// Makes a struct travel with named fields wherever it is. Its JSON stays as derived.
///
/// The struct derives `Serialize` and `Deserialize` with `#[serde(remote = "Self")]`, which turns the derived code into
/// plain functions for this macro to call. `$read` is `named::deserialize` or `named::strict::deserialize`.
macro_rules! named_record {
    ($name:ident, $read:path) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                struct Fields<'a>(&'a $name);
                impl serde::Serialize for Fields<'_> {
                    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                        $name::serialize(self.0, serializer)
                    }
                }
                $crate::model::named::serialize(&Fields(self), serializer)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                struct Fields($name);
                impl<'de> serde::Deserialize<'de> for Fields {
                    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                        $name::deserialize(deserializer).map(Self)
                    }
                }
                if deserializer.is_human_readable() || $crate::model::protocol_2::is_decoding() {
                    return $name::deserialize(deserializer);
                }
                $read(deserializer).map(|Fields(record)| record)
            }
        }
    };
}
pub(crate) use named_record;
