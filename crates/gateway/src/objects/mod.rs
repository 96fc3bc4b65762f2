//! Makes each object that is created with a held key its caller's own, by encrypting its ID.
//!
//! A caller never learns the provider's ID of another's object. So a field that is not known here can
//! only fail to work, and leaks nothing.

mod cipher;
mod fields;
pub(crate) mod lists;
mod uploads;

use std::sync::Arc;

use axum::http::StatusCode;
use bytes::Bytes;
use quotapool_admission::Name;
use quotapool_client::http::Refusal;
use reqwest::Url;

pub(crate) use self::cipher::Keyring;
use self::{
    cipher::{IdCipher, MARKER, is_encrypted},
    fields::Field,
};
use crate::{HeldKey, path::ApiPath};

/// These name files that a job made, which its owner may then list.
const CREATED_FILE_KEYS: [&str; 3] = ["error_file_id", "output_file_id", "result_files"];

/// Who besides its creator may use an object.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Sharing {
    #[default]
    None,
    Team,
    All,
}

/// An upstream's settings for the objects that are created with its key.
#[derive(Default)]
pub struct ObjectPolicy {
    pub sharing: Sharing,
    /// The provider's own IDs that any caller may use, as names and patterns.
    pub allow_ids: Arc<[Name]>,
    /// Absent to encrypt with a secret that is derived from the held key.
    pub id_key: Option<HeldKey>,
}

/// A caller that a coordinator has authenticated.
#[derive(Clone)]
pub(crate) struct Owner {
    team: Arc<str>,
    qualified_name: Arc<str>,
}

impl Owner {
    pub fn new(team: &str, caller: &str) -> Self {
        Self { team: team.into(), qualified_name: format!("{team}\0{caller}").into() }
    }
}

/// Translates between one caller's IDs and one upstream's.
#[derive(Clone)]
pub(crate) struct IdCodec {
    ciphers: Arc<[IdCipher]>,
    owner: Owner,
    sharing: Sharing,
    allow_ids: Arc<[Name]>,
}

impl ObjectPolicy {
    pub(crate) fn build_codec(
        &self,
        keyring: &Keyring,
        upstream: &str,
        key: &Arc<str>,
        owner: &Owner,
    ) -> IdCodec {
        let id_key = self.id_key.as_ref().map(|id_key| id_key.current(upstream));
        IdCodec {
            ciphers: keyring.get_ciphers(id_key.as_ref().unwrap_or(key), key),
            owner: owner.clone(),
            sharing: self.sharing,
            allow_ids: self.allow_ids.clone(),
        }
    }
}

impl IdCodec {
    pub fn is_enforced(&self) -> bool {
        self.sharing != Sharing::All
    }

    /// Each cipher with each name that an ID may have been encrypted for. The current pair is first.
    fn list_keys(&self) -> impl Iterator<Item = (&IdCipher, &str)> {
        let Owner { team, qualified_name } = &self.owner;
        let owners = [(self.sharing != Sharing::None).then_some(&**team), Some(qualified_name)];
        self.ciphers
            .iter()
            .flat_map(move |cipher| owners.into_iter().flatten().map(move |owner| (cipher, owner)))
    }

    fn encrypt_id(&self, id: &str) -> String {
        let (cipher, owner) = self.list_keys().next().expect("there is always a current key");
        cipher.encrypt_id(owner, id)
    }

    fn decrypt_id(&self, id: &str) -> Option<String> {
        self.list_keys().find_map(|(cipher, owner)| cipher.decrypt_id(owner, id))
    }

    /// The provider's ID if that differs. An ID that `names_object` must be one that the caller may use.
    fn resolve_id(
        &self,
        id: &str,
        names_object: bool,
        location: &str,
    ) -> Result<Option<String>, Refusal> {
        let is_allowed = || {
            !is_encrypted(id)
                && (!self.is_enforced()
                    || self.allow_ids.iter().any(|pattern| pattern.matches_name(id)))
        };
        match self.decrypt_id(id) {
            None if names_object && !is_allowed() => {
                let message = format!(
                    "the ID in {location} is not one of this caller's objects. One that was not created \
                     through this gateway must be listed in the upstream's `allow_ids`"
                );
                Err(Refusal::new(StatusCode::NOT_FOUND, "object_not_found", message))
            }
            resolved => Ok(resolved),
        }
    }

    fn resolve_field(&self, field: Field, id: &str) -> Result<Option<String>, Refusal> {
        self.resolve_id(id, field.names_object(id), &format!("`{}`", field.key))
    }

    /// The provider scopes any later ID in a path to the first, so only that one is checked.
    pub fn decrypt_url(&self, url: &Url, path: ApiPath) -> Result<Url, Refusal> {
        let mut decrypted = url.clone();
        let first_id = path.find_object_id();
        if let Some(id) = first_id {
            self.resolve_id(id, true, "the path")?;
            let segments = url
                .path()
                .split('/')
                .map(|segment| self.decrypt_id(segment).unwrap_or(segment.into()));
            decrypted.set_path(&Vec::from_iter(segments).join("/"));
        }
        if url.query().is_some_and(|query| query.contains(MARKER)) {
            let pairs = url
                .query_pairs()
                .map(|(name, value)| (name, self.decrypt_id(&value).unwrap_or(value.into())));
            decrypted.query_pairs_mut().clear().extend_pairs(pairs);
        }
        Ok(decrypted)
    }

    pub fn decrypt_body(&self, body: Bytes) -> Result<Bytes, Refusal> {
        let mut refusal = None;
        let mut replace = |field: Field, id: &str| {
            self.resolve_field(field, id).unwrap_or_else(|error| refusal.replace(error).and(None))
        };
        let edited = match body.trim_ascii_start().starts_with(b"--") {
            true => uploads::replace_form_ids(&body, &mut replace),
            false => fields::replace_ids(&body, false, &mut replace),
        };
        refusal.map_or_else(|| Ok(edited.map_or(body, Bytes::from)), Err)
    }

    /// Encrypts the reply's own ID and its items' only if it `is_stored`. Adds those that a list may show to `created_ids`.
    pub fn encrypt_reply(
        &self,
        json: &[u8],
        is_stored: bool,
        created_ids: &mut Vec<String>,
    ) -> Option<Vec<u8>> {
        fields::replace_ids(json, is_stored, &mut |field, id| {
            if field.key == "results_url" {
                return localize_results_url(id, |batch_id| self.encrypt_id(batch_id));
            }
            let is_id = field.names_object(id) || is_stored && field.names_reply_or_item();
            let encrypted = is_id.then(|| self.encrypt_id(id))?;
            if matches!((field.parent, field.key), ("" | "file", "id"))
                || CREATED_FILE_KEYS.contains(&field.key)
            {
                created_ids.push(encrypted.clone());
            }
            Some(encrypted)
        })
    }
}

/// For a reply whose IDs are not encrypted.
pub(crate) fn localize_results_urls(json: &[u8]) -> Option<Vec<u8>> {
    memchr::memmem::find(json, b"\"results_url\"")?;
    fields::replace_ids(json, true, &mut |field, url| {
        localize_results_url(url, str::to_owned).filter(|_| field.key == "results_url")
    })
}

/// Anthropic's SDKs follow a batch's `results_url`, and would otherwise take their token to the provider.
fn localize_results_url(url: &str, encode_id: impl Fn(&str) -> String) -> Option<String> {
    let batch_id = url.strip_suffix("/results")?.rsplit('/').next()?;
    Some(format!("/v1/messages/batches/{}/results", encode_id(batch_id)))
}
