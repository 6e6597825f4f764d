//! A JSON object whose values are left as text, so that numbers keep every digit.

use std::borrow::Cow;
use std::collections::HashSet;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// Members in the order written, repeats included.
pub struct JsonObject<'a>(pub Vec<(Cow<'a, str>, &'a RawValue)>);

impl<'a> JsonObject<'a> {
    /// The member, null or not.
    pub fn member(&self, name: &str) -> Option<&'a RawValue> {
        self.0.iter().find(|(key, _)| key == name).map(|(_, value)| *value)
    }

    /// The member, unless it is null.
    pub fn get(&self, name: &str) -> Option<&'a RawValue> {
        self.member(name).filter(|value| value.get() != "null")
    }

    /// The member, if it is of the wanted type.
    pub fn parsed<T: Deserialize<'a>>(&self, name: &str) -> Option<T> {
        serde_json::from_str(self.get(name)?.get()).ok()
    }

    /// The member, if it is text.
    pub fn text(&self, name: &str) -> Option<Cow<'a, str>> {
        self.parsed(name).map(|MemberName(text)| text)
    }

    /// Adds the members that only another object has.
    pub fn fill_from(&mut self, other: &Self) {
        let own: HashSet<_> = self.0.iter().map(|(name, _)| name.clone()).collect();
        self.0.extend(other.0.iter().filter(|(name, _)| !own.contains(name)).cloned());
    }
}

/// The JSON of an object with these members, in order.
pub fn object_of<'a>(
    members: impl Iterator<Item = (&'a str, &'a RawValue)>,
) -> serde_json::Result<Box<RawValue>> {
    let mut json = Vec::new();
    serde::Serializer::collect_map(&mut serde_json::Serializer::new(&mut json), members)?;
    serde_json::from_slice(&json)
}

/// A bare `Cow` would always copy.
#[derive(serde::Deserialize)]
struct MemberName<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de> Deserialize<'de> for JsonObject<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(JsonObject(Vec::with_capacity(16)))
    }
}

impl<'de> Visitor<'de> for JsonObject<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((MemberName(key), value)) = map.next_entry()? {
            self.0.push((key, value));
        }
        Ok(self)
    }
}
