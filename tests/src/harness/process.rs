//! The product's binary, and other programs, as child processes that end with the test.

use std::{
    fs,
    net::{TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicU16, Ordering},
        mpsc,
    },
    thread::sleep,
    time::Duration,
};

use quotapool_client::Client;
use quotapool_mock::{RunningMock, Settings};
use quotapool_proto::{PoolStatus, quota_client::QuotaClient};
use tempfile::TempDir;
use tonic::transport::Channel;

use super::{WONDER, wait_until};

/// From below the range that the system hands out, so that a port stays free across a restart.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let base = 10_000 + (std::process::id() % 1000) as u16 * 20;
    let ports = std::iter::repeat_with(|| base + NEXT.fetch_add(1, Ordering::Relaxed));
    ports
        .take(2000)
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .expect("a free port")
}

/// The binary, deaf to the settings of whoever runs the tests.
pub fn quotapool() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_quotapool-under-test"));
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("QUOTAPOOL_")) {
        command.env_remove(name);
    }
    // So that no test can reach a real provider by leaving out --upstream.
    command.env("QUOTAPOOL_UPSTREAM", default_upstream()).env("QUOTAPOOL_HTTP", "127.0.0.1:0");
    command
}

/// A mock that knows no model, and lasts as long as the tests do.
fn default_upstream() -> &'static str {
    static URL: LazyLock<String> = LazyLock::new(|| {
        let (sender, url) = mpsc::channel();
        std::thread::spawn(move || {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            let settings = Settings { models: Default::default(), ..Settings::default() };
            let mock = runtime.block_on(RunningMock::start(settings)).unwrap();
            sender.send(format!("{}/v1", mock.url())).unwrap();
            runtime.block_on(std::future::pending::<()>());
        });
        url.recv().unwrap()
    });
    &URL
}

/// Runs a command that must fail, and returns what it said.
pub fn failure_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(!output.status.success(), "{command:?} succeeded");
    String::from_utf8(output.stderr).unwrap()
}

/// Runs a command that must succeed, and returns what it printed.
pub fn output_of(command: &mut Command) -> String {
    let output =
        command.output().unwrap_or_else(|error| panic!("{command:?}: {error}; run scripts/test"));
    let (stdout, stderr) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{command:?} failed:\n{stdout}\n{stderr}");
    stdout.into()
}

pub struct Process {
    child: Child,
    pub dir: TempDir,
}

impl Process {
    /// Starts a server in `dir`, and waits until it listens on `port`.
    pub fn start(command: &mut Command, dir: TempDir, port: u16) -> Self {
        let log = fs::File::create(dir.path().join("log")).unwrap();
        let command =
            command.current_dir(&dir).stdin(Stdio::null()).stdout(log.try_clone().unwrap());
        let child = command.stderr(log).spawn();
        let child = child.unwrap_or_else(|error| panic!("{command:?}: {error}; run scripts/test"));
        let mut process = Self { child, dir };
        process.wait_until("it listens", |_| TcpStream::connect(("127.0.0.1", port)).is_ok());
        process
    }

    pub fn wait_until(&mut self, what: &str, check: impl Fn(&Self) -> bool) {
        for _ in 0..3000 {
            if check(self) {
                return;
            }
            assert!(
                self.child.try_wait().unwrap().is_none(),
                "it ended before {what}:\n{}",
                self.log()
            );
            sleep(Duration::from_millis(10));
        }
        panic!("gave up waiting until {what}:\n{}", self.log());
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.path().join("log")).unwrap()
    }

    /// The most memory that it has had, in MiB.
    #[cfg(target_os = "linux")]
    pub fn peak_mib(&self) -> u64 {
        self.read_memory_mib("VmHWM")
    }

    #[cfg(target_os = "linux")]
    pub fn read_memory_mib(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line =
            status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap() >> 10
    }

    pub fn signal(&self, name: &str) {
        output_of(Command::new("sh").arg("-c").arg(format!("kill -{name} {}", self.child.id())));
    }

    /// Sends SIGTERM, and waits for an orderly exit.
    pub fn terminate(&mut self) {
        self.signal("TERM");
        assert!(self.wait_for_exit().success(), "{}", self.log());
    }

    pub fn wait_for_exit(&mut self) -> std::process::ExitStatus {
        self.child.wait().unwrap()
    }

    pub fn kill(&mut self) {
        self.child.kill().ok();
        self.child.wait().unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let tail: Vec<_> = log.lines().rev().take(15).collect();
            tail.iter().rev().for_each(|line| eprintln!("{}: {line}", self.child.id()));
        }
    }
}

/// A `quotapool serve` process.
pub struct Server {
    pub process: Process,
    pub port: u16,
    pub url: String,
}

impl Server {
    pub fn start(config: &str, redis_url: Option<&str>) -> Self {
        Self::start_on(free_port(), config, &redis_url.map_or(vec![], |url| vec!["--redis", url]))
    }

    pub fn start_on(port: u16, config: &str, arguments: &[&str]) -> Self {
        Self::launch(quotapool(), port, config, arguments)
    }

    pub fn launch(mut command: Command, port: u16, config: &str, arguments: &[&str]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("quotapool.toml"), config).unwrap();
        command.args([
            "serve",
            "--config",
            "quotapool.toml",
            "--grpc",
            &format!("127.0.0.1:{port}"),
        ]);
        let mut process = Process::start(command.args(arguments), dir, port);
        process.wait_until("it serves", |process| process.log().contains("gRPC is listening"));
        Self { process, port, url: format!("http://127.0.0.1:{port}") }
    }

    /// The origin of the dashboard.
    pub fn web(&self) -> String {
        let log = self.process.log();
        let (_, rest) = log.split_once("the dashboard is listening on ").unwrap();
        rest.split(['\n', '"']).next().unwrap().into()
    }

    /// Replaces the config file, sends SIGHUP, and waits for `words` in the log.
    pub fn reload(&mut self, config: &str, words: &str) {
        fs::write(self.process.dir.path().join("quotapool.toml"), config).unwrap();
        self.process.signal("HUP");
        self.process.wait_until(words, |process| process.log().contains(words));
    }

    pub async fn metrics(&self) -> String {
        super::http().get(self.web() + "/metrics").send().await.unwrap().text().await.unwrap()
    }

    pub async fn stub(&self) -> QuotaClient<Channel> {
        QuotaClient::connect(self.url.clone()).await.unwrap()
    }

    pub async fn client(&self) -> Client {
        Client::connect(&self.url).await.unwrap()
    }

    /// Waits until the pool is as `check` wants it.
    pub async fn pool_when(&self, check: impl Fn(&PoolStatus) -> bool) -> PoolStatus {
        wait_until("the pool gets there", async || Some(self.pool().await).filter(&check)).await
    }

    /// The pool, once nothing is in flight.
    pub async fn settled_pool(&self) -> PoolStatus {
        self.pool_when(|pool| pool.in_flight == 0).await
    }

    pub async fn pool(&self) -> PoolStatus {
        let status = self.client().await.status("").await.unwrap();
        status.pools.into_iter().find(|pool| pool.model == WONDER).unwrap()
    }
}
