//! Certificates for loopback.

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

/// An authority in `ca.pem`, and its certificate for loopback in `cert.pem` and `key.pem`.
pub struct Pki(TempDir);

impl Pki {
    pub fn new() -> Self {
        Self::for_host("127.0.0.1")
    }

    pub fn for_host(host: &str) -> Self {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "test authority");
        let authority =
            CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let cert = CertificateParams::new([host.to_owned()]).unwrap().signed_by(&key, &authority);
        let dir = tempfile::tempdir().unwrap();
        for (name, pem) in
            [("ca", authority.pem()), ("cert", cert.unwrap().pem()), ("key", key.serialize_pem())]
        {
            fs::write(dir.path().join(format!("{name}.pem")), pem).unwrap();
        }
        Self(dir)
    }

    pub fn paths(&self) -> [String; 3] {
        ["ca", "cert", "key"].map(|name| format!("{}/{name}.pem", self.0.path().display()))
    }
}
