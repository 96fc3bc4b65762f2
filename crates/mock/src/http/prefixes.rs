//! Cuts a prompt into the prefixes that may be cached. A prefix ends with a message.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::Value;

use super::request::tokens;
use crate::Prefix;

/// The prefixes of a prompt made of `parts`, the longest last. A chained call's prompt starts with
/// `inherited`.
pub(super) fn list_prefixes(inherited: Option<Prefix>, parts: &[&mut Value]) -> Vec<Prefix> {
    let mut hasher = DefaultHasher::new();
    let mut token_count = inherited.map_or(0, |prefix| prefix.tokens);
    inherited.map(|prefix| prefix.digest).hash(&mut hasher);
    let prefixes = parts.iter().map(|part| {
        part.hash(&mut hasher);
        token_count += tokens(part);
        Prefix { digest: hasher.finish(), tokens: token_count }
    });
    inherited.into_iter().chain(prefixes).collect()
}

/// Removes Anthropic's `cache_control` markers, which are no part of a prefix. Returns whether there were any.
pub(super) fn remove_cache_markers(value: &mut Value) -> bool {
    match value {
        Value::Array(items) => {
            items.iter_mut().fold(false, |found, item| remove_cache_markers(item) | found)
        }
        Value::Object(fields) => {
            let has_marker = fields.remove("cache_control").is_some();
            fields.values_mut().fold(has_marker, |found, item| remove_cache_markers(item) | found)
        }
        _ => false,
    }
}
