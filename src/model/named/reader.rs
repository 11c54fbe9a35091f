//! Reads the MessagePack that `rmp_serde` writes: <https://github.com/msgpack/msgpack/blob/master/spec.md>.
//!
//! That crate's own reader cannot report an unknown field, and is compiled anew in full for every struct, which adds minutes
//! to a build. Here the parsing is in [`Reader::token`], which is not generic.

use serde::de::value::{Error, StrDeserializer};
use serde::de::{
    DeserializeOwned, DeserializeSeed, EnumAccess, Error as _, MapAccess, SeqAccess, VariantAccess, Visitor,
};
use serde::{Deserializer, forward_to_deserialize_any};

type Result<T> = std::result::Result<T, Error>;

pub fn read<T: DeserializeOwned>(bytes: &[u8], skips_unknown: bool) -> Result<T> {
    let mut reader = Reader { rest: bytes, last_name: "", skips_unknown };
    let record = T::deserialize(&mut reader)?;
    if reader.rest.is_empty() { Ok(record) } else { Err(Error::custom("bytes are left over in a record")) }
}

struct Reader<'de> {
    rest: &'de [u8],
    /// The field whose value comes next.
    last_name: &'de str,
    skips_unknown: bool,
}

/// A value, or the start of one that holds so many items or entries.
enum Token<'de> {
    Nil,
    Bool(bool),
    Unsigned(u64),
    Signed(i64),
    Float(f64),
    Text(&'de str),
    Bytes(&'de [u8]),
    Array(u64),
    Map(u64),
}

const NIL: u8 = 0xc0;

impl<'de> Reader<'de> {
    fn take(&mut self, length: u64) -> Result<&'de [u8]> {
        self.rest.split_off(..length as usize).ok_or_else(|| Error::custom("a record ends too soon"))
    }

    /// A big-endian number of 1, 2, 4 or 8 bytes, for a `power` from 0 to 3.
    fn number(&mut self, power: u8) -> Result<u64> {
        Ok(self.take(1 << power)?.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    fn text(&mut self, length: u64) -> Result<Token<'de>> {
        str::from_utf8(self.take(length)?).map(Token::Text).map_err(Error::custom)
    }

    fn token(&mut self) -> Result<Token<'de>> {
        let marker = self.take(1)?[0];
        Ok(match marker {
            0x00..=0x7f => Token::Unsigned(marker.into()),
            0x80..=0x8f => Token::Map((marker - 0x80).into()),
            0x90..=0x9f => Token::Array((marker - 0x90).into()),
            0xa0..=0xbf => self.text((marker - 0xa0).into())?,
            NIL => Token::Nil,
            0xc2 | 0xc3 => Token::Bool(marker == 0xc3),
            0xc4..=0xc6 => Token::Bytes(self.number(marker - 0xc4).and_then(|length| self.take(length))?),
            0xca => Token::Float(f32::from_bits(self.number(2)? as u32).into()),
            0xcb => Token::Float(f64::from_bits(self.number(3)?)),
            0xcc..=0xcf => Token::Unsigned(self.number(marker - 0xcc)?),
            0xd0..=0xd3 => {
                // Shifting up and down again extends the sign.
                let unused_bits = 64 - (8 << (marker - 0xd0));
                Token::Signed((self.number(marker - 0xd0)? << unused_bits) as i64 >> unused_bits)
            }
            0xd9..=0xdb => self.number(marker - 0xd9).and_then(|length| self.text(length))?,
            0xdc | 0xdd => Token::Array(self.number(marker - 0xdc + 1)?),
            0xde | 0xdf => Token::Map(self.number(marker - 0xde + 1)?),
            0xe0..=0xff => Token::Signed((marker as i8).into()),
            _ => return Err(Error::custom("a record has a value of an unknown kind")),
        })
    }

    fn name(&mut self) -> Result<&'de str> {
        let Token::Text(name) = self.token()? else { return Err(Error::custom("a name is not text")) };
        self.last_name = name;
        Ok(name)
    }

    fn array(&mut self) -> Result<u64> {
        if let Token::Array(length) = self.token()? { Ok(length) } else { Err(Error::custom("a list was expected")) }
    }

    fn map(&mut self) -> Result<u64> {
        if let Token::Map(length) = self.token()? { Ok(length) } else { Err(Error::custom("a map was expected")) }
    }

    /// A variant is its name, or if it has content a map from its name to that.
    fn variant(&mut self) -> Result<(&'de str, bool)> {
        match self.token()? {
            Token::Text(name) => Ok((name, false)),
            Token::Map(1) => Ok((self.name()?, true)),
            _ => Err(Error::custom("a variant was expected")),
        }
    }

    /// It counts rather than recurses, so no nesting can overflow the stack.
    fn skip_unknown(&mut self) -> Result<()> {
        if !self.skips_unknown {
            return Err(Error::custom(format_args!("unknown field `{}`", self.last_name)));
        }
        let mut left = 1u64;
        while left > 0 {
            let within = match self.token()? {
                Token::Array(length) => length,
                Token::Map(length) => 2 * length,
                _ => 0,
            };
            left = (left - 1).saturating_add(within);
        }
        Ok(())
    }
}

impl<'de> Deserializer<'de> for &mut Reader<'de> {
    type Error = Error;

    fn is_human_readable(&self) -> bool {
        false
    }

    forward_to_deserialize_any!(bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit);

    /// Only for plain values. Lists and maps are read when a type asks for them.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.token()? {
            Token::Nil => visitor.visit_unit(),
            Token::Bool(value) => visitor.visit_bool(value),
            Token::Unsigned(value) => visitor.visit_u64(value),
            Token::Signed(value) => visitor.visit_i64(value),
            Token::Float(value) => visitor.visit_f64(value),
            Token::Text(value) => visitor.visit_str(value),
            Token::Bytes(value) => visitor.visit_bytes(value),
            Token::Array(_) | Token::Map(_) => Err(Error::custom("a plain value was expected")),
        }
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_str(self.name()?)
    }

    /// serde asks for this when it does not know a field's name.
    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.skip_unknown().and_then(|()| visitor.visit_unit())
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let Some(rest) = self.rest.strip_prefix(&[NIL]) else { return visitor.visit_some(self) };
        self.rest = rest;
        visitor.visit_none()
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        self.array().and_then(|_| visitor.visit_unit())
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_seq(Items { left: self.array()?, reader: self })
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value> {
        if self.array()? != length as u64 {
            return Err(Error::custom("a tuple has another length"));
        }
        visitor.visit_seq(Items { left: length as u64, reader: self })
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(self, _: &str, length: usize, visitor: V) -> Result<V::Value> {
        self.deserialize_tuple(length, visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_map(Items { left: self.map()?, reader: self })
    }

    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value> {
        self.deserialize_map(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value> {
        let (name, has_content) = self.variant()?;
        visitor.visit_enum(Variant { name, has_content, reader: self })
    }
}

/// Gives no `size_hint`, so an announced length reserves nothing.
struct Items<'a, 'de> {
    left: u64,
    reader: &'a mut Reader<'de>,
}

impl<'de> SeqAccess<'de> for Items<'_, 'de> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, item: T) -> Result<Option<T::Value>> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        item.deserialize(&mut *self.reader).map(Some)
    }
}

impl<'de> MapAccess<'de> for Items<'_, 'de> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, key: K) -> Result<Option<K::Value>> {
        self.next_element_seed(key)
    }

    fn next_value_seed<T: DeserializeSeed<'de>>(&mut self, value: T) -> Result<T::Value> {
        value.deserialize(&mut *self.reader)
    }
}

struct Variant<'a, 'de> {
    name: &'de str,
    has_content: bool,
    reader: &'a mut Reader<'de>,
}

impl<'a, 'de> Variant<'a, 'de> {
    fn content(self, is_expected: bool) -> Result<&'a mut Reader<'de>> {
        if self.has_content == is_expected { Ok(self.reader) } else { Err(Error::custom("a variant has another form")) }
    }
}

impl<'de> EnumAccess<'de> for Variant<'_, 'de> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<T: DeserializeSeed<'de>>(self, tag: T) -> Result<(T::Value, Self)> {
        Ok((tag.deserialize(StrDeserializer::new(self.name))?, self))
    }
}

impl<'de> VariantAccess<'de> for Variant<'_, 'de> {
    type Error = Error;

    fn unit_variant(self) -> Result<()> {
        self.content(false).map(drop)
    }

    fn newtype_variant_seed<T: DeserializeSeed<'de>>(self, value: T) -> Result<T::Value> {
        value.deserialize(self.content(true)?)
    }

    fn tuple_variant<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value> {
        self.content(true)?.deserialize_tuple(length, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, _: &[&str], visitor: V) -> Result<V::Value> {
        self.content(true)?.deserialize_map(visitor)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_bytes::ByteBuf;

    use super::*;

    #[test]
    fn every_width_of_number_and_length_is_read_and_no_cut_is() {
        type All = (Vec<i64>, Vec<u64>, f32, f64, String, ByteBuf, Vec<bool>, BTreeMap<usize, ()>);
        let signed = Vec::from_iter((0..63).flat_map(|bit| [1 << bit, -(1 << bit), -(1 << bit) - 1]).chain([i64::MIN]));
        for length in [0, 15, 16, 31, 32, 255, 256, 65_535, 65_536] {
            let (text, map) = ("x".repeat(length), (0..length).map(|key| (key, ())).collect());
            let bytes = ByteBuf::from(text.clone());
            let all: All = (signed.clone(), vec![u64::MAX], 0.5, -0.1, text, bytes, vec![true; length], map);
            let written = rmp_serde::to_vec_named(&all).unwrap();
            assert!(read::<All>(&written, false).unwrap() == all, "length {length}");
            assert!(length > 32 || (0..written.len()).all(|cut| read::<All>(&written[..cut], false).is_err()));
        }
    }
}
