//! Object IDs in multipart forms: in their fields, and in the lines of a batch's input file.

use std::collections::BTreeMap;

use bytes::Bytes;
use memchr::memmem;
use reqwest::Body;
use serde_json::value::RawValue;

use super::{
    IdCodec,
    fields::{self, Field},
};
use crate::lines;

/// An upload's memory is not counted as held, so it is kept near that of its connection.
const MAX_LINE_BYTES: usize = 1 << 20;
const MAX_ID_BYTES: usize = 512;
const BATCH_KEYS: [&str; 4] = ["body", "custom_id", "method", "url"];
const FIELD_START: &[u8] = b"form-data; name=\"";

/// Like [`fields::replace_ids`], for fields with names such as `file_id` or `video[id]`.
pub(super) fn replace_form_ids(
    form: &[u8],
    replace: &mut dyn FnMut(Field, &str) -> Option<String>,
) -> Option<Vec<u8>> {
    let edits = memmem::find_iter(form, FIELD_START).filter_map(|index| {
        let start = index + FIELD_START.len();
        let text = form[start..form.len().min(start + MAX_ID_BYTES)].utf8_chunks().next()?.valid();
        let (name, rest) = text.split_once('"')?;
        let value = rest.strip_prefix("\r\n\r\n")?.split_once("\r\n--")?.0;
        let mut keys = name.rsplit(['[', ']']).filter(|key| !key.is_empty());
        let field = Field {
            key: keys.next()?,
            parent: keys.next().unwrap_or_default(),
            ..Field::default()
        };
        let value_start = value.as_ptr().addr() - form.as_ptr().addr();
        Some((value_start..value_start + value.len(), replace(field, value)?))
    });
    fields::apply_edits(form, &Vec::from_iter(edits))
}

impl IdCodec {
    /// Streams an upload, and decrypts the IDs in any line that is a request of a batch.
    pub fn decrypt_upload(self, body: Body) -> Body {
        let is_request = |start: &[u8]| {
            start.len() < MAX_LINE_BYTES && start.trim_ascii_start().starts_with(b"{")
        };
        lines::map_lines(body, is_request, move |line| {
            self.decrypt_batch_line(&line).unwrap_or(line)
        })
    }

    /// The upload's length has been sent already, so the line is padded. It is also too late to refuse
    /// the upload, so an ID that the caller may not use is emptied, and the provider fails that line.
    fn decrypt_batch_line(&self, line: &[u8]) -> Option<Bytes> {
        memmem::find(line, b"\"custom_id\"")?;
        let json = line.trim_ascii_end();
        let request: BTreeMap<&str, &RawValue> = serde_json::from_slice(json).ok()?;
        request.keys().eq(&BATCH_KEYS).then_some(())?;
        let mut replace =
            |field: Field, id: &str| self.resolve_field(field, id).unwrap_or(Some(String::new()));
        let mut edited = fields::replace_ids(json, false, &mut replace)?;
        edited.resize(json.len(), b' ');
        Some([&edited, &line[json.len()..]].concat().into())
    }
}
