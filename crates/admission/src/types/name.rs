//! Names of teams, models and callers.

use std::{borrow::Borrow, fmt, ops::Deref, sync::Arc};

use serde::{Deserialize, Serialize};

const MAX_NAME_BYTES: usize = 128;

/// A name that is safe in a Redis key, where braces would choose the Cluster slot, and in a log line.
#[derive(Clone, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(try_from = "String")]
pub struct Name(Arc<str>);

impl Name {
    pub fn new(name: &str) -> Result<Self, String> {
        if name.is_empty() || name.len() > MAX_NAME_BYTES {
            Err(format!("a name must be 1 to {MAX_NAME_BYTES} bytes long, not {}", name.len()))
        } else if name.contains(|c: char| c == '{' || c == '}' || c.is_control()) {
            Err(format!("the name {name:?} may not contain braces or control characters"))
        } else {
            Ok(Self(name.into()))
        }
    }

    /// In a pattern, `*` matches any text.
    pub fn is_pattern(&self) -> bool {
        self.contains('*')
    }

    /// Whether `name` equals this name, or matches it as a pattern.
    pub fn matches_name(&self, name: &str) -> bool {
        let mut parts = self.split('*');
        let Some(rest) = parts.next().and_then(|start| name.strip_prefix(start)) else {
            return false;
        };
        let Some(end) = parts.next_back() else { return rest.is_empty() };
        let between = rest.strip_suffix(end);
        between
            .and_then(|text| parts.try_fold(text, |text, part| Some(text.split_once(part)?.1)))
            .is_some()
    }

    /// Whether some name matches both.
    pub fn overlaps(&self, other: &Self) -> bool {
        match [self, other].map(|name| name.split_once('*').zip(name.rsplit_once('*'))) {
            [Some(((start, _), (_, end))), Some(((other_start, _), (_, other_end)))] => {
                (start.starts_with(other_start) || other_start.starts_with(start))
                    && (end.ends_with(other_end) || other_end.ends_with(end))
            }
            _ => self.matches_name(other) || other.matches_name(self),
        }
    }

    /// Sorts before every real name.
    pub(crate) fn min_value() -> Self {
        Self("".into())
    }
}

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        Self::new(&name)
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

/// Joins names for an error message, and truncates a long list.
pub fn format_names<'a>(names: impl ExactSizeIterator<Item = &'a Name>) -> String {
    const MAX_LISTED: usize = 20;
    let omitted_count = names.len().saturating_sub(MAX_LISTED);
    let listed = names.take(MAX_LISTED).map(Deref::deref).collect::<Vec<_>>().join(", ");
    if omitted_count > 0 { format!("{listed} and {omitted_count} more") } else { listed }
}

#[cfg(test)]
mod tests {
    use super::Name;

    #[test]
    fn a_wildcard_matches_any_text_and_patterns_overlap_if_one_name_matches_both() {
        let name = |text| Name::new(text).unwrap();
        for (one, other, overlaps) in [
            ("gpt-*", "gpt-5", true),
            ("gpt-*", "gpt", false),
            ("gpt-5", "gpt-5-mini", false),
            ("a*b*c", "abc", true),
            ("a*b*c", "ac", false),
            ("ab*ba", "aba", false),
            ("gpt-*", "*-mini", true),
            ("gpt-4*", "gpt-5*", false),
            ("*-mini", "*-nano", false),
            ("*", "é", true),
        ] {
            assert_eq!(name(one).overlaps(&name(other)), overlaps, "{one} {other}");
            assert_eq!(name(other).overlaps(&name(one)), overlaps, "{other} {one}");
        }
    }
}
