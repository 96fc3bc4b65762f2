//! Real Redis servers. `TEST_REDIS_SERVER` names another build to run, such as Valkey's.

use std::process::Command;

use super::{Process, free_port};

pub struct RedisServer {
    pub process: Process,
    pub port: u16,
}

impl RedisServer {
    pub fn start() -> Self {
        Self::start_on(free_port(), "", &[])
    }

    pub fn start_on(port: u16, config: &str, arguments: &[&str]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(
            dir.path().join("redis.conf"),
            format!("port {port}\nbind 127.0.0.1\nsave ''\n{config}"),
        )
        .unwrap();
        Self {
            process: Process::start(program().arg("redis.conf").args(arguments), dir, port),
            port,
        }
    }

    pub fn persistent() -> Self {
        Self::start_on(free_port(), "appendonly yes\n", &[])
    }

    /// Starts it again on its own files, after [`Process::terminate`].
    pub fn resume(&mut self) {
        let dir = std::mem::replace(&mut self.process.dir, tempfile::tempdir().unwrap());
        self.process = Process::start(program().arg("redis.conf"), dir, self.port);
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn connect(&self) -> redis::Connection {
        redis::Client::open(self.url()).unwrap().get_connection().unwrap()
    }

    pub fn run<T: redis::FromRedisValue>(&self, command: &str) -> T {
        run_at(&self.url(), command)
    }
}

fn program() -> Command {
    Command::new(std::env::var("TEST_REDIS_SERVER").unwrap_or("redis-server".into()))
}

/// Runs a command given as words.
pub fn run_at<T: redis::FromRedisValue>(url: &str, command: &str) -> T {
    let words: Vec<_> = command.split(' ').collect();
    redis::cmd(words[0]).arg(&words[1..]).query(&mut redis::Client::open(url).unwrap()).unwrap()
}
