//! What a provider's reply says of its call, from a whole body or from a stream's events.

use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::{
    output::estimate_delta_tokens,
    stream_error::StreamError,
    usage::{Counts, Iterations, UsageFields},
};

/// Events without any of these are most of a stream, and are not parsed.
const TELLING_WORDS: [&[u8]; 3] = [b"usage", b"\"error\"", b"\"response\""];
/// Ends both `finish_reason` and `stop_reason`. Within a string, the quote would be escaped.
const STOP_FIELD_END: &[u8] = b"_reason\":";

#[derive(Debug, Default)]
pub(super) struct Reading {
    pub response_id: Option<String>,
    /// The response is `queued` or `in_progress`.
    pub running: bool,
    /// The reply said that the call is over.
    pub ended: bool,
    pub has_failed: bool,
    /// A failure that arrived inside a 200.
    pub error: Option<StreamError>,
    pub is_stream: bool,
    pub output_began: bool,
    /// Estimated from the text of a stream's deltas.
    pub seen_output_tokens: u64,
    /// The caller hung up, or the connection broke.
    pub was_cut: bool,
    /// The highest of each count so far. They are cumulative, and a later zero is no correction.
    pub counts: Counts,
    pub iterations: Option<Iterations>,
    /// The latest chunk that has a field for its reason to stop gave one.
    has_stopped: bool,
    /// Usage came once the output had stopped, and so is no running total.
    has_final_usage: bool,
}

/// The fields of every API, at any level. Each is read apart, so that one in an unknown shape
/// does not hide the others.
#[derive(Deserialize)]
struct Shape<'a> {
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    #[serde(rename = "type")]
    kind: Option<&'a RawValue>,
    status: Option<&'a RawValue>,
    usage: Option<&'a RawValue>,
    choices: Option<&'a RawValue>,
    response: Option<&'a RawValue>,
    message: Option<&'a RawValue>,
    error: Option<&'a RawValue>,
    x_groq: Option<&'a RawValue>,
}

fn read<'a, T: Deserialize<'a>>(value: Option<&'a RawValue>) -> Option<T> {
    serde_json::from_str(value?.get()).ok()
}

impl Reading {
    /// Whether the counts may be only running totals, since the reply did not reach its end.
    pub fn is_partial(&self) -> bool {
        self.was_cut && !self.has_final_usage
    }

    /// For an API that may write no tokens, and then reports no count of them.
    pub fn without_output(&self) -> Self {
        let counts = Counts { output: self.counts.output.or(Some(0)), ..self.counts };
        Self { counts, ..Self::default() }
    }

    pub fn body(&mut self, json: &[u8]) {
        if let Ok(shape) = serde_json::from_slice(json) {
            self.take_in(&shape);
        }
    }

    /// Takes in an event's data. Returns whether it is a chat chunk that carries only usage.
    pub fn event(&mut self, data: &[u8]) -> bool {
        let has = |word| memchr::memmem::find(data, word).is_some();
        self.is_stream = true;
        if has(b"delta\"") {
            self.output_began = true;
            self.seen_output_tokens += estimate_delta_tokens(data);
        }
        self.ended |= data.trim_ascii() == b"[DONE]" || data.len() < 64 && has(b"\"message_stop\"");
        if let Some(at) = memchr::memmem::rfind(data, STOP_FIELD_END) {
            self.has_stopped =
                data[at + STOP_FIELD_END.len()..].trim_ascii_start().starts_with(b"\"");
            self.has_final_usage &= self.has_stopped;
        }
        let shape = TELLING_WORDS.into_iter().any(has).then(|| serde_json::from_slice(data).ok());
        let Some(Some::<Shape>(shape)) = shape else { return false };
        if shape.error.is_none() && read(shape.kind) == Some("error") {
            self.record_error(serde_json::from_slice(data).unwrap_or_default());
            return false;
        }
        let inner = [shape.response, shape.message, shape.x_groq].into_iter().filter_map(read);
        inner.for_each(|inner| self.take_in(&inner));
        if shape.message.is_some() {
            // `message_start` counts the output before there is any.
            self.counts.output = None;
        }
        self.take_in(&Shape { id: None, status: None, ..shape });
        shape.usage.and(read::<[(); 0]>(shape.choices)).is_some()
    }

    /// Whether the provider refused the call for a rate limit, before any output.
    pub fn is_rate_limited(&self) -> bool {
        !self.has_output() && self.error.as_ref().is_some_and(StreamError::is_rate_limit)
    }

    pub fn has_output(&self) -> bool {
        self.seen_output_tokens > 0 || self.counts.output.is_some_and(|tokens| tokens > 0)
    }

    fn record_error(&mut self, error: Value) {
        if !self.error.as_ref().is_some_and(StreamError::is_rate_limit) {
            self.error = Some(StreamError::new(error));
        }
    }

    fn take_in(&mut self, shape: &Shape) {
        self.response_id = read(shape.id).or(self.response_id.take());
        if let Some::<&str>(status) = read(shape.status) {
            self.running = ["queued", "in_progress"].contains(&status);
            self.has_failed = status == "failed";
            self.ended |= ["completed", "incomplete", "failed", "cancelled"].contains(&status);
        }
        // Azure sends two events for one failure, in either order, and only one may name the cause.
        if let Some(error @ Value::Object(_)) = read(shape.error) {
            self.record_error(error);
        }
        if let Some::<UsageFields>(usage) = read(shape.usage).filter(|_| !self.running) {
            self.counts = self.counts.max(usage.get_counts());
            self.iterations = usage.sum_iterations().or(self.iterations.take());
            self.has_final_usage = self.has_stopped;
        }
    }
}
