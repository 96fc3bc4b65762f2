//! Teams, pools, callers and upstreams: from a TOML file, or Meta's published limits.

mod file;
mod models;
mod presets;
mod shared_keys;
mod upstreams;
mod values;

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
    sync::Arc,
    time::Duration,
};

use quotapool_admission::{CallerPolicy, Limit, Name, Priority, Resource, TeamSettings};
use toml::Spanned;

use self::file::Source;
pub use self::{
    models::ModelConfig,
    upstreams::{KeySource, Located, UpstreamConfig},
    values::{OnOutage, Role, ShareObjects},
};

/// Ends the name under which calls to a model with no pool are metered.
pub const NO_POOL_SUFFIX: &str = " (no pool)";
const DEFAULT_TEAM: &str = "default";
const EVERY_TEAM: &str = "*";
const DEFAULT_WINDOW: Duration = Duration::from_secs(60);
const MIN_DEFAULT_LEASE: Duration = Duration::from_secs(1);
const BACKGROUND_LEASE_WINDOWS: u32 = 10;
const DEFAULT_BACKGROUND_SUBMISSIONS: u64 = 600;

/// An error in a config file, with its file, line and key.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

#[derive(Clone, Debug)]
pub struct Config {
    pub teams: BTreeMap<Name, Arc<TeamConfig>>,
    /// By the SHA-256 digest of the bearer token. Any entry turns authentication on.
    pub callers: HashMap<[u8; 32], Arc<Caller>>,
    /// Only gateways use these.
    pub upstreams: Vec<UpstreamConfig>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TeamConfig {
    pub name: Name,
    pub window: Duration,
    pub lease: Duration,
    pub background_lease: Duration,
    pub background_submissions: u64,
    pub on_outage: OnOutage,
    /// By name or by pattern.
    pub models: BTreeMap<Name, ModelConfig>,
    /// For each name that ends with [`NO_POOL_SUFFIX`].
    pub without_pool: ModelConfig,
}

#[derive(Debug)]
pub struct Caller {
    pub name: Name,
    /// Absent for a viewer or an admin of every team.
    pub team: Option<Name>,
    pub role: Role,
    pub max_priority: Priority,
    pub policy: Arc<CallerPolicy>,
}

impl Default for Config {
    fn default() -> Self {
        Self::parse("", "").expect("an empty file is valid")
    }
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        let name = path.display().to_string();
        match std::fs::read_to_string(path) {
            Ok(text) => Self::parse(&text, &name),
            Err(error) => Err(ConfigError(format!("cannot read the config file {name}: {error}"))),
        }
    }

    pub fn parse(text: &str, file_name: &str) -> Result<Self, ConfigError> {
        let source = Source { name: file_name, text };
        let mut file = source.parse_file()?;
        if file.teams.is_empty() {
            let name = Name::new(DEFAULT_TEAM).expect("a valid name");
            file.teams.insert(name, Spanned::new(0..0, file::Team::default()));
        }
        let upstreams = upstreams::build_upstreams(&source, &file.upstreams)?;
        file.teams.values_mut().for_each(|team| models::add_presets(team.get_mut()));
        shared_keys::divide_quotas(&source, &mut file.teams, &upstreams)?;
        let mut config = Self { teams: BTreeMap::new(), callers: HashMap::new(), upstreams };
        for (name, team) in file.teams {
            config.add_team(&source, name, team)?;
        }
        for (name, caller) in file.callers {
            config.add_caller(&source, name, caller)?;
        }
        Ok(config)
    }

    /// The team of that name. No name means `default`, or the only team.
    pub fn find_team(&self, name: &str) -> Result<&Arc<TeamConfig>, String> {
        let only = self.teams.values().next().filter(|_| name.is_empty() && self.teams.len() == 1);
        let name = if name.is_empty() { DEFAULT_TEAM } else { name };
        only.or(self.teams.get(name)).ok_or_else(|| {
            format!(
                "there is no team {name:?}; the teams are {}",
                quotapool_admission::format_names(self.teams.keys())
            )
        })
    }

    fn add_team(
        &mut self,
        source: &Source,
        name: Name,
        team: Spanned<file::Team>,
    ) -> Result<(), ConfigError> {
        let (span, team) = (team.span(), team.into_inner());
        let window = team.window.unwrap_or(DEFAULT_WINDOW);
        let models = models::build_models(source, &name, &team, window, &self.upstreams)?;
        if models.is_empty() {
            let message = "has no models; add a table for one, or leave out `presets = false`";
            return Err(source.build_error(Some(span), &format!("teams.{name}"), message));
        }
        let lease = team.lease.unwrap_or((window / 2).max(MIN_DEFAULT_LEASE));
        let team = TeamConfig {
            name: name.clone(),
            window,
            lease,
            background_lease: team
                .background_lease
                .unwrap_or(lease.max(window * BACKGROUND_LEASE_WINDOWS)),
            background_submissions: team
                .background_submissions
                .map_or(DEFAULT_BACKGROUND_SUBMISSIONS, |count| count.0),
            on_outage: team.on_outage,
            models,
            without_pool: ModelConfig::build_unlimited(window),
        };
        self.teams.insert(name, Arc::new(team));
        Ok(())
    }

    fn add_caller(
        &mut self,
        source: &Source,
        name: Name,
        caller: file::Caller,
    ) -> Result<(), ConfigError> {
        let build_error = |span, key, message: String| {
            source.build_error(Some(span), &format!("callers.{name}.{key}"), &message)
        };
        let (team, span) = match &caller.team {
            Some(team) => (&**team.get_ref(), team.span()),
            None => ("", caller.token_sha256.span()),
        };
        let team = match (team, caller.role) {
            (EVERY_TEAM, Role::Caller) => {
                return Err(build_error(
                    span,
                    "team",
                    "only a viewer or an admin may have every team".into(),
                ));
            }
            (EVERY_TEAM, _) => None,
            _ => Some(self.find_team(team).map_err(|message| build_error(span, "team", message))?),
        };
        let policy = CallerPolicy {
            weight: caller.weight.unwrap_or(1.0),
            max_share: caller.max_share,
            limits: values::collect_limits(
                &caller.limits,
                team.map_or(DEFAULT_WINDOW, |team| team.window),
            ),
        };
        let entry = Caller {
            name: name.clone(),
            team: team.map(|team| team.name.clone()),
            role: caller.role,
            max_priority: match caller.max_priority {
                file::MaxPriority::Low => Priority::Low,
                file::MaxPriority::Normal => Priority::Normal,
                file::MaxPriority::High => Priority::High,
            },
            policy: policy.into(),
        };
        let entry = Arc::new(entry);
        for digest in &caller.token_sha256.get_ref().0 {
            if let Some(other) =
                self.callers.insert(*digest, entry.clone()).filter(|other| other.name != name)
            {
                let message =
                    format!("is also the digest of {}; give each its own token", other.name);
                return Err(build_error(caller.token_sha256.span(), "token_sha256", message));
            }
        }
        Ok(())
    }
}

impl TeamConfig {
    /// The name and settings of a model's pool: by its own table, then by an alias, then by a pattern.
    pub fn find_pool(&self, model: &str) -> Option<(Name, &ModelConfig)> {
        if let Some((name, config)) = self.models.get_key_value(model) {
            return Some((name.clone(), config));
        } else if model.ends_with(NO_POOL_SUFFIX) {
            return Some((Name::new(model).ok()?, &self.without_pool));
        }
        let (model, tables) = (Name::new(model).ok()?, || self.models.iter());
        match tables()
            .find(|(_, config)| config.aliases.iter().any(|alias| alias.matches_name(&model)))
        {
            Some((name, config)) => Some((name.clone(), config)),
            None => tables()
                .find(|(name, _)| name.matches_name(&model))
                .map(|(_, config)| (model, config)),
        }
    }

    /// This coordinator's settings for the team. The strictest of all coordinators' settings hold.
    pub fn to_settings(&self) -> TeamSettings {
        let submissions = Limit {
            resource: Resource::Requests,
            amount: self.background_submissions,
            period: None,
        };
        let no_pool_pattern = Name::new(&format!("*{NO_POOL_SUFFIX}")).expect("a valid name");
        TeamSettings {
            window: self.window,
            lease: self.lease,
            background_lease: self.background_lease,
            background_limits: vec![submissions],
            pools: self
                .models
                .iter()
                .chain([(&no_pool_pattern, &self.without_pool)])
                .map(|(name, model)| (name.clone(), model.pool.clone()))
                .collect(),
        }
    }
}
