//! `quotapool check`.

use std::{collections::BTreeMap, io::Write, path::PathBuf, time::Duration};

use anyhow::Result;
use humantime::format_duration;
use indicatif::HumanCount;
use quotapool_admission::Limit;
use quotapool_config::{Config, ModelConfig};

use crate::{gateway, table};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  quotapool check --config quotapool.toml")]
pub struct Args {
    /// The file to check
    #[arg(long, env = "QUOTAPOOL_CONFIG", value_name = "FILE")]
    config: PathBuf,
}

pub fn run(args: Args) -> Result<()> {
    let config = Config::load(&args.config)?;
    let mut upstreams = Vec::new();
    for table in &config.upstreams {
        let key = match gateway::load_key(table.id_key.as_ref())
            .and(gateway::load_key(table.key.as_ref()))
        {
            Ok(None) => "the caller's own",
            Ok(Some(_)) => "held",
            // Keys belong where the gateways run, which need not be here.
            Err(error) => {
                eprintln!("warning: a gateway would not start here: {error}");
                "held, but not found here"
            }
        };
        let provider = gateway::upstream_of(table)?.profile.name;
        let models = Vec::from_iter(table.models.iter().map(|model| &**model)).join(", ");
        upstreams.push([&table.name, provider, &table.url.value, &models, key].map(String::from));
    }
    let pools = config.teams.values().flat_map(|team| {
        team.models.iter().map(|(name, model)| {
            let names =
                Vec::from_iter([name].into_iter().chain(&model.aliases).map(|name| &**name));
            [
                team.name.to_string(),
                names.join("\n"),
                model.profile.name.into(),
                pool_limits(model, team.window),
            ]
        })
    });
    // A caller has an entry for each of its tokens.
    let callers = BTreeMap::from_iter(config.callers.values().map(|caller| (&caller.name, caller)));
    let callers = callers.into_values().map(|caller| {
        let team = caller.team.as_ref().map(|team| &config.teams[team]);
        let mut limits =
            team.map(|team| in_words(&caller.policy.limits, team.window)).unwrap_or_default();
        limits.extend(
            caller.policy.max_share.map(|share| format!("{} of each pool", table::percent(share))),
        );
        let [role, priority] = [format!("{:?}", caller.role), format!("{:?}", caller.max_priority)]
            .map(|word| word.to_lowercase());
        [
            caller.name.to_string(),
            caller.team.as_deref().unwrap_or("*").into(),
            role,
            priority,
            limits.join("\n"),
        ]
    });

    let mut out = anstream::stdout();
    writeln!(out, "{}", table::numbers(4, ["Team", "Pool", "Provider", "Limits"], pools))?;
    if config.callers.is_empty() {
        writeln!(out, "No caller is declared, so none needs a token.")?;
    } else {
        writeln!(
            out,
            "{}",
            table::numbers(5, ["Caller", "Team", "Role", "Highest priority", "Limits"], callers)
        )?;
    }
    if !upstreams.is_empty() {
        writeln!(
            out,
            "{}",
            table::numbers(5, ["Upstream", "Provider", "URL", "Models", "Key"], upstreams)
        )?;
    }
    Ok(writeln!(out, "{} is valid.", args.config.display())?)
}

fn pool_limits(model: &ModelConfig, window: Duration) -> String {
    let mut lines = in_words(&model.pool.limits, window);
    if model.pool.limits.iter().all(|limit| limit.period.is_some_and(|period| period != window)) {
        lines.push("as the provider's headers state".into());
    }
    lines.extend(model.pool.is_shadow.then(|| "not enforced, in shadow mode".into()));
    lines.join("\n")
}

fn in_words(limits: &[Limit], window: Duration) -> Vec<String> {
    let line = |limit: &Limit| {
        let (amount, period) =
            (HumanCount(limit.amount), format_duration(limit.period.unwrap_or(window)));
        format!("{amount} {} per {period}", limit.resource.as_str().replace('_', " "))
    };
    limits.iter().map(line).collect()
}
