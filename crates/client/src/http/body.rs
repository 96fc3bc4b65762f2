//! Reads what metering needs from a call's body, and makes the two edits that it may need.

use std::{collections::BTreeMap, convert::Infallible, ops::Range};

use bytes::Bytes;
use futures_util::stream;
use quotapool_proto::profile::{BATCH_TIER, FAST_TIER, Profile};
use serde_json::{Value, value::RawValue};

use super::{
    fields::{Fields, count_items},
    refusal::Refusal,
    route::Api,
    size::Size,
};

const OUTPUT_CAPS: [&str; 3] = ["max_output_tokens", "max_completion_tokens", "max_tokens"];
/// All that a count endpoint needs to size a call.
const COUNTED_FIELDS: [&str; 8] = [
    "model",
    "input",
    "messages",
    "instructions",
    "system",
    "tools",
    "previous_response_id",
    "conversation",
];
const OTHER_FIELDS: [&str; 17] = [
    "background",
    "best_of",
    "completion_window",
    "context_management",
    "functions",
    "n",
    "prompt",
    "response_format",
    "speed",
    "store",
    "stream",
    "stream_options",
    "suffix",
    "text",
    "thread",
    "truncation",
    "web_search_options",
];

/// What the provider puts before a call's own input.
#[derive(Clone, Debug)]
pub(super) enum History {
    Response(String),
    Conversation(String),
    /// The last message of an Anthropic thread, which no count endpoint resolves.
    Thread(String),
}

impl History {
    pub fn get_id(&self) -> &str {
        let (Self::Response(id) | Self::Conversation(id) | Self::Thread(id)) = self;
        id
    }
}

/// Replaces a part of the body.
type Edit = (Range<usize>, String);

#[derive(Default)]
pub(super) struct CallBody {
    bytes: Bytes,
    pub model: Option<String>,
    /// Present in JSON only.
    model_at: Option<Range<usize>>,
    /// Zero for none.
    pub output_cap: u64,
    pub streams: bool,
    pub background: bool,
    /// The provider keeps the response, so a later call may chain from it.
    pub stored: bool,
    pub history: Option<History>,
    /// The provider was asked to drop or compact history as it sees fit.
    pub may_shrink: bool,
    pub size: Size,
    /// Empty unless the call asks for a tier that may have a limit of its own.
    pub service_tier: &'static str,
    /// Asks a chat stream for the usage that its caller did not ask for.
    pub usage_edit: Option<Edit>,
}

impl CallBody {
    pub fn from_json(api: Api, bytes: Bytes) -> Result<Self, Refusal> {
        let names = [&COUNTED_FIELDS[..], &OUTPUT_CAPS, &OTHER_FIELDS].concat();
        let fields = Fields::pick(&bytes, &names).map_err(|error| match error.is_data() {
            true => Refusal::invalid("the request body is not a JSON object"),
            false => Refusal::invalid(format!("the request body is not a JSON object: {error}")),
        })?;
        let streams = fields.get("stream")? == Some(true);
        let background = api == Api::Responses && fields.get("background")? == Some(true);
        // One prompt may be a list of token ids, and several a list of strings or of lists.
        let prompts = count_items(fields.raw("prompt"), |item| item.get().starts_with(['"', '[']));
        let answers =
            fields.largest(&["n", "best_of"])?.unwrap_or(1).saturating_mul(prompts.max(1));
        let hides_usage = streams && matches!(api, Api::Chat | Api::Completions);
        let history = history(&fields)?;
        let get_text = |name| fields.get::<&str>(name).ok().flatten();
        Ok(Self {
            model: fields.get("model")?,
            model_at: fields.raw("model").map(|model| place(&bytes, model)),
            output_cap: answers.saturating_mul(fields.largest(&OUTPUT_CAPS)?.unwrap_or(0)),
            streams,
            background,
            stored: api == Api::Responses && fields.get("store")? != Some(false)
                || api == Api::Messages && fields.raw("thread").is_some(),
            may_shrink: fields.raw("context_management").is_some()
                || fields.raw("truncation").is_some_and(|mode| mode.get() == "\"auto\""),
            size: match api {
                Api::Media | Api::Count => Size::default(),
                Api::Unknown => Size::of_any(&bytes),
                _ => Size::of(&fields, history.is_some()),
            },
            history,
            service_tier: match (get_text("completion_window"), get_text("speed")) {
                (Some("2h" | "8h"), _) if background => BATCH_TIER,
                (_, Some("fast")) => FAST_TIER,
                _ => "",
            },
            usage_edit: hides_usage.then(|| usage_edit(&bytes, &fields)).flatten(),
            bytes: bytes.clone(),
        })
    }

    /// For a body that names no model, or is not understood.
    pub fn from_opaque(bytes: Bytes) -> Self {
        Self { bytes, ..Self::default() }
    }

    /// Images and audio are sent as a form, of which only the model matters here.
    pub async fn from_form(boundary: String, bytes: Bytes) -> Self {
        let whole = stream::iter([Ok::<_, Infallible>(bytes.clone())]);
        let (mut form, mut model) = (multer::Multipart::new(whole, boundary), None);
        while let Ok(Some(field)) = form.next_field().await {
            if field.name() == Some("model") {
                model = field.text().await.ok();
            }
        }
        Self { bytes, model, ..Self::default() }
    }

    /// Refuses what this provider would, before the call waits for room.
    pub fn check(&self, profile: &Profile) -> Result<(), Refusal> {
        match profile.max_background_bytes.filter(|_| self.background) {
            Some(_) if self.streams => {
                Err(Refusal::invalid("a background call cannot stream; follow it by its id"))
            }
            Some(max_bytes) if self.bytes.len() > max_bytes => {
                Err(Refusal::too_large("a background call's body", max_bytes))
            }
            _ => Ok(()),
        }
    }

    /// Whether the provider may keep an object that the reply names.
    pub fn may_create_object(&self, api: Api) -> bool {
        self.stored
            || self.background
            || matches!(self.history, Some(History::Conversation(_)))
            || !matches!(
                api,
                Api::Responses | Api::Chat | Api::Completions | Api::Messages | Api::Embeddings
            )
    }

    /// Whether this provider may cache the prompt.
    pub fn is_cacheable(&self, profile: &Profile) -> bool {
        !profile.needs_cache_markers
            || memchr::memmem::find(&self.bytes, b"\"cache_control\"").is_some()
    }

    /// Whether it can be sent to a fallback model, which takes an edit.
    pub fn can_change_model(&self) -> bool {
        self.model_at.is_some() || self.model.is_none()
    }

    /// The body to send. Every byte that need not change stays as it came.
    pub fn to_send(&self, fallback: Option<&str>) -> Bytes {
        let fallback = self.model_at.clone().zip(fallback.map(|to| Value::from(to).to_string()));
        let mut edits: Vec<_> = fallback.iter().chain(&self.usage_edit).collect();
        if edits.is_empty() {
            return self.bytes.clone();
        }
        edits.sort_by_key(|(place, _)| place.start);
        let (mut parts, mut from) = (Vec::new(), 0);
        for (place, text) in edits {
            parts.extend([&self.bytes[from..place.start], text.as_bytes()]);
            from = place.end;
        }
        parts.push(&self.bytes[from..]);
        parts.concat().into()
    }

    pub fn for_counting(&self) -> serde_json::Result<Vec<u8>> {
        let fields = Fields::pick(&self.bytes, &COUNTED_FIELDS)?;
        let present = COUNTED_FIELDS.iter().filter_map(|name| Some((name, fields.raw(name)?)));
        serde_json::to_vec(&BTreeMap::from_iter(present))
    }
}

fn place(body: &[u8], value: &RawValue) -> Range<usize> {
    let start = value.get().as_ptr().addr() - body.as_ptr().addr();
    start..start + value.get().len()
}

fn history(fields: &Fields) -> Result<Option<History>, Refusal> {
    let conversation = fields.raw("conversation").and_then(|conversation| {
        serde_json::from_str(conversation.get()).ok().or_else(|| Fields::inner(conversation, "id"))
    });
    let previous = fields.get("previous_response_id")?.map(History::Response);
    let thread =
        fields.raw("thread").and_then(|thread| Fields::inner(thread, "previous_message_id"));
    Ok(previous.or(conversation.map(History::Conversation)).or(thread.map(History::Thread)))
}

/// Options that are no object are left for the provider to refuse.
fn usage_edit(body: &[u8], fields: &Fields) -> Option<Edit> {
    const ASKED: &str = r#""include_usage":true"#;
    let Some(options) = fields.written("stream_options") else {
        let end = place(body, fields.raw("stream")?).end;
        return Some((end..end, format!(r#","stream_options":{{{ASKED}}}"#)));
    };
    let (text, at) = (options.get(), place(body, options));
    if text == "null" || text.strip_prefix('{')?.trim_start() == "}" {
        return Some((at, format!("{{{ASKED}}}")));
    }
    match Fields::pick(text.as_bytes(), &["include_usage"]).ok()?.written("include_usage") {
        Some(asked) => (asked.get() != "true").then(|| (place(body, asked), "true".into())),
        None => Some((at.start + 1..at.start + 1, format!("{ASKED},"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sent(body: &str, fallback: Option<&str>) -> String {
        let body = CallBody::from_json(Api::Chat, body.to_owned().into()).unwrap();
        String::from_utf8(body.to_send(fallback).into()).unwrap()
    }

    #[test]
    fn only_the_model_and_the_usage_option_are_ever_edited() {
        let plain = r#" { "z":1.10, "model" : "a", "messages":[{"model":"a"}] }"#;
        assert_eq!(sent(plain, None), plain);
        assert_eq!(sent(plain, Some("b")), plain.replacen(r#""a""#, r#""b""#, 1));
        assert_eq!(
            sent(r#"{"model":"a","stream":true}"#, Some("b")),
            r#"{"model":"b","stream":true,"stream_options":{"include_usage":true}}"#
        );
        for (options, edited) in [
            (r#"{"x":1}"#, r#"{"include_usage":true,"x":1}"#),
            (r#"{"x":1, "include_usage": false}"#, r#"{"x":1, "include_usage": true}"#),
            ("{ }", r#"{"include_usage":true}"#),
            ("null", r#"{"include_usage":true}"#),
            ("7", "7"),
        ] {
            let body = |options| format!(r#"{{"stream_options":{options},"stream":true}}"#);
            assert_eq!(sent(&body(options), None), body(edited));
        }
    }
}
