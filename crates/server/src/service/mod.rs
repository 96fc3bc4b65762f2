//! The gRPC service.

mod session;

use std::{convert::Infallible, time::Duration};

use futures_util::{
    TryStreamExt,
    stream::{self, BoxStream},
};
use quotapool_proto::{
    CancelRequest, CancelResponse, CommitRequest, CommitResponse, Failure, GetStatusRequest,
    GetStatusResponse, GetUsageRequest, GetUsageResponse, RenewRequest, RenewResponse,
    ReserveRequest, ReserveResponse, SessionRequest, SessionResponse, ThrottleRequest,
    ThrottleResponse, operation_result::Kind, quota_server, reserve_response,
};
use tokio::{io::DuplexStream, net::TcpListener, sync::Semaphore};
use tokio_util::sync::CancellationToken;
use tonic::{
    Request, Response, Status, Streaming,
    metadata::MetadataMap,
    transport::{Server, ServerTlsConfig, server::TcpIncoming},
};
use tracing::{Span, field::Empty, info_span};

use self::session::Session;
use crate::{Coordinator, Error, Outcome, RequestValidator, StatusScope, connection::TimedStream};

const MAX_MESSAGE_BYTES: usize = 1 << 20;
const PIPE_BYTES: usize = 256 << 10;
const MAX_SESSIONS: usize = 10_000;
/// Each waiting unary Reserve is a stream.
const MAX_STREAMS_PER_CONNECTION: u32 = 32_768;
/// Finds callers that vanished without closing their connection, so that they leave the queue.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);
/// How long connections get to close once their requests have been answered.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// A denial is sent this far ahead of the call's deadline, so that it arrives.
const MAX_DEADLINE_MARGIN: Duration = Duration::from_millis(100);

struct Service {
    coordinator: Coordinator,
    sessions: std::sync::Arc<Semaphore>,
    stopped: CancellationToken,
}

impl Coordinator {
    fn quota_service(&self, stopped: CancellationToken) -> quota_server::QuotaServer<Service> {
        let sessions = Semaphore::new(MAX_SESSIONS).into();
        quota_server::QuotaServer::new(Service { coordinator: self.clone(), sessions, stopped })
            .max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    /// Opens a gRPC connection for a client in this process, which needs no port and no TLS.
    pub fn connect_in_process(&self) -> DuplexStream {
        let (ours, theirs) = tokio::io::duplex(PIPE_BYTES);
        let server = Server::builder().add_service(self.quota_service(CancellationToken::new()));
        tokio::spawn(server.serve_with_incoming(stream::iter([Ok::<_, Infallible>(ours)])));
        theirs
    }

    /// Serves gRPC until `shutdown`, then stops the coordinator and closes within a few seconds.
    pub async fn serve_grpc(
        &self,
        listener: TcpListener,
        tls: Option<ServerTlsConfig>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), tonic::transport::Error> {
        let stopped = CancellationToken::new();
        let (reporter, health) = tonic_health::server::health_reporter();
        reporter.set_serving::<quota_server::QuotaServer<Service>>().await;
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(quotapool_proto::FILE_DESCRIPTOR_SET)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let server = match tls {
            Some(tls) => Server::builder().tls_config(tls)?,
            None => Server::builder(),
        };
        let serving = server
            .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
            .http2_keepalive_interval(Some(KEEPALIVE_INTERVAL))
            .add_service(self.quota_service(stopped.clone()))
            .add_service(health)
            .add_service(reflection().build_v1().expect("the bundled descriptors are valid"))
            .add_service(reflection().build_v1alpha().expect("the bundled descriptors are valid"))
            .serve_with_incoming_shutdown(
                TcpIncoming::from(listener)
                    .with_nodelay(Some(true))
                    .map_ok(TimedStream::with_idle_timeout),
                stopped.cancelled(),
            );
        let draining = async {
            shutdown.await;
            reporter.set_not_serving::<quota_server::QuotaServer<Service>>().await;
            self.close_teams().await;
            stopped.cancel();
            tokio::time::sleep(CLOSE_TIMEOUT).await;
        };
        tokio::select! {
            result = serving => result,
            () = draining => Ok(()),
        }
    }
}

/// A span for an operation whose caller is recording a trace.
fn span_for(traceparent: &str) -> Option<Box<Span>> {
    (!traceparent.is_empty()).then(|| {
        let span =
            info_span!("coordinator", team = Empty, model = Empty, caller = Empty, outcome = Empty);
        quotapool_proto::trace::continue_from(&span, traceparent);
        span.into()
    })
}

fn bearer_token(metadata: &MetadataMap) -> Option<&str> {
    let (scheme, token) = metadata.get("authorization")?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
}

/// How long a call may wait, going by its `grpc-timeout`.
fn deadline(metadata: &MetadataMap) -> Option<Duration> {
    let timeout = metadata.get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = timeout.split_at_checked(timeout.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        _ => Duration::from_nanos(1),
    };
    let timeout = unit.checked_mul(count.parse().ok()?)?;
    Some(timeout - MAX_DEADLINE_MARGIN.min(timeout / 5))
}

fn to_status(error: Error) -> Status {
    Status::new(error.kind.to_code().into(), error.message)
}

fn to_result(outcome: Outcome) -> Kind {
    let reserve = |outcome| Kind::Reserve(ReserveResponse { outcome: Some(outcome) });
    match outcome {
        Outcome::Granted(grant) => reserve(reserve_response::Outcome::Grant(grant)),
        Outcome::Denied(denial) => reserve(reserve_response::Outcome::Denial(denial)),
        Outcome::Committed { charged_tokens } => Kind::Commit(CommitResponse { charged_tokens }),
        Outcome::Cancelled => Kind::Cancel(CancelResponse {}),
        Outcome::Renewed { lease } => Kind::Renew(RenewResponse { lease: lease.try_into().ok() }),
        Outcome::Noted(response) => Kind::Note(response),
        Outcome::Status(_) | Outcome::Throttled { .. } => {
            unreachable!("a session carries neither")
        }
        Outcome::Failed(error) => {
            Kind::Failure(Failure { code: error.kind.to_code(), message: error.message })
        }
    }
}

/// Runs a checked request, and takes the response of its own kind out of the result.
macro_rules! respond {
    ($service:expr, $kind:ident, $request:ident, $check:expr) => {{
        let traceparent =
            $request.metadata().get("traceparent").and_then(|value| value.to_str().ok());
        let (span, validator) =
            (span_for(traceparent.unwrap_or_default()), $service.validator(&$request)?);
        let request = $check(&validator, $request.into_inner()).map_err(to_status)?;
        match to_result($service.coordinator.run(request, span).await) {
            Kind::$kind(response) => Ok(Response::new(response)),
            Kind::Failure(failure) => Err(Status::new(failure.code.into(), failure.message)),
            other => unreachable!("{other:?} answers another operation"),
        }
    }};
}

impl Service {
    fn validator<T>(&self, request: &Request<T>) -> Result<RequestValidator, Status> {
        if request.metadata().contains_key("origin") {
            return Err(Status::permission_denied("web pages may not call this service"));
        }
        self.coordinator
            .authenticate_even_retired(bearer_token(request.metadata()))
            .map_err(to_status)
    }
}

#[tonic::async_trait]
impl quota_server::Quota for Service {
    type SessionStream = BoxStream<'static, Result<SessionResponse, Status>>;

    async fn reserve(
        &self,
        request: Request<ReserveRequest>,
    ) -> Result<Response<ReserveResponse>, Status> {
        let deadline = deadline(request.metadata());
        respond!(self, Reserve, request, |validator, request| RequestValidator::validate_reserve(
            validator, request, deadline
        ))
    }

    async fn commit(
        &self,
        request: Request<CommitRequest>,
    ) -> Result<Response<CommitResponse>, Status> {
        respond!(self, Commit, request, RequestValidator::validate_commit)
    }

    async fn cancel(
        &self,
        request: Request<CancelRequest>,
    ) -> Result<Response<CancelResponse>, Status> {
        respond!(self, Cancel, request, RequestValidator::validate_cancel)
    }

    async fn renew(
        &self,
        request: Request<RenewRequest>,
    ) -> Result<Response<RenewResponse>, Status> {
        respond!(self, Renew, request, RequestValidator::validate_renew)
    }

    async fn get_status(
        &self,
        request: Request<GetStatusRequest>,
    ) -> Result<Response<GetStatusResponse>, Status> {
        let teams = self
            .validator(&request)?
            .list_visible_teams(&request.get_ref().team)
            .map_err(to_status)?;
        Ok(self.coordinator.status(&teams, StatusScope::All).await.map_err(to_status)?.into())
    }

    async fn get_usage(
        &self,
        request: Request<GetUsageRequest>,
    ) -> Result<Response<GetUsageResponse>, Status> {
        Ok(self
            .coordinator
            .usage(&self.validator(&request)?, request.into_inner())
            .await
            .map_err(to_status)?
            .into())
    }

    async fn throttle(
        &self,
        request: Request<ThrottleRequest>,
    ) -> Result<Response<ThrottleResponse>, Status> {
        Ok(self
            .coordinator
            .throttle(&self.validator(&request)?, request.into_inner())
            .await
            .map_err(to_status)?
            .into())
    }

    async fn session(
        &self,
        request: Request<Streaming<SessionRequest>>,
    ) -> Result<Response<Self::SessionStream>, Status> {
        self.validator(&request)?;
        let permit = self.sessions.clone().try_acquire_owned().map_err(|_| {
            Status::resource_exhausted(format!(
                "this coordinator already has {MAX_SESSIONS} sessions"
            ))
        })?;
        let token = bearer_token(request.metadata()).map(Into::into);
        let session = Session::new(
            self.coordinator.clone(),
            token,
            request.into_inner(),
            self.stopped.clone(),
            permit,
        );
        Ok(Response::new(session.into_stream()))
    }
}
