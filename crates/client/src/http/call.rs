//! A model call up to its attempts: reads its body, finds its pool, and estimates its input.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    num::NonZeroUsize,
    sync::{Arc, Mutex, OnceLock},
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{HeaderMap, header};
use lru::LruCache;
use quotapool_proto::profile::Profile;
use reqwest::Response;

use super::{
    Destination, Failure, Meter, Refusal,
    attempts::Call,
    body::{CallBody, History},
    calibration::Learner,
    held::Hold,
    input::Input,
    intake::{self, off_thread},
    route::Api,
    sender::Sender,
};
use crate::{Code, Error};

/// A larger body takes long enough to read that it would hold up other tasks.
const MAX_INLINE_PARSE_BYTES: usize = 256 << 10;
const COUNT_TIMEOUT: Duration = Duration::from_secs(10);
/// A count may take this part of the caller's timeout.
const COUNT_TIMEOUT_SHARE: f64 = 0.25;
const REMEMBERED_MODELS: NonZeroUsize = NonZeroUsize::new(256).unwrap();

/// What a request turned out to be. A caller that wants to know puts an empty
/// `Arc<OnceLock<CallSummary>>` among the request's extensions.
#[derive(Debug)]
pub struct CallSummary {
    pub model: String,
    pub streams: bool,
    /// The provider may keep an object under the ID that it replies with.
    pub may_create_object: bool,
}

/// The models that lately did something.
pub(super) struct ModelSet(Mutex<LruCache<String, ()>>);

impl ModelSet {
    pub fn new() -> Self {
        Self(Mutex::new(LruCache::sparse(REMEMBERED_MODELS)))
    }

    pub fn contains(&self, model: &str) -> bool {
        self.0.lock().expect("no holder panics").get(model).is_some()
    }

    pub fn set(&self, model: &str, is_member: bool) {
        let mut models = self.0.lock().expect("no holder panics");
        _ = if is_member { models.put(model.into(), ()) } else { models.pop(model) };
    }
}

impl Meter {
    pub(super) async fn call(
        mut self,
        api: Api,
        deployment: Option<String>,
        mut sender: Sender<'_, '_>,
    ) -> Result<Response, Failure> {
        let (began, hold) = (Instant::now(), self.hold_memory());
        // With a held key, a call that cannot be read here is still metered.
        let may_stream = api == Api::Unknown && !self.may_use_held_key();
        let Some(bytes) = intake::read_request(&mut sender.request, may_stream, &hold).await?
        else {
            drop(hold);
            return sender.pass_on().await;
        };
        let plain = intake::decode_body(sender.request.headers(), bytes.clone(), &hold).await;
        // Nothing says that such a body is meant for a model.
        let is_lenient = matches!(api, Api::Unknown | Api::Count);
        let body = match plain {
            Ok(plain) => match parse(api, sender.request.headers(), plain.clone()).await {
                Err(_) if is_lenient => CallBody::from_opaque(plain),
                body => body?,
            },
            Err(_) if is_lenient && !self.may_use_held_key() => CallBody::default(),
            Err(failure) => return Err(failure),
        };
        // The deployment has the limits, but its pool may go by the model's name.
        let mut models = Vec::from_iter(deployment.iter().chain(&body.model).cloned());
        models.dedup();
        if models.is_empty() && api.needs_pool() {
            return Err(Refusal::invalid("the request has no `model`").into());
        } else if let Some(summary) = sender.extensions.get::<Arc<OnceLock<CallSummary>>>() {
            let model = models.first().cloned().unwrap_or_default();
            summary
                .set(CallSummary {
                    model,
                    streams: body.streams,
                    may_create_object: body.may_create_object(api),
                })
                .ok();
        }
        let idle_timeout = self.idle_timeout.filter(|_| !body.streams);
        self.options.timeout = self.options.timeout.into_iter().chain(idle_timeout).min();

        let model = models.first().map(String::as_str);
        let Destination { profile, key_fingerprint } = match &self.dispatcher {
            Some(dispatcher) if model.is_some() || dispatcher.may_use_held_key() => {
                dispatcher.choose(model, &self.options.fallback_models)?
            }
            _ => {
                let profile = Profile::of_host(sender.request.url().host_str().unwrap_or_default());
                Destination { profile, key_fingerprint: None }
            }
        };
        body.check(profile)?;
        let has_held_key = key_fingerprint.is_some();
        if let Some(dispatcher) = &self.dispatcher {
            models.retain(|model| dispatcher.also_serves(model));
            if has_held_key && models.is_empty() {
                models.push(dispatcher.get_endpoint_name());
                self.options.fallback_models.clear();
            }
        }
        models.retain(|_| api != Api::Count);

        let key_fingerprint = key_fingerprint.unwrap_or_else(|| sender.key_fingerprint());
        let by_deployment = deployment.is_some();
        let mut call = Call {
            api,
            body,
            hold: &hold,
            began,
            by_deployment,
            key_fingerprint,
            has_held_key,
            profile,
        };
        for (index, model) in models.iter().enumerate() {
            let is_last = index + 1 == models.len();
            let pool_is_optional = is_last && !api.needs_pool();
            sender.ask_for_plain_reply();
            let result = self.attempt_all(&mut call, model, pool_is_optional, &mut sender).await;
            let has_no_pool = match &result {
                Err(Failure::Coordinator(Error::Rejected { code: Code::NotFound, .. })) => true,
                Err(Failure::Coordinator(Error::Unavailable(_))) => {
                    self.learned.without_pool.contains(model)
                }
                _ => false,
            };
            if !api.needs_pool() {
                self.learned.without_pool.set(model, has_no_pool);
            }
            if !has_no_pool || is_last && (has_held_key || !pool_is_optional) {
                return result;
            }
        }
        if has_held_key {
            sender.request = sender.request_with(call.body.to_send(None));
        } else {
            *sender.request.body_mut() = Some(bytes.into());
        }
        sender.pass_on().await
    }

    /// Reads and decompresses the body of a request that runs no model, unless it is an upload.
    pub(super) async fn buffer_json(
        &self,
        sender: &mut Sender<'_, '_>,
    ) -> Result<Arc<Hold>, Failure> {
        let hold = self.hold_memory();
        if sender.request.body().is_some()
            && let Some(bytes) = intake::read_request(&mut sender.request, true, &hold).await?
        {
            let plain = intake::decode_body(sender.request.headers(), bytes, &hold).await?;
            sender.request = sender.request_with(plain);
        }
        Ok(hold)
    }

    fn hold_memory(&self) -> Arc<Hold> {
        let holder = match &self.client.link.target.authorization {
            Some(token) => compute_digest(token),
            None => compute_digest(&self.options.caller),
        };
        Arc::new(self.memory.hold(holder, self.granted_priority()))
    }

    /// A token fixes the caller, and without one the caller names itself.
    pub(super) fn learner(&self, model: &str) -> Learner {
        let token = &self.client.link.target.authorization;
        Learner(compute_digest((token, &self.options.team, &self.options.caller, model)))
    }

    pub(super) async fn estimate(
        &self,
        call: &Call<'_>,
        learner: Learner,
        sender: &mut Sender<'_, '_>,
    ) -> Input {
        let CallBody { size, history, may_shrink, .. } = &call.body;
        let note = match history {
            Some(history) => self.recall(history.get_id()).await,
            None => None,
        };
        let note = note.unwrap_or_default();
        let session = match (history, size.conversation) {
            (Some(history), _) => {
                note.session_id.parse().unwrap_or_else(|_| compute_digest(history.get_id()))
            }
            (None, conversation) => conversation.unwrap_or(0),
        };
        let mut input = Input {
            session,
            omits_cache_fields: false,
            own: self.learned.calibration.estimate(learner, size),
            inherited: note.context_tokens,
            lacks_history: history.is_some() && note.context_tokens == 0,
            is_counted: false,
            may_shrink: *may_shrink,
            usage_scope: note.usage_scope(),
            size: *size,
        };
        let doubts_history = input.lacks_history || note.recount;
        // Until one of its files has been measured, a burst of them could be any size.
        let doubts_files = size.files > 0 && !self.learned.calibration.has_measured_files(learner);
        let within = self.options.timeout.map_or(COUNT_TIMEOUT, |timeout| {
            timeout.mul_f64(COUNT_TIMEOUT_SHARE).min(COUNT_TIMEOUT)
        });
        let whole = match self.options.input_tokens {
            None if matches!(history, Some(History::Thread(_))) => None,
            None if doubts_history || doubts_files => {
                sender.count(call.api, &call.body, within).await
            }
            stated => stated,
        };
        if let Some(whole) = whole {
            let inherited =
                if doubts_history { whole.saturating_sub(input.own) } else { input.inherited };
            input.inherited = inherited.min(whole);
            (input.own, input.lacks_history, input.is_counted) =
                (whole - input.inherited, false, true);
        }
        input
    }
}

pub(super) fn compute_digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

async fn parse(api: Api, headers: &HeaderMap, bytes: Bytes) -> Result<CallBody, Failure> {
    let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    match (api, content_type.and_then(|value| multer::parse_boundary(value).ok())) {
        (Api::Job, _) => Ok(CallBody::from_opaque(bytes)),
        (Api::Media | Api::Unknown, Some(boundary)) => {
            Ok(CallBody::from_form(boundary, bytes).await)
        }
        _ if bytes.len() <= MAX_INLINE_PARSE_BYTES => Ok(CallBody::from_json(api, bytes)?),
        _ => off_thread(move || CallBody::from_json(api, bytes)).await,
    }
}
