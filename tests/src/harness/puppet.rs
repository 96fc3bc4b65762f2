//! An upstream that answers as each request's headers dictate.
//!
//! | Header | Effect |
//! |---|---|
//! | `x-status`, `x-type`, `x-reply` | The status, the content type, and the body in hex |
//! | `x-chunk`, `x-pause-ms` | The body is sent so many bytes at a time, so far apart |
//! | `x-stall-after` | Nothing more comes after so many chunks, until the caller hangs up |
//! | `x-echo-NAME` | Comes back as the header `NAME` |
//! | `x-count` | What a count endpoint says |
//! | `x-refuse` | A body that has this word in it gets a 422 that names the word |

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    body::{Body, Bytes},
    extract::DefaultBodyLimit,
    http::{Response, request::Parts},
};
use futures_util::{StreamExt, stream};
use tokio::net::TcpListener;

pub type Heard = Arc<Mutex<Vec<(Parts, Bytes)>>>;

/// Returns its origin, and the requests that it has had.
pub async fn puppet() -> (String, Heard) {
    let heard = Heard::default();
    let log = heard.clone();
    let answer = async move |head: Parts, body: Bytes| {
        let response = respond(&head, &body);
        log.lock().unwrap().push((head, body));
        response
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let router = axum::Router::new().fallback(answer).layer(DefaultBodyLimit::disable());
    tokio::spawn(axum::serve(listener, router).into_future());
    (url, heard)
}

fn respond(head: &Parts, body: &[u8]) -> Response<Body> {
    let told = |name| head.headers.get(name).map(|value| value.to_str().unwrap());
    if let Some(count) = told("x-count").filter(|_| head.uri.path().ends_with("_tokens")) {
        return Response::new(format!(r#"{{"input_tokens":{count}}}"#).into());
    } else if let Some(word) = told("x-refuse")
        && String::from_utf8_lossy(body).contains(word)
    {
        return Response::builder().status(422).body(format!("unknown: {word}").into()).unwrap();
    }
    let reply = hex::decode(told("x-reply").unwrap_or_default()).unwrap();
    let chunks = reply.chunks(told("x-chunk").unwrap_or("9999").parse().unwrap());
    let stall_after = told("x-stall-after").map_or(usize::MAX, |count| count.parse().unwrap());
    let chunks = Vec::from_iter(chunks.take(stall_after).map(<[u8]>::to_vec));
    let pause = told("x-pause-ms").map(|ms| Duration::from_millis(ms.parse().unwrap()));
    let apart = stream::iter(chunks).then(move |chunk| async move {
        match pause {
            Some(pause) => tokio::time::sleep(pause).await,
            None => tokio::task::yield_now().await,
        }
        Ok::<_, Infallible>(chunk)
    });
    let stall = stream::pending().take(usize::from(stall_after < usize::MAX));
    let mut response = Response::builder()
        .status(
            told("x-get-status")
                .filter(|_| head.method == "GET")
                .or(told("x-status"))
                .unwrap_or("200"),
        )
        .header("content-type", told("x-type").unwrap_or("text/event-stream; charset=utf-8"))
        .header("location", "/v1/elsewhere")
        .header("x-request-id", "req_7");
    for (name, value) in &head.headers {
        if let Some(name) = name.as_str().strip_prefix("x-echo-") {
            response = response.header(name, value);
        }
    }
    response.body(Body::from_stream(apart.chain(stall))).unwrap()
}

/// The headers that have the puppet answer with this JSON.
pub fn replying(reply: &serde_json::Value) -> [(&'static str, &'static str); 2] {
    [("x-type", "application/json"), ("x-reply", hex::encode(reply.to_string()).leak())]
}
