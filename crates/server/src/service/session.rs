//! The two-way stream.
//!
//! Requests are read only while the transport asks for responses, so a client that stops reading
//! stops being read, and holds no more memory than it had asked for by then.

use std::collections::HashMap;

use futures_util::{
    StreamExt,
    future::BoxFuture,
    stream::{BoxStream, FuturesUnordered},
};
use quotapool_coordinator::priority_number;
use quotapool_proto::{
    NoteResponse, Operation, OperationResult, SessionRequest, SessionResponse, operation::Kind,
};
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio_util::sync::CancellationToken;
use tonic::{Status, Streaming};

use super::to_status;
use crate::{
    Coordinator, Error, Outcome, RequestValidator,
    coordinator::{PendingReserve, Served},
    driver::Recipient,
    notes::NoteOperation,
};

const MAX_OPERATIONS_PER_MESSAGE: usize = 1024;
const MAX_UNANSWERED: usize = 65_536;
/// Leaves room for the commits that the waiters are waiting on.
const MAX_UNANSWERED_RESERVES: usize = 50_000;

pub(super) struct Session {
    coordinator: Coordinator,
    token: Option<String>,
    /// Absent once the client has sent its last request.
    requests: Option<Streaming<SessionRequest>>,
    sender: mpsc::UnboundedSender<(u64, Outcome)>,
    outcomes: mpsc::UnboundedReceiver<(u64, Outcome)>,
    unanswered: usize,
    /// The unanswered reserves, by tag.
    tickets: HashMap<u64, PendingReserve>,
    /// These start in the order of their arrival, so a read finds an earlier write. Spawned tasks would not.
    notes: FuturesUnordered<BoxFuture<'static, ()>>,
    stopped: CancellationToken,
    _permit: OwnedSemaphorePermit,
}

impl Session {
    pub fn new(
        coordinator: Coordinator,
        token: Option<String>,
        requests: Streaming<SessionRequest>,
        stopped: CancellationToken,
        permit: OwnedSemaphorePermit,
    ) -> Self {
        let (sender, outcomes) = mpsc::unbounded_channel();
        let (requests, tickets) = (Some(requests), HashMap::new());
        Self {
            coordinator,
            token,
            requests,
            sender,
            outcomes,
            unanswered: 0,
            tickets,
            notes: FuturesUnordered::new(),
            stopped,
            _permit: permit,
        }
    }

    pub fn into_stream(self) -> BoxStream<'static, Result<SessionResponse, Status>> {
        let step =
            async |mut session: Self| Ok(session.next().await?.map(|response| (response, session)));
        futures_util::stream::try_unfold(self, step).boxed()
    }

    async fn next(&mut self) -> Result<Option<SessionResponse>, Status> {
        let mut outcomes = Vec::new();
        while self.requests.is_some() || self.unanswered > 0 {
            let requests = self.requests.as_mut().filter(|_| self.unanswered < MAX_UNANSWERED);
            tokio::select! {
                biased;
                _ = self.outcomes.recv_many(&mut outcomes, MAX_OPERATIONS_PER_MESSAGE) => {
                    return Ok(Some(self.respond(outcomes)));
                }
                Some(()) = self.notes.next() => {}
                Some(request) = async { Some(requests?.message().await) } => match request? {
                    Some(ping) if ping.operations.is_empty() => return Ok(Some(SessionResponse::default())),
                    Some(request) => self.accept(request.operations)?,
                    None => self.requests = None,
                },
                () = self.stopped.cancelled() => return Err(to_status(Error::shutting_down())),
            }
        }
        Ok(None)
    }

    fn respond(&mut self, outcomes: Vec<(u64, Outcome)>) -> SessionResponse {
        self.unanswered -= outcomes.len();
        let results = outcomes.into_iter().map(|(tag, outcome)| {
            self.tickets.remove(&tag);
            OperationResult { tag, kind: Some(super::to_result(outcome)) }
        });
        SessionResponse { results: results.collect() }
    }

    fn accept(&mut self, operations: Vec<Operation>) -> Result<(), Status> {
        if operations.len() > MAX_OPERATIONS_PER_MESSAGE {
            let message =
                format!("a message may hold at most {MAX_OPERATIONS_PER_MESSAGE} operations");
            return Err(Status::invalid_argument(message));
        }
        // For each message, so that a reload revokes a token on open streams too.
        let validator =
            self.coordinator.authenticate_even_retired(self.token.as_deref()).map_err(to_status)?;
        let served = self.coordinator.served();
        operations.into_iter().try_for_each(|operation| self.start(&validator, &served, operation))
    }

    fn start(
        &mut self,
        validator: &RequestValidator,
        served: &Served,
        operation: Operation,
    ) -> Result<(), Status> {
        let tag = operation.tag;
        if let Some(Kind::HangUp(_)) = operation.kind {
            self.tickets.remove(&tag).into_iter().for_each(PendingReserve::cancel);
            return Ok(());
        } else if self.tickets.contains_key(&tag) {
            let message = format!("tag {tag} belongs to an unanswered reserve");
            return Err(Status::invalid_argument(message));
        }
        self.unanswered += 1;
        let to = Recipient::Session(self.sender.clone(), tag);
        let request = match operation.kind {
            Some(Kind::Reserve(_)) if self.tickets.len() >= MAX_UNANSWERED_RESERVES => {
                Err(Error::resource_exhausted(format!(
                    "this session already has {MAX_UNANSWERED_RESERVES} waiters"
                )))
            }
            Some(Kind::Reserve(request)) => validator.validate_reserve(request, None),
            Some(Kind::Commit(request)) => validator.validate_commit(request),
            Some(Kind::Cancel(request)) => validator.validate_cancel(request),
            Some(Kind::Renew(request)) => validator.validate_renew(request),
            Some(Kind::Note(request)) => {
                match NoteOperation::check(validator, request) {
                    Ok(Some(operation)) => {
                        self.notes.push(self.coordinator.run_note(operation, to))
                    }
                    Ok(None) => to.deliver(Outcome::Noted(describe_token(validator))),
                    Err(error) => to.deliver(Outcome::Failed(error)),
                }
                return Ok(());
            }
            Some(Kind::HangUp(_)) | None => Err(Error::invalid_argument(
                "the operation has no kind that this coordinator knows",
            )),
        };
        match request {
            Ok(request) => {
                let ticket = self.coordinator.submit(
                    served,
                    request,
                    to,
                    super::span_for(&operation.traceparent),
                );
                self.tickets.extend(ticket.map(|ticket| (tag, ticket)));
            }
            Err(error) => to.deliver(Outcome::Failed(error)),
        }
        Ok(())
    }
}

fn describe_token(validator: &RequestValidator) -> NoteResponse {
    let caller = validator.caller.as_deref();
    NoteResponse {
        max_priority: priority_number(validator.get_max_priority()),
        may_only_read: validator.may_only_read(),
        team: caller.and_then(|caller| caller.team.as_deref()).unwrap_or_default().into(),
        caller: caller.map_or("", |caller| &caller.name).into(),
        ..Default::default()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.tickets.drain().for_each(|(_, ticket)| ticket.cancel());
    }
}
