//! Closes connections whose peers stop partway through a request's head.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Instant, Sleep, sleep_until},
};
use tonic::transport::server::Connected;

const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// Longer than load balancers keep an idle connection. It also ends a head that began before the last response.
const IDLE_TIMEOUT: Duration = Duration::from_mins(15);

/// Counts the requests of one connection.
#[derive(Clone, Default)]
pub struct RequestCounter(Arc<Counts>);

#[derive(Default)]
struct Counts {
    started: AtomicU64,
    finished: AtomicU64,
}

/// A request whose head has arrived. Drop it when its response has been sent.
pub struct ActiveRequest(RequestCounter);

impl RequestCounter {
    pub fn start_request(&self) -> ActiveRequest {
        self.0.started.fetch_add(1, Relaxed);
        ActiveRequest(self.clone())
    }
}

impl Drop for ActiveRequest {
    fn drop(&mut self) {
        self.0.0.finished.fetch_add(1, Relaxed);
    }
}

pub struct TimedStream<S> {
    inner: S,
    /// Absent if the server pings its peer, so that any silence is a fault.
    requests: Option<RequestCounter>,
    /// The requests that had started by the last read.
    started_count: u64,
    deadline: Option<Instant>,
    timer: Pin<Box<Sleep>>,
}

impl<S> TimedStream<S> {
    /// A request's head must be complete within [`READ_TIMEOUT`] of its first byte, or of connecting.
    /// hyper's own timeout would close idle connections as soon, which a load balancer may be about to reuse.
    pub fn with_head_timeout(inner: S) -> Self {
        Self { requests: Some(RequestCounter::default()), ..Self::with_idle_timeout(inner) }
    }

    /// The peer must send something in every [`READ_TIMEOUT`].
    pub(crate) fn with_idle_timeout(inner: S) -> Self {
        let deadline = Instant::now() + READ_TIMEOUT;
        let timer = Box::pin(sleep_until(deadline));
        Self { inner, requests: None, started_count: 0, deadline: Some(deadline), timer }
    }

    pub fn get_request_counter(&self) -> RequestCounter {
        self.requests.clone().unwrap_or_default()
    }

    fn update_deadline(&mut self, has_read: bool) {
        let Some(RequestCounter(counts)) = &self.requests else {
            self.deadline = has_read.then(|| Instant::now() + READ_TIMEOUT).or(self.deadline);
            return;
        };
        let started_count = counts.started.load(Relaxed);
        if std::mem::replace(&mut self.started_count, started_count) != started_count {
            self.deadline = None;
        }
        if counts.finished.load(Relaxed) == started_count {
            let deadline = Instant::now() + if has_read { READ_TIMEOUT } else { IDLE_TIMEOUT };
            self.deadline = Some(self.deadline.map_or(deadline, |earlier| earlier.min(deadline)));
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for TimedStream<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let result = Pin::new(&mut self.inner).poll_read(context, buffer);
        self.update_deadline(result.is_ready());
        let Some(deadline) = self.deadline.filter(|_| result.is_pending()) else { return result };
        if self.timer.deadline() != deadline {
            self.timer.as_mut().reset(deadline);
        }
        ready!(self.timer.as_mut().poll(context));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for TimedStream<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.inner.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_shutdown(context)
    }
}

impl<S: Connected> Connected for TimedStream<S> {
    type ConnectInfo = S::ConnectInfo;

    fn connect_info(&self) -> Self::ConnectInfo {
        self.inner.connect_info()
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, duplex};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_connection_that_is_idle_after_a_request_is_closed_late() {
        let (ours, _theirs) = duplex(8);
        let (mut stream, started_at) = (TimedStream::with_head_timeout(ours), Instant::now());
        drop(stream.get_request_counter().start_request());
        assert_eq!(stream.read_u8().await.unwrap_err().kind(), io::ErrorKind::TimedOut);
        assert_eq!(started_at.elapsed(), IDLE_TIMEOUT);
    }
}
