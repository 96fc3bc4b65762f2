//! Aliases share one pool, and a pattern gives each model its own.

use quotapool_config::Config;
use quotapool_proto::{CommitRequest, ReserveRequest};
use tonic::Code;

use crate::harness::*;

const FAMILIES: &str = r#"
[teams.default.models.opus]
provider = "anthropic"
aliases = ["claude-opus-4-*", "muse-spark-1.2"]
requests = 2

[teams.default.models."claude-*"]
provider = "anthropic"

[teams.default.models."gpt-*"]
provider = "openai"
requests = 1
"#;

fn stating(id: &str, input_limit: &str) -> CommitRequest {
    let headers = [
        ("anthropic-ratelimit-requests-limit", "50"),
        ("anthropic-ratelimit-requests-remaining", "49"),
        ("anthropic-ratelimit-input-tokens-limit", input_limit),
        ("anthropic-ratelimit-input-tokens-remaining", input_limit),
        ("anthropic-ratelimit-output-tokens-limit", "8000"),
        ("anthropic-ratelimit-output-tokens-remaining", "8000"),
    ];
    CommitRequest { usage: used(id, 100, 10).usage, ..answered(id, 200, &headers) }
}

on_both_stores! {
    fn aliases_share_a_pool_and_are_granted_by_the_name_asked_for(store) {
        let mut rig = Rig::new(store, FAMILIES);
        for model in ["claude-opus-4-5-20251101", "muse-spark-1.2"] {
            assert_eq!(rig.reserve(ask(200).on(model)).granted().model, model);
        }
        rig.at(1).reserve(ask(200).on("claude-opus-4-8")).denied();
        rig.grant(ask(200).on("gpt-5"));
        rig.advance(62);
        rig.grant(ask(200).on("gpt-5"));
        let falling_back = ReserveRequest { fallback_models: vec!["claude-opus-4-6".into()], ..ask(200).on("gpt-5") };
        assert_eq!(rig.reserve(falling_back).granted().model, "claude-opus-4-6");
    }

    fn each_model_of_a_pattern_has_one_pool_on_every_coordinator(store) {
        let mut rig = Rig::new(store, FAMILIES);
        rig.at(1).grant(ask(200).on("gpt-5"));
        rig.at(0).reserve(ask(200).on("gpt-5")).denied();
        rig.grant(ask(200).on("gpt-5-mini"));
        let waiter = rig.at(1).begin(ask(200).on("gpt-5-mini").waiting(600));
        let late = rig.cluster.start(&Config::parse(FAMILIES, "").unwrap());
        assert_eq!(rig.at(late).pool_of("gpt-5").requests_used, 1);
        rig.advance(200);
        rig.granted_at(waiter);
        rig.reserve(ask(200).on("gemini")).failed(Code::NotFound);
    }

    fn a_pool_with_no_amounts_is_in_slow_start_until_headers_state_them_and_then_remembers(store) {
        let mut rig = Rig::new(store, FAMILIES);
        let ids = [(); 4].map(|()| rig.grant(ask(200).on("claude-new")));
        let waiter = rig.at(1).begin(ask(200).on("claude-new").waiting(5));
        rig.advance(1);
        assert!(!rig.outcomes.contains_key(&waiter));
        ids.iter().for_each(|id| _ = rig.commit(stating(id, "30000")));
        rig.advance(2);
        rig.granted_at(waiter);
        rig.advance(600);
        let late = rig.cluster.start(&Config::parse(FAMILIES, "").unwrap());
        let pool = rig.at(late).pool_of("claude-new");
        let limits = Vec::from_iter(pool.further_limits.iter().map(|limit| limit.limit));
        assert_eq!((pool.request_limit, limits), (50, vec![30_000, 8000]));

        let id = rig.grant(ask(20_000).on("claude-new"));
        rig.reserve(ask(20_000).on("claude-new")).denied();
        rig.commit(stating(&id, "90000"));
        rig.grant(ask(80_000).on("claude-new"));
    }

    fn slow_start_counts_only_open_calls_and_widens_as_they_succeed_without_headers(store) {
        let mut rig = Rig::new(store, FAMILIES);
        for _ in 0..10 {
            let id = rig.grant(ask(200).on("claude-quiet"));
            rig.commit(answered(&id, 401, &[]));
        }
        for at_once in [4, 20] {
            let ids = Vec::from_iter((0..at_once).map(|_| rig.grant(ask(200).on("claude-quiet"))));
            rig.reserve(ask(200).on("claude-quiet")).denied();
            ids.iter().for_each(|id| _ = rig.commit(used(id, 100, 10)));
        }
    }

    fn in_shadow_mode_a_new_model_is_never_held(store) {
        let mut rig = Rig::new(store, "[teams.default.models.'*']\nshadow = true");
        assert!((0..50).all(|_| rig.reserve(ask(900_000).on("anything")).granted().shadow));
    }

    fn made_up_names_are_bounded_go_away_and_spare_the_pools_in_use(store) {
        let mut rig = Rig::new(store, FAMILIES);
        let id = rig.grant(ask(200).on("claude-real"));
        rig.commit(stating(&id, "30000"));
        for number in 0..255 {
            let id = rig.grant(ask(200).on(&format!("claude-{number}")).by(&format!("careless {}", number / 64)));
            rig.commit(answered(&id, 404, &[]));
            if number == 63 {
                let outcome = rig.reserve(ask(200).on("claude-more").by("careless 0"));
                assert!(outcome.failed(Code::ResourceExhausted).contains("64"));
            }
        }
        assert!(rig.reserve(ask(200).on("claude-more")).failed(Code::ResourceExhausted).contains("256"));
        rig.grant(ask(200).on("claude-real"));
        rig.advance(70);
        assert_eq!(rig.pools().iter().filter(|pool| pool.model.starts_with("claude")).count(), 1);
        rig.grant(ask(200).on("claude-more"));
    }
}

#[test]
fn a_table_that_names_no_provider_has_that_of_its_upstream() {
    let tables = "[teams.default.models]\nopus.aliases = ['claude-opus-*']\n'*' = {}\n".to_owned();
    let upstreams = upstream("claude", "anthropic", "", "") + &upstream("muse", "openai", "", "");
    let team = &Config::parse(&(tables + &upstreams), "").unwrap().teams["default"];
    assert_eq!(
        ["opus", "*", WONDER].map(|model| team.models[model].profile.name),
        ["anthropic", "meta", "meta"]
    );
}

#[test]
fn an_overlap_or_an_unknown_provider_is_a_mistake_that_names_its_line() {
    let up = |name, rest| format!("[upstreams.{name}]\nurl = 'http://127.0.0.1:9/v1'\n{rest}\n");
    for (text, words) in [
        (
            "[teams.a.models.m]\nprovider = 'gemini'".into(),
            "line 2, `teams.a.models.m.provider`: there is no provider \"gemini\"; the providers are meta, openai",
        ),
        (
            "[teams.a.models.'gpt-*']\n[teams.a.models.'*-mini']".into(),
            "line 2, `teams.a.models.*-mini`: \"*-mini\" overlaps \"gpt-*\"",
        ),
        (
            "[teams.a.models.m]\naliases = ['x-*']\n[teams.a.models.b]\naliases = ['x-1']".into(),
            "line 4, `teams.a.models.b.aliases`: \"x-1\" overlaps",
        ),
        (
            "[teams.a.models.m]\naliases = ['n']\n[teams.a.models.n]".into(),
            "line 2, `teams.a.models.m.aliases`: n has a table",
        ),
        (
            "[teams.a.models.'m*']\naliases = ['n']".into(),
            "line 2, `teams.a.models.m*.aliases`: a pattern gives",
        ),
        (
            up("b", "models = ['gpt-*']") + &up("a", "models = ['o3',\n'gpt-5*']"),
            "line 7, `upstreams.a.models`: \"gpt-5*\" overlaps",
        ),
        (up("a", "models = []"), "line 3, `upstreams.a.models`: list a name"),
        (
            up("a", "models = ['m']\nkey_env = 'sk-pasted'"),
            "line 4, `upstreams.a.key_env`: must be the name",
        ),
        (up("a", "models = ['m']\nkey = 'sk-pasted'"), "line 4, `upstreams.a.key`: unknown field"),
        (
            up("a", "models = ['m']\nkey_env = 'A'\nkey_file = 'a'"),
            "line 5, `upstreams.a.key_file`: give",
        ),
        (
            up("a", "models = ['m']\nallow_paths = ['*']"),
            "line 4, `upstreams.a.allow_paths`: must name",
        ),
    ] {
        let message = Config::parse(&text, "q.toml").unwrap_err().to_string();
        assert!(message.contains(words) && !message.contains("sk-pasted"), "{message}");
    }
}

#[test]
fn the_anthropic_recipe_gives_one_pool_to_each_family_that_shares_a_limit() {
    let page = include_str!("../../docs/providers.md");
    let recipe = page.split("```toml\n").find(|block| block.starts_with("[upstreams.anthropic]"));
    let mut rig = Rig::new(Store::embedded(), recipe.unwrap().split("```").next().unwrap());
    for (pool, models) in [
        ("opus-5", &["opus-5-6", "opus-5-5"][..]),
        ("opus-4", &["opus-4-8", "opus-4-5-20251101"]),
        ("sonnet-5", &["sonnet-5-6", "sonnet-5-5"]),
        ("sonnet-4", &["sonnet-4-6", "sonnet-4-5-20250929"]),
        ("fable-5", &["fable-5-1", "fable-5"]),
        ("mythos", &["mythos-5", "mythos-5-2"]),
        ("claude-haiku-5-5", &["haiku-5-5"]),
    ] {
        models.iter().for_each(|model| _ = rig.grant(ask(200).on(&format!("claude-{model}"))));
        assert_eq!(rig.pool_of(pool).in_flight, models.len() as u64, "{pool}");
    }
}
