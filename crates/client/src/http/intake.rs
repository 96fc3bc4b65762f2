//! Reads the body of what may be a model call, and decompresses it, within a bound on its size.

use std::{io::Read, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, StatusCode, header};
use http_body_util::BodyExt;
use reqwest::{Body, Request};
use tokio::time::timeout;

use super::{Failure, Refusal, held::Hold};

const MAX_BODY_BYTES: usize = 64 << 20;
/// A sender that falls silent for this long gives up what its body holds.
const MAX_SILENCE: Duration = Duration::from_secs(60);
const MAX_GROWTH_FACTOR: usize = 16;
const DECOMPRESSION_STEP_BYTES: usize = 64 << 10;

fn too_large() -> Refusal {
    Refusal::too_large("a model call's body", MAX_BODY_BYTES)
}

/// Takes the request's body. If it `may_stream`, one that is not JSON or is too large stays in the request.
pub(super) async fn read_request(
    request: &mut Request,
    may_stream: bool,
    hold: &Hold,
) -> Result<Option<Bytes>, Refusal> {
    hold.unless_shed(read_body(request, may_stream, hold)).await?
}

async fn read_body(
    request: &mut Request,
    may_stream: bool,
    hold: &Hold,
) -> Result<Option<Bytes>, Refusal> {
    let mut body = request.body_mut().take().unwrap_or_default();
    let cut_short = || Refusal::invalid("the request body was cut short");
    if let Some(bytes) = body.as_bytes() {
        hold.grow(bytes.len())?;
        return Ok(Some(body.collect().await.map_err(|_| cut_short())?.to_bytes()));
    }
    let announced = request.headers().get(header::CONTENT_LENGTH);
    let announced = announced.and_then(|length| length.to_str().ok()?.parse().ok()).unwrap_or(0);
    let (mut bytes, mut may_be_json) = (Vec::new(), coding(request.headers()).is_some());
    while let Some(frame) = timeout(MAX_SILENCE, body.frame()).await.map_err(|_| cut_short())? {
        let chunk = frame.map_err(|_| cut_short())?.into_data().unwrap_or_default();
        let length = bytes.len() + chunk.len();
        let is_too_large = announced.max(length) > MAX_BODY_BYTES;
        let first = chunk.trim_ascii_start().first();
        may_be_json |= first == Some(&b'{');
        if may_stream && (is_too_large || first.is_some() && !may_be_json) {
            let so_far = stream::iter([Ok(bytes.into()), Ok(chunk)]);
            *request.body_mut() = Some(Body::wrap_stream(so_far.chain(body.into_data_stream())));
            return Ok(None);
        } else if is_too_large {
            return Err(too_large());
        }
        if length > bytes.capacity() {
            // Memory follows the bytes that have come, and not the announced length.
            let expected = if announced >= length { announced } else { 2 * length };
            let capacity = expected.min(MAX_GROWTH_FACTOR * length).min(MAX_BODY_BYTES);
            hold.grow(capacity - bytes.capacity())?;
            bytes.reserve_exact(capacity - bytes.len());
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(Some(bytes.into()))
}

pub(super) async fn decode_body(
    headers: &HeaderMap,
    bytes: Bytes,
    hold: &Arc<Hold>,
) -> Result<Bytes, Failure> {
    let Some(coding) = coding(headers) else { return Ok(bytes) };
    let hold = hold.clone();
    off_thread(move || decompress(&coding, &bytes, &hold)).await
}

pub(super) async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Failure> {
    Ok(tokio::task::spawn_blocking(work).await.map_err(reqwest_middleware::Error::middleware)??)
}

/// How a body is compressed, if it is.
fn coding(headers: &HeaderMap) -> Option<String> {
    let coding = String::from_utf8_lossy(headers.get(header::CONTENT_ENCODING)?.as_bytes());
    Some(coding.trim().to_ascii_lowercase()).filter(|coding| !["", "identity"].contains(&&**coding))
}

fn decompress(coding: &str, packed: &[u8], hold: &Hold) -> Result<Bytes, Refusal> {
    let corrupt = |error| Refusal::invalid(format!("the body is not valid {coding}: {error}"));
    let mut reader: Box<dyn Read> = match coding {
        "gzip" | "x-gzip" => Box::new(flate2::bufread::MultiGzDecoder::new(packed)),
        "deflate" => Box::new(flate2::bufread::ZlibDecoder::new(packed)),
        "zstd" => Box::new(zstd::Decoder::with_buffer(packed).map_err(corrupt)?),
        "br" => Box::new(brotli_decompressor::Decompressor::new(packed, DECOMPRESSION_STEP_BYTES)),
        _ => {
            let message = "the body's Content-Encoding must be gzip, deflate, zstd or br";
            let status = StatusCode::UNSUPPORTED_MEDIA_TYPE;
            return Err(Refusal::new(status, "unsupported_encoding", message));
        }
    };
    let mut bytes = Vec::new();
    loop {
        let mut step = reader.by_ref().take(DECOMPRESSION_STEP_BYTES as u64);
        match step.read_to_end(&mut bytes).map_err(corrupt)? {
            0 => return Ok(bytes.into()),
            _ if bytes.len() > MAX_BODY_BYTES => return Err(too_large()),
            added => hold.grow(added)?,
        }
    }
}
