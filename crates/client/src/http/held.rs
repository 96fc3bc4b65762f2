//! Bounds the memory that request bodies hold. When it is full, the caller that holds the most gives way.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, MutexGuard},
};

use http::StatusCode;
use quotapool_proto::Priority;
use tokio::sync::Notify;

use super::Refusal;

/// A digest of a caller.
type Holder = u64;
/// Sorts each holder's bodies in the order of shedding: the lowest priority first, and its latest arrival first.
type BodyKey = (Holder, Priority, Reverse<u64>);

pub(super) struct BodyMemory {
    max_bytes: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    held_bytes: usize,
    bytes_by_holder: HashMap<Holder, usize>,
    arrivals: u64,
    bodies: BTreeMap<BodyKey, HeldBody>,
}

struct HeldBody {
    bytes: usize,
    is_waiting: bool,
    shed: Arc<Notify>,
}

/// One body's part of the memory, until it is dropped.
pub(super) struct Hold {
    memory: Arc<BodyMemory>,
    key: BodyKey,
    shed: Arc<Notify>,
}

impl BodyMemory {
    pub fn new(max_bytes: usize) -> Arc<Self> {
        Arc::new(Self { max_bytes, state: Mutex::default() })
    }

    pub fn hold(self: &Arc<Self>, holder: Holder, priority: Priority) -> Hold {
        let (mut state, shed) = (self.lock(), Arc::new(Notify::new()));
        state.arrivals += 1;
        let key = (holder, priority, Reverse(state.arrivals));
        state.bodies.insert(key, HeldBody { bytes: 0, is_waiting: false, shed: shed.clone() });
        Hold { memory: self.clone(), key, shed }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }

    fn full(&self) -> Refusal {
        let message = format!(
            "the bodies of waiting calls fill this gateway's {} MiB; send fewer at once, or raise \
             --max-held-mib",
            self.max_bytes >> 20
        );
        Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "gateway_full", message).retryable()
    }
}

impl State {
    fn release(&mut self, key: BodyKey) -> Option<HeldBody> {
        let body = self.bodies.remove(&key)?;
        self.held_bytes -= body.bytes;
        if let Some(bytes) = self.bytes_by_holder.remove(&key.0).filter(|bytes| *bytes > body.bytes)
        {
            self.bytes_by_holder.insert(key.0, bytes - body.bytes);
        }
        Some(body)
    }

    /// A waiting body of the largest holder that has more than the requester would. Failing that, one of
    /// the requester's own with a lower priority.
    fn find_victim(
        &self,
        (requester, priority, _): BodyKey,
        added_bytes: usize,
    ) -> Option<BodyKey> {
        let find_waiting = |holder: Holder| {
            let first_key = (holder, Priority::Unspecified, Reverse(u64::MAX));
            let mut bodies = self.bodies.range(first_key..).take_while(|(key, _)| key.0 == holder);
            bodies.find(|(_, body)| body.is_waiting && body.bytes > 0).map(|(key, _)| *key)
        };
        let own_bytes = self.bytes_by_holder.get(&requester).unwrap_or(&0) + added_bytes;
        let larger = self.bytes_by_holder.iter().filter(|(_, bytes)| **bytes > own_bytes);
        let victim =
            larger.filter_map(|(holder, bytes)| Some((bytes, find_waiting(*holder)?))).max();
        victim
            .map(|(_, key)| key)
            .or_else(|| find_waiting(requester).filter(|key| key.1 < priority))
    }
}

impl Hold {
    pub fn grow(&self, bytes: usize) -> Result<(), Refusal> {
        let mut state = self.memory.lock();
        if bytes > self.memory.max_bytes || !state.bodies.contains_key(&self.key) {
            return Err(self.memory.full());
        }
        while state.held_bytes + bytes > self.memory.max_bytes {
            let victim = state.find_victim(self.key, bytes).ok_or_else(|| self.memory.full())?;
            state.release(victim).inspect(|body| body.shed.notify_one());
        }
        state.bodies.entry(self.key).and_modify(|body| body.bytes += bytes);
        *state.bytes_by_holder.entry(self.key.0).or_default() += bytes;
        state.held_bytes += bytes;
        Ok(())
    }

    /// A body can be shed only during such a wait, and so never once its call has been sent.
    pub async fn unless_shed<T>(&self, waiting: impl Future<Output = T>) -> Result<T, Refusal> {
        self.set_waiting(true);
        let output = tokio::select! {
            biased;
            output = waiting => Ok(output),
            () = self.shed.notified() => Err(self.memory.full()),
        };
        self.set_waiting(false);
        output
    }

    fn set_waiting(&self, is_waiting: bool) {
        if let Some(body) = self.memory.lock().bodies.get_mut(&self.key) {
            body.is_waiting = is_waiting;
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.memory.lock().release(self.key);
    }
}
