//! The HTTP side of a coordinator: the dashboard, `/metrics` and the probes.

mod address;
mod chart;
mod detail;
mod metrics;
mod overview;
mod page;
mod past;

use axum::{
    Router,
    extract::{FromRequestParts, Query, State},
    http::{StatusCode, header, request::Parts},
    response::{Html, IntoResponse, Response},
    routing::get,
};
use base64::{Engine, engine::general_purpose::STANDARD};

use self::{address::Address, page::Page, past::Past};
use crate::{Coordinator, Error, ErrorKind, RequestValidator, StatusScope};

/// No script or style runs unless it came from here, whatever a name contains.
const CONTENT_POLICY: &str = "default-src 'self'; img-src data:; frame-ancestors 'none'";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// The page's own script sends this.
const REFRESH_HEADER: &str = "x-quotapool-refresh";

impl Coordinator {
    pub fn http_router(&self) -> Router {
        let asset = |kind, text| {
            get(([(header::CONTENT_TYPE, kind), (header::CACHE_CONTROL, "no-cache")], text))
        };
        Router::new()
            .route("/", get(dashboard))
            .route("/dashboard.css", asset("text/css", include_str!("dashboard.css")))
            .route("/dashboard.js", asset("text/javascript", include_str!("dashboard.js")))
            .route("/metrics", get(metrics))
            .route("/healthz", get(check_liveness))
            .route("/readyz", get(readiness))
            .with_state(self.clone())
    }
}

struct Viewer(RequestValidator);

impl FromRequestParts<Coordinator> for Viewer {
    type Rejection = Response;

    async fn from_request_parts(
        request: &mut Parts,
        coordinator: &Coordinator,
    ) -> Result<Self, Response> {
        let token = request.headers.get(header::AUTHORIZATION).and_then(|value| {
            let (scheme, credentials) = value.to_str().ok()?.split_once(' ')?;
            if scheme.eq_ignore_ascii_case("bearer") {
                return Some(credentials.trim().to_owned());
            }
            let login = String::from_utf8(STANDARD.decode(credentials).ok()?).ok()?;
            Some(login.split_once(':')?.1.to_owned())
        });
        coordinator.authenticate(token.as_deref()).map(Self).map_err(|error| {
            // A challenge to a refresh would open the browser's dialog every few seconds.
            let challenge = (!request.headers.contains_key(REFRESH_HEADER))
                .then_some([(header::WWW_AUTHENTICATE, "Basic realm=\"quotapool\"")]);
            let message = format!("{error}. In a browser, reload and give the token as the password, with any user name.\n");
            (StatusCode::UNAUTHORIZED, challenge, message).into_response()
        })
    }
}

fn status_of(error: &Error) -> StatusCode {
    match error.kind {
        ErrorKind::InvalidArgument | ErrorKind::NotFound => StatusCode::NOT_FOUND,
        ErrorKind::PermissionDenied => StatusCode::FORBIDDEN,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    }
}

async fn dashboard(
    State(coordinator): State<Coordinator>,
    Viewer(validator): Viewer,
    Query(address): Query<Address>,
) -> impl IntoResponse {
    let (status, page) = match render(&coordinator, &validator, address).await {
        Ok(page) => (StatusCode::OK, page),
        Err(error) => (status_of(&error), page::mistake(&error.message)),
    };
    let headers =
        [(header::CONTENT_SECURITY_POLICY, CONTENT_POLICY), (header::CACHE_CONTROL, "no-store")];
    (status, headers, Html(page.into_string()))
}

async fn render(
    coordinator: &Coordinator,
    validator: &RequestValidator,
    mut address: Address,
) -> Result<maud::Html, Error> {
    let has_subject = !(address.model.is_empty() && address.caller.is_empty());
    let teams = match has_subject {
        true => vec![validator.resolve_team(&address.team)?.name.clone()],
        false => validator.list_visible_teams(&address.team)?,
    };
    let (mut past, mut warning) = (None, "");
    let status = coordinator.status(&teams, StatusScope::All).await?;
    if let [team] = &teams[..] {
        address.team = team.to_string();
        if !address.model.is_empty() {
            let unknown = || {
                Error::not_found(format!(
                    "team {team} has no pool for the model \"{:.128}\"",
                    address.model
                ))
            };
            address.model = validator
                .resolve_team(team)?
                .find_pool(&address.model)
                .ok_or_else(unknown)?
                .0
                .to_string();
        }
        let read = Past::read(&coordinator.team(team)?, &address).await;
        if read.is_reachable {
            warning = coordinator.history_warning().await;
        }
        past = Some(read);
    }
    Ok(Page { address: &address, status: &status, past: past.as_ref(), warning }.render())
}

async fn metrics(
    State(coordinator): State<Coordinator>,
    Viewer(validator): Viewer,
) -> impl IntoResponse {
    let status =
        async { coordinator.status(&validator.list_visible_teams("")?, StatusScope::Led).await };
    match status.await {
        Ok(status) => Ok((
            [(header::CONTENT_TYPE, OPEN_METRICS)],
            metrics::render(status, coordinator.served()),
        )),
        Err(error) => Err((status_of(&error), error.message)),
    }
}

/// A coordinator that grants from its share in an outage is still worth calling.
async fn check_liveness(State(coordinator): State<Coordinator>) -> (StatusCode, String) {
    match &coordinator.list_crashed_teams()[..] {
        [] => (StatusCode::OK, "ok\n".into()),
        teams => {
            let names = quotapool_admission::format_names(teams.iter());
            (StatusCode::INTERNAL_SERVER_ERROR, format!("the task of team {names} has panicked\n"))
        }
    }
}

async fn readiness(State(coordinator): State<Coordinator>) -> (StatusCode, &'static str) {
    match coordinator.is_ready() {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "stopping, or refusing while Redis is away\n"),
    }
}
