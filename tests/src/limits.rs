//! The stated limits, each with its refusal.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use futures_util::{StreamExt, stream};
use quotapool_proto::{DenialReason, Operation, ReserveRequest, SessionRequest, operation::Kind};
use tonic::Code;

use crate::harness::*;

fn reserves(count: u64, request: ReserveRequest) -> SessionRequest {
    let operation =
        |tag| Operation { tag, kind: Some(Kind::Reserve(request.clone())), ..Default::default() };
    SessionRequest { operations: (0..count).map(operation).collect() }
}

#[tokio::test]
async fn an_oversized_message_or_batch_is_refused() {
    let server = Server::start("", None);
    let mut stub = server.stub().await;
    let refusal = stub.reserve(ask(200).by(&"x".repeat(1 << 20))).await.unwrap_err();
    assert!(
        refusal.code() == Code::OutOfRange && refusal.message().contains("1048576"),
        "{refusal}"
    );
    let mut session =
        stub.session(stream::iter([reserves(1025, ask(200))])).await.unwrap().into_inner();
    assert!(session.message().await.unwrap_err().message().contains("at most 1024 operations"));
    assert_eq!(server.pool().await.grants_total, 0);
}

#[tokio::test]
async fn a_client_that_stops_reading_stops_being_read() {
    let server = Server::start("", None);
    let sent = Arc::new(AtomicU64::new(0));
    let counter = sent.clone();
    let endless = stream::repeat(reserves(1000, ask(200).on("unheard-of")))
        .inspect(move |_| _ = counter.fetch_add(1, Ordering::Relaxed));
    let _unread = server.stub().await.session(endless).await.unwrap();
    let stalled = wait_until("the sender stalls", async || {
        let before = sent.load(Ordering::Relaxed);
        tokio::time::sleep(secs(1)).await;
        Some(before).filter(|&before| before == sent.load(Ordering::Relaxed))
    });
    assert!(stalled.await < 200);
    assert_eq!(server.pool().await.grants_total, 0, "others are still served");
}

#[test]
fn caller_names_and_one_callers_waiters_are_bounded() {
    let mut rig =
        Rig::new(Store::embedded(), &format!("[teams.default.models.'{WONDER}']\nrequests = 4096"));
    let labels: Vec<_> =
        (0..4096).map(|caller| rig.begin(ask(200).by(&caller.to_string()))).collect();
    labels.into_iter().for_each(|label| drop(rig.outcome(label).granted()));
    assert!(
        rig.reserve(ask(200).by("one more"))
            .failed(Code::ResourceExhausted)
            .contains("4096 callers")
    );

    let patient = || ReserveRequest { max_wait: None, ..ask(200).by("7") };
    (0..20_000).for_each(|_| _ = rig.begin(patient()));
    assert_eq!(rig.reserve(patient()).denied().reason(), DenialReason::QueueFull);
}
