//! What a page shows of history: one range of it, for one team, pool or caller.

use std::{cmp::Reverse, collections::HashMap};

use quotapool_admission::Time;
use quotapool_proto::Incident;

use super::address::{Address, Range};
use crate::{
    driver::TeamHandle,
    history::{Counts, OTHERS, Period, wall_time},
};

/// As many as the style sheet has. The last place in a bar is for all the rest.
pub(super) const COLOURS: usize = 8;
/// A name loses its colour only to one with this many times its tokens.
const DISPLACING_FACTOR: i64 = 4;

pub(super) struct Past {
    pub range: &'static Range,
    pub is_reachable: bool,
    pub from: Time,
    /// For each step, by colour.
    pub bars: Vec<[Counts; COLOURS + 1]>,
    /// The caller that has each colour or, on a caller's page, the model. A free one is empty.
    pub coloured: [String; COLOURS],
    /// Of each such name over the whole range, most tokens first.
    pub totals: Vec<(String, Counts)>,
    pub incidents: Vec<Incident>,
}

impl Past {
    pub async fn read(team: &TeamHandle, address: &Address) -> Self {
        let range = address.range();
        let last = range.ring.number_at(wall_time());
        let numbers = last + 1 - range.steps..=last;
        let stored = match team.is_in_outage() {
            true => None,
            false => team.history.periods(range.ring, numbers.clone()).await.ok(),
        };
        let (is_reachable, from) = (stored.is_some(), range.ring.start_of(*numbers.start()));
        let is_shown = |model: &str, caller: &str| {
            let pairs = [(&*address.model, model), (&address.caller, caller)];
            pairs.iter().all(|(asked, name)| asked.is_empty() || name.is_empty() || asked == name)
        };
        let mut incidents = team.history.incidents_since(from, is_reachable).await;
        incidents.retain(|incident| is_shown(&incident.model, &incident.caller));

        let periods = stored.iter().flatten().map(|stored| Period::decode(stored));
        let mut rows = Vec::new();
        for period in periods.filter(|period| numbers.contains(&period.number)) {
            let step = (period.number - numbers.start()) as usize;
            let shown =
                period.rows.into_iter().filter(|(model, caller, _)| is_shown(model, caller));
            rows.extend(shown.map(|(model, caller, counts)| {
                (step, if address.caller.is_empty() { caller } else { model }, counts)
            }));
        }
        let mut totals = HashMap::<&str, Counts>::new();
        rows.iter().for_each(|(_, name, counts)| *totals.entry(name).or_default() += *counts);
        let mut totals =
            Vec::from_iter(totals.into_iter().map(|(name, counts)| (name.to_owned(), counts)));
        totals.sort_by(|one, other| {
            (Reverse(one.1.sum_tokens()), &one.0).cmp(&(Reverse(other.1.sum_tokens()), &other.0))
        });

        let (coloured, mut bars) = (
            colour(&totals, &address.colours),
            vec![[Counts::default(); COLOURS + 1]; range.steps as usize],
        );
        for (step, name, counts) in rows {
            bars[step][coloured.iter().position(|known| known == name).unwrap_or(COLOURS)] +=
                counts;
        }
        Self { range, is_reachable, from, bars, coloured, totals, incidents }
    }

    /// The CSS class of a name's colour.
    pub fn colour_of(&self, name: &str) -> String {
        format!("c{}", self.coloured.iter().position(|known| known == name).unwrap_or(COLOURS))
    }
}

/// Gives the largest names a colour each. One that the page shows already keeps its own.
fn colour(totals: &[(String, Counts)], shown: &str) -> [String; COLOURS] {
    let mut shown = shown.split('\n').map(|name| totals.iter().find(|(known, _)| known == name));
    let mut places = [(); COLOURS].map(|()| shown.next().flatten());
    for total in totals.iter().filter(|(name, _)| name != OTHERS).take(COLOURS) {
        if !places.contains(&Some(total))
            && let Some(weakest) =
                places.iter_mut().min_by_key(|place| place.map(|(_, counts)| counts.sum_tokens()))
            && weakest.is_none_or(|(_, counts)| {
                DISPLACING_FACTOR * counts.sum_tokens() < total.1.sum_tokens()
            })
        {
            *weakest = Some(total);
        }
    }
    places.map(|place| place.map(|(name, _)| name.clone()).unwrap_or_default())
}
