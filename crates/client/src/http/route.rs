//! Which requests run a model. A path is known by its end, whatever its prefix, case or escapes.

use http::{HeaderMap, Method, header};
use percent_encoding::percent_decode_str;

/// A `POST` beneath one of these stores or counts something, even if its body names a model.
const RUNS_NO_MODEL: [&str; 15] = [
    "assistants",
    "batches",
    "containers",
    "conversations",
    "count_tokens",
    "detokenize",
    "evals",
    "files",
    "fine_tuning",
    "input_tokens",
    "realtime",
    "threads",
    "tokenize",
    "uploads",
    "vector_stores",
];

/// But with one of these at its end, it starts a job that runs a model.
const STARTS_JOB: [&str; 8] = [
    "batches",
    "calls",
    "client_secrets",
    "jobs",
    "resume",
    "runs",
    "sessions",
    "submit_tool_outputs",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Api {
    Responses,
    Compact,
    Chat,
    Completions,
    Messages,
    Embeddings,
    /// Images, audio and video, which count as requests.
    Media,
    /// Starts a batch or the like, which counts as a request if it uses a held key.
    Job,
    /// It only sizes a call, and is read to find its model's upstream.
    Count,
    /// Any other path. It is a model call if its body names a model.
    Unknown,
}

impl Api {
    /// Whether a model with no pool is refused, rather than let through.
    pub fn needs_pool(self) -> bool {
        !matches!(self, Self::Embeddings | Self::Media | Self::Job | Self::Count | Self::Unknown)
    }

    pub fn writes_tokens(self) -> bool {
        !matches!(self, Self::Embeddings | Self::Media | Self::Job)
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum Route {
    /// On Azure, the path names a deployment, which is what has limits.
    Call {
        api: Api,
        deployment: Option<String>,
    },
    Count,
    Job,
    /// A poll, a stream or a cancel of the response with this id.
    Follow(String),
    /// A change to the items of the conversation with this id.
    EditConversation(String),
    /// A WebSocket for the Responses API.
    Socket,
    Other,
}

impl Route {
    pub fn of(method: &Method, path: &str, headers: &HeaderMap) -> Self {
        let path = percent_decode_str(path).decode_utf8_lossy();
        let segments = path.split('/').filter_map(|segment| segment.split(';').next());
        let spelt = Vec::from_iter(segments.filter(|segment| !["", "."].contains(segment)));
        let lower = Vec::from_iter(spelt.iter().map(|segment| segment.to_ascii_lowercase()));
        let words = Vec::from_iter(lower.iter().map(String::as_str));
        let from_end = |place: usize| spelt[spelt.len() - place].to_owned();
        let deployment_at = words.iter().position(|word| *word == "deployments").map(|at| at + 1);
        // A deployment may have any name.
        let runs_no_model = |(at, word)| Some(at) != deployment_at && RUNS_NO_MODEL.contains(word);
        let api = match (method.as_str(), &words[..]) {
            ("GET", [.., "responses"]) if wants_websocket(headers) => return Self::Socket,
            ("GET", [.., "responses", _]) => return Self::Follow(from_end(1)),
            ("POST", [.., "responses", _, "cancel"]) => return Self::Follow(from_end(2)),
            ("POST", [.., "conversations", _, "items"]) => {
                return Self::EditConversation(from_end(2));
            }
            ("DELETE", [.., "conversations", _, "items", _]) => {
                return Self::EditConversation(from_end(3));
            }
            ("POST", [.., "responses"]) => Api::Responses,
            ("POST", [.., "responses", "compact"]) => Api::Compact,
            ("POST", [.., "chat", "completions"]) => Api::Chat,
            ("POST", [.., "completions"]) => Api::Completions,
            ("POST", [.., "embeddings"]) => Api::Embeddings,
            ("POST", [.., "responses", "input_tokens"] | [.., "messages", "count_tokens"]) => {
                return Self::Count;
            }
            ("POST", [.., last]) if words.iter().enumerate().any(runs_no_model) => {
                return if STARTS_JOB.contains(last) { Self::Job } else { Self::Other };
            }
            ("POST", [.., "messages"]) => Api::Messages,
            ("POST", [.., "images" | "audio", _] | [.., "videos"]) => Api::Media,
            ("POST", _) => Api::Unknown,
            _ => return Self::Other,
        };
        let deployment = deployment_at.and_then(|at| spelt.get(at).map(|name| name.to_string()));
        Self::Call { api, deployment: deployment.filter(|_| api != Api::Unknown) }
    }
}

/// Whether a request is a WebSocket handshake.
pub fn wants_websocket(headers: &HeaderMap) -> bool {
    headers.get(header::UPGRADE).is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"))
}
