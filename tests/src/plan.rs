//! `quotapool plan`, and the command line's help.

use serde_json::{Value, json};

use crate::harness::*;

fn command(workloads: &[[&str; 3]]) -> std::process::Command {
    let mut command = quotapool();
    command.arg("plan");
    for [agents, tokens, turns] in workloads {
        command.args([
            "--agents",
            agents,
            "--tokens-per-turn",
            tokens,
            "--turns-per-minute",
            turns,
        ]);
    }
    command
}

fn plan(workloads: &[[&str; 3]]) -> Value {
    serde_json::from_str(&output_of(command(workloads).arg("--json"))).unwrap()
}

#[test]
fn headroom_and_verdicts_follow_from_the_load() {
    for (workload, tpm, headroom, alone, coordinated) in [
        (["4", "150,000", "2"], 1_200_000, 0.7, true, true),
        (["8", "250000", "1"], 2_000_000, 0.5, true, true),
        (["12", "300k", "1"], 3_600_000, 0.1, false, true),
        (["20", "0.3M", "1"], 6_000_000, -0.5, false, false),
        (["1k", "100", "2.7"], 270_000, 0.1, false, true),
    ] {
        let plan = plan(&[workload]);
        let keys =
            ["required_tpm", "headroom", "fits_without_coordinator", "fits_with_coordinator"];
        assert_eq!(json!(keys.map(|key| &plan[key])), json!([tpm, headroom, alone, coordinated]));
        assert_eq!(plan["binding_limit"], if workload[1] == "100" { "requests" } else { "tokens" });
    }
    let text = output_of(&mut command(&[["12", "300k", "1"]]));
    assert!(
        text.contains("3,600,000 of 4,000,000") && text.contains("leaves 10% headroom"),
        "{text}"
    );
}

#[test]
fn several_workloads_share_the_pool() {
    let plan = plan(&["3,000", "50k", "400k", "1M"].map(|tokens| ["1", tokens, "1"]));
    let each = |key| {
        Vec::from_iter(
            plan["workloads"].as_array().unwrap().iter().map(|load| load[key].as_u64().unwrap()),
        )
    };
    assert_eq!(each("calls_per_minute"), [1333, 80, 10, 4]);
    assert_eq!(each("max_agents"), [850, 51, 7, 3]);
    assert_eq!(each("max_agents_without_coordinator"), [316, 19, 3, 1]);
}

#[test]
fn the_tightest_limit_binds_whatever_its_period() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let limits = "[{ input_tokens = 1_440_000_000, per = '24h' }, { requests = 10, per = '1s' }]";
    std::fs::write(&file, format!("[teams.default.models.'muse-wonder-1.0']\nlimits = {limits}"))
        .unwrap();
    let output =
        output_of(command(&[["12", "300k", "1"]]).args(["--json", "--config"]).arg(file.path()));
    let plan: Value = serde_json::from_str(&output).unwrap();
    assert_eq!([plan["limit_tpm"].as_f64(), plan["limit_rpm"].as_f64()], [Some(1e6), Some(600.0)]);
}

#[test]
fn a_number_that_could_mean_two_things_is_refused() {
    for (workload, cause) in [
        (["4", "300.000", "1"], "whole number"),
        (["4", "300k", "1,5"], "with a point"),
        (["0", "300k", "1"], "above 0"),
        (["4", "NaN", "1"], "above 0"),
        (["4", "2M", "1"], "the maximum is 1048576"),
    ] {
        let message = failure_of(&mut command(&[workload]));
        assert!(message.contains(cause), "{message}");
    }
    assert!(
        failure_of(command(&[["1", "1", "1"]]).args(["--agents", "2"])).contains("each workload")
    );
}

#[test]
fn every_command_has_an_example_and_completions() {
    let completions = output_of(quotapool().args(["completions", "bash"]));
    for name in ["serve", "gateway", "status", "plan", "token", "demo", "simulate", "mock", "load"]
    {
        assert!(
            output_of(quotapool().args([name, "--help"]))
                .contains(&format!("\n  quotapool {name}"))
        );
        assert!(completions.contains(name));
    }
}
