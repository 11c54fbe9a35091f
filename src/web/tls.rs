//! The certificate for HTTPS: the admin's, or one that the server signs itself. Browsers do not take the cluster's own.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Context;
use rcgen::{CertificateParams, DnType, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::Settings;
use crate::model::ids::Digest;
use crate::net::folder::write_durably;
use crate::net::identity::provider;

/// With the fingerprint of a certificate that is the server's own.
pub fn load(settings: &Settings) -> anyhow::Result<(ServerConfig, Option<String>)> {
    let own = || (settings.folder.0.join("http.pem"), settings.folder.0.join("http.key"));
    let ((certificate, key), is_own) = (settings.pem_files.clone().unwrap_or_else(own), settings.pem_files.is_none());
    if is_own && !certificate.exists() {
        sign(&settings.names, &certificate, &key).context("cannot make a certificate for HTTPS")?;
    }
    let chain = CertificateDer::pem_file_iter(&certificate).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let chain = chain.with_context(|| format!("cannot read {}", certificate.display()))?;
    let fingerprint = chain.first().filter(|_| is_own).map(|first| Digest::of(first).hex());
    let secret = PrivateKeyDer::from_pem_file(&key).with_context(|| format!("cannot read {}", key.display()))?;
    let builder = ServerConfig::builder_with_provider(provider()).with_protocol_versions(&[&rustls::version::TLS13])?;
    let config = builder.with_no_client_auth().with_single_cert(chain, secret);
    Ok((config.with_context(|| format!("cannot use {} with {}", certificate.display(), key.display()))?, fingerprint))
}

/// The key first, so that a certificate always has one.
fn sign(names: &[String], certificate: &Path, key: &Path) -> anyhow::Result<()> {
    let (mut params, pair) = (CertificateParams::new(names)?, KeyPair::generate()?);
    params.distinguished_name.push(DnType::CommonName, format!("dunlin on {}", names[0]));
    write_durably(key, pair.serialize_pem().as_bytes())?;
    write_durably(certificate, params.self_signed(&pair)?.pem().as_bytes())?;
    Ok(std::fs::set_permissions(certificate, PermissionsExt::from_mode(0o644))?)
}
