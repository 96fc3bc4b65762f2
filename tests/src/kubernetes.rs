//! The Helm chart's pods as local processes, and the Grafana dashboard on a Prometheus that scrapes them.

use std::{collections::BTreeMap, fs, os::unix::fs::symlink, path::Path, process::Command};

use quotapool_mock::{RunningMock, Settings, test_headers::DURATION_MS};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{harness::*, sdk::root};

const PROVIDER_KEY: &str = "sk-from-a-secret";

fn helm(values: &[&str]) -> Command {
    let mut command = Command::new("helm");
    command.current_dir(root()).args(["template", "qp", "deploy/helm/quotapool"]).args(values);
    command
}

/// By kind and name, such as `Service qp-gateway`.
fn render(config: &str) -> BTreeMap<String, Value> {
    let config = format!("config={}", json!(config));
    let text = output_of(&mut helm(&[
        "--values",
        "tests/fixtures/helm-values.yaml",
        "--set-json",
        &config,
    ]));
    let objects = serde_norway::Deserializer::from_str(&text)
        .map(|object| Value::deserialize(object).unwrap());
    objects
        .map(|object| {
            (
                format!("{} {}", text_of(&object["kind"]), text_of(&object["metadata"]["name"])),
                object,
            )
        })
        .collect()
}

fn text_of(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// As the kubelet does: the file is a link into a directory, and the link to that is swapped.
fn mount_config(objects: &BTreeMap<String, Value>, node: &Path) {
    let volume = node.join("quotapool");
    fs::create_dir_all(&volume).unwrap();
    let version = tempfile::tempdir_in(&volume).unwrap().keep();
    let text = text_of(&objects["ConfigMap qp-config"]["data"]["quotapool.toml"]);
    fs::write(version.join("quotapool.toml"), text).unwrap();
    symlink(version, volume.join("..next")).unwrap();
    fs::rename(volume.join("..next"), volume.join("..data")).unwrap();
    symlink("..data/quotapool.toml", volume.join("quotapool.toml")).ok();
}

struct Pod {
    process: Process,
    /// On loopback, by the names of the container's ports.
    addresses: BTreeMap<String, String>,
}

impl Pod {
    /// `node` stands for `/etc`, and `coordinator` for the coordinators' service.
    async fn start(deployment: &Value, node: &Path, redis_url: &str, coordinator: &str) -> Self {
        let container = &deployment["spec"]["template"]["spec"]["containers"][0];
        let mut words = Vec::from_iter(items(&container["args"]).map(text_of)).join(" ");
        words = words.replace("qp-coordinator:7411", coordinator);
        for mount in items(&container["volumeMounts"]).map(|mount| text_of(&mount["mountPath"])) {
            let local = mount.replace("/etc", &node.to_string_lossy());
            assert!(Path::new(&local).is_dir(), "{mount}");
            words = words.replace(&format!("={mount}/"), &format!("={local}/"));
        }
        let (mut addresses, mut port) = (BTreeMap::new(), 0);
        for declared in items(&container["ports"]) {
            port = free_port();
            words = words.replace(
                &format!("0.0.0.0:{}", declared["containerPort"]),
                &format!("127.0.0.1:{port}"),
            );
            addresses.insert(text_of(&declared["name"]).to_owned(), format!("127.0.0.1:{port}"));
        }
        let mut command = quotapool();
        for variable in items(&container["env"]) {
            assert_eq!(
                variable["valueFrom"]["secretKeyRef"],
                json!({ "name": "redis", "key": "url" })
            );
            command.env(text_of(&variable["name"]), redis_url);
        }
        let process =
            Process::start(command.args(words.split(' ')), tempfile::tempdir().unwrap(), port);
        for probe in ["startupProbe", "livenessProbe", "readinessProbe"]
            .map(|name| &container[name]["httpGet"])
        {
            let url =
                format!("http://{}{}", addresses[text_of(&probe["port"])], text_of(&probe["path"]));
            wait_until(&url, async || http().get(&url).send().await.ok()?.error_for_status().ok())
                .await;
        }
        Self { process, addresses }
    }

    async fn call(&self, caller: &str) -> u16 {
        let request = http().post(format!("http://{}/v1/responses", self.addresses["http"]));
        let request = request.bearer_auth(token_of(caller)).header(DURATION_MS, "0");
        request
            .json(&json!({ "model": WONDER, "input": "Hello" }))
            .send()
            .await
            .unwrap()
            .status()
            .as_u16()
    }
}

fn prometheus(pods: &[&Pod]) -> (Process, String) {
    let (dir, port) = (tempfile::tempdir().unwrap(), free_port());
    let config = json!({ "scrape_configs": [{
        "job_name": "quotapool",
        "scrape_interval": "500ms",
        "authorization": { "credentials": token_of("prometheus") },
        "static_configs": [{ "targets": Vec::from_iter(pods.iter().map(|pod| &pod.addresses["http"])) }],
    }] });
    fs::write(dir.path().join("prometheus.yml"), config.to_string()).unwrap();
    let mut command = Command::new("prometheus");
    command.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        &format!("--web.listen-address=127.0.0.1:{port}"),
    ]);
    (Process::start(&mut command, dir, port), format!("http://127.0.0.1:{port}/api/v1/query"))
}

/// Those of the variables and the panels, as Grafana sends them with every team and model chosen.
fn dashboard_queries() -> Vec<String> {
    let dashboard: Value = serde_json::from_str(include_str!("../../deploy/grafana.json")).unwrap();
    let variables = items(&dashboard["templating"]["list"]).filter_map(|variable| {
        let (metric, label) =
            text_of(&variable["query"]).strip_prefix("label_values(")?.split_once(", ")?;
        Some(format!("{metric}{{{}!=''}}", label.trim_end_matches(')')))
    });
    let panels =
        items(&dashboard["panels"]).flat_map(|panel| items(&panel["targets"])).map(|target| {
            text_of(&target["expr"])
                .replace("$team", ".*")
                .replace("$model", ".*")
                .replace("$__rate_interval", "1m")
        });
    variables.chain(panels).collect()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs helm and prometheus; .ci/run runs it"]
async fn the_charts_pods_serve_follow_their_config_map_and_fill_the_grafana_dashboard() {
    let mock =
        RunningMock::start(Settings { api_key: Some(PROVIDER_KEY.into()), ..Settings::default() })
            .await
            .unwrap();
    let (redis, node) = (RedisServer::start(), tempfile::tempdir().unwrap());
    let node = node.path();
    fs::create_dir(node.join("quotapool-keys")).unwrap();
    fs::write(node.join("quotapool-keys/meta"), PROVIDER_KEY).unwrap();
    let config = caller("app", "default", "")
        + &caller("prometheus", "*", "role = 'viewer'")
        + &upstream("muse", "meta", &mock.url(), "key_file = '../quotapool-keys/meta'");
    let objects = render(&config);
    mount_config(&objects, node);
    let start = async |name: &str, coordinator: &str| {
        Pod::start(&objects[name], node, &redis.url(), coordinator).await
    };
    let coordinators = [
        start("Deployment qp-coordinator", "").await,
        start("Deployment qp-coordinator", "").await,
    ];
    let mut gateway = start("Deployment qp-gateway", &coordinators[1].addresses["grpc"]).await;
    let (_prometheus, api) = prometheus(&[&coordinators[0], &coordinators[1], &gateway]);

    assert_eq!([gateway.call("app").await, gateway.call("newcomer").await], [200, 401]);
    mount_config(&render(&(config + &caller("newcomer", "default", ""))), node);
    wait_until("the new token is admitted", async || {
        (gateway.call("newcomer").await == 200).then_some(())
    })
    .await;

    let queries = dashboard_queries();
    assert!(queries.len() > 12);
    for query in
        queries.iter().map(String::as_str).chain(["sum(up) == 3", "sum(quotapool_store_up) == 2"])
    {
        wait_until(query, async || {
            gateway.call("app").await;
            let url = reqwest::Url::parse_with_params(&api, [("query", query)]).unwrap();
            let answer: Value = http().get(url).send().await.ok()?.json().await.ok()?;
            items(&answer["data"]["result"]).any(|series| series["value"][1] != "NaN").then_some(())
        })
        .await;
    }
    gateway.process.terminate();
}

#[test]
#[ignore = "needs helm; .ci/run runs it"]
fn the_chart_covers_the_drain_selects_its_own_pods_and_refuses_unsafe_values() {
    let objects = render(&caller("app", "default", ""));
    let pod = &objects["Deployment qp-gateway"]["spec"]["template"]["spec"];
    assert!(items(&pod["containers"][0]["args"]).any(|word| word == "--drain=600s"));
    assert_eq!(pod["terminationGracePeriodSeconds"], 630);
    for name in ["qp-coordinator", "qp-gateway"] {
        let spec = |kind| &objects[&format!("{kind} {name}")]["spec"];
        let labels = &spec("Deployment")["template"]["metadata"]["labels"];
        assert_eq!(&spec("Service")["selector"], labels);
        for kind in ["Deployment", "PodDisruptionBudget", "ServiceMonitor"] {
            assert_eq!(&spec(kind)["selector"]["matchLabels"], labels, "{kind}");
        }
        assert_eq!(
            spec("ServiceMonitor")["endpoints"][0]["authorization"]["credentials"]["name"],
            "viewer"
        );
    }
    assert!(
        failure_of(&mut helm(&["--set", "allowUnauthenticated=true"])).contains("redis.secretName")
    );
    assert!(
        failure_of(&mut helm(&["--set", "redis.secretName=redis"])).contains("declares no callers")
    );
    for mistake in ["gateway.drainSeconds=10m", "gateway.replicaCount=5", "image.tag=20270108"] {
        let values = ["--values", "tests/fixtures/helm-values.yaml", "--set", mistake];
        assert!(failure_of(&mut helm(&values)).contains("schema"), "{mistake}");
    }
}
