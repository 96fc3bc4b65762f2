//! Parses the `usage` object of any API.

use quotapool_proto::{ModelUsage, Usage};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::fields::Fields;

const MAX_OTHER_MODELS: usize = 8;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Counts {
    pub input: Option<u64>,
    pub output: Option<u64>,
    /// Cache reads and writes that `/v1/messages` may or may not include in `input`.
    pub cache: u64,
    /// The input that was read from the cache, in any API.
    pub cache_reads: u64,
    /// It may include what no other count does, such as reasoning.
    pub total: u64,
}

/// The usage of an Anthropic call that ran models more than once, or only to compact its context.
#[derive(Debug)]
pub(super) struct Iterations {
    /// Of the model that was called, compaction included.
    pub usage: Usage,
    pub other_models: Vec<ModelUsage>,
    /// The size of the context at the end, or 0 if no message was written.
    pub context_tokens: u64,
}

/// Some providers write whole numbers with a decimal point.
#[derive(Deserialize)]
pub(super) struct UsageFields<'a> {
    input_tokens: Option<f64>,
    output_tokens: Option<f64>,
    prompt_tokens: Option<f64>,
    completion_tokens: Option<f64>,
    total_tokens: Option<f64>,
    cache_read_input_tokens: Option<f64>,
    cache_creation_input_tokens: Option<f64>,
    #[serde(borrow)]
    input_tokens_details: Option<&'a RawValue>,
    prompt_tokens_details: Option<&'a RawValue>,
    iterations: Option<&'a RawValue>,
    /// Only an iteration has these two.
    #[serde(rename = "type")]
    kind: Option<String>,
    model: Option<String>,
}

impl Counts {
    pub fn max(self, other: Self) -> Self {
        Self {
            input: self.input.max(other.input),
            output: self.output.max(other.output),
            cache: self.cache.max(other.cache),
            cache_reads: self.cache_reads.max(other.cache_reads),
            total: self.total.max(other.total),
        }
    }
}

impl UsageFields<'_> {
    pub fn get_counts(&self) -> Counts {
        let to_count = |number: Option<f64>| number.filter(|n| *n >= 0.0).map(|n| n as u64);
        let details = self.input_tokens_details.or(self.prompt_tokens_details);
        let cached_tokens = details.and_then(|details| Fields::inner(details, "cached_tokens"));
        let [reads, writes] =
            [self.cache_read_input_tokens, self.cache_creation_input_tokens].map(to_count);
        Counts {
            cache_reads: reads.max(to_count(cached_tokens)).unwrap_or(0),
            input: to_count(self.input_tokens).max(to_count(self.prompt_tokens)),
            output: to_count(self.output_tokens).max(to_count(self.completion_tokens)),
            cache: reads.unwrap_or(0).saturating_add(writes.unwrap_or(0)),
            total: to_count(self.total_tokens).unwrap_or(0),
        }
    }

    /// Returns nothing if the top-level counts are the whole usage.
    pub fn sum_iterations(&self) -> Option<Iterations> {
        let iterations: Vec<Self> = serde_json::from_str(self.iterations?.get()).ok()?;
        let is_kind = |iteration: &Self, kind| iteration.kind.as_deref() == Some(kind);
        if iterations.len() <= 1 && iterations.iter().all(|iteration| is_kind(iteration, "message"))
        {
            return None;
        }
        let fallback = iterations.iter().find(|iteration| is_kind(iteration, "fallback_message"));
        let fallback_model = fallback.and_then(|iteration| iteration.model.as_ref());
        // The top-level counts omit compaction.
        let has_only_compactions =
            iterations.iter().all(|iteration| is_kind(iteration, "compaction"));
        let mut sum =
            Iterations { usage: Usage::default(), other_models: Vec::new(), context_tokens: 0 };
        for iteration in iterations.iter().chain(has_only_compactions.then_some(self)) {
            let is_advisor = is_kind(iteration, "advisor_message");
            let other_model = iteration
                .model
                .as_ref()
                .filter(|model| is_advisor || Some(*model) == fallback_model);
            let usage = iteration.to_whole_usage();
            add_usage(sum.select_total(other_model), usage);
            if !is_advisor && !is_kind(iteration, "compaction") {
                sum.context_tokens = usage.input_tokens.saturating_add(usage.output_tokens);
            }
        }
        Some(sum)
    }

    /// By Anthropic's rule, under which `input_tokens` omits the cache fields.
    fn to_whole_usage(&self) -> Usage {
        let counts = self.get_counts();
        Usage {
            input_tokens: counts.input.unwrap_or(0).saturating_add(counts.cache),
            output_tokens: counts.output.unwrap_or(0),
            cached_input_tokens: counts.cache_reads.min(counts.cache),
        }
    }
}

impl Iterations {
    /// Models beyond [`MAX_OTHER_MODELS`] are added to the total of the model that was called.
    fn select_total(&mut self, other_model: Option<&String>) -> &mut Usage {
        let Some(model) = other_model else { return &mut self.usage };
        let index = match self.other_models.iter().position(|other| other.model == *model) {
            Some(index) => index,
            None if self.other_models.len() == MAX_OTHER_MODELS => return &mut self.usage,
            None => {
                self.other_models.push(ModelUsage { model: model.clone(), usage: None });
                self.other_models.len() - 1
            }
        };
        self.other_models[index].usage.get_or_insert_default()
    }
}

fn add_usage(total: &mut Usage, usage: Usage) {
    total.input_tokens = total.input_tokens.saturating_add(usage.input_tokens);
    total.output_tokens = total.output_tokens.saturating_add(usage.output_tokens);
    total.cached_input_tokens = total.cached_input_tokens.saturating_add(usage.cached_input_tokens);
}
