//! Polls a background job until it ends, so that its room comes free whether or not its caller polls.

use std::time::Duration;

use quotapool_proto::ResponseNote;
use reqwest::{Request, StatusCode};
use reqwest_middleware::ClientWithMiddleware;
use tokio::time::{Instant, sleep};

use super::{Meter, reading::Reading};
use crate::renewals::Renewals;

/// Polls may count against the provider's limits, so each waits for half of the job's age so far.
const MIN_INTERVAL: Duration = Duration::from_millis(250);
const MAX_INTERVAL: Duration = Duration::from_secs(30);
const POLL_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_SILENCE: Duration = Duration::from_secs(120);
const MAX_AGE: Duration = Duration::from_secs(24 * 3600);

impl Meter {
    /// Gives up on a job that the provider will not show. Its lease then runs out.
    pub(super) async fn watch(self, id: String, note: ResponseNote, mut poll: Request) {
        let Some(http) = &self.poller else { return };
        if let Ok(mut path) = poll.url_mut().path_segments_mut() {
            path.pop_if_empty().push(&id);
        }
        *poll.timeout_mut() = Some(POLL_TIMEOUT);
        let (began, mut renewals) = (Instant::now(), None);
        let mut seen_at = began;
        while seen_at.elapsed() < MAX_SILENCE && began.elapsed() < MAX_AGE {
            sleep((began.elapsed() / 2).clamp(MIN_INTERVAL, MAX_INTERVAL)).await;
            let reading = match read(http, &poll).await {
                Ok(reading) if reading.running || reading.ended => reading,
                Err(error) if error.status().is_some_and(is_lasting) => break,
                _ => continue,
            };
            self.update(&id, note.clone(), &reading);
            if reading.ended {
                return;
            }
            seen_at = Instant::now();
            renewals.get_or_insert_with(|| {
                Renewals::start(self.client.clone(), note.reservation_id.clone(), Duration::ZERO)
            });
        }
        tracing::warn!(id, "a background job cannot be followed, so its usage stays unknown");
    }
}

async fn read(http: &ClientWithMiddleware, poll: &Request) -> reqwest_middleware::Result<Reading> {
    let response = http.execute(poll.try_clone().expect("it has no body")).await?;
    let mut reading = Reading::default();
    reading.body(&response.error_for_status()?.bytes().await?);
    Ok(reading)
}

fn is_lasting(status: StatusCode) -> bool {
    status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS
}
