//! TLS configuration for the server, for its peers and for `cellblock sessions`.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cellblock_manager::{Error, ErrorKind, Result};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme};
use serde::Deserialize;
use tokio_rustls::TlsAcceptor;

/// The `[http.tls]` table. Each path is a PEM file.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// The server's certificate, followed by its chain.
    certificate: PathBuf,
    key: PathBuf,
    /// If set, every client must present a certificate signed by one of these CAs.
    client_ca: Option<PathBuf>,
    /// The CAs that sign the peers' certificates. Defaults to `client_ca`.
    peer_ca: Option<PathBuf>,
}

impl Tls {
    pub fn acceptor(&self) -> Result<TlsAcceptor> {
        let builder = ServerConfig::builder_with_provider(create_provider())
            .with_safe_default_protocol_versions()
            .map_err(build_config_error)?;
        let builder = match &self.client_ca {
            Some(path) => {
                let verifier = WebPkiClientVerifier::builder_with_provider(
                    load_root_store(path)?.into(),
                    create_provider(),
                );
                builder.with_client_cert_verifier(verifier.build().map_err(build_config_error)?)
            }
            None => builder.with_no_client_auth(),
        };
        let mut config = builder
            .with_single_cert(
                load_certificates(&self.certificate)?,
                self.load_private_key()?,
            )
            .map_err(build_config_error)?;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Arc::new(config).into())
    }

    /// Builds the client configuration for requests to peers. It presents this server's certificate
    /// and trusts only `peer_ca`.
    pub(crate) fn build_peer_config(tls: Option<&Self>, is_https: bool) -> Result<ClientConfig> {
        let builder = ClientConfig::builder_with_provider(create_provider())
            .with_safe_default_protocol_versions()
            .map_err(build_config_error)?;
        if !is_https {
            return Ok(builder
                .with_root_certificates(RootCertStore::empty())
                .with_no_client_auth());
        }
        let trusted =
            tls.and_then(|tls| Some((tls, tls.peer_ca.as_ref().or(tls.client_ca.as_ref())?)));
        let (tls, path) =
            trusted.ok_or_else(|| build_config_error("https peers need peer_ca or client_ca"))?;
        let builder = builder.with_root_certificates(load_root_store(path)?);
        builder
            .with_client_auth_cert(
                load_certificates(&tls.certificate)?,
                tls.load_private_key()?,
            )
            .map_err(build_config_error)
    }

    /// Builds the client configuration for a command on the server's host. It pins `certificate`,
    /// because the listen address is rarely one of the certificate's names.
    pub fn build_pinned_client_config(&self) -> Result<ClientConfig> {
        let chain = load_certificates(&self.certificate)?;
        let builder = ClientConfig::builder_with_provider(create_provider())
            .with_safe_default_protocol_versions()
            .map_err(build_config_error)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(PinnedCertificateVerifier {
                certificate: chain[0].clone(),
                algorithms: create_provider().signature_verification_algorithms,
            }));
        match self.client_ca {
            Some(_) => builder
                .with_client_auth_cert(chain, self.load_private_key()?)
                .map_err(build_config_error),
            None => Ok(builder.with_no_client_auth()),
        }
    }

    fn load_private_key(&self) -> Result<PrivateKeyDer<'static>> {
        PrivateKeyDer::from_pem_file(&self.key).map_err(|error| build_file_error(&self.key, error))
    }
}

/// Accepts only `certificate`, and verifies the handshake signature against it.
#[derive(Debug)]
struct PinnedCertificateVerifier {
    certificate: CertificateDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for PinnedCertificateVerifier {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        _chain: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let message = "its certificate is not the one in http.tls.certificate";
        (*presented == self.certificate)
            .then(ServerCertVerified::assertion)
            .ok_or_else(|| rustls::Error::General(message.into()))
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[allow(deprecated, reason = "ring builds with no C toolchain but cc")]
fn create_provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn load_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let certificates = read.map_err(|error| build_file_error(path, error))?;
    if certificates.is_empty() {
        return Err(build_file_error(path, "it contains no PEM certificate"));
    }
    Ok(certificates)
}

fn load_root_store(path: &Path) -> Result<RootCertStore> {
    let mut store = RootCertStore::empty();
    for certificate in load_certificates(path)? {
        store
            .add(certificate)
            .map_err(|error| build_file_error(path, error))?;
    }
    Ok(store)
}

fn build_file_error(path: &Path, cause: impl Display) -> Error {
    build_config_error(format_args!("{}: {cause}", path.display()))
}

fn build_config_error(cause: impl Display) -> Error {
    ErrorKind::Invalid.with_message(format_args!("http.tls: {cause}"))
}
