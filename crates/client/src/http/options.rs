//! The `x-quotapool-*` request headers, with which one call sets its own terms.

use std::time::Duration;

use http::{HeaderMap, header::USER_AGENT};
use quotapool_proto::Priority;

use super::Refusal;

const PREFIX: &str = "x-quotapool-";
/// The official SDKs give their timeout in one of these, in seconds.
const TIMEOUT_HEADERS: [&str; 2] = ["x-stainless-read-timeout", "x-stainless-timeout"];
/// Claude Code states 600 s, but disconnects after this much silence.
const CLAUDE_CODE_TIMEOUT: Duration = Duration::from_secs(300);
/// A stream has only to begin within the timeout, whereas a whole reply has to be written.
const STREAM_WAIT_SHARE: f64 = 0.75;
const WHOLE_REPLY_WAIT_SHARE: f64 = 0.5;

/// The terms on which calls are reserved.
#[derive(Clone, Debug, Default)]
pub(super) struct Options {
    pub team: String,
    pub caller: String,
    pub priority: Priority,
    pub max_wait: Option<Duration>,
    pub fallback_models: Vec<String>,
    /// Stands in for the estimate.
    pub input_tokens: Option<u64>,
    /// How long the caller goes on waiting for a response, where it says.
    pub timeout: Option<Duration>,
    /// How often the caller's SDK has sent this call before.
    pub sdk_retries: u32,
}

/// How long a call may queue and back off.
pub(super) struct Patience {
    pub max_wait: Option<Duration>,
    /// The caller's timeout cuts the wait short, so its SDK may come back for the rest.
    pub sdk_may_retry: bool,
}

impl Options {
    /// Applies a request's headers, and takes them out so that the provider never sees them.
    pub fn take_from(mut self, headers: &mut HeaderMap) -> Result<Self, Refusal> {
        let ours = headers.keys().filter(|name| name.as_str().starts_with(PREFIX));
        for name in ours.cloned().collect::<Vec<_>>() {
            let value = headers.remove(&name).expect("it was just listed");
            let text = String::from_utf8_lossy(value.as_bytes());
            self.set(&name.as_str()[PREFIX.len()..], text.trim())
                .map_err(|problem| Refusal::invalid(format!("the header {name} {problem}")))?;
        }
        let number = |name: &str| headers.get(name)?.to_str().ok()?.parse::<f64>().ok();
        let timeout = TIMEOUT_HEADERS.into_iter().find_map(number);
        self.timeout = timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        if has_user_agent(headers, "claude-cli/") {
            self.timeout = self.timeout.into_iter().chain([CLAUDE_CODE_TIMEOUT]).min();
        }
        self.sdk_retries = number("x-stainless-retry-count").unwrap_or(0.0) as u32;
        Ok(self)
    }

    /// Leaves the model a part of the caller's timeout, of which `spent` has gone already.
    pub fn patience(&self, streams: bool, spent: Duration) -> Patience {
        let share = if streams { STREAM_WAIT_SHARE } else { WHOLE_REPLY_WAIT_SHARE };
        let allowed = self.timeout.map(|timeout| timeout.mul_f64(share));
        let max_wait = self.max_wait.unwrap_or(Duration::MAX);
        match allowed.filter(|&allowed| allowed < max_wait) {
            Some(allowed) => Patience {
                max_wait: Some(allowed.saturating_sub(spent)),
                sdk_may_retry: allowed.saturating_mul(self.sdk_retries.saturating_add(1))
                    < max_wait,
            },
            None => Patience { max_wait: self.max_wait, sdk_may_retry: false },
        }
    }

    fn set(&mut self, name: &str, text: &str) -> Result<(), &'static str> {
        match name {
            "token" => {}
            "caller" => self.caller = text.into(),
            "priority" => {
                let name = format!("PRIORITY_{}", text.to_ascii_uppercase());
                self.priority =
                    Priority::from_str_name(&name).ok_or("must be low, normal or high")?;
            }
            "max-wait" => {
                let wait = humantime::parse_duration(text);
                self.max_wait = Some(wait.map_err(|_| "must be a duration, such as 30s")?);
            }
            "input-tokens" => {
                self.input_tokens = Some(text.parse().map_err(|_| "must be a whole number")?);
            }
            "fallback-models" => {
                let models = text.split(',').map(str::trim).filter(|model| !model.is_empty());
                self.fallback_models = models.map(Into::into).collect();
            }
            _ => {
                return Err("is unknown; after x-quotapool- come token, caller, priority, \
                            max-wait, input-tokens and fallback-models");
            }
        }
        Ok(())
    }
}

pub(super) fn has_user_agent(headers: &HeaderMap, prefix: &str) -> bool {
    headers.get(USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(prefix.as_bytes()))
}
