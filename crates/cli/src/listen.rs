//! Opens the ports that the servers listen on, and waits for the signal to stop.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use axum::{Router, serve::ListenerExt};
use futures_util::FutureExt;
use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use socket2::{SockRef, TcpKeepalive};
use tls_listener::TlsListener;
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    signal::unix::{SignalKind, signal},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tonic::transport::{Certificate, Identity, ServerTlsConfig};

use crate::{browser_guard, read, timed_listener};

/// How long connections get to close, once their calls have ended.
const CLOSE_TIME: Duration = Duration::from_secs(20);
/// Probes keep a queued call's connection known to a NAT or a network load balancer.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(20);
/// A fleet connects all at once, and a connection that is turned away tries again a second later.
const BACKLOG: u32 = 4096;

/// Who may reach this process's ports, and how.
#[derive(clap::Args, Default)]
#[command(next_help_heading = "Access")]
pub struct Access {
    /// Serve every port over TLS, with this PEM certificate chain
    #[arg(long, env = "QUOTAPOOL_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's PEM key
    #[arg(long, env = "QUOTAPOOL_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Require client certificates signed by this PEM authority
    #[arg(long, env = "QUOTAPOOL_TLS_CLIENT_CA", value_name = "FILE", requires = "tls_cert")]
    tls_client_ca: Option<PathBuf>,
    /// Listen beyond loopback even though callers need no token
    #[arg(long, env = "QUOTAPOOL_ALLOW_UNAUTHENTICATED")]
    allow_unauthenticated: bool,
    /// A public DNS name by which a port that needs no token may be reached
    #[arg(long, env = "QUOTAPOOL_ALLOW_HOST", value_name = "NAME", value_delimiter = ',')]
    allow_host: Vec<String>,
}

impl Access {
    /// Whether listening on `address` is safe only if callers need a token.
    pub fn needs_tokens(&self, address: SocketAddr) -> bool {
        self.is_open_to_others(address) && !self.allow_unauthenticated
    }

    /// Whether other hosts can reach `address` without a client certificate.
    pub fn is_open_to_others(&self, address: SocketAddr) -> bool {
        !address.ip().is_loopback() && self.tls_client_ca.is_none()
    }

    /// `flag` is the option that chose the address, for an error to name.
    pub fn bind(&self, address: SocketAddr, flag: &str, has_tokens: bool) -> Result<TcpListener> {
        self.guard_address(address, flag, has_tokens)?;
        bind(address, flag)
    }

    pub fn guard_address(&self, address: SocketAddr, flag: &str, has_tokens: bool) -> Result<()> {
        ensure!(
            has_tokens || !self.needs_tokens(address),
            "refusing to listen on {address} without authentication; have callers bring tokens \
             (see `quotapool token`), give {flag} a loopback address, or pass --allow-unauthenticated"
        );
        Ok(())
    }

    pub fn grpc_tls(&self) -> Result<Option<ServerTlsConfig>> {
        let Some((cert, key)) = self.tls_cert.as_ref().zip(self.tls_key.as_ref()) else {
            return Ok(None);
        };
        let tls = ServerTlsConfig::new().identity(Identity::from_pem(read(cert)?, read(key)?));
        Ok(Some(match &self.tls_client_ca {
            Some(authority) => tls.client_ca_root(Certificate::from_pem(read(authority)?)),
            None => tls,
        }))
    }

    fn http_tls(&self) -> Result<Option<TlsAcceptor>> {
        let files = self.tls_cert.as_ref().zip(self.tls_key.as_ref());
        let config = files.map(|(cert, key)| tls_config(cert, key, self.tls_client_ca.as_deref()));
        Ok(config.transpose()?.map(|config| Arc::new(config).into()))
    }

    /// Serves until `stop`, and then until connections close, which they soon must once `drained`.
    pub fn serve_http(
        &self,
        what: &str,
        listener: TcpListener,
        router: Router,
        stop: CancellationToken,
        drained: CancellationToken,
    ) -> Result<impl Future<Output = std::io::Result<()>> + use<>> {
        let (address, tls) = (listener.local_addr()?, self.http_tls()?);
        let hosts = (address.ip().is_loopback() || self.allow_unauthenticated)
            .then(|| self.allow_host.clone());
        let router = browser_guard::protect(router, hosts);
        let scheme = if tls.is_some() { "https" } else { "http" };
        tracing::info!("{what} is listening on {scheme}://{address}");
        let stopping = stop.cancelled_owned();
        let serving = match tls {
            Some(tls) => {
                let listener = TlsListener::new(tls, listener).tap_io(|tls| tune(tls.get_ref().0));
                timed_listener::serve(listener, router, stopping).boxed()
            }
            None => timed_listener::serve(listener.tap_io(|socket| tune(socket)), router, stopping)
                .boxed(),
        };
        Ok(async move {
            tokio::select! {
                result = serving => result,
                () = drained.cancelled().then(|()| tokio::time::sleep(CLOSE_TIME)) => Ok(()),
            }
        })
    }
}

pub fn tls_config(cert: &Path, key: &Path, client_ca: Option<&Path>) -> Result<ServerConfig> {
    let certificates = |path: &Path| {
        let all = CertificateDer::pem_slice_iter(&read(path)?).collect::<Result<Vec<_>, _>>();
        let all = all.ok().filter(|all| !all.is_empty());
        all.with_context(|| format!("{} holds no PEM certificate", path.display()))
    };
    #[allow(deprecated, reason = "ring lacks post-quantum ciphers, but needs only a C compiler")]
    let cryptography = Arc::new(rustls::crypto::ring::default_provider());
    let config = ServerConfig::builder_with_provider(cryptography.clone())
        .with_safe_default_protocol_versions()?;
    let config = match client_ca {
        None => config.with_no_client_auth(),
        Some(authority) => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(certificates(authority)?);
            let verifier =
                WebPkiClientVerifier::builder_with_provider(roots.into(), cryptography).build()?;
            config.with_client_cert_verifier(verifier)
        }
    };
    let key = PrivateKeyDer::from_pem_slice(&read(key)?)
        .map_err(|_| anyhow!("{} holds no PEM private key", key.display()))?;
    config
        .with_single_cert(certificates(cert)?, key)
        .context("cannot use --tls-key with --tls-cert")
}

fn tune(socket: &TcpStream) {
    // Nagle's algorithm would hold back a stream's small events.
    socket.set_nodelay(true).ok();
    SockRef::from(socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE_AFTER)).ok();
}

pub fn bind(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen().map_err(|error| {
        anyhow!(
            "cannot listen on {address}: {error}. Stop what uses it, or choose another with {flag}"
        )
    })
}

/// A token that Ctrl-C or SIGTERM cancels.
pub fn termination() -> Result<CancellationToken> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let stop = CancellationToken::new();
    let cancel_on_drop = stop.clone().drop_guard();
    tokio::spawn(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        drop(cancel_on_drop);
    });
    Ok(stop)
}
