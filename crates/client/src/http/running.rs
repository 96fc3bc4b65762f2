//! A call from its grant until it is settled.

use futures_util::{FutureExt, future::BoxFuture};
use quotapool_proto::{CommitRequest, ProviderResponse, Usage};
use reqwest::Request;

use super::{Meter, calibration::Learner, input::Input, reading::Reading, route::Api};
use crate::Reservation;

/// Dropped before it is sent, it is cancelled. Dropped later, it is settled without usage.
pub(super) struct RunningCall {
    pub meter: Meter,
    /// Absent once it is settled.
    pub reservation: Option<Reservation>,
    pub was_sent: bool,
    /// For a background call: the request that its id is added to, to ask how it is going.
    pub poll: Option<Box<Request>>,
    pub api: Api,
    pub learner: Learner,
    pub input: Input,
    pub streams: bool,
    pub stored: bool,
    pub conversation: Option<String>,
}

impl RunningCall {
    /// Settles the call, or hands it over to later polls if it runs in the background. `head` is
    /// absent when it has been reported already. Await the result before the caller has the reply.
    pub fn end(
        &mut self,
        reading: &Reading,
        head: Option<ProviderResponse>,
    ) -> BoxFuture<'static, ()> {
        let job = reading.response_id.as_ref().filter(|_| reading.running && !reading.is_stream);
        match (self.reservation.take(), job) {
            (Some(reservation), Some(id)) => {
                self.conversation.iter().for_each(|id| drop(self.meter.forget(id)));
                let note = self.input.background_note(reservation.detach().unwrap_or_default());
                // The first poll may come at once, and through another gateway.
                let remembered = self.meter.remember(id, note.clone());
                if let Some(poll) = self.poll.take() {
                    tokio::spawn(self.meter.clone().watch(id.clone(), note, *poll));
                }
                return remembered.boxed();
            }
            (Some(reservation), None) => self.settle(reservation, reading, head),
            (None, _) => {}
        }
        async {}.boxed()
    }

    fn settle(&self, reservation: Reservation, reading: &Reading, head: Option<ProviderResponse>) {
        let provider = match &reading.error {
            // After output, only a rate limit says anything about the pool.
            Some(error) if !reading.has_output() || error.is_rate_limit() => {
                Some(error.to_provider_response(&Default::default()))
            }
            _ => head,
        };
        let usage = match self.api.writes_tokens() {
            _ if reading.is_partial() => None,
            true => self.measure(reading),
            false => self.measure(&reading.without_output()).or(self.request_only(&provider)),
        };
        let is_interrupted =
            self.streams && reading.was_cut || reading.error.is_some() && reading.has_output();
        if usage.is_none() && is_interrupted {
            return drop(reservation.settle_interrupted(self.get_seen_usage(reading), provider));
        }
        let other_models =
            reading.iterations.iter().flat_map(|iterations| iterations.other_models.clone());
        let request = CommitRequest {
            usage,
            provider,
            other_models: other_models.collect(),
            ..Default::default()
        };
        drop(reservation.send_commit(request));
    }

    /// Also keeps what the usage says of the calls to come.
    fn measure(&self, reading: &Reading) -> Option<Usage> {
        let measured = self.input.measure(reading)?;
        // A caller that states its input knows of some that the request does not show.
        if let (Some(own), None) = (measured.own, self.meter.options.input_tokens) {
            let calibration = &self.meter.learned.calibration;
            calibration.learn(self.learner, &self.input.size, own, measured.is_sum);
        }
        for id in reading.response_id.iter().filter(|_| self.stored).chain(&self.conversation) {
            drop(self.meter.remember(id, measured.note.clone()));
        }
        Some(measured.usage)
    }

    fn get_seen_usage(&self, reading: &Reading) -> Usage {
        let reported_input = self.input.reported_input(reading.counts);
        // A running total may omit a chain's history.
        let input_tokens = reported_input.map_or(0, |tokens| tokens.max(self.input.inherited));
        Usage {
            input_tokens,
            output_tokens: reading.counts.output.unwrap_or(0).max(reading.seen_output_tokens),
            cached_input_tokens: reading.counts.cache_reads.min(input_tokens),
        }
    }

    /// An image call, an audio call or a job that succeeds without usage costs its request.
    fn request_only(&self, head: &Option<ProviderResponse>) -> Option<Usage> {
        let has_failed = head.as_ref().is_some_and(|head| head.status >= 300);
        (matches!(self.api, Api::Media | Api::Job) && !has_failed).then(Usage::default)
    }
}

impl Drop for RunningCall {
    fn drop(&mut self) {
        match self.reservation.take() {
            Some(reservation) if self.was_sent && self.streams => {
                drop(reservation.settle_interrupted(Usage::default(), None));
            }
            Some(reservation) if self.was_sent => drop(reservation.settle(None, None)),
            Some(reservation) => drop(reservation.cancel()),
            None => {}
        }
    }
}
