use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
    time::Duration,
};

use quotapool_proto::{
    CommitRequest, GetStatusRequest, GetStatusResponse, GetUsageRequest, GetUsageResponse,
    NoteRequest, NoteResponse, Priority, ProviderResponse, RenewRequest, ReserveRequest,
    ThrottleRequest, ThrottleResponse, operation::Kind, operation_result::Kind as Answer,
    reserve_response::Outcome,
};
use tokio::io::DuplexStream;
use tonic::transport::{ClientTlsConfig, Endpoint};

use crate::{
    Code, Error, Request, Reservation, SettlementCounts, Usage,
    link::Link,
    target::{Pipe, Target, root_cause},
};

const DEFAULT_UNAVAILABLE_AFTER: Duration = Duration::from_secs(10);

/// A connection to a set of coordinators. Clones share it.
#[derive(Clone, Debug)]
pub struct Client {
    pub(crate) link: Link,
    proceed_when_unavailable: bool,
}

/// A [`Client`]'s settings.
#[derive(Clone)]
pub struct Builder {
    endpoints: String,
    token: Option<String>,
    tls: Option<ClientTlsConfig>,
    pipe: Option<Pipe>,
    unavailable_after: Duration,
    settlements: Arc<SettlementCounts>,
    proceed_when_unavailable: bool,
}

impl Builder {
    /// The bearer token, for coordinators that have authentication on.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.token = Some(token.into());
        self
    }

    /// For `https` endpoints with a private authority or client certificates. Otherwise the
    /// system's roots are trusted.
    pub fn tls(mut self, tls: ClientTlsConfig) -> Self {
        self.tls = Some(tls);
        self
    }

    /// Connects through pipes to a coordinator in this process, instead of dialling.
    pub fn in_process(
        mut self,
        connect: impl Fn() -> DuplexStream + Send + Sync + 'static,
    ) -> Self {
        self.pipe = Some(Arc::new(connect));
        self
    }

    /// How long an operation keeps trying coordinators that do not answer: 10 s by default, and
    /// never past its `max_wait` once each has been tried.
    pub fn unavailable_after(mut self, timeout: Duration) -> Self {
        self.unavailable_after = timeout;
        self
    }

    /// With no coordinator available, lets calls go unmetered, relying on their own backoff.
    pub fn proceed_when_unavailable(mut self, proceed: bool) -> Self {
        self.proceed_when_unavailable = proceed;
        self
    }

    /// Returns once a coordinator has accepted the connection and the token.
    pub async fn connect(self) -> Result<Client, Error> {
        let client = self.build()?;
        match client.link.target.ping().await {
            Err(Error::Unavailable(_)) if client.proceed_when_unavailable => Ok(client),
            result => result.map(|()| client),
        }
    }

    /// Returns at once, and connects on first use. It needs a Tokio runtime.
    pub fn build(self) -> Result<Client, Error> {
        let endpoints = self.endpoints.split(',').map(|url| self.endpoint(url.trim()));
        let authorization =
            self.token.as_ref().map(|token| format!("Bearer {}", token.trim()).parse());
        let target = Target {
            endpoints: endpoints.collect::<Result<_, _>>()?,
            authorization: authorization
                .transpose()
                .map_err(|_| Error::Setting("the token has characters that no token has".into()))?,
            pipe: self.pipe,
            unavailable_after: self.unavailable_after,
            settlements: self.settlements,
            renewals: Arc::default(),
        };
        Ok(Client {
            link: Link::spawn(target),
            proceed_when_unavailable: self.proceed_when_unavailable,
        })
    }

    fn endpoint(&self, url: &str) -> Result<Endpoint, Error> {
        let invalid =
            || Error::Setting("a coordinator's URL looks like http://127.0.0.1:7411".into());
        let url = if url.contains("://") { url.into() } else { format!("http://{url}") };
        let endpoint = Endpoint::from_shared(url).map_err(|_| invalid())?;
        match endpoint.uri().scheme_str() {
            _ if endpoint
                .uri()
                .authority()
                .is_none_or(|authority| authority.as_str().contains('@')) =>
            {
                Err(invalid())
            }
            Some("http") => Ok(endpoint),
            Some("https") => endpoint
                .tls_config(
                    self.tls.clone().unwrap_or_else(|| ClientTlsConfig::new().with_native_roots()),
                )
                .map_err(|error| Error::Setting(root_cause(&error))),
            _ => Err(invalid()),
        }
    }
}

impl Client {
    /// `endpoints` is one URL or several, separated by commas, in the order to try them.
    pub fn builder(endpoints: &str) -> Builder {
        Builder {
            endpoints: endpoints.into(),
            token: None,
            tls: None,
            pipe: None,
            unavailable_after: DEFAULT_UNAVAILABLE_AFTER,
            settlements: Arc::default(),
            proceed_when_unavailable: false,
        }
    }

    /// Connects with the default settings; see [`Client::builder`].
    pub async fn connect(endpoints: &str) -> Result<Self, Error> {
        Self::builder(endpoints).connect().await
    }

    /// Waits for room. Dropping the future leaves the queue, and costs nothing.
    ///
    /// If the request's id belongs to a reservation that has ended, this makes a new attempt under
    /// an id that follows from it.
    pub async fn reserve(&self, mut request: Request) -> Result<Reservation, Error> {
        let (id, mut attempt) = (request.0.request_id.take(), 0);
        let client = self.select_team(&request.0.team);
        loop {
            let request_id = id.as_deref().and_then(|id| attempt_id(id, attempt));
            match client
                .reserve_once(Request(ReserveRequest { request_id, ..request.0.clone() }))
                .await
            {
                Err(Error::Rejected { code: Code::FailedPrecondition, .. }) => attempt += 1,
                result => return result,
            }
        }
    }

    pub(crate) fn select_team(&self, team: &str) -> Self {
        Self { link: self.link.select_team(team), ..*self }
    }

    async fn reserve_once(&self, request: Request) -> Result<Reservation, Error> {
        let model = self.proceed_when_unavailable.then(|| request.0.model.clone());
        let (answer, received_at) = match (self.link.send(Kind::Reserve(request.0)).await, model) {
            (Err(Error::Unavailable(cause)), Some(model)) => {
                tracing::warn!(cause, "no coordinator is available; the call goes unmetered");
                return Ok(Reservation::uncoordinated(model));
            }
            (result, _) => result?,
        };
        let Answer::Reserve(response) = answer else { return Err(mismatch()) };
        match response.outcome.ok_or_else(mismatch)? {
            Outcome::Grant(grant) => Ok(Reservation::granted(self.clone(), grant, received_at)),
            Outcome::Denial(denial) => Err(Error::Denied {
                reason: denial.reason(),
                retry_after: denial
                    .retry_after
                    .and_then(|wait| wait.try_into().ok())
                    .unwrap_or_default(),
                detail: if denial.detail.is_empty() {
                    denial.reason().describe().into()
                } else {
                    denial.detail
                },
            }),
        }
    }

    /// Settles a reservation by its id; see [`Reservation::settle`].
    pub fn settle(
        &self,
        reservation_id: String,
        usage: Option<Usage>,
        provider: Option<ProviderResponse>,
    ) -> impl Future<Output = Result<u64, Error>> + use<> {
        self.settle_cached(reservation_id, usage.map(Into::into), provider)
    }

    /// Like [`Client::settle`], for usage from [`Usage::cached`].
    pub fn settle_cached(
        &self,
        reservation_id: String,
        usage: Option<quotapool_proto::Usage>,
        provider: Option<ProviderResponse>,
    ) -> impl Future<Output = Result<u64, Error>> + use<> {
        self.send_commit(CommitRequest { reservation_id, usage, provider, ..Default::default() })
    }

    pub(crate) fn send_commit(
        &self,
        request: CommitRequest,
    ) -> impl Future<Output = Result<u64, Error>> + use<> {
        let answer = self.link.send(Kind::Commit(request));
        async move {
            match answer.await?.0 {
                Answer::Commit(response) => Ok(response.charged_tokens),
                _ => Err(mismatch()),
            }
        }
    }

    /// Renews a reservation by its id, and returns the new lease. It is on its way at once.
    pub fn renew(
        &self,
        reservation_id: &str,
    ) -> impl Future<Output = Result<Duration, Error>> + use<> {
        let request =
            RenewRequest { reservation_id: reservation_id.into(), provider: None, expire: false };
        let answer = self.link.send(Kind::Renew(request));
        async move {
            match answer.await?.0 {
                Answer::Renew(response) => {
                    response.lease.and_then(|lease| lease.try_into().ok()).ok_or_else(mismatch)
                }
                _ => Err(mismatch()),
            }
        }
    }

    /// Ends a lease now. A later commit still corrects the charge.
    #[cfg(feature = "http")]
    pub(crate) fn expire(&self, reservation_id: String) {
        let request = RenewRequest { reservation_id, provider: None, expire: true };
        self.link.send_and_forget(Kind::Renew(request));
    }

    /// Checks that a coordinator accepts this client's token. All that was sent earlier has then
    /// reached it.
    pub async fn check(&self) -> Result<(), Error> {
        self.max_priority().await?;
        for link in self.link.list_team_links() {
            Self { link, ..*self }.max_priority().await?;
        }
        Ok(())
    }

    pub fn get_settlement_counts(&self) -> &SettlementCounts {
        &self.link.target.settlements
    }

    /// Like [`Client::check`], and returns the highest priority that the token may use.
    pub async fn max_priority(&self) -> Result<Priority, Error> {
        match self.verify().await {
            Err(Error::Unavailable(_)) if self.proceed_when_unavailable => Ok(Priority::High),
            result => {
                result.map(
                    |token| if token.may_only_read { Priority::Low } else { token.max_priority() },
                )
            }
        }
    }

    /// Whether [`Builder::proceed_when_unavailable`] was set.
    pub fn proceeds_when_unavailable(&self) -> bool {
        self.proceed_when_unavailable
    }

    /// Describes the token's caller and rights. It fails without a coordinator, even where calls would proceed.
    pub async fn verify(&self) -> Result<NoteResponse, Error> {
        self.note(NoteRequest::default()).await
    }

    /// Stores or fetches one of the notes that gateways share. It is on its way at once.
    pub fn note(
        &self,
        request: NoteRequest,
    ) -> impl Future<Output = Result<NoteResponse, Error>> + use<> {
        let answer = self.link.send(Kind::Note(request));
        async move {
            match answer.await?.0 {
                Answer::Note(response) => Ok(response),
                _ => Err(mismatch()),
            }
        }
    }

    /// The pools of one team or, given an empty name, of all that this client may see.
    pub async fn status(&self, team: &str) -> Result<GetStatusResponse, Error> {
        let request = GetStatusRequest { team: team.into() };
        self.link
            .target
            .unary(request, async |mut stub, request| stub.get_status(request).await)
            .await
    }

    /// Who used what, and when.
    pub async fn usage(&self, request: GetUsageRequest) -> Result<GetUsageResponse, Error> {
        self.link
            .target
            .unary(request, async |mut stub, request| stub.get_usage(request).await)
            .await
    }

    /// Slows or stops one caller on every coordinator. It needs an admin's token.
    pub async fn throttle(&self, request: ThrottleRequest) -> Result<ThrottleResponse, Error> {
        self.link
            .target
            .unary(request, async |mut stub, request| stub.throttle(request).await)
            .await
    }
}

/// The same for any process that repeats the request, and no longer than an id may be. There is none
/// after a few attempts, so a caller that reuses one id does not try all of its earlier calls.
fn attempt_id(id: &str, attempt: u32) -> Option<String> {
    const MAX_NAMED_ATTEMPTS: u32 = 8;
    Some(match attempt {
        0 => id.into(),
        MAX_NAMED_ATTEMPTS.. => return None,
        _ => derive_id(id, '~', attempt),
    })
}

/// An id that is too long for a suffix is hashed. One that is itself invalid is left for the coordinator to refuse.
pub(crate) fn derive_id(id: &str, separator: char, attempt: u32) -> String {
    const MAX_KEPT_BYTES: usize = 200;
    const MAX_ID_BYTES: usize = 256;
    match id.len() {
        1..=MAX_KEPT_BYTES => format!("{id}{separator}{attempt}"),
        length if length == 0 || length > MAX_ID_BYTES => id.into(),
        _ => format!(
            "{:x}{separator}{attempt}",
            BuildHasherDefault::<DefaultHasher>::new().hash_one(id)
        ),
    }
}

fn mismatch() -> Error {
    tonic::Status::internal("the coordinator's answer does not match the operation").into()
}
