//! One pool: its estimates, queue and pacer, and how each log entry changes them.

mod changes;
mod explain;
mod feedback;

use std::time::Duration;

use self::changes::ChangeDetector;
pub use self::changes::EstimateChange;
use crate::{
    Amounts, CoordinatorId, Name, PoolSettings, Priority, RecordId, ReservationSpec, Scope,
    Settlement, SettlementKind, Time, WaitReason,
    capacity::{MAX_BURST_OVERSHOOT, PoolCapacity, PoolState},
    estimator::{Borrowing, BurstTracker, HeaderSample, UsageSamples},
    scheduler::{Pacer, Plan, Queue, Selection, compute_next_promotion},
    team::TeamState,
};

/// How long an idle pool that a pattern created is kept.
const IDLE_RETENTION: Duration = Duration::from_hours(24);
/// After the ledger rejects a dispatch, the leader waits this long for its replica to catch up.
const DISPATCH_RETRY_DELAY: Duration = Duration::from_millis(2);

pub(crate) struct Pool {
    pub state: PoolState,
    pub queue: Queue,
    pub pacer: Pacer,
    pub plan: Plan,
    /// The `changed_at` of the estimates that were last saved or loaded.
    pub saved_at: Time,
    /// `plan` is valid until this time, unless an event invalidates it.
    plan_expires_at: Time,
    dispatch_retry_at: Time,
    samples: UsageSamples,
    last_header: Option<HeaderSample>,
    burst_tracker: BurstTracker,
    change_detector: ChangeDetector,
}

impl Pool {
    pub fn new(model: Name, settings: PoolSettings) -> Self {
        Self {
            state: PoolState::new(model, settings),
            queue: Queue::default(),
            pacer: Pacer::default(),
            plan: Plan::default(),
            saved_at: Time::ZERO,
            plan_expires_at: Time::ZERO,
            dispatch_retry_at: Time::ZERO,
            samples: UsageSamples::default(),
            last_header: None,
            burst_tracker: BurstTracker::default(),
            change_detector: ChangeDetector::default(),
        }
    }

    pub fn get_capacity<'a>(&'a self, team: &'a TeamState) -> PoolCapacity<'a> {
        PoolCapacity::new(&self.state, team)
    }

    /// For when the counters begin to cover other coordinators than before, so that earlier samples do not compare.
    pub fn reset_samples(&mut self, own_share: f64) {
        let cross_traffic =
            if own_share < 1.0 { self.state.aggregate.cross_traffic } else { Amounts::ZERO };
        self.state.borrowing = Borrowing::new(cross_traffic);
        self.samples = UsageSamples::default();
        self.last_header = None;
    }

    pub fn take_estimate_changes(
        &mut self,
    ) -> impl Iterator<Item = (EstimateChange, Option<Name>)> {
        self.change_detector.take_changes()
    }

    pub fn invalidate_plan(&mut self) {
        self.plan_expires_at = Time::ZERO;
    }

    /// When a waiter may next be ready. It is absent if there are none.
    pub fn get_next_dispatch_time(&self) -> Option<Time> {
        let ready_at = if self.plan.ready.is_some() { Time::ZERO } else { self.plan_expires_at };
        (!self.queue.is_empty()).then(|| ready_at.max(self.dispatch_retry_at))
    }

    pub fn may_dispatch(&self, now: Time) -> bool {
        !self.queue.is_empty() && now >= self.dispatch_retry_at
    }

    /// Recomputes the plan if it has expired. Its `ready` waiter may then be granted at once.
    pub fn update_plan(&mut self, team: &TeamState, background_paused_until: Time) {
        let now = team.now;
        if now < self.plan_expires_at {
            return;
        }
        self.state.surcharges.drop_expired(now);
        self.state.borrowing.is_probing = team.share.own < 1.0 && self.is_starved(team);
        if self.queue.is_empty() {
            self.plan = Plan::default();
            self.plan_expires_at = Time::MAX;
            self.state.is_backlogged = false;
            return;
        }
        self.state.is_backlogged = self.state.is_backlogged
            || !self.get_capacity(team).can_fit_queue(self.queue.sum_demand());
        let capacity = PoolCapacity::new(&self.state, team);
        let is_background_paused =
            now < background_paused_until && !capacity.settings.is_free_of_background_limits;
        let mut plan = self.plan.compute_next(&capacity, &self.queue, is_background_paused);
        let mut expires_at = compute_next_bucket_expiry(&capacity);
        if is_background_paused {
            expires_at = expires_at.min(background_paused_until);
        }

        let rate = capacity.get_rate();
        if let Some(head) = plan.head.and_then(|head| self.queue.get(&head.id)) {
            self.pacer.allow_burst(&rate, capacity.compute_pacing_cost(&head.call));
        }
        if !self.state.is_backlogged && rate.speed == 1.0 {
            self.pacer.clear_deficit(&rate);
        }
        if let Some(max_credit) = capacity.get_max_burst_credit() {
            self.pacer.cap_credit(&rate, max_credit);
        }
        let delay = self.pacer.compute_delay(&rate, 0.0, 0.0);
        let pause = self.state.estimates.backoff.get_remaining(now);
        if !pause.is_zero() {
            plan.ready = None;
            plan.wait_reason = Some(WaitReason::ProviderPause);
            expires_at = now + pause;
        } else if plan.ready.take_if(|_| !delay.time.is_zero()).is_some() {
            plan.wait_reason.get_or_insert(delay.reason);
            expires_at = expires_at.min(now + delay.time);
        }

        if let Some(next) = plan.head.or(plan.ready) {
            self.queue.advance_virtual_time(&next.id);
        }
        if self.state.settings.is_shadow {
            let flows = Priority::HIGHEST_FIRST
                .into_iter()
                .flat_map(|priority| self.queue[priority].list_flows());
            plan.ready = flows
                .flat_map(|(_, flow)| flow.list_ids())
                .next()
                .map(|&id| Selection { id, is_aged: false });
        }
        self.plan = plan;
        self.plan_expires_at = expires_at;
    }

    pub fn enqueue_waiter(
        &mut self,
        team: &TeamState,
        id: RecordId,
        call: &ReservationSpec,
        holder: CoordinatorId,
        wait_time: Duration,
    ) {
        self.record_request(team, call);
        let is_new = self.queue.get(&id).is_none();
        let mut call = call.clone();
        self.state.estimate_call(team.now, &mut call, wait_time);
        self.queue.enqueue(id, &call, holder, team.now.saturating_sub(wait_time));
        // A call that returns to a position ahead of the head takes over its backfill reservation.
        if let Some(head) = &mut self.plan.head
            && is_new
            && self.queue.is_ahead_in_flow(&id, &head.id)
        {
            head.id = id;
        }
        self.invalidate_plan();
    }

    /// Charges a waiter's grant to the pacer, to its flow, and to its level's promotions.
    pub fn apply_dispatch(&mut self, team: &TeamState, selection: Selection) {
        let Some(waiter) = self.queue.get(&selection.id).filter(|waiter| !waiter.is_dispatched)
        else {
            return;
        };
        let ReservationSpec { priority, input_tokens, estimate, .. } = waiter.call;
        let capacity = PoolCapacity::new(&self.state, team);
        self.pacer.consume(&capacity.get_rate(), capacity.compute_pacing_cost(&waiter.call));
        let compute_share =
            |tokens: u32| self.state.aggregate.compute_pool_share(1.0, tokens.into());
        if selection.is_aged {
            let level = &mut self.queue[priority];
            let share = compute_share(input_tokens + estimate.output_tokens);
            level.next_promotion_at =
                compute_next_promotion(&capacity, level.next_promotion_at, share);
        }
        self.queue.mark_dispatched(&selection.id, compute_share(input_tokens));
        self.invalidate_plan();
    }

    /// The ledger rejected the dispatch, so the waiter has its position again.
    pub fn rollback_dispatch(&mut self, team: &TeamState, id: &RecordId) {
        self.refund_dispatch(team, id);
        self.dispatch_retry_at = team.now + DISPATCH_RETRY_DELAY;
        self.invalidate_plan();
    }

    /// The ledger already has a reservation with this id.
    pub fn remove_granted_waiter(&mut self, team: &TeamState, id: &RecordId) {
        self.refund_dispatch(team, id);
        self.queue.remove(id);
        self.invalidate_plan();
    }

    /// `selection` is set if the leader dispatched the call.
    pub fn record_grant(
        &mut self,
        team: &TeamState,
        id: RecordId,
        call: &ReservationSpec,
        selection: Option<Selection>,
    ) {
        self.state.estimates.totals.grants += 1;
        self.record_request(team, call);
        let uses_pool = !call.has_separate_limit;
        if uses_pool {
            self.samples.cumulative = self.samples.cumulative + self.state.split_sent_tokens(call);
        }
        if uses_pool && call.priority == Priority::High {
            let capacity = PoolCapacity::new(&self.state, team);
            let burst = self
                .burst_tracker
                .record_grant(capacity.compute_required(call), capacity.counter.expired);
            self.state.estimates.reserved_capacity.record_burst(
                team.now,
                team.settings.window,
                burst,
            );
        }
        if self.queue.is_empty() {
            return;
        }
        self.apply_dispatch(team, selection.unwrap_or(Selection { id, is_aged: false }));
        match self.queue.remove(&id) {
            Some(waiter) if selection.is_some() => {
                self.record_wait(team.now.saturating_sub(waiter.get_enqueue_time()))
            }
            None if uses_pool => {
                self.queue[call.priority].bypassed_queue_at = Some(team.now);
                // It delays the waiters that it passes by its pacing cost.
                if self.plan.highest_backlogged_priority.is_some() {
                    let capacity = PoolCapacity::new(&self.state, team);
                    self.pacer.consume(&capacity.get_rate(), capacity.compute_pacing_cost(call));
                }
            }
            _ => {}
        }
    }

    pub fn record_wait(&mut self, wait_time: Duration) {
        self.state.estimates.totals.waits += 1;
        self.state.estimates.totals.wait_time += wait_time;
    }

    pub fn record_settlement(
        &mut self,
        team: &TeamState,
        call: &ReservationSpec,
        settlement: Settlement,
    ) {
        let totals = &mut self.state.estimates.totals;
        totals.settled_tokens += settlement.charge.sum_tokens();
        totals.provider_overloads += u64::from(settlement.was_overloaded);
        totals.unmeasured += u64::from(settlement.kind == SettlementKind::Unmeasured);
        if !matches!(settlement.kind, SettlementKind::Refused | SettlementKind::Cancelled) {
            self.state.record_served_call(team, call, settlement);
        }
        if self.queue.is_empty() || call.has_separate_limit {
            return;
        }
        // The flow and the pacer were charged the estimate, and are now corrected to the actual usage.
        let capacity = PoolCapacity::new(&self.state, team);
        let estimated_tokens = f64::from(call.input_tokens);
        let charged_tokens = settlement.charge.sum_tokens() as f64;
        let is_cancelled = settlement.kind == SettlementKind::Cancelled;
        let actual_share =
            capacity.aggregate.compute_pool_share(f64::from(!is_cancelled), charged_tokens);
        self.queue.adjust_cost(
            call,
            actual_share - capacity.aggregate.compute_pool_share(1.0, estimated_tokens),
        );
        if is_cancelled {
            self.pacer.refund_call(&capacity.get_rate(), capacity.compute_pacing_cost(call));
        } else if charged_tokens < estimated_tokens {
            self.pacer.refund_unused(&capacity.get_rate(), estimated_tokens - charged_tokens);
        }
    }

    /// Samples the counters after a log entry has changed them.
    pub fn sample_counters(&mut self, team: &TeamState, has_granted: bool) {
        self.state.surcharges.drop_expired(team.now);
        if has_granted {
            let counter = self.state.get_counter(team);
            self.samples.record_grant(
                team.now,
                team.settings.window,
                counter,
                &self.state.surcharges,
            );
        }
        self.record_peaks(team);
        self.state.estimates.changed_at = team.now;
        self.invalidate_plan();
    }

    pub fn run_maintenance(&mut self, team: &TeamState) {
        self.samples.evict_before(team.now.saturating_sub(2 * team.settings.window));
        self.record_peaks(team);
        self.recompute_estimate(team, None);
        self.state.sessions.evict_idle(team.now, self.state.settings.cache_ttl);
        self.update_waiter_estimates(team);
        self.queue.evict_old_positions();
        self.queue.clamp_virtual_times(|caller| {
            let totals = team
                .get_counter(Scope::PoolCaller(self.state.model.clone(), caller.clone()))
                .totals;
            self.state.aggregate.compute_pool_share(totals.requests, totals.tokens)
        });
    }

    /// Whether a pool that a pattern created may be removed. One for a mistyped name is removed as soon as it is idle.
    pub fn is_evictable(&self, team: &TeamState) -> bool {
        let estimates = &self.state.estimates;
        self.queue.is_empty()
            && self.state.get_counter(team).is_idle()
            && (!estimates.has_any_response() || team.now >= estimates.changed_at + IDLE_RETENTION)
    }

    fn refund_dispatch(&mut self, team: &TeamState, id: &RecordId) {
        let Some(waiter) = self.queue.get(id).filter(|waiter| waiter.is_dispatched) else { return };
        let capacity = PoolCapacity::new(&self.state, team);
        self.pacer.refund_call(&capacity.get_rate(), capacity.compute_pacing_cost(&waiter.call));
        let share = self.state.aggregate.compute_pool_share(1.0, waiter.call.input_tokens.into());
        self.queue.insert_into_flow(id, share);
    }

    /// A waiter's size changes with the hypotheses, with its caller's statistics, and as its cache expires.
    fn update_waiter_estimates(&mut self, team: &TeamState) {
        self.queue.update_estimates(|call, enqueued_at| {
            self.state.estimate_call(team.now, call, team.now.saturating_sub(enqueued_at));
        });
        self.invalidate_plan();
    }

    /// Whether calls have waited for a window with no grant, and a probe is likely to bring back a response.
    fn is_starved(&self, team: &TeamState) -> bool {
        let has_waited_a_window = |priority| {
            let level = &self.queue[priority];
            level.waiter_count > 0 && team.now >= level.waiting_since + team.settings.window
        };
        let estimates = &self.state.estimates;
        self.state.get_counter(team).totals.requests == 0.0
            && Priority::HIGHEST_FIRST.into_iter().any(has_waited_a_window)
            && (estimates.totals.grants == 0 || !estimates.sources.is_empty())
    }

    /// Updates the estimators that follow the counters' totals.
    fn record_peaks(&mut self, team: &TeamState) {
        let (now, window) = (team.now, team.settings.window);
        let counter = self.state.get_counter(team);
        let PoolState { settings, token_bucket, aggregate, .. } = &mut self.state;
        let size_windows = (!settings.is_token_bucket).then_some(1.0 + MAX_BURST_OVERSHOOT);
        token_bucket.update_deficit(
            now,
            window,
            aggregate.limits - aggregate.cross_traffic,
            size_windows,
            counter,
        );
        self.samples.record_peak(now, window, counter);
        if team.get_counter(Scope::HighPriority(self.state.model.clone())).totals.requests > 0.0 {
            let usage = self.get_capacity(team).get_high_priority_usage();
            self.state.estimates.reserved_capacity.record_usage(now, window, usage);
        }
    }
}

/// The next time at which a bucket of any of the pool's counters can expire.
fn compute_next_bucket_expiry(capacity: &PoolCapacity) -> Time {
    let max_send_delay = capacity.team.settings.get_max_send_delay();
    let widths =
        capacity.list_additional_limits().map(|(key, _)| key.compute_bucket_width(max_send_delay));
    let width_ms =
        widths.fold(capacity.key.compute_bucket_width(max_send_delay), Duration::min).as_millis();
    Time::from_millis(((capacity.team.now.as_millis() / width_ms + 1) * width_ms) as u64)
}
