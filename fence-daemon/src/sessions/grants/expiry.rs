//! A thread for each session that has a change with an end. The kernel and the supervisor end it by
//! themselves; this records that, and cuts the connections.

use super::pause::Pause;
use super::{Writer, ended, new_step};
use crate::sessions::Registry;
use crate::sessions::live::Live;
use fence_model::{GrantEnd, State};
use fence_sandbox::grant_log;
use std::sync::Arc;
use std::time::Duration;

const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A wait does not count the time that the machine is suspended.
const MAX_WAIT: Duration = Duration::from_secs(10);

impl Registry {
    /// For a session that an earlier daemon has left.
    pub(in crate::sessions) fn resume_grants(self: &Arc<Self>, live: &Arc<Live>) {
        let mut writer = live.grants.writer.lock();
        writer.is_paused = Pause::is_left(live);
        if !writer.is_behind {
            // The log is empty, which the record may know to be wrong.
            self.record_steps(live, &mut writer, None);
        }
        self.keep_time(live, &mut writer);
    }

    pub(super) fn keep_time(self: &Arc<Self>, live: &Arc<Live>, writer: &mut Writer) {
        live.grants.changed.notify_all();
        if writer.has_timer || (!writer.is_behind && !writer.is_paused && next_end(live).is_none())
        {
            return;
        }
        let (registry, own) = (self.clone(), live.clone());
        let thread = std::thread::Builder::new().name("expiry".into());
        match thread.spawn(move || registry.run_timer(&own)) {
            Ok(_) => writer.has_timer = true,
            Err(error) => log::error!("session {}: cannot time its grants: {error}", live.id),
        }
    }

    fn run_timer(self: &Arc<Self>, live: &Arc<Live>) {
        let (grants, mut has_warned) = (&live.grants, false);
        let mut fail = |why: String| {
            if !std::mem::replace(&mut has_warned, true) {
                log::warn!("session {}: cannot keep its grants up to date: {why}", live.id);
            }
            std::thread::sleep(RETRY_PAUSE);
        };
        while let Ok(mut writer) = grants.begin(&live.id) {
            let caught_up = self.catch_up(live, &mut writer);
            if std::mem::take(&mut writer.is_paused) {
                Pause::end_left(live);
                self.pipeline.queue_state(live.key, State::Running);
            }
            if let Err(error) = caught_up {
                drop(writer);
                fail(format!("{error:#}"));
                continue;
            }
            let Some((until, number)) = next_end(live) else {
                writer.has_timer = false;
                return;
            };
            let left = Duration::from_nanos(until.saturating_sub(grant_log::now()));
            let grant = grants.policies.history().grant(number).filter(|_| left.is_zero());
            let Some(grant) = grant else {
                grants.changed.wait_for(&mut writer, left.min(MAX_WAIT));
                continue;
            };
            let step = new_step(String::new(), ended(grant, Some(GrantEnd::Expired)), None);
            if let Err(refusal) = self.take_step(live, writer, step) {
                // It has ended in the kernel, though that cannot be saved.
                let policies = &grants.policies;
                let now = policies.history().generation_at(grant_log::now());
                if let (Ok(old), Ok(new)) = (policies.unended(), policies.of_generation(now)) {
                    self.cut_connections(live, &old, &new);
                }
                fail(format!("{refusal:?}"));
            }
        }
    }
}

/// With the number of its change.
fn next_end(live: &Live) -> Option<(u64, u32)> {
    let history = live.grants.policies.history();
    history.unended().filter_map(|change| Some((change.until?, change.number))).min()
}
