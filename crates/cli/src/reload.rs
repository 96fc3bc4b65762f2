//! Reads the config file again when it changes, and on SIGHUP.
//!
//! The file's content is polled. Kubernetes swaps a ConfigMap in by way of symbolic links, and editors
//! rename files, neither of which a watch on the file itself would see.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use quotapool_config::Config;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time::{Instant, sleep},
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Longer than it takes to notice a change.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// A file that has only lost its end is more likely to be half written than edited.
const TRUNCATION_DELAY: Duration = Duration::from_secs(10);

pub struct ConfigFile {
    path: Option<PathBuf>,
    /// As it was last loaded or turned down.
    content: Option<String>,
    hangups: Signal,
}

impl ConfigFile {
    /// With no path, the config is the default one.
    pub fn open(path: Option<&Path>) -> Result<(Self, Config)> {
        let mut file = Self {
            path: path.map(Into::into),
            content: None,
            hangups: signal(SignalKind::hangup())?,
        };
        let config = file.load()?;
        Ok((file, config))
    }

    /// Hands each new config to `apply`, which may turn it down. It never returns.
    pub async fn follow(mut self, mut apply: impl FnMut(Config) -> Result<()>) {
        let (mut has_failed, mut applied) = (false, self.content.clone().unwrap_or_default());
        let mut last_seen = (self.content.clone(), Instant::now());
        loop {
            let is_retry = tokio::select! {
                _ = self.hangups.recv() => false,
                () = changed(self.path.as_deref(), &self.content, &applied, &mut last_seen) => false,
                // What it lacked, such as a key file, may have come since.
                () = sleep(RETRY_INTERVAL), if has_failed => true,
            };
            let config = if is_retry { self.parse() } else { self.load() };
            let content = self.content.clone().unwrap_or_default();
            let result = config.and_then(|config| {
                ensure!(
                    has_settings(&content) || !has_settings(&applied),
                    "the new one has no settings; to go back to the presets, leave `[teams.default]` in it"
                );
                apply(config).map(|()| applied = content)
            });
            has_failed = result.is_err();
            match result {
                Ok(()) => tracing::info!("reloaded the config"),
                Err(_) if is_retry => {}
                Err(error) => tracing::error!("the old config stays in force: {error}"),
            }
        }
    }

    fn load(&mut self) -> Result<Config> {
        if let Some(path) = &self.path {
            let text = fs::read_to_string(path);
            self.content = text.as_ref().ok().cloned();
            text.map_err(|error| {
                anyhow!("cannot read the config file {}: {error}", path.display())
            })?;
        }
        self.parse()
    }

    fn parse(&self) -> Result<Config> {
        let Some(path) = &self.path else { return Ok(Config::default()) };
        let text = self.content.as_ref().context("the config file could not be read")?;
        Ok(Config::parse(text, &path.display().to_string())?)
    }
}

fn has_settings(text: &str) -> bool {
    text.trim_start_matches('\u{feff}')
        .lines()
        .map(str::trim)
        .any(|line| !line.is_empty() && !line.starts_with('#'))
}

/// Whether `text` is only a start of `applied`. To drop the last callers is a revocation, which must not wait.
fn is_truncated(text: &str, applied: &str) -> bool {
    applied.strip_prefix(text).is_some_and(|rest| {
        let mut headers = rest.lines().map(str::trim).filter(|line| line.starts_with('['));
        let is_revocation =
            rest.trim_start().starts_with('[') && headers.all(|line| line.starts_with("[callers."));
        has_settings(rest) && !is_revocation
    })
}

/// Waits for new content that has stopped changing, so that a file is not read half written.
/// `last_seen` is the content and when it first appeared, and outlasts a cancelled wait.
async fn changed(
    path: Option<&Path>,
    loaded: &Option<String>,
    applied: &str,
    last_seen: &mut (Option<String>, Instant),
) {
    // A pipe, as from a shell's process substitution, can be read only once.
    let Some(path) = path.filter(|path| path.is_file() || loaded.is_none()) else {
        return std::future::pending().await;
    };
    loop {
        sleep(POLL_INTERVAL).await;
        let content = fs::read_to_string(path).ok();
        if content != last_seen.0 {
            *last_seen = (content, Instant::now());
        } else if content != *loaded
            && (!content.is_some_and(|text| is_truncated(&text, applied))
                || last_seen.1.elapsed() >= TRUNCATION_DELAY)
        {
            return;
        }
    }
}
