//! The hash of estimator states and throttles, which outlives a team's other keys.

use std::{collections::BTreeMap, time::Duration};

use quotapool_admission::{EstimatorState, Name, Throttle, Time};

/// It outlasts a long weekend without calls.
pub(crate) const LEARNED_TTL: Duration = Duration::from_hours(7 * 24);
/// No model's name has braces.
const THROTTLE_PREFIX: &str = "{throttle} ";

pub(crate) enum LearnedField {
    Estimates(Name, Box<EstimatorState>),
    Throttle(Name, Throttle),
}

impl LearnedField {
    pub fn decode(field: &[u8], value: &[u8]) -> Option<Self> {
        let field = str::from_utf8(field).ok()?;
        Some(match field.strip_prefix(THROTTLE_PREFIX) {
            Some(caller) => {
                Self::Throttle(Name::new(caller).ok()?, rmp_serde::from_slice(value).ok()?)
            }
            None => Self::Estimates(Name::new(field).ok()?, rmp_serde::from_slice(value).ok()?),
        })
    }
}

pub(crate) fn format_throttle_field(caller: &Name) -> String {
    format!("{THROTTLE_PREFIX}{caller}")
}

/// When each field is to be deleted. The hash's own TTL is renewed by a write to any field.
#[derive(Default)]
pub(crate) struct LearnedExpiries(BTreeMap<String, Time>);

impl LearnedExpiries {
    pub fn record_estimates(&mut self, model: &Name, saved_at: Time) {
        self.0.insert(model.to_string(), saved_at.saturating_add(LEARNED_TTL));
    }

    pub fn record_throttle(&mut self, caller: &Name, throttle: &Throttle) {
        self.0.insert(format_throttle_field(caller), throttle.get_deletion_time());
    }

    pub fn take_expired(&mut self, now: Time) -> Vec<String> {
        self.0.extract_if(.., |_, expires_at| *expires_at <= now).map(|(field, _)| field).collect()
    }
}
