//! Which upstream a request is for. A caller's own key is never sent anywhere on a guess.

use std::{collections::HashSet, num::NonZeroUsize, sync::Mutex};

use axum::http::{Method, StatusCode};
use lru::LruCache;
use quotapool_client::http::Refusal;

use crate::{
    Routes, Upstream,
    credentials::SecretDigest,
    path::{ApiPath, Purpose},
};

const REMEMBERED_KEYS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

pub(crate) struct Upstreams {
    pub all: Vec<Upstream>,
    pub token_digests: HashSet<SecretDigest>,
    /// Which upstream last served a model call with each key that passed through.
    homes: Mutex<LruCache<SecretDigest, usize>>,
}

/// What a request that names no model shows of where it belongs.
pub(crate) struct Clues {
    /// From `x-quotapool-upstream`.
    pub named: Option<String>,
    pub own_key: Option<SecretDigest>,
    pub is_from_anthropic_sdk: bool,
}

impl Upstreams {
    pub fn new(Routes { upstreams, token_digests }: Routes) -> Self {
        Self { all: upstreams, token_digests, homes: LruCache::sparse(REMEMBERED_KEYS).into() }
    }

    /// A key keeps its home if that upstream is still there, and an upstream keeps its keyring.
    pub fn replaced_by(&self, mut routes: Routes) -> Self {
        for next in &mut routes.upstreams {
            if let Some(previous) = self.all.iter().find(|previous| previous.name == next.name) {
                next.keyring = previous.keyring.clone();
            }
        }
        let next = Self::new(routes);
        for (key, home) in self.homes.lock().expect("no holder panics").iter().rev() {
            let home = &self.all[*home];
            let same = next
                .all
                .iter()
                .position(|upstream| upstream.name == home.name && upstream.base == home.base);
            same.inspect(|index| next.note_home(*key, *index));
        }
        next
    }

    pub fn of_model(&self, model: &str) -> Result<usize, Refusal> {
        let named = self.all.iter().position(|upstream| upstream.names(model));
        named
            .or_else(|| self.all.iter().position(|upstream| upstream.models.is_empty()))
            .ok_or_else(|| {
                let served = self.all.iter().flat_map(|upstream| &upstream.models);
                let served = quotapool_admission::format_names(Vec::from_iter(served).into_iter());
                let message = format!(
                    "no upstream serves the model {model:.128?}; the upstreams serve {served}"
                );
                Refusal::new(StatusCode::NOT_FOUND, "model_not_found", message)
            })
    }

    pub fn note_home(&self, key: SecretDigest, index: usize) {
        if self.all.len() > 1 && self.all[index].key.is_none() {
            self.homes.lock().expect("no holder panics").put(key, index);
        }
    }

    /// Gives several only if each holds its own key, and the request is one that may be put to all.
    pub fn of_request(
        &self,
        clues: &Clues,
        method: &Method,
        path: ApiPath,
    ) -> Result<Vec<usize>, Refusal> {
        let names = || Vec::from_iter(self.all.iter().map(|upstream| &*upstream.name)).join(", ");
        if let Some(name) = &clues.named {
            let unknown =
                || Refusal::invalid(format!("x-quotapool-upstream must be one of {}", names()));
            return Ok(vec![
                self.all.iter().position(|upstream| upstream.name == *name).ok_or_else(unknown)?,
            ]);
        } else if self.all.len() == 1 {
            return Ok(vec![0]);
        } else if let Some(home) = clues
            .own_key
            .and_then(|key| self.homes.lock().expect("no holder panics").get(&key).copied())
        {
            return Ok(vec![home]);
        }
        let mut fitting = Vec::from_iter((0..self.all.len()).filter(|index| {
            let profile = self.all[*index].profile;
            match (path.is_azure_style, clues.is_from_anthropic_sdk) {
                (true, _) => profile.has_deployments,
                (_, true) => profile.serves_messages_api,
                _ => profile.serves_openai_apis,
            }
        }));
        if clues.own_key.is_none() {
            narrow(&mut fitting, |index| self.all[index].key.is_some());
        }
        let all_hold_keys = fitting.iter().all(|index| self.all[*index].key.is_some());
        if all_hold_keys {
            narrow(&mut fitting, |index| self.all[index].lends_key_for(method, path));
        }
        let may_ask_all = matches!(path.purpose(method), Purpose::FollowUp | Purpose::ModelList)
            || !fitting.iter().any(|index| self.all[*index].lends_key_for(method, path));
        match fitting.len() {
            1 => Ok(fitting),
            2.. if all_hold_keys && may_ask_all => Ok(fitting),
            _ => Err(Refusal::invalid(format!(
                "this request names no model, so send the header x-quotapool-upstream with one of {}",
                names()
            ))),
        }
    }
}

/// Keeps those that pass, unless none does.
fn narrow(indices: &mut Vec<usize>, passes: impl Fn(usize) -> bool) {
    if indices.iter().any(|index| passes(*index)) {
        indices.retain(|index| passes(*index));
    }
}
