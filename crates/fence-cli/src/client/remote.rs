//! Another machine's daemon.

use super::tls;
use anyhow::{Context, Result, anyhow, ensure};
use http::Uri;
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, TcpStream, ToSocketAddrs};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

const MAX_TOKEN_BYTES: u64 = 4096;

pub trait Stream: Read + Write + Send {}

impl<T: Read + Write + Send> Stream for T {}

pub struct Remote {
    pub url: Uri,
    token: String,
    tls: Option<Arc<ClientConfig>>,
}

/// Without the token.
impl std::fmt::Debug for Remote {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.url.fmt(out)
    }
}

impl Remote {
    pub fn new(url: &str, token_file: Option<&Path>, ca_file: Option<&Path>) -> Result<Self> {
        let url = parse_url(url).context("cannot use --url")?;
        let file =
            token_file.context("--url needs --token-file, with that daemon's token in it")?;
        let token = fence_policy::host::open_to_read(file)
            .map_err(Into::into)
            .and_then(|it| read_token(it.file));
        let token =
            token.with_context(|| format!("cannot use the token file {}", file.display()))?;
        let is_secure = url.scheme_str() == Some("https");
        ensure!(is_secure || ca_file.is_none(), "--ca-file is for an https:// URL");
        Ok(Self { tls: is_secure.then(|| tls::client_config(ca_file)).transpose()?, url, token })
    }

    /// Whether anyone on the way could read the token.
    pub fn is_exposed(&self) -> bool {
        let (host, _) = host_and_port(&self.url);
        self.tls.is_none()
            && host != "localhost"
            && !host.parse().is_ok_and(|it: IpAddr| it.is_loopback())
    }

    /// A request's line and the headers that every one has. A proxy may serve the API below a path.
    pub(super) fn head(&self, method: &str, path: &str) -> String {
        let (base, host) = (
            self.url.path().trim_end_matches('/'),
            self.url.authority().map_or("", |it| it.as_str()),
        );
        format!(
            "{method} {base}{path} HTTP/1.0\r\nhost: {host}\r\nauthorization: Bearer {}\r\n",
            self.token
        )
    }

    /// Each call on the stream fails after `timeout`.
    pub(super) fn connect(&self, timeout: Duration) -> io::Result<Box<dyn Stream>> {
        let (host, port) = host_and_port(&self.url);
        let nowhere = Err(io::Error::new(ErrorKind::NotFound, "its name has no address"));
        let connect = |last: io::Result<_>, address| {
            last.or_else(|_| TcpStream::connect_timeout(&address, timeout))
        };
        let mut stream = (host, port).to_socket_addrs()?.fold(nowhere, connect)?;
        stream.set_read_timeout(Some(timeout))?;
        stream.set_write_timeout(Some(timeout))?;
        stream.set_nodelay(true)?;
        let Some(tls) = self.tls.clone() else { return Ok(Box::new(stream)) };
        let name = host.to_owned().try_into().map_err(io::Error::other)?;
        let mut connection = ClientConnection::new(tls, name).map_err(io::Error::other)?;
        while connection.is_handshaking() {
            connection.complete_io(&mut stream).map_err(explain)?;
        }
        Ok(Box::new(StreamOwned::new(connection, stream)))
    }
}

fn explain(error: io::Error) -> io::Error {
    use rustls::{CertificateError, Error};
    let advice = match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
            "its certificate is from no authority that is trusted; name one with --ca-file, and have its `cert` hold the whole chain"
        }
        Some(Error::InvalidMessage(_)) => "it does not speak TLS; use http://, or give it [tls]",
        _ => return error,
    };
    io::Error::new(error.kind(), advice)
}

/// The error does not repeat the text, which may hold a password.
pub fn parse_url(text: &str) -> Result<Uri> {
    let is_web = |url: &Uri| {
        matches!(url.scheme_str(), Some("http" | "https"))
            && url.host().is_some_and(|it| !it.is_empty())
    };
    let url = text
        .parse()
        .ok()
        .filter(is_web)
        .ok_or_else(|| anyhow!("it is not a URL such as https://HOST:PORT"))?;
    let authority = url.authority().map_or("", |it| it.as_str());
    ensure!(!authority.contains('@'), "the URL cannot hold a user or a password");
    ensure!(
        url.port_u16().is_some() || Some(authority) == url.host(),
        "the URL's port is not a number up to 65535"
    );
    ensure!(url.query().is_none() && !text.contains('#'), "the URL cannot have a `?` or a `#`");
    Ok(url)
}

/// Of a URL from [`parse_url`].
pub fn host_and_port(url: &Uri) -> (&str, u16) {
    let usual = if url.scheme_str() == Some("https") { 443 } else { 80 };
    (url.host().unwrap_or_default().trim_matches(['[', ']']), url.port_u16().unwrap_or(usual))
}

pub fn read_token(file: std::fs::File) -> Result<String> {
    let mut text = String::new();
    file.take(MAX_TOKEN_BYTES + 1).read_to_string(&mut text)?;
    ensure!(text.len() as u64 <= MAX_TOKEN_BYTES, "it is longer than {MAX_TOKEN_BYTES} bytes");
    let token = text.trim_start_matches('\u{feff}').trim();
    ensure!(
        !token.is_empty(),
        "it is empty; write a token in it, or remove it to have the daemon make one"
    );
    ensure!(token.bytes().all(|byte| byte.is_ascii_graphic()), "it must be one word of ASCII");
    Ok(token.to_owned())
}
