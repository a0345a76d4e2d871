//! Moving a container from the rule that it got while its engine was silent to its own.

use super::Registry;
use super::cgroup::Cgroup;
use super::choice::{Choice, PROVISIONAL, is_provisional};
use super::live::Live;
use super::start::describe;
use super::{followed, sidecars};
use anyhow::{Context, Result};
use fence_model::{End, Session, State};
use std::path::Path;
use std::sync::Arc;

/// Of a link to a cgroup that fence has frozen, for the next daemon to thaw if this one ends.
const FROZEN: &str = "frozen";

impl Registry {
    pub(super) fn select_late(self: &Arc<Self>, live: &Live) -> Result<()> {
        let (rules, session) = (self.rules.lock().clone(), live.snapshot());
        if !is_provisional(&session) || live.agent.is_gone(live.key) {
            return Ok(());
        }
        let terms = |it: &Session| (it.policy_digest.clone(), it.mode, it.workdir.clone());
        let is_its = |choice: &mut Choice| {
            describe(&mut choice.session, choice.installed.policy.bound(), &live.agent.0);
            let home = choice.origin.as_ref().and_then(|origin| origin.rule.home.as_ref());
            terms(&choice.session) == terms(&session)
                && home.is_none_or(|home| *home == session.home)
                && choice.session.labels.iter().all(|(key, it)| session.labels.get(key) == Some(it))
        };
        if self.choose(&rules, &live.agent).as_mut().is_some_and(is_its) {
            self.pipeline.update(live.key, |session| {
                session.warnings.retain(|warning| warning != PROVISIONAL);
                Vec::new()
            });
            return Ok(());
        }
        // Nothing may run between the two sessions, and the end of a frozen one would thaw it.
        let folder = self.site.state_dir.join(followed::FOLDER);
        let link = (!live.agent.is_frozen()).then(|| folder.join(format!("{}.{FROZEN}", live.id)));
        if let Some(link) = &link {
            std::fs::create_dir_all(&folder)
                .and_then(|()| std::os::unix::fs::symlink(&live.agent.0, link))
                .with_context(|| format!("cannot write in {}", folder.display()))?;
        }
        self.pipeline.set_state(live.key, State::Running);
        let trusted_until = sidecars::trusted_until(live);
        let ended = live.agent.set_frozen(true).and_then(|()| self.end(live, End::Stopped));
        if ended.is_ok() {
            self.attach_match(&rules, &live.agent, trusted_until);
        }
        ended.and(link.map_or(Ok(()), |link| self.thaw(&link)))
    }

    /// Once the matching cgroups are sessions.
    pub(crate) fn thaw_left_frozen(&self) {
        let entries = std::fs::read_dir(self.site.state_dir.join(followed::FOLDER));
        let paths = entries.into_iter().flatten().flatten().map(|it| it.path());
        for link in paths.filter(|it| it.extension() == Some(FROZEN.as_ref())) {
            self.thaw(&link).unwrap_or_else(|error| log::error!("{error:#}"));
        }
    }

    fn thaw(&self, link: &Path) -> Result<()> {
        let cgroup = Cgroup(link.read_link()?);
        if let Ok(key) = cgroup.id() {
            let _ = self.survey(key).recv();
            cgroup.set_frozen(false)?;
            self.pipeline.set_state(key, State::Running);
        }
        Ok(std::fs::remove_file(link)?)
    }
}
