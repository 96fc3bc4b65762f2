//! A request's body on its way in.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use futures_util::Stream;
use http_body_util::BodyExt;
use tokio::time::timeout;

const DISCARD_TIME: Duration = Duration::from_secs(10);

/// Dropped early, it reads the rest: a client that is cut off mid-upload never sees the refusal.
pub(crate) struct Upload(Option<Body>);

impl Upload {
    pub fn new(body: Body) -> Self {
        Self(Some(body).filter(|body| !body.is_end_stream()))
    }

    pub fn into_body(self) -> Option<reqwest::Body> {
        self.0.is_some().then(|| reqwest::Body::wrap_stream(self))
    }
}

impl Stream for Upload {
    type Item = Result<Bytes, axum::Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        let Some(body) = &mut self.0 else { return Poll::Ready(None) };
        let frame = std::task::ready!(Pin::new(body).poll_frame(context));
        self.0.take_if(|body| frame.is_none() || body.is_end_stream());
        Poll::Ready(frame.map(|frame| Ok(frame?.into_data().unwrap_or_default())))
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(mut body) = self.0.take() {
            let discard = async move { while let Some(Ok(_)) = body.frame().await {} };
            tokio::spawn(timeout(DISCARD_TIME, discard));
        }
    }
}
