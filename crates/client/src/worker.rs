//! Keeps one stream to one coordinator at a time, and moves to the next when it dies or hangs.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use prost::bytes::Bytes;
use quotapool_proto::{SessionResponse, operation_result::Kind as Answer};
use tokio::{
    sync::{mpsc, oneshot},
    time::{MissedTickBehavior, interval, sleep},
};
use tonic::{Code, Status};

use crate::{
    settlements::PendingSettlement,
    target::{Session, SessionRequest, Target, cause, is_final},
    unanswered::{EncodedOperation, Reply, Unanswered},
};

/// A quiet coordinator that owes an answer is pinged this often, and left after a few misses.
const PING_INTERVAL: Duration = Duration::from_millis(500);
const MAX_MISSED_PINGS: u32 = 3;
/// The rest after every coordinator has failed in turn.
const ROUND_PAUSE: Duration = Duration::from_millis(100);
const DEADLINE_CHECK: Duration = Duration::from_millis(20);
/// A message ends with the operation that takes it past this, so it stays under the coordinator's limit.
pub(crate) const MAX_OPERATION_BYTES: usize = 256 << 10;
const MAX_OPERATIONS_PER_MESSAGE: usize = 1024;

pub(crate) enum Command {
    Send(EncodedOperation, oneshot::Sender<Reply>, Option<PendingSettlement>),
    HangUp(u64),
}

pub(crate) struct Worker {
    target: Arc<Target>,
    inbox: mpsc::UnboundedReceiver<Command>,
    unanswered: Unanswered,
    /// Why the last coordinator was left.
    cause: String,
}

impl Worker {
    pub fn new(target: Arc<Target>, inbox: mpsc::UnboundedReceiver<Command>) -> Self {
        let unanswered = Unanswered::new(target.settlements.clone());
        Self { target, inbox, unanswered, cause: String::new() }
    }

    pub async fn run(mut self) {
        let target = self.target.clone();
        for (index, endpoint) in target.endpoints.iter().enumerate().cycle() {
            while self.unanswered.is_empty() {
                let Some(command) = self.inbox.recv().await else { return };
                self.obey(command);
            }
            let mut was_serving = false;
            let status = match self.while_disconnected(target.open(endpoint)).await {
                Ok(session) => match self.serve(session, &mut was_serving).await {
                    Ok(()) => return,
                    Err(status) => status,
                },
                Err(status) => status,
            };
            if is_final(&status) {
                self.unanswered.fail_all(&status.into());
                continue;
            }
            self.cause = cause(endpoint, &status);
            tracing::debug!(cause = self.cause, "leaving a quotapool coordinator");
            self.unanswered.count_failure(was_serving, target.unavailable_after);
            if index + 1 == target.endpoints.len() && !was_serving {
                self.while_disconnected(sleep(ROUND_PAUSE)).await;
            }
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Send(operation, reply, settlement) => {
                self.unanswered.add(operation, reply, settlement)
            }
            Command::HangUp(tag) => self.unanswered.hang_up(tag),
        }
    }

    /// Awaits something, and meanwhile takes in operations and fails those that run out of time.
    async fn while_disconnected<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        let mut checks = interval(DEADLINE_CHECK);
        loop {
            tokio::select! {
                output = &mut work => return output,
                Some(command) = self.inbox.recv() => self.obey(command),
                _ = checks.tick() => {
                    let Target { endpoints, unavailable_after, .. } = &*self.target;
                    self.unanswered.give_up(endpoints.len(), *unavailable_after, &self.cause);
                }
            }
        }
    }

    /// Returns once every client is gone and nothing is unanswered, or when the coordinator fails.
    async fn serve(
        &mut self,
        (requests, mut responses): Session,
        was_serving: &mut bool,
    ) -> Result<(), Status> {
        self.unanswered.resend();
        let opened = Instant::now();
        let (mut commands, mut has_clients, mut missed_pings) = (Vec::new(), true, 0);
        let mut pings = interval(PING_INTERVAL);
        pings.set_missed_tick_behavior(MissedTickBehavior::Delay);
        pings.reset();
        while has_clients || !self.unanswered.is_empty() {
            flush(&mut self.unanswered.outbox, &requests);
            tokio::select! {
                biased;
                response = responses.message() => {
                    let now = Instant::now();
                    self.receive(response?.ok_or_else(|| Status::unavailable("the stream ended"))?, now)?;
                    (missed_pings, *was_serving) = (0, now > opened + PING_INTERVAL / 2);
                }
                count = self.inbox.recv_many(&mut commands, MAX_OPERATIONS_PER_MESSAGE), if has_clients => {
                    has_clients = count > 0;
                    if self.unanswered.is_empty() && missed_pings == 0 {
                        pings.reset();
                    }
                    commands.drain(..).for_each(|command| self.obey(command));
                }
                _ = pings.tick(), if !self.unanswered.is_empty() => {
                    if missed_pings == MAX_MISSED_PINGS {
                        return Err(Status::unavailable("it stopped answering"));
                    }
                    missed_pings += 1;
                    requests.send(SessionRequest::default()).ok();
                }
            }
        }
        Ok(())
    }

    /// An operation that this coordinator cannot serve stays unanswered, for the next one.
    fn receive(&mut self, response: SessionResponse, now: Instant) -> Result<(), Status> {
        let mut verdict = Ok(());
        for result in response.results {
            match result.kind {
                Some(Answer::Failure(failure)) if Code::from(failure.code) == Code::Unavailable => {
                    verdict = Err(Status::unavailable(failure.message));
                }
                Some(answer) => self.unanswered.answer(result.tag, answer, now),
                None => {}
            }
        }
        verdict
    }
}

/// A send that fails shows up as the end of the responses.
fn flush(outbox: &mut Vec<Bytes>, requests: &mpsc::UnboundedSender<SessionRequest>) {
    while !outbox.is_empty() {
        let mut bytes = 0;
        let within_bound = |operation: &&Bytes| {
            let fits = bytes < MAX_OPERATION_BYTES;
            bytes += operation.len();
            fits
        };
        let count = outbox.iter().take(MAX_OPERATIONS_PER_MESSAGE).take_while(within_bound).count();
        requests.send(SessionRequest { operations: outbox.drain(..count).collect() }).ok();
    }
}
