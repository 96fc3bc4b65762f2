//! Connections: plain or TLS, with HTTP/1.1 and HTTP/2 on either.

use std::io;
use std::sync::Arc;

use axum::Router;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use rustls::ServerConfig;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

pub struct Transport {
    pub tls: Option<ServerConfig>,
    /// The most HTTP/2 streams that a connection may have at once.
    pub max_streams: u32,
}

impl Default for Transport {
    fn default() -> Self {
        Self { tls: None, max_streams: 100 }
    }
}

impl Transport {
    pub(super) async fn serve(self, listener: TcpListener, router: Router) -> io::Result<()> {
        let tls = self.tls.map(|mut tls| {
            tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
            TlsAcceptor::from(Arc::new(tls))
        });
        let mut http = auto::Builder::new(TokioExecutor::new());
        http.http2().max_concurrent_streams(self.max_streams);
        loop {
            let (socket, _) = listener.accept().await?;
            // Nagle's delay on a stream's small events would be a large part of a shortened window.
            socket.set_nodelay(true).ok();
            let (tls, http, service) =
                (tls.clone(), http.clone(), TowerToHyperService::new(router.clone()));
            tokio::spawn(async move {
                match tls {
                    Some(tls) => {
                        http.serve_connection(TokioIo::new(tls.accept(socket).await?), service)
                            .await
                    }
                    None => http.serve_connection(TokioIo::new(socket), service).await,
                }
            });
        }
    }
}
