//! Usage: `limitador-peer ADDRESS REDIS_URL`.

use limitador::{
    AsyncRateLimiter,
    limit::{Context, Limit, Namespace},
    storage::redis::AsyncRedisStorage,
};
use quotapool_proto::{
    CancelRequest, CancelResponse, CommitRequest, CommitResponse, GetStatusRequest,
    GetStatusResponse, GetUsageRequest, GetUsageResponse, Grant, RenewRequest, RenewResponse,
    ReserveRequest, ReserveResponse, SessionRequest, SessionResponse, ThrottleRequest,
    ThrottleResponse,
    quota_server::{Quota, QuotaServer},
    reserve_response::Outcome,
};
use tonic::{Request, Response, Result, Status, Streaming, transport::Server};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A pool limits both requests and tokens. Limitador takes one amount a call, so each has a namespace.
struct Peer {
    limiter: AsyncRateLimiter,
    requests: Namespace,
    tokens: Namespace,
}

impl Peer {
    async fn hold(&self, unit: &Namespace, amount: u64) -> Result<String> {
        let reserved = self.limiter.reserve(unit, &Context::default(), amount, None).await;
        let id = reserved.map_err(failure)?.reservation_id.ok_or_else(|| failure("limited"))?;
        Ok(id.as_str().into())
    }

    async fn settle(&self, unit: &Namespace, id: &str, amount: u64) -> Result<()> {
        let (context, id) = (Context::default(), id.to_owned().into());
        self.limiter
            .commit_reservation(unit, &context, Some(&id), amount)
            .await
            .map(drop)
            .map_err(failure)
    }
}

fn failure(error: impl ToString) -> Status {
    Status::internal(error.to_string())
}

fn unsupported<T>() -> Result<T> {
    Err(Status::unimplemented("the benchmark only reserves and commits"))
}

#[tonic::async_trait]
impl Quota for Peer {
    type SessionStream = Streaming<SessionResponse>;

    async fn reserve(&self, request: Request<ReserveRequest>) -> Result<Response<ReserveResponse>> {
        let tokens = request.get_ref().input_tokens + request.get_ref().max_output_tokens;
        let (for_requests, for_tokens) =
            tokio::try_join!(self.hold(&self.requests, 1), self.hold(&self.tokens, tokens))?;
        let grant =
            Grant { reservation_id: format!("{for_requests} {for_tokens}"), ..Grant::default() };
        Ok(ReserveResponse { outcome: Some(Outcome::Grant(grant)) }.into())
    }

    async fn commit(&self, request: Request<CommitRequest>) -> Result<Response<CommitResponse>> {
        let CommitRequest { reservation_id, usage, .. } = request.into_inner();
        let charged_tokens = usage.map_or(0, |usage| usage.input_tokens + usage.output_tokens);
        let (for_requests, for_tokens) = reservation_id.split_once(' ').unwrap_or_default();
        tokio::try_join!(
            self.settle(&self.requests, for_requests, 1),
            self.settle(&self.tokens, for_tokens, charged_tokens)
        )?;
        Ok(CommitResponse { charged_tokens }.into())
    }

    async fn cancel(&self, _: Request<CancelRequest>) -> Result<Response<CancelResponse>> {
        unsupported()
    }

    async fn renew(&self, _: Request<RenewRequest>) -> Result<Response<RenewResponse>> {
        unsupported()
    }

    async fn get_status(
        &self,
        _: Request<GetStatusRequest>,
    ) -> Result<Response<GetStatusResponse>> {
        unsupported()
    }

    async fn get_usage(&self, _: Request<GetUsageRequest>) -> Result<Response<GetUsageResponse>> {
        unsupported()
    }

    async fn throttle(&self, _: Request<ThrottleRequest>) -> Result<Response<ThrottleResponse>> {
        unsupported()
    }

    async fn session(
        &self,
        _: Request<Streaming<SessionRequest>>,
    ) -> Result<Response<Self::SessionStream>> {
        unsupported()
    }
}

#[tokio::main]
async fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let [address, redis_url] = <[String; 2]>::try_from(Vec::from_iter(std::env::args().skip(1)))
        .map_err(|_| "give an address and a Redis URL")?;
    let storage = AsyncRedisStorage::new(&redis_url).await?;
    let limiter = AsyncRateLimiter::new_with_storage(Box::new(storage));
    for unit in ["requests", "tokens"] {
        limiter.add_limit(Limit::new(unit, 1_000_000_000_000, 60, [], []));
    }
    let service =
        QuotaServer::new(Peer { limiter, requests: "requests".into(), tokens: "tokens".into() });
    Ok(Server::builder().serve(address.parse()?, service).await?)
}
