//! A running coordinator: its config, its store, and a task for each team.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, OnceLock, RwLock},
    time::{Duration, Instant},
};

use futures_util::future::{BoxFuture, try_join_all};
use quotapool_config::{Caller, Config, OnOutage};
use quotapool_coordinator::{
    CancelHandle, Request, Ticket, ledger::StoreErrorKind, request::UnmeteredCounts,
};
use quotapool_proto::{GetStatusResponse, IncidentKind};
use quotapool_store::{RedisAddress, RedisStore, Store};
use sha2::{Digest, Sha256};
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;
use tracing::Span;

use crate::{
    Error, Name, Outcome, RequestValidator, StatusScope, UsageLog,
    driver::{Command, Health, Recipient, TeamHandle, issue_ticket},
    history::wall_time,
    notes::{NoteOperation, Notes},
};

/// How long a token that was taken out can still settle the calls that it began.
const RETIREMENT: Duration = Duration::from_secs(24 * 3600);
const RECENT_INCIDENTS: Duration = Duration::from_hours(1);
const RECENT_DENIALS: Duration = Duration::from_mins(1);
const PERSISTENCE_CHECK: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot use {redis}: {cause}. Check that Redis 7.0 or later runs there and that the URL \
     is right, or leave out --redis to serve from this process alone"
)]
pub struct StartError {
    redis: String,
    cause: String,
}

#[derive(Clone)]
pub struct Coordinator(Arc<Inner>);

struct Inner {
    id: u32,
    store: Store,
    notes: Notes,
    served: RwLock<Arc<Served>>,
    listener: Mutex<Option<AbortOnDropHandle<()>>>,
    usage_log: Arc<OnceLock<UsageLog>>,
    history_warning: Mutex<Option<(&'static str, Instant)>>,
}

/// A config and its teams, replaced together on a reload.
pub(crate) struct Served {
    pub config: Arc<Config>,
    pub teams: HashMap<Name, TeamHandle>,
    pub unmetered: Arc<UnmeteredCounts>,
    /// Tokens that reloads have taken out, by digest, and when.
    retired: HashMap<[u8; 32], (Arc<Caller>, Instant)>,
}

/// A reserve that its caller may still cancel.
pub(crate) struct PendingReserve {
    team: TeamHandle,
    handle: CancelHandle,
    ticket: Ticket,
}

impl PendingReserve {
    pub fn cancel(self) {
        self.team.send(Command::Cancel(self.handle, self.ticket));
    }
}

impl Coordinator {
    /// Starts on Redis, or on the embedded store, and returns once the store has answered or proved
    /// to be out of reach.
    pub async fn start(config: Config, address: Option<RedisAddress>) -> Result<Self, StartError> {
        let store_name = address.as_ref().map_or("the embedded store".into(), ToString::to_string);
        let store = address.map_or_else(Store::new_embedded, |address| {
            Store::Redis(RedisStore::new(address).into())
        });
        let nothing = Served {
            config: Arc::default(),
            teams: HashMap::new(),
            unmetered: Arc::default(),
            retired: HashMap::new(),
        };
        let coordinator = Self(Arc::new(Inner {
            id: rand::random_range(2..u32::MAX),
            store,
            notes: Notes::new(),
            served: RwLock::new(Arc::new(nothing)),
            listener: Mutex::default(),
            usage_log: Arc::default(),
            history_warning: Mutex::default(),
        }));
        coordinator.reload(config);
        coordinator.listen_for_notifications();
        let mut unreachable = None;
        for team in coordinator.served().teams.values() {
            let mut health = team.health.clone();
            let first = health.wait_for(|health| !matches!(health, Health::Starting)).await;
            match first.as_deref() {
                Ok(Health::Failing(error)) if error.kind == StoreErrorKind::Unreachable => {
                    unreachable = Some(error.clone())
                }
                Ok(Health::Failing(error)) => {
                    return Err(StartError { redis: store_name, cause: error.to_string() });
                }
                _ => {}
            }
        }
        match (&coordinator.0.store, unreachable) {
            (_, Some(cause)) => tracing::error!(
                "cannot reach {store_name}: {cause}. LimitCheck that the URL is right. Until it answers, \
                 this coordinator grants only what is safe without it"
            ),
            (Store::Redis(_), None) => tracing::info!("sharing pools through {store_name}"),
            (Store::Embedded { .. }, None) => tracing::info!(
                "no --redis: the embedded store serves this one process only, and ends with it"
            ),
        }
        Ok(coordinator)
    }

    /// Puts new limits and callers in force. What the pools hold is kept.
    pub fn reload(&self, config: Config) {
        let mut served = self.0.served.write().expect("no holder panics");
        let mut teams = HashMap::new();
        for (name, team_config) in &config.teams {
            let team = served.teams.get(name).cloned().unwrap_or_else(|| {
                TeamHandle::spawn(
                    team_config.clone(),
                    self.0.id,
                    self.0.store.clone(),
                    self.0.usage_log.clone(),
                )
            });
            team.send(Command::Reconfigure(team_config.clone()));
            teams.insert(name.clone(), team);
        }
        let removed = served.teams.iter().filter(|(name, _)| !teams.contains_key(*name));
        removed.for_each(|(_, team)| team.send(Command::Close));
        let unmetered = served.unmetered.clone();
        let is_gone = |digest: &[u8; 32]| !config.callers.contains_key(digest);
        let mut retired = served.retired.clone();
        retired.retain(|digest, (_, at)| is_gone(digest) && at.elapsed() < RETIREMENT);
        for (digest, caller) in served.config.callers.iter().filter(|(digest, _)| is_gone(digest)) {
            retired.insert(*digest, (caller.clone(), Instant::now()));
            let is_same =
                |other: &Arc<Caller>| (&other.name, &other.team) == (&caller.name, &caller.team);
            if let Some(team) = caller
                .team
                .as_ref()
                .and_then(|team| teams.get(team))
                .filter(|_| !config.callers.values().any(is_same))
            {
                team.send(Command::RemoveCaller(caller.name.clone()));
            }
        }
        *served = Arc::new(Served { config: Arc::new(config), teams, unmetered, retired });
    }

    /// Has every call that ends here written to this log, from now on.
    pub fn log_usage(&self, log: UsageLog) {
        self.0.usage_log.get_or_init(|| log);
    }

    pub(crate) fn team(&self, name: &str) -> Result<TeamHandle, Error> {
        self.served()
            .teams
            .get(name)
            .cloned()
            .ok_or_else(|| Error::not_found("the team was removed from the config"))
    }

    /// Says so if history may not outlast a restart.
    pub(crate) async fn history_warning(&self) -> &'static str {
        let known = *self.0.history_warning.lock().expect("no holder panics");
        if let Some((warning, _)) = known.filter(|(_, at)| at.elapsed() < PERSISTENCE_CHECK) {
            return warning;
        }
        let warning = self.0.store.get_history_warning().await;
        *self.0.history_warning.lock().expect("no holder panics") = Some((warning, Instant::now()));
        warning
    }

    pub fn config(&self) -> Arc<Config> {
        self.served().config.clone()
    }

    pub(crate) fn served(&self) -> Arc<Served> {
        self.0.served.read().expect("no holder panics").clone()
    }

    /// The teams whose tasks have panicked. Only a restart brings them back.
    pub(crate) fn list_crashed_teams(&self) -> Vec<Name> {
        let served = self.served();
        served
            .teams
            .iter()
            .filter(|(_, team)| team.has_crashed())
            .map(|(name, _)| name.clone())
            .collect()
    }

    /// Whether some team can be granted anything here.
    pub(crate) fn is_ready(&self) -> bool {
        let served = self.served();
        served.teams.iter().any(|(name, team)| {
            let shares = served.config.teams[name].on_outage == OnOutage::Share;
            let is_running = team.health.has_changed().is_ok();
            is_running && (shares || !matches!(*team.health.borrow(), Health::Outage))
        })
    }

    /// Finds out who holds a bearer token. With no callers declared, anyone may call.
    pub(crate) fn authenticate(&self, token: Option<&str>) -> Result<RequestValidator, Error> {
        let validator = self.authenticate_even_retired(token)?;
        validator.require_live_token().map(|()| validator)
    }

    pub(crate) fn authenticate_even_retired(
        &self,
        token: Option<&str>,
    ) -> Result<RequestValidator, Error> {
        let served = self.served();
        let (config, unmetered) = (served.config.clone(), served.unmetered.clone());
        if config.callers.is_empty() {
            return Ok(RequestValidator { config, caller: None, is_retired: false, unmetered });
        }
        let missing = || {
            Error::unauthenticated(
                "a token is needed, from `--token` or as `authorization: Bearer …`",
            )
        };
        let digest: [u8; 32] = Sha256::digest(token.ok_or_else(missing)?).into();
        let retired = || served.retired.get(&digest).filter(|(_, at)| at.elapsed() < RETIREMENT);
        let (caller, is_retired) = match config.callers.get(&digest) {
            Some(caller) => (caller.clone(), false),
            None => (retired().ok_or_else(Error::unknown_token)?.0.clone(), true),
        };
        Ok(RequestValidator { config, caller: Some(caller), is_retired, unmetered })
    }

    /// Hands a request to its team. Returns the means to cancel it, if it is a reserve.
    pub(crate) fn submit(
        &self,
        served: &Served,
        request: Request,
        to: Recipient,
        span: Option<Box<Span>>,
    ) -> Option<PendingReserve> {
        let Some(team) = served.teams.get(request.get_team()) else {
            to.deliver(Outcome::Failed(Error::not_found("the team was removed from the config")));
            return None;
        };
        let ticket = issue_ticket();
        let reserve = request.get_cancel_handle().map(|handle| PendingReserve {
            team: team.clone(),
            handle,
            ticket,
        });
        if let Some(span) = &span {
            let (team, call) = (request.get_team(), request.get_spec());
            span.record("team", &**team)
                .record("model", &*call.model)
                .record("caller", &*call.caller);
        }
        team.send(Command::Submit(request, ticket, to, span));
        reserve
    }

    pub(crate) fn run_note(
        &self,
        operation: NoteOperation,
        to: Recipient,
    ) -> BoxFuture<'static, ()> {
        let inner = self.0.clone();
        Box::pin(async move {
            to.deliver(Outcome::Noted(inner.notes.run(&inner.store, operation).await));
        })
    }

    /// Runs a request. Dropping the future hangs up.
    pub(crate) async fn run(&self, request: Request, span: Option<Box<Span>>) -> Outcome {
        struct HangUpOnDrop(Option<PendingReserve>);
        impl Drop for HangUpOnDrop {
            fn drop(&mut self) {
                self.0.take().into_iter().for_each(PendingReserve::cancel);
            }
        }
        let (sender, receiver) = oneshot::channel();
        let mut ticket =
            HangUpOnDrop(self.submit(&self.served(), request, Recipient::Unary(sender), span));
        let outcome = receiver.await.unwrap_or_else(|_| Outcome::Failed(Error::shutting_down()));
        ticket.0 = None;
        outcome
    }

    pub(crate) async fn status(
        &self,
        teams: &[Name],
        scope: StatusScope,
    ) -> Result<GetStatusResponse, Error> {
        let teams = teams.iter().map(async |name| {
            let team = self.team(name)?;
            let Outcome::Status(mut status) = team.ask(|to| Command::Status(scope, to)).await?
            else {
                unreachable!("status has one kind of outcome");
            };
            if let StatusScope::All = scope {
                add_incidents(&mut status, &team).await;
            }
            Ok::<_, Error>(status)
        });
        let mut all = GetStatusResponse::default();
        for status in try_join_all(teams).await? {
            all.teams.extend(status.teams);
            all.pools.extend(status.pools);
        }
        Ok(all)
    }

    fn listen_for_notifications(&self) {
        let Store::Redis(redis) = self.0.store.clone() else { return };
        let (id, inner) = (self.0.id, Arc::downgrade(&self.0));
        let wake = move |team: &str| {
            if let Some(team) =
                inner.upgrade().and_then(|inner| Self(inner).served().teams.get(team).cloned())
            {
                team.send(Command::Wake);
            }
        };
        let task = tokio::spawn(async move { redis.listen_for_notifications(id, wake).await });
        *self.0.listener.lock().expect("no holder panics") = Some(AbortOnDropHandle::new(task));
    }
}

async fn add_incidents(status: &mut GetStatusResponse, team: &TeamHandle) {
    let now = wall_time();
    let incidents =
        team.history.incidents_since(now - RECENT_INCIDENTS, !team.is_in_outage()).await;
    let since_ms = (now - RECENT_DENIALS).as_millis() as u64;
    let denials = Vec::from_iter(incidents.iter().filter(|incident| {
        incident.kind() == IncidentKind::Denial && incident.until_ms >= since_ms
    }));
    for pool in &mut status.pools {
        let own = denials.iter().filter(|denial| denial.model == pool.model);
        pool.denied_callers = own.map(|denial| denial.caller.clone()).collect();
        pool.denied_callers.sort();
        pool.denied_callers.dedup();
    }
    status.teams[0].incidents = incidents;
}

#[cfg(test)]
mod tests {
    use axum::{body::Body, http};
    use quotapool_proto::ReserveRequest;
    use tower::ServiceExt;

    use super::*;

    #[tokio::test]
    async fn a_panic_in_a_teams_task_fails_its_requests_and_the_liveness_check() {
        let coordinator = Coordinator::start(Config::default(), None).await.unwrap();
        let check_liveness = async || {
            let request = http::Request::get("/healthz").body(Body::empty()).unwrap();
            coordinator.http_router().oneshot(request).await.unwrap().status()
        };
        assert_eq!(check_liveness().await, 200);
        let reserve = ReserveRequest { model: "muse-wonder-1.0".into(), ..Default::default() };
        let request =
            coordinator.authenticate(None).unwrap().validate_reserve(reserve, None).unwrap();
        let team = coordinator.team("default").unwrap();
        // The driver panics on the second outcome of one ticket.
        for _ in 0..2 {
            team.send(Command::Submit(
                request.clone(),
                Ticket::MAX,
                Recipient::Unary(oneshot::channel().0),
                None,
            ));
        }
        let status = team.ask(|recipient| Command::Status(StatusScope::All, recipient)).await;
        assert_eq!(status.unwrap_err().kind, crate::ErrorKind::Unavailable);
        team.wait_until_stopped().await;
        assert_eq!(check_liveness().await, 500);
    }
}
