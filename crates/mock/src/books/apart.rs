//! The limits that only some vendors have: on input, on output, and on requests in a short time.

use std::time::Duration;

use super::meter::Meter;
use super::{HeaderCount, Limit};
use crate::{Limits, Settings, Vendor, WindowKind};

/// Azure checks requests over ten seconds of its minute.
const AZURE_CHECKS: u32 = 6;

#[derive(Debug)]
pub(super) struct Apart {
    pub input: Bounded,
    pub output: Bounded,
    pub recent_requests: Bounded,
}

/// A meter and its limit, if the vendor has that limit.
#[derive(Debug)]
pub(super) struct Bounded(Option<(Meter, u64)>);

impl Apart {
    pub fn new(settings: &Settings, limits: Limits) -> Self {
        let bounded = |kind, period, limit: Option<u64>| {
            Bounded(limit.map(|limit| (Meter::new(kind, period, limit), limit)))
        };
        let (kind, window) = (settings.counting.window, settings.window);
        let per_check = (limits.requests / u64::from(AZURE_CHECKS)).max(1);
        let per_check = (settings.vendor == Vendor::Azure).then_some(per_check);
        Self {
            input: bounded(kind, window, limits.input_tokens),
            output: bounded(kind, window, limits.output_tokens),
            recent_requests: bounded(WindowKind::Sliding, window / AZURE_CHECKS, per_check),
        }
    }

    pub fn exceeded(&mut self, now: Duration, input_tokens: u64) -> Option<Limit> {
        let needs = [
            (&mut self.input, input_tokens, Limit::InputTokens),
            (&mut self.output, 1, Limit::OutputTokens),
            (&mut self.recent_requests, 1, Limit::Requests),
        ];
        needs
            .into_iter()
            .find_map(|(meter, need, limit)| (meter.room_at(now, now) < need).then_some(limit))
    }
}

impl Bounded {
    pub fn charge(&mut self, now: Duration, amount: u64) {
        if let Some((meter, _)) = &mut self.0 {
            meter.charge(now, amount);
        }
    }

    pub fn room_at(&mut self, now: Duration, later: Duration) -> u64 {
        self.0
            .as_mut()
            .map_or(u64::MAX, |(meter, limit)| limit.saturating_sub(meter.used_at(now, later)))
    }

    pub fn get_header_count(&mut self, now: Duration) -> Option<HeaderCount> {
        let (meter, limit) = self.0.as_mut()?;
        Some(HeaderCount::new(*limit, meter.used(now)))
    }
}
