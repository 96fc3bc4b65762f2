//! Cuts a stream of server-sent events into whole events, byte for byte, however it was chunked.

use std::borrow::Cow;

use bytes::{Bytes, BytesMut};

/// A final event holds the whole response. Past this, the bytes are passed on unread.
const MAX_EVENT_BYTES: usize = 64 << 20;

#[derive(Default)]
pub(super) struct Events {
    buffer: BytesMut,
    scanned: usize,
    line_began: usize,
    /// The last line ended in a carriage return, so a line feed may be the rest of that ending.
    after_return: bool,
}

impl Events {
    pub fn push(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    /// The next event, with the blank line that ends it.
    pub fn next(&mut self) -> Option<Bytes> {
        while let Some(found) = memchr::memchr2(b'\r', b'\n', &self.buffer[self.scanned..]) {
            let at = self.scanned + found;
            let is_blank = at == self.line_began;
            let ends_last_line = is_blank && self.after_return && self.buffer[at] == b'\n';
            self.scanned = at + if self.buffer[at..].starts_with(b"\r\n") { 2 } else { 1 };
            self.line_began = self.scanned;
            self.after_return = self.buffer[self.scanned - 1] == b'\r';
            if is_blank && !ends_last_line {
                return Some(self.take(self.scanned));
            }
        }
        self.scanned = self.buffer.len();
        (self.scanned > MAX_EVENT_BYTES).then(|| self.rest())
    }

    /// What has come since the last whole event.
    pub fn rest(&mut self) -> Bytes {
        self.take(self.buffer.len())
    }

    fn take(&mut self, length: usize) -> Bytes {
        (self.scanned, self.line_began) = (0, 0);
        self.buffer.split_to(length).freeze()
    }
}

/// An event's data, which may be spread over several lines.
pub(super) fn data(event: &[u8]) -> Cow<'_, [u8]> {
    let lines = event.split(|byte| b"\r\n".contains(byte));
    match lines.filter_map(|line| line.strip_prefix(b"data:")).collect::<Vec<_>>()[..] {
        [line] => line.into(),
        ref lines => lines.join(&b'\n').into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_come_out_whole_wherever_the_chunks_split() {
        for ending in ["\n", "\r\n", "\r"] {
            let text = "event: a\ndata: 1\n\n: ping\n\ndata:2\ndata:3\n\n".replace('\n', ending);
            for chunk_bytes in 1..=text.len() {
                let (mut events, mut whole) = (Events::default(), Vec::new());
                for chunk in text.as_bytes().chunks(chunk_bytes) {
                    events.push(chunk);
                    whole.extend(std::iter::from_fn(|| events.next()));
                }
                let read: Vec<_> = whole.iter().map(|event| data(event).to_vec()).collect();
                assert_eq!(read, [&b" 1"[..], b"", b"2\n3"], "{ending:?} by {chunk_bytes}");
                whole.push(events.rest());
                assert_eq!(whole.concat(), text.as_bytes());
            }
        }
    }
}
