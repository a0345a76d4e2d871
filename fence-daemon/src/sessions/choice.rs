//! Which attach rule, or which earlier attach by name, a cgroup falls under.

use super::cgroup::Cgroup;
use super::policy_cache::InstalledPolicy;
use super::rules::{Origin, Rule};
use super::tags::{self, Answer};
use super::{Registry, new_session};
use crate::service::Caller;
use fence_model::{Labels, Session};
use std::sync::Arc;
use std::time::Duration;

pub const PROVISIONAL: &str = "no engine has said which container this is, so it is under the first \
    attach rule whose `cgroup` matches, whatever that selects";

pub(super) struct Choice {
    pub session: Session,
    pub installed: InstalledPolicy,
    pub timeout: Option<Duration>,
    pub origin: Option<Arc<Origin>>,
}

impl Choice {
    pub fn of(rule: &Rule, labels: Labels) -> Self {
        let mut session = new_session(Caller::ROOT, None, labels, &rule.policy);
        session.policy_digest.clone_from(&rule.digest);
        Self {
            session,
            installed: rule.installed.clone(),
            timeout: None,
            origin: Some(rule.origin.clone()),
        }
    }
}

pub fn is_provisional(session: &Session) -> bool {
    session.warnings.iter().any(|warning| warning == PROVISIONAL)
}

impl Registry {
    /// Whether its path alone would make a session of it.
    pub(super) fn is_candidate(&self, rules: &[Rule], cgroup: &Cgroup) -> bool {
        let path = self.path_from_root(&cgroup.0);
        self.followed.lock().contains_key(&cgroup.0)
            || rules.iter().any(|rule| rule.labels_for(&path).is_some())
    }

    pub(super) fn choose(self: &Arc<Self>, rules: &[Rule], cgroup: &Cgroup) -> Option<Choice> {
        if let Some(followed) = self.followed.lock().get(&cgroup.0) {
            let Session { name, labels, policy, policy_digest, .. } =
                followed.terms.session.clone();
            let session =
                Session { policy_digest, ..new_session(Caller::ROOT, name, labels, &policy) };
            let (installed, timeout) = (followed.installed.clone(), followed.terms.timeout);
            return Some(Choice { session, installed, timeout, origin: None });
        }
        let (path, answer) = (self.path_from_root(&cgroup.0), self.answer_about(cgroup));
        let engines = match &answer {
            Answer::Found(it) => {
                Some(it.labels.clone().into_iter().chain(tags::identity(it)).collect())
            }
            // One that has come and gone is forgotten, and has run under the first rule.
            Answer::Absent if cgroup.0.exists() => Some(Labels::new()),
            _ => None,
        };
        let is_selected = |(rule, own): &(&Rule, Labels)| {
            let Some(engines) = &engines else { return true };
            let value = |key| own.get(key).or(engines.get(key));
            rule.origin
                .rule
                .select
                .iter()
                .all(|(key, wanted)| value(key).is_some_and(|it| wanted.matches(it)))
        };
        let mut matches = rules.iter().filter_map(|rule| Some((rule, rule.labels_for(&path)?)));
        let (rule, labels) = matches.find(is_selected)?;
        let mut choice = Choice::of(rule, labels);
        match &answer {
            Answer::Found(container) => self.tagger.add(container, &mut choice.session.labels),
            _ if engines.is_none() && !rule.origin.rule.select.is_empty() => {
                choice.session.warnings.push(PROVISIONAL.into())
            }
            _ => {}
        }
        Some(choice)
    }
}
