use std::time::{Duration, Instant};

use quotapool_proto::{
    CancelRequest, CommitRequest, Grant, ProviderResponse, RenewRequest, operation::Kind,
    profile::Profile,
};

use crate::{Client, Error, Usage, proto, renewals::Renewals};

/// Room for one model call. It renews its own lease until it is settled or dropped.
///
/// Dropped without an answer, it stays charged: the call may have been sent.
#[derive(Debug)]
#[must_use = "commit or cancel a reservation; dropping it leaves it charged"]
pub struct Reservation {
    model: String,
    /// Absent when the caller proceeds without a coordinator.
    held: Option<Held>,
}

#[derive(Debug)]
struct Held {
    client: Client,
    id: String,
    received_at: Instant,
    send_within: Duration,
    shadow: bool,
    input_tokens: u64,
    /// Absent if this client does not know the provider.
    profile: Option<&'static Profile>,
    _renewals: Renewals,
}

impl Reservation {
    pub(crate) fn granted(client: Client, grant: Grant, received_at: Instant) -> Self {
        let duration = |value: Option<_>| value.and_then(|value| Duration::try_from(value).ok());
        let lease = duration(grant.lease).unwrap_or_default();
        let _renewals = Renewals::start(client.clone(), grant.reservation_id.clone(), lease);
        let held = Held {
            client,
            id: grant.reservation_id,
            received_at,
            send_within: duration(grant.send_within).unwrap_or_default(),
            shadow: grant.shadow,
            input_tokens: grant.input_tokens,
            profile: Profile::named(&grant.provider).ok(),
            _renewals,
        };
        Self { model: grant.model, held: Some(held) }
    }

    pub(crate) fn uncoordinated(model: String) -> Self {
        Self { model, held: None }
    }

    /// The model to call: the one asked for, or a fallback.
    pub fn model(&self) -> &str {
        &self.model
    }

    /// Absent only under [`Builder::proceed_when_unavailable`](crate::Builder::proceed_when_unavailable).
    pub fn id(&self) -> Option<&str> {
        self.held.as_ref().map(|held| held.id.as_str())
    }

    /// Whether it is too late to send the call. If so, cancel and reserve again.
    pub fn is_late(&self) -> bool {
        self.held.as_ref().is_some_and(|held| held.received_at.elapsed() > held.send_within)
    }

    /// When the pool expects the call at the provider: after one allowance to send it in, and
    /// another for the way.
    #[cfg(feature = "http")]
    pub(crate) fn arrive_by(&self) -> Option<Instant> {
        self.held.as_ref().map(|held| held.received_at + 2 * held.send_within)
    }

    /// Whether the pool is in shadow mode, where nobody should be held back, by retries either.
    pub fn is_shadow(&self) -> bool {
        self.held.as_ref().is_some_and(|held| held.shadow)
    }

    /// The input that the pool has reserved, which omits any cached part that is free.
    pub(crate) fn get_reserved_input(&self) -> u64 {
        self.held.as_ref().map_or(0, |held| held.input_tokens)
    }

    /// The rules of the pool's provider.
    pub(crate) fn get_profile(&self) -> Option<&'static Profile> {
        self.held.as_ref()?.profile
    }

    /// Passes on the headers of a stream that is still running, for the pool to learn from.
    pub fn report(&self, provider: ProviderResponse) {
        if let Some(held) = &self.held {
            let request = RenewRequest {
                reservation_id: held.id.clone(),
                provider: Some(provider),
                expire: false,
            };
            held.client.link.send_and_forget(Kind::Renew(request));
        }
    }

    /// Charges what the call used, and returns the tokens charged.
    ///
    /// Prefer [`Reservation::settle`]: a pool learns only from the provider's status and headers, and
    /// without them it goes on holding every call's whole output cap.
    pub fn commit(
        self,
        usage: impl Into<proto::Usage>,
    ) -> impl Future<Output = Result<u64, Error>> {
        self.settle_cached(Some(usage.into()), None)
    }

    /// Settles a call that was sent, with whatever is known of it. Without usage it stays charged,
    /// unless `provider` shows that it was refused. A 429 pauses the pool for every caller.
    ///
    /// The settlement is on its way at once, whether or not the result is awaited.
    pub fn settle(
        self,
        usage: Option<Usage>,
        provider: Option<ProviderResponse>,
    ) -> impl Future<Output = Result<u64, Error>> {
        self.settle_cached(usage.map(Into::into), provider)
    }

    /// Like [`Reservation::settle`], for usage from [`Usage::cached`].
    pub fn settle_cached(
        self,
        usage: Option<proto::Usage>,
        provider: Option<ProviderResponse>,
    ) -> impl Future<Output = Result<u64, Error>> {
        self.send_commit(CommitRequest { usage, provider, ..Default::default() })
    }

    /// Settles a stream that was closed before its end. `seen` is its usage so far, with zero for an
    /// input that was not reported. The pool charges the most that the call can have produced.
    pub fn settle_interrupted(
        self,
        seen: impl Into<proto::Usage>,
        provider: Option<ProviderResponse>,
    ) -> impl Future<Output = Result<u64, Error>> {
        let interrupted_after =
            self.held.as_ref().and_then(|held| held.received_at.elapsed().try_into().ok());
        self.send_commit(CommitRequest {
            usage: Some(seen.into()),
            provider,
            interrupted_after,
            ..Default::default()
        })
    }

    /// Fills in the request's `reservation_id`.
    pub(crate) fn send_commit(
        mut self,
        request: CommitRequest,
    ) -> impl Future<Output = Result<u64, Error>> {
        let settling = self.held.as_mut().map(|held| {
            held.client.send_commit(CommitRequest {
                reservation_id: std::mem::take(&mut held.id),
                ..request
            })
        });
        async move {
            match settling {
                Some(settling) => settling.await,
                None => Ok(0),
            }
        }
    }

    /// Refunds a call that was never sent. Like a settlement, this is on its way at once.
    pub fn cancel(self) -> impl Future<Output = Result<(), Error>> {
        let cancelling = self.held.as_ref().map(|held| {
            held.client.link.send(Kind::Cancel(CancelRequest { reservation_id: held.id.clone() }))
        });
        async move {
            match cancelling {
                Some(cancelling) => cancelling.await.map(drop),
                None => Ok(()),
            }
        }
    }

    /// Stops renewing, and returns the id for [`Client::settle`], here or in another process.
    pub fn detach(self) -> Option<String> {
        self.id().map(Into::into)
    }
}
