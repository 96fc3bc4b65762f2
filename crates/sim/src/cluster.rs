//! Coordinators of one team on a virtual clock: the real batching code and the real script,
//! with no sockets and no sleeping.

use std::{collections::HashMap, sync::Arc, time::Duration};

use quotapool_config::Config;
use quotapool_coordinator::{
    Event, Host, Outcome, Request, RequestValidator, StatusScope, TeamStateMachine, Ticket,
    ledger::{ScriptCall, StoreError, WakeNotification},
};
use quotapool_store::EmbeddedStore;

/// Where the store's clock starts. Any time will do; a real one exercises real magnitudes.
pub const EPOCH: Duration = Duration::from_secs(1_800_000_000);
/// Ids 0 and 1 meant something else in stored format 1.
const FIRST_ID: u32 = 2;

/// The result of one call to the store.
pub struct Exchange {
    pub result: Result<Vec<u8>, StoreError>,
    /// How long the reply takes.
    pub delay: Duration,
    /// The messages that the script published.
    pub notifications: Vec<String>,
}

/// A store as the coordinators see it, network and faults included.
pub trait Backend {
    fn exchange(&mut self, coordinator: usize, call: ScriptCall, now: Duration) -> Exchange;
}

/// The embedded store, with a fixed round-trip time.
#[derive(Default)]
pub struct EmbeddedBackend {
    pub store: EmbeddedStore,
    pub round_trip: Duration,
}

impl Backend for EmbeddedBackend {
    fn exchange(&mut self, _: usize, call: ScriptCall, now: Duration) -> Exchange {
        let result = self.store.run_script(&call, EPOCH + now);
        Exchange {
            result,
            delay: self.round_trip,
            notifications: self.store.keyspace.get_published().to_vec(),
        }
    }
}

struct Node {
    team: TeamStateMachine,
    reply: Option<(Duration, Result<Vec<u8>, StoreError>)>,
    paused_until: Duration,
}

/// `T` labels each request, and comes back with its outcome.
pub struct SimulatedCluster<T, B> {
    pub backend: B,
    /// Checks requests as a coordinator without authentication would.
    pub validator: RequestValidator,
    /// The least time between one coordinator's calls to the store.
    pub min_call_interval: Duration,
    /// Whether coordinators save their estimates, as they do on Redis.
    pub is_store_shared: bool,
    /// Takes every coordinator's events.
    pub on_event: Box<dyn FnMut(Event) + Send>,
    now: Duration,
    nodes: Vec<Option<Node>>,
    last_ticket: Ticket,
    labels: HashMap<Ticket, T>,
    outcomes: Vec<(T, Outcome)>,
}

impl<T, B: Backend> SimulatedCluster<T, B> {
    pub fn new(config: Config, backend: B) -> Self {
        let validator = RequestValidator::new(Arc::new(config), None);
        Self {
            backend,
            validator,
            min_call_interval: Duration::ZERO,
            is_store_shared: true,
            on_event: Box::new(drop),
            now: Duration::ZERO,
            nodes: Vec::new(),
            last_ticket: 0,
            labels: HashMap::new(),
            outcomes: Vec::new(),
        }
    }

    pub fn now(&self) -> Duration {
        self.now
    }

    /// Starts a coordinator for the config's first team, and returns its number.
    pub fn start(&mut self, config: &Config) -> usize {
        let team = config.teams.values().next().expect("a config has a team").clone();
        let id = FIRST_ID + self.nodes.len() as u32;
        let secret = u128::from(id).to_be_bytes();
        let team = TeamStateMachine::new(
            team,
            Host {
                id,
                secret,
                started_at: EPOCH,
                is_store_shared: self.is_store_shared,
                reports_events: true,
            },
        );
        self.nodes.push(Some(Node { team, reply: None, paused_until: Duration::ZERO }));
        self.nodes.len() - 1
    }

    /// Stops a coordinator for a time, as a frozen process is. It still takes requests.
    pub fn pause(&mut self, coordinator: usize, until: Duration) {
        if let Some(node) = &mut self.nodes[coordinator] {
            node.paused_until = node.paused_until.max(until);
            node.reply.iter_mut().for_each(|(at, _)| *at = until.max(*at));
        }
    }

    /// Ends a coordinator without leaving the membership.
    pub fn kill(&mut self, coordinator: usize) {
        self.nodes[coordinator] = None;
    }

    pub fn team(&mut self, coordinator: usize) -> &mut TeamStateMachine {
        &mut self.nodes[coordinator].as_mut().expect("the coordinator is alive").team
    }

    /// The outcome of the ticket will come back with `label`.
    pub fn issue_ticket(&mut self, label: T) -> Ticket {
        self.last_ticket += 1;
        self.labels.insert(self.last_ticket, label);
        self.last_ticket
    }

    pub fn submit(&mut self, coordinator: usize, request: Request, label: T) -> Ticket {
        let (now, ticket) = (self.now, self.issue_ticket(label));
        self.team(coordinator).submit_request(now, request, ticket);
        ticket
    }

    pub fn status(&mut self, coordinator: usize, label: T) {
        let ticket = self.issue_ticket(label);
        self.team(coordinator).request_status(StatusScope::All, ticket);
    }

    /// Runs until there are outcomes, or else until `limit`.
    pub fn run_until(&mut self, limit: Duration) -> Vec<(T, Outcome)> {
        loop {
            (0..self.nodes.len()).for_each(|coordinator| self.step(coordinator));
            if !self.outcomes.is_empty() {
                return std::mem::take(&mut self.outcomes);
            }
            let times = self.nodes.iter().flatten().flat_map(|node| {
                [
                    node.team.poll_timeout().map(|at| at.max(node.paused_until)),
                    node.reply.as_ref().map(|(at, _)| *at),
                ]
                .into_iter()
                .flatten()
            });
            let next = times.min().filter(|&next| next <= limit);
            self.now = self.now.max(next.unwrap_or(limit));
            if next.is_none() {
                return Vec::new();
            }
        }
    }

    fn step(&mut self, coordinator: usize) {
        let now = self.now;
        let Some(node) = &mut self.nodes[coordinator] else { return };
        if let Some((_, result)) = node.reply.take_if(|(at, _)| *at <= now) {
            node.team.handle_response(now, result);
        }
        let call = if now >= node.paused_until { node.team.poll_transmit(now) } else { None };
        let outcomes = node.team.take_outcomes();
        self.outcomes.extend(outcomes.map(|(ticket, outcome)| {
            (self.labels.remove(&ticket).expect("each ticket has one outcome"), outcome)
        }));
        node.team.take_events().for_each(|event| (self.on_event)(event));
        let Some(call) = call else { return };
        let exchange = self.backend.exchange(coordinator, call, now);
        node.paused_until = now + self.min_call_interval;
        node.reply = Some((now + exchange.delay, exchange.result));
        for notification in
            exchange.notifications.iter().filter_map(|message| WakeNotification::parse(message))
        {
            let recipients =
                (FIRST_ID..).zip(&mut self.nodes).filter(|(id, _)| notification.is_for(*id));
            recipients.flat_map(|(_, node)| node).for_each(|node| node.team.wake());
        }
    }
}
