//! Use over time, as stacked bars of inline SVG, with incidents marked.

use std::{fmt::Write, time::Duration};

use jiff::Timestamp;
use maud::{Html, html};
use quotapool_admission::Time;
use quotapool_proto::{
    Incident, IncidentKind,
    words::{compact, span},
};

use super::past::{COLOURS, Past};
use crate::history::Counts;

const HEIGHT: f64 = 100.0;
const TIME_TICKS: u32 = 4;
const MAX_INCIDENTS_PER_TIP: usize = 3;
/// A limit that is further above the bars than this would flatten them, and is only stated.
const MAX_LIMIT_FACTOR: f64 = 5.0;

#[derive(Clone, Copy)]
pub(super) enum Unit {
    Tokens,
    Requests,
}

impl Unit {
    fn of(self, counts: &Counts) -> f64 {
        match self {
            Self::Tokens => counts.sum_tokens().max(0) as f64,
            Self::Requests => counts.requests.max(0) as f64,
        }
    }

    fn sum(self, counts: &[Counts]) -> f64 {
        counts.iter().map(|counts| self.of(counts)).sum()
    }
}

pub(super) fn utc(time: Time, format: &str) -> String {
    (Timestamp::UNIX_EPOCH + time).strftime(format).to_string()
}

/// `limit` is an amount and the window that it is for.
pub(super) fn draw(past: &Past, unit: Unit, limit: Option<(u64, Duration)>) -> Html {
    let (step, steps) = (past.range.ring.step, past.bars.len());
    let title =
        format!("{} in each {}", ["Tokens", "Requests"][unit as usize], span(step.as_secs_f64()));
    let highest = past.bars.iter().map(|bar| unit.sum(bar)).fold(0.0, f64::max);
    // A step that is shorter than the window may take all of the window's limit.
    let limit = limit.filter(|(amount, _)| *amount > 0);
    let line = limit
        .filter(|(_, window)| step >= *window)
        .map(|(amount, window)| amount as f64 * step.div_duration_f64(window));
    let line = line.filter(|line| *line <= MAX_LIMIT_FACTOR * highest);
    let top = round_up(highest.max(line.unwrap_or(0.0)));
    let y = |amount: f64| format!("{:.2}", HEIGHT * amount / top);
    let x = |ms: u64| {
        Time::from_millis(ms).saturating_sub(past.from).div_duration_f64(step).min(steps as f64)
    };
    html! {
        figure data-key=(unit as u8) {
            figcaption {
                b { (title) }
                @if let Some((amount, window)) = limit {
                    span { "The limit is " (compact(amount)) " in " (span(window.as_secs_f64())) }
                }
            }
            div.scale { @for amount in [top, top / 2.0, 0.0] { span { (compact(amount as u64)) } } }
            // Its y axis points up.
            svg viewBox={ "0 0 " (steps) " " (HEIGHT) } preserveAspectRatio="none" tabindex="0" role="img"
                aria-label={ (title) ". The arrow keys read out each bar." } {
                @for height in [HEIGHT / 2.0, HEIGHT] { line.grid x2=(steps) y1=(height) y2=(height) {} }
                @for (index, bar) in past.bars.iter().enumerate() {
                    g data-tip=(tip(past, unit, index)) {
                        rect.slot x=(index) width="1" height=(HEIGHT) {}
                        @for (colour, counts) in bar.iter().enumerate().filter(|(_, counts)| unit.of(counts) > 0.0) {
                            rect class={ "c" (colour) } x={ (index) ".08" } width="0.84"
                                y=(y(unit.sum(&bar[..colour]))) height=(y(unit.of(counts))) {}
                        }
                    }
                }
                @for incident in &past.incidents {
                    @if let Some((class, height)) = mark_of(incident) {
                        @let (from, until) = (x(incident.from_ms), x(incident.until_ms));
                        rect class={ "mark " (class) } x=(format!("{from:.3}")) y=(HEIGHT - height)
                            width=(format!("{:.3}", (until - from).max(0.01))) height=(height) {}
                    }
                }
                @if let Some(line) = line { line.limit x2=(steps) y1=(y(line)) y2=(y(line)) {} }
            }
            div.times {
                @for tick in 0..TIME_TICKS {
                    span { (utc(past.from + step * steps as u32 * tick / TIME_TICKS, past.range.tick_format)) }
                }
                span { "now" }
            }
        }
    }
}

/// An incident's CSS class, and how far down from the top it is drawn.
pub(super) fn mark_of(incident: &Incident) -> Option<(&'static str, f64)> {
    match incident.kind() {
        IncidentKind::ProviderRefusal => Some(("refusal", 5.0)),
        IncidentKind::Pause => Some(("pause", HEIGHT)),
        IncidentKind::Outage => Some(("outage", HEIGHT)),
        IncidentKind::Denial | IncidentKind::Throttle | IncidentKind::Unspecified => None,
    }
}

fn tip(past: &Past, unit: Unit, index: usize) -> String {
    let (step, bar) = (past.range.ring.step, &past.bars[index]);
    let (from, noun) = (past.from + step * index as u32, ["tokens", "requests"][unit as usize]);
    let mut tip =
        format!("{} UTC: {} {noun}", utc(from, "%b %-d, %T"), compact(unit.sum(bar) as u64));
    let mut add = |line: String| write!(tip, "\n{line}").expect("a string takes any text");
    for (colour, counts) in bar.iter().enumerate().rev().filter(|(_, counts)| unit.of(counts) > 0.0)
    {
        let name = if colour < COLOURS { &past.coloured[colour] } else { "all others" };
        add(format!("{name}: {}", compact(unit.of(counts) as u64)));
    }
    let is_then = |incident: &&Incident| {
        Time::from_millis(incident.from_ms) < from + step
            && Time::from_millis(incident.until_ms) >= from
    };
    past.incidents
        .iter()
        .filter(is_then)
        .take(MAX_INCIDENTS_PER_TIP)
        .for_each(|incident| add(incident.describe()));
    tip
}

/// To an amount whose half is round too.
fn round_up(amount: f64) -> f64 {
    let power = 10_f64.powf(amount.max(1.0).log10().floor());
    let tops = [1.2, 1.6, 2.0, 3.0, 4.0, 6.0, 8.0].map(|factor| (factor * power).round());
    tops.into_iter().find(|top| *top >= amount && top % 2.0 == 0.0).unwrap_or(10.0 * power)
}
