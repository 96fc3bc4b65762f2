//! Serves HTTP on connections that are closed if a request's head does not arrive in time.

use std::{io, net::SocketAddr};

use axum::{
    Router,
    body::Body,
    extract::Request,
    response::Response,
    serve::{IncomingStream, Listener},
};
use futures_util::TryFutureExt;
use http_body_util::BodyExt;
use quotapool_server::connection::TimedStream;
use tower::Service;

struct TimedListener<L>(L);

impl<L: Listener> Listener for TimedListener<L> {
    type Io = TimedStream<L::Io>;
    type Addr = L::Addr;

    async fn accept(&mut self) -> (Self::Io, Self::Addr) {
        let (stream, address) = self.0.accept().await;
        (TimedStream::with_head_timeout(stream), address)
    }

    fn local_addr(&self) -> io::Result<Self::Addr> {
        self.0.local_addr()
    }
}

pub async fn serve(
    listener: impl Listener<Addr = SocketAddr>,
    router: Router,
    stopping: impl Future<Output = ()> + Send + 'static,
) -> io::Result<()> {
    let router = router.with_state(());
    let make_service = tower::service_fn(move |connection: IncomingStream<TimedListener<_>>| {
        let (counter, router) = (connection.io().get_request_counter(), router.clone());
        std::future::ready(Ok(tower::service_fn(move |request: Request| {
            let active = counter.start_request();
            router.clone().call(request).map_ok(move |response: Response| {
                response.map(|body| Body::new(body.inspect_frame(move |_| _ = &active)))
            })
        })))
    });
    axum::serve(TimedListener(listener), make_service).with_graceful_shutdown(stopping).await
}
