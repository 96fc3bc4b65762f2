//! Setting values that check themselves as they are read, so that an error has its line.

use std::time::Duration;

use quotapool_admission::{Limit, Resource};
use quotapool_proto::profile::Profile;
use serde::{Deserialize, Deserializer, de::Error};
use toml::Value;

const MAX_LIMIT: i64 = 1_000_000_000_000;
const MIN_PERIOD: Duration = Duration::from_secs(1);
const MAX_PERIOD: Duration = Duration::from_secs(24 * 3600);
const MIN_LEASE: Duration = Duration::from_millis(100);

/// Who besides its creator may use an object that was made with a held key.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum ShareObjects {
    #[default]
    None,
    Team,
    All,
}

/// What a coordinator does while Redis is unreachable.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum OnOutage {
    #[default]
    Share,
    Refuse,
}

/// What a token may do. All may read their team's status and usage.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    #[default]
    Caller,
    /// It reserves nothing.
    Viewer,
    /// It may also throttle.
    Admin,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub(super) struct Count(pub u64);

impl TryFrom<Value> for Count {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match value {
            Value::Integer(count @ 1..=MAX_LIMIT) => Ok(Self(count as u64)),
            _ => Err(format!("must be from 1 to {MAX_LIMIT}, written like 4_000_000, not {value}")),
        }
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Provider(pub &'static Profile);

impl TryFrom<String> for Provider {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        Profile::named(&name).map(Self)
    }
}

/// One entry of `limits`: amounts of one or more resources, and their period.
#[derive(Deserialize)]
#[serde(try_from = "LimitTable")]
pub(super) struct Limits(Vec<Limit>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LimitTable {
    requests: Option<Count>,
    tokens: Option<Count>,
    input_tokens: Option<Count>,
    output_tokens: Option<Count>,
    #[serde(default, deserialize_with = "deserialize_period")]
    per: Option<Duration>,
}

impl TryFrom<LimitTable> for Limits {
    type Error = &'static str;

    fn try_from(table: LimitTable) -> Result<Self, Self::Error> {
        let amounts = [
            (Resource::Requests, table.requests),
            (Resource::Tokens, table.tokens),
            (Resource::InputTokens, table.input_tokens),
            (Resource::OutputTokens, table.output_tokens),
        ];
        let build_limit = |(resource, count): (_, Option<Count>)| {
            Some(Limit { resource, amount: count?.0, period: table.per })
        };
        let limits = Vec::from_iter(amounts.into_iter().filter_map(build_limit));
        if limits.is_empty() {
            return Err(
                "give `requests`, `tokens`, `input_tokens` or `output_tokens` beside `per`",
            );
        }
        Ok(Self(limits))
    }
}

/// The limits of all entries. One whose period is the team's window follows that window.
pub(super) fn collect_limits(entries: &[Limits], window: Duration) -> Vec<Limit> {
    let limits = entries.iter().flat_map(|entry| &entry.0);
    Vec::from_iter(
        limits.map(|limit| Limit {
            period: limit.period.filter(|period| *period != window),
            ..*limit
        }),
    )
}

fn deserialize_number<'de, D: Deserializer<'de>>(
    input: D,
    is_valid: impl Fn(f64) -> bool,
    range: &str,
) -> Result<Option<f64>, D::Error> {
    let not_a_number = |_| Error::custom(format!("must be a number, {range}"));
    match f64::deserialize(input).map_err(not_a_number)? {
        number if is_valid(number) => Ok(Some(number)),
        number => Err(Error::custom(format!("must be {range}, not {number}"))),
    }
}

pub(super) fn deserialize_protected_share<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<f64>, D::Error> {
    deserialize_number(input, |share| (0.0..1.0).contains(&share), "at least 0 and below 1")
}

pub(super) fn deserialize_max_share<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<f64>, D::Error> {
    deserialize_number(input, |share| share > 0.0 && share <= 1.0, "above 0 and at most 1")
}

pub(super) fn deserialize_weight<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<f64>, D::Error> {
    deserialize_number(input, |weight| (0.001..=1000.0).contains(&weight), "from 0.001 to 1000")
}

fn deserialize_duration<'de, D: Deserializer<'de>>(
    input: D,
    min: Duration,
) -> Result<Option<Duration>, D::Error> {
    let no_period =
        |_: D::Error| Error::custom("must be a duration with its unit, such as \"60s\"");
    match humantime_serde::deserialize(input).map_err(no_period)? {
        // The ledger's clock counts whole milliseconds.
        period if (min..=MAX_PERIOD).contains(&period) => {
            Ok(Some(Duration::from_millis(period.as_millis() as u64)))
        }
        period => Err(Error::custom(format!("must be from {min:?} to 24h, not {period:?}"))),
    }
}

pub(super) fn deserialize_period<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<Duration>, D::Error> {
    deserialize_duration(input, MIN_PERIOD)
}

pub(super) fn deserialize_lease<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<Duration>, D::Error> {
    deserialize_duration(input, MIN_LEASE)
}

/// One digest, or a list of them during a rotation.
#[derive(Deserialize)]
#[serde(try_from = "toml::Value")]
pub(super) struct TokenDigests(pub Vec<[u8; 32]>);

impl TryFrom<toml::Value> for TokenDigests {
    type Error = &'static str;

    // The message leaves the value out: it may be the token itself, pasted by mistake.
    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let texts = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
        let digests = texts.iter().map(|text| hex::FromHex::from_hex(text.as_str()?).ok());
        let digests = digests.collect::<Option<Vec<_>>>().filter(|digests| !digests.is_empty());
        digests.map(Self).ok_or("must be 64 hex digits, or a list of such; `quotapool token` makes a token and its digest")
    }
}
