//! A daemon that is up: serving, reloading, resting and deciding when to leave.

use super::claim::SocketFile;
use super::options::Options;
use super::systemd;
use crate::api::{self, Activity, Remote, Server};
use crate::config::Config;
use crate::export::{self, Otlp};
use crate::kernel::{Kernel, Logger};
use crate::memory;
use crate::sessions::Registry;
use anyhow::Result;
use sd_notify::NotifyState;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::spawn_blocking;

const CHORE_PAUSE: Duration = Duration::from_secs(2);
const SWEEP_PAUSE: Duration = Duration::from_secs(30);
/// With no session for this long, the programs are detached.
const REST_AFTER: Duration = Duration::from_secs(20);
/// With no session or caller for this long, a daemon that was started on demand leaves.
const LEAVE_AFTER: Duration = Duration::from_secs(10);

pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hangup: Signal,
}

impl Signals {
    /// From now on they wait to be read, rather than end the daemon halfway through its start.
    pub fn catch() -> Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hangup: signal(SignalKind::hangup())?,
        })
    }
}

pub struct Running {
    pub options: Options,
    pub config: Config,
    pub kernel: Arc<Kernel>,
    /// The eBPF programs' own diagnostics.
    pub logger: Logger,
    pub registry: Arc<Registry>,
    pub socket: SocketFile,
    /// The journal's last event before this daemon's first.
    pub first_seq: u64,
    pub(super) remote: Remote,
    pub(super) otlp: Option<Otlp>,
}

impl Running {
    pub async fn serve(mut self, server: Server, signals: Signals) -> Result<()> {
        let (journal, activity) = (server.journal.clone(), server.activity.clone());
        let (stop_exports, stopping) = tokio::sync::watch::channel(());
        let stopped = |mut stopping: tokio::sync::watch::Receiver<()>| async move {
            drop(stopping.changed().await)
        };
        let mut exports = tokio::task::JoinSet::new();
        if let Some(nats) = self.config.nats.clone() {
            exports.spawn(export::run(
                nats,
                journal.clone(),
                server.metrics.clone(),
                stopped(stopping.clone()),
            ));
        }
        if let Some(otlp) = self.otlp.take() {
            exports.spawn(export::run_otlp(
                otlp,
                journal.clone(),
                server.metrics.clone(),
                stopped(stopping),
            ));
        }
        if systemd::runs_us() {
            tokio::spawn(export::journald::log_violations(journal.clone(), self.first_seq));
        }

        systemd::notify(&[NotifyState::Ready]);
        let tls = self.remote.tls.clone();
        let remote = std::mem::replace(&mut self.remote, Remote { tls, ..Remote::default() });
        let served = api::serve_with(
            server,
            remote,
            Some(self.registry.clone()),
            self.until_told_to_stop(signals, &journal, &activity),
        )
        .await;
        systemd::notify(&[NotifyState::Stopping]);
        drop(self.socket);
        let closed = spawn_blocking(move || self.registry.close()).await?;
        drop(stop_exports);
        exports.join_all().await;
        spawn_blocking(move || journal.close()).await?;
        served.and(closed)
    }

    async fn until_told_to_stop(
        &mut self,
        mut signals: Signals,
        journal: &crate::journal::Journal,
        activity: &Activity,
    ) {
        let watchdog = sd_notify::watchdog_enabled();
        let mut chores =
            tokio::time::interval(watchdog.map_or(CHORE_PAUSE, |limit| CHORE_PAUSE.min(limit / 3)));
        let (mut chore, mut last_seq) = (None::<tokio::task::JoinHandle<()>>, 0);
        let (mut was_quiet, mut swept) = (false, Instant::now());
        loop {
            tokio::select! {
                _ = signals.terminate.recv() => return,
                _ = signals.interrupt.recv() => return,
                _ = signals.hangup.recv() => {
                    systemd::notify_reloading();
                    match self.reload().await {
                        Ok(config) => journal.set_retention(config.store),
                        Err(error) => log::error!("keeping the old settings: {error:#}"),
                    }
                    systemd::notify(&[NotifyState::Ready]);
                }
                _ = chores.tick() => self.logger.flush(),
            }
            let is_idle = || self.registry.idle_for().min(activity.idle_for()) >= LEAVE_AFTER;
            if self.options.on_demand && is_idle() && self.socket.withdraw_if(is_idle).await {
                return;
            }
            let is_quiet = std::mem::replace(&mut last_seq, journal.last_seq()) == last_seq;
            let needs_tidying = !std::mem::replace(&mut was_quiet, is_quiet) && is_quiet;
            // One at a time, since a chore may be stuck.
            if chore.as_ref().is_none_or(|last| last.is_finished()) {
                let (kernel, registry) = (self.kernel.clone(), self.registry.clone());
                let sweeps = !is_quiet && swept.elapsed() >= SWEEP_PAUSE;
                swept = if sweeps { Instant::now() } else { swept };
                chore = Some(spawn_blocking(move || {
                    if watchdog.is_some() && registry.is_recording() {
                        systemd::notify(&[NotifyState::Watchdog]);
                    }
                    registry.save_unsaved();
                    registry.sweep_calls();
                    registry.watch_for_removals();
                    registry.notice_thaws();
                    registry.notice_dead_gateways();
                    if let Err(error) = registry.attend_to_waiters() {
                        log::error!("{error:#}");
                    }
                    if sweeps {
                        kernel.sweep_grants();
                    }
                    if registry.idle_for() >= REST_AFTER {
                        kernel.rest();
                    }
                    if needs_tidying {
                        memory::give_back();
                    }
                }));
            }
        }
    }

    async fn reload(&self) -> Result<Config> {
        let (options, registry, tls) =
            (self.options.clone(), self.registry.clone(), self.remote.tls.clone());
        let config = spawn_blocking(move || {
            let config = options.settings()?;
            let renew = tls.renewal(&config)?;
            registry.hide(config.secret_files(options.config_file()));
            let rules = registry.prepare_rules(&config.attach, &config.policy_dir)?;
            registry.set_engines(&config);
            registry.set_rules(rules)?;
            renew();
            registry.set_policy_dir(config.policy_dir.clone());
            registry.attach_matches();
            anyhow::Ok(config)
        })
        .await??;
        let Config { store, attach, policy_dir, containers, container_labels, tls, .. } =
            self.config.clone();
        let tls = config.tls.clone().map(|new| tls.unwrap_or(new));
        if (Config {
            store,
            attach,
            policy_dir,
            containers,
            container_labels,
            tls,
            ..config.clone()
        }) != self.config
        {
            log::warn!(
                "only [store], [[attach]], policy_dir, the keys on containers and the certificate are reloaded; \
                 restart for the other changes"
            );
        }
        log::info!("reloaded the settings");
        Ok(config)
    }
}
