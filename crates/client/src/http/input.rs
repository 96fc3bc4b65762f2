//! A call's input: what is known of it beforehand, and what its usage then means.
//!
//! Providers differ on whether usage includes cache reads, and the history of a chain. Where the
//! provider's rule is unknown, a reply is charged the safe way, and the next turn asks for a count.

use quotapool_proto::{ResponseNote, Usage, UsageScope, profile::Profile};

use super::{
    reading::Reading,
    size::Size,
    usage::{Counts, Iterations},
};

/// A hosted tool that runs has the input read at least twice. This allows for a high estimate.
const REREAD_FACTOR: f64 = 1.8;
/// No turn of plain text comes to more than this many times its estimate, and this many tokens more.
const MAX_TURN_FACTOR: u64 = 2;
const MAX_TURN_EXTRA_TOKENS: u64 = 1000;

#[derive(Clone, Copy, Default)]
pub(super) struct Input {
    /// What the request itself holds.
    pub own: u64,
    /// What earlier turns of a chain bring along.
    pub inherited: u64,
    /// Earlier turns bring some along, but nobody could say how much.
    pub lacks_history: bool,
    /// The caller or the provider gave the sum, so it is no guess.
    pub is_counted: bool,
    pub may_shrink: bool,
    pub usage_scope: UsageScope,
    /// The provider's `input_tokens` is known to omit cache reads and writes.
    pub omits_cache_fields: bool,
    pub size: Size,
    /// A digest that all turns of a conversation share, or 0.
    pub session: u64,
}

pub(super) struct Measured {
    pub usage: Usage,
    /// What a call that chains from this one inherits.
    pub note: ResponseNote,
    /// What the request itself held, where that can be told from its history.
    pub own: Option<u64>,
    /// The input is summed over the rounds of a hosted tool.
    pub is_sum: bool,
}

impl Input {
    /// The request is gone, so it may have had hosted tools.
    pub fn of_background_call(note: &ResponseNote) -> Self {
        Self {
            own: note.context_tokens.saturating_sub(note.inherited_tokens),
            inherited: note.inherited_tokens,
            usage_scope: note.usage_scope(),
            session: note.session_id.parse().unwrap_or(0),
            size: Size { has_hosted_tools: true, ..Size::default() },
            ..Self::default()
        }
    }

    pub fn background_note(&self, reservation_id: String) -> ResponseNote {
        ResponseNote {
            context_tokens: self.tokens(),
            inherited_tokens: self.inherited,
            reservation_id,
            usage_scope: self.usage_scope.into(),
            recount: false,
            session_id: self.get_session_id(),
        }
    }

    pub fn get_session_id(&self) -> String {
        if self.session == 0 { String::new() } else { self.session.to_string() }
    }

    /// Has usage read by this provider's rules, where they are known.
    pub fn apply_profile(mut self, profile: &Profile) -> Self {
        self.omits_cache_fields = profile.reports_cache_separately;
        if profile.reports_chained_context {
            self.usage_scope = UsageScope::Context;
        }
        self
    }

    pub fn tokens(&self) -> u64 {
        self.own.saturating_add(self.inherited)
    }

    /// The part of the estimate that is neither shown by the request nor inherited.
    pub fn allowance(&self) -> u64 {
        self.own.saturating_sub(self.size.tokens().ceil() as u64)
    }

    /// Returns nothing unless the reply has real counts. Zeros stand in for those that it lacks.
    pub fn measure(&self, reading: &Reading) -> Option<Measured> {
        if let Some(iterations) = &reading.iterations {
            return Some(self.measure_iterations(iterations));
        }
        let Counts { output, total, .. } = reading.counts;
        let output = output.filter(|&tokens| tokens > 0 || !reading.output_began);
        let reported = self.reported_input(reading.counts);
        let known = reported.unwrap_or(0).saturating_add(output.unwrap_or(0));
        if known.max(total) == 0 || output.is_none() && total <= known {
            return None;
        }
        let input = reported.unwrap_or_else(|| match total.saturating_sub(known) {
            0 => self.tokens(),
            rest if output.is_some() => rest,
            rest => rest.min(self.tokens()),
        });
        // Reasoning may show only in the total, and is no part of the context.
        let unlisted = total.saturating_sub(input.saturating_add(output.unwrap_or(0)));
        let mut measured = self.with_history(input, output.unwrap_or(0));
        measured.usage.output_tokens = measured.usage.output_tokens.saturating_add(unlisted);
        measured.usage.cached_input_tokens = reading.counts.cache_reads.min(input);
        measured.own = measured.own.filter(|_| reported.is_some());
        Some(measured)
    }

    fn measure_iterations(&self, iterations: &Iterations) -> Measured {
        let note = ResponseNote {
            context_tokens: iterations.context_tokens.saturating_sub(self.size.preamble as u64),
            session_id: self.get_session_id(),
            ..ResponseNote::default()
        };
        Measured { usage: iterations.usage, note, own: None, is_sum: true }
    }

    /// Without a known rule, the cache fields are added if they must have been left out, or if that is
    /// nearer the estimate.
    pub fn reported_input(&self, counts: Counts) -> Option<u64> {
        let input = counts.input.unwrap_or(0);
        let adds_cache = self.omits_cache_fields
            || input < counts.cache
            || self.is_nearer_with(input, counts.cache);
        let input = input.saturating_add(if adds_cache { counts.cache } else { 0 });
        (input > 0).then_some(input)
    }

    fn is_nearer_with(&self, reported: u64, part: u64) -> bool {
        reported.saturating_add(part).abs_diff(self.tokens()) < reported.abs_diff(self.tokens())
    }

    fn with_history(&self, reported: u64, output_tokens: u64) -> Measured {
        let largest_turn =
            self.own.saturating_mul(MAX_TURN_FACTOR).saturating_add(MAX_TURN_EXTRA_TOKENS);
        let shows_history = reported > largest_turn && self.size.files == 0;
        let lacks_inherited = !shows_history
            && match self.usage_scope {
                UsageScope::Context => false,
                UsageScope::Turn => self.inherited > 0,
                UsageScope::Unspecified => self.is_nearer_with(reported, self.inherited),
            };
        let input_tokens =
            reported.saturating_add(if lacks_inherited { self.inherited } else { 0 });
        let is_sum = self.size.has_hosted_tools
            && input_tokens as f64 > REREAD_FACTOR * self.tokens() as f64;
        let is_telling = self.inherited > largest_turn && !is_sum;
        let usage_scope = match lacks_inherited {
            // Only a count shows that the history was left out, rather than dropped.
            true if is_telling && self.is_counted && !self.may_shrink => UsageScope::Turn,
            false if is_telling && shows_history && reported >= self.inherited => {
                UsageScope::Context
            }
            _ => self.usage_scope,
        };
        let has_shrunk = !lacks_inherited && reported < self.inherited;
        let is_context =
            !is_sum && (!self.lacks_history || shows_history || usage_scope == UsageScope::Context);
        let context = input_tokens.saturating_sub(self.own.min(self.size.preamble as u64));
        let note = ResponseNote {
            context_tokens: if is_context { context.saturating_add(output_tokens) } else { 0 },
            usage_scope: usage_scope.into(),
            session_id: self.get_session_id(),
            recount: match usage_scope {
                UsageScope::Context => false,
                UsageScope::Turn => self.may_shrink || has_shrunk,
                UsageScope::Unspecified => lacks_inherited || has_shrunk,
            },
            ..ResponseNote::default()
        };
        let own = input_tokens.checked_sub(self.inherited).filter(|_| !self.lacks_history);
        Measured {
            usage: Usage { input_tokens, output_tokens, ..Usage::default() },
            note,
            own,
            is_sum,
        }
    }
}
