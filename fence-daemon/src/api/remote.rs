//! What only callers on TCP meet: TLS, the read-only token and the listener for metrics.

use super::load_or_create_token;
use crate::config::Config;
use anyhow::{Context, Result, anyhow, ensure};
use fence_cli::client::tls;
use parking_lot::Mutex;
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::{self, PemObject};
use std::net::TcpListener;
use std::sync::Arc;

#[derive(Default)]
pub struct Remote {
    pub read_token: Option<String>,
    pub tls: Tls,
    pub metrics: Option<TcpListener>,
}

/// Clones share the certificate, which a reload replaces.
#[derive(Clone, Default)]
pub struct Tls(Arc<Mutex<Option<Arc<ServerConfig>>>>);

impl Remote {
    /// `token` is the one that may do everything.
    pub fn open(config: &Config, token: &str) -> Result<Self> {
        let read_token = |file| {
            let own = load_or_create_token(file)?;
            ensure!(own != token, "it has the same token as {}", config.token_path().display());
            Ok(own)
        };
        let read_token = config.read_token_file.as_ref().map(read_token).transpose();
        let bind = |address| {
            TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))
        };
        let metrics = config.metrics.listen.map(bind).transpose();
        Ok(Self {
            read_token: read_token.with_context(|| config.places.of("read_token_file"))?,
            metrics: metrics.with_context(|| config.places.of("metrics.listen"))?,
            tls: Tls(Arc::new(Mutex::new(load(config)?))),
        })
    }
}

impl Tls {
    pub(super) fn current(&self) -> Option<Arc<ServerConfig>> {
        self.0.lock().clone()
    }

    /// Reads the files, and gives the step that puts them to use. It turns TLS neither on nor off.
    pub fn renewal(self, config: &Config) -> Result<impl FnOnce() + use<>> {
        let renewed = load(config)?;
        Ok(move || self.0.lock().iter_mut().zip(renewed).for_each(|(old, new)| *old = new))
    }
}

fn load(config: &Config) -> Result<Option<Arc<ServerConfig>>> {
    let Some(files) = &config.tls else { return Ok(None) };
    let place = |key| move || config.places.of(key);
    config.listen.context("there is no `listen` for it to protect").with_context(place("tls"))?;
    let chain = tls::certificates(&files.cert).with_context(place("tls.cert"))?;
    let read_key = || match PrivateKeyDer::from_pem_slice(&tls::read_pem(&files.key)?) {
        Err(pem::Error::NoItemsFound) => {
            Err(anyhow!("{} holds no private key in PEM, or an encrypted one", files.key.display()))
        }
        key => key.with_context(|| format!("cannot read {}", files.key.display())),
    };
    let key = read_key().with_context(place("tls.key"))?;
    let builder = ServerConfig::builder_with_provider(tls::provider())
        .with_safe_default_protocol_versions()?;
    let made =
        builder.with_no_client_auth().with_single_cert(chain, key).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => {
                anyhow!("it is not the key of the first certificate in {}", files.cert.display())
            }
            error => anyhow!("use an RSA, P-256, P-384 or Ed25519 key: {error}"),
        });
    made.map(|made| Some(Arc::new(made))).with_context(place("tls.key"))
}
