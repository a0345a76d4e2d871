//! Compiled policies in the kernel, shared by the sessions that have the same one.

use crate::kernel::{Kernel, Lease};
use anyhow::Result;
use fence_policy::{Bound, Compiled};
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::Arc;

/// Users often start one session after another in the same folder, with the same bound policy.
const MAX_RECENT: usize = 4;
/// Larger ones are not kept, so that the recent ones never crowd out a new one.
const MAX_RECENT_CELLS: u32 = 1 << 17;

#[derive(Clone)]
pub struct InstalledPolicy {
    pub policy: Arc<Compiled>,
    pub lease: Arc<Lease>,
}

#[derive(Default)]
pub struct PolicyCache {
    recent: Mutex<VecDeque<InstalledPolicy>>,
}

impl PolicyCache {
    pub fn get(&self, kernel: &Kernel, bound: Bound) -> Result<InstalledPolicy> {
        if let Some(known) =
            self.recent.lock().iter().find(|installed| *installed.policy.bound() == bound)
        {
            return Ok(known.clone());
        }
        let policy = Arc::new(Compiled::new(bound)?);
        let installed =
            InstalledPolicy { lease: kernel.write_dfa_table(policy.dfa_table())?, policy };
        if installed.lease.length <= MAX_RECENT_CELLS {
            let mut recent = self.recent.lock();
            recent.truncate(MAX_RECENT - 1);
            recent.push_front(installed.clone());
        }
        Ok(installed)
    }
}
