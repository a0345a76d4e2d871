//! Whom a TLS client of fence's trusts: `fencectl --url`, and the daemon's OTLP export.

use anyhow::{Context, Result, ensure};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

const MAX_FILE_BYTES: u64 = 4 << 20;

#[expect(
    deprecated,
    reason = "ring has no post-quantum algorithms, but the NATS client brings it anyway"
)]
pub fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

pub fn read_pem(file: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    fence_policy::host::open_to_read(file)
        .and_then(|opened| opened.file.take(MAX_FILE_BYTES).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", file.display()))?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

/// At least one.
pub fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let text = read_pem(file)?;
    let parse = || {
        let all: Vec<_> = CertificateDer::pem_slice_iter(&text).collect::<Result<_, _>>()?;
        ensure!(!all.is_empty(), "it holds no certificate in PEM");
        Ok(all)
    };
    let all = parse().with_context(|| format!("cannot use {}", file.display()))?;
    let mut check = RootCertStore::empty();
    check
        .add(all[0].clone())
        .with_context(|| format!("the certificate in {} is damaged", file.display()))?;
    Ok(all)
}

/// It trusts the certificates in `ca_file`, or without one the system's.
pub fn client_config(ca_file: Option<&Path>) -> Result<Arc<ClientConfig>> {
    let trusted =
        ca_file.map_or_else(|| Ok(rustls_native_certs::load_native_certs().certs), certificates)?;
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.clone());
    let usual = WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build();
    let verifier =
        Verifier { usual: usual.context("there is no certificate authority to trust")?, trusted };
    let builder =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(builder
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth()
        .into())
}

/// As the usual one, but a server may show a trusted certificate itself. `openssl req -x509` marks its
/// certificates as authorities, and webpki takes none of those from a server.
#[derive(Debug)]
struct Verifier {
    usual: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.usual.verify_server_cert(shown, intermediates, name, ocsp, now) {
            // Its dates have been checked by then.
            Err(Error::InvalidCertificate(CertificateError::Other(why)))
                if why.to_string() == "CaUsedAsEndEntity" =>
            {
                self.trusted
                    .iter()
                    .find(|it| *it == shown)
                    .ok_or(CertificateError::UnknownIssuer)?;
                rustls::client::verify_server_name(&ParsedCertificate::try_from(shown)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, shown, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, shown, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
