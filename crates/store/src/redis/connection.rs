//! Connections to Redis. All callers share one, which is replaced after any error on it.
//!
//! A checkout pings the server. That would add a round trip to every call, and would not detect a demoted
//! primary. So a connection stays checked out until a call on it fails.

use std::{collections::HashMap, net::IpAddr, sync::Arc, time::Duration};

use deadpool_redis::{Manager, Pool, PoolError};
use quotapool_coordinator::ledger::StoreError;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ConnectionInfo, FromRedisValue,
    RedisConnectionInfo, RedisError, TlsMode, Value,
    cluster::{ClusterClient, NodeAddress},
    cluster_async::ClusterConnection,
    sentinel::{Sentinel, SentinelNodeConnectionInfo},
};
use tokio::{sync::RwLock, time::timeout};

use super::{
    address::{RedisAddress, Topology},
    convert_error,
};

/// Leaves time to ask another Sentinel, or reach another node, within one call.
const NODE_TIMEOUT: Duration = Duration::from_millis(400);
/// Enough to follow a slot as it moves. The coordinator does its own retrying.
const CLUSTER_RETRIES: u32 = 3;
const CLUSTER_RETRY_WAIT_MS: u64 = 20;

pub(super) enum Connection {
    Single(deadpool_redis::Connection),
    Cluster(ClusterConnection),
}

impl Connection {
    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, RedisError> {
        match self {
            Self::Single(pooled) => command.query_async(&mut (**pooled).clone()).await,
            Self::Cluster(connection) => command.query_async(&mut connection.clone()).await,
        }
    }
}

pub(super) struct Connector {
    pub address: RedisAddress,
    active: RwLock<Option<Arc<Connection>>>,
}

impl Connector {
    pub fn new(address: RedisAddress) -> Self {
        Self { address, active: RwLock::default() }
    }

    pub async fn get_connection(&self) -> Result<Arc<Connection>, StoreError> {
        if let Some(connection) = &*self.active.read().await {
            return Ok(connection.clone());
        }
        let mut active = self.active.write().await;
        Ok(match &*active {
            Some(connection) => connection.clone(),
            None => active.insert(self.connect().await?.into()).clone(),
        })
    }

    pub fn discard_connection(&self, failed: &Arc<Connection>) {
        // The lock is held for long only while a replacement is being opened.
        if let Ok(mut active) = self.active.try_write() {
            active.take_if(|connection| Arc::ptr_eq(connection, failed));
        }
    }

    /// A failover changes the primary's address, so each connection comes from a new pool.
    async fn connect(&self) -> Result<Connection, StoreError> {
        if let Topology::Cluster = self.address.topology {
            return self.connect_to_cluster().await.map_err(convert_error);
        }
        let config = AsyncConnectionConfig::new().set_response_timeout(None);
        let manager =
            Manager::new_with_config(self.find_node().await?, config).map_err(convert_error)?;
        let pool = Pool::builder(manager).max_size(1).build().expect("it has no timeouts");
        match pool.get().await {
            Ok(connection) => Ok(Connection::Single(connection)),
            Err(PoolError::Backend(error)) => Err(convert_error(error)),
            Err(error) => Err(StoreError::new(error.to_string())),
        }
    }

    /// The Cluster manager of `deadpool-redis` takes no timeouts, retry limit or address map.
    async fn connect_to_cluster(&self) -> Result<Connection, RedisError> {
        let seeds = &self.address.nodes;
        let seed = &seeds[rand::random_range(..seeds.len())];
        let addresses = timeout(NODE_TIMEOUT, map_announced_addresses(seed)).await;
        let client = ClusterClient::builder(seeds.clone())
            .node_address_map(addresses.ok().and_then(Result::ok).unwrap_or_default())
            .tcp_settings(seed.tcp_settings().clone())
            .connection_timeout(NODE_TIMEOUT)
            .retries(CLUSTER_RETRIES)
            .min_retry_wait(CLUSTER_RETRY_WAIT_MS / 2)
            .max_retry_wait(CLUSTER_RETRY_WAIT_MS)
            .build()?;
        Ok(Connection::Cluster(client.get_async_connection().await?))
    }

    /// The primary or, in a Cluster, any node.
    pub async fn find_node(&self) -> Result<ConnectionInfo, StoreError> {
        let nodes = &self.address.nodes;
        let first_index = rand::random_range(..nodes.len());
        let Topology::Sentinel { service, password } = &self.address.topology else {
            return Ok(nodes[first_index].clone());
        };
        let mut primary = SentinelNodeConnectionInfo::default()
            .set_redis_connection_info(nodes[0].redis_settings().clone())
            .set_tcp_settings(nodes[0].tcp_settings().clone());
        if let ConnectionAddr::TcpTls { .. } = nodes[0].addr() {
            primary = primary.set_tls_mode(TlsMode::Secure);
        }
        // Sentinels have no databases, and may or may not share the servers' credentials.
        let logins = match password {
            Some(password) => vec![RedisConnectionInfo::default().set_password(password)],
            None => vec![Default::default(), nodes[0].redis_settings().clone().set_db(0)],
        };
        let mut failure = StoreError::unreachable("no Sentinel answered in time");
        for node in nodes[first_index..].iter().chain(&nodes[..first_index]) {
            for login in &logins {
                let node = node.clone().set_redis_settings(login.clone());
                let mut sentinel = Sentinel::build(vec![node]).map_err(convert_error)?;
                let lookup = sentinel.async_master_for(service, Some(&primary));
                match timeout(NODE_TIMEOUT, lookup).await {
                    Ok(Ok(client)) => return Ok(client.get_connection_info().clone()),
                    Ok(Err(error)) => failure = convert_error(error),
                    Err(_) => break,
                }
            }
        }
        Err(failure)
    }
}

/// A TLS Cluster may announce IP addresses that its certificate does not name. Each node at an address of
/// the seed's host name is then reached, and verified, by that name.
async fn map_announced_addresses(
    seed: &ConnectionInfo,
) -> Result<HashMap<NodeAddress, NodeAddress>, RedisError> {
    let ConnectionAddr::TcpTls { host, port, .. } = seed.addr() else { return Ok(HashMap::new()) };
    let mut connection = Client::open(seed.clone())?.get_multiplexed_async_connection().await?;
    let slot_ranges: Vec<Vec<Value>> =
        redis::cmd("CLUSTER").arg("SLOTS").query_async(&mut connection).await?;
    let seed_addresses = tokio::net::lookup_host((host.as_str(), *port)).await?;
    let seed_ips = Vec::from_iter(seed_addresses.map(|address| address.ip()));
    let nodes = slot_ranges.iter().flat_map(|range| range.iter().skip(2)).filter_map(|node| {
        let [ip, port, ..] = node.as_sequence()? else { return None };
        let ip = String::from_redis_value_ref(ip).ok()?;
        let port = u16::from_redis_value_ref(port).ok()?;
        seed_ips
            .contains(&ip.parse::<IpAddr>().ok()?)
            .then(|| (NodeAddress::new(ip, port), NodeAddress::new(host.as_str(), port)))
    });
    Ok(nodes.collect())
}
