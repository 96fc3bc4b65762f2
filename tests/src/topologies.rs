//! Credentials and certificates of Sentinel and Cluster. Their faults are tested in `faults`.

use quotapool_client::{Request, proto::StoreState};

use crate::harness::*;

async fn assert_redis_is_used(server: &Server) {
    let client = server.client().await;
    drop(client.reserve(Request::new(WONDER, 9, 9)).await.unwrap());
    let status = client.status("").await.unwrap();
    assert_eq!(status.teams[0].store(), StoreState::Connected, "{}", server.process.log());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sentinel_may_have_a_password_of_its_own() {
    let primary = RedisServer::start_on(free_port(), "requirepass of-redis", &[]);
    let config = format!(
        "requirepass of-sentinel\nsentinel monitor main 127.0.0.1 {} 1\nsentinel auth-pass main of-redis",
        primary.port
    );
    let sentinel = RedisServer::start_on(free_port(), &config, &["--sentinel"]);
    let url = format!("redis+sentinel://:of-redis@127.0.0.1:{}/main", sentinel.port);
    let mut command = quotapool();
    command.env("QUOTAPOOL_SENTINEL_PASSWORD", "of-sentinel");
    assert_redis_is_used(&Server::launch(command, free_port(), "", &["--redis", &url])).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tls_cluster_may_announce_an_ip_address_that_its_certificate_does_not_name() {
    let (pki, tls_port) = (Pki::for_host("localhost"), free_port());
    let [ca, cert, key] = pki.paths();
    let config = format!(
        "cluster-enabled yes\ncluster-port {}\ncluster-announce-ip 127.0.0.1\ntls-cluster yes\ntls-port {tls_port}\n\
         tls-cert-file {cert}\ntls-key-file {key}\ntls-ca-cert-file {ca}\ntls-auth-clients no",
        free_port()
    );
    let redis = RedisServer::start_on(free_port(), &config, &[]);
    redis.run::<()>("CLUSTER ADDSLOTSRANGE 0 16383");
    wait_until("the cluster is up", async || {
        redis.run::<String>("CLUSTER INFO").contains("cluster_state:ok").then_some(())
    })
    .await;
    let mut command = quotapool();
    command.env("SSL_CERT_FILE", ca);
    let url = format!("rediss+cluster://localhost:{tls_port}");
    assert_redis_is_used(&Server::launch(command, free_port(), "", &["--redis", &url])).await;
}
