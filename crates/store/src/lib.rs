//! Where the scripts of `lua/` run: in Redis, or in this process.

mod embedded;
mod redis;

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant, UNIX_EPOCH},
};

use quotapool_coordinator::ledger::{Script, ScriptCall, StoreError};

pub use self::{
    embedded::{EmbeddedStore, Keyspace},
    redis::{RedisAddress, RedisStore},
};

const LEDGER_SOURCE: &str = concat!(
    include_str!("../lua/counters.lua"),
    include_str!("../lua/transactions.lua"),
    include_str!("../lua/requests.lua"),
);
const HISTORY_SOURCE: &str = include_str!("../lua/history.lua");

/// The script's text, without the shebang that only Redis reads.
pub fn get_source(script: Script) -> &'static str {
    match script {
        Script::Ledger | Script::LedgerCleanup => LEDGER_SOURCE,
        Script::History => HISTORY_SOURCE,
    }
}

/// A script gives the error of one team's request in place of its reply, after a `-`.
fn check_reply(reply: Vec<u8>) -> Result<Vec<u8>, StoreError> {
    match reply.strip_prefix(b"-") {
        Some(message) => Err(StoreError::new(String::from_utf8_lossy(message))),
        None => Ok(reply),
    }
}

#[derive(Clone)]
pub enum Store {
    Embedded { store: Arc<Mutex<EmbeddedStore>>, started: Instant, started_at: Duration },
    Redis(Arc<RedisStore>),
}

impl Store {
    pub fn new_embedded() -> Self {
        Self::Embedded {
            store: Arc::default(),
            started: Instant::now(),
            started_at: UNIX_EPOCH.elapsed().unwrap_or_default(),
        }
    }

    /// Empty if the usage history outlasts a restart.
    pub async fn get_history_warning(&self) -> &'static str {
        match self {
            Self::Embedded { .. } => {
                "There is no Redis, so this history ends when the coordinator stops."
            }
            Self::Redis(redis) => redis.get_persistence_warning().await,
        }
    }

    pub async fn run_script(&self, call: ScriptCall) -> Result<Vec<u8>, StoreError> {
        match self {
            Self::Embedded { store, started, started_at } => {
                let mut store = store.lock().expect("the embedded store does not panic");
                store.run_script(&call, *started_at + started.elapsed())
            }
            Self::Redis(redis) => redis.run_script(call).await,
        }
    }
}
