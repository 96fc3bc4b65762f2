//! Bad requests, configs and flags get a clear error and change nothing.

use quotapool_config::Config;
use quotapool_proto::ReserveRequest;
use tonic::Code;

use crate::harness::*;

#[test]
fn bad_requests_name_their_cause_and_change_nothing() {
    let mut rig = Rig::new(Store::embedded(), "");
    let negative = Some(prost_types::Duration { seconds: -1, nanos: 0 });
    for (request, code, cause) in [
        (
            ask(200).on("gpt"),
            Code::NotFound,
            "muse-spark-1.3, muse-spark-1.3-contributor, muse-wonder-1.0",
        ),
        (ask(200).on(""), Code::InvalidArgument, "model: a name must be 1 to 128 bytes"),
        (ask(1_048_577), Code::InvalidArgument, "context of 1048576"),
        (ask(u64::MAX), Code::InvalidArgument, "input_tokens is"),
        (
            ReserveRequest { max_output_tokens: u64::MAX, ..ask(200) },
            Code::InvalidArgument,
            "max_output_tokens is",
        ),
        (ask(200).id(""), Code::InvalidArgument, "request_id must be 1 to 256 bytes"),
        (ask(200).id(&"x".repeat(100_000)), Code::InvalidArgument, "not 100000"),
        (ask(200).by("a{b}"), Code::InvalidArgument, "braces"),
        (ask(200).by("line\nbreak"), Code::InvalidArgument, "control characters"),
        (ReserveRequest { team: "{x}".into(), ..ask(200) }, Code::InvalidArgument, "braces"),
        (
            ReserveRequest { team: "other".into(), ..ask(200) },
            Code::NotFound,
            "the teams are default",
        ),
        (ReserveRequest { priority: 9, ..ask(200) }, Code::InvalidArgument, "9 is not a priority"),
        (ReserveRequest { max_wait: negative, ..ask(200) }, Code::InvalidArgument, "max_wait"),
        (
            ReserveRequest { fallback_models: vec!["gpt".into()], ..ask(200) },
            Code::NotFound,
            "\"gpt\"",
        ),
    ] {
        let message = rig.reserve(request).failed(code);
        assert!(message.contains(cause) && message.len() < 600, "{message}");
    }
    assert_eq!(rig.usage(), (0, 0));

    let id = rig.grant(ask(200));
    rig.commit(used(&id, u64::MAX, 0)).failed(Code::InvalidArgument);
    rig.cancel("").failed(Code::InvalidArgument);
    rig.cancel(&"A".repeat(5000)).failed(Code::InvalidArgument);
    rig.cancel("no such id").failed(Code::NotFound);
    assert_eq!(rig.commit(used(&id, 100, 5)).charged(), 105);
}

#[test]
fn config_mistakes_name_the_file_line_and_key() {
    let digest = "ab".repeat(32);
    for (text, expected) in [
        ("[teams.default]\nwindw = '2s'", "line 2, `teams.default.windw`: unknown field `windw`"),
        ("\n\n[teams.default]\nwindow = 60", "line 4, `teams.default.window`: "),
        ("[teams.default]\nwindow = 60", "such as \"60s\""),
        ("[teams.a.models.m]\nrequests = '3k'", "written like 4_000_000, not \"3k\""),
        ("[teams.default]\nwindow = '0s'", "line 2, `teams.default.window`: must be from 1s"),
        (
            "[teams.a.models.m]\nrequests = -3",
            "line 2, `teams.a.models.m.requests`: must be from 1",
        ),
        ("[teams.a.models.m]\ntokens = 5", "line 1, `teams.a.models.m`: missing field `requests`"),
        (
            "[teams.a.models.m]\nrequests = 1\nprotected_share = 20",
            "line 3, `teams.a.models.m.protected_share`",
        ),
        ("[teams.a.models.m]\nrequests = 4,000", "line 2, `requests`"),
        (
            "[teams.a.models.m]\nrequests = 1\nlimits = [{ per = '1s' }]",
            "line 3, `teams.a.models.m.limits[0]`: give `requests`",
        ),
        (
            "[teams.a.models.m]\nrequests = 1\nlimits = [{ tokens = 1, per = '2d' }]",
            "must be from 1s to 24h",
        ),
        ("[teams.\"a{\"]", "braces"),
        ("[teams.a.models.muse-wonder-1.0]\nrequests = 1", "needs quotes"),
        (
            "[teams.a.models.m]\nrequests = 1\n[teams.b]\npresets = false",
            "line 3, `teams.b`: has no models",
        ),
        (
            "[callers.c]\ntoken_sha256 = 'secret'",
            "line 2, `callers.c.token_sha256`: must be 64 hex",
        ),
        (
            &format!("[callers.c]\ntoken_sha256 = '{digest}'\nteam = 'x'"),
            "line 3, `callers.c.team`: there is no team",
        ),
    ] {
        let message = Config::parse(text, "pools.toml").unwrap_err().to_string();
        assert!(message.starts_with("pools.toml, line") && message.contains(expected), "{message}");
        assert!(!message.contains("secret") && !message.contains('\n'), "{message}");
    }
}

#[test]
fn a_config_saved_on_windows_reads_like_a_clean_one() {
    let clean = "[teams.a]\nwindow = \"2s\"\n[teams.a.models.m]\nrequests = 7\n";
    let saved = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    assert_eq!(Config::parse(&saved, "").unwrap().teams, Config::parse(clean, "").unwrap().teams);
}

#[test]
fn start_up_failures_are_one_line_with_the_remedy() {
    let busy = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (busy, free) = (busy.local_addr().unwrap().to_string(), "127.0.0.1:0");
    let redis = RedisServer::start();
    let wrong_password = format!("redis://app:hunter2@127.0.0.1:{}", redis.port);
    for (arguments, remedy) in [
        (vec!["--grpc", &busy], "choose another with --grpc"),
        (vec!["--grpc", "0.0.0.0:0"], "without authentication"),
        (vec!["--grpc", free, "--redis", &wrong_password], "leave out --redis"),
        (vec!["--grpc", free, "--redis", "redis:/app:hunter2@x"], "use redis://HOST:PORT"),
        (
            vec!["--grpc", free, "--config", "absent.toml"],
            "cannot read the config file absent.toml",
        ),
    ] {
        let message = failure_of(quotapool().arg("serve").args(&arguments));
        assert!(
            message.contains(remedy) && message.lines().count() == 1,
            "{arguments:?}: {message}"
        );
        assert!(!message.contains("hunter2"), "{message}");
    }
}
