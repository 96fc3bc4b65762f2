//! The transitions between a reservation's states. Each returns the next version of the record.

use std::time::Duration;

use quotapool_admission::{Charge, Time, Usage};

use super::{Flags, Record, ReservationState};
use crate::clock::{Now, to_millis};

impl Record {
    pub fn is_overdue(&self, now: Now) -> bool {
        self.state == ReservationState::Open && self.ends_at <= now.ledger
    }

    /// Grants an open reservation again. The first response may have been lost, so the call may start only now.
    pub fn repeat_grant(mut self, now: Now, lease: Duration) -> Self {
        let is_running = self.flags.contains(Flags::HAS_RESPONSE);
        if !is_running {
            self.started_at = now.to_stored_time().max(self.started_at);
        }
        self.extend_lease(now, lease)
    }

    pub fn renew(mut self, now: Now, lease: Duration, has_response: bool) -> Self {
        self.flags.remove(Flags::UNTRACKED);
        if has_response {
            self.flags.insert(Flags::HAS_RESPONSE);
        }
        self.extend_lease(now, lease)
    }

    /// Expires a reservation whose lease has run out. Its charge is dated at the end of the lease.
    pub fn expire(mut self, now: Now) -> Self {
        if self.flags.contains(Flags::BACKGROUND) {
            self.flags.insert(Flags::UNTRACKED);
            self.charge = Charge { input: self.input_tokens, output: self.output_cap };
        }
        let ended_at = self.ends_at;
        self.end(ReservationState::Expired, ended_at, now)
    }

    /// Ends the lease early, for a call that is known to be over.
    pub fn expire_early(mut self, now: Now) -> Self {
        self.flags.remove(Flags::UNTRACKED);
        self.end(ReservationState::Expired, now.to_stored_time(), now)
    }

    pub fn settle(
        mut self,
        now: Now,
        state: ReservationState,
        charge: Charge,
        usage: Usage,
    ) -> Self {
        let or_reserved = |tokens, reserved| if tokens == 0 { reserved } else { tokens };
        self.charge = match state {
            ReservationState::Committed => charge,
            ReservationState::Unmeasured => Charge {
                input: or_reserved(charge.input, self.input_tokens),
                output: or_reserved(charge.output, self.output_cap),
            },
            _ => Charge::default(),
        };
        self.usage = usage;
        self.flags.remove(Flags::UNTRACKED);
        self.end(state, now.to_stored_time(), now)
    }

    /// Joins two versions of one reservation, in any order and any number of times. A settlement beats an
    /// open record, the first settlement beats a later one, and a longer lease beats a shorter one.
    pub fn merge(&self, other: &Self) -> Self {
        let is_other_winner = match (self.state.is_settled(), other.state.is_settled()) {
            (true, true) => other.ends_at < self.ends_at,
            (false, false) => other.ends_at > self.ends_at,
            (_, is_other_settled) => is_other_settled,
        };
        let mut merged = if is_other_winner { other.clone() } else { self.clone() };
        // A grant whose response was lost is made again, so the later start holds.
        merged.started_at = self.started_at.max(other.started_at);
        merged.flags |= (self.flags | other.flags) & Flags::MAY_ORIGINATE_OFFLINE;
        merged
    }

    /// After a repeat or a renewal, another party has the grant too, so no coordinator may withdraw it.
    fn extend_lease(self, now: Now, lease: Duration) -> Self {
        Self { ends_at: Time::from_millis(to_millis(now.ledger + lease)), owner: 0, ..self }
    }

    fn end(self, state: ReservationState, ends_at: Time, now: Now) -> Self {
        Self { state, ends_at, usage_second: now.to_wall_time(ends_at).as_secs() as u32, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{build_committed_record, build_open_record, get_now_at, secs};

    #[test]
    fn merging_gives_the_same_record_in_either_order() {
        let open = build_open_record();
        let renewed = open.clone().renew(get_now_at(secs(120)), secs(30), false);
        let expired = open.clone().expire(get_now_at(secs(130)));
        let committed = build_committed_record();
        let cancelled = open.clone().settle(
            get_now_at(secs(111)),
            ReservationState::Cancelled,
            Charge::default(),
            Usage::default(),
        );
        for (winner, loser) in [
            (&renewed, &open),
            (&renewed, &expired),
            (&committed, &renewed),
            (&committed, &cancelled),
        ] {
            assert_eq!(winner.merge(loser), *winner);
            assert_eq!(loser.merge(winner), *winner);
        }
    }

    #[test]
    fn a_repeat_moves_the_start_unless_the_call_is_known_to_be_running() {
        let now = get_now_at(secs(105));
        assert_eq!(build_open_record().repeat_grant(now, secs(30)).started_at, secs(105));
        let running = build_open_record().renew(now, secs(30), true);
        assert_eq!(running.repeat_grant(now, secs(30)).started_at, secs(100));
    }
}
