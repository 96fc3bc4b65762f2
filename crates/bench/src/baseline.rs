//! Limitador, which the results are set against.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    process::Command,
};

use crate::cycles::{Case, Figures};

/// Builds the wrapper if need be, and returns its path if that worked.
pub fn build_limitador() -> Option<PathBuf> {
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../peers/limitador");
    eprintln!("Building peers/limitador, which takes minutes the first time and needs libclang.");
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(&dir).args([
        "build",
        "--quiet",
        "--release",
        "--locked",
        "--target-dir",
        "target",
    ]);
    cargo.status().ok()?.success().then(|| dir.join("target/release/limitador-peer"))
}

/// Each is above 1 where quotapool is ahead. One whose cases were not run is left out.
pub fn ratios(cases: &BTreeMap<Case, Figures>) -> BTreeMap<&'static str, f64> {
    let rate = |case| cases.get(&case).map(|figures| figures.per_second);
    let redis_cpu = |case| cases.get(&case).map(|figures| figures.redis_cpu_us);
    let many = rate(Case::LimitadorMany);
    let pairs = [
        ("stream_64", rate(Case::Stream), many),
        ("three_coordinators", rate(Case::ThreeCoordinators), many),
        ("unary_64", rate(Case::Unary), many),
        ("single", rate(Case::Single), rate(Case::LimitadorSingle)),
        ("redis_cpu", redis_cpu(Case::LimitadorMany), redis_cpu(Case::Stream)),
        ("backlog", rate(Case::Backlog), rate(Case::NoBacklog)),
        ("many_pools", rate(Case::ManyPools), many),
    ];
    pairs.into_iter().filter_map(|(name, above, below)| Some((name, above? / below?))).collect()
}
