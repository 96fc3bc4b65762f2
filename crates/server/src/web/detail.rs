//! The page of one pool, and that of one caller.

use std::cmp::Reverse;

use maud::{Html, html};
use quotapool_proto::{
    CallerStatus, PoolStatus,
    words::{compact, oldest_waits, span},
};

use super::page::{Page, Tone};

/// Callers that wait are listed beyond this.
const MAX_CALLER_ROWS: usize = 15;

impl Page<'_> {
    pub fn pool(&self) -> Html {
        let pool = self.status.pools.iter().find(|pool| pool.model == self.address.model);
        html! {
            section data-key="now" {
                h2 {
                    bdi { (self.address.model) }
                    @if let Some(pool) = pool { small { "over the last " (span(pool.window_seconds)) } }
                }
                (self.team_trouble())
                @if let Some(pool) = pool { (self.present(pool)) } @else { p.quiet { "It has had no call lately." } }
            }
            (self.history(pool))
            @if let Some(pool) = pool.filter(|pool| !pool.learned.is_empty()) {
                section data-key="learned" {
                    h2 { "How the provider counts" }
                    ul.quiet { @for line in &pool.learned { li { (line) } } }
                }
            }
        }
    }

    pub fn caller(&self) -> Html {
        let (team, name) = (&self.address.team, &self.address.caller);
        let throttle = self
            .status
            .teams
            .iter()
            .flat_map(|team| &team.throttles)
            .find(|throttle| throttle.caller == *name);
        let rows = Vec::from_iter(self.status.pools.iter().filter_map(|pool| {
            let caller = pool.callers.iter().find(|caller| caller.caller == *name)?;
            Some((&*pool.model, self.pool_link(team, &pool.model), caller))
        }));
        let (deed, flags) = match throttle {
            Some(_) => ("end the throttle", "--clear"),
            None => ("slow it", "--share 0.05 --for 30m"),
        };
        html! {
            section data-key="now" {
                h2 { bdi { (name) } small { "a caller, over the last window" } }
                (self.team_trouble())
                @if let Some(throttle) = throttle { p.state.warn data-key="throttle" { (throttle.describe()) } }
                @for pool in self.status.pools.iter().filter(|pool| pool.denied_callers.contains(name)) {
                    p.state.bad data-key={ "denied " (pool.model) } {
                        "Its calls to " (self.pool_link(team, &pool.model)) " were refused in the last minute."
                    }
                }
                @if rows.is_empty() { p.quiet { "It has no waiters, and is not among the 100 largest users of any pool." } }
                (live_table("Pool", rows))
                p.quiet data-key="advice" {
                    "An admin can " (deed) " with "
                    code { "quotapool throttle --team=" (quoted(team)) " " (flags) " -- " (quoted(name)) }
                }
            }
            (self.history(None))
        }
    }

    fn team_trouble(&self) -> Html {
        let unsound = self.status.teams.iter().filter(|team| !team.is_sound());
        html! { @for team in unsound { p class=(Tone::of_team(team).class()) data-key="team" { (team.health()) } } }
    }

    fn present(&self, pool: &PoolStatus) -> Html {
        let tile = |label: &str, value: String, note: String| html! { div { dt { (label) } dd { (value) small { (note) } } } };
        let of =
            |limit| if limit > 0 { format!("of {}", compact(limit)) } else { "no limit".into() };
        let listed = pool
            .callers
            .iter()
            .enumerate()
            .filter(|(rank, caller)| *rank < MAX_CALLER_ROWS || caller.waiters > 0);
        let mut rows = Vec::from_iter(listed.map(|(_, caller)| {
            (&*caller.caller, self.caller_link(&pool.team, &caller.caller), caller)
        }));
        rows.sort_by_key(|(.., caller)| Reverse(caller.waiters));
        let (tone, is_refusing) =
            (Tone::of_pool(pool), self.status.teams.iter().any(|team| team.refuses_calls));
        html! {
            @if !is_refusing || tone != Tone::Good { p class=(tone.class()) data-key="state" { (pool.state()) } }
            dl {
                (tile("Tokens", compact(pool.tokens_used), of(pool.token_limit)))
                (tile("Requests", compact(pool.requests_used), of(pool.request_limit)))
                @for limit in &pool.further_limits {
                    @let note = format!("of {} in {}", compact(limit.limit), span(limit.period_seconds));
                    (tile(&limit.measure.replace('_', " "), compact(limit.used), note))
                }
                (tile("In flight", compact(pool.in_flight), format!("{} tokens held", compact(pool.tokens_held))))
                (tile("Waiting", compact(pool.waiters()), format!("{} tokens protected", compact(pool.tokens_protected))))
                (tile("Oldest wait", span(pool.oldest_wait_seconds()), oldest_waits(&pool.queue)))
            }
            (live_table("Caller", rows))
        }
    }
}

/// Each row has a key, a link and its figures.
fn live_table(first_column: &str, rows: Vec<(&str, Html, &CallerStatus)>) -> Html {
    html! {
        @if !rows.is_empty() {
            table {
                thead { tr {
                    th { (first_column) } th { "Tokens" } th.wide { "Requests" } th.wide { "In flight" }
                    th { "Waiting" } th.text { "Oldest wait, and why" }
                } }
                tbody data-steady {
                    @for (key, link, caller) in rows {
                        tr data-key=(key) {
                            td { (link) }
                            td { (compact(caller.tokens_used)) }
                            td.wide { (compact(caller.requests_used)) }
                            td.wide { (caller.in_flight) }
                            td { (caller.waiters) }
                            td.text.why {
                                @if caller.waiters > 0 { (oldest_waits(&caller.queue)) ": " (caller.waiting_because) }
                            }
                        }
                    }
                }
            }
        }
    }
}

/// For a POSIX shell, since the command is there to be copied.
fn quoted(name: &str) -> String {
    match name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)) {
        true => name.into(),
        false => format!("'{}'", name.replace('\'', r"'\''")),
    }
}
