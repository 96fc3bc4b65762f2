//! One request that is sent with a held key, and so may reach only its caller's own objects.

use axum::http::{Method, StatusCode, header};
use bytes::Bytes;
use quotapool_client::{
    Client,
    http::{CallSummary, Refusal},
};
use reqwest::{Request, Response};

use crate::{
    Upstream,
    objects::{IdCodec, Owner},
    path::{ApiPath, Purpose},
    reply_filter::ReplyFilter,
};

pub(crate) struct HeldRequest<'a> {
    /// Absent if callers need no token, since they cannot then be told from each other.
    pub owner: Option<&'a Owner>,
    pub client: &'a Client,
    /// Present for a model call.
    pub summary: Option<&'a CallSummary>,
    /// The meter has had the body's IDs decrypted already.
    pub is_body_prepared: bool,
}

impl HeldRequest<'_> {
    pub async fn send(
        &self,
        upstream: &Upstream,
        mut request: Request,
    ) -> Result<reqwest::Result<Response>, Refusal> {
        let Some(key) = upstream.get_held_key() else {
            return Ok(upstream.send(request, None).await);
        };
        let (method, url) = (request.method().clone(), request.url().clone());
        let path = ApiPath::of(&url)?;
        let mut filter = ReplyFilter {
            is_download: path.is_download(),
            is_messages_batch: path.is_under("messages/batches"),
            ..ReplyFilter::new(key.clone())
        };
        if let Some(owner) = self.owner.filter(|_| !path.is_under("models")) {
            let codec = upstream.build_codec(&key, owner);
            *request.url_mut() = codec.decrypt_url(&url, path)?;
            if !self.is_body_prepared {
                decrypt_body(&codec, &mut request, path)?;
            }
            let is_list = method == Method::GET
                && path.purpose(&method) == Purpose::Other
                && path.find_object_id().is_none();
            if codec.is_enforced() && is_list {
                let send = |request| upstream.send(request, Some(ReplyFilter::new(key.clone())));
                return codec.fetch_own_page(self.client, request, send).await;
            } else if codec.is_enforced() {
                // A stored chat completion can be fetched only if its path is allowed.
                let is_allowed_path = upstream.allow_paths.iter().any(|start| path.is_under(start));
                filter.is_stored =
                    is_allowed_path || self.summary.is_none_or(|call| call.may_create_object);
                filter.recorder =
                    (path.is_listable() && method != Method::DELETE).then(|| self.client.clone());
                filter.codec = Some(codec);
            }
        }
        Ok(upstream.send(request, Some(filter)).await)
    }
}

/// The meter has read a body whole if it is JSON within the limit.
fn decrypt_body(codec: &IdCodec, request: &mut Request, path: ApiPath) -> Result<(), Refusal> {
    let Some(body) = request.body_mut().take() else { return Ok(()) };
    let content_type =
        request.headers().get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let is_form =
        content_type.is_some_and(|name| name.to_ascii_lowercase().starts_with("multipart/"));
    *request.body_mut() = Some(match body.as_bytes() {
        Some(bytes) => {
            let bytes = codec.decrypt_body(Bytes::copy_from_slice(bytes))?;
            request.headers_mut().insert(header::CONTENT_LENGTH, bytes.len().into());
            bytes.into()
        }
        None if path.is_under("files") || path.is_under("uploads") && is_form => {
            codec.clone().decrypt_upload(body)
        }
        None if is_form || !codec.is_enforced() => body,
        None => {
            let message = "with a held key, a body must be a multipart form, or a JSON object of at most 64 MiB";
            return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "payload_too_large", message));
        }
    });
    Ok(())
}
