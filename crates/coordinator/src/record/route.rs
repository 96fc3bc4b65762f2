//! The counters that a reservation is charged to, and the names that they are stored under.

use std::{cell::RefCell, sync::Arc, time::Duration};

use bytes::{Buf, BufMut};
use foldhash::HashMap;
use quotapool_admission::{CounterKey, Name, Scope, TeamSettings, Time};

use crate::clock::to_millis;

const MAX_CACHED_ROUTES: usize = 16_384;
const MIN_SEND_DELAY_MS: u64 = 50;

thread_local! {
    /// Many records have the same route, so each is decoded once and shared.
    static ROUTES: RefCell<HashMap<Box<[u8]>, Arc<Route>>> = RefCell::default();
}

#[derive(Debug, PartialEq)]
pub(crate) struct Route {
    pub model: Name,
    pub caller: Name,
    /// The first is the pool's, and its period is the team's window.
    pub counters: Vec<RoutedCounter>,
    pub window: Duration,
    pub max_send_delay: Duration,
    encoded: Box<[u8]>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct RoutedCounter {
    pub key: CounterKey,
    period_ms: u64,
    bucket_width_ms: u64,
    send_delay_ms: u64,
}

/// How much longer than a counter's period a charge lasts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Extension {
    None,
    /// The call may still be on its way to the provider.
    SendDelay,
    /// Nobody will report the call's end, so it counts for a second window.
    Window,
}

impl Route {
    /// `keys` must name no model or caller but these, and begin with the pool's counter.
    pub fn new(
        model: &Name,
        caller: &Name,
        keys: impl IntoIterator<Item = CounterKey>,
    ) -> Arc<Self> {
        let mut encoded = [model.as_bytes(), b"\0", caller.as_bytes(), b"\0"].concat();
        for key in keys {
            encoded.put_u8(get_scope_tag(&key.scope));
            encoded.put_u32_le(to_millis(key.period) as u32);
        }
        Self::decode(&encoded).expect("it has valid names and a counter")
    }

    pub fn decode(encoded: &[u8]) -> Option<Arc<Self>> {
        ROUTES.with_borrow_mut(|routes| {
            if let Some(route) = routes.get(encoded) {
                return Some(route.clone());
            }
            let route = Arc::new(Self::parse(encoded)?);
            if routes.len() >= MAX_CACHED_ROUTES {
                routes.clear();
            }
            routes.insert(encoded.into(), route.clone());
            Some(route)
        })
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.encoded
    }

    /// The same route for a team whose window has changed.
    pub fn with_window(&self, window: Duration) -> Arc<Self> {
        let mut keys = Vec::new();
        for RoutedCounter { key, .. } in &self.counters {
            let period = if key.period == self.window { window } else { key.period };
            let key = CounterKey { period, ..key.clone() };
            if !keys.contains(&key) {
                keys.push(key);
            }
        }
        Self::new(&self.model, &self.caller, keys)
    }

    fn parse(encoded: &[u8]) -> Option<Self> {
        let mut input = encoded;
        let model = read_name(&mut input)?;
        let caller = read_name(&mut input)?;
        let mut keys = Vec::new();
        while let Ok(tag) = input.try_get_u8() {
            let scope = build_scope(tag, || Some(model.clone()), || Some(caller.clone()))?;
            let period_ms = input.try_get_u32_le().ok().filter(|period_ms| *period_ms > 0)?;
            keys.push(CounterKey { scope, period: Duration::from_millis(period_ms.into()) });
        }
        let window = keys.first()?.period;
        let max_send_delay = TeamSettings::compute_max_send_delay(window);
        let counters = keys.into_iter().map(|key| RoutedCounter::new(key, window, max_send_delay));
        let counters = counters.collect();
        Some(Self { model, caller, counters, window, max_send_delay, encoded: encoded.into() })
    }
}

impl RoutedCounter {
    fn new(key: CounterKey, window: Duration, max_send_delay: Duration) -> Self {
        let period_ms = to_millis(key.period);
        let max_delay_ms = to_millis(max_send_delay);
        // The whole delay would waste half of a limit per second, so a short period has its part of it.
        let scaled_delay_ms = max_delay_ms * period_ms / to_millis(window);
        Self {
            period_ms,
            bucket_width_ms: to_millis(key.compute_bucket_width(max_send_delay)),
            send_delay_ms: scaled_delay_ms.max(MIN_SEND_DELAY_MS).min(max_delay_ms),
            key,
        }
    }

    /// The expiry time of the bucket for a charge that is dated at `dated_at`.
    pub fn compute_expiry(&self, dated_at: Time, extension: Extension, window: Duration) -> Time {
        let extension_ms = match extension {
            Extension::None => 0,
            Extension::SendDelay => self.send_delay_ms,
            Extension::Window => to_millis(window).min(self.period_ms),
        };
        let expiry_ms = to_millis(dated_at) + self.period_ms + extension_ms;
        Time::from_millis(expiry_ms.next_multiple_of(self.bucket_width_ms))
    }
}

/// A counter's field is its scope's tag, its period and its scope's names, each ended by a zero byte.
pub(crate) fn write_counter_name(out: &mut Vec<u8>, key: &CounterKey) {
    out.put_u8(get_scope_tag(&key.scope));
    out.put_u32_le(to_millis(key.period) as u32);
    let names: &[&Name] = match &key.scope {
        Scope::Pool(name)
        | Scope::SeparateLimit(name)
        | Scope::HighPriority(name)
        | Scope::Caller(name) => &[name],
        Scope::PoolCaller(model, caller) => &[model, caller],
        Scope::Background => &[],
    };
    for name in names {
        out.put_slice(name.as_bytes());
        out.put_u8(0);
    }
}

/// Advances `input` past the name.
pub(crate) fn read_counter_name(input: &mut &[u8]) -> Option<CounterKey> {
    let tag = input.try_get_u8().ok()?;
    let period = Duration::from_millis(input.try_get_u32_le().ok()?.into());
    let input = RefCell::new(input);
    let read_next_name = || read_name(&mut input.borrow_mut());
    Some(CounterKey { scope: build_scope(tag, read_next_name, read_next_name)?, period })
}

/// Reads up to a zero byte.
pub(crate) fn read_name(input: &mut &[u8]) -> Option<Name> {
    let text = std::ffi::CStr::from_bytes_until_nul(input).ok()?.to_str().ok()?;
    input.advance(text.len() + 1);
    Name::new(text).ok()
}

fn get_scope_tag(scope: &Scope) -> u8 {
    match scope {
        Scope::Pool(_) => b'p',
        Scope::SeparateLimit(_) => b's',
        Scope::HighPriority(_) => b'h',
        Scope::PoolCaller(..) => b'c',
        Scope::Caller(_) => b't',
        Scope::Background => b'b',
    }
}

fn build_scope(
    tag: u8,
    get_model: impl FnOnce() -> Option<Name>,
    get_caller: impl FnOnce() -> Option<Name>,
) -> Option<Scope> {
    Some(match tag {
        b'p' => Scope::Pool(get_model()?),
        b's' => Scope::SeparateLimit(get_model()?),
        b'h' => Scope::HighPriority(get_model()?),
        b'c' => Scope::PoolCaller(get_model()?, get_caller()?),
        b't' => Scope::Caller(get_caller()?),
        b'b' => Scope::Background,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{build_route, secs};

    #[test]
    fn each_counter_name_reads_back_as_its_key() {
        for counter in &build_route().counters {
            let mut name = Vec::new();
            write_counter_name(&mut name, &counter.key);
            let mut input = &name[..];
            assert_eq!(read_counter_name(&mut input).as_ref(), Some(&counter.key));
            assert!(input.is_empty());
        }
    }

    #[test]
    fn a_new_window_changes_only_the_counters_of_the_old_one() {
        let route = build_route().with_window(secs(10));
        let periods = Vec::from_iter(route.counters.iter().map(|counter| counter.key.period));
        assert_eq!(periods, [secs(10), secs(10), secs(86_400)]);
    }
}
