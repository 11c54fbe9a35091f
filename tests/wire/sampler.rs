//! Makes up a value of any message type, by posing as the format that it is read from.

use std::any::type_name;

use dunlin::messages::wire::version::Conversation;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use serde::de::value::{Error, U32Deserializer};
use serde::de::{DeserializeOwned, DeserializeSeed, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};

/// Every option is set and every list has one item. The seed chooses the variants and the flags.
pub fn full<T: DeserializeOwned>(seed: u64) -> T {
    sample(seed, 1)
}

/// No option is set and every list is empty, so fields that can be left out are.
pub fn sparse<T: DeserializeOwned>(seed: u64) -> T {
    sample(seed, 0)
}

fn sample<T: DeserializeOwned>(seed: u64, items: usize) -> T {
    let mut sampler =
        Sampler { rng: ChaCha8Rng::seed_from_u64(seed), root: type_name::<T>(), items, last_number: 0, repeats: false };
    T::deserialize(&mut sampler).unwrap_or_else(|error| panic!("cannot make up a {}: {error}", type_name::<T>()))
}

struct Sampler {
    rng: ChaCha8Rng,
    root: &'static str,
    items: usize,
    last_number: u8,
    repeats: bool,
}

impl Sampler {
    /// Neighbours differ, so that two fields cannot change places unnoticed.
    fn number(&mut self) -> u8 {
        if !self.repeats {
            self.last_number = self.last_number % 100 + 1;
        }
        self.last_number
    }
}

impl<'de> Deserializer<'de> for &mut Sampler {
    type Error = Error;

    fn is_human_readable(&self) -> bool {
        false
    }

    forward_to_deserialize_any!(i8 i16 i32 i64 i128 u16 u32 u64 u128 f32 f64 char identifier ignored_any);

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_i64(self.number().into())
    }

    fn deserialize_u8<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        // The only `u8` that begins a message is the version in a runner's setup.
        let is_version = self.last_number == 0 && self.root.ends_with("ToRunner");
        visitor.visit_u8(if is_version { Conversation::Runner.version() } else { self.number() })
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_bool(self.items > 0 && self.rng.random())
    }

    /// Digits are valid as a path, as an array of tasks and as a name.
    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_string(self.number().to_string())
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if type_name::<V>().contains("named::Unpack") {
            return visitor.visit_newtype_struct(self);
        }
        visitor.visit_byte_buf(self.number().to_string().into_bytes())
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_bytes(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let is_nested = type_name::<V::Value>().starts_with("core::option::Option<core::option::Option<");
        assert!(!is_nested, "{} has an option within an option, which needs `named::present`", self.root);
        if self.items > 0 { visitor.visit_some(self) } else { visitor.visit_none() }
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_tuple(self.items, visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(Items { left: self.items, sampler: self })
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(Items { left: length, sampler: self })
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(self, _: &str, length: usize, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_tuple(length, visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, fields: &[&str], visitor: V) -> Result<V::Value, Error> {
        // openraft refuses a membership whose voter is not among its nodes, so all of its numbers are the same.
        let was_repeating = self.repeats;
        self.repeats |= fields.contains(&"configs");
        let value = self.deserialize_tuple(fields.len(), visitor);
        self.repeats = was_repeating;
        value
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, variants: &[&str], visitor: V) -> Result<V::Value, Error> {
        visitor.visit_enum(Variant { index: self.rng.random_range(0..variants.len() as u32), sampler: self })
    }
}

struct Items<'a> {
    left: usize,
    sampler: &'a mut Sampler,
}

impl<'de> SeqAccess<'de> for Items<'_> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, item: T) -> Result<Option<T::Value>, Error> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        item.deserialize(&mut *self.sampler).map(Some)
    }
}

impl<'de> MapAccess<'de> for Items<'_> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, key: K) -> Result<Option<K::Value>, Error> {
        self.next_element_seed(key)
    }

    fn next_value_seed<T: DeserializeSeed<'de>>(&mut self, value: T) -> Result<T::Value, Error> {
        value.deserialize(&mut *self.sampler)
    }
}

struct Variant<'a> {
    index: u32,
    sampler: &'a mut Sampler,
}

impl<'de> EnumAccess<'de> for Variant<'_> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<T: DeserializeSeed<'de>>(self, tag: T) -> Result<(T::Value, Self), Error> {
        Ok((tag.deserialize(U32Deserializer::new(self.index))?, self))
    }
}

impl<'de> VariantAccess<'de> for Variant<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        Ok(())
    }

    fn newtype_variant_seed<T: DeserializeSeed<'de>>(self, value: T) -> Result<T::Value, Error> {
        value.deserialize(self.sampler)
    }

    fn tuple_variant<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value, Error> {
        self.sampler.deserialize_tuple(length, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: &[&str], visitor: V) -> Result<V::Value, Error> {
        self.sampler.deserialize_tuple(fields.len(), visitor)
    }
}
