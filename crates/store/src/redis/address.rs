//! Reads a Redis URL, whose scheme chooses the topology.

use std::{fmt, str::FromStr};

use redis::{ConnectionInfo, IntoConnectionInfo, io::tcp::TcpSettings};

const FORMS: &str = "use redis://HOST:PORT, redis+cluster://HOST:PORT,HOST:PORT or \
    redis+sentinel://HOST:PORT,HOST:PORT/SERVICE, with rediss for TLS";

/// Where Redis is. It prints without credentials.
#[derive(Clone)]
pub struct RedisAddress {
    pub(super) topology: Topology,
    /// The server, the Cluster's seed nodes, or the Sentinels; each with the URL's credentials.
    pub(super) nodes: Vec<ConnectionInfo>,
}

#[derive(Clone)]
pub(super) enum Topology {
    Standalone,
    Cluster,
    Sentinel { service: String, password: Option<String> },
}

impl RedisAddress {
    /// Sets the password of Sentinels that do not share the servers' credentials.
    pub fn with_sentinel_password(mut self, sentinel_password: Option<String>) -> Self {
        if let Topology::Sentinel { password, .. } = &mut self.topology {
            *password = sentinel_password;
        }
        self
    }
}

impl FromStr for RedisAddress {
    type Err = String;

    fn from_str(url: &str) -> Result<Self, String> {
        let invalid = || format!("the Redis URL is not valid: {FORMS}");
        let node = |url: &str| match url.into_connection_info() {
            Ok(node) => Ok(node.set_tcp_settings(TcpSettings::default().set_nodelay(true))),
            Err(_) => Err(invalid()),
        };
        let (scheme, rest) = url.split_once("://").ok_or_else(invalid)?;
        let (credentials, rest) = rest.split_at(rest.rfind('@').map_or(0, |at| at + 1));
        // Any of these ends the host early, and part of the password would be taken for it.
        if credentials.contains(['/', '#', '?']) && !scheme.contains("unix") {
            return Err("the Redis URL's user or password has a /, # or ?; percent-encode them \
                        as %2F, %23 and %3F"
                .into());
        }
        let Some((scheme, kind @ ("cluster" | "sentinel"))) = scheme.split_once('+') else {
            return Ok(Self { topology: Topology::Standalone, nodes: vec![node(url)?] });
        };
        let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (topology, database) = match (kind, path.split_once('/').unwrap_or((path, ""))) {
            ("cluster", ("", _)) => (Topology::Cluster, ""),
            ("sentinel", (service, database)) if !service.is_empty() => {
                (Topology::Sentinel { service: service.into(), password: None }, database)
            }
            _ => return Err(invalid()),
        };
        let nodes = hosts
            .split(',')
            .map(|host| node(&format!("{scheme}://{credentials}{host}/{database}")));
        Ok(Self { topology, nodes: nodes.collect::<Result<_, _>>()? })
    }
}

impl fmt::Display for RedisAddress {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let hosts: Vec<_> = self.nodes.iter().map(|node| node.addr().to_string()).collect();
        match &self.topology {
            Topology::Standalone => write!(out, "Redis at {}", hosts[0]),
            Topology::Cluster => write!(out, "Redis Cluster at {}", hosts.join(",")),
            Topology::Sentinel { service, .. } => {
                write!(out, "Redis {service:?} through Sentinel at {}", hosts.join(","))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passwords_stay_out_of_names_and_errors() {
        for url in [
            "redis://app:hunter2@a:1/2",
            "rediss+cluster://app:hunter2@a:1,b:2",
            "redis+sentinel://:hunter2@a:1,b:2/main/3",
        ] {
            let address: RedisAddress = url.parse().unwrap();
            assert!(
                address.to_string().contains("a:1") && !address.to_string().contains("hunter2")
            );
            assert_eq!(address.nodes[0].redis_settings().password(), Some("hunter2"));
        }
        for url in ["http://:hunter2@a", "redis+sentinel://:hunter2@a:1", "redis://:hunter2@a:x"] {
            let error = url.parse::<RedisAddress>().err().unwrap();
            assert!(error.contains("redis://HOST:PORT") && !error.contains("hunter2"));
        }
    }
}
