//! A max filter over a sliding interval.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Time;

const SLOTS_PER_SPAN: u64 = 4;

/// A ring of slot numbers, each with its maximum. A sample counts for its `span`, and for up to a quarter more.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct WindowedMax([(u64, f64); SLOTS_PER_SPAN as usize + 1]);

impl WindowedMax {
    pub fn record_sample(&mut self, now: Time, span: Duration, value: f64) {
        let current_slot = compute_slot(now, span);
        let (slot, max) = &mut self.0[(current_slot % (SLOTS_PER_SPAN + 1)) as usize];
        *max = if *slot == current_slot { max.max(value) } else { value };
        *slot = current_slot;
    }

    pub fn get_max(&self, now: Time, span: Duration) -> f64 {
        let current_slot = compute_slot(now, span);
        let recent =
            self.0.iter().filter(|(slot, _)| slot.abs_diff(current_slot) <= SLOTS_PER_SPAN);
        recent.fold(0.0, |max, (_, value)| value.max(max))
    }
}

fn compute_slot(now: Time, span: Duration) -> u64 {
    now.as_millis() as u64 * SLOTS_PER_SPAN / (span.as_millis() as u64).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::secs;

    #[test]
    fn a_sample_counts_for_its_span_and_at_most_a_quarter_more() {
        let mut filter = WindowedMax::default();
        filter.record_sample(secs(100), secs(40), 9.0);
        filter.record_sample(secs(125), secs(40), 4.0);
        assert_eq!([140, 150, 170].map(|now| filter.get_max(secs(now), secs(40))), [9.0, 4.0, 0.0]);
    }
}
