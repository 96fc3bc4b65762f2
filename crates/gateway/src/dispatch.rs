//! One request's way from the meter to its upstream, through its fallbacks and polls.

use std::sync::{
    Arc, Mutex, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use axum::http::{self, Extensions, Method, StatusCode, header};
use bytes::Bytes;
use futures_util::future::join_all;
use quotapool_client::http::{Destination, Dispatcher, Refusal};
use reqwest::{Request, Response, Url};
use reqwest_middleware::{Middleware, Next};
use serde_json::{Value, json};

use crate::{
    Upstream,
    clients::Accepted,
    held_request::HeldRequest,
    in_flight::Summary,
    path::{ApiPath, Purpose},
    upstreams::{Clues, Upstreams},
};

pub(crate) struct Dispatch {
    upstreams: Arc<Upstreams>,
    method: Method,
    url: Url,
    clues: Clues,
    caller: Accepted,
    summary: Summary,
    is_body_prepared: AtomicBool,
    /// The upstream of the model that was asked for, and that of the latest attempt.
    chosen: OnceLock<usize>,
    current: Mutex<Option<usize>>,
}

impl Dispatch {
    pub fn new(
        upstreams: Arc<Upstreams>,
        request: &Request,
        clues: Clues,
        caller: Accepted,
        summary: Summary,
    ) -> Self {
        let (method, url) = (request.method().clone(), request.url().clone());
        let (is_body_prepared, chosen, current) = Default::default();
        Self { upstreams, method, url, clues, caller, summary, is_body_prepared, chosen, current }
    }

    fn current(&self) -> Option<usize> {
        *self.current.lock().expect("no holder panics")
    }

    /// Of the latest attempt, if the request is a model call.
    pub fn upstream_name(&self) -> &str {
        self.current().map_or("", |index| &self.upstreams.all[index].name)
    }

    fn admit(&self, upstream: &Upstream, method: &Method, path: ApiPath) -> Result<(), Refusal> {
        match (&upstream.key, self.caller.doubt) {
            (None, _) => Ok(()),
            (_, Some(doubt)) => {
                Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "caller_unverified", doubt))
            }
            _ if upstream.lends_key_for(method, path) => Ok(()),
            _ => {
                let message = format!(
                    "the key of the upstream {} is lent only for model calls, their follow-ups and \
                     the model list; other paths must be listed in its `allow_paths`",
                    upstream.name
                );
                Err(Refusal::new(StatusCode::FORBIDDEN, "path_not_allowed", message))
            }
        }
    }

    fn admit_fallback(&self, first: usize, model: &str, path: ApiPath) -> Result<(), Refusal> {
        let index = self.upstreams.of_model(model)?;
        let upstream = &self.upstreams.all[index];
        let serves_api = match path.is_messages_api() {
            true => upstream.profile.serves_messages_api,
            false => upstream.profile.serves_openai_apis,
        };
        let problem = match () {
            () if index == first => return Ok(()),
            () if !serves_api => "which has another API, and nothing is translated",
            () if upstream.key.is_none() => {
                "for which the gateway holds no key, and no key goes to another upstream than its own"
            }
            () => return self.admit(upstream, &self.method, path),
        };
        Err(Refusal::invalid(format!(
            "the fallback {model:.128?} is on the upstream {}, {problem}",
            upstream.name
        )))
    }

    /// The upstreams of a request that names no model.
    fn find_upstreams(&self, method: &Method, path: ApiPath) -> Result<Vec<usize>, Refusal> {
        let indices = self.upstreams.of_request(&self.clues, method, path)?;
        for upstream in indices.iter().map(|index| &self.upstreams.all[*index]) {
            admit_deployment(upstream, path)?;
            self.admit(upstream, method, path)?;
        }
        Ok(indices)
    }

    async fn send_to(&self, index: usize, request: Request) -> reqwest::Result<Response> {
        let held = HeldRequest {
            owner: self.caller.owner.as_ref(),
            client: &self.caller.client,
            summary: self.summary.get(),
            is_body_prepared: self.is_body_prepared.load(Relaxed),
        };
        let result = held.send(&self.upstreams.all[index], request).await;
        result.unwrap_or_else(|refusal| Ok(refusal.into_response().into()))
    }

    async fn send(&self, request: Request) -> Result<reqwest::Result<Response>, Refusal> {
        let (method, url) = (request.method().clone(), request.url().clone());
        let path = ApiPath::of(&url)?;
        let indices = match self.current() {
            Some(index) => {
                self.admit(&self.upstreams.all[index], &method, path).map(|()| vec![index])?
            }
            None => self.find_upstreams(&method, path)?,
        };
        let [index] = indices[..] else { return Ok(self.ask_all(&indices, request, path).await) };
        let response = self.send_to(index, request).await;
        if let (Some(key), Ok(response)) = (self.clues.own_key, &response)
            && response.status().is_success()
            && self.chosen.get() == Some(&index)
        {
            self.upstreams.note_home(key, index);
        }
        Ok(response)
    }

    /// Gives the reply of the upstream that knows the thing asked for, or one list of all models.
    async fn ask_all(
        &self,
        indices: &[usize],
        mut request: Request,
        path: ApiPath<'_>,
    ) -> reqwest::Result<Response> {
        *request.body_mut() = None;
        request.headers_mut().remove(header::CONTENT_LENGTH);
        let asked = indices.iter().map(async |&index| {
            let request = request.try_clone().expect("it has no body");
            (index, self.send_to(index, request).await)
        });
        let mut replies = join_all(asked).await;
        // An upstream that does not know an id says so with a 4xx. Any other trouble matters more.
        replies.sort_by_key(|(_, reply)| match reply.as_ref().map(Response::status) {
            Ok(status) if status.is_success() => 0,
            Ok(StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND) => 2,
            _ => 1,
        });
        let is_success = |reply: &reqwest::Result<Response>| {
            reply.as_ref().is_ok_and(|reply| reply.status().is_success())
        };
        if path.purpose(request.method()) != Purpose::ModelList || !is_success(&replies[0].1) {
            return replies.swap_remove(0).1;
        }
        let mut models = Vec::new();
        for (index, reply) in replies.into_iter().filter(|(_, reply)| is_success(reply)) {
            let list: Value = serde_json::from_slice(&reply?.bytes().await?).unwrap_or_default();
            let is_served = |model: &&Value| {
                model["id"]
                    .as_str()
                    .is_some_and(|id| self.upstreams.of_model(id).is_ok_and(|home| home == index))
            };
            models.extend(list["data"].as_array().into_iter().flatten().filter(is_served).cloned());
        }
        let list = json!({ "object": "list", "data": models, "has_more": false }).to_string();
        let response = http::Response::builder().header(header::CONTENT_TYPE, "application/json");
        Ok(response.body(list).expect("the header is valid").into())
    }
}

/// Without deployments, an upstream would run the body's model while the deployment's pool was charged.
fn admit_deployment(upstream: &Upstream, path: ApiPath) -> Result<(), Refusal> {
    if path.names_deployment() && !upstream.profile.has_deployments && !upstream.models.is_empty() {
        let message = format!(
            "the upstream {} has no deployments; use the plain OpenAI client",
            upstream.name
        );
        return Err(Refusal::new(StatusCode::NOT_FOUND, "unknown_path", message));
    }
    Ok(())
}

impl Dispatcher for Dispatch {
    fn choose(&self, model: Option<&str>, fallbacks: &[String]) -> Result<Destination, Refusal> {
        let path = ApiPath::of(&self.url)?;
        let index = match model {
            Some(model) => self.upstreams.of_model(model)?,
            None => self.find_upstreams(&self.method, path)?[0],
        };
        let upstream = &self.upstreams.all[index];
        admit_deployment(upstream, path)?;
        self.admit(upstream, &self.method, path)?;
        fallbacks.iter().try_for_each(|fallback| self.admit_fallback(index, fallback, path))?;
        self.chosen.get_or_init(|| index);
        self.turn_to(None);
        let key_fingerprint = upstream.key.as_ref().map(|_| format!("upstream {}", upstream.name));
        Ok(Destination { profile: upstream.profile, key_fingerprint })
    }

    fn may_use_held_key(&self) -> bool {
        let lends_key = |upstream: &Upstream| {
            upstream.key.is_some()
                && ApiPath::of(&self.url)
                    .is_ok_and(|path| upstream.lends_key_for(&self.method, path))
        };
        self.upstreams.all.iter().any(lends_key)
    }

    fn get_endpoint_name(&self) -> String {
        ApiPath::of(&self.url).map(ApiPath::format_endpoint_name).unwrap_or_default()
    }

    fn prepare_body(&self, body: Bytes) -> Result<Bytes, Refusal> {
        self.is_body_prepared.store(true, Relaxed);
        let upstream =
            &self.upstreams.all[self.current().expect("`choose` comes before any attempt")];
        match upstream.get_held_key().zip(self.caller.owner.as_ref()) {
            Some((key, owner)) => upstream.build_codec(&key, owner).decrypt_body(body),
            None => Ok(body),
        }
    }

    fn also_serves(&self, model: &str) -> bool {
        self.upstreams.of_model(model).is_ok_and(|index| self.chosen.get() == Some(&index))
    }

    fn turn_to(&self, fallback: Option<&str>) {
        let index = fallback.and_then(|model| self.upstreams.of_model(model).ok());
        *self.current.lock().expect("no holder panics") = index.or(self.chosen.get().copied());
    }
}

/// It ends the stack, since each upstream has connections of its own.
#[async_trait::async_trait]
impl Middleware for Dispatch {
    async fn handle(
        &self,
        request: Request,
        _: &mut Extensions,
        _: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        match self.send(request).await {
            Ok(result) => Ok(result?),
            Err(refusal) => Ok(refusal.into_response().into()),
        }
    }
}
