//! Tells a caller's quotapool token from its own provider key, and takes the token out of the request.

use std::collections::HashSet;

use axum::http::{HeaderMap, HeaderValue};
use memchr::memmem;
use quotapool_client::proto::profile::Profile;
use reqwest::Url;
use sha2::{Digest, Sha256};

/// How every token from `quotapool token` begins.
pub const TOKEN_PREFIX: &str = "qp_";
const TOKEN_HEADER: &str = "x-quotapool-token";

pub(crate) type SecretDigest = [u8; 32];

pub(crate) struct Credentials {
    pub token: Option<Vec<u8>>,
    /// Of a key that is no token. It may only be a placeholder that an SDK insists on.
    pub own_key: Option<SecretDigest>,
}

impl Credentials {
    /// No key is shown to a coordinator to find out if it is a token. A token is known by its prefix,
    /// by its digest, or by being sent as `x-quotapool-token` too.
    pub fn take(headers: &mut HeaderMap, url: &mut Url, known: &HashSet<SecretDigest>) -> Self {
        let mut tokens =
            Vec::from_iter(headers.remove(TOKEN_HEADER).map(|token| token.as_bytes().to_vec()));
        let mut own_key = None;
        for name in key_headers() {
            let mut has_token = false;
            for key in headers.get_all(name).iter().map(bare_key).filter(|key| !key.is_empty()) {
                let digest = Sha256::digest(key).into();
                if key.starts_with(TOKEN_PREFIX.as_bytes())
                    || known.contains(&digest)
                    || tokens.iter().any(|token| token == key)
                {
                    tokens.push(key.to_vec());
                    has_token = true;
                } else {
                    own_key = Some(digest);
                }
            }
            if has_token {
                headers.remove(name);
            }
        }
        if !tokens.is_empty() {
            remove_from_query(url, |_, value| {
                tokens.iter().any(|token| !token.is_empty() && token == value.as_bytes())
            });
        }
        Self { token: tokens.into_iter().next(), own_key }
    }
}

/// Every header in which some provider takes a key.
pub(crate) fn key_headers() -> impl Iterator<Item = &'static str> {
    Profile::ALL.into_iter().map(|profile| profile.key_header.0)
}

pub(crate) fn bare_key(value: &HeaderValue) -> &[u8] {
    value.as_bytes().trim_ascii().rsplit(|byte| *byte == b' ').next().unwrap_or_default()
}

/// The other pairs stay as they were written.
pub(crate) fn remove_from_query(url: &mut Url, is_unwanted: impl Fn(&str, &str) -> bool) {
    let written = url.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty());
    let kept =
        written.zip(url.query_pairs()).filter(|(_, (name, value))| !is_unwanted(name, value));
    let query = Vec::from_iter(kept.map(|(pair, _)| pair)).join("&");
    url.set_query(Some(&*query).filter(|query| !query.is_empty()));
}

pub(crate) fn remove_headers_with(headers: &mut HeaderMap, secret: &str) {
    let telling = headers
        .iter()
        .filter(|(_, value)| memmem::find(value.as_bytes(), secret.as_bytes()).is_some());
    for name in Vec::from_iter(telling.map(|(name, _)| name.clone())) {
        headers.remove(name);
    }
}
