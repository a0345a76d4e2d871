//! Attach rules: each cgroup whose path matches one becomes a session.
//!
//! The programs do the matching as the cgroup is made, and start it from the rule's template, so
//! that its first process is already held. The daemon then gives it an id and labels.

use super::Registry;
use super::container;
use super::policy_cache::InstalledPolicy;
use super::request::{self, Named, User};
use crate::config::AttachRule;
use crate::kernel::rules_of;
use crate::service::Caller;
use anyhow::{Context, Result, ensure};
use fence_common::maps::{AttachMatcher, MAX_ATTACH_RULES, template_key};
use fence_model::{Labels, NewSession};
use fence_policy::{Compiled, Limits};
use regex::Regex;
use std::path::Path;
use std::sync::{Arc, LazyLock};

pub struct Rule {
    pattern: Pattern,
    pub(super) origin: Arc<Origin>,
    pub(super) policy: String,
    pub(super) installed: InstalledPolicy,
    pub(super) digest: String,
    matcher: AttachMatcher,
}

/// A rule as it is written.
pub(super) struct Origin {
    pub rule: AttachRule,
    pub named: Named,
}

impl Rule {
    /// The labels of a session in the cgroup at `path`, if the rule matches it.
    pub(super) fn labels_for(&self, path: &str) -> Option<Labels> {
        let captured = self.pattern.labels(path).filter(|_| !container::is_monitor(path))?;
        let ids = container::labels_in(path.as_ref()).into_iter();
        Some(ids.chain(self.origin.rule.labels.clone()).chain(captured).collect())
    }

    /// How deep a match can lie.
    pub(super) fn depth(&self) -> usize {
        self.pattern.depth.unwrap_or(usize::MAX)
    }
}

/// A cgroup's path from the root, in which `*`, `**` and `{label}` stand for parts.
struct Pattern {
    glob: String,
    regex: Regex,
    /// How deep a match can lie, if that is bounded.
    depth: Option<usize>,
}

impl Pattern {
    fn parse(text: &str) -> Result<Self> {
        static PIECE: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"\*\*|\*|\{[A-Za-z_][A-Za-z0-9_]*\}|[^*{}]+|[{}]").expect("it is valid")
        });
        let text = text.trim_matches('/');
        ensure!(!text.is_empty(), "it is empty");
        let (mut glob, mut regex) = (String::from("/"), String::from("(?s)^/"));
        for piece in PIECE.find_iter(text).map(|piece| piece.as_str()) {
            ensure!(
                !matches!(piece, "{" | "}"),
                "a label is written {{name}}, with letters, digits and `_`"
            );
            let (in_glob, in_regex) =
                match piece.strip_prefix('{').and_then(|it| it.strip_suffix('}')) {
                    Some(label) => ("?*".into(), format!("(?<{label}>[^/]+)")),
                    None if piece == "**" => ("**".into(), ".*".into()),
                    None if piece == "*" => ("*".into(), "[^/]*".into()),
                    None => (fence_policy::escape(piece), regex::escape(piece)),
                };
            glob += &in_glob;
            regex += &in_regex;
        }
        let regex = Regex::new(&(regex + "$")).ok().context("it names a label twice")?;
        Ok(Self { glob, regex, depth: (!text.contains("**")).then(|| text.split('/').count()) })
    }

    fn labels(&self, path: &str) -> Option<Labels> {
        let found = self.regex.captures(path)?;
        let names = self.regex.capture_names().flatten();
        Some(names.map(|name| (name.to_owned(), found[name].to_owned())).collect())
    }
}

impl Registry {
    /// Changes nothing yet, so that a bad config leaves the old rules in force.
    pub fn prepare_rules(&self, rules: &[AttachRule], policy_dir: &Path) -> Result<Vec<Rule>> {
        ensure!(
            rules.len() <= MAX_ATTACH_RULES,
            "there may be {MAX_ATTACH_RULES} attach rules at most"
        );
        let prepare = |rule: &AttachRule| {
            self.prepare_rule(rule, policy_dir).with_context(|| {
                format!("{}: in the attach rule for `{}`", rule.place, rule.cgroup)
            })
        };
        rules.iter().map(prepare).collect()
    }

    fn prepare_rule(&self, rule: &AttachRule, policy_dir: &Path) -> Result<Rule> {
        let root = self.cgroup_root.0.to_string_lossy();
        let pattern = Pattern::parse(rule.cgroup.strip_prefix(&*root).unwrap_or(&rule.cgroup))?;
        request::check_labels(&rule.labels)?;
        let request = NewSession { policy: Some(rule.policy.clone()), ..NewSession::default() };
        let named = request::policy(&request, Caller::ROOT, policy_dir)?;
        let has_no_limits =
            named.policy.limits == Limits::default() && named.policy.temp_limit.is_none();
        ensure!(has_no_limits, "its policy has [limits]; set those where the cgroup is made");
        let own_home = || {
            User::find(None, Caller::ROOT)
                .map_or("/root".into(), |root| root.home.to_string_lossy().into())
        };
        let home = rule.home.clone().unwrap_or_else(own_home);
        let policy = Compiled::new(self.bind_attached(
            &named,
            rule.mode,
            rule.workdir.as_deref(),
            &home,
        )?)?;
        // One lease covers both tables, since the next daemon reserves only the range in the template.
        let (matching, root) = fence_policy::matcher_except(&pattern.glob, &container::MONITORS)?;
        let lease = self.kernel.write_dfa_table(&[policy.dfa_table(), &matching].concat())?;
        let matcher = AttachMatcher { table: lease.start + policy.dfa_table().len() as u32, root };
        let installed = InstalledPolicy { policy: policy.into(), lease };
        let (policy, digest) = (named.name.clone(), named.digest());
        let origin = Arc::new(Origin { rule: rule.clone(), named });
        Ok(Rule { pattern, origin, policy, digest, installed, matcher })
    }

    pub fn set_rules(&self, rules: Vec<Rule>) -> Result<()> {
        for (number, Rule { installed, policy, .. }) in rules.iter().enumerate() {
            self.kernel.put_session(
                template_key(number as u32),
                rules_of(&installed.policy, &installed.lease, 0),
            )?;
            let ids = installed.policy.bound().denies.iter().map(|rule| &*rule.id);
            self.metrics
                .expect_rules(policy, fence_policy::builtin::DEFAULT_RULES.into_iter().chain(ids));
        }
        let matchers: Vec<_> = rules.iter().map(|rule| rule.matcher).collect();
        *self.rules.lock() = rules.into();
        self.kernel.set_attach_rules(&matchers);
        (matchers.len()..MAX_ATTACH_RULES)
            .for_each(|unused| self.kernel.remove_session(template_key(unused as u32)));
        if !matchers.is_empty() {
            self.kernel.wake()?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use fence_common::automaton::{self, KernelAction, MatchResult};

    #[test]
    fn the_kernel_and_the_daemon_match_the_same_paths() {
        let patterns = ["a.slice/agent-{name}.scope", "/jobs/*/{id}", "jobs/**/x[1]"];
        let paths = [
            "/a.slice/agent-7.scope",
            "/a.slice/agent-.scope",
            "/aXslice/agent-7.scope",
            "/a.slice",
            "/a.slice/agent-7.scope/below",
            "/jobs/a/b",
            "/jobs/a/b/x[1]",
            "/jobs/a/b/x1",
            "/tmp",
            "/dev",
        ];
        let mut matches = 0;
        for pattern in patterns.map(|text| Pattern::parse(text).unwrap()) {
            let (cells, root) = fence_policy::matcher(&pattern.glob).unwrap();
            for path in paths {
                let ruling = MatchResult(automaton::value(
                    &*cells,
                    automaton::run(&*cells, root, path.as_bytes()),
                ));
                assert_eq!(
                    ruling.read() == KernelAction::Allow,
                    pattern.labels(path).is_some(),
                    "{path}"
                );
                matches += usize::from(ruling.read() == KernelAction::Allow);
            }
        }
        assert_eq!(matches, 3);
    }

    #[test]
    fn braces_capture_labels() {
        let labels =
            Pattern::parse("{team}/agent-{name}.scope").unwrap().labels("/red/agent-7.scope");
        assert_eq!(
            labels.unwrap(),
            [("name".into(), "7".into()), ("team".into(), "red".into())].into()
        );
        assert!(["", "a/{b", "{a}/{a}"].iter().all(|text| Pattern::parse(text).is_err()));
    }
}
