//! Whether the daemon can take on more work, for `/readyz` and the metrics.

use super::Registry;
use fence_model::State;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

const NEARLY_FULL: f64 = 0.9;
/// Anyone may ask, and counting the tables takes a while.
const KEPT_FOR: Duration = Duration::from_secs(1);

/// The last count, and what it found.
pub type TableCheck = Option<(Instant, Vec<String>)>;

impl Registry {
    /// Sets the metrics too.
    pub(super) fn troubles(&self) -> Vec<String> {
        // One that has ended stays in the table until it is cleaned up.
        let active = self.all().into_iter().filter(|it| it.session.lock().state != State::Ended);
        self.metrics.set_sessions_active(active.count());
        if self.is_stopping.load(SeqCst) {
            return vec!["the daemon is stopping".into()];
        }
        let is_stuck = self.pipeline.is_stuck();
        self.metrics.pipeline_healthy.set((!is_stuck).into());
        let stuck = is_stuck.then(|| "the pipeline is stuck, so events are not recorded".into());
        let mut check = self.table_check.lock();
        check.take_if(|(at, _)| at.elapsed() >= KEPT_FOR);
        let (_, tables) = check.get_or_insert_with(|| (Instant::now(), self.check_tables()));
        stuck.into_iter().chain(tables.clone()).collect()
    }

    fn check_tables(&self) -> Vec<String> {
        let fills = match self.kernel.table_fills() {
            Ok(fills) => fills,
            Err(error) => return vec![format!("{error:#}")],
        };
        fills.iter().for_each(|&(table, fill)| self.metrics.set_table_fill(table, fill));
        let full = fills.into_iter().filter(|&(_, fill)| fill >= NEARLY_FULL);
        full.map(|(table, fill)| {
            format!("the kernel's table of {table} is {:.0}% full", 100.0 * fill)
        })
        .collect()
    }
}
