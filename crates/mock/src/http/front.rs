//! What each vendor does before and after a call: its URLs, its key, and the shape of its errors.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::Uri;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::error::ApiError;
use super::provider::Provider;
use crate::Vendor;

/// Carries the deployment from an Azure path. It stands in for the body's model.
pub(super) const DEPLOYMENT: &str = "x-mock-deployment";

pub(super) async fn receive(
    State(provider): State<Arc<Provider>>,
    mut request: Request,
    next: Next,
) -> Response {
    let vendor = provider.settings.vendor;
    let mut response = match admit(&provider, &mut request) {
        Ok(()) => next.run(request).await,
        Err(error) => error.into_response(),
    };
    match response.extensions_mut().remove::<ApiError>() {
        Some(error) => error.in_words_of(vendor),
        None => response,
    }
}

fn admit(provider: &Provider, request: &mut Request) -> Result<(), ApiError> {
    let (vendor, headers) = (provider.settings.vendor, request.headers());
    if request.uri().path().starts_with("/mock/") {
        return Ok(());
    }
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let bearer = text("authorization").and_then(|value| value.strip_prefix("Bearer "));
    let key = match vendor {
        Vendor::Meta => bearer.or(text("x-api-key")),
        Vendor::OpenAi => bearer,
        Vendor::Anthropic => text("x-api-key"),
        Vendor::Azure => text("api-key"),
    };
    if provider.settings.api_key.as_deref().is_some_and(|wanted| key != Some(wanted)) {
        return Err(ApiError::WrongKey(key.unwrap_or_default().into()));
    }
    if vendor == Vendor::Azure {
        from_azure_path(request).ok_or(ApiError::UnknownPath)
    } else {
        Ok(())
    }
}

fn from_azure_path(request: &mut Request) -> Option<()> {
    let uri = request.uri().clone();
    let path = uri.path().strip_prefix("/openai/")?;
    let dated = || uri.query()?.contains("api-version=").then_some(path);
    let mut endpoint = path.strip_prefix("v1/").or_else(dated)?;
    if let Some(deployed) = path.strip_prefix("deployments/") {
        let deployment;
        (deployment, endpoint) = deployed.split_once('/')?;
        request.headers_mut().insert(DEPLOYMENT, deployment.parse().ok()?);
    }
    *request.uri_mut() =
        Uri::try_from(format!("/v1/{endpoint}?{}", uri.query().unwrap_or_default())).ok()?;
    Some(())
}
