//! What an operator sees: status, metrics, logs and traces.

use std::sync::{Arc, Mutex};

use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    trace::v1::Span,
};
use quotapool_client::{Priority, Request};
use quotapool_mock::{RunningMock, Settings, test_headers::SCENARIO};
use serde_json::{Value, json};
use tonic::transport::{Identity, ServerTlsConfig, server::TcpIncoming};

use crate::harness::*;

pub const HOSTILE: &str = r#"<img src=x onerror="document.title='owned'">\"#;

/// Fills the pool as [`HOSTILE`], and leaves one high-priority call waiting.
pub async fn crowd(server: &Server) {
    let (client, million) = (server.client().await, Request::new(WONDER, 999_000, 1000));
    for _ in 0..3 {
        drop(client.reserve(million.clone().caller(HOSTILE)).await.unwrap());
    }
    tokio::spawn(async move {
        client.reserve(million.caller("checkout").priority(Priority::High)).await
    });
    server.pool_when(|pool| pool.waiters() == 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_demo_keeps_a_dashboard_open_under_load() {
    let (port, mut command) = (free_port(), quotapool());
    command.args(["demo", "--dashboard", &format!("127.0.0.1:{port}")]);
    let mut demo = Process::start(&mut command, tempfile::tempdir().unwrap(), port);
    let page = async || {
        http().get(format!("http://127.0.0.1:{port}")).send().await.ok()?.text().await.ok()
    };
    wait_until("agents show", async || page().await.filter(|page| page.contains("coding-agents")))
        .await;
    demo.terminate();
}

#[tokio::test(flavor = "multi_thread")]
async fn status_shows_the_same_as_a_table_and_as_json() {
    let server = Server::start("", None);
    crowd(&server).await;
    let status = |flags: &[&str]| {
        output_of(quotapool().args(["status", "--coordinator", &server.url]).args(flags))
    };
    let text = status(&[]);
    assert!(
        ["3M / 4M", "1 / 0 / 0", "the token limit", HOSTILE]
            .iter()
            .all(|words| text.contains(words)),
        "{text}"
    );
    let json: Value = serde_json::from_str(&status(&["--json"])).unwrap();
    let pool =
        json["pools"].as_array().unwrap().iter().find(|pool| pool["model"] == WONDER).unwrap();
    let high = &pool["queue"][0];
    assert!(high["priority"] == "high" && high["waiters"] == 1 && high["tokens"] == 999_000);
    assert!(high["oldest_wait_seconds"].as_f64() > Some(0.0));
    assert!(pool["waiting_for"] == "tokens" && json["teams"][0]["store"] == "embedded");

    let mut watch = quotapool();
    watch.args(["status", "--watch", "--json", "--coordinator", &server.url]);
    let mut watch = Process::start(&mut watch, tempfile::tempdir().unwrap(), server.port);
    watch.wait_until("it refreshes", |watch| watch.log().lines().count() > 1);
}

#[tokio::test]
async fn metrics_sum_over_coordinators_have_bounded_labels_and_cover_the_alerts() {
    let redis = RedisServer::start();
    let servers = [(); 2].map(|()| Server::start("", Some(&redis.url())));
    crowd(&servers[0]).await;
    let client = servers[1].client().await;
    for caller in 0..300 {
        drop(
            client
                .reserve(Request::new(SPARK, 9, 9).caller(format!("caller {caller}")))
                .await
                .unwrap(),
        );
    }
    let mut scraped = String::new();
    for server in &servers {
        scraped += &server.metrics().await;
    }
    let values = |start: &str| {
        let lines = scraped.lines().filter(|line| line.starts_with(&format!("quotapool_{start}")));
        Vec::from_iter(lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()))
    };
    assert_eq!(values("pool_in_flight").iter().sum::<f64>(), 303.0);
    assert_eq!(values(r#"operations_total{team="default",outcome="granted"}"#), [3.0, 300.0]);
    assert_eq!(values("pool_caller_tokens_used").len(), 12);
    assert!(
        scraped.contains(r#"caller="<img src=x onerror=\"document.title='owned'\">\\"}"#),
        "{scraped}"
    );
    let alerts =
        include_str!("../../deploy/alerts.yml").split(|c: char| !c.is_alphanumeric() && c != '_');
    for name in alerts.filter_map(|word| word.strip_prefix("quotapool_")) {
        assert!(!values(&format!("{name}{{")).is_empty(), "{name} is not exported");
    }
}

#[test]
fn shadow_mode_holds_nobody_and_counts_who_would_have_waited() {
    let config = format!(
        "[teams.default.models.'{WONDER}']\nrequests = 3000\ntokens = 4000000\nshadow = true"
    );
    let mut rig = Rig::new(Store::embedded(), &config);
    (0..20).for_each(|_| drop(rig.grant(ask(300_000))));
    let state = rig.pool().state();
    assert!(state.contains("7 of 20 calls would have waited, for 61 s"), "{state}");
}

/// Keeps the spans, and a description of where they came from.
#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<Span>>>, Arc<Mutex<String>>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: tonic::Request<ExportTraceServiceRequest>,
    ) -> tonic::Result<tonic::Response<ExportTraceServiceResponse>> {
        *self.1.lock().unwrap() += &format!("{:?}", request.get_ref().resource_spans[0].resource);
        let scopes = request
            .into_inner()
            .resource_spans
            .into_iter()
            .flat_map(|resource| resource.scope_spans);
        self.0.lock().unwrap().extend(scopes.flat_map(|scope| scope.spans));
        Ok(ExportTraceServiceResponse::default().into())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn one_trace_runs_from_the_caller_through_gateway_and_coordinator_and_logs_can_be_json() {
    let (collector, incoming) =
        (Collector::default(), TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap());
    let telemetry = [
        "--log-format",
        "json",
        "--otlp-endpoint",
        &format!("http://{}", incoming.local_addr().unwrap()),
    ];
    let service = TraceServiceServer::new(collector.clone());
    tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(service, incoming));
    let mock = RunningMock::start(Settings::default()).await.unwrap();
    let mut server = Server::start_on(free_port(), "", &telemetry);
    let mut gateway = Gateway::start(&server.url, &mock.url(), &telemetry);
    let traceparent = format!("00-{}-{}-01", "ab".repeat(16), "cd".repeat(8));
    let headers = [("traceparent", &*traceparent), (SCENARIO, "throttle-once")];
    gateway.call("responses", json!({ "model": WONDER }), &headers).await;
    gateway.process.terminate();
    server.process.terminate();

    let spans = collector.0.lock().unwrap();
    let name_of = |id: &[u8]| {
        spans.iter().find(|span| span.span_id == id).map_or("caller", |span| &span.name)
    };
    let links =
        Vec::from_iter(spans.iter().map(|span| (name_of(&span.parent_span_id), &*span.name)));
    for link in [
        ("caller", "gateway"),
        ("gateway", "queue"),
        ("gateway", "backoff"),
        ("gateway", "model"),
        ("queue", "coordinator"),
        ("model", "coordinator"),
    ] {
        assert!(links.contains(&link), "{link:?} is not in {links:?}");
    }
    assert!(spans.iter().all(|span| span.trace_id == [0xab; 16]));
    let is_json =
        |line| serde_json::from_str::<Value>(line).is_ok_and(|line| line["message"].is_string());
    assert!(server.process.log().lines().all(is_json));
}

#[tokio::test(flavor = "multi_thread")]
async fn traces_go_over_tls_under_the_given_service_name_and_a_failure_is_logged() {
    let (pki, collector) = (Pki::new(), Collector::default());
    let [_, cert, key] = pki.paths().map(|path| std::fs::read(path).unwrap());
    let tls = ServerTlsConfig::new().identity(Identity::from_pem(cert, key));
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let endpoint = format!("https://{}", incoming.local_addr().unwrap());
    let receiver = tonic::transport::Server::builder().tls_config(tls).unwrap();
    tokio::spawn(
        receiver.serve_with_incoming(TraceServiceServer::new(collector.clone()), incoming),
    );
    let (mock, server, _) = stack("").await;
    for (authority, is_trusted) in [(&Pki::new(), false), (&pki, true)] {
        let mut command = quotapool();
        command.env("SSL_CERT_FILE", &authority.paths()[0]).env("OTEL_SERVICE_NAME", "edge-7");
        let mut gateway =
            Gateway::launch(command, &server.url, &mock.url(), &["--otlp-endpoint", &endpoint]);
        gateway.call("responses", json!({ "model": WONDER }), &[]).await;
        gateway.process.terminate();
        assert_eq!(collector.1.lock().unwrap().contains("edge-7"), is_trusted);
        assert_eq!(gateway.process.log().contains("ExportError"), !is_trusted);
    }
}
