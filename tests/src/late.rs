//! A client that only reserves and commits, however long its calls take.

use std::{collections::BTreeMap, time::Duration};

use quotapool_coordinator::Outcome;
use quotapool_mock::{Books, Call, Settings};
use quotapool_proto::{CommitRequest, ProviderResponse, ReserveRequest};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tonic::Code;

use crate::harness::*;

fn leased(seconds: u32) -> ReserveRequest {
    ReserveRequest { lease: secs(seconds).try_into().ok(), ..ask(1000) }
}

on_both_stores! {
    fn a_commit_long_after_its_lease_is_charged_once(store) {
        let mut rig = Rig::new(store, "");
        let id = rig.grant(ask(1000));
        rig.advance(3600);
        assert_eq!(rig.usage(), (0, 0));
        for _ in 0..2 {
            assert_eq!(rig.commit(used(&id, 1200, 5000)).charged(), 6200);
            assert_eq!((rig.usage(), rig.pool().tokens_total), ((0, 6200), 6200));
        }
        rig.advance(62);
        rig.commit(used(&id, 1200, 5000)).failed(Code::NotFound);
        assert_eq!(rig.usage(), (0, 0));
    }

    fn an_expired_reservation_is_forgotten_after_an_hour(store) {
        let mut rig = Rig::new(store, "");
        let id = rig.grant(ask(1000));
        rig.advance(3700);
        assert!(rig.commit(used(&id, 900, 1)).failed(Code::NotFound).contains("an hour after it expires"));
    }

    fn a_lease_that_was_asked_for_holds_without_renewal_and_is_renewed_whole(store) {
        let mut rig = Rig::new(store, "");
        let grant = rig.reserve(leased(300)).granted();
        assert_eq!(grant.lease, secs(300).try_into().ok());
        rig.advance(299);
        assert!(matches!(rig.renew(&grant.reservation_id), Outcome::Renewed { lease } if lease == secs(300)));
        rig.advance(299);
        assert_eq!((rig.pool().in_flight, rig.pool().expiries_total), (1, 0));
        rig.advance(2);
        assert_eq!((rig.pool().in_flight, rig.pool().expiries_total), (0, 1));
    }
}

#[test]
fn a_lease_of_zero_is_the_teams_and_a_huge_one_is_an_hour() {
    let mut rig = rig("");
    for (asked, given) in [(0, 30), (5, 5), (u32::MAX, 3600)] {
        let lease = rig.reserve(leased(asked)).granted().lease.unwrap();
        assert_eq!(Duration::try_from(lease).unwrap(), secs(given));
    }
    let negative = Some(prost_types::Duration { seconds: -1, nanos: 0 });
    let message =
        rig.reserve(ReserveRequest { lease: negative, ..ask(1000) }).failed(Code::InvalidArgument);
    assert_eq!(message, "lease may not be negative");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_waiters_own_lease_survives_another_leader_and_a_flush_of_redis() {
    let (redis, config) = (RedisServer::start(), one_request("1s"));
    let servers = [(); 2].map(|()| Server::start(&config, Some(&redis.url())));
    let mut stub = servers[1].stub().await;
    for _ in 0..2 {
        stub.reserve(leased(60).waiting(20)).await.unwrap();
    }
    redis.run::<()>("FLUSHALL");
    servers[0].pool_when(|pool| pool.in_flight == 2).await;
    tokio::time::sleep(secs(3)).await;
    let pool = servers[0].pool().await;
    assert_eq!((pool.in_flight, pool.expiries_total), (2, 0));
}

/// Forty agents fill a pool for half an hour, and each sends its call up to five seconds after its grant.
#[test]
fn calls_that_are_sent_late_still_fill_the_pool_and_are_seldom_refused() {
    const AGENTS: usize = 40;
    let (mut rig, mut rng) = (Rig::new(Store::embedded(), ""), StdRng::seed_from_u64(1));
    let (mut provider, mut unsent) =
        (Books::new(&Settings::counting_on_arrival()), BTreeMap::new());
    let (mut waiting, end) = (Vec::new(), rig.now() + secs(1800));
    while rig.now() < end {
        while waiting.len() + unsent.len() < AGENTS {
            let input_tokens = rng.random_range(20_000..200_000);
            waiting.push((
                rig.begin(ReserveRequest { max_wait: None, ..sized(input_tokens, 100) }),
                input_tokens,
            ));
        }
        rig.advance(0.1);
        for (label, input_tokens) in
            Vec::from_iter(waiting.extract_if(.., |(label, _)| rig.outcomes.contains_key(label)))
        {
            let send_at = rig.now() + secs(rng.random_range(0.0..5.0));
            unsent.insert(send_at, (rig.outcome(label).granted().reservation_id, input_tokens));
        }
        while let Some(first) = unsent.first_entry().filter(|first| *first.key() <= rig.now()) {
            let (id, input_tokens) = first.remove();
            let call = Call {
                model: WONDER,
                input_tokens,
                max_output_tokens: Some(100),
                ..Call::default()
            };
            let commit =
                provider.arrive(rig.now(), call).map_or(answered(&id, 429, &[]), |ticket| {
                    let headers = ticket.headers.into_iter().flat_map(|headers| headers.to_pairs());
                    let response = ProviderResponse::new(200u16, headers);
                    provider.finish(rig.now(), ticket, 100);
                    CommitRequest { provider: Some(response), ..used(&id, input_tokens, 100) }
                });
            rig.commit(commit).charged();
        }
    }
    let theirs = provider.statement(rig.now()).models[WONDER];
    assert!(rig.pool().learned.iter().any(|line| line.contains("long after their grants")));
    assert!(
        theirs.tokens > 30 * 4_000_000 * 85 / 100 && theirs.refused * 100 <= theirs.accepted,
        "{theirs:?}"
    );
}
