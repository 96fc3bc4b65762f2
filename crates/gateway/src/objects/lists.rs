//! Lists of objects, cut down to the caller's own.
//!
//! A provider's list does not say who created what, so the coordinators keep a note of each object that
//! a list can show. Its key is the encrypted ID, which no caller can compute for another's object.

use axum::http::{self, StatusCode, header};
use futures_util::future::{join_all, try_join_all};
use quotapool_client::{
    Client,
    http::Refusal,
    proto::{NoteRequest, ResponseNote},
};
use reqwest::{Request, Response};
use serde_json::Value;

use super::IdCodec;
use crate::credentials::remove_from_query;

const MAX_SKIPPED_PAGES: u32 = 1000;

fn build_note_request(encrypted_id: String, note: Option<ResponseNote>) -> NoteRequest {
    NoteRequest { response_id: encrypted_id, note, is_object: true, ..Default::default() }
}

/// The notes are on their way at once.
pub(crate) fn record_objects(
    client: &Client,
    encrypted_ids: Vec<String>,
) -> impl Future<Output: Send> + Send + use<> {
    let store_note = |id| client.note(build_note_request(id, Some(ResponseNote::default())));
    join_all(encrypted_ids.into_iter().map(store_note))
}

impl IdCodec {
    /// Returns the next page that has any object of the caller's, since SDKs stop at an empty one.
    pub async fn fetch_own_page<F: Future<Output = reqwest::Result<Response>>>(
        &self,
        client: &Client,
        mut request: Request,
        send: impl Fn(Request) -> F,
    ) -> Result<reqwest::Result<Response>, Refusal> {
        *request.body_mut() = None;
        request.headers_mut().remove(header::CONTENT_LENGTH);
        for _ in 0..MAX_SKIPPED_PAGES {
            let response = match send(request.try_clone().expect("it has no body")).await {
                Ok(response) if response.status().is_success() => response,
                other => return Ok(other),
            };
            let mut headers = response.headers().clone();
            let mut page: Value = match response.json().await {
                Ok(page) => page,
                Err(error) => return Ok(Err(error)),
            };
            let cursor = find_next_cursor(&page, &request);
            let own_count = self.retain_own_items(client, &mut page).await?;
            let Some((name, value)) = cursor.filter(|_| own_count == 0) else {
                let json = page.to_string().into_bytes();
                let mut response = http::Response::new(
                    self.encrypt_reply(&json, true, &mut Vec::new()).unwrap_or(json),
                );
                headers.remove(header::CONTENT_LENGTH);
                *response.headers_mut() = headers;
                return Ok(Ok(response.into()));
            };
            remove_from_query(request.url_mut(), |key, _| key == name);
            request.url_mut().query_pairs_mut().append_pair(name, &value);
        }
        Err(Refusal::invalid(format!(
            "{MAX_SKIPPED_PAGES} pages hold only other callers' objects; raise `limit`"
        )))
    }

    async fn retain_own_items(&self, client: &Client, page: &mut Value) -> Result<usize, Refusal> {
        let Some(Value::Array(items)) = page.get_mut("data") else { return Ok(0) };
        let mut verdicts = try_join_all(items.iter().map(|item| self.is_own_item(client, item)))
            .await?
            .into_iter();
        items.retain(|_| verdicts.next() == Some(true));
        let (count, bounds) = (
            items.len(),
            [items.first(), items.last()].map(|item| item.map(|item| item["id"].clone())),
        );
        for (key, id) in ["first_id", "last_id"].into_iter().zip(bounds) {
            page.get_mut(key).into_iter().for_each(|field| *field = id.clone().unwrap_or_default());
        }
        Ok(count)
    }

    async fn is_own_item(&self, client: &Client, item: &Value) -> Result<bool, Refusal> {
        // A pattern in `allow_ids` would also cover other callers' objects.
        let is_shared = |id: &&str| self.allow_ids.iter().any(|allowed| **allowed == **id);
        let Some(id) = item["id"].as_str().filter(|id| !is_shared(id)) else { return Ok(true) };
        let fetches = self.list_keys().map(|(cipher, owner)| {
            client.note(build_note_request(cipher.encrypt_id(owner, id), None))
        });
        let responses = try_join_all(Vec::from_iter(fetches)).await?;
        let is_own = responses.iter().any(|response| response.note.is_some());
        if !is_own && responses.iter().any(|response| response.is_store_unreachable) {
            let message = "Redis is out of reach, so the objects in a list cannot be told from other callers'";
            return Err(Refusal::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "coordinator_unavailable",
                message,
            )
            .retryable());
        }
        Ok(is_own)
    }
}

/// The query parameter that gets the page after this one, in the direction that the request goes.
fn find_next_cursor(page: &Value, request: &Request) -> Option<(&'static str, String)> {
    if let Some(cursor) = page["next_page"].as_str() {
        return Some(("page", cursor.into()));
    }
    let items = page["data"].as_array().filter(|_| page["has_more"] == true)?;
    let has_parameter = |name: &&str| request.url().query_pairs().any(|(key, _)| key == *name);
    let (name, item) = match ["before", "before_id"].into_iter().find(has_parameter) {
        Some(name) => (name, items.first()?),
        None if request.headers().contains_key("anthropic-version") => ("after_id", items.last()?),
        None => ("after", items.last()?),
    };
    Some((name, item["id"].as_str()?.into()))
}
