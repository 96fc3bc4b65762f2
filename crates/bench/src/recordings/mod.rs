//! Replays recorded provider traffic, and prints where the mock or the gateway disagrees with it.
//!
//! Each disagreement is given a cause by a rule. One that no rule covers fails the command.

mod counts;
mod headers;
mod replies;
mod upstream;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

#[derive(clap::Args)]
pub struct Args {
    /// Holds meta-responses.csv, openai-output-cap.csv, responses.jsonl and limit-headers.jsonl
    directory: PathBuf,
}

/// The result of one comparison over one file.
struct Comparison {
    title: String,
    row_count: usize,
    disagreements: Vec<Disagreement>,
}

struct Disagreement {
    line: usize,
    detail: String,
    cause: Option<&'static str>,
}

pub async fn run(args: Args) -> Result<()> {
    let directory = &args.directory;
    let mut comparisons = vec![
        counts::compare_meta_counts(&directory.join("meta-responses.csv"))?,
        counts::compare_openai_caps(&directory.join("openai-output-cap.csv"))?,
    ];
    comparisons.extend(replies::compare_replies(&directory.join("responses.jsonl")).await?);
    comparisons.extend(headers::compare_headers(&directory.join("limit-headers.jsonl")).await?);
    comparisons.iter().for_each(print_comparison);
    let all = comparisons.iter().flat_map(|comparison| &comparison.disagreements);
    let unexplained_count = all.filter(|disagreement| disagreement.cause.is_none()).count();
    ensure!(unexplained_count == 0, "{unexplained_count} disagreements have no known cause");
    Ok(())
}

fn print_comparison(comparison: &Comparison) {
    let Comparison { title, row_count, disagreements } = comparison;
    println!("{title}: {} of {row_count} agree", row_count - disagreements.len());
    let mut by_cause = BTreeMap::<_, Vec<_>>::new();
    for disagreement in disagreements {
        by_cause.entry(disagreement.cause).or_default().push(disagreement);
    }
    for (cause, disagreements) in by_cause {
        println!("  {} ({})", cause.unwrap_or("NO KNOWN CAUSE"), disagreements.len());
        for Disagreement { line, detail, .. } in disagreements {
            println!("    line {line}: {detail}");
        }
    }
}

fn read_text(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

fn read_csv<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
    let text = read_text(path)?;
    let rows = csv::Reader::from_reader(text.as_bytes()).into_deserialize();
    rows.collect::<Result<_, _>>().with_context(|| path.display().to_string())
}

fn read_json_lines<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
    let text = read_text(path)?;
    let rows = serde_json::Deserializer::from_str(&text).into_iter();
    rows.collect::<Result<_, _>>().with_context(|| path.display().to_string())
}
