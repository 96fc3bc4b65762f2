//! The handle through which all of a client's tasks share its workers.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use quotapool_proto::{Operation, operation::Kind};
use tokio::sync::{mpsc, oneshot};
use tonic::{Status, transport::Endpoint};

use crate::{
    Error,
    target::Target,
    unanswered::{self, EncodedOperation, Reply},
    worker::{Command, MAX_OPERATION_BYTES, Worker},
};

/// Further teams share the stream of the unnamed one.
const MAX_TEAM_STREAMS: usize = 256;

#[derive(Clone)]
pub(crate) struct Link {
    pub target: Arc<Target>,
    commands: mpsc::UnboundedSender<Command>,
    tags: Arc<AtomicU64>,
    team_workers: Arc<Mutex<HashMap<String, mpsc::UnboundedSender<Command>>>>,
}

impl std::fmt::Debug for Link {
    // Leaves the token out.
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_list().entries(self.target.endpoints.iter().map(Endpoint::uri)).finish()
    }
}

/// Withdraws a reserve whose future is dropped.
struct Awaited {
    reply: oneshot::Receiver<Reply>,
    /// The link and the tag of a reserve, and whether a grant that has just arrived is ours to refund.
    reserve: Option<(Link, u64, bool)>,
}

impl Drop for Awaited {
    fn drop(&mut self) {
        let Some((link, tag, own_id)) = self.reserve.take() else { return };
        self.reply.close();
        match self.reply.try_recv() {
            Ok(reply) => unanswered::refund(reply)
                .filter(|_| own_id)
                .into_iter()
                .for_each(|cancel| link.send_and_forget(cancel)),
            Err(_) => drop(link.commands.send(Command::HangUp(tag))),
        }
    }
}

impl Link {
    pub fn spawn(target: Target) -> Self {
        let target = Arc::new(target);
        let (commands, tags) = (spawn_worker(&target), Arc::new(AtomicU64::new(1)));
        Self { target, commands, tags, team_workers: Arc::default() }
    }

    /// Each named team has its own stream, since a coordinator may be unavailable for one team alone.
    pub fn select_team(&self, team: &str) -> Self {
        if team.is_empty() {
            return self.clone();
        }
        let mut workers = self.team_workers.lock().expect("no holder panics");
        if !workers.contains_key(team) && workers.len() < MAX_TEAM_STREAMS {
            workers.insert(team.into(), spawn_worker(&self.target));
        }
        Self { commands: workers.get(team).unwrap_or(&self.commands).clone(), ..self.clone() }
    }

    /// A link to each named team's stream.
    pub fn list_team_links(&self) -> Vec<Self> {
        let workers = self.team_workers.lock().expect("no holder panics");
        workers
            .values()
            .map(|commands| Self { commands: commands.clone(), ..self.clone() })
            .collect()
    }

    /// Sends at once; the future only collects the reply.
    pub fn send(&self, kind: Kind) -> impl Future<Output = Reply> + use<> {
        let tag = self.tags.fetch_add(1, Ordering::Relaxed);
        let (sender, reply) = oneshot::channel();
        #[cfg(feature = "opentelemetry")]
        let traceparent = quotapool_proto::trace::current();
        #[cfg(not(feature = "opentelemetry"))]
        let traceparent = String::new();
        let is_settlement = matches!(kind, Kind::Commit(_) | Kind::Cancel(_));
        let operation = EncodedOperation::new(Operation { tag, kind: Some(kind), traceparent });
        let reserve = operation.reserve.map(|reserve| (self.clone(), tag, reserve.has_own_id));
        if operation.bytes.len() > MAX_OPERATION_BYTES {
            let message = format!(
                "an operation may be at most {MAX_OPERATION_BYTES} bytes; send counts, not text"
            );
            sender.send(Err(Status::invalid_argument(message).into())).ok();
        } else {
            let settlement = is_settlement.then(|| self.target.settlements.add_pending());
            self.commands.send(Command::Send(operation, sender, settlement)).ok();
        }
        let mut awaited = Awaited { reply, reserve };
        async move {
            let reply = (&mut awaited.reply).await;
            awaited.reserve = None;
            drop(awaited);
            reply.unwrap_or_else(|_| {
                Err(Error::Unavailable("the client's runtime has stopped".into()))
            })
        }
    }

    pub fn send_and_forget(&self, kind: Kind) {
        drop(self.send(kind));
    }
}

fn spawn_worker(target: &Arc<Target>) -> mpsc::UnboundedSender<Command> {
    let (commands, inbox) = mpsc::unbounded_channel();
    tokio::spawn(Worker::new(target.clone(), inbox).run());
    commands
}
