//! The server's TLS identity: a CA made at first start, and a certificate under it.

use std::io;
use std::path::Path;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, PKCS_ED25519, date_time_ymd};
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::kx_group::X25519;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, TlsStream};

use super::folder::read_or_create;
use crate::messages::wire::hello::Secret;

/// Every server has this name. What tells them apart is the CA that a token pins, so addresses can change freely.
const SERVER_NAME: &str = "server.dunlin.invalid";
/// Offered through ALPN by a server that calls another, whose handshake must not wait for a leader.
pub const PEER: &[u8] = b"dunlin-peer";

/// Keys and certificates are in DER.
#[derive(Serialize, Deserialize)]
pub struct Identity {
    pub authority: Vec<u8>,
    authority_key: Vec<u8>,
    certificate: Vec<u8>,
    key: Vec<u8>,
    /// The credential in the folder's own token.
    pub owner_secret: Secret,
}

impl Identity {
    pub fn load_or_create(path: &Path) -> io::Result<Self> {
        read_or_create(path, || Self::generate().map_err(io::Error::other))
    }

    fn generate() -> Result<Self, rcgen::Error> {
        let params = |name: &str, alternative_names| {
            let mut params = CertificateParams::new(alternative_names)?;
            params.distinguished_name.push(DnType::CommonName, name);
            // The certificate is valid for centuries, so that neither a node's wrong clock nor a cluster's age locks
            // anyone out.
            (params.not_before, params.not_after) = (date_time_ymd(1970, 1, 1), date_time_ymd(2200, 1, 1));
            Ok((params, KeyPair::generate_for(&PKCS_ED25519)?))
        };
        let (mut authority, authority_key) = params("dunlin CA", vec![])?;
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        let (server, key) = params("dunlin", vec![SERVER_NAME.to_owned()])?;
        Ok(Self {
            authority: authority.self_signed(&authority_key)?.der().to_vec(),
            certificate: server.signed_by(&key, &Issuer::from_params(&authority, &authority_key))?.der().to_vec(),
            authority_key: authority_key.serialize_der(),
            key: key.serialize_der(),
            owner_secret: Secret::generate(),
        })
    }

    pub fn for_serving(&self) -> Result<Arc<ServerConfig>, rustls::Error> {
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_no_client_auth()
            .with_single_cert(
                vec![self.certificate.clone().into()],
                PrivatePkcs8KeyDer::from(self.key.clone()).into(),
            )?;
        // No peer keeps a ticket to resume with.
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config))
    }
}

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but unlike aws-lc it builds in seconds")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Does the client's half of the TLS handshake, trusting this CA and no other.
pub async fn secure(socket: TcpStream, authority: &[u8], is_peer: bool) -> io::Result<TlsStream<TcpStream>> {
    let config = || {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from(authority))?;
        // A server that is offered P-384 at all chooses it, and that takes ten times the CPU of X25519 on both ends.
        let only_x25519 = CryptoProvider { kx_groups: vec![X25519], ..(*provider()).clone() };
        let builder = ClientConfig::builder_with_provider(Arc::new(only_x25519));
        Ok(builder
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(roots)
            .with_no_client_auth())
    };
    let mut config = config().map_err(|error: rustls::Error| io::Error::new(io::ErrorKind::InvalidData, error))?;
    config.alpn_protocols.extend(is_peer.then(|| PEER.to_vec()));
    let name = ServerName::try_from(SERVER_NAME).map_err(io::Error::other)?;
    Ok(TlsConnector::from(Arc::new(config)).connect(name, socket).await?.into())
}

#[cfg(test)]
mod tests {
    use rustls::{HandshakeKind, NamedGroup};
    use tokio::net::TcpListener;
    use tokio_rustls::TlsAcceptor;

    use super::*;

    #[tokio::test]
    async fn a_handshake_uses_x25519_and_needs_no_second_hello() {
        let (identity, listener) = (Identity::generate().unwrap(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let socket = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let accepting = TlsAcceptor::from(identity.for_serving().unwrap()).accept(listener.accept().await.unwrap().0);
        let (_, client) = tokio::try_join!(accepting, secure(socket, &identity.authority, false)).unwrap();
        let (_, state) = client.get_ref();
        assert_eq!(state.negotiated_key_exchange_group().map(|group| group.name()), Some(NamedGroup::X25519));
        assert_eq!(state.handshake_kind(), Some(HandshakeKind::Full));
    }
}
