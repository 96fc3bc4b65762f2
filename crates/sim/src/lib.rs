//! Workloads, and two ways to run them against the mock provider: a [`fleet`] on real sockets,
//! and a [`replay`] in virtual time.

mod backoff;
pub mod cluster;
pub mod fleet;
pub mod replay;
pub mod trace;
mod workload;

use std::time::Duration;

use quotapool_mock::{Limits, WONDER};

pub use self::workload::{CallSpec, Workload};

pub const DEFAULT_RAMP_UP: Duration = Duration::from_secs(5);

/// A coordinator's config for the mock's Muse Wonder. It ends inside the pool's table.
pub fn config_text(team: &str, window: Duration, limits: Limits) -> String {
    let Limits { requests, tokens, input_tokens, output_tokens, context_tokens } = limits;
    let tokens =
        [("tokens", tokens), ("input_tokens", input_tokens), ("output_tokens", output_tokens)];
    let tokens = String::from_iter(
        tokens.iter().filter_map(|(key, limit)| Some(format!("{key} = {}\n", (*limit)?))),
    );
    format!(
        "[teams.{team}]\nwindow = '{}ms'\npresets = false\n[teams.{team}.models.'{WONDER}']\n\
         requests = {requests}\ncontext_tokens = {context_tokens}\n{tokens}",
        window.as_millis()
    )
}
