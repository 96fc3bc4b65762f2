//! `quotapool usage`.

use std::{
    borrow::Cow,
    io::{BufWriter, Write},
    time::Duration,
};

use anyhow::Result;
use clap::ValueEnum;
use indicatif::HumanCount;
use quotapool_client::proto::{GetUsageRequest, UsageRow};
use serde::{Serialize, Serializer, ser::SerializeMap};

use crate::{connect, table};

const COUNTS: [&str; 4] = ["requests", "input_tokens", "cached_input_tokens", "output_tokens"];
/// Nobody reads more in a terminal, and laying a table out is slow.
const MAX_TABLE_ROWS: usize = 2000;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quotapool usage
  quotapool usage --since 24h --by hour
  quotapool usage --since 90d --by caller,model,day --csv > usage.csv")]
pub struct Args {
    /// How far back to go. It is rounded out to a whole hour, or beyond a week to a whole day (UTC)
    #[arg(long, env = "QUOTAPOOL_SINCE", value_name = "DURATION", default_value = "7d")]
    since: humantime::Duration,
    /// What each row is for
    #[arg(
        long,
        env = "QUOTAPOOL_BY",
        value_enum,
        value_delimiter = ',',
        default_value = "caller,model"
    )]
    by: Vec<Key>,
    /// Print a JSON list of rows
    #[arg(long, env = "QUOTAPOOL_JSON", conflicts_with = "csv")]
    json: bool,
    /// Print CSV
    #[arg(long, env = "QUOTAPOOL_CSV")]
    csv: bool,
    #[command(flatten)]
    connect: connect::Args,
}

#[derive(Clone, Copy, ValueEnum)]
enum Key {
    Team,
    Model,
    Caller,
    Day,
    Hour,
}

impl Key {
    fn name(self) -> &'static str {
        ["team", "model", "caller", "day", "hour"][self as usize]
    }

    fn of(self, row: &UsageRow) -> &str {
        [&row.team, &row.model, &row.caller, &row.day, &row.hour][self as usize]
    }
}

fn counts(row: &UsageRow) -> [u64; 4] {
    [row.requests, row.input_tokens, row.cached_input_tokens, row.output_tokens]
}

struct JsonRow<'a>(&'a [Key], &'a UsageRow);

impl Serialize for JsonRow<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let mut map = out.serialize_map(None)?;
        self.0.iter().try_for_each(|key| map.serialize_entry(key.name(), key.of(self.1)))?;
        COUNTS
            .iter()
            .zip(counts(self.1))
            .try_for_each(|(name, count)| map.serialize_entry(name, &count))?;
        map.end()
    }
}

pub async fn run(args: Args) -> Result<()> {
    let request = GetUsageRequest {
        team: args.connect.team.clone().unwrap_or_default(),
        since: Some(Duration::from(args.since).try_into()?),
        by: args.by.iter().map(|key| key.name().into()).collect(),
    };
    let usage = args.connect.builder()?.build()?.usage(request).await?;
    let (mut out, keys) =
        (BufWriter::with_capacity(1 << 16, std::io::stdout().lock()), &args.by[..]);
    let header = || keys.iter().map(|key| key.name()).chain(COUNTS);
    if args.json {
        let rows = Vec::from_iter(usage.rows.iter().map(|row| JsonRow(keys, row)));
        serde_json::to_writer_pretty(&mut out, &rows).map_err(std::io::Error::from)?;
        writeln!(out)?;
    } else if args.csv {
        let mut csv = csv::WriterBuilder::new().has_headers(false).from_writer(Vec::new());
        csv.write_record(header())?;
        for row in &usage.rows {
            csv.serialize((
                Vec::from_iter(keys.iter().map(|key| as_text(key.of(row)))),
                counts(row),
            ))?;
        }
        out.write_all(&csv.into_inner()?)?;
    } else {
        let from = jiff::Timestamp::from_second(usage.from.unwrap_or_default().seconds)?;
        let rows = usage.rows.iter().take(MAX_TABLE_ROWS).map(|row| {
            let names = keys.iter().map(|key| key.of(row).to_owned());
            Vec::from_iter(names.chain(counts(row).map(|count| HumanCount(count).to_string())))
        });
        writeln!(out, "Since {} UTC:", from.strftime("%F %R"))?;
        writeln!(
            out,
            "{}",
            table::numbers(
                keys.len(),
                Vec::from_iter(header().map(|name| name.replace('_', " "))),
                rows
            )
        )?;
        if usage.rows.len() > MAX_TABLE_ROWS {
            writeln!(
                out,
                "{} more rows are left out. --csv and --json have all.",
                usage.rows.len() - MAX_TABLE_ROWS
            )?;
        }
    }
    out.flush()?;
    if !usage.warning.is_empty() {
        eprintln!("{}", usage.warning);
    }
    Ok(())
}

/// A spreadsheet would run a name that begins like a formula.
fn as_text(name: &str) -> Cow<'_, str> {
    match name.trim_start().starts_with(['=', '+', '-', '@']) {
        true => format!("'{name}").into(),
        false => name.into(),
    }
}
