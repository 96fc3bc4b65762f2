//! A first guess at a request's input tokens, from its text and its count of attachments.

use std::{
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
};

use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::{
    fields::{Fields, count_items},
    tokens::TextTokens,
};

const TOKENS_PER_MESSAGE: f64 = 3.0;
/// The provider wraps tool definitions in instructions of its own.
const TOOL_PREAMBLE_TOKENS: f64 = 250.0;
/// Bytes are no guide to an attachment's tokens, so each kind has a flat price.
const IMAGE_TOKENS: f64 = 1500.0;
const FILE_TOKENS: f64 = 4000.0;
const SEALED_REASONING_TOKENS: f64 = 500.0;
/// How much of a string is looked at, to tell base64 from prose or one conversation from another.
const HEAD_BYTES: usize = 256;
/// How the base64 of every PDF begins.
const PDF_BASE64: &str = "JVBERi";

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Size {
    pub text: f64,
    /// The flat prices of all attachments, of which `files` are files.
    pub attachments: f64,
    pub files: u32,
    /// The provider may run a tool itself, such as a web search.
    pub has_hosted_tools: bool,
    /// The part of `text` that a chained call does not inherit: instructions and tools.
    pub preamble: f64,
    /// A digest of all up to the first user message, which every turn of a conversation repeats.
    /// A chained call shows only its own turn, and so has none.
    pub conversation: Option<u64>,
}

/// What a request may hold more of than it shows.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub(super) enum Hidden {
    Files,
    OtherAttachments,
    ToolRounds,
}

impl Size {
    pub fn of(fields: &Fields, is_chained: bool) -> Self {
        let mut tally = Tally::default();
        let present = |names: &'static [&str]| names.iter().filter_map(|name| fields.raw(name));
        // Names and punctuation count too, in a schema.
        for schema in present(&["tools", "functions", "response_format", "text"]) {
            tally.text.add(schema.get());
        }
        if fields.raw("tools").is_some_and(|tools| tools.get().contains('{')) {
            tally.size.text += TOOL_PREAMBLE_TOKENS;
        }
        present(&["instructions", "system"]).for_each(|raw| tally.walk(raw));
        let preamble = tally.total().text;
        present(&["input", "messages", "prompt", "suffix"]).for_each(|raw| tally.walk(raw));
        let is_hosted = |tool: &RawValue| {
            Fields::inner(tool, "type").is_some_and(|kind| !["function", "custom"].contains(&kind))
        };
        Self {
            preamble,
            has_hosted_tools: fields.raw("web_search_options").is_some()
                || count_items(fields.raw("tools"), is_hosted) > 0,
            conversation: (!is_chained).then(|| tally.opening.finish()),
            ..tally.total()
        }
    }

    /// For an API whose fields are not known, so that any of them may be input.
    pub fn of_any(json: &[u8]) -> Self {
        let mut tally = Tally::default();
        serde_json::from_slice(json).into_iter().for_each(|whole| tally.walk(whole));
        tally.total()
    }

    pub fn tokens(&self) -> f64 {
        self.text + self.attachments
    }

    /// The likeliest cause if the call turns out larger than it looks, and how many there are of it.
    pub fn hidden(&self) -> Option<(Hidden, f64)> {
        if self.files > 0 {
            Some((Hidden::Files, self.files.into()))
        } else if self.has_hosted_tools {
            Some((Hidden::ToolRounds, 1.0))
        } else {
            let count = self.attachments / IMAGE_TOKENS;
            (count > 0.0).then_some((Hidden::OtherAttachments, count))
        }
    }
}

#[derive(Default)]
struct Tally {
    /// Its `text` is only what no string shows.
    size: Size,
    text: TextTokens,
    opening: DefaultHasher,
    past_opening: bool,
}

impl Tally {
    fn total(&self) -> Size {
        Size { text: self.size.text + self.text.total(), ..self.size }
    }

    fn walk(&mut self, value: &RawValue) {
        let before = self.text.total();
        // Valid JSON can still be nested too deeply to walk, or hold half of a surrogate pair.
        if (Node { tally: self, key: Key::Other }).deserialize(value).is_err() {
            self.size.text -= self.text.total() - before;
            self.text.add(value.get());
        }
    }

    fn add_string(&mut self, key: Key, text: &str) {
        let head = &text.as_bytes()[..text.len().min(HEAD_BYTES)];
        if !self.past_opening && key != Key::Type {
            let tail = &text.as_bytes()[text.len().saturating_sub(HEAD_BYTES)..];
            (head, tail, text.len()).hash(&mut self.opening);
        }
        let is_base64 = || {
            head.len() == HEAD_BYTES
                && head.iter().all(|byte| byte.is_ascii_alphanumeric() || b"+/-_".contains(byte))
        };
        let key = if key == Key::Data && text.starts_with(PDF_BASE64) { Key::File } else { key };
        self.size.files += u32::from(key == Key::File);
        self.size.attachments += match key {
            Key::Image => IMAGE_TOKENS,
            Key::File => FILE_TOKENS,
            Key::Sealed => SEALED_REASONING_TOKENS,
            Key::Data if is_base64() => IMAGE_TOKENS,
            _ => return self.text.add(text),
        };
    }
}

/// What a field's name says about its value.
#[derive(Clone, Copy, PartialEq, serde::Deserialize)]
#[serde(field_identifier, rename_all = "snake_case")]
enum Key {
    Role,
    /// It is left out of a conversation's digest, since a client moves its cache markers with each turn.
    #[serde(alias = "ttl")]
    Type,
    Url,
    #[serde(rename = "image_url")]
    Image,
    #[serde(rename = "file_data", alias = "file_id", alias = "file_url", alias = "video_url")]
    File,
    #[serde(rename = "encrypted_content", alias = "signature")]
    Sealed,
    /// Inline media in some places, and plain text in others.
    #[serde(alias = "result")]
    Data,
    Source,
    #[serde(other)]
    Other,
}

/// Walks a value without building it. Returns whether it is the role `user`.
struct Node<'a> {
    tally: &'a mut Tally,
    key: Key,
}

impl<'de> DeserializeSeed<'de> for Node<'_> {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<bool, D::Error> {
        input.deserialize_any(self)
    }
}

macro_rules! weightless {
    ($($method:ident($($kind:ty)?)),+) => {$(
        fn $method<E>(self $(, _: $kind)?) -> Result<bool, E> {
            Ok(false)
        }
    )+};
}

impl<'de> Visitor<'de> for Node<'_> {
    type Value = bool;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("any JSON")
    }

    weightless!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_f64(f64));

    /// Embeddings and completions take token ids in place of text.
    fn visit_u64<E>(self, _: u64) -> Result<bool, E> {
        self.tally.size.text += 1.0;
        Ok(false)
    }

    fn visit_str<E>(self, text: &str) -> Result<bool, E> {
        self.tally.add_string(self.key, text);
        Ok(self.key == Key::Role && text == "user")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<bool, A::Error> {
        while items.next_element_seed(Node { tally: self.tally, key: Key::Other })?.is_some() {}
        Ok(false)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<bool, A::Error> {
        let mut is_users = false;
        while let Some(key) = fields.next_key()? {
            let key = match (self.key, key) {
                (Key::Image | Key::File, Key::Url) => self.key,
                (Key::Source, Key::Url) => Key::Image,
                _ => key,
            };
            if key == Key::Role {
                self.tally.size.text += TOKENS_PER_MESSAGE;
            }
            is_users |= fields.next_value_seed(Node { tally: self.tally, key })?;
        }
        self.tally.past_opening |= is_users;
        Ok(false)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::{
        super::{body::CallBody, route::Api},
        *,
    };

    fn size(body: Value) -> Size {
        CallBody::from_json(Api::Responses, body.to_string().into()).unwrap().size
    }

    #[test]
    fn attachments_have_a_flat_price_in_every_shape() {
        let base64 = "QUJD".repeat(100_000);
        let url = format!("data:image/png;base64,{base64}");
        for part in [
            json!({ "type": "input_image", "image_url": url }),
            json!({ "type": "image_url", "image_url": { "url": url, "detail": "high" } }),
            json!({ "type": "image", "source": { "type": "base64", "data": base64 } }),
            json!({ "type": "image", "source": { "type": "url", "url": "https://a.test/b.png" } }),
            json!({ "type": "input_file", "file_data": url }),
            json!({ "type": "file", "file": { "file_id": "file-1" } }),
            json!({ "type": "input_audio", "input_audio": { "data": base64 } }),
            json!({ "type": "reasoning", "encrypted_content": base64 }),
        ] {
            let tokens = size(json!({ "input": [{ "role": "user", "content": [part] }] })).tokens();
            assert!((500.0..4100.0).contains(&tokens), "{tokens} for {}", part["type"]);
        }
    }

    #[test]
    fn instructions_tools_history_and_other_scripts_all_count() {
        let prose = " the".repeat(1000);
        for body in [
            json!({ "instructions": prose }),
            json!({ "system": [{ "text": prose }] }),
            json!({ "tools": [{ "description": " the".repeat(750) }] }),
            json!({ "messages": [{ "role": "tool", "content": { "data": prose } }] }),
            json!({ "input": "漢字".repeat(665) }),
        ] {
            let tokens = size(body.clone()).tokens();
            assert!((990.0..1020.0).contains(&tokens), "{tokens} for {body}");
        }
    }

    #[test]
    fn a_cache_marker_is_no_part_of_the_digest_and_the_end_of_a_long_message_is() {
        let compute_digest = |content| {
            size(json!({ "messages": [{ "role": "user", "content": content }] })).conversation
        };
        let marked = json!([{ "type": "text", "text": "a", "cache_control": { "type": "ephemeral", "ttl": "1h" } }]);
        assert_eq!(compute_digest(marked), compute_digest(json!("a")));
        let [first, second] = ["a", "b"].map(|end| compute_digest(json!(" the".repeat(999) + end)));
        assert_ne!(first, second);
    }

    #[test]
    fn turns_of_one_conversation_share_its_digest() {
        let turns = |texts: &[&str]| {
            let messages = texts.iter().map(|text| json!({ "content": text, "role": "user" }));
            size(json!({ "system": "be brief", "messages": Vec::from_iter(messages) })).conversation
        };
        assert_eq!(turns(&["a"]), turns(&["a", "b"]));
        assert_ne!(turns(&["a"]), turns(&["b", "a"]));
    }
}
