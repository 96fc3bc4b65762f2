//! Splits CSV and JSON Lines into rows.

use serde_json::{Map, Value};

use super::columns::{Columns, RawRow};

const DELIMITERS: [u8; 3] = *b"\t;,";

pub(super) struct BadRow {
    pub line: usize,
    pub problem: String,
}

pub(super) fn delimited(text: &str) -> Result<Vec<RawRow>, BadRow> {
    let mut reader = csv::ReaderBuilder::new()
        .delimiter(delimiter(text))
        .has_headers(false)
        .flexible(true)
        .trim(csv::Trim::All)
        .from_reader(text.as_bytes());
    let mut record = csv::StringRecord::new();
    let mut header = None;
    let mut rows = Vec::new();
    loop {
        let offset = reader.position().byte() as usize;
        let bad_row = |problem| BadRow { line: line_of_record(text, offset), problem };
        if !reader.read_record(&mut record).map_err(|error| bad_row(error.to_string()))? {
            return Ok(rows);
        }
        if record.iter().all(str::is_empty) {
            continue;
        }
        match &header {
            None => header = Some(Columns::find(record.iter()).map_err(bad_row)?),
            Some(columns) => {
                let row = columns.read(|index| record.get(index).unwrap_or_default());
                rows.push(row.map_err(bad_row)?);
            }
        }
    }
}

pub(super) fn json_lines(text: &str) -> Result<Vec<RawRow>, BadRow> {
    (1..)
        .zip(text.lines())
        .filter(|(_, json)| !json.trim().is_empty())
        .map(|(line, json)| json_row(json).map_err(|problem| BadRow { line, problem }))
        .collect()
}

fn json_row(json: &str) -> Result<RawRow, String> {
    let object: Map<String, Value> = serde_json::from_str(json).map_err(|error| {
        format!("invalid JSON at column {}; write one object per line", error.column())
    })?;
    let values: Vec<&Value> = object.values().collect();
    Columns::find(object.keys().map(String::as_str))?.read(|index| match values[index] {
        Value::String(text) => text.trim().to_owned(),
        other => other.to_string(),
    })
}

fn delimiter(text: &str) -> u8 {
    let header = text.trim_start().lines().next().unwrap_or_default();
    let uses = |delimiter: &u8| header.bytes().filter(|byte| byte == delimiter).count();
    DELIMITERS.into_iter().max_by_key(uses).unwrap_or(b',')
}

/// The reader's own line number is that of the line ends it skips before a record.
fn line_of_record(text: &str, offset: usize) -> usize {
    let (before, after) = text.as_bytes().split_at(offset);
    let skipped = after.iter().take_while(|byte| matches!(byte, b'\r' | b'\n'));
    1 + before.iter().chain(skipped).filter(|byte| **byte == b'\n').count()
}
