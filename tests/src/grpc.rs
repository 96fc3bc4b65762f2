//! The gRPC API, through generated stubs and real processes.

use futures_util::{StreamExt, future::join_all};
use quotapool_proto::{reserve_response::Outcome, *};
use tonic::Code;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest,
};

use crate::harness::*;

pub fn grant_of(response: tonic::Response<ReserveResponse>) -> Option<Grant> {
    match response.into_inner().outcome.unwrap() {
        Outcome::Grant(grant) => Some(grant),
        Outcome::Denial(_) => None,
    }
}

#[tokio::test]
async fn two_hundred_reserves_of_300k_on_three_coordinators_grant_thirteen() {
    let redis = RedisServer::start();
    let servers = [(); 3].map(|()| Server::start("", Some(&redis.url())));
    let stubs = join_all(servers.iter().map(Server::stub)).await;
    let request = ReserveRequest { input_tokens: 267_232, max_output_tokens: 32_768, ..ask(100) };
    let reserves = stubs
        .iter()
        .cycle()
        .take(200)
        .map(async |stub| stub.clone().reserve(request.clone()).await);
    let grants =
        join_all(reserves).await.into_iter().filter_map(|response| grant_of(response.unwrap()));
    assert_eq!(grants.count(), 13);
}

#[tokio::test]
async fn a_reservation_is_renewed_and_settled_at_other_coordinators() {
    let redis = RedisServer::start();
    let servers = [(); 2].map(|()| Server::start("", Some(&redis.url())));
    let (mut first, mut second) = (servers[0].stub().await, servers[1].stub().await);
    let grant = grant_of(first.reserve(ask(5000).by("checkout")).await.unwrap()).unwrap();
    assert_eq!((grant.model.as_str(), grant.lease.unwrap().seconds), (WONDER, 30));
    let reservation_id = grant.reservation_id;

    let renewed = second
        .renew(RenewRequest {
            reservation_id: reservation_id.clone(),
            provider: None,
            expire: false,
        })
        .await;
    assert_eq!(renewed.unwrap().into_inner().lease.unwrap().seconds, 30);
    assert_eq!(
        second.commit(used(&reservation_id, 4000, 50)).await.unwrap().into_inner().charged_tokens,
        4050
    );
    assert_eq!(
        first.cancel(CancelRequest { reservation_id }).await.unwrap_err().code(),
        Code::FailedPrecondition
    );

    let pool = servers[0].pool().await;
    assert_eq!(
        (pool.requests_used, pool.tokens_used, pool.request_limit, pool.token_limit),
        (1, 4050, 3000, 4_000_000)
    );
    assert_eq!((pool.callers[0].caller.as_str(), pool.callers[0].tokens_used), ("checkout", 4050));
}

#[tokio::test]
async fn a_wait_without_max_wait_is_denied_within_the_calls_deadline() {
    let server = Server::start("", None);
    let mut stub = server.stub().await;
    for _ in 0..3 {
        grant_of(stub.reserve(ask(1_000_000)).await.unwrap()).unwrap();
    }
    let mut request = tonic::Request::new(ReserveRequest { max_wait: None, ..ask(1_000_000) });
    request.set_timeout(secs(1));
    match stub.reserve(request).await {
        Ok(response) => assert_eq!(grant_of(response), None),
        // On a busy machine the deadline can beat the denial.
        Err(status) => assert_eq!(status.code(), Code::Cancelled),
    }
    wait_until("the queue is empty", async || (server.pool().await.waiters() == 0).then_some(()))
        .await;
    assert!(server.process.log().contains("one process only"));
}

#[tokio::test]
async fn health_and_reflection_are_served() {
    let server = Server::start("", None);
    let channel =
        tonic::transport::Endpoint::new(server.url.clone()).unwrap().connect().await.unwrap();
    for service in ["", "quotapool.v1.Quota"] {
        let health = HealthClient::new(channel.clone())
            .check(HealthCheckRequest { service: service.into() })
            .await;
        assert_eq!(health.unwrap().into_inner().status(), ServingStatus::Serving);
    }
    let message_request = Some(MessageRequest::FileContainingSymbol("quotapool.v1.Quota".into()));
    let requests =
        tokio_stream::once(ServerReflectionRequest { host: String::new(), message_request });
    let mut answers = ServerReflectionClient::new(channel)
        .server_reflection_info(requests)
        .await
        .unwrap()
        .into_inner();
    assert!(
        format!("{:?}", answers.next().await.unwrap().unwrap()).contains("FileDescriptorResponse")
    );
}
