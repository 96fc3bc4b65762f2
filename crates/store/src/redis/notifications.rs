//! The pub/sub channel on which coordinators wake each other.

use std::time::Duration;

use futures_util::StreamExt;
use quotapool_coordinator::ledger::{StoreError, WakeNotification};
use redis::Client;
use tokio::time::timeout;

use super::{CALL_TIMEOUT, RedisStore, convert_error};

const PING_INTERVAL: Duration = Duration::from_secs(1);

impl RedisStore {
    /// Calls `wake` with a team's name for each notification to `coordinator`. It never returns.
    pub async fn listen_for_notifications(&self, coordinator: u32, wake: impl Fn(&str)) {
        loop {
            if let Err(error) = self.follow_channel(coordinator, &wake).await {
                tracing::debug!(%error, "no wake notifications; waiters rely on their timers");
            }
            tokio::time::sleep(PING_INTERVAL).await;
        }
    }

    async fn follow_channel(
        &self,
        coordinator: u32,
        wake: &impl Fn(&str),
    ) -> Result<(), StoreError> {
        let on_timeout = |_| StoreError::new("the subscription stopped answering");
        let subscribe = async {
            let client = Client::open(self.connector.find_node().await?).map_err(convert_error)?;
            let mut subscription = client.get_async_pubsub().await.map_err(convert_error)?;
            subscription.subscribe(WakeNotification::CHANNEL).await.map_err(convert_error)?;
            Ok::<_, StoreError>(subscription.split())
        };
        let (mut sink, mut messages) =
            timeout(CALL_TIMEOUT, subscribe).await.map_err(on_timeout)??;
        loop {
            match timeout(PING_INTERVAL, messages.next()).await {
                Ok(Some(message)) => {
                    let text = String::from_utf8_lossy(message.get_payload_bytes());
                    if let Some(notification) = WakeNotification::parse(&text)
                        && notification.is_for(coordinator)
                    {
                        wake(notification.team);
                    }
                }
                Ok(None) => return Err(StoreError::new("the subscription was closed")),
                Err(_) => {
                    let pong = timeout(CALL_TIMEOUT, sink.ping::<()>()).await;
                    pong.map_err(on_timeout)?.map_err(convert_error)?;
                }
            }
        }
    }
}
