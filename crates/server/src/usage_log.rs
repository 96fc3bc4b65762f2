//! `--usage-log`: a line of JSON for each call that ends. It has counts and names, and never a prompt.

use std::{
    fs::OpenOptions,
    io::{self, Write},
    path::Path,
    sync::mpsc,
    thread::JoinHandle,
};

use jiff::Timestamp;
use quotapool_coordinator::EndedCall;
use serde_json::json;

use crate::Name;

/// A disk that stalls must not hold up grants, or take all memory.
const MAX_UNWRITTEN: usize = 100_000;

/// Nothing, in place of a call, ends the writer.
type Item = Option<Box<(Name, EndedCall)>>;

pub struct UsageLog(mpsc::SyncSender<Item>);

/// Writes what is left as it is dropped.
pub struct UsageLogWriter(UsageLog, Option<JoinHandle<()>>);

impl UsageLog {
    pub fn open(path: &Path) -> io::Result<(Self, UsageLogWriter)> {
        append(path, b"")?;
        let ((sender, calls), path) = (mpsc::sync_channel(MAX_UNWRITTEN), path.to_owned());
        let thread = std::thread::spawn(move || write_all(&calls, &path));
        Ok((Self(sender.clone()), UsageLogWriter(Self(sender), Some(thread))))
    }

    /// Returns whether there was room for it.
    pub(crate) fn write(&self, team: &Name, call: EndedCall) -> bool {
        self.0.try_send(Some((team.clone(), call).into())).is_ok()
    }
}

impl Drop for UsageLogWriter {
    fn drop(&mut self) {
        self.0.0.send(None).ok();
        self.1.take().map(JoinHandle::join);
    }
}

fn write_all(calls: &mpsc::Receiver<Item>, path: &Path) {
    let mut is_failing = false;
    while let Ok(first) = calls.recv() {
        let waiting =
            Vec::from_iter([first].into_iter().chain(calls.try_iter().take(MAX_UNWRITTEN)));
        let text = String::from_iter(waiting.iter().flatten().map(|item| line(&item.0, &item.1)));
        let result = append(path, text.as_bytes());
        if let (false, Err(error)) = (std::mem::replace(&mut is_failing, result.is_err()), result) {
            tracing::error!(%error, "lines are missing from the usage log, which cannot be written");
        }
        if waiting.iter().any(Option::is_none) {
            return;
        }
    }
}

/// The file is opened anew each time, so that it can be rotated by renaming it.
fn append(path: &Path, bytes: &[u8]) -> io::Result<()> {
    OpenOptions::new().create(true).append(true).open(path)?.write_all(bytes)
}

fn line(team: &Name, ended: &EndedCall) -> String {
    let (call, used) = (&ended.spec, ended.usage.unwrap_or_default());
    let line = json!({
        "time": (Timestamp::UNIX_EPOCH + ended.ended_at).to_string(),
        "team": team,
        "caller": call.caller,
        "model": call.model,
        "priority": format!("{:?}", call.priority).to_lowercase(),
        "status": format!("{:?}", ended.state).to_lowercase(),
        "provider_status": (ended.provider_status > 0).then_some(ended.provider_status),
        "input_tokens": used.input,
        "cached_input_tokens": used.cached_input,
        "output_tokens": used.output,
        "charged_tokens": ended.charged_tokens,
        "wait_seconds": ended.wait_time.as_secs_f64(),
        "call_seconds": ended.run_time.as_secs_f64(),
    });
    format!("{line}\n")
}
