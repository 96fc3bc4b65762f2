//! One model call through its attempts: a fresh reservation for each, and backoff when the
//! provider asks for it.

use std::time::{Duration, Instant};

use quotapool_proto::ProviderResponse;
use tracing::{Instrument, info_span};

use crate::{Client, Error, Request, Reservation, Usage, client::derive_id};

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
const MAX_ATTEMPTS: u32 = 6;
/// As many as an SDK would make. More would only add to a provider's overload.
const MAX_OVERLOADED_ATTEMPTS: u32 = 3;

/// What became of one attempt under [`Client::call`].
#[derive(Debug)]
pub struct Sent<T> {
    /// What the SDK returned, be it a reply or an error.
    pub result: T,
    /// Without usage the reservation stays charged, unless `provider` shows a refusal.
    pub usage: Option<Usage>,
    /// The status and headers, where the SDK shows them. Only these can lead to a retry.
    pub provider: Option<ProviderResponse>,
}

impl Client {
    /// Meters a call made with any SDK: reserves, runs `send` with the model that was granted,
    /// commits, and retries a 429 or a brief overload. Returns the last attempt's result.
    ///
    /// Turn the SDK's own retries off: they would go unmetered.
    ///
    /// ```no_run
    /// # use quotapool_client::{Client, Error, ProviderResponse, Request, Sent, Usage};
    /// # async fn sdk(_: String) -> (String, Option<Usage>, u16, [(String, String); 0]) { unimplemented!() }
    /// # async fn example(client: Client) -> Result<(), Error> {
    /// let request = Request::new("muse-wonder-1.0", 3_000, 1_024);
    /// let text = client
    ///     .call(request, async |model| {
    ///         let (text, usage, status, headers) = sdk(model).await;
    ///         Sent { result: text, usage, provider: Some(ProviderResponse::new(status, headers)) }
    ///     })
    ///     .await?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn call<T, F: Future<Output = Sent<T>>>(
        &self,
        request: Request,
        mut send: impl FnMut(String) -> F,
    ) -> Result<T, Error> {
        let mut attempts = Attempts::new(self, request);
        loop {
            let reservation = attempts.reserve().await?;
            attempts.begin(&reservation);
            let sent = send(reservation.model().into()).instrument(attempts.model_span()).await;
            let delay = sent.provider.as_ref().and_then(|provider| attempts.backoff(provider));
            drop(reservation.settle(sent.usage, sent.provider));
            match delay {
                Some(delay) => attempts.rest(delay).await,
                None => return Ok(sent.result),
            }
        }
    }
}

pub(crate) struct Attempts<'a> {
    client: &'a Client,
    pub request: Request,
    /// The request's `max_wait` covers all of its queueing and backoff.
    max_wait: Option<Duration>,
    reserves: u32,
    /// The model of the latest attempt.
    granted: String,
    /// The input that the pool reserved for it, or the whole input if that is less.
    counted_input: u64,
    /// Its 429 would be about its service tier, and not about the pool.
    has_separate_limit: bool,
    pub is_shadow: bool,
    pub sent: u32,
    pub queued: Duration,
    rested: Duration,
}

impl<'a> Attempts<'a> {
    pub fn new(client: &'a Client, request: Request) -> Self {
        let max_wait = request.0.max_wait.and_then(|wait| wait.try_into().ok());
        let (granted, is_shadow, queued, rested) = Default::default();
        Self {
            client,
            request,
            max_wait,
            reserves: 0,
            granted,
            counted_input: 0,
            has_separate_limit: false,
            is_shadow,
            sent: 0,
            queued,
            rested,
        }
    }

    fn patience(&self) -> Option<Duration> {
        self.max_wait.map(|wait| wait.saturating_sub(self.queued + self.rested))
    }

    /// Waits for a grant that is still fresh enough to send.
    pub async fn reserve(&mut self) -> Result<Reservation, Error> {
        loop {
            self.reserves += 1;
            let mut request = self.request.clone();
            request.0.max_wait = self.patience().and_then(|wait| wait.try_into().ok());
            // So that a retry does not start again at the back of the queue.
            request.0.waited = self.queued.try_into().ok();
            if let Some(id) = &mut request.0.request_id {
                *id = derive_id(id, '#', self.reserves);
            }
            let (began, span) = (Instant::now(), info_span!("queue", model = request.0.model));
            let reserved = self.client.reserve(request).instrument(span).await;
            self.queued += began.elapsed();
            match reserved? {
                reservation if reservation.is_late() => reservation.cancel().await?,
                reservation => return Ok(reservation),
            }
        }
    }

    /// Counts an attempt that is about to be sent.
    pub fn begin(&mut self, reservation: &Reservation) {
        (self.sent, self.is_shadow) = (self.sent + 1, reservation.is_shadow());
        reservation.model().clone_into(&mut self.granted);
        let request = &self.request.0;
        self.counted_input = reservation.get_reserved_input().min(request.input_tokens);
        self.has_separate_limit = reservation.get_profile().is_some_and(|profile| {
            profile.separately_limited_tiers.contains(&&*request.service_tier)
        });
    }

    /// Whether a response is a 429 about this call alone, which its caller handles best.
    pub fn is_call_scoped(&self, response: &ProviderResponse) -> bool {
        response.is_call_scoped() || self.has_separate_limit && response.status == 429
    }

    pub fn model_span(&self) -> tracing::Span {
        info_span!("model", attempt = self.sent)
    }

    /// Whether a response calls for another attempt, given time.
    pub fn deserves_retry(&self, response: &ProviderResponse) -> bool {
        let (input_tokens, max_output_tokens) =
            (self.counted_input, self.request.0.max_output_tokens);
        // Without a time to come back, or with a distant one, the caller knows best what to do.
        let is_brief = || response.retry_after().is_some_and(|wait| wait <= MAX_BACKOFF);
        let max_attempts = match response.is_overloaded() {
            _ if self.is_call_scoped(response) => 0,
            true if is_brief() && !response.forbids_retry() => MAX_OVERLOADED_ATTEMPTS,
            false if response.is_throttled_for(input_tokens, max_output_tokens) => MAX_ATTEMPTS,
            _ => 0,
        };
        self.sent < max_attempts && !self.is_shadow
    }

    /// How long to wait before another attempt, if this response deserves one and there is time.
    pub fn backoff(&mut self, response: &ProviderResponse) -> Option<Duration> {
        if !self.deserves_retry(response) {
            return None;
        }
        let step = FIRST_BACKOFF * 2u32.pow(self.sent - 1);
        let jitter = step.mul_f64(rand::random_range(0.0..0.5));
        let delay = (step + jitter)
            .min(MAX_BACKOFF)
            .max(response.retry_after().map_or(Duration::ZERO, |wait| wait + jitter));
        match self.patience() {
            Some(patience) if delay > patience => self.fall_back().then_some(Duration::ZERO),
            _ => Some(delay),
        }
    }

    /// Gives up the model that was just refused, and says whether the caller listed another.
    fn fall_back(&mut self) -> bool {
        let request = &mut self.request.0;
        let listed = [&request.model].into_iter().chain(&request.fallback_models);
        let mut others = listed.filter(|model| **model != self.granted).cloned();
        let Some(first) = others.next() else { return false };
        (request.model, request.fallback_models) = (first, others.collect());
        true
    }

    pub async fn rest(&mut self, delay: Duration) {
        tokio::time::sleep(delay).instrument(info_span!("backoff")).await;
        self.rested += delay;
    }
}
