//! Picks from JSON without building it, so that memory does not depend on a body's shape.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, SeqAccess, Visitor},
};
use serde_json::value::RawValue;

use super::Refusal;

/// Some fields of an object, as they were written. Of a repeated field, the last counts.
#[derive(Default)]
pub(super) struct Fields<'a>(Vec<(&'static str, &'a RawValue)>);

impl<'a> Fields<'a> {
    pub fn pick(json: &'a [u8], names: &[&'static str]) -> serde_json::Result<Self> {
        let mut input = serde_json::Deserializer::from_slice(json);
        let fields = input.deserialize_map(Picker(names))?;
        input.end().map(|()| fields)
    }

    /// The field's text, even if that is `null`.
    pub fn written(&self, name: &str) -> Option<&'a RawValue> {
        self.0.iter().find(|(key, _)| *key == name).map(|(_, value)| *value)
    }

    /// Null is as good as absent.
    pub fn raw(&self, name: &str) -> Option<&'a RawValue> {
        self.written(name).filter(|value| value.get() != "null")
    }

    pub fn get<T: Deserialize<'a>>(&self, name: &str) -> Result<Option<T>, Refusal> {
        let read = |value: &'a RawValue| serde_json::from_str(value.get());
        self.raw(name).map(read).transpose().map_err(|_| wrong(name))
    }

    /// The largest of several counts that say the same thing, any of which the provider may follow.
    pub fn largest(&self, names: &[&str]) -> Result<Option<u64>, Refusal> {
        names.iter().try_fold(None, |largest, name| match self.get::<f64>(name)? {
            Some(..0.0) => Err(wrong(name)),
            count => Ok(largest.max(count.map(|count| count.ceil() as u64))),
        })
    }

    /// The value of a field within a field.
    pub fn inner<T: Deserialize<'a>>(object: &'a RawValue, name: &'static str) -> Option<T> {
        Self::pick(object.get().as_bytes(), &[name]).ok()?.get(name).ok()?
    }
}

/// serde's own message would quote the value, which may be part of a prompt.
fn wrong(name: &str) -> Refusal {
    Refusal::invalid(format!("`{name}` has the wrong type or is out of range"))
}

struct Picker<'n>(&'n [&'static str]);

impl<'de> Visitor<'de> for Picker<'_> {
    type Value = Fields<'de>;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Fields<'de>, A::Error> {
        let mut fields = Fields::default();
        while let Some((key, value)) = entries.next_entry::<String, &RawValue>()? {
            if let Some(name) = self.0.iter().find(|name| **name == key) {
                fields.0.retain(|(earlier, _)| earlier != name);
                fields.0.push((name, value));
            }
        }
        Ok(fields)
    }
}

/// How many items of an array pass a test. Anything else has none.
pub(super) fn count_items(array: Option<&RawValue>, passes: impl Fn(&RawValue) -> bool) -> u64 {
    struct Counter<F>(F);

    impl<'de, F: Fn(&RawValue) -> bool> Visitor<'de> for Counter<F> {
        type Value = u64;

        fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
            out.write_str("an array")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<u64, A::Error> {
            let mut count = 0;
            while let Some(item) = items.next_element()? {
                count += u64::from(self.0(item));
            }
            Ok(count)
        }
    }

    array.and_then(|array| array.deserialize_seq(Counter(passes)).ok()).unwrap_or(0)
}
