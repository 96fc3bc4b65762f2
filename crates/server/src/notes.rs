//! Notes on the provider's responses, which gateways leave for each other. They decide nothing in
//! the admission rule, so they are plain keys beside it.

use std::{num::NonZeroUsize, sync::Mutex, time::Duration};

use lru::LruCache;
use prost::Message;
use quotapool_coordinator::{
    digest,
    request::{MAX_RESERVATION_ID_BYTES, MAX_SESSION_ID_BYTES},
};
use quotapool_proto::{NoteRequest, NoteResponse, ResponseNote};
use quotapool_store::Store;

use crate::{Error, RequestValidator};

const MAX_RESPONSE_ID_BYTES: usize = 256;
const OBJECT_LIFETIME: Duration = Duration::from_hours(400 * 24);
const RECENT_NOTES: NonZeroUsize = NonZeroUsize::new(50_000).unwrap();

/// A valid [`NoteRequest`].
pub(crate) struct NoteOperation {
    key: String,
    note: Option<ResponseNote>,
    lifetime: Duration,
    is_object: bool,
}

impl NoteOperation {
    /// Returns nothing for a request that only checks the token.
    pub fn check(
        validator: &RequestValidator,
        request: NoteRequest,
    ) -> Result<Option<Self>, Error> {
        validator.require_live_token()?;
        let reservation_id = request.note.as_ref().map_or("", |note| &note.reservation_id);
        if request.response_id.is_empty() {
            return Ok(None);
        } else if request.response_id.len() > MAX_RESPONSE_ID_BYTES
            || reservation_id.len() > MAX_RESERVATION_ID_BYTES
            || request
                .note
                .as_ref()
                .is_some_and(|note| note.session_id.len() > MAX_SESSION_ID_BYTES)
        {
            return Err(Error::invalid_argument("an id in the note is too long"));
        }
        validator.require_caller()?;
        let team = validator.resolve_team(&request.team)?;
        let is_object = request.is_object;
        let owner =
            validator.caller.as_ref().filter(|_| !is_object).map_or("", |caller| &caller.name);
        let kind = if is_object { "object" } else { "note" };
        let digest = digest(&[owner.as_bytes(), b"\0", request.response_id.as_bytes()]);
        Ok(Some(Self {
            key: format!("quotapool:{{{}}}:{kind}:{}", team.name, hex::encode(digest)),
            note: request.note.map(|note| if is_object { ResponseNote::default() } else { note }),
            lifetime: if is_object { OBJECT_LIFETIME } else { team.background_lease + team.window },
            is_object,
        }))
    }
}

/// The notes that were left here lately: all there is without Redis, and the fallback in an outage.
/// Those on objects are kept separately, since responses would soon evict them.
pub(crate) struct Notes([Mutex<LruCache<String, ResponseNote>>; 2]);

impl Notes {
    pub fn new() -> Self {
        Self([(); 2].map(|()| Mutex::new(LruCache::sparse(RECENT_NOTES))))
    }

    pub async fn run(&self, store: &Store, operation: NoteOperation) -> NoteResponse {
        let NoteOperation { key, note, lifetime, is_object } = operation;
        let recent = || self.0[usize::from(is_object)].lock().expect("no holder panics");
        if let Some(note) = note {
            let bytes = note.encode_to_vec();
            recent().put(key.clone(), note);
            if let Store::Redis(redis) = store {
                redis.set_value(&key, &bytes, lifetime).await.ok();
            }
            return NoteResponse::default();
        }
        let stored = match store {
            Store::Redis(redis) => redis.get_value(&key).await,
            Store::Embedded { .. } => Ok(None),
        };
        let note = match &stored {
            Ok(Some(bytes)) => ResponseNote::decode(&bytes[..]).ok(),
            _ => recent().get(&key).cloned(),
        };
        NoteResponse { note, is_store_unreachable: stored.is_err(), ..Default::default() }
    }
}
