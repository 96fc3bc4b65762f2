//! Runs a [`TeamStateMachine`] on a task, against a real store and a real clock.

use std::{
    pin::pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use foldhash::HashMap;
use futures_util::future::{Fuse, FusedFuture, FutureExt};
use quotapool_admission::{Name, Priority};
use quotapool_config::TeamConfig;
use quotapool_coordinator::{
    CancelHandle, Host, Request, TeamStateMachine, ThrottleCommand, Ticket, UnsavedUsage,
    ledger::StoreError,
};
use quotapool_store::Store;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, sleep_until},
};
use tokio_util::task::AbortOnDropHandle;
use tracing::Span;

use crate::{
    Error, Outcome, StatusScope, UsageLog,
    activity::Activity,
    history::{History, wall_time},
    recorder::Recorder,
};

const COMMANDS_PER_TURN: usize = 1024;

/// Where an outcome goes.
pub(crate) enum Recipient {
    Unary(oneshot::Sender<Outcome>),
    Session(mpsc::UnboundedSender<(u64, Outcome)>, u64),
}

/// A request that a team has taken, with what is recorded when it is answered.
struct PendingRequest {
    recipient: Recipient,
    received_at: Duration,
    priority: Priority,
    /// The model and the caller of a reserve.
    names: Option<[Name; 2]>,
    span: Option<Box<Span>>,
}

pub(crate) enum Command {
    Submit(Request, Ticket, Recipient, Option<Box<Span>>),
    Status(StatusScope, Recipient),
    Throttle(ThrottleCommand, Recipient),
    Cancel(CancelHandle, Ticket),
    Wake,
    Reconfigure(Arc<TeamConfig>),
    RemoveCaller(Name),
    GetUnsavedUsage(oneshot::Sender<UnsavedUsage>),
    Close,
}

/// How a team's store is doing.
#[derive(Clone, Debug)]
pub(crate) enum Health {
    Starting,
    Connected,
    Failing(StoreError),
    Outage,
    Closed,
}

#[derive(Clone)]
pub(crate) struct TeamHandle {
    // Unbounded so that a cancellation is never lost. The team drains it without waiting for the
    // store, and has a bound of its own.
    commands: mpsc::UnboundedSender<Command>,
    pub health: watch::Receiver<Health>,
    pub activity: Arc<Activity>,
    pub history: Arc<History>,
}

pub(crate) fn issue_ticket() -> Ticket {
    static NEXT_TICKET: AtomicU64 = AtomicU64::new(0);
    NEXT_TICKET.fetch_add(1, Ordering::Relaxed)
}

impl TeamHandle {
    /// The task ends once the team has closed, or every handle has been dropped.
    pub fn spawn(
        config: Arc<TeamConfig>,
        coordinator: u32,
        store: Store,
        log: Arc<OnceLock<UsageLog>>,
    ) -> Self {
        let (commands, inbox) = mpsc::unbounded_channel();
        let (health_sender, health) = watch::channel(Health::Starting);
        let host = Host {
            id: coordinator,
            secret: rand::random(),
            started_at: wall_time(),
            is_store_shared: matches!(store, Store::Redis(_)),
            reports_events: true,
        };
        let activity = Arc::new(Activity::new());
        let history = Arc::new(History::new(store.clone(), &config.name));
        let handle =
            Self { commands, health, activity: activity.clone(), history: history.clone() };
        let recorder = Recorder {
            team: config.name.clone(),
            activity,
            history: history.clone(),
            log,
            outage_noted_at: None,
        };
        let mut driver = Driver {
            team: TeamStateMachine::new(config, host),
            requests: HashMap::default(),
            recorder,
        };
        tokio::spawn(async move {
            // On a task of its own, so that rolling usage up never delays a batch.
            let rolled_up = history.clone();
            let _rollup =
                AbortOnDropHandle::new(tokio::spawn(async move { rolled_up.keep().await }));
            driver.run(store, inbox, &health_sender).await;
            history.send_incidents().await.ok();
            health_sender.send_replace(Health::Closed);
        });
        handle
    }

    /// Sends a command that has an outcome, and waits for that.
    pub async fn ask(&self, command: impl FnOnce(Recipient) -> Command) -> Result<Outcome, Error> {
        let (sender, receiver) = oneshot::channel();
        self.send(command(Recipient::Unary(sender)));
        match receiver.await {
            Ok(Outcome::Failed(error)) => Err(error),
            outcome => outcome.map_err(|_| Error::shutting_down()),
        }
    }

    pub async fn get_unsaved_usage(&self) -> UnsavedUsage {
        let (sender, receiver) = oneshot::channel();
        self.send(Command::GetUnsavedUsage(sender));
        receiver.await.unwrap_or_default()
    }

    pub async fn wait_until_stopped(&self) {
        self.health.clone().wait_for(|_| false).await.ok();
    }

    /// Whether the task has ended without closing, as it does on a panic.
    pub fn has_crashed(&self) -> bool {
        self.health.has_changed().is_err() && !matches!(*self.health.borrow(), Health::Closed)
    }

    pub fn is_in_outage(&self) -> bool {
        matches!(*self.health.borrow(), Health::Outage | Health::Failing(_))
    }

    pub fn send(&self, command: Command) {
        if let Err(mpsc::error::SendError(
            Command::Submit(_, _, recipient, _) | Command::Status(_, recipient),
        )) = self.commands.send(command)
        {
            recipient.deliver(Outcome::Failed(Error::shutting_down()));
        }
    }
}

impl Recipient {
    /// A caller that has gone has sent a cancellation, which deals with any grant.
    pub fn deliver(self, outcome: Outcome) {
        match self {
            Self::Unary(sender) => drop(sender.send(outcome)),
            Self::Session(sender, tag) => drop(sender.send((tag, outcome))),
        }
    }
}

struct Driver {
    team: TeamStateMachine,
    requests: HashMap<Ticket, PendingRequest>,
    recorder: Recorder,
}

/// After a panic, this sends the callers to another coordinator.
impl Drop for Driver {
    fn drop(&mut self) {
        for (_, request) in self.requests.drain() {
            request.recipient.deliver(Outcome::Failed(Error::shutting_down()));
        }
    }
}

impl Driver {
    async fn run(
        &mut self,
        store: Store,
        mut inbox: mpsc::UnboundedReceiver<Command>,
        health: &watch::Sender<Health>,
    ) {
        let started = Instant::now();
        let mut call = pin!(Fuse::terminated());
        let mut timer = pin!(sleep_until(started));
        let (mut commands, mut called_at) = (Vec::new(), started);
        loop {
            let now = started.elapsed();
            self.team.set_wall_time(now, wall_time());
            if let Some(next) = self.team.poll_transmit(now) {
                called_at = Instant::now();
                call.set(store.run_script(next).fuse());
            }
            self.deliver_outcomes(now);
            self.publish_health(health);
            if self.team.is_closed() {
                break;
            }
            let timeout = self.team.poll_timeout().map(|time| started + time);
            // A timer that fires early costs less than moving it on every turn.
            if let Some(timeout) =
                timeout.filter(|timeout| *timeout < timer.deadline() || timer.is_elapsed())
            {
                timer.as_mut().reset(timeout);
            }
            tokio::select! {
                biased;
                result = &mut call, if !call.is_terminated() => {
                    self.recorder.activity.store_calls.observe(called_at.elapsed().as_secs_f64());
                    self.team.handle_response(started.elapsed(), result);
                }
                count = inbox.recv_many(&mut commands, COMMANDS_PER_TURN) => if count == 0 {
                    break;
                },
                () = &mut timer, if timeout.is_some() => {}
            }
            commands.extend(std::iter::from_fn(|| inbox.try_recv().ok()).take(COMMANDS_PER_TURN));
            let now = started.elapsed();
            commands.drain(..).for_each(|command| self.handle_command(now, command));
        }
        inbox.close();
        while let Some(command) = inbox.recv().await {
            self.handle_command(started.elapsed(), command);
        }
        self.deliver_outcomes(started.elapsed());
    }

    fn deliver_outcomes(&mut self, now: Duration) {
        self.recorder.store(now, self.team.is_degraded());
        self.recorder.events(self.team.take_events());
        for (ticket, outcome) in self.team.take_outcomes() {
            let request = self.requests.remove(&ticket).expect("each ticket has one outcome");
            let name =
                self.recorder.activity.count(&outcome, request.priority, now - request.received_at);
            if let Some(names) = &request.names {
                self.recorder.reserve(names, &outcome);
            }
            if let Some(span) = request.span {
                span.record("outcome", name);
            }
            request.recipient.deliver(outcome);
        }
    }

    fn handle_command(&mut self, now: Duration, command: Command) {
        let mut register = |recipient| {
            let ticket = issue_ticket();
            let request = PendingRequest {
                recipient,
                received_at: now,
                priority: Priority::Normal,
                names: None,
                span: None,
            };
            self.requests.insert(ticket, request);
            ticket
        };
        match command {
            Command::Submit(request, ticket, recipient, span) => {
                let spec = request.get_spec();
                let names =
                    request.get_cancel_handle().map(|_| [spec.model.clone(), spec.caller.clone()]);
                self.requests.insert(
                    ticket,
                    PendingRequest {
                        recipient,
                        received_at: now,
                        priority: spec.priority,
                        names,
                        span,
                    },
                );
                self.team.submit_request(now, request, ticket);
            }
            Command::Status(scope, recipient) => {
                self.team.request_status(scope, register(recipient))
            }
            Command::Throttle(command, recipient) => {
                self.team.set_throttle(now, command, register(recipient))
            }
            Command::Cancel(handle, ticket) => self.team.cancel_request(handle, ticket),
            Command::Wake => self.team.wake(),
            Command::Reconfigure(config) => self.team.reconfigure(config),
            Command::RemoveCaller(caller) => self.team.remove_caller(caller),
            Command::GetUnsavedUsage(sender) => _ = sender.send(self.team.sum_unsaved_usage()),
            Command::Close => self.team.close(),
        }
    }

    fn publish_health(&self, health: &watch::Sender<Health>) {
        let was_starting = matches!(*health.borrow(), Health::Starting);
        let current = match self.team.get_store_error() {
            _ if self.team.is_degraded() && !was_starting => Health::Outage,
            Some(error) => Health::Failing(error.clone()),
            None if self.team.is_starting() || was_starting && self.team.lacks_share() => {
                Health::Starting
            }
            None => Health::Connected,
        };
        if std::mem::discriminant(&*health.borrow()) != std::mem::discriminant(&current) {
            health.send_replace(current);
        }
    }
}
