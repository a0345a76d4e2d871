//! Talking to systemd, where it runs the daemon: readiness and the watchdog.

use sd_notify::NotifyState;

pub fn runs_us() -> bool {
    std::env::var_os("NOTIFY_SOCKET").is_some() && sd_notify::booted().unwrap_or(false)
}

pub fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        log::warn!("cannot notify systemd: {error}");
    }
}

pub fn notify_reloading() {
    let now = NotifyState::monotonic_usec_now().ok();
    notify(&[NotifyState::Reloading].into_iter().chain(now).collect::<Vec<_>>());
}
