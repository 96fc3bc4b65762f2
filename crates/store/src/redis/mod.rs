//! Runs the scripts in Redis.

mod address;
mod batching;
mod connection;
mod notifications;

use std::time::Duration;

use quotapool_coordinator::ledger::{Script, ScriptCall, StoreError, StoreErrorKind};
use redis::{Client, Cmd, RedisError, ServerErrorKind};
use tokio::time::timeout;

pub use self::address::RedisAddress;
use self::{
    address::Topology,
    batching::Batcher,
    connection::{Connection, Connector},
};
use crate::{check_reply, get_source};

/// Covers connecting and answering. A server that takes longer counts as hung.
const CALL_TIMEOUT: Duration = Duration::from_secs(1);

pub struct RedisStore {
    connector: Connector,
    batcher: Batcher,
    ledger: LoadedScript,
    ledger_cleanup: LoadedScript,
    history: LoadedScript,
}

struct LoadedScript {
    text: String,
    hash: String,
}

impl LoadedScript {
    /// With a shebang, a replica or a full server refuses the script before it has written.
    fn new(flags: &str, source: &str) -> Self {
        let text = format!("#!lua{flags}\n{source}");
        Self { hash: redis::Script::new(&text).get_hash().to_owned(), text }
    }

    async fn evaluate(
        &self,
        connection: &Connection,
        calls: &[ScriptCall],
    ) -> Result<Vec<Vec<u8>>, RedisError> {
        let build_command = |name: &str, script: &str| {
            let mut command = redis::cmd(name);
            command.arg(script).arg(calls.iter().map(|call| call.keys.len()).sum::<usize>());
            for call in calls {
                command.arg(&*call.keys);
            }
            for argument in calls.iter().flat_map(|call| call.arguments.iter()) {
                command.arg(argument);
            }
            command
        };
        match connection.query(&build_command("EVALSHA", &self.hash)).await {
            // EVAL caches the script on just the node that needs it.
            Err(error) if error.kind() == ServerErrorKind::NoScript.into() => {
                connection.query(&build_command("EVAL", &self.text)).await
            }
            result => result,
        }
    }
}

fn convert_error(error: RedisError) -> StoreError {
    let cause =
        std::error::Error::source(&error).and_then(|cause| cause.downcast_ref::<std::io::Error>());
    let is_certificate_refused =
        cause.is_some_and(|cause| cause.kind() == std::io::ErrorKind::InvalidData);
    let kind = match error.code() {
        Some("OOM") => StoreErrorKind::OutOfMemory,
        Some("LOADING" | "CLUSTERDOWN" | "MASTERDOWN") => StoreErrorKind::Unreachable,
        _ if error.is_io_error() && !is_certificate_refused => StoreErrorKind::Unreachable,
        _ => StoreErrorKind::Other,
    };
    StoreError { kind, message: error.to_string() }
}

impl RedisStore {
    pub fn new(address: RedisAddress) -> Self {
        Self::with_scripts(address, |script| get_source(script).into())
    }

    /// Runs other builds of the scripts, such as ones on a test's clock.
    pub fn with_scripts(address: RedisAddress, build_source: impl Fn(Script) -> String) -> Self {
        const ALLOW_OOM: &str = " flags=allow-oom";
        Self {
            connector: Connector::new(address),
            batcher: Batcher::new(),
            ledger: LoadedScript::new("", &build_source(Script::Ledger)),
            ledger_cleanup: LoadedScript::new(ALLOW_OOM, &build_source(Script::LedgerCleanup)),
            // Rolling usage up frees more memory than it takes.
            history: LoadedScript::new(ALLOW_OOM, &build_source(Script::History)),
        }
    }

    pub async fn run_script(&self, call: ScriptCall) -> Result<Vec<u8>, StoreError> {
        let script = match call.script {
            Script::Ledger => &self.ledger,
            Script::LedgerCleanup => &self.ledger_cleanup,
            Script::History => &self.history,
        };
        let send = |calls: Vec<ScriptCall>| {
            self.with_connection(async move |connection| script.evaluate(connection, &calls).await)
        };
        // On a Cluster, a script may name keys of only one slot.
        let is_cluster = matches!(self.connector.address.topology, Topology::Cluster);
        check_reply(if call.script == Script::Ledger && !is_cluster {
            self.batcher.submit(call, send).await?
        } else {
            send(vec![call]).await?.pop().unwrap_or_default()
        })
    }

    pub async fn set_value(
        &self,
        key: &str,
        value: &[u8],
        ttl: Duration,
    ) -> Result<(), StoreError> {
        let command = Cmd::pset_ex(key, value, ttl.as_millis() as u64);
        self.with_connection(async |connection| connection.query(&command).await).await
    }

    pub async fn get_value(&self, key: &str) -> Result<Option<Vec<u8>>, StoreError> {
        self.with_connection(async |connection| connection.query(&Cmd::get(key)).await).await
    }

    /// Empty if the server's data outlasts a restart.
    pub(crate) async fn get_persistence_warning(&self) -> &'static str {
        let inspect = async {
            let client = Client::open(self.connector.find_node().await.ok()?).ok()?;
            let mut node = client.get_multiplexed_async_connection().await.ok()?;
            let info: String =
                redis::cmd("INFO").arg("persistence").query_async(&mut node).await.ok()?;
            if info.contains("aof_enabled:1") {
                return Some("");
            }
            let (_, schedule): (String, String) =
                redis::cmd("CONFIG").arg(&["GET", "save"]).query_async(&mut node).await.ok()?;
            Some(match &*schedule {
                "" => "Redis has persistence off, so this history ends when Redis restarts.",
                _ => "Redis saves only snapshots, so a crash loses the history since the last one.",
            })
        };
        let unknown = "Redis does not say whether it persists data. If it does not, this history ends when it restarts.";
        timeout(CALL_TIMEOUT, inspect).await.ok().flatten().unwrap_or(unknown)
    }

    async fn with_connection<T>(
        &self,
        operation: impl AsyncFnOnce(&Connection) -> Result<T, RedisError>,
    ) -> Result<T, StoreError> {
        let mut used_connection = None;
        let attempt = async {
            let connection = used_connection.insert(self.connector.get_connection().await?);
            operation(connection).await.map_err(convert_error)
        };
        let result = timeout(CALL_TIMEOUT, attempt).await.unwrap_or_else(|_| {
            Err(StoreError::unreachable(format!("no answer within {CALL_TIMEOUT:?}")))
        });
        if let (Err(_), Some(connection)) = (&result, used_connection) {
            self.connector.discard_connection(&connection);
        }
        result
    }
}
