//! Meta's published limits.

#[derive(Clone, Copy)]
pub(super) struct Preset {
    pub model: &'static str,
    pub requests: u64,
    pub tokens: Option<u64>,
    pub context_tokens: Option<u64>,
    /// Meta has published no limits for this model, so it has its predecessor's.
    pub assumes_limits_of: Option<&'static str>,
}

const WONDER: Preset = Preset {
    model: "muse-wonder-1.0",
    requests: 3000,
    tokens: Some(4_000_000),
    context_tokens: Some(1_048_576),
    assumes_limits_of: None,
};
const CONTRIBUTOR: Preset = Preset {
    model: "muse-spark-1.3-contributor",
    requests: 150,
    tokens: Some(3_000_000),
    ..WONDER
};
const EMBER: Preset = Preset { model: "muse-ember-1.0", context_tokens: None, ..WONDER };
const IMAGE: Preset = Preset { model: "muse-image-1.0", requests: 150, tokens: None, ..EMBER };

pub(super) const PRESETS: [Preset; 11] = [
    WONDER,
    Preset { model: "muse-spark-1.3", ..WONDER },
    Preset { model: "muse-spark-1.2", ..WONDER },
    Preset { model: "muse-spark-1.1", ..WONDER },
    CONTRIBUTOR,
    Preset { model: "muse-spark-1.2-contributor", ..CONTRIBUTOR },
    EMBER,
    Preset { model: "muse-ember-1.1", assumes_limits_of: Some(EMBER.model), ..EMBER },
    Preset { model: "sam-3.1", requests: 3000, ..IMAGE },
    IMAGE,
    Preset { model: "muse-image-2.0", assumes_limits_of: Some(IMAGE.model), ..IMAGE },
];
