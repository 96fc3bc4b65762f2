//! Finds the object IDs in a JSON document, and replaces them without changing any other byte.

use std::{collections::BTreeMap, ops::Range};

use serde_bytes::ByteBuf;
use serde_json::{Value, value::RawValue};

use super::cipher::MARKER;

/// The value of each of these names a stored object, or is a list of such names.
const OBJECT_KEYS: [&str; 20] = [
    "assistant_id",
    "container",
    "container_id",
    "conversation",
    "error_file_id",
    "file_id",
    "file_ids",
    "input_file_id",
    "output_file_id",
    "previous_response_id",
    "remixed_from_video_id",
    "result_files",
    "skill_id",
    "training_file",
    "upload_id",
    "user_profile_id",
    "validation_file",
    "vector_store_id",
    "vector_store_ids",
    "video_id",
];
/// The `id` within each of these does.
const OBJECT_PARENTS: [&str; 6] = ["audio", "container", "conversation", "file", "thread", "video"];
/// In a reply, these and the `id` within [`REPLY_PARENTS`] name the reply's own object and its items.
const REPLY_KEYS: [&str; 9] = [
    "approval_request_id",
    "first_id",
    "item_id",
    "last_id",
    "message_id",
    "next_page",
    "response_id",
    "run_id",
    "thread_id",
];
const REPLY_PARENTS: [&str; 6] = ["", "data", "item", "message", "output", "response"];
/// These hold the caller's own data, whose keys mean nothing to the provider. So do any metadata and a
/// tool call's `input`.
const DATA_KEYS: [&str; 7] = [
    "arguments",
    "attributes",
    "filters",
    "input_examples",
    "input_schema",
    "parameters",
    "schema",
];
const ITEM_REFERENCE: &str = "\"item_reference\"";
/// No API nests an ID deeper. Each level is parsed again, so this also bounds the time.
const MAX_DEPTH: u32 = 16;

/// No key that matters here is longer, nor the part of a value up to the end of [`MARKER`].
const MAX_PEEK_BYTES: usize = 32;

/// Where a string is.
#[derive(Clone, Copy, Default)]
pub(super) struct Field<'a> {
    pub key: &'a str,
    pub parent: &'a str,
    /// Its object is only a reference to a stored item.
    pub is_item_reference: bool,
}

impl Field<'_> {
    /// Whether `value` is an object's ID here, and not a keyword or a built-in skill.
    pub fn names_object(self, value: &str) -> bool {
        self.is_for_object()
            && !["", "auto"].contains(&value)
            && (self.key != "skill_id" || value.contains('_'))
    }

    fn is_for_object(self) -> bool {
        // A prompt's variables have the caller's own names.
        OBJECT_KEYS.contains(&self.key) && self.parent != "variables"
            || self.key == "id" && (self.is_item_reference || OBJECT_PARENTS.contains(&self.parent))
            || (self.parent, self.key) == ("thread", "previous_message_id")
    }

    pub fn names_reply_or_item(self) -> bool {
        REPLY_KEYS.contains(&self.key) || self.key == "id" && REPLY_PARENTS.contains(&self.parent)
    }

    fn may_hold_id(self) -> bool {
        ["id", "ids", "results_url"].iter().any(|end| self.key.ends_with(end))
            || self.is_for_object()
            || self.names_reply_or_item()
    }
}

/// Returns the edited document, or `None` if `replace` changes nothing or `json` is not valid. Unless
/// it `visits_all`, it may skip the fields that neither name an object nor hold an encrypted ID.
pub(super) fn replace_ids(
    json: &[u8],
    visits_all: bool,
    replace: &mut dyn FnMut(Field, &str) -> Option<String>,
) -> Option<Vec<u8>> {
    let mut visitor =
        Visitor { start_address: json.as_ptr().addr(), visits_all, replace, edits: Vec::new() };
    if may_have_ids(json, visits_all) {
        visitor.visit_object(serde_json::from_slice(json).ok()?, "", 0);
    }
    visitor.edits.sort_by_key(|(range, _)| range.start);
    apply_edits(json, &visitor.edits)
}

/// `edits` are in order.
pub(super) fn apply_edits(bytes: &[u8], edits: &[(Range<usize>, String)]) -> Option<Vec<u8>> {
    let (mut parts, mut start) = (Vec::new(), 0);
    for (range, text) in edits {
        parts.extend([&bytes[start..range.start], text.as_bytes()]);
        start = range.end;
    }
    parts.push(&bytes[start..]);
    (!edits.is_empty()).then(|| parts.concat())
}

/// Whether parsing `json` may find an ID. It looks only around colons, so most bodies cost one fast scan.
fn may_have_ids(json: &[u8], visits_all: bool) -> bool {
    memchr::memchr_iter(b':', json).any(|index| {
        // In a string, a quote would follow a backslash.
        let Some(before) = json[..index]
            .trim_ascii_end()
            .strip_suffix(b"\"")
            .filter(|before| !before.ends_with(b"\\"))
        else {
            return false;
        };
        let key = before[before.len().saturating_sub(MAX_PEEK_BYTES)..]
            .rsplit(|byte| *byte == b'"')
            .next()
            .unwrap_or_default();
        let value = json[index + 1..].trim_ascii_start();
        let is_in = |names: &[&str]| names.iter().any(|name| name.as_bytes() == key);
        let is_encrypted = || {
            value[..value.len().min(MAX_PEEK_BYTES)]
                .windows(MARKER.len())
                .any(|part| part == MARKER.as_bytes())
        };
        let is_lone_id = || {
            let after_value = value.splitn(3, |byte| *byte == b'"').nth(2);
            before
                .strip_suffix(b"\"id")
                .is_some_and(|before| before.trim_ascii_end().ends_with(b"{"))
                && after_value.is_some_and(|rest| rest.trim_ascii_start().starts_with(b"}"))
        };
        let is_escaped = key.contains(&b'\\') || key.len() == MAX_PEEK_BYTES;
        is_escaped
            || is_in(&OBJECT_KEYS)
            || is_in(&OBJECT_PARENTS)
            || value.starts_with(ITEM_REFERENCE.as_bytes())
            || (key.ends_with(b"id") || key.ends_with(b"ids"))
                && (visits_all || is_encrypted() || is_lone_id())
    })
}

struct Visitor<'a> {
    start_address: usize,
    visits_all: bool,
    replace: &'a mut dyn FnMut(Field, &str) -> Option<String>,
    edits: Vec<(Range<usize>, String)>,
}

impl Visitor<'_> {
    fn visit_object(&mut self, object: BTreeMap<ByteBuf, &RawValue>, parent: &str, depth: u32) {
        let is_item_reference = match object.get(serde_bytes::Bytes::new(b"type")) {
            Some(kind) => kind.get() == ITEM_REFERENCE,
            None => object.len() == 1 && ["input", "items"].contains(&parent),
        };
        // Keys are read as bytes, so that one with a lone surrogate does not hide the others.
        for (key, value) in
            object.iter().filter_map(|(key, value)| Some((str::from_utf8(key).ok()?, value)))
        {
            let is_data = DATA_KEYS.contains(&key)
                || key.ends_with("metadata")
                || key == "input" && value.get().starts_with('{');
            if !is_data {
                self.visit_value(value, Field { key, parent, is_item_reference }, depth + 1);
            }
        }
    }

    fn visit_value(&mut self, value: &RawValue, field: Field, depth: u32) -> Option<()> {
        let text = value.get();
        let is_relevant = || {
            depth < MAX_DEPTH
                && (field.may_hold_id()
                    || OBJECT_PARENTS.contains(&field.key)
                    || may_have_ids(text.as_bytes(), self.visits_all))
        };
        match text.as_bytes()[0] {
            b'"' if field.may_hold_id() => {
                let replacement =
                    (self.replace)(field, &serde_json::from_str::<String>(text).ok()?)?;
                let start = text.as_ptr().addr() - self.start_address;
                self.edits.push((start..start + text.len(), Value::from(replacement).to_string()));
            }
            b'[' if is_relevant() => {
                for element in serde_json::from_str::<Vec<&RawValue>>(text).ok()? {
                    self.visit_value(element, field, depth + 1);
                }
            }
            b'{' if is_relevant() => {
                self.visit_object(serde_json::from_str(text).ok()?, field.key, depth)
            }
            _ => {}
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_fields_that_name_objects_are_replaced() {
        let json = r#"{ "z": 1.10, "previous_response\u005fid": "A", "conversation": {"id": "A"},
            "tools": [{"vector_store_ids": ["A", "A"], "parameters": {"file_id": "a"}}],
            "client_metadata": {"file_id": "a"}, "thread": {"previous_message_id": "A"}, "previous_message_id": "a",
            "prompt": {"variables": {"conversation": "a"}}, "container": {"skills": [{"skill_id": "pptx"}]},
            "input": [{"type": "item_reference", "id": "A"}, { "id": "A" },
                      {"id": "a", "content": [{"\ud800": 1, "file_id": "A"}]},
                      {"type": "tool_use", "input": {"file_id": "a"}, "text": "\"file_id\": \"a\""}] }"#;
        let edited = replace_ids(json.as_bytes(), false, &mut |field, id| {
            field.names_object(id).then(|| "new".into())
        });
        assert_eq!(String::from_utf8(edited.unwrap()).unwrap(), json.replace(r#""A""#, r#""new""#));
    }
}
