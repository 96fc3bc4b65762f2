//! The reserves that wait at this coordinator. The admission controller keeps their order.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use quotapool_admission::RecordId;

use super::{Ticket, attempt::Attempt};

#[derive(Default)]
pub(super) struct Waiters {
    by_ticket: BTreeMap<Ticket, Attempt>,
    /// A request that is repeated waits under several tickets.
    ids: BTreeSet<(RecordId, Ticket)>,
    deadlines: BTreeSet<(Duration, Ticket)>,
    /// Waiters to send to the ledger again. They stay here until then, so they can still end or be cancelled.
    resend_queue: VecDeque<Ticket>,
}

impl Waiters {
    pub fn insert(&mut self, attempt: Attempt) {
        self.ids.insert((attempt.get_id(), attempt.ticket));
        self.deadlines.extend(attempt.deadline.map(|deadline| (deadline, attempt.ticket)));
        self.by_ticket.insert(attempt.ticket, attempt);
    }

    pub fn remove(&mut self, ticket: Ticket) -> Option<Attempt> {
        let attempt = self.by_ticket.remove(&ticket)?;
        self.ids.remove(&(attempt.get_id(), ticket));
        if let Some(deadline) = attempt.deadline {
            self.deadlines.remove(&(deadline, ticket));
        }
        Some(attempt)
    }

    pub fn list_by_id(&self, id: &RecordId) -> impl Iterator<Item = &Attempt> {
        self.ids.range((*id, 0)..=(*id, Ticket::MAX)).map(|(_, ticket)| &self.by_ticket[ticket])
    }

    pub fn remove_by_id(&mut self, id: &RecordId) -> Option<Attempt> {
        let ticket = self.list_by_id(id).next()?.ticket;
        self.remove(ticket)
    }

    pub fn remove_matching(&mut self, is_match: impl Fn(&Attempt) -> bool) -> Vec<Attempt> {
        let matching = self.by_ticket.values().filter(|attempt| is_match(attempt));
        let tickets = Vec::from_iter(matching.map(|attempt| attempt.ticket));
        tickets.into_iter().filter_map(|ticket| self.remove(ticket)).collect()
    }

    pub fn pop_overdue(&mut self, now: Duration) -> Option<Attempt> {
        let &(_, ticket) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now)?;
        self.remove(ticket)
    }

    pub fn mark_all_for_resend(&mut self) {
        self.resend_queue = self.by_ticket.keys().copied().collect();
    }

    pub fn has_resends(&self) -> bool {
        !self.resend_queue.is_empty()
    }

    pub fn pop_resend(&mut self) -> Option<Attempt> {
        while let Some(ticket) = self.resend_queue.pop_front() {
            if let Some(attempt) = self.remove(ticket) {
                return Some(attempt);
            }
        }
        None
    }

    pub fn get_next_deadline(&self) -> Option<Duration> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    pub fn is_empty(&self) -> bool {
        self.by_ticket.is_empty()
    }
}
