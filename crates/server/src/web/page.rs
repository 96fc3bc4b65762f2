//! What all of the dashboard's pages share. `maud` escapes every name.
//!
//! The script matches elements from one refresh to the next by `data-key`, and never reorders the children
//! of one that is `data-steady`.

use std::time::Duration;

use maud::{DOCTYPE, Html, html};
use quotapool_admission::Time;
use quotapool_proto::{GetStatusResponse, PoolStatus, StoreState, TeamStatus, words::compact};

use super::{
    address::{Address, RANGES},
    chart::{self, Unit},
    past::Past,
};
use crate::history::OTHERS;

const MAX_USAGE_ROWS: usize = 25;
const MAX_INCIDENTS: usize = 30;

pub(super) struct Page<'a> {
    pub address: &'a Address,
    pub status: &'a GetStatusResponse,
    /// Absent in an overview of several teams.
    pub past: Option<&'a Past>,
    /// Says so if history may not outlast a restart.
    pub warning: &'a str,
}

/// How much something is amiss, the worst first.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Tone {
    Bad,
    Warn,
    Good,
}

impl Tone {
    pub fn of_pool(pool: &PoolStatus) -> Self {
        match () {
            () if pool.paused_seconds > 0.0 || !pool.denied_callers.is_empty() => Self::Bad,
            () if pool.waiters() > 0 => Self::Warn,
            () => Self::Good,
        }
    }

    pub fn of_team(team: &TeamStatus) -> Self {
        match () {
            () if team.store() == StoreState::Outage => Self::Bad,
            () if !team.is_sound() => Self::Warn,
            () => Self::Good,
        }
    }

    pub fn class(self) -> &'static str {
        ["state bad", "state warn", "state good"][self as usize]
    }
}

pub(super) fn mistake(message: &str) -> Html {
    let main = html! {
        section { p.state.bad { "Nothing to show: " (message) "." } p { a href="." { "Go to the overview" } } }
    };
    frame(&Address::default(), "", main)
}

fn frame(address: &Address, colours: &str, main: Html) -> Html {
    let subject = [&address.caller, &address.model].into_iter().find(|name| !name.is_empty());
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { @if let Some(subject) = subject { (subject) " · " } "quotapool" }
                link rel="icon" href="data:,";
                link rel="stylesheet" href="dashboard.css";
                script src="dashboard.js" type="module" {}
            }
            body {
                header {
                    h1 { a href="." { "quotapool" } }
                    @if !address.team.is_empty() {
                        a href=(address.link(&address.team, "", "")) { "Team " bdi { (address.team) } }
                    }
                    span #live { "Live" }
                }
                p #stale role="alert" hidden { span #cause {} " " span #age {} " " a #sign-in hidden { "Sign in" } }
                main data-colours=(colours) { (main) }
                div #tip role="status" hidden {}
            }
        }
    }
}

impl Page<'_> {
    pub fn render(&self) -> Html {
        let main = match (self.address.caller.is_empty(), self.address.model.is_empty()) {
            (false, _) => self.caller(),
            (_, false) => self.pool(),
            _ => self.overview(),
        };
        frame(
            self.address,
            &self.past.map(|past| past.coloured.join("\n")).unwrap_or_default(),
            main,
        )
    }

    pub fn pool_link(&self, team: &str, model: &str) -> Html {
        html! { a href=(self.address.link(team, model, "")) { bdi { (model) } } }
    }

    pub fn caller_link(&self, team: &str, caller: &str) -> Html {
        match caller {
            OTHERS => html! { "smaller callers" },
            _ => html! { a href=(self.address.link(team, "", caller)) { bdi { (caller) } } },
        }
    }

    /// The charts, who used what, and the incidents. The charts have the limits of `pool`, if there is one.
    pub fn history(&self, pool: Option<&PoolStatus>) -> Html {
        let Some(past) = self.past else { return Html::default() };
        let limit = |of: fn(&PoolStatus) -> u64| {
            pool.map(|pool| (of(pool), Duration::from_secs_f64(pool.window_seconds)))
        };
        html! {
            section data-key="usage" {
                div.heading {
                    h2 { "Usage" small { "as calls end, in UTC" } }
                    nav aria-label="Range" {
                        @for range in &RANGES {
                            @let current = (range.key == past.range.key).then_some("page");
                            a href=(self.address.with_range(range)) aria-current=[current] { (range.label) }
                        }
                    }
                }
                @if past.is_reachable {
                    div.pair {
                        (chart::draw(past, Unit::Tokens, limit(|pool| pool.token_limit)))
                        (chart::draw(past, Unit::Requests, limit(|pool| pool.request_limit)))
                    }
                    ul.legend { li { i.refusal {} "429s" } li { i.pause {} "pause" } li { i.outage {} "Redis outage" } }
                    (self.usage(past))
                    @if !self.warning.is_empty() { p.quiet data-key="warning" { (self.warning) } }
                } @else {
                    p.quiet { "History is out of reach until Redis is back. What is used meanwhile will then be added." }
                }
            }
            @if !past.incidents.is_empty() { (incidents(past)) }
        }
    }

    fn usage(&self, past: &Past) -> Html {
        let (team, is_by_caller) = (&self.address.team, self.address.caller.is_empty());
        let link = |name| {
            if is_by_caller { self.caller_link(team, name) } else { self.pool_link(team, name) }
        };
        let count = |count: i64| compact(count.max(0) as u64);
        html! {
            @if past.totals.is_empty() { p.quiet { "No call has ended in this time." } } @else {
                table {
                    thead { tr {
                        th { @if is_by_caller { "Caller" } @else { "Pool" } }
                        th { "Requests" } th { "Input" } th.wide { "Of it cached" } th { "Output" }
                    } }
                    tbody data-steady {
                        @for (name, counts) in past.totals.iter().take(MAX_USAGE_ROWS) {
                            tr data-key=(name) {
                                td { i class=(past.colour_of(name)) {} (link(name)) }
                                td { (count(counts.requests)) }
                                td { (count(counts.input)) }
                                td.wide { (count(counts.cached_input)) }
                                td { (count(counts.output)) }
                            }
                        }
                    }
                }
                @if let left_out @ 1.. = past.totals.len().saturating_sub(MAX_USAGE_ROWS) {
                    p.quiet { (left_out) " smaller ones are left out. " code { "quotapool usage" } " lists all." }
                }
            }
        }
    }
}

fn incidents(past: &Past) -> Html {
    html! {
        section data-key="incidents" {
            h2 { "Incidents" small { "the latest first, in UTC" } }
            ul.incidents {
                @for incident in past.incidents.iter().take(MAX_INCIDENTS) {
                    li data-key={ (incident.kind) " " (incident.from_ms) " " (incident.model) " " (incident.caller) } {
                        time { (chart::utc(Time::from_millis(incident.from_ms), "%b %-d, %T")) }
                        span { i class=[chart::mark_of(incident).map(|(class, _)| class)] {} (incident.describe()) }
                    }
                }
            }
            @if let left_out @ 1.. = past.incidents.len().saturating_sub(MAX_INCIDENTS) {
                p.quiet { (left_out) " earlier ones show when you point at the chart." }
            }
        }
    }
}
