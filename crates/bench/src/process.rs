//! The servers under test, as child processes whose CPU and memory Linux reports.

use std::{
    env, fs,
    net::{TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    thread::sleep,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use tempfile::TempDir;

/// Set in a copy of this program that is to run as `quotapool`.
pub const IS_SERVER: &str = "BENCH_IS_SERVER";
const CLOCK_TICK: Duration = Duration::from_millis(10);

pub fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

pub fn own_copy() -> Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.env_clear().env(IS_SERVER, "1").env("QUOTAPOOL_LOG", "warn");
    Ok(command)
}

pub struct Process {
    child: Child,
    pub port: u16,
    _dir: TempDir,
}

impl Process {
    /// Runs `command` beside a file named `config`, and waits until it listens.
    pub fn start(command: &mut Command, config: &str, port: u16) -> Result<Self> {
        let dir = tempfile::tempdir()?;
        fs::write(dir.path().join("config"), config)?;
        let child = command.current_dir(&dir).stdout(Stdio::null()).spawn();
        let child = child.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        let mut process = Self { child, port, _dir: dir };
        while TcpStream::connect(("127.0.0.1", port)).is_err() {
            if let Some(status) = process.child.try_wait()? {
                bail!("{command:?} ended with {status}");
            }
            sleep(CLOCK_TICK);
        }
        Ok(process)
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    pub fn cpu(&self) -> Result<Duration> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.child.id()))?;
        let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        let user_and_system = fields.skip(11).take(2).map(str::parse::<u32>);
        Ok(CLOCK_TICK * user_and_system.sum::<Result<u32, _>>()?)
    }

    pub fn resident_mb(&self) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let line =
            status.lines().find_map(|line| line.strip_prefix("VmRSS:")).context("no VmRSS")?;
        Ok(line.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0 / 1e6)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

pub struct Redis(pub Process);

impl Redis {
    pub fn start() -> Result<Self> {
        let port = free_port()?;
        let config = format!("port {port}\nbind 127.0.0.1\nsave ''");
        Process::start(Command::new("redis-server").arg("config"), &config, port).map(Self)
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.0.port)
    }

    pub fn run<T: redis::FromRedisValue>(&self, words: &[&str]) -> Result<T> {
        Ok(redis::cmd(words[0]).arg(&words[1..]).query(&mut redis::Client::open(self.url())?)?)
    }

    pub fn log_slow_calls(&self) -> Result<()> {
        self.run(&["CONFIG", "SET", "slowlog-log-slower-than", "500", "slowlog-max-len", "9999"])
    }

    /// Those of over half a millisecond, the longest first, and then that half itself.
    pub fn slow_calls_ms(&self) -> Result<Vec<f64>> {
        type Entry = (u64, u64, u64, redis::Value, redis::Value, redis::Value);
        let slow: Vec<Entry> = self.run(&["SLOWLOG", "GET", "-1"])?;
        let mut times = Vec::from_iter(slow.iter().map(|entry| entry.2 as f64 / 1e3).chain([0.5]));
        times.sort_by(|a, b| b.total_cmp(a));
        Ok(times)
    }

    pub fn used_bytes(&self) -> Result<f64> {
        let info: redis::InfoDict = self.run(&["INFO", "memory"])?;
        info.get("used_memory").context("no used_memory")
    }
}

/// A coordinator, and the origin of its dashboard.
pub fn coordinator(config: &str, redis: Option<&Redis>) -> Result<(Process, String)> {
    let (grpc, http) = (free_port()?, format!("127.0.0.1:{}", free_port()?));
    let mut command = own_copy()?;
    command.args([
        "serve",
        "--config",
        "config",
        "--http",
        &http,
        "--grpc",
        &format!("127.0.0.1:{grpc}"),
    ]);
    command.args(redis.map(|redis| format!("--redis={}", redis.url())));
    Ok((Process::start(&mut command, config, grpc)?, format!("http://{http}")))
}

/// Runs a subcommand that takes `--listen`.
pub fn listening(command: &mut Command) -> Result<Process> {
    let port = free_port()?;
    Process::start(command.arg(format!("--listen=127.0.0.1:{port}")), "", port)
}

pub fn start_gateway(coordinator_url: &str, provider: &str, origin: &str) -> Result<Process> {
    let (port, mut command) = (free_port()?, own_copy()?);
    let config =
        format!("[upstreams.local]\nprovider = '{provider}'\nurl = '{origin}/v1'\nmodels = ['*']");
    command.args(["gateway", "--config", "config", "--coordinator", coordinator_url]);
    Process::start(command.arg(format!("--listen=127.0.0.1:{port}")), &config, port)
}
