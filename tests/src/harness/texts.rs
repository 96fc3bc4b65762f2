//! Texts of the kinds that prompts hold, for comparing an estimate with a real tokenizer.

use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};

const PROSE: &str = include_str!("../../../LICENSE");
const RUST: &str = include_str!("../../../crates/mock/src/books/pool.rs");
const PYTHON: &str = include_str!("../../../examples/microservice.py");
const CHINESE: &str = "我们公司有好几个团队共用同一份模型配额。白天，客服系统需要马上回答用户的问题；\
    到了晚上，数据部门会提交大量不着急的任务。以前大家各自重试，结果越忙越乱，重要的请求反而排在最后。\
    后来我们决定在发送之前先估计每个请求的大小，再按照优先级分配额度。如果估计得太少，服务商就会拒绝；\
    如果估计得太多，剩下的额度又白白浪费了。经过三个星期的观察，等待时间明显缩短，值班的同事终于可以\
    安心睡觉。请根据以上情况写一份简短的总结，并说明下个季度还有哪些地方值得改进。\n";

/// Pairs of a kind and a text of 5 to 200 KB, the same on every call.
pub fn sample_texts() -> Vec<(&'static str, String)> {
    let mut rng = StdRng::seed_from_u64(1);
    let orders: Value = (0..200).map(|_| order(&mut rng)).collect();
    let numbers = (0..2000).map(|row| {
        let (input, output) = (rng.random_range(10..200_000), rng.random_range(1..2000));
        format!("{},{input},{output},{:.3}\n", row * 125, rng.random_range(0.0..60.0))
    });
    let numbers = numbers.collect();
    let labels = (0..500).map(|row| {
        format!("{row},{},{},\"{}\"\n", words(&mut rng, 1), words(&mut rng, 2), words(&mut rng, 6))
    });
    vec![
        ("prose", PROSE.to_owned()),
        ("Rust code", RUST.to_owned()),
        ("Python code", PYTHON.repeat(4)),
        ("compact JSON", orders.to_string()),
        ("pretty JSON", format!("{orders:#}")),
        ("numeric CSV", numbers),
        ("textual CSV", labels.collect()),
        ("Chinese", CHINESE.repeat(20)),
    ]
}

fn order(rng: &mut StdRng) -> Value {
    let id = format!("{:032x}", rng.random::<u128>());
    json!({
        "id": ([&id[..8], &id[8..12], &id[12..16], &id[16..20], &id[20..]].join("-")),
        "created_at": rng.random_range(1_700_000_000..1_800_000_000),
        "price": f64::from(rng.random_range(100..100_000)) / 100.0,
        "paid": rng.random_bool(0.5),
        "note": words(rng, 4),
        "items": [rng.random_range(1..5000), rng.random_range(1..5000)],
    })
}

/// Consecutive words from somewhere in the prose.
fn words(rng: &mut StdRng, count: usize) -> String {
    let all = PROSE.split(|c: char| !c.is_ascii_alphabetic()).filter(|word| !word.is_empty());
    all.skip(rng.random_range(0..1000)).take(count).collect::<Vec<_>>().join(" ")
}
