//! Keeps web pages in a user's browser from driving or reading a server that trusts its network.

use std::sync::Arc;

use axum::{
    Router,
    extract::Request,
    http::{StatusCode, uri::Authority},
    middleware::{Next, from_fn},
    response::IntoResponse,
};

/// Not in public DNS, but often pointed at a developer's own machine by a wildcard.
const EXAMPLE_DOMAINS: [&str; 2] = ["test", "example"];

/// `public_hosts` is present for a port that may need no token, and lists the only public DNS names
/// that it answers to. Any other could be a page's own name, rebound to this address.
pub fn protect(router: Router, public_hosts: Option<Vec<String>>) -> Router {
    let public_hosts = Arc::new(public_hosts);
    router.layer(from_fn(move |request: Request, next: Next| {
        let objection = objection(&request, public_hosts.as_deref());
        async move {
            match objection {
                Some(message) => (StatusCode::FORBIDDEN, message).into_response(),
                None => next.run(request).await,
            }
        }
    }))
}

fn objection(request: &Request, public_hosts: Option<&[String]>) -> Option<String> {
    let header = |name| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
    let host = header("host").or(request.uri().authority().map(Authority::as_str));
    let is_foreign = header("origin")
        .is_some_and(|origin| origin.split_once("://").map(|(_, rest)| rest) != host)
        || matches!(header("sec-fetch-site"), Some("cross-site" | "same-site"))
            && header("sec-fetch-dest") != Some("document");
    if is_foreign {
        return Some("quotapool: web pages from other origins may not call this server\n".into());
    }
    let (public_hosts, host) = (public_hosts?, host?.parse::<Authority>());
    let Ok(host) = host else { return Some("quotapool: the host header is not valid\n".into()) };
    let name = host.host().trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase();
    let is_allowed = |allowed: &String| allowed.trim_end_matches('.').eq_ignore_ascii_case(&name);
    (could_be_public(&name) && !public_hosts.iter().any(is_allowed)).then(|| {
        format!("quotapool: this server answers to that name only with --allow-host {name}\n")
    })
}

/// Nobody can register a name, such as `gateway.default`, whose last label is no top-level domain.
fn could_be_public(name: &str) -> bool {
    name.rsplit_once('.').is_some_and(|(_, last)| {
        tld::exist(last) || last.starts_with("xn--") || EXAMPLE_DOMAINS.contains(&last)
    })
}
