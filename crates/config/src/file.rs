//! The TOML file as it is written, and the locations of its errors.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use quotapool_admission::{CachedInput, CompletionAccounting, CrossTrafficPolicy, Name, OutputCap};
use serde::Deserialize;
use toml::Spanned;

use super::{
    ConfigError,
    values::{self, Count, Limits, OnOutage, Provider, Role, ShareObjects, TokenDigests},
};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct File {
    pub teams: BTreeMap<Name, Spanned<Team>>,
    pub callers: BTreeMap<Name, Caller>,
    pub upstreams: BTreeMap<Name, Upstream>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Team {
    #[serde(deserialize_with = "values::deserialize_period")]
    pub window: Option<Duration>,
    #[serde(deserialize_with = "values::deserialize_lease")]
    pub lease: Option<Duration>,
    #[serde(deserialize_with = "values::deserialize_lease")]
    pub background_lease: Option<Duration>,
    pub background_submissions: Option<Count>,
    pub on_outage: OnOutage,
    pub presets: Option<bool>,
    pub models: BTreeMap<Name, Spanned<Model>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Model {
    pub provider: Option<Provider>,
    #[serde(default)]
    pub aliases: Vec<Spanned<Name>>,
    pub requests: Option<Count>,
    pub tokens: Option<Count>,
    pub input_tokens: Option<Count>,
    pub output_tokens: Option<Count>,
    #[serde(default)]
    pub limits: Vec<Limits>,
    pub context_tokens: Option<Count>,
    pub default_output_tokens: Option<Count>,
    #[serde(default, deserialize_with = "values::deserialize_protected_share")]
    pub protected_share: Option<f64>,
    #[serde(default)]
    pub shadow: bool,
    pub cached_input: Option<CachedInput>,
    #[serde(default, deserialize_with = "values::deserialize_period")]
    pub cache_ttl: Option<Duration>,
    pub output_cap: Option<OutputCap>,
    pub finish_ledger: Option<CompletionAccounting>,
    #[serde(default)]
    pub outside_traffic: CrossTrafficPolicy,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Upstream {
    pub provider: Option<Provider>,
    pub url: Spanned<String>,
    pub models: Spanned<Vec<Spanned<Name>>>,
    pub key_env: Option<Spanned<String>>,
    pub key_file: Option<Spanned<String>>,
    #[serde(default)]
    pub allow_paths: Vec<Spanned<String>>,
    #[serde(default)]
    pub headers: BTreeMap<String, Spanned<String>>,
    #[serde(default)]
    pub share_objects: ShareObjects,
    #[serde(default)]
    pub allow_ids: Vec<Name>,
    pub id_key_env: Option<Spanned<String>>,
    pub id_key_file: Option<Spanned<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Caller {
    pub team: Option<Spanned<Name>>,
    #[serde(default)]
    pub role: Role,
    pub token_sha256: Spanned<TokenDigests>,
    #[serde(default)]
    pub max_priority: MaxPriority,
    #[serde(default, deserialize_with = "values::deserialize_weight")]
    pub weight: Option<f64>,
    #[serde(default, deserialize_with = "values::deserialize_max_share")]
    pub max_share: Option<f64>,
    #[serde(default)]
    pub limits: Vec<Limits>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum MaxPriority {
    Low,
    #[default]
    Normal,
    High,
}

/// A file's name and text, to locate an error.
pub(super) struct Source<'a> {
    pub name: &'a str,
    pub text: &'a str,
}

impl Source<'_> {
    pub fn parse_file(&self) -> Result<File, ConfigError> {
        let convert_error =
            |error: toml::de::Error| self.build_error(error.span(), "", error.message());
        serde_path_to_error::deserialize(
            toml::Deserializer::parse(self.text).map_err(convert_error)?,
        )
        .map_err(|error| {
            let key = error.path().to_string().replace(".$__serde_spanned_private_value", "");
            let message = error.inner().message();
            let field = message.strip_prefix("unknown field `").unwrap_or_default();
            let is_split = field.starts_with(|first: char| first.is_ascii_digit());
            let message = if is_split { "a name with a dot in it needs quotes" } else { message };
            self.build_error(error.inner().span(), &key, message)
        })
    }

    pub fn build_error(&self, span: Option<Range<usize>>, key: &str, message: &str) -> ConfigError {
        ConfigError(format!("{}: {message}", self.format_location(span, key)))
    }

    /// Names the first of these patterns, each with its table's key, that overlaps another table's.
    pub fn forbid_overlaps(
        &self,
        patterns: &[(String, &Name, Range<usize>)],
    ) -> Result<(), ConfigError> {
        let mut patterns = Vec::from_iter(patterns);
        patterns.sort_by_key(|(.., span)| span.start);
        for (index, (key, pattern, span)) in patterns.iter().enumerate() {
            let mut earlier = patterns[..index].iter();
            if let Some((other_key, other, _)) =
                earlier.find(|(other_key, other, _)| other_key != key && other.overlaps(pattern))
            {
                let message = format!(
                    "\"{pattern}\" overlaps \"{other}\" of `{other_key}`, so a model could belong to both"
                );
                return Err(self.build_error(Some(span.clone()), key, &message));
            }
        }
        Ok(())
    }

    pub fn format_location(&self, span: Option<Range<usize>>, key: &str) -> String {
        let before = &self.text.as_bytes()[..span.map_or(0, |span| span.start)];
        let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
        // A syntax error has no parsed key, so it gets the text before the line's `=`.
        let get_line_key = || self.text.lines().nth(line - 1)?.split(['=', '\r']).next();
        let key = if key.is_empty() { get_line_key().unwrap_or_default().trim() } else { key };
        format!("{}, line {line}, `{key}`", self.name)
    }
}
