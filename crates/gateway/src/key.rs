//! A provider key that the gateway holds. No message here repeats a key, or the name given for its
//! place, which may be the key pasted by mistake.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

const REREAD_AFTER: Duration = Duration::from_secs(1);
const MAX_KEY_BYTES: u64 = 16 << 10;

pub struct HeldKey {
    file: Option<PathBuf>,
    latest: Mutex<Latest>,
}

struct Latest {
    key: Arc<str>,
    read_at: Instant,
    is_unreadable: bool,
}

impl HeldKey {
    pub fn from_variable(name: &str) -> Result<Self, String> {
        let is_usual_name =
            name.contains('_') && !name.contains(|letter: char| letter.is_ascii_lowercase());
        let shown = if is_usual_name { name } else { "that this names" };
        let text = std::env::var(name).map_err(|_| format!("the variable {shown} is not set"))?;
        Ok(Self::new(parse(&text)?, None))
    }

    pub fn from_file(path: &Path) -> Result<Self, String> {
        Ok(Self::new(read(path)?, Some(path.into())))
    }

    fn new(key: Arc<str>, file: Option<PathBuf>) -> Self {
        Self { file, latest: Latest { key, read_at: Instant::now(), is_unreadable: false }.into() }
    }

    /// A file that is being replaced may be missing or empty for a moment, so the last key then serves.
    pub(crate) fn current(&self, upstream: &str) -> Arc<str> {
        let mut latest = self.latest.lock().expect("no holder panics");
        if let Some(file) = self.file.as_ref().filter(|_| latest.read_at.elapsed() >= REREAD_AFTER)
        {
            let result = read(file);
            let was_unreadable = std::mem::replace(&mut latest.is_unreadable, result.is_err());
            match result {
                Ok(key) if key != latest.key => {
                    tracing::info!(upstream, "took up a new key");
                    latest.key = key;
                }
                Err(cause) if !was_unreadable => {
                    tracing::warn!(upstream, cause, "the last key stays in use")
                }
                _ => {}
            }
            latest.read_at = Instant::now();
        }
        latest.key.clone()
    }
}

fn read(path: &Path) -> Result<Arc<str>, String> {
    let text = std::fs::File::open(path)
        .and_then(|file| std::io::read_to_string(std::io::Read::take(file, MAX_KEY_BYTES + 1)));
    parse(&text.map_err(|error| format!("cannot read the key's file: {error}"))?)
}

fn parse(text: &str) -> Result<Arc<str>, String> {
    match text.trim_start_matches('\u{feff}').trim() {
        "" => Err("the key is empty".into()),
        _ if text.len() as u64 > MAX_KEY_BYTES => {
            Err(format!("a key may be at most {MAX_KEY_BYTES} bytes long"))
        }
        // Base64 may end with `=`.
        key if key
            .trim_end_matches('=')
            .bytes()
            .all(|byte| byte.is_ascii_graphic() && !b"='\"".contains(&byte)) =>
        {
            Ok(key.into())
        }
        _ => Err("the key must stand alone, in ASCII, with no NAME=, quotes, space or second line"
            .into()),
    }
}
