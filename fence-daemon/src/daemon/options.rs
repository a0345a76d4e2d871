//! The daemon's command line, and the settings that come of it and the config file.

use crate::config::{Config, NatsConfig};
use anyhow::{Context, Result};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

const SYSTEM_CONFIG: &str = "/etc/fence/fence.toml";

/// Confine AI agents' shells, record what they try, and serve the record.
///
/// A flag overrides the config file. SIGHUP reloads that file; SIGTERM stops the daemon and leaves
/// running agents confined.
#[derive(Clone, clap::Parser)]
#[command(name = "fence-daemon", version, max_term_width = 100)]
pub struct Options {
    /// The config file [default: /etc/fence/fence.toml, unless --socket or --state-dir is given]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where to serve the API [default: /run/fence/fence.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Where to keep the store and the sessions' files [default: /var/lib/fence]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Also serve the API, the metrics and the live page on TCP
    #[arg(long, value_name = "ADDR:PORT")]
    listen: Option<SocketAddr>,
    /// The token for TCP, made if the file is absent [default: `token` in the state folder]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// The name server for allowed host names [default: those of /etc/resolv.conf]
    #[arg(long, value_name = "ADDR:PORT")]
    resolver: Option<SocketAddr>,
    /// Publish events to this NATS JetStream server
    #[arg(long, value_name = "URL")]
    nats: Option<String>,
    /// Log to the state folder once ready, and leave when idle. `fencectl` passes this.
    #[arg(long, hide = true)]
    pub on_demand: bool,
}

impl Options {
    pub fn config_file(&self) -> Option<PathBuf> {
        // A scratch daemon must not take the service's port and attach rules.
        let is_scratch = self.socket.is_some() || self.state_dir.is_some();
        let system = Some(Path::new(SYSTEM_CONFIG)).filter(|file| !is_scratch && file.exists());
        std::path::absolute(self.config.as_deref().or(system)?).ok()
    }

    pub fn settings(&self) -> Result<Config> {
        let mut config = self.config_file().map(Config::load).transpose()?.unwrap_or_default();
        let flags = self.clone();
        config.socket = flags.socket.unwrap_or(config.socket);
        config.state_dir = flags.state_dir.unwrap_or(config.state_dir);
        config.listen = flags.listen.or(config.listen);
        config.token_file = flags.token_file.or(config.token_file);
        config.resolver = flags.resolver.or(config.resolver);
        if let Some(url) = flags.nats {
            config.nats.get_or_insert_with(|| NatsConfig::new("")).url = url;
        }
        config.nats.iter().try_for_each(NatsConfig::check)?;
        let paths = [&mut config.socket, &mut config.state_dir, &mut config.policy_dir];
        for path in
            paths.into_iter().chain(&mut config.token_file).chain(&mut config.read_token_file)
        {
            *path = std::path::absolute(&path)
                .with_context(|| format!("cannot use `{}`", path.display()))?;
        }
        Ok(config)
    }
}
