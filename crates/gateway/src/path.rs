//! The path of a request to the gateway, and what a held key may be lent for.

use axum::http::{Method, StatusCode};
use quotapool_client::http::Refusal;
use reqwest::Url;

/// Lists of objects. Callers create responses, conversations and threads far too often to record each.
const LISTED_COLLECTIONS: [&str; 12] = [
    "agents",
    "assistants",
    "batches",
    "containers",
    "evals",
    "files",
    "fine_tuning",
    "messages/batches",
    "skills",
    "uploads",
    "vector_stores",
    "videos",
];

#[derive(Clone, Copy)]
pub(crate) struct ApiPath<'a> {
    /// What follows `/v1/` or `/openai/`.
    pub tail: &'a str,
    /// It came under `/openai/`, as Azure's SDK sends it.
    pub is_azure_style: bool,
}

/// What a request is for. Unlike metering, which errs on the side of counting, this goes by the
/// exact path.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    ModelCall,
    /// It is about one response, video or model, which only one upstream will know.
    FollowUp,
    ModelList,
    Other,
}

impl<'a> ApiPath<'a> {
    pub fn of(url: &'a Url) -> Result<Self, Refusal> {
        let path = url.path();
        match (path.strip_prefix("/v1/"), path.strip_prefix("/openai/")) {
            // Anthropic's SDK adds /v1 to a base URL that may end with it already.
            (Some(tail), _) => {
                Ok(Self { tail: tail.strip_prefix("v1/").unwrap_or(tail), is_azure_style: false })
            }
            (_, Some(tail)) => Ok(Self { tail, is_azure_style: true }),
            _ => {
                let message =
                    "the gateway serves paths under /v1/; end the SDK's base URL with /v1";
                Err(Refusal::new(StatusCode::NOT_FOUND, "unknown_path", message))
            }
        }
    }

    /// The path beneath an API's base URL, whichever base URL the SDK was given.
    pub fn beneath_base(self) -> &'a str {
        let tail = self.tail.strip_prefix("openai/").unwrap_or(self.tail);
        tail.strip_prefix("v1/").unwrap_or(tail)
    }

    /// The same, without any deployment.
    pub fn endpoint(self) -> &'a str {
        let path = self.beneath_base();
        let deployed = path.strip_prefix("deployments/").and_then(|rest| rest.split_once('/'));
        deployed.map_or(path, |(_, endpoint)| endpoint)
    }

    pub fn names_deployment(self) -> bool {
        self.endpoint() != self.beneath_base()
    }

    pub fn is_messages_api(self) -> bool {
        self.is_under("messages")
    }

    pub fn is_under(self, start: &str) -> bool {
        self.is_plain()
            && self
                .endpoint()
                .strip_prefix(start)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    pub fn purpose(self, method: &Method) -> Purpose {
        let words = Vec::from_iter(self.endpoint().trim_end_matches('/').split('/'));
        match (method.as_str(), &words[..]) {
            _ if !self.is_plain() => Purpose::Other,
            (
                "POST",
                [
                    "responses" | "completions" | "embeddings" | "messages" | "moderations"
                    | "videos",
                ]
                | ["chat", "completions"]
                | ["responses", "compact" | "input_tokens"]
                | ["messages", "count_tokens"]
                | ["images", "generations" | "edits" | "variations"]
                | ["audio", "speech" | "transcriptions" | "translations"],
            ) => Purpose::ModelCall,
            (
                "GET",
                ["responses" | "videos" | "models", _]
                | ["responses", _, "input_items"]
                | ["videos", _, "content"],
            )
            | ("POST", ["responses", _, "cancel"])
            | ("DELETE", ["responses", _]) => Purpose::FollowUp,
            ("GET", ["models"]) => Purpose::ModelList,
            _ => Purpose::Other,
        }
    }

    /// The first object that the path names.
    pub fn find_object_id(self) -> Option<&'a str> {
        let mut segments = self.endpoint().split('/').filter(|segment| !segment.is_empty());
        match segments.next()? {
            "models" => None,
            "responses" => {
                segments.next().filter(|word| !["compact", "input_tokens"].contains(word))
            }
            _ => segments.find(|segment| !is_word(segment)),
        }
    }

    /// The endpoint without its IDs, such as `threads/runs`.
    pub fn format_endpoint_name(self) -> String {
        let segments = self.endpoint().split('/').filter(|segment| !segment.is_empty()).enumerate();
        let words = segments.filter(|(index, segment)| *index == 0 || is_word(segment));
        Vec::from_iter(words.map(|(_, word)| word)).join("/")
    }

    /// Whether a list may show the object that the reply is.
    pub fn is_listable(self) -> bool {
        LISTED_COLLECTIONS.iter().any(|name| self.is_under(name))
    }

    pub fn is_download(self) -> bool {
        ["/content", "/results"].iter().any(|end| self.tail.trim_end_matches('/').ends_with(end))
    }

    /// A provider may read an escape or a parameter as the way to another path.
    fn is_plain(self) -> bool {
        self.tail.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/_-.:".contains(&byte))
    }
}

/// Such as `cancel` or `input_tokens`. Any other segment after the first is taken for an ID.
fn is_word(segment: &str) -> bool {
    let may_be_compound = segment.ends_with('s');
    segment.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_' && may_be_compound)
}
