//! Counts the calls that gateways let through because their model has no pool.

use std::{collections::BTreeMap, sync::Mutex};

use quotapool_admission::Name;

/// Callers choose these names, so the metric's label is bounded.
const MAX_MODELS_PER_TEAM: usize = 50;
const OTHER_MODELS: &str = "other";

/// By team, then by model.
#[derive(Default)]
pub struct UnmeteredCounts(Mutex<BTreeMap<Name, BTreeMap<Name, u64>>>);

impl UnmeteredCounts {
    pub fn record_call(&self, team: &Name, model: &str) {
        let mut teams = self.0.lock().expect("no holder panics");
        let models = teams.entry(team.clone()).or_default();
        let has_own_label = models.len() < MAX_MODELS_PER_TEAM || models.contains_key(model);
        let name = Name::new(model).ok().filter(|_| has_own_label);
        let name = name.unwrap_or_else(|| Name::new(OTHER_MODELS).expect("a valid name"));
        *models.entry(name).or_default() += 1;
    }

    pub fn get_team_counts(&self, team: &str) -> BTreeMap<Name, u64> {
        self.0.lock().expect("no holder panics").get(team).cloned().unwrap_or_default()
    }
}
