//! The first page: trouble, then the pools, then the team's history.

use std::cmp::Reverse;

use maud::{Html, html};
use quotapool_proto::{
    PoolStatus,
    words::{compact, span},
};

use super::page::{Page, Tone};

/// The rest are folded away, so that they do not fill a phone's screen.
const MAX_OPEN_TROUBLES: usize = 3;
const MAX_TROUBLES: usize = 100;
const MAX_POOLS: usize = 100;

/// A line about one team, pool or caller.
struct Trouble {
    /// The lowest comes first.
    rank: (Tone, u8),
    key: String,
    text: Html,
}

impl Page<'_> {
    pub fn overview(&self) -> Html {
        let mut pools = Vec::from_iter(
            self.status
                .pools
                .iter()
                .filter(|pool| pool.is_in_use() || Tone::of_pool(pool) != Tone::Good),
        );
        pools.sort_by_key(|pool| (Tone::of_pool(pool), Reverse((pool.fullness() * 1e3) as u32)));
        let left_out = pools.split_off(pools.len().min(MAX_POOLS)).len();
        pools.sort_by_key(|pool| (pool.paused_seconds == 0.0, &pool.team, &pool.model));
        let is_new = pools.is_empty() && self.past.is_none_or(|past| past.totals.is_empty());
        let troubles = self.troubles();
        let (open, folded) = troubles.split_at(troubles.len().min(MAX_OPEN_TROUBLES));
        html! {
            section data-key="trouble" {
                @if troubles.is_empty() {
                    p.state.good { "No pool is paused, nobody is waiting, and no call was refused in the last minute." }
                }
                (list(open))
                @if !folded.is_empty() { details { summary { (folded.len()) " more" } (list(folded)) } }
            }
            @if is_new { (self.first_call()) }
            @if !pools.is_empty() {
                section data-key="pools" {
                    h2 { "Pools" small { "over the last window" } }
                    table {
                        thead { tr {
                            th { "Pool" } th.text { "Used" } th.wide { "Tokens" } th.wide { "Requests" }
                            th.wide { "In flight" } th { "Waiting" } th { "Oldest wait" }
                        } }
                        tbody { @for pool in pools { (self.pool_row(pool)) } }
                    }
                    @if left_out > 0 { p.quiet { (left_out) " quieter pools are left out. Choose a team to see them." } }
                }
            }
            (self.history(None))
            (self.teams())
        }
    }

    fn team_of(&self, team: &str) -> Html {
        html! { @if self.status.teams.len() > 1 { small { bdi { (team) } } } }
    }

    fn troubles(&self) -> Vec<Trouble> {
        let mut lines = Vec::new();
        for team in &self.status.teams {
            let (name, link) = (&team.team, |caller| self.address.link(&team.team, "", caller));
            if Tone::of_team(team) != Tone::Good {
                let text =
                    html! { a href=(link("")) { "Team " bdi { (name) } } ": " (team.health()) };
                lines.push(Trouble {
                    rank: (Tone::of_team(team), 0),
                    key: format!("team {name}"),
                    text,
                });
            }
            for throttle in &team.throttles {
                let text = html! { a href=(link(&throttle.caller)) { (throttle.describe()) } (self.team_of(name)) };
                lines.push(Trouble {
                    rank: (Tone::Warn, 1),
                    key: format!("caller {name} {}", throttle.caller),
                    text,
                });
            }
        }
        for pool in self.status.pools.iter().filter(|pool| Tone::of_pool(pool) != Tone::Good) {
            let text = html! { (self.pool_link(&pool.team, &pool.model)) (self.team_of(&pool.team)) ": " (pool.state()) };
            let rank = (Tone::of_pool(pool), if pool.paused_seconds > 0.0 { 1 } else { 2 });
            lines.push(Trouble { rank, key: format!("pool {} {}", pool.team, pool.model), text });
        }
        lines.sort_by_key(|line| line.rank);
        lines
    }

    fn pool_row(&self, pool: &PoolStatus) -> Html {
        let of = |used, limit| {
            if limit > 0 {
                format!("{} of {}", compact(used), compact(limit))
            } else {
                compact(used)
            }
        };
        html! {
            tr data-key={ (pool.team) " " (pool.model) } {
                td {
                    (self.pool_link(&pool.team, &pool.model))
                    (self.team_of(&pool.team))
                    @if pool.paused_seconds > 0.0 { span.badge.bad { "paused" } }
                    @if pool.shadow { span.badge.warn { "shadow" } }
                }
                td.text {
                    progress.wide value=(format!("{:.2}", pool.fullness())) {}
                    (format!("{:.0}%", 100.0 * pool.fullness()))
                }
                td.wide { (of(pool.tokens_used, pool.token_limit)) }
                td.wide { (of(pool.requests_used, pool.request_limit)) }
                td.wide { (pool.in_flight) }
                td { (pool.waiters()) }
                td { @if pool.waiters() > 0 { (span(pool.oldest_wait_seconds())) } }
            }
        }
    }

    fn first_call(&self) -> Html {
        let is_plain = |model: &&str| {
            model.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte))
        };
        let models = self.status.pools.iter().map(|pool| &*pool.model).filter(is_plain);
        let model = models.max_by_key(|model| *model == "muse-wonder-1.0").unwrap_or("MODEL");
        html! {
            section data-key="first call" {
                h2 { "No calls yet" }
                p {
                    "Send one through a gateway, such as that of "
                    code { "quotapool serve --gateway 127.0.0.1:7413" } ". It will show here."
                }
                pre { code {
                    "curl http://127.0.0.1:7413/v1/responses -H \"Authorization: Bearer $MODEL_API_KEY\" \\\n"
                    "  -H 'Content-Type: application/json' -d '{\"model\": \"" (model) "\", \"input\": \"Hello\"}'"
                } }
            }
        }
    }

    fn teams(&self) -> Html {
        html! {
            footer.quiet data-key="teams" {
                @match &self.status.teams[..] {
                    [team] => (team.health()),
                    teams => {
                        "Choose a team for its history: "
                        @for team in teams { a href=(self.address.link(&team.team, "", "")) { bdi { (team.team) } } " " }
                    }
                }
            }
        }
    }
}

fn list(troubles: &[Trouble]) -> Html {
    html! {
        ul {
            @for Trouble { rank, key, text } in troubles.iter().take(MAX_TROUBLES) {
                li class=(rank.0.class()) data-key=(key) { (text) }
            }
        }
    }
}
