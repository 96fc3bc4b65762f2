//! Redis with a Sentinel, and as a Cluster.

use super::{RedisServer, free_port};

fn wait_for(server: &mut RedisServer, command: &str, words: &str) {
    let (url, command) = (server.url(), command.to_owned());
    server.process.wait_until(words, |_| {
        let reply: redis::Value = super::run_at(&url, &command);
        format!("{reply:?}").contains(words)
    });
}

pub struct Replicated {
    pub primary: RedisServer,
    pub replica: RedisServer,
    pub sentinel: RedisServer,
}

impl Replicated {
    pub fn start() -> Self {
        let primary = RedisServer::start_on(free_port(), "repl-diskless-sync-delay 0", &[]);
        let config = format!("replicaof 127.0.0.1 {}\nrepl-diskless-sync-delay 0", primary.port);
        let mut replica = RedisServer::start_on(free_port(), &config, &[]);
        wait_for(&mut replica, "INFO replication", "master_link_status:up");
        let config = format!(
            "sentinel monitor main 127.0.0.1 {} 1\nsentinel down-after-milliseconds main 1000",
            primary.port
        );
        let mut sentinel = RedisServer::start_on(free_port(), &config, &["--sentinel"]);
        wait_for(&mut sentinel, "SENTINEL REPLICAS main", "\"ok\"");
        Self { primary, replica, sentinel }
    }

    pub fn url(&self) -> String {
        format!("redis+sentinel://127.0.0.1:{},127.0.0.1:{}/main", free_port(), self.sentinel.port)
    }

    pub fn wait_for_promotion(&mut self) {
        let port = self.replica.port.to_string();
        wait_for(&mut self.sentinel, "SENTINEL GET-MASTER-ADDR-BY-NAME main", &port);
    }
}

pub struct Cluster(Vec<RedisServer>);

impl Cluster {
    const SLOTS: [(u16, u16); 3] = [(0, 5460), (5461, 10922), (10923, 16383)];

    pub fn start() -> Self {
        let (mut shards, mut met) = (Vec::new(), Vec::<(u16, u16)>::new());
        for (epoch, (first, last)) in (1..).zip(Self::SLOTS) {
            let bus = free_port();
            let shard = RedisServer::start_on(
                free_port(),
                &format!("cluster-enabled yes\ncluster-port {bus}"),
                &[],
            );
            shard.run::<()>(&format!("CLUSTER SET-CONFIG-EPOCH {epoch}"));
            shard.run::<()>(&format!("CLUSTER ADDSLOTSRANGE {first} {last}"));
            met.iter()
                .for_each(|(port, bus)| shard.run(&format!("CLUSTER MEET 127.0.0.1 {port} {bus}")));
            met.push((shard.port, bus));
            shards.push(shard);
        }
        shards.iter_mut().for_each(|shard| wait_for(shard, "CLUSTER INFO", "cluster_state:ok"));
        Self(shards)
    }

    pub fn url(&self) -> String {
        format!("redis+cluster://127.0.0.1:{},127.0.0.1:{}", self.0[0].port, self.0[1].port)
    }

    /// Moves a team's slot to the next shard, a key at a time.
    pub fn reshard(&self, team: &str) {
        let slot: u16 = self.0[0].run(&format!("CLUSTER KEYSLOT {team}"));
        let owner = Self::SLOTS.iter().position(|(_, last)| slot <= *last).unwrap();
        let [from, to, other] = [0, 1, 2].map(|step| &self.0[(owner + step) % 3]);
        let [from_id, to_id] = [from, to].map(|shard| shard.run::<String>("CLUSTER MYID"));
        to.run::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {from_id}"));
        from.run::<()>(&format!("CLUSTER SETSLOT {slot} MIGRATING {to_id}"));
        while let Some(key) =
            from.run::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 1")).pop()
        {
            from.run::<()>(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000", to.port));
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        [to, from, other]
            .iter()
            .for_each(|shard| shard.run(&format!("CLUSTER SETSLOT {slot} NODE {to_id}")));
    }
}
