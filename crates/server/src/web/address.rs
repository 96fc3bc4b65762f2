//! Which page is asked for, and links to the others.

use serde::Deserialize;

use crate::history::Ring;

/// A span of time that a chart can show.
pub(super) struct Range {
    pub key: &'static str,
    pub label: &'static str,
    pub ring: Ring,
    pub steps: u64,
    /// For the chart's axis, in `strftime` terms.
    pub tick_format: &'static str,
}

pub(super) const RANGES: [Range; 5] = [
    Range {
        key: "15m",
        label: "15 min",
        ring: Ring::QUARTER_MINUTES,
        steps: 60,
        tick_format: "%R",
    },
    Range { key: "1h", label: "Hour", ring: Ring::MINUTES, steps: 60, tick_format: "%R" },
    Range { key: "24h", label: "Day", ring: Ring::QUARTER_HOURS, steps: 96, tick_format: "%R" },
    Range { key: "7d", label: "Week", ring: Ring::HOURS, steps: 168, tick_format: "%a %R" },
    Range { key: "30d", label: "Month", ring: Ring::DAYS, steps: 32, tick_format: "%b %-d" },
];

/// The query. With a `model` it is a pool's page, with a `caller` a caller's, and with neither the overview.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Address {
    pub team: String,
    pub model: String,
    pub caller: String,
    pub range: String,
    /// The name that has each colour in the page that is being refreshed, a line each.
    pub colours: String,
}

impl Address {
    pub fn range(&self) -> &'static Range {
        RANGES.iter().find(|range| range.key == self.range).unwrap_or(&RANGES[0])
    }

    /// Links keep the range.
    pub fn link(&self, team: &str, model: &str, caller: &str) -> String {
        link([team, model, caller, &self.range])
    }

    pub fn with_range(&self, range: &Range) -> String {
        link([&self.team, &self.model, &self.caller, range.key])
    }
}

fn link(values: [&str; 4]) -> String {
    let pairs = ["team", "model", "caller", "range"].into_iter().zip(values);
    let mut query = url::form_urlencoded::Serializer::for_suffix("?".to_owned(), 1);
    query.extend_pairs(pairs.filter(|(_, value)| !value.is_empty())).finish()
}
