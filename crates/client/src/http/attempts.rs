//! A model call's attempts: reserve, send, retry, and hand the reply to whatever settles it.

use std::time::{Duration, Instant};

use futures_util::future::OptionFuture;
use http::HeaderValue;
use quotapool_proto::{ProviderResponse, ReserveRequest, profile::Profile};
use reqwest::Response;
use tracing::Instrument;

use super::{
    Failure, Meter, Refusal,
    body::{CallBody, History},
    calibration::Learner,
    call::compute_digest,
    held::Hold,
    input::Input,
    long_delay::MAX_SDK_DELAY,
    reading::Reading,
    reply::{self, Arrival},
    route::Api,
    running::RunningCall,
    sender::{self, Sender, Turn},
};
use crate::{Code, Error, retry::Attempts};

/// A call whose estimate has grown by more than this while it queued reserves again.
const MAX_GROWTH: f64 = 1.5;
const MIN_GROWTH_TOKENS: u64 = 10_000;
const RESEND_DELAY: Duration = Duration::from_secs(1);

pub(super) struct Call<'a> {
    pub api: Api,
    pub body: CallBody,
    pub hold: &'a Hold,
    pub began: Instant,
    /// The path names the model too.
    pub by_deployment: bool,
    pub key_fingerprint: String,
    pub has_held_key: bool,
    /// Of the upstream that serves the model asked for.
    pub profile: &'static Profile,
}

/// A call to one model, or to its fallbacks.
struct Run<'a, 'c> {
    meter: &'a Meter,
    call: &'a mut Call<'c>,
    model: &'a str,
    learner: Learner,
    input: Input,
    attempts: Attempts<'a>,
    sdk_may_retry: bool,
    /// The provider refused `stream_options`, so the call now goes without.
    dropped_usage_edit: bool,
}

impl Meter {
    /// Fails only where the call may yet go another way: to another pool, or unmetered.
    pub(super) async fn attempt_all(
        &self,
        call: &mut Call<'_>,
        model: &str,
        pool_is_optional: bool,
        sender: &mut Sender<'_, '_>,
    ) -> Result<Response, Failure> {
        let learner = self.learner(model);
        let input = self.estimate(call, learner, sender).await;
        let (options, body) = (&self.options, &mut call.body);
        let patience = options.patience(body.streams, call.began.elapsed());
        body.usage_edit.take_if(|_| self.learned.without_stream_options.contains(model));
        let fallbacks = options.fallback_models.iter().filter(|_| body.can_change_model());
        let request = ReserveRequest {
            model: model.into(),
            input_is_estimate: options.input_tokens.is_none(),
            // Zero would stand for the pool's default.
            max_output_tokens: if call.api.writes_tokens() { body.output_cap } else { 1 },
            background: body.background,
            team: options.team.clone(),
            caller: options.caller.clone(),
            priority: options.priority.into(),
            max_wait: patience.max_wait.and_then(|wait| wait.try_into().ok()),
            fallback_models: fallbacks.cloned().collect(),
            pool_is_optional,
            meter_without_pool: pool_is_optional && call.has_held_key,
            resend_digest: compute_digest((
                body.size.conversation,
                body.size.tokens().to_bits(),
                body.history.as_ref().map(History::get_id),
            )),
            key_fingerprint: call.key_fingerprint.clone(),
            session_id: if body.is_cacheable(call.profile) {
                input.get_session_id()
            } else {
                String::new()
            },
            service_tier: body.service_tier.into(),
            ..Default::default()
        };
        let mut run = Run {
            meter: self,
            call,
            model,
            learner,
            input,
            attempts: Attempts::new(&self.client, crate::Request(request)),
            sdk_may_retry: patience.sdk_may_retry,
            dropped_usage_edit: false,
        };
        let max_delay = options.max_wait.unwrap_or(MAX_SDK_DELAY).min(MAX_SDK_DELAY);
        let refusal = |refusal: Refusal| refusal.into_response().into();
        let mut response = match run.until_answered(sender).await {
            Err(Failure::Coordinator(error)) => match error {
                Error::Denied { retry_after, .. }
                    if run.sdk_may_retry && retry_after <= max_delay =>
                {
                    // A call that has queued keeps its position only if it comes back soon.
                    let has_queued = run.attempts.queued >= RESEND_DELAY;
                    let delay = if has_queued { RESEND_DELAY } else { retry_after };
                    refusal(Refusal::from(error).retryable().with_retry_after(delay))
                }
                Error::Unavailable(_) | Error::Rejected { code: Code::NotFound, .. } => {
                    return Err(error.into());
                }
                _ => refusal(error.into()),
            },
            Err(Failure::Refused(cause)) => refusal(cause),
            result => result?,
        };
        let headers = response.headers_mut();
        headers.insert(super::QUEUED_MS, (run.attempts.queued.as_millis() as u64).into());
        headers.insert(super::ATTEMPTS, run.attempts.sent.into());
        Ok(response)
    }
}

impl<'a> Run<'a, '_> {
    async fn until_answered(&mut self, sender: &mut Sender<'_, '_>) -> Result<Response, Failure> {
        let (meter, hold) = (self.meter, self.call.hold);
        loop {
            let (running, turn) = hold.unless_shed(meter.unless_stopping(self.grant())).await???;
            let span = self.attempts.model_span();
            match self.exchange(running, turn, sender).instrument(span).await? {
                Ok(response) => return Ok(response),
                Err(delay) => {
                    hold.unless_shed(meter.unless_stopping(self.attempts.rest(delay))).await??;
                }
            }
        }
    }

    /// Waits for a grant, and a turn to send the call while the grant is fresh and large enough.
    async fn grant(&mut self) -> Result<(RunningCall, Option<Turn<'a>>), Error> {
        let meter = self.meter;
        loop {
            let request = &mut self.attempts.request.0;
            request.input_tokens = self.input.tokens();
            if request.input_is_estimate {
                request.input_allowance_tokens = self.input.allowance();
            }
            let running = RunningCall {
                reservation: Some(self.attempts.reserve().await?),
                meter: meter.clone(),
                was_sent: false,
                poll: None,
                api: self.call.api,
                learner: self.learner,
                input: self.input,
                streams: self.call.body.streams,
                stored: self.call.body.stored,
                conversation: match &self.call.body.history {
                    Some(History::Conversation(id)) => Some(id.clone()),
                    _ => None,
                },
            };
            let granted_at = Instant::now();
            let permit = meter.turns.as_ref().map(|turns| turns.take(meter.granted_priority()));
            let permit = OptionFuture::from(permit).await;
            self.attempts.queued += granted_at.elapsed();
            let reservation = running.reservation.as_ref().expect("it was just granted");
            if !reservation.is_late() && !self.has_grown() {
                self.attempts.begin(reservation);
                let turn = permit.map(|permit| Turn { permit, arrive_by: reservation.arrive_by() });
                return Ok((running, turn));
            }
        }
    }

    /// Takes up what the caller's other calls have shown meanwhile, if that is a good deal more.
    fn has_grown(&mut self) -> bool {
        let own = self.meter.learned.calibration.estimate(self.learner, &self.input.size);
        let has_grown = !self.input.is_counted
            && own > MIN_GROWTH_TOKENS
            && own as f64 > MAX_GROWTH * self.input.own as f64;
        if has_grown {
            self.input.own = own;
        }
        has_grown
    }

    /// Sends one attempt. Returns the response for the caller, or the time to wait before another.
    async fn exchange(
        &mut self,
        mut running: RunningCall,
        turn: Option<Turn<'_>>,
        sender: &mut Sender<'_, '_>,
    ) -> Result<Result<Response, Duration>, Failure> {
        let reservation = running.reservation.as_ref().expect("it was just granted");
        let granted = reservation.model();
        let (model, fallback) = (HeaderValue::from_str(granted), Some(granted));
        let fallback = fallback.filter(|granted| *granted != self.model);
        if let Some(dispatcher) = &self.meter.dispatcher {
            dispatcher.turn_to(fallback);
        }
        // The default profile may only mean that nobody has named the provider.
        let profiles = [reservation.get_profile(), fallback.is_none().then_some(self.call.profile)];
        let profile =
            profiles.into_iter().flatten().find(|profile| profile.name != Profile::DEFAULT.name);
        running.input = running.input.apply_profile(profile.unwrap_or(Profile::DEFAULT));
        let mut body = self.call.body.to_send(fallback);
        if let Some(dispatcher) = &self.meter.dispatcher {
            body = dispatcher.prepare_body(body)?;
        }
        let mut request = sender.request_with(body);
        if let Some(fallback) = fallback.filter(|_| self.call.by_deployment) {
            sender::change_deployment(&mut request, fallback);
        }
        running.poll = self.call.body.background.then(|| sender.poll().into());
        running.was_sent = true;
        let sent = sender.send(request, turn).await;
        let response = sent.inspect_err(|error| running.was_sent = !error.is_connect())?;
        if self.dropped_usage_edit && response.status().is_success() {
            self.meter.learned.without_stream_options.set(self.model, true);
        }
        // The caller of a background stream needs its id at once.
        let may_retry = !self.attempts.is_shadow && !self.call.body.background;
        let mut response = match reply::arrive(response, may_retry).await? {
            Arrival::Ongoing(response, first) => {
                let head = reply::head(&response);
                running.reservation.as_ref().inspect(|reservation| reservation.report(head));
                let (span, hides_usage) =
                    (tracing::Span::current(), self.call.body.usage_edit.is_some());
                let on_end = move |reading: &Reading| span.in_scope(|| running.end(reading, None));
                reply::tap(response, first, hides_usage, on_end)
            }
            Arrival::Whole(mut response, mut bytes) => {
                let mut reading = Reading::default();
                if response.status().is_success() {
                    reading.body(&bytes);
                }
                if may_retry
                    && reading.is_rate_limited()
                    && let Some(error) = reading.error.take()
                {
                    (response, bytes) = reply::replace_with_error(response, &error);
                    reading = Reading::default();
                }
                let mut head = reply::head(&response);
                reply::add_error_body(&mut head, &bytes);
                let delay = self.retry_delay(&head, &bytes);
                if self.ends_retries(&head) {
                    let no = HeaderValue::from_static("false");
                    response.headers_mut().insert(super::SHOULD_RETRY, no);
                }
                running.end(&reading, Some(head)).await;
                match delay {
                    Some(delay) => return Ok(Err(delay)),
                    None => response,
                }
            }
        };
        response.headers_mut().extend(model.map(|model| (super::MODEL, model)));
        Ok(Ok(response))
    }

    fn retry_delay(&mut self, head: &ProviderResponse, body: &[u8]) -> Option<Duration> {
        let blames_edit = [400, 422].contains(&head.status)
            && memchr::memmem::find(body, b"stream_options").is_some();
        if self.call.body.usage_edit.take_if(|_| blames_edit).is_some() {
            self.dropped_usage_edit = true;
            return Some(Duration::ZERO);
        }
        self.attempts.backoff(head)
    }

    /// Whether an SDK's retries would be of no use, or would multiply those that were made here.
    fn ends_retries(&self, head: &ProviderResponse) -> bool {
        let was_ours_to_retry =
            head.status == 429 || head.is_overloaded() && self.attempts.sent > 1;
        let ran_out_of_time = self.sdk_may_retry && self.attempts.deserves_retry(head);
        was_ours_to_retry
            && !self.attempts.is_shadow
            && !self.attempts.is_call_scoped(head)
            && !ran_out_of_time
    }
}
