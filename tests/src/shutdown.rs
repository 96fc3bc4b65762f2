//! SIGTERM while Redis is away.

use quotapool_client::{Request, Usage};

use crate::harness::*;

/// A coordinator that has acknowledged a commit of 4,500 tokens since `redis` was killed.
async fn start_with_unsaved_commit(redis: &mut RedisServer, drain: &str) -> Server {
    let server = Server::start_on(free_port(), "", &["--redis", &redis.url(), "--drain", drain]);
    redis.process.kill();
    let reservation = server.client().await.reserve(Request::new(WONDER, 4000, 500)).await.unwrap();
    reservation.commit(Usage { input_tokens: 4000, output_tokens: 500 }).await.unwrap();
    server
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stopping_coordinator_waits_for_redis_and_stores_its_commits() {
    let mut redis = RedisServer::start();
    let mut server = start_with_unsaved_commit(&mut redis, "10m").await;
    server.process.signal("TERM");
    server.process.wait_until("it waits", |process| process.log().contains("waiting for Redis"));
    assert!(std::net::TcpStream::connect(("127.0.0.1", server.port)).is_err(), "it still serves");
    let redis = RedisServer::start_on(redis.port, "", &[]);
    assert!(server.process.wait_for_exit().success(), "{}", server.process.log());
    let next = Server::start("", Some(&redis.url()));
    assert_eq!(next.pool().await.tokens_used, 4500);
    assert_eq!(wait_for_usage(&next.client().await, WONDER, 1).await, [4000, 0, 500]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_coordinator_whose_drain_ends_first_says_what_is_lost_and_fails() {
    let mut server = start_with_unsaved_commit(&mut RedisServer::start(), "1s").await;
    server.process.signal("TERM");
    assert!(!server.process.wait_for_exit().success());
    assert!(server.process.log().contains("1 calls with 4500 tokens"), "{}", server.process.log());
}
