//! The `[upstreams]` tables. They say where keys are, and only a gateway looks there.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use http::HeaderMap;
use quotapool_admission::Name;
use quotapool_proto::profile::Profile;
use toml::Spanned;

use super::{
    ConfigError, ShareObjects,
    file::{self, Source},
};

#[derive(Clone, Debug)]
pub struct UpstreamConfig {
    pub name: Name,
    /// Absent to infer it from the URL's host.
    pub profile: Option<&'static Profile>,
    pub url: Located<String>,
    pub models: Vec<Name>,
    /// Absent if callers' own keys pass through.
    pub key: Option<Located<KeySource>>,
    /// Without slashes at either end.
    pub allow_paths: Vec<String>,
    pub headers: HeaderMap,
    pub share_objects: ShareObjects,
    pub allow_ids: Vec<Name>,
    /// Absent to encrypt object IDs with a secret that is derived from `key`.
    pub id_key: Option<Located<KeySource>>,
}

/// A setting with its file, line and key, for an error that shows only when it is used.
#[derive(Clone, Debug)]
pub struct Located<T> {
    pub value: T,
    pub location: String,
}

#[derive(Clone, Debug)]
pub enum KeySource {
    Variable(String),
    File(PathBuf),
}

pub(super) fn build_upstreams(
    source: &Source,
    tables: &BTreeMap<Name, file::Upstream>,
) -> Result<Vec<UpstreamConfig>, ConfigError> {
    let patterns = tables.iter().flat_map(|(name, table)| {
        let models = table.models.get_ref().iter();
        models.map(move |model| (format!("upstreams.{name}.models"), model.get_ref(), model.span()))
    });
    source.forbid_overlaps(&Vec::from_iter(patterns))?;
    tables.iter().map(|(name, table)| build_upstream(source, name, table)).collect()
}

fn build_upstream(
    source: &Source,
    name: &Name,
    table: &file::Upstream,
) -> Result<UpstreamConfig, ConfigError> {
    let format_location =
        |span, key: &str| source.format_location(Some(span), &format!("upstreams.{name}.{key}"));
    let build_error = |span, key: &str, message: &str| {
        ConfigError(format!("{}: {message}", format_location(span, key)))
    };
    if table.models.get_ref().is_empty() {
        return Err(build_error(
            table.models.span(),
            "models",
            "list a name or a pattern, such as \"gpt-*\"",
        ));
    }
    let is_variable = |name: &str| {
        !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    // No message repeats the value: it may be the key itself, pasted by mistake.
    let parse_key_source = |prefix,
                            variable: &Option<Spanned<String>>,
                            file: &Option<Spanned<String>>| {
        let [variable_key, file_key] = ["env", "file"].map(|suffix| format!("{prefix}_{suffix}"));
        match (variable, file) {
            (Some(_), Some(file)) => {
                let message = format!("give `{variable_key}` or `{file_key}`, not both");
                Err(build_error(file.span(), &file_key, &message))
            }
            (Some(variable), None) if !is_variable(variable.get_ref()) => {
                let message = "must be the name of an environment variable, not the key itself";
                Err(build_error(variable.span(), &variable_key, message))
            }
            (Some(variable), None) => Ok(Some(Located {
                value: KeySource::Variable(variable.get_ref().clone()),
                location: format_location(variable.span(), &variable_key),
            })),
            (None, Some(file)) => Ok(Some(Located {
                value: KeySource::File(Path::new(source.name).with_file_name(file.get_ref())),
                location: format_location(file.span(), &file_key),
            })),
            (None, None) => Ok(None),
        }
    };
    let parse_header = |(name, value): (&String, &Spanned<String>)| {
        let header = name.parse().ok().zip(value.get_ref().parse().ok());
        let message = format!("{name:?} or its value is not valid in an HTTP header");
        header.ok_or_else(|| build_error(value.span(), "headers", &message))
    };
    let parse_path = |path: &Spanned<String>| {
        let plain = path.get_ref().trim_matches('/');
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/_-".contains(&byte);
        if plain.is_empty() || !plain.bytes().all(is_plain) {
            let message = "must name paths beneath the base URL, such as \"files\"";
            return Err(build_error(path.span(), "allow_paths", message));
        }
        Ok(plain.strip_prefix("v1/").unwrap_or(plain).to_owned())
    };
    Ok(UpstreamConfig {
        name: name.clone(),
        profile: table.provider.map(|provider| provider.0),
        url: Located {
            value: table.url.get_ref().clone(),
            location: format_location(table.url.span(), "url"),
        },
        models: table.models.get_ref().iter().map(|model| model.get_ref().clone()).collect(),
        key: parse_key_source("key", &table.key_env, &table.key_file)?,
        id_key: parse_key_source("id_key", &table.id_key_env, &table.id_key_file)?,
        headers: table.headers.iter().map(parse_header).collect::<Result<_, _>>()?,
        share_objects: table.share_objects,
        allow_ids: table.allow_ids.clone(),
        allow_paths: table.allow_paths.iter().map(parse_path).collect::<Result<_, _>>()?,
    })
}
