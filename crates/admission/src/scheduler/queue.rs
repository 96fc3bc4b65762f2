//! A pool's waiters, in start-time fair queueing. Each priority has a level. In a level, each caller has a FIFO flow,
//! and a second for its background calls, which can be blocked separately.
//!
//! A flow's virtual time is the share of the pool that it has been granted, divided by its weight, and the lowest goes
//! next. A new flow starts at its level's virtual time, and maintenance advances idle flows to that. So a flow that
//! is empty between two calls keeps its position, but cannot accumulate credit while idle.

use std::{
    collections::{BTreeMap, HashMap},
    ops::{Index, IndexMut},
};

use super::positions::{QueuePosition, RecentPositions};
use crate::{
    Amounts, CoordinatorId, Name, Priority, RecordId, ReservationSpec, Time, capacity::MinSize,
};

pub(crate) struct Waiter {
    pub call: ReservationSpec,
    /// The coordinators at which it waits, with the latest last.
    pub holders: Vec<CoordinatorId>,
    /// It is out of its flow, and the ledger has yet to confirm its grant.
    pub is_dispatched: bool,
    /// Its holder has not enqueued it again since this coordinator missed log entries.
    pub is_unconfirmed: bool,
    position: QueuePosition,
}

impl Waiter {
    pub fn get_enqueue_time(&self) -> Time {
        self.position.enqueued_at
    }
}

#[derive(Clone, Eq, Ord, PartialEq, PartialOrd)]
struct FlowKey {
    caller: Name,
    is_background: bool,
}

impl From<&ReservationSpec> for FlowKey {
    fn from(call: &ReservationSpec) -> Self {
        Self { caller: call.caller.clone(), is_background: call.is_background }
    }
}

/// The bits of a flow's virtual time, which sort as the non-negative number does, and then an arrival number.
type FlowRank = (u64, u64);

#[derive(Default)]
pub(crate) struct FlowQueue {
    pub input_tokens: u64,
    waiters: BTreeMap<QueuePosition, RecordId>,
    virtual_time: f64,
    /// The actual shares of its settled calls less their estimates. It is added to the cost of the next dispatch.
    cost_adjustment: f64,
    weight: f64,
    /// Absent while it has no waiters.
    rank: Option<FlowRank>,
}

impl FlowQueue {
    pub fn list_ids(&self) -> impl ExactSizeIterator<Item = &RecordId> {
        self.waiters.values()
    }

    pub fn sum_demand(&self) -> Amounts {
        Amounts::from_calls(self.waiters.len() as f64, self.input_tokens as f64, 0.0)
    }
}

#[derive(Default)]
pub(crate) struct PriorityLevel {
    pub waiter_count: u64,
    /// No waiter of this level has fewer input tokens or a lower output cap.
    pub min_size: MinSize,
    /// The enqueue time of the waiter that last made the level non-empty.
    pub waiting_since: Time,
    /// When it may next go ahead of the higher levels.
    pub next_promotion_at: Time,
    /// When one of its calls was last granted without queueing, while others waited.
    pub bypassed_queue_at: Option<Time>,
    input_tokens: u64,
    virtual_time: f64,
    virtual_time_at_last_clamp: f64,
    flows: BTreeMap<FlowKey, FlowQueue>,
    /// The flows that have waiters.
    ranked_flows: BTreeMap<FlowRank, FlowKey>,
}

impl PriorityLevel {
    pub fn get_flow(&self, call: &ReservationSpec) -> Option<&FlowQueue> {
        self.flows.get(&call.into())
    }

    /// The flows that have waiters, each with its caller, the next to be served first.
    pub fn list_flows(&self) -> impl ExactSizeIterator<Item = (&Name, &FlowQueue)> {
        self.ranked_flows.values().map(|key| (&key.caller, &self.flows[key]))
    }

    pub fn sum_demand(&self) -> Amounts {
        Amounts::from_calls(self.waiter_count as f64, self.input_tokens as f64, 0.0)
    }

    /// Applies `update` to a flow, and ranks it again. `arrival_number` applies if it had no rank.
    fn update_flow(
        &mut self,
        key: &FlowKey,
        arrival_number: u64,
        update: impl FnOnce(&mut FlowQueue),
    ) {
        let new_flow = FlowQueue { virtual_time: self.virtual_time, ..FlowQueue::default() };
        let flow = self.flows.entry(key.clone()).or_insert(new_flow);
        let old_rank = flow.rank.take();
        if let Some(rank) = &old_rank {
            self.ranked_flows.remove(rank);
        }
        update(flow);
        if !flow.waiters.is_empty() {
            let rank = (
                flow.virtual_time.to_bits(),
                old_rank.map_or(arrival_number, |(_, number)| number),
            );
            flow.rank = Some(rank);
            self.ranked_flows.insert(rank, key.clone());
        }
    }
}

#[derive(Default)]
pub(crate) struct Queue {
    waiters: HashMap<RecordId, Waiter>,
    levels: [PriorityLevel; 3],
    arrival_count: u64,
    recent_positions: RecentPositions,
}

impl Index<Priority> for Queue {
    type Output = PriorityLevel;

    fn index(&self, priority: Priority) -> &PriorityLevel {
        &self.levels[priority as usize]
    }
}

impl IndexMut<Priority> for Queue {
    fn index_mut(&mut self, priority: Priority) -> &mut PriorityLevel {
        &mut self.levels[priority as usize]
    }
}

impl Queue {
    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    pub fn get(&self, id: &RecordId) -> Option<&Waiter> {
        self.waiters.get(id)
    }

    /// The requests and the input of all waiters that are not dispatched.
    pub fn sum_demand(&self) -> Amounts {
        self.levels.iter().fold(Amounts::ZERO, |sum, level| sum + level.sum_demand())
    }

    pub fn count_caller_waiters(&self, caller: &Name) -> usize {
        let keys =
            [false, true].map(|is_background| FlowKey { caller: caller.clone(), is_background });
        let flows =
            self.levels.iter().flat_map(|level| keys.iter().filter_map(|key| level.flows.get(key)));
        flows.map(|flow| flow.waiters.len()).sum()
    }

    pub fn is_ahead_in_flow(&self, id: &RecordId, other_id: &RecordId) -> bool {
        let get_flow = |waiter: &Waiter| (waiter.call.priority, FlowKey::from(&waiter.call));
        let waiters = self.get(id).zip(self.get(other_id));
        waiters.is_some_and(|(waiter, other)| {
            waiter.position < other.position && get_flow(waiter) == get_flow(other)
        })
    }

    /// A call that already waits keeps its position, and gains a holder.
    pub fn enqueue(
        &mut self,
        id: RecordId,
        call: &ReservationSpec,
        holder: CoordinatorId,
        enqueued_at: Time,
    ) {
        if let Some(waiter) = self.waiters.get_mut(&id) {
            waiter.holders.retain(|existing| *existing != holder);
            waiter.holders.push(holder);
            waiter.is_unconfirmed = false;
            return;
        }
        self.arrival_count += 1;
        let new_position = QueuePosition { enqueued_at, arrival_number: self.arrival_count };
        let position = self.recent_positions.take_position(&id, call).unwrap_or(new_position);
        let waiter = Waiter {
            call: call.clone(),
            holders: vec![holder],
            position,
            is_dispatched: true,
            is_unconfirmed: false,
        };
        self.waiters.insert(id, waiter);
        self.insert_into_flow(&id, 0.0);
    }

    /// The waiter leaves the queue with its last holder.
    pub fn remove_holder(&mut self, id: &RecordId, holder: CoordinatorId) {
        if let Some(waiter) = self.waiters.get_mut(id) {
            waiter.holders.retain(|existing| *existing != holder);
            if waiter.holders.is_empty() {
                self.remove_and_save_position(id);
            }
        }
    }

    pub fn remove(&mut self, id: &RecordId) -> Option<Waiter> {
        self.remove_from_flow(id, None);
        let waiter = self.waiters.remove(id);
        if self.waiters.is_empty() {
            self.waiters.shrink_to_fit();
        }
        waiter
    }

    /// Removes the waiters for which `is_retained` returns false, or that it leaves without a holder.
    pub fn retain(&mut self, mut is_retained: impl FnMut(&mut Waiter) -> bool) {
        let removed_ids = self.waiters.iter_mut().filter_map(|(id, waiter)| {
            (!is_retained(waiter) || waiter.holders.is_empty()).then_some(*id)
        });
        for id in Vec::from_iter(removed_ids) {
            self.remove_and_save_position(&id);
        }
    }

    /// Takes a waiter out of its flow to be granted, and charges its `share` of the pool to that flow.
    pub fn mark_dispatched(&mut self, id: &RecordId, share: f64) {
        self.remove_from_flow(id, Some(share));
    }

    /// For a new waiter, or to undo [`Queue::mark_dispatched`].
    pub fn insert_into_flow(&mut self, id: &RecordId, refunded_share: f64) {
        let Some(waiter) = self.waiters.get_mut(id).filter(|waiter| waiter.is_dispatched) else {
            return;
        };
        waiter.is_dispatched = false;
        let (call, position) = (&waiter.call, waiter.position);
        let level = &mut self.levels[call.priority as usize];
        if level.waiter_count == 0 && refunded_share == 0.0 {
            level.waiting_since = position.enqueued_at;
        }
        level.waiter_count += 1;
        level.input_tokens += u64::from(call.input_tokens);
        level.min_size.include_call(call);
        level.update_flow(&call.into(), position.arrival_number, |flow| {
            flow.weight = call.get_weight();
            flow.virtual_time = (flow.virtual_time - refunded_share / flow.weight).max(0.0);
            flow.waiters.insert(position, *id);
            flow.input_tokens += u64::from(call.input_tokens);
        });
    }

    /// Advances a level's virtual time to that of the flow of `next_id`, which is the next waiter to be served.
    pub fn advance_virtual_time(&mut self, next_id: &RecordId) {
        if let Some(Waiter { call, .. }) = self.waiters.get(next_id) {
            let level = &mut self.levels[call.priority as usize];
            if let Some(flow) = level.get_flow(call) {
                level.virtual_time = flow.virtual_time.max(level.virtual_time);
            }
        }
    }

    /// `share_error` is a settled call's actual share of the pool, less the estimate that its flow was charged.
    pub fn adjust_cost(&mut self, call: &ReservationSpec, share_error: f64) {
        if let Some(flow) = self[call.priority].flows.get_mut(&call.into()) {
            flow.cost_adjustment += share_error;
        }
    }

    /// Bounds each flow's virtual time. It leads its level's by at most the caller's current share of the pool, so a
    /// cost expires with its charge. It lags by at most one maintenance interval. Unused flows are removed.
    pub fn clamp_virtual_times(&mut self, get_share: impl Fn(&Name) -> f64) {
        for level in &mut self.levels {
            let current = level.virtual_time;
            let previous = std::mem::replace(&mut level.virtual_time_at_last_clamp, current);
            for key in Vec::from_iter(level.flows.keys().cloned()) {
                let share = get_share(&key.caller);
                level.update_flow(&key, 0, |flow| {
                    let min_time = if flow.waiters.is_empty() { current } else { previous };
                    flow.virtual_time =
                        flow.virtual_time.min(current + share / flow.weight).max(min_time);
                    flow.cost_adjustment = flow.cost_adjustment.min(share);
                });
                if share == 0.0 && level.flows[&key].waiters.is_empty() {
                    level.flows.remove(&key);
                }
            }
        }
    }

    /// `estimate` gets each call that is in a flow, with its enqueue time, and may change its size.
    pub fn update_estimates(&mut self, mut estimate: impl FnMut(&mut ReservationSpec, Time)) {
        self.levels.iter_mut().for_each(|level| level.min_size = MinSize::default());
        for waiter in self.waiters.values_mut().filter(|waiter| !waiter.is_dispatched) {
            let old_tokens = u64::from(waiter.call.input_tokens);
            estimate(&mut waiter.call, waiter.position.enqueued_at);
            let new_tokens = u64::from(waiter.call.input_tokens);
            let level = &mut self.levels[waiter.call.priority as usize];
            level.min_size.include_call(&waiter.call);
            if new_tokens != old_tokens
                && let Some(flow) = level.flows.get_mut(&FlowKey::from(&waiter.call))
            {
                flow.input_tokens = flow.input_tokens - old_tokens + new_tokens;
                level.input_tokens = level.input_tokens - old_tokens + new_tokens;
            }
        }
    }

    pub fn evict_old_positions(&mut self) {
        self.recent_positions.evict_expired();
    }

    fn remove_and_save_position(&mut self, id: &RecordId) {
        if let Some(waiter) = self.remove(id) {
            self.recent_positions.save_position(*id, &waiter.call, waiter.position);
        }
    }

    fn remove_from_flow(&mut self, id: &RecordId, charged_share: Option<f64>) {
        let Some(waiter) = self.waiters.get_mut(id).filter(|waiter| !waiter.is_dispatched) else {
            return;
        };
        waiter.is_dispatched = true;
        let (call, position) = (&waiter.call, waiter.position);
        let level = &mut self.levels[call.priority as usize];
        level.waiter_count -= 1;
        level.input_tokens -= u64::from(call.input_tokens);
        level.update_flow(&call.into(), position.arrival_number, |flow| {
            flow.waiters.remove(&position);
            flow.input_tokens -= u64::from(call.input_tokens);
            if let Some(share) = charged_share {
                let cost = share + flow.cost_adjustment;
                flow.virtual_time = (flow.virtual_time + cost.max(0.0) / flow.weight).next_up();
                flow.cost_adjustment = cost.min(0.0);
            }
        });
    }
}

#[cfg(test)]
mod tests;
