//! The provider's bookkeeping, with no clock and no I/O.

mod apart;
mod cache;
mod counters;
mod headers;
mod meter;
mod pool;
mod records;
mod stranger;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use self::cache::Prefix;
pub use self::headers::{HeaderCount, RateHeaders};
use self::meter::Meter;
use self::pool::{OpenCall, Pool};
pub use self::records::{Call, Limit, Refusal, Room, Statement, Totals};
use crate::{Settings, Vendor, WindowKind};

/// An accepted call. It belongs to the [`Books`] that issued it.
#[derive(Debug)]
pub struct Ticket {
    /// The response headers, as they stood when the call arrived.
    pub headers: Option<RateHeaders>,
    /// The part of the input that was read from the cache.
    pub cached_tokens: u64,
    pool: usize,
    call: OpenCall,
}

/// One team's books. Operations take amortised constant time, and `now` must never go back.
///
/// ```
/// use std::time::Duration;
/// use quotapool_mock::{Books, Call, Settings, WONDER};
///
/// let mut books = Books::new(&Settings::default());
/// let call = Call { model: WONDER, input_tokens: 900, ..Call::default() };
/// let ticket = books.arrive(Duration::ZERO, call)?;
/// books.finish(Duration::from_secs(2), ticket, 100);
/// assert_eq!(books.statement(Duration::from_secs(2)).models[WONDER].tokens, 1_000);
/// # Ok::<(), quotapool_mock::Refusal>(())
/// ```
#[derive(Debug)]
pub struct Books {
    window: Duration,
    pools: Vec<Pool>,
    background: Meter,
    background_limit: u64,
}

impl Books {
    pub fn new(settings: &Settings) -> Self {
        let pools = settings.models.iter();
        let background_limit = settings.background_submissions;
        Self {
            window: settings.window,
            pools: pools.map(|(model, limits)| Pool::new(model, *limits, settings)).collect(),
            background: Meter::new(WindowKind::Sliding, settings.window, background_limit),
            background_limit,
        }
    }

    /// Accepts or refuses a call, on what has been counted by `now`.
    pub fn arrive(&mut self, now: Duration, call: Call) -> Result<Ticket, Refusal> {
        let index = self.pools.iter().position(|pool| pool.model == call.model);
        let index = index.ok_or_else(|| Refusal::UnknownModel(call.model.to_owned()))?;
        let pool = &mut self.pools[index];
        let context_tokens = pool.totals.limits.context_tokens;
        if call.input_tokens.saturating_add(call.max_output_tokens.unwrap_or(0)) > context_tokens {
            return Err(Refusal::ContextExceeded { context_tokens });
        }

        pool.catch_up(now);
        let background_full = call.background
            && pool.vendor == Vendor::Meta
            && self.background.used(now) >= self.background_limit;
        let exceeded = pool.limit_exceeded_by(now, &call);
        if let Some(limit) = exceeded.or(background_full.then_some(Limit::Background)) {
            pool.refuse(now);
            return Err(Refusal::RateLimited { limit, headers: pool.headers(now).map(Box::new) });
        }
        if call.background {
            self.background.charge(now, 1);
        }
        let cached_tokens = pool.read_cached_tokens(now, &call);
        let (call, headers) = pool.accept(now, &call);
        Ok(Ticket { headers, cached_tokens, pool: index, call })
    }

    /// The input that a call would be charged now. Like [`Books::room_at`], it is for an oracle.
    pub fn get_counted_input(&self, now: Duration, call: &Call) -> Option<u64> {
        let pool = self.pools.iter().find(|pool| pool.model == call.model)?;
        Some(pool.get_counted_input(now, call))
    }

    /// Notes a running call's progress. Only [`crate::Timing::Generated`] charges for it.
    pub fn generate(&mut self, now: Duration, ticket: &mut Ticket, output_so_far: u64) {
        let pool = &mut self.pools[ticket.pool];
        pool.catch_up(now);
        pool.generate(now, &mut ticket.call, output_so_far);
    }

    /// Ends a call whose whole output came to `output_tokens`.
    pub fn finish(&mut self, now: Duration, ticket: Ticket, output_tokens: u64) {
        let pool = &mut self.pools[ticket.pool];
        pool.catch_up(now);
        pool.finish(now, ticket.call, output_tokens);
    }

    /// The room that a model will have at a `later` time, if nothing more is charged after `now`.
    /// No real provider shows this. It is for an oracle to compare limiters with.
    pub fn room_at(&mut self, now: Duration, later: Duration, model: &str) -> Option<Room> {
        let pool = self.pools.iter_mut().find(|pool| pool.model == model)?;
        pool.catch_up(now);
        Some(pool.room_at(now, later))
    }

    pub fn statement(&mut self, now: Duration) -> Statement {
        let totals = self.pools.iter_mut().map(|pool| {
            pool.catch_up(now);
            (pool.model.clone(), pool.totals)
        });
        Statement { window_seconds: self.window.as_secs_f64(), models: totals.collect() }
    }
}
