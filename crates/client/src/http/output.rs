//! Tells a stream's output from the events that precede it, and estimates its tokens.

use memchr::memmem;
use serde_json::Value;

use super::fields::Fields;

const BYTES_PER_TOKEN: usize = 4;
/// The fields that hold a delta's text, in any API.
const TEXT_FIELDS: [&[u8]; 6] = [
    b"delta\":",
    b"\"text\":",
    b"content\":",
    b"\"thinking\":",
    b"\"partial_json\":",
    b"\"arguments\":",
];
const OPENING_EVENT_TYPES: [&str; 5] =
    ["response.created", "response.queued", "response.in_progress", "message_start", "ping"];

/// Whether an event may come before a refusal, since it shows no work.
pub(super) fn is_opening_event(data: &[u8]) -> bool {
    let Ok(fields) = Fields::pick(data, &["type", "choices", "usage"]) else {
        return data.trim_ascii().is_empty();
    };
    if let Ok(Some::<&str>(kind)) = fields.get("type") {
        return OPENING_EVENT_TYPES.contains(&kind);
    }
    let has_only_role = |choice: &Value| {
        let mut delta = choice["delta"].as_object().into_iter().flatten();
        choice["finish_reason"].is_null()
            && choice["text"].is_null()
            && delta.all(|(name, value)| name == "role" || value.is_null() || value == "")
    };
    let choices = fields.get::<Vec<Value>>("choices").ok().flatten();
    fields.raw("usage").is_none()
        && choices.is_some_and(|choices| choices.iter().all(has_only_role))
}

/// The tokens of a delta event's text. It does not parse the event, since most of a stream is deltas.
pub(super) fn estimate_delta_tokens(data: &[u8]) -> u64 {
    let text = TEXT_FIELDS.into_iter().find_map(|field| {
        let start = memmem::find(data, field)? + field.len();
        data[start..].trim_ascii_start().strip_prefix(b"\"")
    });
    let Some(text) = text else { return 0 };
    let end = memchr::memchr_iter(b'"', text).find(|&index| index == 0 || text[index - 1] != b'\\');
    match end.unwrap_or(text.len()) {
        0 => 0,
        byte_count => (byte_count / BYTES_PER_TOKEN).max(1) as u64,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_is_found_in_each_api() {
        for (event, is_opening, tokens) in [
            (r#"{"type":"response.created","response":{}}"#, true, 0),
            (r#"{"type":"response.output_text.delta","delta":"12345678"}"#, false, 2),
            (
                r#"{"type":"content_block_delta","delta":{"type":"text_delta","text":"a \"b\" c d"}}"#,
                false,
                2,
            ),
            (r#"{"choices":[{"delta":{"role":"assistant","content":""}}]}"#, true, 0),
            (r#"{"choices":[],"prompt_filter_results":[]}"#, true, 0),
            (r#"{"choices": [{"delta": {"content": "a"}}]}"#, false, 1),
            ("", true, 0),
            ("[DONE]", false, 0),
        ] {
            let data = event.as_bytes();
            assert_eq!(
                (is_opening_event(data), estimate_delta_tokens(data)),
                (is_opening, tokens),
                "{event}"
            );
        }
    }
}
