//! Where judged events go, and the counts that are kept of them.

use super::{Before, Judged, Options, Summary};

use anyhow::{Context as _, Result};
use fence_model::Event;
use fence_policy::{Compiled, Symlinks};
use std::collections::BTreeMap;
use std::path::PathBuf;

pub struct Output<'a> {
    pub options: &'a Options<'a>,
    each: &'a mut dyn FnMut(Judged) -> Result<()>,
    pub summary: Summary,
}

impl<'a> Output<'a> {
    pub fn new(options: &'a Options, each: &'a mut dyn FnMut(Judged) -> Result<()>) -> Self {
        Self { options, each, summary: Summary::default() }
    }

    /// Binds the policy to the folders that were asked for, or else to a recording's own.
    pub fn compile(
        &mut self,
        (workdir, home): (Option<&str>, Option<&str>),
        variables: Option<BTreeMap<String, String>>,
        links: &impl Symlinks,
    ) -> Result<Compiled> {
        let text = |path: PathBuf| path.to_string_lossy().into_owned();
        let workdir = match self.options.workdir.as_deref().or(workdir) {
            Some(workdir) => workdir.to_owned(),
            None => text(std::env::current_dir().context("no current folder; give --workdir")?),
        };
        let home = match self.options.home.as_deref().or(home) {
            Some(home) => home.to_owned(),
            None => text(std::env::home_dir().context("no home folder; give --home")?),
        };
        let mut context = self.options.policy.context(&workdir, &home, None);
        context.variables = variables.unwrap_or_else(fence_policy::host::own_variables);
        let bound = self.options.policy.bind(&context, links)?;
        self.summary.workdir.clone_from(&bound.workdir);
        self.summary.home.clone_from(&bound.home);
        Compiled::new(bound)
    }

    pub fn emit(&mut self, event: Event, before: Option<Before>, policy: &Compiled) -> Result<()> {
        let was_violation = before.as_ref().is_some_and(Before::is_violation);
        let add = |total: &mut u64, applies: bool| {
            *total = total.saturating_add(if applies { event.count } else { 0 });
        };
        add(&mut self.summary.violations, event.is_violation());
        if before.is_some() {
            let changes = self.summary.changes.get_or_insert_default();
            add(&mut changes.new, event.is_violation() && !was_violation);
            add(&mut changes.lifted, was_violation && !event.is_violation());
        }
        let is_wanted = self.options.grants && event.details().grant.is_some();
        if self.options.all || is_wanted || event.is_violation() || was_violation {
            (self.each)(Judged { event, before, policy })?;
        }
        Ok(())
    }
}
