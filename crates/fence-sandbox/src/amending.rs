//! Keeping a session's mounts in step with its grants.

use crate::confine::Confinement;
use crate::grant_log::{self, GrantLog, LEAD};
use crate::spec::Spec;
use anyhow::{Context, Result};
use fence_model::Reach;
use fence_policy::{Amendment, Bound, History, Step};
use std::io;
use std::time::{Duration, Instant};

pub struct Amending {
    log: Option<GrantLog>,
    history: History,
    /// The policy that the session started with, once that has changed.
    base: Option<Bound>,
    /// The numbers of the changes that the mounts were last made for.
    applied: Vec<u32>,
    next_end: Option<u64>,
}

fn end_of(change: &Amendment) -> Option<u64> {
    change.until.map(|until| if change.revokes { until + LEAD } else { until.saturating_sub(LEAD) })
}

impl Amending {
    pub fn open(spec: &Spec) -> io::Result<Self> {
        let log = GrantLog::open(&spec.folder, false)?;
        Ok(Self {
            log,
            history: History::default(),
            base: None,
            applied: Vec::new(),
            next_end: None,
        })
    }

    pub fn next_look(&self) -> Option<Instant> {
        let left = self.next_end?.saturating_sub(grant_log::now());
        Instant::now().checked_add(Duration::from_nanos(left))
    }

    pub fn is_due(&self) -> bool {
        self.next_end.is_some_and(|end| end <= grant_log::now())
    }

    /// Applies what the log has, and `pending`, which it may never have. `None` if nothing has changed.
    pub fn follow(
        &mut self,
        pending: Option<Step>,
        spec: &mut Spec,
        confinement: &mut Confinement,
    ) -> Result<Option<Reach>> {
        let read = self.log.as_mut().map(|log| log.read_into(&mut self.history)).transpose();
        let is_pending = pending.is_some();
        if read.context("cannot read the session's grants")? != Some(true)
            && !is_pending
            && !self.is_due()
        {
            return Ok(None);
        }
        self.history.extend(pending);
        let now = grant_log::now();
        let holds = |it: &&std::sync::Arc<Amendment>| {
            it.patterns.has_files() && end_of(it).is_none_or(|end| end > now)
        };
        let wanted: Vec<_> = self.history.unended().filter(holds).cloned().collect();
        self.next_end = wanted.iter().filter_map(|it| end_of(it)).min();
        if is_pending {
            self.history.pop();
            // The next call makes the mounts what the log says by then.
            self.next_end = Some(0);
        }
        let numbers = Vec::from_iter(wanted.iter().map(|it| it.number));
        if std::mem::replace(&mut self.applied, numbers) == self.applied {
            return Ok(None);
        }
        let base = self.base.get_or_insert_with(|| spec.bound.clone());
        spec.bound = base.amended(wanted.iter().map(|it| &**it));
        confinement.amend(spec, base, is_pending).map(Some)
    }
}
