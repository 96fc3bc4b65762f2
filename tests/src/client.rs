//! The Rust client and its guard.

use quotapool_client::{Code, DenialReason, Error, Request, Usage};
use quotapool_proto::{NoteRequest, ResponseNote};

use crate::harness::*;

fn million() -> Request {
    Request::new(WONDER, 999_000, 1000)
}

#[tokio::test]
async fn a_guard_commits_cancels_or_stays_charged() {
    let server = Server::start("", None);
    let client = server.client().await;
    let reserve = async || client.reserve(million()).await.unwrap();
    assert_eq!(
        reserve().await.commit(Usage { input_tokens: 70, output_tokens: 7 }).await.unwrap(),
        77
    );
    reserve().await.cancel().await.unwrap();
    drop(reserve().await);
    let pool = server.pool().await;
    assert_eq!((pool.requests_used, pool.tokens_used + pool.tokens_held), (2, 1_000_077));
}

#[tokio::test]
async fn a_guard_renews_its_lease_until_it_is_dropped() {
    let server = Server::start("[teams.default]\nlease = '2s'", None);
    let client = server.client().await;
    let kept = client.reserve(million()).await.unwrap();
    drop(client.reserve(million()).await.unwrap());
    let pool = wait_until("the dropped one expires", async || {
        Some(server.pool().await).filter(|pool| pool.expiries_total > 0)
    })
    .await;
    assert_eq!((pool.expiries_total, pool.in_flight), (1, 1));
    kept.cancel().await.unwrap();
}

#[tokio::test]
async fn a_restarted_worker_that_repeats_an_ended_request_is_metered_again() {
    let server = Server::start("", None);
    for id in ["job 7".to_owned(), "x".repeat(256)] {
        let reserve = async || {
            server
                .client()
                .await
                .reserve(Request::new(WONDER, 70, 7).request_id(&id))
                .await
                .unwrap()
        };
        for _ in 0..2 {
            reserve().await.commit(Usage { input_tokens: 70, output_tokens: 7 }).await.unwrap();
        }
        assert_eq!(reserve().await.id(), reserve().await.id(), "an open one is still shared");
    }
    let pool = server.pool().await;
    assert_eq!((pool.requests_used, pool.in_flight), (6, 2));
}

#[tokio::test]
async fn a_caller_that_reuses_one_id_is_metered_for_each_call() {
    let server = Server::start("", None);
    let client = server.client().await;
    for _ in 0..100 {
        let reservation = client.reserve(Request::new(WONDER, 70, 7).request_id("same")).await;
        reservation.unwrap().commit(Usage { input_tokens: 70, output_tokens: 7 }).await.unwrap();
    }
    assert_eq!(server.pool().await.requests_used, 100);
}

#[tokio::test]
async fn denials_and_rejections_are_different_errors() {
    let server = Server::start("", None);
    let client = server.client().await;
    for _ in 0..3 {
        drop(client.reserve(million()).await.unwrap());
    }
    let full = client.reserve(million().max_wait(secs(0))).await.unwrap_err();
    assert!(
        matches!(full, Error::Denied { reason: DenialReason::Tokens, retry_after, .. } if retry_after > secs(1))
    );
    let never = client.reserve(Request::new(WONDER, 5_000_000, 0)).await.unwrap_err();
    assert!(matches!(never, Error::Rejected { code: Code::InvalidArgument, .. }), "{never}");
}

#[tokio::test]
async fn a_dropped_wait_leaves_the_queue_and_a_refund_wakes_the_next() {
    let redis = RedisServer::start();
    let servers = [(); 2].map(|()| Server::start("", Some(&redis.url())));
    let (first, second) = (servers[0].client().await, servers[1].client().await);
    let mut held = Vec::new();
    for _ in 0..3 {
        held.push(first.reserve(million()).await.unwrap());
    }
    let queue_has = async |count| {
        wait_until("the queue settles", async || {
            (servers[0].pool().await.waiters() == count).then_some(())
        })
        .await
    };
    let wait = || {
        let client = second.clone();
        tokio::spawn(async move { client.reserve(million()).await })
    };
    let impatient = wait();
    queue_has(1).await;
    let patient = wait();
    queue_has(2).await;
    impatient.abort();
    queue_has(1).await;

    held.pop().unwrap().cancel().await.unwrap();
    let _granted = patient.await.unwrap().unwrap();
    assert_eq!(servers[0].pool().await.in_flight, 3);
}

#[test]
fn the_client_pulls_in_no_redis_lua_or_server_code() {
    let mut tree = std::process::Command::new(env!("CARGO"));
    tree.args([
        "tree",
        "--locked",
        "--package",
        "quotapool-client",
        "--all-features",
        "--edges",
        "normal",
    ]);
    let tree = output_of(&mut tree);
    assert!(tree.contains("tonic"));
    for unwanted in ["redis", "mlua", "quotapool-server"] {
        assert!(!tree.contains(unwanted), "{unwanted} is in:\n{tree}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_note_is_found_by_a_read_that_was_sent_before_the_write_was_answered() {
    let redis = RedisServer::start();
    for redis_url in [None, Some(redis.url())] {
        let server = Server::start("", redis_url.as_deref());
        let client = server.client().await;
        for context_tokens in 1..200 {
            let note = ResponseNote { context_tokens, ..Default::default() };
            let read = NoteRequest { response_id: "resp_1".into(), ..Default::default() };
            drop(client.note(NoteRequest { note: Some(note.clone()), ..read.clone() }));
            assert_eq!(client.note(read).await.unwrap().note, Some(note));
        }
    }
}
