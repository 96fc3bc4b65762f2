//! Dials coordinators. tonic's balancer keeps choosing dead endpoints, so each is dialled on its own.

use std::{convert::Infallible, future::ready, sync::Arc, time::Duration};

use hyper_util::rt::TokioIo;
use prost::bytes::Bytes;
use quotapool_proto::{SessionResponse, quota_client::QuotaClient};
use tokio::{io::DuplexStream, sync::mpsc, time::timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{
    Code, Status, Streaming,
    client::Grpc,
    codegen::http::uri::PathAndQuery,
    metadata::AsciiMetadataValue,
    transport::{Channel, Endpoint},
};
use tonic_prost::ProstCodec;

use crate::{Error, SettlementCounts, renewals::RenewalQueue};

const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
const REPORT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPORT_BYTES: usize = 256 << 20;

/// Where the coordinators are, and how to get in.
pub(crate) struct Target {
    pub endpoints: Vec<Endpoint>,
    pub authorization: Option<AsciiMetadataValue>,
    pub pipe: Option<Pipe>,
    pub unavailable_after: Duration,
    pub settlements: Arc<SettlementCounts>,
    pub renewals: Arc<RenewalQueue>,
}

/// A `SessionRequest` whose operations are encoded already, so that keeping one for a resend copies nothing.
#[derive(prost::Message)]
pub(crate) struct SessionRequest {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    pub operations: Vec<Bytes>,
}

pub(crate) type Pipe = Arc<dyn Fn() -> DuplexStream + Send + Sync>;
pub(crate) type Session = (mpsc::UnboundedSender<SessionRequest>, Streaming<SessionResponse>);

impl Target {
    /// Checks that some coordinator accepts a session.
    pub async fn ping(&self) -> Result<(), Error> {
        self.first_to_answer(|endpoint| self.open(endpoint)).await.map(drop)
    }

    /// Makes a call that is no part of the session.
    pub async fn unary<Q: Clone, A, F: Future<Output = tonic::Result<tonic::Response<A>>>>(
        &self,
        request: Q,
        call: impl Fn(QuotaClient<Channel>, tonic::Request<Q>) -> F,
    ) -> Result<A, Error> {
        self.first_to_answer(|endpoint| async {
            let stub = QuotaClient::new(self.dial(endpoint).await?)
                .max_decoding_message_size(MAX_REPORT_BYTES);
            Ok(within(REPORT_TIMEOUT, call(stub, self.authorize(request.clone())))
                .await?
                .into_inner())
        })
        .await
    }

    async fn first_to_answer<'a, T, F: Future<Output = Result<T, Status>>>(
        &'a self,
        call: impl Fn(&'a Endpoint) -> F,
    ) -> Result<T, Error> {
        let mut causes = Vec::new();
        for endpoint in &self.endpoints {
            match call(endpoint).await {
                Err(status) if !is_final(&status) => causes.push(cause(endpoint, &status)),
                result => return Ok(result?),
            }
        }
        Err(Error::Unavailable(causes.join("; ")))
    }

    pub async fn open(&self, endpoint: &Endpoint) -> Result<Session, Status> {
        let (sender, requests) = mpsc::unbounded_channel();
        let request = self.authorize(UnboundedReceiverStream::new(requests));
        let opening = async {
            let mut stub = Grpc::new(self.dial(endpoint).await?);
            stub.ready().await.map_err(|error| Status::unavailable(root_cause(&error)))?;
            let path = PathAndQuery::from_static("/quotapool.v1.Quota/Session");
            stub.streaming(request, path, ProstCodec::default()).await
        };
        Ok((sender, within(CONNECT_TIMEOUT, opening).await?.into_inner()))
    }

    async fn dial(&self, endpoint: &Endpoint) -> Result<Channel, Status> {
        let connecting = async {
            let channel = match self.pipe.clone() {
                Some(pipe) => {
                    let connect = move |_| ready(Ok::<_, Infallible>(TokioIo::new(pipe())));
                    endpoint.connect_with_connector(tower::service_fn(connect)).await
                }
                None => endpoint.connect().await,
            };
            channel.map_err(|error| Status::unavailable(root_cause(&error)))
        };
        within(CONNECT_TIMEOUT, connecting).await
    }

    fn authorize<T>(&self, message: T) -> tonic::Request<T> {
        let mut request = tonic::Request::new(message);
        if let Some(authorization) = &self.authorization {
            request.metadata_mut().insert("authorization", authorization.clone());
        }
        request
    }
}

async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, Status>>,
) -> Result<T, Status> {
    timeout(limit, call)
        .await
        .unwrap_or_else(|_| Err(Status::unavailable(format!("no answer within {limit:?}"))))
}

/// Whether another coordinator would say the same.
pub(crate) fn is_final(status: &Status) -> bool {
    use Code::{InvalidArgument, NotFound, OutOfRange, PermissionDenied, Unauthenticated};
    matches!(
        status.code(),
        InvalidArgument | NotFound | OutOfRange | PermissionDenied | Unauthenticated
    )
}

pub(crate) fn cause(endpoint: &Endpoint, status: &Status) -> String {
    format!("{}: {}", endpoint.uri(), status.message())
}

pub(crate) fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
