//! The dashboard in Chromium, on real Redis.

use quotapool_client::{Client, Priority, Request, Usage};

use crate::{
    harness::*,
    observing::{HOSTILE, crowd},
};

const TROUBLE: &str = "[data-key=trouble] li";
const CALLER_ROWS: &str = "[data-key=usage] tbody td:first-child";

async fn spend(client: &Client, caller: &str, input_tokens: u64) {
    let reservation =
        client.reserve(Request::new(WONDER, input_tokens, 100).caller(caller)).await.unwrap();
    reservation.commit(Usage { input_tokens, output_tokens: 0 }).await.unwrap();
}

async fn draw_a_429(client: &Client, model: &str, seconds: &str) {
    let reservation = client.reserve(Request::new(model, 9, 9)).await.unwrap();
    reservation
        .settle(None, answered("", 429, &[("retry-after", seconds)]).provider)
        .await
        .unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn order_colours_focus_and_selection_hold_and_old_figures_never_pass_for_live() {
    let (_alone, redis) = (alone().await, RedisServer::start());
    let mut server = Server::start("", Some(&redis.url()));
    let client = server.client().await;
    spend(&client, "first", 2000).await;
    spend(&client, "second", 1000).await;
    let mut browser = Browser::at(&server.web());
    browser.run("page.getByRole('link', { name: 'second' }).focus()");
    browser.run("page.evaluate(() => getSelection().selectAllChildren(document.querySelector('[data-key=second] a')))");
    let held = "page.evaluate(() => [document.activeElement.textContent, String(getSelection()),
        document.querySelector('[data-key=first] i').className, document.querySelector('[data-key=second] i').className])";
    let before = browser.run(held);
    assert_eq!(before, serde_json::json!(["second", "second", "c0", "c1"]));

    spend(&client, "second", 500_000).await;
    spend(&client, "a newcomer", 900_000).await;
    browser.sees("[data-key='a newcomer']", "900K");
    browser.sees("[data-key=second]", "501K");
    assert_eq!(browser.texts(CALLER_ROWS), ["first", "second", "a newcomer"]);
    assert_eq!(browser.run(held), before);

    browser.run("page.locator('svg').first().focus()");
    let mut tips = String::new();
    for _ in 0..6 {
        tips += &browser.sees("#tip", "UTC");
        browser.run("page.keyboard.press('ArrowLeft')");
    }
    assert!(tips.contains("a newcomer: 900K") && tips.contains("first: 2000"), "{tips}");
    browser.run("page.locator('svg rect.c2').first().hover()");
    browser.sees("#tip", r"\d\d:\d\d:\d\d UTC: [^]*a newcomer: 900K");
    assert_eq!([".scale span", ".times span"].map(|ticks| browser.texts(ticks).len()), [6, 10]);

    browser.run("page.getByRole('link', { name: 'first' }).selectText()");
    server.process.kill();
    browser.sees("#stale", r"not answering. These figures are \d+ s old");
    browser.sees("#live", "Not live");
}

#[tokio::test(flavor = "multi_thread")]
async fn it_says_who_waits_how_long_and_why_and_whose_calls_are_refused() {
    let (_alone, mut redis) = (alone().await, RedisServer::start());
    let server = Server::start("[teams.default]\non_outage = 'refuse'", Some(&redis.url()));
    let client = server.client().await;
    for caller in 0..120 {
        spend(&client, &format!("user {caller}"), 1000).await;
    }
    crowd(&server).await;
    for _ in 0..15 {
        let (client, request) = (client.clone(), Request::new(WONDER, 999_000, 1000));
        tokio::spawn(async move {
            client.reserve(request.caller("smallest").priority(Priority::Low)).await
        });
    }
    let mut browser = Browser::at(&server.web());
    browser.sees(
        TROUBLE,
        r"16 waiting, for up to [\d.]+ s: the token limit is reached; the next call needs",
    );
    browser.run(&format!("page.getByRole('link', {{ name: '{WONDER}' }}).first().click()"));
    browser.sees("[data-key=smallest]", r"15[\d.]+ s \(low\): ");
    browser.sees("[data-key=checkout]", r"[\d.]+ s \(high\): the token limit");
    assert!(
        browser.texts("td").iter().any(|cell| cell == HOSTILE) && browser.texts("img").is_empty()
    );
    assert_eq!(browser.run("page.title()"), format!("{WONDER} · quotapool"));

    client
        .reserve(Request::new(WONDER, 999_000, 1000).max_wait(secs(0)).caller("hurried"))
        .await
        .unwrap_err();
    browser.sees("[data-key=state].bad", "Calls from hurried were refused");
    browser.sees(".incidents", "refused 1 call from hurried to muse-wonder-1.0: the token limit");
    browser.run("page.getByRole('link', { name: 'smallest' }).click()");
    browser.sees(
        "[data-key=advice]",
        "quotapool throttle --team=default --share 0.05 --for 30m -- smallest",
    );

    browser.go(&server.web());
    redis.process.kill();
    browser.sees(&format!("{TROUBLE}.bad"), "Redis is out of use, so every call is refused");
    browser.sees("[data-key=trouble]", "Calls from checkout");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pause_comes_first_and_stays_on_record_with_outages_at_any_coordinator() {
    let (_alone, mut redis) = (alone().await, RedisServer::persistent());
    let config = "[teams.default.models.'m*']\nrequests = 1\n[teams.default.models.zz]\nrequests = 9\nshadow = true";
    let mut server = Server::start(config, Some(&redis.url()));
    let client = server.client().await;
    spend(&client, "early", 7000).await;
    for model in (0..24).map(|number| format!("m{}", number / 2)) {
        let client = client.clone();
        tokio::spawn(async move { client.reserve(Request::new(model, 9, 9)).await });
    }
    draw_a_429(&client, SPARK, "2").await;
    draw_a_429(&client, "zz", "100").await;
    let mut browser = Browser::at(&server.web());
    browser.sees(
        TROUBLE,
        r"zz: Paused for \d+ s more after a 429 from the provider, though calls still go",
    );
    browser.sees("[data-key=pools] tbody tr", "zzpausedshadow");
    browser.run("page.setViewportSize({ width: 375, height: 667 })");
    let layout = "page.evaluate(() => [document.documentElement.scrollWidth, document.querySelector('[data-key=pools]').offsetTop])";
    let layout = browser.run(layout);
    assert!(layout[0] == 375 && layout[1].as_u64() < Some(400), "{layout}");

    redis.process.terminate();
    browser.sees(TROUBLE, "Redis is out of use");
    redis.resume();
    browser.sees("footer", "Redis is connected");
    server.process.terminate();
    let other = Server::start(config, Some(&redis.url()));
    for range in ["15m", "1h", "24h", "7d", "30d"] {
        browser.go(&format!("{}/?range={range}", other.web()));
        browser.sees("[data-key=early]", "7000");
        let incidents = browser.texts(".incidents li").join("\n");
        let counts = [
            "answered 429 to 1 call of",
            "muse-spark-1.3 was paused for 2",
            "Redis was out of use for",
        ]
        .map(|words| incidents.matches(words).count());
        assert_eq!((counts, browser.texts("svg .outage").len()), ([2, 1, 1], 2), "{incidents}");
    }
    assert!(browser.texts("[data-key=warning]").is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_team_a_wrong_one_and_a_revoked_token_each_say_what_to_do() {
    let (_alone, redis) = (alone().await, RedisServer::start());
    let app = caller("app", "default", "");
    let mut server =
        Server::start(&(caller("ops", "*", "role = 'viewer'") + &app), Some(&redis.url()));
    let url = server.web().replace("//", &format!("//me:{}@", token_of("ops")));
    let mut browser = Browser::at(&format!("{url}/?team=defualt"));
    browser.sees("main", "there is no team \"defualt\"; the teams are default");
    browser.go(&format!("{url}/?model=nothing"));
    browser.sees("main", "no pool for the model");
    browser.go(&url);
    browser.sees("pre", "curl .*/v1/responses[^]*muse-wonder-1.0");
    browser.sees("[data-key=warning]", "persistence off, so this history ends when Redis restarts");
    // A refresh carries the token too.
    browser.run("page.waitForResponse((response) => response.url().includes('colours') && response.ok()).then(() => null)");
    server.reload(&app, "reloaded");
    browser.sees("#stale", "no longer accepted");
    browser.sees("#sign-in", "Sign in");
}
