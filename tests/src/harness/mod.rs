mod browser;
mod gateway;
mod load;
mod pki;
mod process;
mod puppet;
mod redis;
mod relay;
mod rig;
mod texts;
mod topology;

use std::time::Duration;

use quotapool_proto::{CommitRequest, ProviderResponse, ReserveRequest, Usage};

pub use self::{
    browser::*, gateway::*, load::*, pki::*, process::*, puppet::*, redis::*, relay::*, rig::*,
    texts::*, topology::*,
};

pub const WONDER: &str = "muse-wonder-1.0";
pub const SPARK: &str = "muse-spark-1.3";

pub fn secs(seconds: impl Into<f64>) -> Duration {
    Duration::from_secs_f64(seconds.into())
}

/// A reserve of `tokens` in all, 100 of them the output cap, that never waits.
pub fn ask(tokens: u64) -> ReserveRequest {
    ReserveRequest {
        model: WONDER.into(),
        input_tokens: tokens - 100,
        max_output_tokens: 100,
        max_wait: Some(Default::default()),
        ..Default::default()
    }
}

pub fn sized(input_tokens: u64, max_output_tokens: u64) -> ReserveRequest {
    ReserveRequest { input_tokens, max_output_tokens, ..ask(100) }
}

pub trait Asking {
    fn id(self, id: &str) -> Self;
    fn on(self, model: &str) -> Self;
    fn by(self, caller: &str) -> Self;
    fn waiting(self, seconds: impl Into<f64>) -> Self;
    fn in_background(self) -> Self;
}

impl Asking for ReserveRequest {
    fn id(self, id: &str) -> Self {
        Self { request_id: Some(id.into()), ..self }
    }

    fn on(self, model: &str) -> Self {
        Self { model: model.into(), ..self }
    }

    fn by(self, caller: &str) -> Self {
        Self { caller: caller.into(), ..self }
    }

    fn waiting(self, seconds: impl Into<f64>) -> Self {
        Self { max_wait: secs(seconds).try_into().ok(), ..self }
    }

    fn in_background(self) -> Self {
        Self { background: true, ..self }
    }
}

pub fn used(id: &str, input_tokens: u64, output_tokens: u64) -> CommitRequest {
    let usage = Some(Usage { input_tokens, output_tokens, ..Usage::default() });
    CommitRequest { reservation_id: id.into(), usage, ..Default::default() }
}

/// A commit with no usage, and the provider's status and headers.
pub fn answered(id: &str, status: u32, headers: &[(&str, &str)]) -> CommitRequest {
    let headers =
        headers.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
    let provider = Some(ProviderResponse { status, headers, error_body: String::new() });
    CommitRequest { reservation_id: id.into(), provider, ..Default::default() }
}

/// Polls until `check` gives a value. The limit is generous: it only keeps a failure from hanging.
pub async fn wait_until<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let began = std::time::Instant::now();
    while began.elapsed() < secs(30) {
        if let Some(value) = check().await {
            return value;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    panic!("gave up waiting until {what}");
}

/// Tests that saturate a shortened window in real time take turns, so that a grant is not held
/// up past its allowance by another of them.
pub async fn alone() -> tokio::sync::MutexGuard<'static, ()> {
    static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    TURN.lock().await
}

pub fn token_of(caller: &str) -> String {
    format!("token-of-{caller}")
}

/// The config lines that admit [`token_of`] a caller.
pub fn caller(name: &str, team: &str, settings: &str) -> String {
    let digest = hex::encode(<sha2::Sha256 as sha2::Digest>::digest(token_of(name)));
    format!("[callers.{name}]\nteam = '{team}'\ntoken_sha256 = '{digest}'\n{settings}\n")
}

/// A real-time run is free of 429s only while no call takes longer than its send allowance to reach the
/// provider, and that is 100 ms in a short window. A busy machine can stall a process for longer, which
/// costs the calls then in transit. The exact claim of no 429 is tested in virtual time, in `schedules`.
#[track_caller]
pub fn assert_few_refusals(refusal_count: u64, send_count: u64) {
    let max_count = (send_count / 50).max(3);
    assert!(refusal_count <= max_count, "{refusal_count} of {send_count} sends were refused");
}

/// A model's input, cached input and output in the usage history, once it has `request_count` requests.
pub async fn wait_for_usage(
    client: &quotapool_client::Client,
    model: &str,
    request_count: u64,
) -> [u64; 3] {
    wait_until("the calls are in the usage history", async || {
        let request =
            quotapool_proto::GetUsageRequest { by: vec!["model".into()], ..Default::default() };
        let rows = client.usage(request).await.unwrap().rows;
        let row =
            rows.into_iter().find(|row| row.model == model && row.requests == request_count)?;
        Some([row.input_tokens, row.cached_input_tokens, row.output_tokens])
    })
    .await
}
