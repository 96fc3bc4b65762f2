//! Stops a coordinator without losing the usage that it has acknowledged.

use std::{pin::pin, time::Duration};

use futures_util::future::join_all;
use quotapool_coordinator::UnsavedUsage;
use tokio::time::{sleep, timeout};

use crate::{Coordinator, driver::Command};

/// How long teams get to finish their work and leave, if they have no usage to save.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
#[error(
    "stopped without reaching Redis, so {} calls with {} tokens are missing from its limits and its usage history",
    .0.call_count,
    .0.token_count
)]
pub struct LostUsage(UnsavedUsage);

impl Coordinator {
    /// Sends waiters elsewhere, finishes pending work and leaves each team. It returns within a few seconds,
    /// and teams that cannot reach Redis keep trying.
    pub async fn close_teams(&self) {
        let served = self.served();
        served.teams.values().for_each(|team| team.send(Command::Close));
        let closed = join_all(served.teams.values().map(|team| team.wait_until_stopped()));
        timeout(CLOSE_TIMEOUT, closed).await.ok();
    }

    /// After serving has ended: waits until Redis has the commits from an outage, or until `deadline`.
    pub async fn save_usage(&self, deadline: impl Future<Output = ()>) -> Result<(), LostUsage> {
        let mut deadline = pin!(deadline);
        let mut unsaved = self.sum_unsaved_usage().await;
        if unsaved.call_count > 0 {
            tracing::warn!(
                call_count = unsaved.call_count,
                "waiting for Redis, which lacks calls that ended here"
            );
        }
        while unsaved.call_count > 0 {
            tokio::select! {
                () = &mut deadline => return Err(LostUsage(unsaved)),
                () = sleep(POLL_INTERVAL) => unsaved = self.sum_unsaved_usage().await,
            }
            if unsaved.call_count == 0 {
                self.close_teams().await;
            }
        }
        Ok(())
    }

    async fn sum_unsaved_usage(&self) -> UnsavedUsage {
        let mut total = UnsavedUsage::default();
        for team in self.served().teams.values() {
            let unsaved = team.get_unsaved_usage().await;
            total.call_count += unsaved.call_count;
            total.token_count += unsaved.token_count;
        }
        total
    }
}
