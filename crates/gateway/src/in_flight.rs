//! The calls that a gateway has yet to finish, which a shutdown waits for.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::Instant,
};

use quotapool_client::http::CallSummary;
use tokio::sync::watch;

/// Filled in once the request's body has been read.
pub(crate) type Summary = Arc<OnceLock<CallSummary>>;

struct Call {
    path: String,
    summary: Summary,
    began: Instant,
}

#[derive(Default)]
pub(crate) struct InFlight {
    calls: watch::Sender<BTreeMap<u64, Call>>,
    serial: AtomicU64,
}

/// Keeps a call listed until it is dropped.
pub(crate) struct Listing {
    calls: watch::Sender<BTreeMap<u64, Call>>,
    serial: u64,
}

impl InFlight {
    pub fn list(&self, path: &str, summary: Summary) -> Listing {
        let serial = self.serial.fetch_add(1, Ordering::Relaxed);
        let call = Call { path: path.into(), summary, began: Instant::now() };
        self.calls.send_modify(|calls| drop(calls.insert(serial, call)));
        Listing { calls: self.calls.clone(), serial }
    }

    pub fn len(&self) -> usize {
        self.calls.borrow().len()
    }

    pub async fn all_ended(&self) {
        self.calls.subscribe().wait_for(BTreeMap::is_empty).await.ok();
    }

    pub fn log_as_cut(&self) {
        for Call { path, summary, began } in self.calls.borrow().values() {
            let model = summary.get().map(|summary| &*summary.model);
            let seconds = began.elapsed().as_secs();
            tracing::warn!(
                path,
                model,
                seconds,
                "a call was cut short; raise --drain to let it end"
            );
        }
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        self.calls.send_modify(|calls| drop(calls.remove(&self.serial)));
    }
}
