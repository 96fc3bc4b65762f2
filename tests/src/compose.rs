//! The services of docker-compose.yml, with their own commands and config, as local processes.

use std::{collections::BTreeMap, process::Command};

use serde_norway::Value;

use crate::{
    harness::*,
    sdk::{python, root},
};

/// In the order that they depend on each other, with the ports that each listens on.
const SERVICES: [(&str, &[u16]); 6] = [
    ("redis", &[6379]),
    ("coordinator-1", &[7411, 7412]),
    ("coordinator-2", &[7411, 7412]),
    ("mock", &[7414]),
    ("gateway", &[7413]),
    ("load", &[]),
];

type Ports = BTreeMap<(&'static str, u16), u16>;

/// Splits a service's command into words, with every address moved to a free loopback port.
fn localized(command: &Value, service: &str, ports: &Ports) -> Vec<String> {
    let mut text = command
        .as_str()
        .unwrap()
        .replace("/etc/quotapool", &root().join("deploy").to_string_lossy());
    for ((owner, port), local) in ports {
        text = text.replace(&format!("//{owner}:{port}"), &format!("//127.0.0.1:{local}"));
        if *owner == service {
            text = text
                .replace(&format!(":{port}"), &format!(":{local}"))
                .replace(&format!(" {port}"), &format!(" {local}"));
        }
    }
    text.replace("0.0.0.0", "127.0.0.1")
        .split_whitespace()
        .map(|word| word.trim_matches('"').into())
        .collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_python_call_through_the_compose_stack_shows_on_both_dashboards() {
    let mut file: Value = serde_norway::from_str(include_str!("../../docker-compose.yml")).unwrap();
    file.apply_merge().unwrap();
    assert_eq!(file["services"].as_mapping().unwrap().len(), SERVICES.len());
    let each_port =
        SERVICES.iter().flat_map(|(name, ports)| ports.iter().map(move |port| (*name, *port)));
    let ports: Ports = each_port.map(|port| (port, free_port())).collect();
    let origin = |service, port| format!("http://127.0.0.1:{}", ports[&(service, port)]);

    let mut processes = Vec::new();
    for (name, own_ports) in SERVICES {
        let service = &file["services"][name];
        let mut published = service["ports"].as_sequence().into_iter().flatten();
        assert!(published.all(|port| port.as_str().unwrap().starts_with("127.0.0.1:")));
        let mut words = localized(&service["command"], name, &ports);
        let mut command = if name == "redis" {
            words.extend(["--bind".into(), "127.0.0.1".into()]);
            Command::new(words.remove(0))
        } else {
            quotapool()
        };
        command.args(words).env("QUOTAPOOL_UPSTREAM", origin("mock", 7414) + "/v1");
        let port = own_ports.first().map_or(ports[&("mock", 7414)], |port| ports[&(name, *port)]);
        let mut process = Process::start(&mut command, tempfile::tempdir().unwrap(), port);
        if !own_ports.is_empty() {
            let check = localized(&service["healthcheck"]["test"], name, &ports);
            let mut probe = Command::new(&check[0]);
            let probe = std::cell::RefCell::new(probe.args(&check[1..]).env("no_proxy", "*"));
            process.wait_until("it is healthy", |_| {
                probe.borrow_mut().output().unwrap().status.success()
            });
        }
        processes.push(process);
    }

    output_of(python(&(origin("gateway", 7413) + "/v1")).arg("examples/agent.py"));
    for coordinator in ["coordinator-1", "coordinator-2"] {
        let pool_page = format!("/?team=default&model={WONDER}");
        for (path, words) in
            [("/", "with 2 coordinators"), (&pool_page, "python-agent"), (&pool_page, "checkout")]
        {
            let page = http()
                .get(origin(coordinator, 7412) + path)
                .send()
                .await
                .unwrap()
                .text()
                .await
                .unwrap();
            assert!(page.contains(words), "{words} is not in {page}");
        }
    }
}
