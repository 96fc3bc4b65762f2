//! Reads request traces as people export them.
//!
//! A trace is CSV (with commas, semicolons or tabs) or JSON Lines, of at most [`MAX_BYTES`]. Rows
//! may be in any order. Column names are matched without regard to case or punctuation, and other
//! columns are ignored:
//!
//! | Source | Time | Input | Output |
//! |---|---|---|---|
//! | Native | `arrival_ms` | `input_tokens` | `output_tokens` |
//! | Azure | `TIMESTAMP` | `ContextTokens` | `GeneratedTokens` |
//! | BurstGPT | `Timestamp`, in seconds | `Request tokens` | `Response tokens` |
//! | Mooncake | `timestamp`, in milliseconds | `input_length` | `output_length` |
//! | Chat usage logs | `timestamp`, in seconds | `prompt_tokens` | `completion_tokens` |
//!
//! A time is a number or ISO 8601, which is read as UTC when it has no offset.
//!
//! The columns `session_id`, `cached_input_tokens`, `duration_ms` and `think_ms` are optional. A trace
//! with `session_id` needs no time, and its rows are then in order within each session.

mod columns;
mod formats;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use crate::CallSpec;

/// The largest trace that is read, since it is held in memory to be sorted.
pub const MAX_BYTES: u64 = 256 << 20;

#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    #[error("cannot read {file}: {cause}")]
    Unreadable { file: String, cause: io::Error },
    #[error("{file} is larger than {} MiB; replay a part of it, cut with `head`", MAX_BYTES >> 20)]
    TooLarge { file: String },
    #[error("{file} has no rows; a trace needs a time, input tokens and output tokens per call")]
    Empty { file: String },
    #[error("{file}, line {line}: {problem}")]
    BadRow { file: String, line: usize, problem: String },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    /// Since the trace's first arrival.
    pub arrival: Duration,
    pub call: CallSpec,
}

/// At least one row, in order of arrival.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trace {
    rows: Vec<Row>,
    has_arrival_times: bool,
}

impl Trace {
    pub fn read(path: impl AsRef<Path>) -> Result<Self, TraceError> {
        let file = path.as_ref().display().to_string();
        let mut bytes = Vec::new();
        match File::open(path).and_then(|open| open.take(MAX_BYTES + 1).read_to_end(&mut bytes)) {
            Err(cause) => Err(TraceError::Unreadable { file, cause }),
            Ok(length) if length as u64 > MAX_BYTES => Err(TraceError::TooLarge { file }),
            // The columns that matter are ASCII; others may be in any encoding.
            Ok(_) => Self::parse(&String::from_utf8_lossy(&bytes), &file),
        }
    }

    /// `file` is only for error messages.
    pub fn parse(text: &str, file: &str) -> Result<Self, TraceError> {
        let text = text.trim_start_matches('\u{feff}');
        let parsed = if text.trim_start().starts_with(['{', '[']) {
            formats::json_lines(text)
        } else {
            formats::delimited(text)
        };
        let mut rows = parsed.map_err(|formats::BadRow { line, problem }| TraceError::BadRow {
            file: file.to_owned(),
            line,
            problem,
        })?;
        rows.sort_by_key(|row| row.time);
        let first = rows.first().ok_or_else(|| TraceError::Empty { file: file.to_owned() })?.time;
        let mut session_indexes = HashMap::new();
        let rebased = rows.into_iter().map(|row| {
            let next_index = session_indexes.len() as u32;
            let session_index =
                row.session_id.map(|id| *session_indexes.entry(id).or_insert(next_index));
            let arrival = row.time.zip(first).map(|(time, first)| (time - first).unsigned_abs());
            Row {
                arrival: arrival.unwrap_or_default(),
                call: CallSpec { session_index, ..row.call },
            }
        });
        Ok(Self { rows: rebased.collect(), has_arrival_times: first.is_some() })
    }

    /// Lowers each think time to at most `max`, so that no worker idles through a night.
    pub fn limit_think_times(&mut self, max: Duration) {
        self.rows.iter_mut().for_each(|row| row.call.think_time = row.call.think_time.min(max));
    }

    pub fn has_arrival_times(&self) -> bool {
        self.has_arrival_times
    }

    /// The same sizes in turn, at other times. There must be at least one, and they must be in order.
    pub fn at_times(&self, arrivals: impl IntoIterator<Item = Duration>) -> Self {
        let rows = arrivals.into_iter().zip(self.rows.iter().cycle());
        Self {
            rows: rows.map(|(arrival, row)| Row { arrival, ..*row }).collect(),
            has_arrival_times: true,
        }
    }

    pub fn rows(&self) -> &[Row] {
        &self.rows
    }
}
