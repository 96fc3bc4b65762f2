//! `quotapool plan`: capacity arithmetic.

use std::path::PathBuf;

use anstream::println;
use anyhow::{Context, Result, anyhow, ensure};
use quotapool_admission::{CachedInput, OutputCap, Resource};
use quotapool_config::{Config, ModelConfig};
use serde::Serialize;

use crate::table;

/// Uncoordinated callers burst together, so guides have teams keep 40% free.
const USABLE_ALONE: f64 = 0.6;
/// A little below the lowest mean in the table of docs/simulation.md.
const USABLE_COORDINATED: f64 = 0.9;
/// So that a load of exactly a limit is not put over it by rounding.
const TOLERANCE: f64 = 1e-9;
const MAX_AMOUNT: f64 = 1e12;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quotapool plan --agents 12 --tokens-per-turn 300k --turns-per-minute 1
  quotapool plan --agents 8 --tokens-per-turn 250,000 --turns-per-minute 1 \\
                 --agents 50 --tokens-per-turn 3k --turns-per-minute 6

Repeat the flags about agents and turns for each further workload.")]
pub struct Args {
    /// Agents, or other callers, that run at once
    #[arg(long, env = "QUOTAPOOL_AGENTS", value_name = "N", required = true, value_parser = parse_count)]
    agents: Vec<u64>,
    /// Input and output of one call, cached input included; such as 300k or 300,000
    #[arg(long, env = "QUOTAPOOL_TOKENS_PER_TURN", value_name = "N", required = true, value_parser = parse_count)]
    tokens_per_turn: Vec<u64>,
    /// Calls that each agent makes a minute; such as 2 or 0.5
    #[arg(long, env = "QUOTAPOOL_TURNS_PER_MINUTE", value_name = "N", required = true, value_parser = parse_amount)]
    turns_per_minute: Vec<f64>,
    /// The part of a turn that is output, for a pool that limits output apart
    #[arg(long, env = "QUOTAPOOL_OUTPUT_PER_TURN", value_name = "N", value_parser = parse_part)]
    output_per_turn: Vec<u64>,
    /// The part of a turn that is read from the cache, for a pool where that is free
    #[arg(long, env = "QUOTAPOOL_CACHED_PER_TURN", value_name = "N", value_parser = parse_part)]
    cached_per_turn: Vec<u64>,
    /// Each call's output cap, for a provider that charges it
    #[arg(long, env = "QUOTAPOOL_OUTPUT_CAP", value_name = "N", default_value = "0", value_parser = parse_part)]
    output_cap: u64,
    /// The model whose limits apply
    #[arg(long, env = "QUOTAPOOL_MODEL", default_value = quotapool_mock::WONDER)]
    model: String,
    /// Take limits from this config file [default: Meta's published limits]
    #[arg(long, env = "QUOTAPOOL_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The team in that file
    #[arg(long, env = "QUOTAPOOL_TEAM")]
    team: Option<String>,
    /// Print the plan as JSON
    #[arg(long, env = "QUOTAPOOL_JSON")]
    json: bool,
}

#[derive(Serialize)]
struct Plan {
    model: String,
    limit_tpm: Option<f64>,
    limit_rpm: Option<f64>,
    limit_combined_tpm: Option<f64>,
    limit_input_tpm: Option<f64>,
    limit_output_tpm: Option<f64>,
    required_tpm: Amount,
    required_rpm: Amount,
    required_input_tpm: Amount,
    required_output_tpm: Amount,
    /// Of the limit that binds; negative when over.
    headroom: f64,
    binding_limit: &'static str,
    fits_without_coordinator: bool,
    fits_with_coordinator: bool,
    workloads: Vec<Workload>,
}

#[derive(Serialize)]
struct Workload {
    agents: u64,
    tokens_per_turn: u64,
    turns_per_minute: f64,
    /// The most calls of this size that the pool takes.
    calls_per_minute: u64,
    /// Each with the other workloads as they are.
    max_agents: u64,
    max_agents_without_coordinator: u64,
    max_agents_with_coordinator: u64,
}

/// Whole numbers are written without a fraction.
struct Amount(f64);

impl Serialize for Amount {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        if (self.0 - self.0.round()).abs() < 1e-6 && self.0 < u64::MAX as f64 {
            out.serialize_u64(self.0.round() as u64)
        } else {
            out.serialize_f64(self.0)
        }
    }
}

pub fn run(args: Args) -> Result<()> {
    let plan = args.plan()?;
    match args.json {
        true => println!("{}", serde_json::to_string_pretty(&plan)?),
        false => print(&plan),
    }
    Ok(())
}

impl Args {
    fn plan(&self) -> Result<Plan> {
        let count = self.agents.len();
        ensure!(
            self.tokens_per_turn.len() == count && self.turns_per_minute.len() == count,
            "give --agents, --tokens-per-turn and --turns-per-minute once for each workload"
        );
        ensure!(
            [&self.output_per_turn, &self.cached_per_turn]
                .iter()
                .all(|parts| [0, count].contains(&parts.len())),
            "give --output-per-turn and --cached-per-turn once for each workload, or not at all"
        );
        let config = self.config.as_deref().map(Config::load).transpose()?.unwrap_or_default();
        let team = config
            .find_team(self.team.as_deref().unwrap_or_default())
            .map_err(|message| anyhow!(message))?;
        let (_, limits) = team.find_pool(&self.model).with_context(|| {
            let models = Vec::from_iter(team.models.keys().map(|name| &**name));
            format!(
                "there is no model {:?}; use --config, or one of {}",
                self.model,
                models.join(", ")
            )
        })?;
        let limit_of = |resources: &[Resource]| limits.get_limit_per_minute(resources, team.window);
        let limit = Resource::ALL.map(|resource| limit_of(&[resource]).unwrap_or(f64::INFINITY));
        ensure!(
            limit.iter().any(|limit| limit.is_finite()),
            "the limits of {} come from the provider's headers; copy them from `quotapool status` into its table",
            self.model
        );
        let turns = (0..count).map(|index| self.turn(index, limits)).collect::<Result<Vec<_>>>()?;
        let units = [0, 1, 2, 3];
        let per_agent = |index: usize| turns[index].map(|each| each * self.turns_per_minute[index]);
        let required = units.map(|unit| {
            (0..count).map(|index| self.agents[index] as f64 * per_agent(index)[unit]).sum::<f64>()
        });
        let loads = Resource::ALL
            .map(|resource| (required[resource as usize] / limit[resource as usize], resource));
        let (load, binding) = loads
            .into_iter()
            .max_by(|one, other| one.0.total_cmp(&other.0))
            .expect("there are four");
        let least = |amounts: [f64; 4]| amounts.into_iter().fold(f64::INFINITY, f64::min);
        let workload = |index: usize| {
            let (agents, tokens_per_turn) = (self.agents[index], self.tokens_per_turn[index]);
            let most_within = |usable: f64| {
                let more = units
                    .map(|unit| (usable * limit[unit] - required[unit]) / per_agent(index)[unit]);
                (agents as f64 + least(more) + TOLERANCE) as u64
            };
            Workload {
                agents,
                tokens_per_turn,
                turns_per_minute: self.turns_per_minute[index],
                calls_per_minute: least(units.map(|unit| limit[unit] / turns[index][unit])) as u64,
                max_agents: most_within(1.0),
                max_agents_without_coordinator: most_within(USABLE_ALONE),
                max_agents_with_coordinator: most_within(USABLE_COORDINATED),
            }
        };
        Ok(Plan {
            model: self.model.clone(),
            // A turn is nearly all input.
            limit_tpm: limit_of(&[Resource::Tokens, Resource::InputTokens]),
            limit_combined_tpm: limit_of(&[Resource::Tokens]),
            limit_rpm: limit_of(&[Resource::Requests]),
            limit_input_tpm: limit_of(&[Resource::InputTokens]),
            limit_output_tpm: limit_of(&[Resource::OutputTokens]),
            required_rpm: Amount(required[0]),
            required_tpm: Amount(required[1]),
            required_input_tpm: Amount(required[2]),
            required_output_tpm: Amount(required[3]),
            headroom: ((1.0 - load) * 1e9).round() / 1e9,
            binding_limit: binding.as_str(),
            fits_without_coordinator: load <= USABLE_ALONE + TOLERANCE,
            fits_with_coordinator: load <= USABLE_COORDINATED + TOLERANCE,
            workloads: (0..count).map(workload).collect(),
        })
    }

    /// What one turn of a workload is charged, by measure.
    fn turn(&self, index: usize, limits: &ModelConfig) -> Result<[f64; 4]> {
        let (size, part) =
            (self.tokens_per_turn[index], |parts: &[u64]| parts.get(index).copied().unwrap_or(0));
        let (output, cached) = (part(&self.output_per_turn), part(&self.cached_per_turn));
        ensure!(
            output + cached <= size,
            "--tokens-per-turn includes the output and the cached input, so it cannot be less than they are"
        );
        // What a pool would learn is unknown here, so its priors hold.
        let pool = &limits.pool;
        let is_cached_input_free = match pool.cached_input {
            CachedInput::Learn => pool.priors.cached_input_is_free,
            setting => setting == CachedInput::Free,
        };
        let input = size - output - if is_cached_input_free { cached } else { 0 };
        let is_cap_ignored =
            pool.output_cap == OutputCap::Learn && pool.priors.output_cap_is_ignored;
        let output = output.max(match pool.get_nonrefundable_cap().filter(|_| !is_cap_ignored) {
            Some(OutputCap::Minimum) => self.output_cap.saturating_sub(input),
            Some(_) => self.output_cap,
            None => 0,
        });
        let bounds = [
            (size, limits.context_tokens),
            (input + output, limits.tokens),
            (input, limits.input_tokens),
        ];
        if let Some(largest) =
            bounds.into_iter().filter_map(|(size, most)| most.filter(|most| size > *most)).min()
        {
            anyhow::bail!(
                "a turn of {size} tokens can never fit {}: the maximum is {largest}",
                self.model
            );
        }
        Ok([1, input + output, input, output].map(|amount| amount as f64))
    }
}

fn print(plan: &Plan) {
    println!("{}, per minute:", plan.model);
    let line = |name: &str, required: &Amount, limit: Option<f64>| {
        println!(
            "  {name:9} {} of {}",
            grouped(required.0),
            limit.map_or("no limit".into(), grouped)
        );
    };
    if plan.limit_input_tpm.is_none() || plan.limit_combined_tpm.is_some() {
        line("tokens", &plan.required_tpm, plan.limit_combined_tpm);
    }
    if plan.limit_input_tpm.or(plan.limit_output_tpm).is_some() {
        line("input", &plan.required_input_tpm, plan.limit_input_tpm);
        line("output", &plan.required_output_tpm, plan.limit_output_tpm);
    }
    line("requests", &plan.required_rpm, plan.limit_rpm);
    let (percent, binding) = (
        table::percent(plan.headroom.abs()).replace(".0%", "%"),
        plan.binding_limit.replace('_', " "),
    );
    match plan.headroom {
        0.0.. => println!("That leaves {percent} headroom; {binding} bind first.\n"),
        _ => println!("That is over the limit on {binding} by {percent}.\n"),
    }
    let alone = if plan.fits_without_coordinator { "fits" } else { "does not fit; expect 429s" };
    let coordinated =
        if plan.fits_with_coordinator { "fits" } else { "does not fit; calls will queue" };
    println!("Without a coordinator, keeping 40% headroom: {alone}.");
    println!("With one, using 90% of the pool: {coordinated}.");
    let rows = plan.workloads.iter().map(|load| {
        let name = format!(
            "{} × {} × {}",
            load.agents,
            grouped(load.tokens_per_turn as f64),
            load.turns_per_minute
        );
        let counts = [
            load.calls_per_minute,
            load.max_agents_without_coordinator,
            load.max_agents_with_coordinator,
            load.max_agents,
        ];
        Vec::from_iter([name].into_iter().chain(counts.map(|count| grouped(count as f64))))
    });
    let header = [
        "Agents × tokens × turns",
        "Calls a minute\nat this size",
        "Most agents\nwithout",
        "Most agents\nwith one",
        "Most agents\nat the limit",
    ];
    println!("{}", table::numbers(1, header, rows));
}

fn grouped(amount: f64) -> String {
    indicatif::HumanFloatCount((amount * 100.0).round() / 100.0).to_string()
}

/// Takes `300000`, `300,000`, `300_000`, `300k` and `1.5M`.
fn parse_amount(text: &str) -> Result<f64> {
    let text = text.trim().to_ascii_lowercase();
    let (digits, scale) = match (text.strip_suffix('k'), text.strip_suffix('m')) {
        (Some(digits), _) => (digits.trim_end(), 1e3),
        (_, Some(digits)) => (digits.trim_end(), 1e6),
        _ => (&*text, 1.0),
    };
    let mut groups = digits.split('.').next().unwrap_or_default().split(',');
    let is_grouped =
        !digits.starts_with("0,") && groups.by_ref().skip(1).all(|group| group.len() == 3);
    ensure!(is_grouped, "a comma separates thousands; write a fraction with a point, as in 1.5");
    let amount = digits.replace([',', '_'], "").parse().map(|number: f64| number * scale);
    let amount = amount.ok().filter(|&amount| amount > 0.0 && amount <= MAX_AMOUNT);
    amount.context("use a number above 0 and up to a trillion, such as 12, 300k or 300,000")
}

fn parse_part(text: &str) -> Result<u64> {
    if text.trim() == "0" { Ok(0) } else { parse_count(text) }
}

fn parse_count(text: &str) -> Result<u64> {
    let amount = parse_amount(text)?;
    let is_plain_fraction =
        text.contains('.') && text.trim().ends_with(|last: char| last.is_ascii_digit());
    ensure!(!is_plain_fraction && amount >= 1.0, "use a whole number; a comma separates thousands");
    Ok(amount.round() as u64)
}
