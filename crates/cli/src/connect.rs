//! How a command reaches the coordinators.

use std::path::PathBuf;

use quotapool_client::{Builder, Certificate, Client, ClientTlsConfig, Identity};

use crate::read;

#[derive(clap::Args)]
#[group(id = "connect")]
pub struct Args {
    /// The coordinators, in the order to try them
    #[arg(long, env = "QUOTAPOOL_COORDINATOR", value_name = "URL[,URL]")]
    #[arg(default_value = "http://127.0.0.1:7411")]
    coordinator: String,
    /// The bearer token to use. Prefer the variable: other users can see a command line
    #[arg(long, env = "QUOTAPOOL_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// The team [default: the token's, or `default`]
    #[arg(long, env = "QUOTAPOOL_TEAM")]
    pub team: Option<String>,
    /// Trust this PEM authority for https coordinators, instead of the system's
    #[arg(long, env = "QUOTAPOOL_COORDINATOR_CA", value_name = "FILE")]
    coordinator_ca: Option<PathBuf>,
    /// Present this PEM certificate to the coordinators
    #[arg(long, env = "QUOTAPOOL_CLIENT_CERT", value_name = "FILE", requires = "client_key")]
    client_cert: Option<PathBuf>,
    /// That certificate's PEM key
    #[arg(long, env = "QUOTAPOOL_CLIENT_KEY", value_name = "FILE", requires = "client_cert")]
    client_key: Option<PathBuf>,
}

impl Args {
    pub fn builder(&self) -> anyhow::Result<Builder> {
        let mut tls = match &self.coordinator_ca {
            Some(path) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(path)?)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let (Some(cert), Some(key)) = (&self.client_cert, &self.client_key) {
            tls = tls.identity(Identity::from_pem(read(cert)?, read(key)?));
        }
        Ok(self.token.iter().fold(Client::builder(&self.coordinator).tls(tls), Builder::token))
    }
}
