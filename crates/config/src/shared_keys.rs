//! Teams whose calls are made with one held key, and so share one provider quota.

use std::collections::BTreeMap;

use quotapool_admission::Name;
use toml::Spanned;

use super::{
    ConfigError, UpstreamConfig,
    file::{self, Source},
    models::find_preset,
    values::Count,
};

type Teams = BTreeMap<Name, Spanned<file::Team>>;

/// Requires each such team to write its own amounts. A preset amount that it leaves out is divided equally.
pub(super) fn divide_quotas(
    source: &Source,
    teams: &mut Teams,
    upstreams: &[UpstreamConfig],
) -> Result<(), ConfigError> {
    let mut divisors = Vec::new();
    for upstream in upstreams.iter().filter(|upstream| upstream.key.is_some()) {
        for (team_name, team) in &*teams {
            let tables = || list_tables(team.get_ref(), &upstream.models);
            let has_any_amount = tables().any(|(_, table)| has_amount(table.get_ref()));
            for (model, table) in tables() {
                let names = Vec::from_iter(list_names(model, table.get_ref()).cloned());
                let sharing =
                    Vec::from_iter(teams.iter().filter(|(_, other)| {
                        list_tables(other.get_ref(), &names).next().is_some()
                    }));
                let Some((other_name, _)) = sharing.iter().find(|(name, _)| *name != team_name)
                else {
                    continue;
                };
                let is_unwritten_preset = table.span().is_empty();
                if !(has_amount(table.get_ref()) || is_unwritten_preset && has_any_amount) {
                    let message = format!(
                        "the teams {team_name} and {other_name} would each get the whole quota of {model}, \
                         but the upstream {} holds one key for both. A team is one provider account. \
                         Make them callers of one team, or write each team's own `requests` and `tokens`",
                        upstream.name
                    );
                    let span = if is_unwritten_preset { team.span() } else { table.span() };
                    return Err(source.build_error(
                        Some(span),
                        &format!("teams.{team_name}"),
                        &message,
                    ));
                }
                divisors.push((team_name.clone(), model.clone(), sharing.len() as u64));
            }
        }
    }
    for (team_name, model, team_count) in divisors {
        let team = teams.get_mut(&team_name).expect("it was just listed").get_mut();
        let Some(preset) = find_preset(team, &model) else { continue };
        let table = team.models.get_mut(&model).expect("it was just listed").get_mut();
        let divide = |amount: u64| Count((amount / team_count).max(1));
        table.requests.get_or_insert(divide(preset.requests));
        table.tokens = table.tokens.or(preset.tokens.map(divide));
    }
    Ok(())
}

fn has_amount(table: &file::Model) -> bool {
    table.requests.or(table.tokens).or(table.input_tokens).or(table.output_tokens).is_some()
}

fn list_names<'a>(model: &'a Name, table: &'a file::Model) -> impl Iterator<Item = &'a Name> {
    table.aliases.iter().map(Spanned::get_ref).chain([model])
}

/// The team's tables that match any model of `patterns`.
fn list_tables<'a>(
    team: &'a file::Team,
    patterns: &'a [Name],
) -> impl Iterator<Item = (&'a Name, &'a Spanned<file::Model>)> {
    team.models.iter().filter(|(model, table)| {
        list_names(model, table.get_ref())
            .any(|name| patterns.iter().any(|pattern| pattern.overlaps(name)))
    })
}
