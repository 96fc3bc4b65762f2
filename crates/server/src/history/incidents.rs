//! 429s, pauses, denials, outages and throttles, joined into incidents. The field `incidents INDEX` of
//! the history holds those of one day, for 32 days.

use std::time::Duration;

use prost::Message;
use quotapool_proto::{Incident, IncidentKind};

use super::{OTHERS, wall_time};

pub(super) const DAY_MS: u64 = 24 * 3600 * 1000;
const DAYS: u64 = 32;
/// For each kind, so that a storm of denials leaves the record of an outage alone.
const MAX_PER_KIND: usize = 100;

/// One event that begins now.
pub(crate) fn incident(
    kind: IncidentKind,
    model: &str,
    caller: &str,
    length: Duration,
    detail: String,
) -> Incident {
    let now = wall_time();
    let [from_ms, until_ms] = [now, now + length].map(|time| time.as_millis() as u64);
    Incident {
        kind: kind.into(),
        model: model.into(),
        caller: caller.into(),
        from_ms,
        until_ms,
        count: 1,
        detail,
    }
}

pub(super) fn field(day: u64) -> String {
    format!("incidents {}", day % DAYS)
}

/// The latest first. It is stored as protobuf.
#[derive(Clone, Message)]
pub(super) struct Incidents {
    #[prost(message, repeated, tag = "1")]
    pub all: Vec<Incident>,
}

impl Incidents {
    /// Leaves out what an earlier turn of the ring left in the field.
    pub fn of_day(stored: &[u8], day: u64) -> Self {
        let mut incidents = Self::decode(stored).unwrap_or_default();
        incidents.all.retain(|incident| incident.until_ms / DAY_MS + 1 >= day);
        incidents
    }

    pub fn add(&mut self, mut new: Incident) {
        let of_kind = || self.all.iter().enumerate().filter(|(_, known)| known.kind == new.kind);
        let stalest = of_kind()
            .min_by_key(|(_, known)| known.until_ms)
            .filter(|_| of_kind().count() >= MAX_PER_KIND);
        let is_storm =
            stalest.is_some_and(|(_, known)| new.from_ms <= known.until_ms + gap_ms(&new));
        let stalest = stalest.map(|(at, _)| at);
        if is_storm
            && new.kind() == IncidentKind::Denial
            && !self.all.iter().any(|known| continues(known, &new))
        {
            new.caller = OTHERS.into();
        }
        if let Some(at) = self.all.iter().position(|known| continues(known, &new)) {
            let known = self.all.remove(at);
            (new.from_ms, new.until_ms) =
                (new.from_ms.min(known.from_ms), new.until_ms.max(known.until_ms));
            new.count += known.count;
        } else if let Some(at) = stalest {
            self.all.remove(at);
        }
        let at = self.all.partition_point(|known| known.from_ms > new.from_ms);
        self.all.insert(at, new);
    }
}

/// Events that are no further apart than this are one incident.
fn gap_ms(incident: &Incident) -> u64 {
    match incident.kind() {
        IncidentKind::Denial | IncidentKind::ProviderRefusal => 60_000,
        IncidentKind::Outage => 2000,
        IncidentKind::Pause | IncidentKind::Throttle | IncidentKind::Unspecified => 0,
    }
}

fn continues(known: &Incident, new: &Incident) -> bool {
    (known.kind, &known.model, &known.caller) == (new.kind, &new.model, &new.caller)
        && new.from_ms <= known.until_ms + gap_ms(new)
        && known.from_ms <= new.until_ms + gap_ms(new)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: u64, kind: IncidentKind, caller: &str) -> Incident {
        Incident {
            from_ms: second * 1000,
            until_ms: second * 1000,
            ..incident(kind, "m", caller, Duration::ZERO, String::new())
        }
    }

    #[test]
    fn close_events_are_one_incident_and_a_storm_of_one_kind_spares_the_others() {
        let mut incidents = Incidents::default();
        [0, 1, 2, 60]
            .into_iter()
            .for_each(|second| incidents.add(at(second, IncidentKind::Outage, "")));
        (0..5000)
            .for_each(|caller| incidents.add(at(100, IncidentKind::Denial, &caller.to_string())));
        let (denials, outages) = incidents.all.split_at(MAX_PER_KIND);
        assert_eq!(
            Vec::from_iter(outages.iter().map(|outage| (outage.from_ms, outage.until_ms))),
            [(60_000, 60_000), (0, 2000)]
        );
        assert!(denials.iter().any(|denial| denial.caller == OTHERS && denial.count == 4900));
        incidents.add(at(1000, IncidentKind::Denial, "later"));
        assert_eq!((&*incidents.all[0].caller, incidents.all.len()), ("later", MAX_PER_KIND + 2));
    }
}
