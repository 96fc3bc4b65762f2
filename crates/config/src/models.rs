//! A team's pools, from its tables, Meta's presets and the providers' profiles.

use std::{collections::BTreeMap, time::Duration};

use quotapool_admission::{Limit, Name, OutputCap, PoolSettings, Priors, Resource};
use quotapool_proto::profile::{CapCharge, Profile};
use toml::Spanned;

use super::{
    ConfigError, UpstreamConfig,
    file::{self, Source},
    presets::{PRESETS, Preset},
    values,
};

const DEFAULT_OUTPUT_TOKENS: u64 = 4096;
const UNLIMITED_REQUESTS: u64 = 1_000_000_000;

#[derive(Clone, Debug, PartialEq)]
pub struct ModelConfig {
    pub profile: &'static Profile,
    /// Other names and patterns that share this pool.
    pub aliases: Vec<Name>,
    pub requests: Option<u64>,
    pub tokens: Option<u64>,
    pub input_tokens: Option<u64>,
    pub context_tokens: Option<u64>,
    pub default_output_tokens: u64,
    /// Its limits include those above.
    pub pool: PoolSettings,
    /// The model whose limits this one is assumed to have, until the config gives its own.
    pub assumes_limits_of: Option<&'static str>,
}

/// Gives an empty table to each preset that has none, unless an alias matches it.
pub(super) fn add_presets(team: &mut file::Team) {
    for preset in &PRESETS {
        let mut aliases = team.models.values().flat_map(|table| &table.get_ref().aliases);
        if team.presets != Some(false)
            && !aliases.any(|alias| alias.get_ref().matches_name(preset.model))
        {
            let model = Name::new(preset.model).expect("a valid name");
            team.models.entry(model).or_insert_with(|| Spanned::new(0..0, file::Model::default()));
        }
    }
}

pub(super) fn find_preset(team: &file::Team, model: &str) -> Option<&'static Preset> {
    PRESETS.iter().find(|preset| preset.model == model && team.presets != Some(false))
}

pub(super) fn build_models(
    source: &Source,
    team_name: &Name,
    team: &file::Team,
    window: Duration,
    upstreams: &[UpstreamConfig],
) -> Result<BTreeMap<Name, ModelConfig>, ConfigError> {
    let format_key = |model: &Name| format!("teams.{team_name}.models.{model}");
    let (mut aliases, mut patterns) = (Vec::new(), Vec::new());
    for (model, table) in &team.models {
        patterns.extend(model.is_pattern().then(|| (format_key(model), model, table.span())));
        for alias in &table.get_ref().aliases {
            let (key, name) = (format!("{}.aliases", format_key(model)), alias.get_ref());
            let build_error =
                |message: &str| Err(source.build_error(Some(alias.span()), &key, message));
            if model.is_pattern() {
                return build_error(
                    "a pattern gives each model its own pool; name the table plainly",
                );
            } else if name != model && !name.is_pattern() && team.models.contains_key(name) {
                return build_error(&format!(
                    "{name} has a table of its own; remove one of the two"
                ));
            }
            aliases.push((key, name, alias.span()));
        }
    }
    source.forbid_overlaps(&aliases)?;
    source.forbid_overlaps(&patterns)?;

    let build_model = |(model, table): (&Name, &Spanned<file::Model>)| {
        let preset = find_preset(team, model);
        let named = table.get_ref().provider.map(|provider| provider.0);
        let profile = named.or_else(|| {
            find_upstream_profile(model, table.get_ref(), upstreams).filter(|_| preset.is_none())
        });
        let config =
            ModelConfig::new(table.get_ref(), preset, profile.unwrap_or(Profile::DEFAULT), window);
        if config.requests.is_none() && !model.is_pattern() && profile.is_none() {
            let message = "missing field `requests`; or name the `provider`, whose headers then give the limits";
            return Err(source.build_error(Some(table.span()), &format_key(model), message));
        }
        Ok((model.clone(), config))
    };
    team.models.iter().map(build_model).collect()
}

/// The provider that every upstream of a table's models names, if they agree.
fn find_upstream_profile(
    model: &Name,
    table: &file::Model,
    upstreams: &[UpstreamConfig],
) -> Option<&'static Profile> {
    let names = || table.aliases.iter().map(Spanned::get_ref).chain([model]);
    let serving = upstreams.iter().filter(|upstream| {
        upstream.models.iter().any(|served| names().any(|name| name.overlaps(served)))
    });
    let mut profiles = serving.map(|upstream| upstream.profile);
    let first = profiles.next()?;
    first.filter(|_| profiles.all(|profile| profile == first))
}

impl ModelConfig {
    /// The most that all limits on these resources allow a minute, in the long run.
    pub fn get_limit_per_minute(&self, resources: &[Resource], window: Duration) -> Option<f64> {
        let limits = self.pool.limits.iter().filter(|limit| resources.contains(&limit.resource));
        limits
            .map(|limit| limit.amount as f64 * 60.0 / limit.period.unwrap_or(window).as_secs_f64())
            .reduce(f64::min)
    }

    /// Only a lower limit that the provider's headers state can delay its calls.
    pub(super) fn build_unlimited(window: Duration) -> Self {
        let table = file::Model {
            requests: Some(values::Count(UNLIMITED_REQUESTS)),
            default_output_tokens: Some(values::Count(0)),
            ..file::Model::default()
        };
        Self::new(&table, None, Profile::DEFAULT, window)
    }

    /// A table amends the preset of its name, and the profile of its provider.
    fn new(
        table: &file::Model,
        preset: Option<&Preset>,
        profile: &'static Profile,
        window: Duration,
    ) -> Self {
        let get_count = |count: Option<values::Count>| count.map(|count| count.0);
        let requests = get_count(table.requests).or(preset.map(|preset| preset.requests));
        let tokens = get_count(table.tokens).or(preset.and_then(|preset| preset.tokens));
        let (input_tokens, output_tokens) =
            (get_count(table.input_tokens), get_count(table.output_tokens));
        // In a small pool the default cap would leave no capacity for input.
        let default_cap = DEFAULT_OUTPUT_TOKENS.min(tokens.map_or(u64::MAX, |tokens| tokens / 10));
        let assumed = preset.filter(|_| table.requests.or(table.tokens).is_none());
        let per_window = Resource::ALL
            .into_iter()
            .zip([requests, tokens, input_tokens, output_tokens])
            .filter_map(|(resource, amount)| {
                Some(Limit { resource, amount: amount?, period: None })
            });
        Self {
            profile,
            aliases: table.aliases.iter().map(|alias| alias.get_ref().clone()).collect(),
            requests,
            tokens,
            input_tokens,
            context_tokens: get_count(table.context_tokens)
                .or(preset.and_then(|preset| preset.context_tokens)),
            default_output_tokens: get_count(table.default_output_tokens).unwrap_or(default_cap),
            pool: PoolSettings {
                limits: per_window.chain(values::collect_limits(&table.limits, window)).collect(),
                is_token_bucket: profile.refills,
                subwindow_count: profile.request_checks,
                is_free_of_background_limits: profile.max_background_bytes.is_none(),
                protected_share: table.protected_share.unwrap_or(0.0),
                is_shadow: table.shadow,
                output_cap: table.output_cap.unwrap_or_default(),
                completion_accounting: table.finish_ledger.unwrap_or_default(),
                cached_input: table.cached_input.unwrap_or_default(),
                cache_ttl: table.cache_ttl.unwrap_or(window * profile.cache_ttl_minutes),
                stops_on_disconnect: profile.stops_on_disconnect,
                priors: Priors {
                    cached_input_is_free: profile.cached_input_is_free,
                    output_cap_is_ignored: profile.output_cap_is_ignored,
                    nonrefundable_cap: match profile.cap {
                        CapCharge::Refunded => None,
                        CapCharge::Minimum => Some(OutputCap::Minimum),
                        CapCharge::Whole => Some(OutputCap::Kept),
                    },
                    counts_on_arrival: profile.counts_on_arrival,
                },
                cross_traffic: table.outside_traffic,
            },
            assumes_limits_of: assumed.and_then(|preset| preset.assumes_limits_of),
        }
    }
}
