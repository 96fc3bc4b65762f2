//! Status in plain words, the same on the dashboard, in the terminal and in errors.

use crate::{
    DenialReason, Incident, IncidentKind, LimitStatus, PoolStatus, Priority, QueueStatus,
    StoreState, TeamStatus, ThrottleStatus,
};

/// A count in at most four digits, such as `3.95M`.
pub fn compact(count: u64) -> String {
    let (amount, suffix) = match count {
        ..10_000 => return count.to_string(),
        10_000..999_500 => (count as f64 / 1e3, "K"),
        999_500..999_500_000 => (count as f64 / 1e6, "M"),
        _ => (count as f64 / 1e9, "G"),
    };
    let scale = if amount < 10.0 {
        100.0
    } else if amount < 100.0 {
        10.0
    } else {
        1.0
    };
    format!("{}{suffix}", (amount * scale).round() / scale)
}

/// A rough length of time.
pub fn span(seconds: f64) -> String {
    match seconds {
        ..10.0 => format!("{} s", (seconds * 10.0).round() / 10.0),
        10.0..120.0 => format!("{seconds:.0} s"),
        120.0..3600.0 => format!("{:.0} min", seconds / 60.0),
        3600.0..36_000.0 => format!("{} h", (seconds / 360.0).round() / 10.0),
        _ => format!("{:.0} h", seconds / 3600.0),
    }
}

/// A count and its noun, such as `1 call` or `12K calls`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", compact(count), if count == 1 { "" } else { "s" })
}

/// Such as `2 s (high), 48 s (normal)`, for the priorities that have waiters.
pub fn oldest_waits(queue: &[QueueStatus]) -> String {
    let waiting = queue.iter().filter(|class| class.waiters > 0);
    let each = waiting
        .map(|class| format!("{} ({})", span(class.oldest_wait_seconds), class.priority().word()));
    Vec::from_iter(each).join(", ")
}

impl ThrottleStatus {
    pub fn describe(&self) -> String {
        let (caller, left) = (&self.caller, span(self.remaining_seconds));
        match self.share {
            0.0 => format!("{caller} is stopped by a throttle, for {left} more."),
            share => format!(
                "{caller} is throttled to {}% of each pool, for {left} more.",
                (share * 1e4).round() / 100.0
            ),
        }
    }
}

impl Incident {
    /// What happened and for how long, but not when.
    pub fn describe(&self) -> String {
        let Self { model, caller, count, detail, .. } = self;
        let length = span(self.until_ms.saturating_sub(self.from_ms) as f64 / 1e3);
        let (calls, over) = (
            counted(*count, "call"),
            if *count > 1 { format!(" over {length}") } else { String::new() },
        );
        match self.kind() {
            IncidentKind::ProviderRefusal => {
                format!("The provider answered 429 to {calls} of {model}{over}.")
            }
            IncidentKind::Pause => format!("{model} was paused for {length}."),
            IncidentKind::Denial => {
                format!("quotapool refused {calls} from {caller} to {model}{over}: {detail}.")
            }
            IncidentKind::Outage => format!("Redis was out of use for {length}."),
            IncidentKind::Throttle | IncidentKind::Unspecified => format!("{detail}."),
        }
    }
}

impl Priority {
    pub fn word(self) -> &'static str {
        match self {
            Self::Low => "low",
            Self::Normal | Self::Unspecified => "normal",
            Self::High => "high",
        }
    }
}

impl DenialReason {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Requests => "the request limit is reached",
            Self::Tokens => "the token limit is reached",
            Self::Background => "the team's background limit is reached",
            Self::CallerShare => "the caller's share is used up",
            Self::ProviderPause => "the pool is paused after a 429 from the provider",
            Self::QueueFull => "the queue is full",
            Self::Unspecified => "calls are taking their turns",
        }
    }
}

impl LimitStatus {
    pub fn describe(&self) -> String {
        let (used, limit, period) =
            (compact(self.used), compact(self.limit), span(self.period_seconds));
        format!("{used} of {limit} {} in the last {period}.", self.measure.replace('_', " "))
    }
}

impl PoolStatus {
    pub fn waiters(&self) -> u64 {
        self.queue.iter().map(|class| class.waiters).sum()
    }

    pub fn is_in_use(&self) -> bool {
        self.grants_total + self.requests_used + self.in_flight + self.waiters() > 0
    }

    /// The share of the tightest limit that is used, held or left to outside traffic.
    pub fn fullness(&self) -> f64 {
        let share =
            |taken: u64, limit: u64| if limit > 0 { taken as f64 / limit as f64 } else { 0.0 };
        let tokens =
            share(self.tokens_used + self.tokens_held + self.outside_tokens, self.token_limit);
        let requests = share(self.requests_used + self.outside_requests, self.request_limit);
        let further = self.further_limits.iter().map(|limit| share(limit.used, limit.limit));
        further.fold(tokens.max(requests), f64::max)
    }

    pub fn oldest_wait_seconds(&self) -> f64 {
        self.queue.iter().map(|class| class.oldest_wait_seconds).fold(0.0, f64::max)
    }

    /// Whether it is paused, who is refused, and who waits and why.
    pub fn state(&self) -> String {
        const MAX_NAMED: usize = 3;
        let (mut sentences, paused) = (Vec::new(), span(self.paused_seconds));
        if self.paused_seconds > 0.0 {
            let but = if self.shadow { ", though calls still go" } else { "" };
            sentences.push(format!("Paused for {paused} more after a 429 from the provider{but}."));
        }
        if !self.denied_callers.is_empty() {
            let (named, more) =
                self.denied_callers.split_at(self.denied_callers.len().min(MAX_NAMED));
            let more =
                if more.is_empty() { String::new() } else { format!(" and {} more", more.len()) };
            sentences.push(format!(
                "Calls from {}{more} were refused in the last minute.",
                named.join(", ")
            ));
        }
        let oldest = span(self.oldest_wait_seconds());
        match self.waiters() {
            _ if self.shadow => sentences.push(format!(
                "Shadow mode holds nobody: {} of {} calls would have waited, for {} on average.",
                self.waits_total,
                self.grants_total,
                span(self.wait_seconds_total / self.waits_total.max(1) as f64),
            )),
            0 if sentences.is_empty() => sentences.push("Nobody is waiting.".into()),
            0 => {}
            waiters if self.paused_seconds > 0.0 => {
                sentences.push(format!("{waiters} waiting, for up to {oldest}."))
            }
            waiters => sentences
                .push(format!("{waiters} waiting, for up to {oldest}: {}.", self.waiting_because)),
        }
        let is_high =
            |class: &&QueueStatus| class.priority() == Priority::High && class.waiters > 0;
        sentences.extend(
            self.queue.iter().find(is_high).map(|high| {
                format!("High priority has waited {}.", span(high.oldest_wait_seconds))
            }),
        );
        sentences.join(" ")
    }
}

impl TeamStatus {
    pub fn is_sound(&self) -> bool {
        self.store() != StoreState::Outage && self.silent_coordinators == 0 && !self.settings_differ
    }

    /// The state of the store and the coordinators, in a sentence or two.
    pub fn health(&self) -> String {
        let mut health = match (self.store(), self.coordinators) {
            (StoreState::Embedded, _) => "Embedded store, serving one process.".into(),
            (StoreState::Outage, _) if self.refuses_calls => {
                "Redis is out of use, so every call is refused.".into()
            }
            (StoreState::Outage, _) => {
                "Redis is out of use; figures are this coordinator's share.".into()
            }
            (_, 1) => "Redis is connected, with 1 coordinator.".into(),
            (_, count) => format!("Redis is connected, with {count} coordinators."),
        };
        if self.silent_coordinators > 0 {
            health += &format!(" Silent, with a share kept back: {}.", self.silent_coordinators);
        }
        if self.settings_differ {
            health += " Their settings differ; the strictest hold.";
        }
        if self.background_used > 0 {
            health += &format!(
                " Background submissions: {} of {}.",
                self.background_used, self.background_limit
            );
        }
        health
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pools_state_says_so_when_high_priority_waits() {
        let class = |priority: Priority, oldest_wait_seconds| QueueStatus {
            priority: priority.into(),
            waiters: 2,
            tokens: 0,
            oldest_wait_seconds,
        };
        let queue = vec![class(Priority::High, 38.0), class(Priority::Low, 52.0)];
        let pool = PoolStatus {
            queue,
            waiting_because: "calls are paced".into(),
            ..PoolStatus::default()
        };
        assert_eq!(
            pool.state(),
            "4 waiting, for up to 52 s: calls are paced. High priority has waited 38 s."
        );
    }
}
