//! Responses that outlive their request: a chain's context, and a background call's reservation.
//! Notes on them are kept by the coordinators, so that any gateway can pick one up.

use std::time::Duration;

use futures_util::FutureExt;
use quotapool_proto::{NoteRequest, ResponseNote};
use reqwest::Response;

use super::{Failure, Meter, input::Input, reading::Reading, reply, sender::Sender};
use crate::renewals::Renewals;

impl Meter {
    /// The note is on its way at once. Losing it costs a count call, or a reservation that expires.
    pub(super) fn remember(
        &self,
        id: &str,
        note: ResponseNote,
    ) -> impl Future<Output = ()> + use<> {
        let stored = self.client.note(self.note_request(id, Some(note)));
        async { _ = stored.await }
    }

    /// Has the next call that builds on this id ask the provider for its size.
    pub(super) fn forget(&self, id: &str) -> impl Future<Output = ()> + use<> {
        self.remember(id, ResponseNote::default())
    }

    pub(super) async fn recall(&self, id: &str) -> Option<ResponseNote> {
        self.client.note(self.note_request(id, None)).await.ok()?.note
    }

    fn note_request(&self, id: &str, note: Option<ResponseNote>) -> NoteRequest {
        NoteRequest {
            team: self.options.team.clone(),
            response_id: id.into(),
            note,
            is_object: false,
        }
    }

    /// Passes on a poll, a stream or a cancel, and settles the background call if it shows its end.
    pub(super) async fn follow(
        &self,
        id: String,
        mut sender: Sender<'_, '_>,
    ) -> Result<Response, Failure> {
        sender.ask_for_plain_reply();
        let response = sender.pass_on().await?;
        let Some(note) = self.recall(&id).await.filter(|note| !note.reservation_id.is_empty())
        else {
            return Ok(response);
        };
        if reply::is_stream(&response) {
            let meter = self.clone();
            let renewals =
                Renewals::start(self.client.clone(), note.reservation_id.clone(), Duration::ZERO);
            return Ok(reply::tap(response, Default::default(), false, move |reading| {
                drop(renewals);
                meter.update(&id, note, reading);
                async {}.boxed()
            }));
        }
        let (response, bytes) = reply::buffer(response).await?;
        let mut reading = Reading::default();
        reading.body(&bytes);
        self.update(&id, note, &reading);
        Ok(response)
    }

    /// A response that has ended without usage, as after a cancel, may show it at a later poll.
    /// So it expires, which that can still correct.
    pub(super) fn update(&self, id: &str, note: ResponseNote, reading: &Reading) {
        let input = Input::of_background_call(&note);
        if reading.running {
            drop(self.client.renew(&note.reservation_id));
            drop(self.remember(id, note));
        } else if let Some(measured) = input.measure(reading).filter(|_| !reading.is_partial()) {
            drop(self.client.settle_cached(note.reservation_id, Some(measured.usage), None));
            drop(self.remember(id, measured.note));
        } else if reading.ended {
            self.client.expire(note.reservation_id);
        }
    }
}
