//! Connecting to the brokers, and naming things there.

use crate::config::NatsConfig;
use anyhow::{Context, Result, bail};
use async_nats::ConnectOptions;
use fence_policy::host::open_to_read;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use tokio::sync::Notify;

/// The header that names the daemon which published an event.
pub const HOST_HEADER: &str = "Fence-Host";
const CONNECT_TIME: Duration = Duration::from_secs(5);
/// The client cannot be told not to reconnect. This gives its user time to start over with another.
const RECONNECT_DELAY: Duration = Duration::from_secs(30);

/// The brokers, without credentials.
pub fn shown(config: &NatsConfig) -> String {
    let servers = config.servers().unwrap_or_default();
    let names = servers.iter().map(|server| format!("{}:{}", server.host(), server.port()));
    names.collect::<Vec<_>>().join(",")
}

/// Also gives the signal for [`until_lost`].
pub async fn connect(config: &NatsConfig) -> Result<(async_nats::Client, Arc<Notify>)> {
    config.check()?;
    let servers = config.servers()?;
    let lost = Arc::new(Notify::new());
    let tell = lost.clone();
    let open_given = |path: &Option<PathBuf>| path.as_deref().map(open).transpose();
    let tls_files = [
        open_given(&config.ca_file)?,
        open_given(&config.cert_file)?,
        open_given(&config.key_file)?,
    ];
    // The client takes only paths, and opens them again whenever it reconnects.
    let by_descriptor = |file: &File| PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
    let [ca, cert, key] = tls_files.each_ref().map(|file| file.as_ref().map(by_descriptor));
    let options = ConnectOptions::new().event_callback(move |event| {
        let _open_while_the_client_lives = &tls_files;
        if matches!(event, async_nats::Event::Disconnected) {
            tell.notify_one();
        }
        async {}
    });
    let was_connected = Arc::new(AtomicBool::new(false));
    let is_again = was_connected.clone();
    let delay = move |_| if is_again.load(Relaxed) { RECONNECT_DELAY } else { Duration::ZERO };
    let mut options =
        options.reconnect_delay_callback(delay).name("fence").connection_timeout(CONNECT_TIME);
    if let Some(server) = servers.first() {
        options = match (server.username().map(unescaped), server.password().map(unescaped)) {
            (Some(user), Some(password)) => options.user_and_password(user, password),
            (Some(token), None) => options.token(token),
            _ => options,
        };
    }
    let read = |path: &Path| {
        std::io::read_to_string(open(path)?)
            .with_context(|| format!("cannot read {}", path.display()))
    };
    if let Some(path) = &config.credentials_file {
        options = options
            .credentials(&read(path)?)
            .with_context(|| format!("{} is not a NATS credentials file", path.display()))?;
    }
    if let Some(path) = &config.token_file {
        options = options.token(read(path)?.trim().to_owned());
    }
    if let Some(ca) = ca {
        options = options.add_root_certificates(ca).require_tls(true);
    }
    if let (Some(cert), Some(key)) = (cert, key) {
        options = options.add_client_certificate(cert, key).require_tls(true);
    }
    let client = options.connect(servers).await;
    was_connected.store(true, Relaxed);
    Ok((client.with_context(|| format!("cannot reach NATS at {}", shown(config)))?, lost))
}

fn open(path: &Path) -> Result<File> {
    Ok(open_to_read(path).with_context(|| format!("cannot read {}", path.display()))?.file)
}

/// Answers that were due on a lost connection never come, so it is quicker to start over.
pub async fn until_lost<T>(lost: Arc<Notify>, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        result = work => result,
        () = lost.notified() => bail!("the connection was lost"),
    }
}

fn unescaped(text: &str) -> String {
    percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// Text as one token of a subject, where dots, spaces and wildcards have meanings.
pub fn token(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '-';
    match text {
        "" => "_".into(),
        _ => text.chars().map(|c| if is_plain(c) { c } else { '_' }).collect(),
    }
}
