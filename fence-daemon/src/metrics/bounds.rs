//! Which policies, rules and tags get series of their own, and which count as `other`.

use super::family::{OTHER, Tags};
use fence_model::{Labels, Time};
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::LazyLock;

/// Pairs of policy and rule whose series start at zero.
const MAX_EXPECTED_PAIRS: usize = 128;
const MAX_PAIRS: usize = 384;
/// Rules that are in no such pair, and not fence's own.
const MAX_FURTHER_RULES: usize = 100;
/// Of one label. Sessions that have done nothing of note can take only half of them.
const MAX_VALUES: usize = 200;
const MAX_LABEL_BYTES: usize = 64;
const MAX_TAG_BYTES: usize = 128;

#[derive(Default)]
pub struct Pairs {
    by_policy: FxHashMap<String, FxHashSet<String>>,
    count: usize,
    rules: FxHashSet<String>,
    further_rules: usize,
}

impl Pairs {
    /// True if it is new, and there is room for its series at zero.
    pub fn expect(&mut self, policy: &str, rule: &str) -> bool {
        !self.has(policy, rule) && self.count < MAX_EXPECTED_PAIRS && self.add(policy, rule)
    }

    pub fn has(&self, policy: &str, rule: &str) -> bool {
        self.by_policy.get(policy).is_some_and(|rules| rules.contains(rule))
    }

    fn add(&mut self, policy: &str, rule: &str) -> bool {
        self.count += 1;
        self.rules.insert(rule.to_owned());
        self.by_policy.entry(policy.to_owned()).or_default().insert(rule.to_owned())
    }

    /// The policy gives way first, since alerts go by the rule.
    pub fn fold<'a>(&mut self, policy: &'a str, rule: &'a str) -> (&'a str, &'a str) {
        if self.has(policy, rule) || (self.count < MAX_PAIRS && self.add(policy, rule)) {
            return (policy, rule);
        } else if self.rules.contains(rule) || SHIPPED_RULES.contains(rule) {
            return (OTHER, rule);
        }
        let has_room = self.further_rules < MAX_FURTHER_RULES;
        self.further_rules += usize::from(has_room && self.rules.insert(rule.to_owned()));
        (OTHER, if has_room { rule } else { OTHER })
    }
}

static SHIPPED_RULES: LazyLock<FxHashSet<String>> = LazyLock::new(|| {
    use fence_policy::builtin::*;
    let policies = fence_policy::SHIPPED.iter().filter_map(|it| fence_policy::shipped(it.name));
    let built_in = DEFAULT_RULES.into_iter().chain([PROTECTED, SYSCALLS, FOREIGN_ABI, RAW_SOCKETS]);
    let built_in = built_in.chain(GATEWAY_RULES);
    policies.flat_map(|it| it.denies).map(|rule| rule.id).chain(built_in.map(Into::into)).collect()
});

/// The session labels that the config chooses, and the values that they have had lately.
#[derive(Default)]
pub struct Chosen {
    pub keys: Vec<String>,
    /// For each key: when each value was last used.
    values: Vec<FxHashMap<String, Time>>,
}

impl Chosen {
    pub fn new(keys: Vec<String>) -> Self {
        Self { values: vec![FxHashMap::default(); keys.len()], keys }
    }

    pub fn names(&self) -> Vec<String> {
        self.keys.iter().map(|key| crate::config::metric_label(key)).collect()
    }

    pub fn tags(&self, labels: Option<&Labels>) -> Tags {
        let value =
            |key| labels.and_then(|labels| labels.get(key)).map_or("", |it| cut(it, MAX_TAG_BYTES));
        // `.*` does not match a line break in PromQL.
        self.keys.iter().map(|key| value(key).replace(char::is_control, " ")).collect()
    }

    /// Each label is folded by itself, so that one with many values does not hide the others.
    pub fn fold(&mut self, labels: Option<&Labels>, is_notable: bool, now: Time) -> Tags {
        let (mut tags, room) =
            (self.tags(labels), if is_notable { MAX_VALUES } else { MAX_VALUES / 2 });
        for (tag, known) in tags.iter_mut().zip(&mut self.values).filter(|(tag, _)| !tag.is_empty())
        {
            if known.len() < room || known.contains_key(tag) {
                known.insert(tag.clone(), now);
            } else {
                *tag = OTHER.into();
            }
        }
        tags
    }

    /// Forgets the values that were last used before `time`, and that no live session has.
    pub fn expire<'a>(&mut self, time: Time, live: impl Iterator<Item = &'a Tags> + Clone) {
        for (place, known) in self.values.iter_mut().enumerate() {
            known.retain(|value, used| {
                *used >= time || live.clone().any(|tags| tags[place] == *value)
            });
        }
    }

    pub fn knows(&self, tags: &Tags) -> bool {
        let mut each = tags.iter().zip(&self.values);
        each.all(|(tag, known)| tag.is_empty() || tag == OTHER || known.contains_key(tag))
    }
}

/// A policy file is known by its name alone, since its folder is often a temporary one.
pub fn policy_label(policy: &str) -> &str {
    let name = policy.rsplit('/').next().unwrap_or(policy);
    shortened(name.strip_suffix(".toml").unwrap_or(name))
}

pub fn shortened(label: &str) -> &str {
    cut(label, MAX_LABEL_BYTES)
}

fn cut(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}
