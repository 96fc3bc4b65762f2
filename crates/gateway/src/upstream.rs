//! One provider's endpoint: its URLs, its key and its connections.

use std::{error::Error, sync::Arc, time::Duration};

use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header};
use quotapool_admission::Name;
use quotapool_client::{http::Refusal, proto::profile::Profile};
use reqwest::{Request, Response, Url, redirect};

use crate::{
    HeldKey, ObjectPolicy, StartError,
    credentials::{key_headers, remove_from_query},
    objects::{IdCodec, Keyring, Owner},
    path::{ApiPath, Purpose},
    reply_filter::ReplyFilter,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Below the usual 60 s after which a provider closes one, perhaps just as it is used.
const IDLE_CONNECTION_TIME: Duration = Duration::from_secs(50);
/// With a held key, a header with one of these in its name would choose whose objects or bill it uses.
const ACCOUNT_HEADER_WORDS: [&str; 9] = [
    "account",
    "cookie",
    "on-behalf",
    "organization",
    "profile",
    "project",
    "subscription",
    "tenant",
    "workspace",
];
const QUERY_KEYS: [&str; 3] = ["api-key", "api_key", "key"];
const API_VERSION: &str = "api-version";

pub struct Upstream {
    pub name: String,
    pub profile: &'static Profile,
    /// Names and patterns. With none, it serves the models that no other upstream names.
    pub models: Vec<Name>,
    /// With none, callers' own keys pass through.
    pub key: Option<HeldKey>,
    /// What the key is lent for besides model calls.
    pub allow_paths: Vec<String>,
    /// Set on every request, in place of any that the caller sent.
    pub headers: HeaderMap,
    pub objects: ObjectPolicy,
    pub(crate) keyring: Arc<Keyring>,
    /// Ends with a slash.
    pub(crate) base: Url,
    pub(crate) http: reqwest::Client,
}

impl Upstream {
    /// Takes a base URL, such as `https://api.meta.ai/v1`. Its host suggests the profile.
    pub fn new(name: &str, base: &str) -> Result<Self, StartError> {
        let base = Url::parse(&format!("{}/", base.trim_end_matches('/')));
        let base = base.ok().filter(|url| {
            ["http", "https"].contains(&url.scheme())
                && url.username().is_empty()
                && url.password().or(url.query()).or(url.fragment()).is_none()
        });
        let base = base.ok_or(StartError::Upstream)?;
        // Fails only if the process has already chosen its cryptography, which serves as well.
        #[allow(deprecated, reason = "reqwest takes its cryptography from the process")]
        rustls::crypto::ring::default_provider().install_default().ok();
        let mut http = reqwest::Client::builder()
            // Over HTTP/2 all calls share a connection, and those past its limit on streams would
            // wait unseen, beyond their grants and behind any caller that has stopped reading.
            .http1_only()
            .pool_idle_timeout(IDLE_CONNECTION_TIME)
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT);
        if base.scheme() == "http" {
            // A proxy from the environment would see keys and prompts in the clear.
            http = http.no_proxy().tls_certs_only([]);
        }
        Ok(Self {
            name: name.into(),
            profile: Profile::of_host(base.host_str().unwrap_or_default()),
            models: Vec::new(),
            key: None,
            allow_paths: Vec::new(),
            headers: HeaderMap::new(),
            objects: ObjectPolicy::default(),
            keyring: Arc::default(),
            base,
            http: http.build().map_err(|error| StartError::Tls(root_cause(&error)))?,
        })
    }

    pub(crate) fn names(&self, model: &str) -> bool {
        self.models.iter().any(|pattern| pattern.matches_name(model))
    }

    pub(crate) fn lends_key_for(&self, method: &Method, path: ApiPath) -> bool {
        path.purpose(method) != Purpose::Other
            || self.allow_paths.iter().any(|start| path.is_under(start))
    }

    /// Where a request to the gateway goes.
    fn url(&self, asked: &Url, path: ApiPath) -> Url {
        let (mut url, base) = (self.base.clone(), self.base.path());
        url.set_query(asked.query());
        let full_path = if self.models.is_empty() && !path.is_azure_style {
            format!("{base}{}", path.tail)
        } else if self.profile.has_deployments || self.models.is_empty() && path.names_deployment()
        {
            // Its dated API stands beside its v1, and the base URL may name either or neither.
            let root = base.strip_suffix("v1/").unwrap_or(base);
            let root = root.strip_suffix("openai/").unwrap_or(root);
            let is_dated = asked.query_pairs().any(|(name, value)| {
                name == API_VERSION && value.starts_with(|first: char| first.is_ascii_digit())
            });
            let version = if is_dated || path.names_deployment() { "" } else { "v1/" };
            format!("{root}openai/{version}{}", path.beneath_base())
        } else {
            if path.is_azure_style || path.names_deployment() {
                remove_from_query(&mut url, |name, _| name == API_VERSION);
            }
            format!("{base}{}", path.endpoint())
        };
        url.set_path(&full_path);
        url
    }

    pub(crate) fn get_held_key(&self) -> Option<Arc<str>> {
        Some(self.key.as_ref()?.current(&self.name))
    }

    pub(crate) fn build_codec(&self, key: &Arc<str>, owner: &Owner) -> IdCodec {
        self.objects.build_codec(&self.keyring, &self.name, key, owner)
    }

    /// Takes a request that still has the gateway's own URL. It goes with the held key of any `filter`.
    pub(crate) async fn send(
        &self,
        mut request: Request,
        filter: Option<ReplyFilter>,
    ) -> reqwest::Result<Response> {
        let path = ApiPath::of(request.url()).expect("the dispatcher has checked the path");
        *request.url_mut() = self.url(request.url(), path);
        if let Some(filter) = &filter {
            self.apply_key(&mut request, &filter.key);
        }
        request.headers_mut().extend(self.headers.clone());
        let response = self.http.execute(request).await?;
        let Some(filter) = filter else { return Ok(response) };
        if response.status() != StatusCode::UNAUTHORIZED {
            return filter.filter_reply(response).await;
        }
        // Such an error may quote a part of the key.
        tracing::warn!(upstream = self.name, "the provider refused the key that is held for it");
        let message =
            format!("the upstream {} refused the key that this gateway holds for it", self.name);
        Ok(Refusal::new(StatusCode::UNAUTHORIZED, "upstream_refused_key", message)
            .into_response()
            .into())
    }

    fn apply_key(&self, request: &mut Request, key: &str) {
        remove_from_query(request.url_mut(), |name, _| QUERY_KEYS.contains(&name));
        let (headers, (name, prefix)) = (request.headers_mut(), self.profile.key_header);
        let chooses_account = |name: &&HeaderName| {
            ACCOUNT_HEADER_WORDS.iter().any(|word| name.as_str().contains(word))
        };
        for name in Vec::from_iter(headers.keys().filter(chooses_account).cloned()) {
            headers.remove(name);
        }
        key_headers().for_each(|name| drop(headers.remove(name)));
        let mut value =
            HeaderValue::try_from(format!("{prefix}{key}")).expect("a key is plain ASCII");
        value.set_sensitive(true);
        headers.insert(name, value);
        // A key cannot be found in a compressed reply.
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    }
}

pub(crate) fn root_cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
