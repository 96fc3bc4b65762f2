//! Renews leases. Most calls end before their first renewal, so a lease gets a task only once that is due.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use tokio::{
    task::AbortHandle,
    time::{Instant, sleep, sleep_until},
};

use crate::{Client, Error};

/// So that two renewals in a row can fail.
const RENEWALS_PER_LEASE: u32 = 3;

/// The time of a lease's first renewal, and a number that tells equal times apart.
type Key = (Instant, u64);

#[derive(Debug, Default)]
pub(crate) struct RenewalQueue(Mutex<QueueState>);

#[derive(Debug, Default)]
struct QueueState {
    waiting: BTreeMap<Key, (Client, String, Duration)>,
    running: HashMap<Key, AbortHandle>,
    last_number: u64,
    /// The task that starts the renewals that fall due, and when it next wakes.
    timer: Option<(Instant, AbortHandle)>,
}

/// Renews a lease until it is dropped.
#[derive(Debug)]
pub(crate) struct Renewals {
    queue: Arc<RenewalQueue>,
    key: Key,
}

impl Renewals {
    /// With what is left of the lease unknown, pass zero.
    pub fn start(client: Client, id: String, lease: Duration) -> Self {
        let queue = client.link.target.renewals.clone();
        let mut state = queue.lock();
        state.last_number += 1;
        let key = (Instant::now() + lease / RENEWALS_PER_LEASE, state.last_number);
        state.waiting.insert(key, (client, id, lease));
        // A timer whose runtime has stopped is finished too.
        if state
            .timer
            .as_ref()
            .is_none_or(|(wakes_at, task)| key.0 < *wakes_at || task.is_finished())
        {
            let task = tokio::spawn(queue.clone().start_due_renewals(key.0)).abort_handle();
            if let Some((_, replaced)) = state.timer.replace((key.0, task)) {
                replaced.abort();
            }
        }
        drop(state);
        Self { queue, key }
    }
}

impl Drop for Renewals {
    fn drop(&mut self) {
        let mut state = self.queue.lock();
        if state.waiting.remove(&self.key).is_none()
            && let Some(task) = state.running.remove(&self.key)
        {
            task.abort();
        }
    }
}

impl RenewalQueue {
    fn lock(&self) -> MutexGuard<'_, QueueState> {
        self.0.lock().expect("no holder panics")
    }

    async fn start_due_renewals(self: Arc<Self>, mut wakes_at: Instant) {
        loop {
            sleep_until(wakes_at).await;
            let QueueState { waiting, running, timer, .. } = &mut *self.lock();
            let due = waiting.extract_if(..=(Instant::now(), u64::MAX), |_, _| true);
            running.extend(due.map(|(key, (client, id, lease))| {
                (key, tokio::spawn(renew_lease(client, id, lease)).abort_handle())
            }));
            let Some(((due_at, _), _)) = waiting.first_key_value() else {
                return *timer = None;
            };
            wakes_at = *due_at;
            if let Some((timer_wakes_at, _)) = timer {
                *timer_wakes_at = wakes_at;
            }
        }
    }
}

async fn renew_lease(client: Client, id: String, mut lease: Duration) {
    loop {
        match client.renew(&id).await {
            Ok(renewed) => lease = renewed,
            Err(Error::Unavailable(_)) => {}
            Err(error) => return tracing::warn!(%error, "a quota lease could not be renewed"),
        }
        sleep(lease / RENEWALS_PER_LEASE).await;
    }
}
