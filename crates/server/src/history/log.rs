//! Adds up the ledger's list of usage by period.

use std::collections::HashMap;

use quotapool_admission::Time;
use quotapool_coordinator::ledger::UsageRow;

use super::{Ring, period::Rows};

/// After a long outage the log may span more periods than one call should write.
const MAX_FINEST_PERIODS: usize = 3;

/// Adds up the first items, and says how many it took.
pub(super) fn sum_by_period(items: &[Vec<UsageRow>]) -> (HashMap<(Ring, u64), Rows<'_>>, usize) {
    let (finest, mut taken) = (Ring::ALL[0], 0);
    let mut sums = HashMap::<u64, Rows>::new();
    while taken < items.len() && sums.len() < MAX_FINEST_PERIODS {
        for row in &items[taken] {
            let number = finest.number_at(Time::from_secs(row.second.into()));
            *sums.entry(number).or_default().entry((&row.model, &row.caller)).or_default() +=
                row.counts;
        }
        taken += 1;
    }
    let mut periods = HashMap::<_, Rows>::new();
    for (ring, (number, rows)) in
        Ring::ALL.into_iter().flat_map(|ring| sums.iter().map(move |sum| (ring, sum)))
    {
        let period = periods.entry((ring, ring.number_at(finest.start_of(*number)))).or_default();
        rows.iter().for_each(|(names, counts)| *period.entry(*names).or_default() += *counts);
    }
    (periods, taken)
}
