//! Edits a streamed body a line at a time, however it was chunked.

use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use reqwest::Body;

/// Each line keeps its ending. An unfinished line is held back only while its start `needs_whole_line`,
/// and is otherwise edited in parts.
pub(crate) fn map_lines(
    body: Body,
    needs_whole_line: fn(&[u8]) -> bool,
    mut edit: impl FnMut(Bytes) -> Bytes + Send + 'static,
) -> Body {
    let mut unfinished = BytesMut::new();
    let chunks = body.into_data_stream().map(Some).chain(stream::iter([None]));
    let edited = chunks.map(move |chunk| {
        let Some(mut chunk) = chunk.transpose()? else {
            return Ok(edit(unfinished.split().freeze()));
        };
        let mut output = BytesMut::with_capacity(chunk.len());
        while let Some(index) = memchr::memchr2(b'\n', b'\r', &chunk) {
            let mut line = chunk.split_to(index + 1);
            if !unfinished.is_empty() {
                unfinished.extend_from_slice(&line);
                line = unfinished.split().freeze();
            }
            output.extend_from_slice(&edit(line));
        }
        unfinished.extend_from_slice(&chunk);
        if !unfinished.is_empty() && !needs_whole_line(&unfinished) {
            output.extend_from_slice(&edit(unfinished.split().freeze()));
        }
        reqwest::Result::Ok(output.freeze())
    });
    Body::wrap_stream(
        edited.filter(|chunk| std::future::ready(!chunk.as_ref().is_ok_and(Bytes::is_empty))),
    )
}
