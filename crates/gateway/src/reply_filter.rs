//! What a reply to a held key goes through: the key is cut out, and object IDs are encrypted.

use std::sync::Arc;

use axum::http::{self, header};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http_body_util::BodyExt;
use quotapool_client::Client;
use reqwest::{Body, Response};

use crate::{
    credentials::remove_headers_with,
    lines,
    objects::{IdCodec, lists, localize_results_urls},
    redaction::redact_key,
};

/// A stream's final event holds the whole response.
const MAX_EVENT_BYTES: usize = 64 << 20;
const BINARY_TYPES: [&str; 5] =
    ["application/binary", "application/octet-stream", "audio/", "image/", "video/"];
const LINE_TYPES: [&str; 3] = ["text/event-stream", "application/jsonl", "application/x-ndjson"];

pub(crate) struct ReplyFilter {
    pub key: Arc<str>,
    pub codec: Option<IdCodec>,
    /// The provider may keep the object that the reply is.
    pub is_stored: bool,
    /// A success is a file's content, which must stay as it was uploaded.
    pub is_download: bool,
    pub is_messages_batch: bool,
    /// Present if the reply's object may show in a list, and so has to be recorded.
    pub recorder: Option<Client>,
}

impl ReplyFilter {
    pub fn new(key: Arc<str>) -> Self {
        Self {
            key,
            codec: None,
            is_stored: false,
            is_download: false,
            is_messages_batch: false,
            recorder: None,
        }
    }

    pub async fn filter_reply(self, response: Response) -> reqwest::Result<Response> {
        let (mut head, body) = http::Response::<Body>::from(response).into_parts();
        remove_headers_with(&mut head.headers, &self.key);
        head.headers.remove(header::SET_COOKIE);
        let content_type = head
            .headers
            .get(header::CONTENT_TYPE)
            .map(|value| value.as_bytes().to_ascii_lowercase());
        let has_type = |types: &[&str]| {
            content_type
                .as_ref()
                .is_some_and(|name| types.iter().any(|start| name.starts_with(start.as_bytes())))
        };
        let is_error = !head.status.is_success();
        let body = if !is_error && (self.is_download || has_type(&BINARY_TYPES)) {
            body
        } else if is_error
            || self.recorder.is_some() && !has_type(&LINE_TYPES)
            || head.headers.contains_key(header::CONTENT_LENGTH)
        {
            let bytes = self
                .edit_whole(body.collect().await?.to_bytes(), is_error, has_type(&LINE_TYPES))
                .await;
            head.headers.insert(header::CONTENT_LENGTH, bytes.len().into());
            bytes.into()
        } else if has_type(&LINE_TYPES) {
            lines::map_lines(
                body,
                |start| start.len() < MAX_EVENT_BYTES,
                move |line| self.edit_line(line),
            )
        } else {
            self.edit_after_blanks(body)
        };
        Ok(http::Response::from_parts(head, body).into())
    }

    async fn edit_whole(&self, bytes: Bytes, is_error: bool, has_lines: bool) -> Bytes {
        if is_error {
            return redact_key(&bytes, self.key.as_bytes(), true).map_or(bytes, Bytes::from);
        } else if has_lines {
            let lines = bytes.split_inclusive(|byte| *byte == b'\n');
            return Vec::from_iter(lines.map(|line| self.edit_line(bytes.slice_ref(line))))
                .concat()
                .into();
        }
        let mut created_ids = Vec::new();
        let bytes = self.edit_json(bytes, 0, &mut created_ids);
        if let Some(client) = &self.recorder {
            lists::record_objects(client, created_ids).await;
        }
        bytes
    }

    fn edit_line(&self, line: Bytes) -> Bytes {
        if line.trim_ascii().is_empty() {
            return line;
        }
        let json_start = if line.starts_with(b"data:") { "data:".len() } else { 0 };
        self.edit_json(line, json_start, &mut Vec::new())
    }

    fn edit_json(&self, bytes: Bytes, json_start: usize, created_ids: &mut Vec<String>) -> Bytes {
        let bytes = redact_key(&bytes, self.key.as_bytes(), false).map_or(bytes, Bytes::from);
        let (prefix, json) = bytes.split_at(json_start.min(bytes.len()));
        let edited = match &self.codec {
            Some(codec) => codec.encrypt_reply(json, self.is_stored, created_ids),
            None if self.is_messages_batch => localize_results_urls(json),
            None => None,
        };
        edited.map(|edited| [prefix, &edited].concat().into()).unwrap_or(bytes)
    }

    /// A provider may keep a slow reply alive with blanks, which the caller must get as they come.
    fn edit_after_blanks(self, body: Body) -> Body {
        let chunks = stream::try_unfold(Some((self, body.into_data_stream())), async |state| {
            let Some((filter, mut rest)) = state else { return reqwest::Result::Ok(None) };
            let Some(first) = rest.try_next().await? else { return Ok(None) };
            if first.trim_ascii().is_empty() {
                return Ok(Some((first, Some((filter, rest)))));
            }
            let chunks: Vec<Bytes> = stream::iter([Ok(first)]).chain(rest).try_collect().await?;
            Ok(Some((filter.edit_json(chunks.concat().into(), 0, &mut Vec::new()), None)))
        });
        Body::wrap_stream(chunks)
    }
}
