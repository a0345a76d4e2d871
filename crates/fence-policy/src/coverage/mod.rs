//! How well each rule holds in one session. A rule is as weak as its weakest forbidden act.
//!
//! The tripwire kills for opens, unix connects, renames and links. Every other change to a file, and
//! a datagram, is only recorded unless a mount or Landlock refuses it.

mod attached;
mod confined;
mod names;
mod predicted;

pub use attached::{Attached, assess_attached, without_resolver};
pub use confined::{Ground, IN_SCRATCH, Mask, Spot, Walls, assess, assess_with_lsm};
pub(crate) use names::reachable_by_address;
pub use predicted::{FileKind, coverage};

use super::bound::{Bound, BoundRule};
use super::builtin::{self, DEFAULT_CONNECT, DEFAULT_READ, DEFAULT_RULES, DEFAULT_WRITE};
use super::syscalls::on_this_processor;
use fence_model::Coverage::{self, Detected, Prevented};
use fence_model::{Caveat, Mode};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The coverage of every deny rule and `default-*` rule, and what that cannot say.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Assessment {
    pub coverage: BTreeMap<String, Coverage>,
    pub caveats: Vec<Caveat>,
}

impl Assessment {
    /// Makes `rule` no stronger than `held`.
    pub fn limit(&mut self, rule: &str, held: Coverage) {
        let stated = self.coverage.entry(rule.to_owned()).or_insert(held);
        *stated = held.max(*stated);
    }

    /// As [`Self::limit`], with a caveat.
    pub fn qualify(&mut self, rule: &str, held: Coverage, text: impl Into<String>) {
        self.limit(rule, held);
        let caveat = Caveat { rule: rule.to_owned(), text: text.into() };
        if !self.caveats.contains(&caveat) {
            self.caveats.push(caveat);
        }
    }

    /// Takes every weakness of `later`. Nothing is raised, since an act may have passed meanwhile.
    pub fn lower_to(&mut self, later: &Self) {
        later.coverage.iter().for_each(|(rule, &held)| self.limit(rule, held));
        later.caveats.iter().for_each(|it| self.qualify(&it.rule, Prevented, &it.text));
    }

    /// The words and caveats that `earlier` does not have.
    pub fn since(mut self, earlier: &Self) -> Self {
        self.coverage.retain(|rule, held| earlier.coverage.get(rule) != Some(held));
        self.caveats.retain(|caveat| !earlier.caveats.contains(caveat));
        self
    }

    /// What the mode and each rule's action allow at best.
    fn at_best(bound: &Bound) -> Self {
        let best = |stops| if stops { Prevented } else { Detected };
        let defaults = DEFAULT_RULES.into_iter().chain(bound.fallbacks.iter().map(|it| &*it.id));
        let defaults = defaults.map(|id| (id.to_owned(), best(bound.mode != Mode::Audit)));
        let denies = bound.denies.iter().map(|it| (it.id.to_string(), best(it.stops(bound.mode))));
        let caveats = bound.denies.iter().filter_map(absent_syscalls).collect();
        let mut all = Self { coverage: defaults.chain(denies).collect(), caveats };
        all.note_gateway(bound);
        all
    }

    fn note_gateway(&mut self, bound: &Bound) {
        const FRONTED: &str = "A server that another allowed name shares may take a request for this \
            host on a connection for that name, which fence does not open.";
        let best = if bound.mode == Mode::Audit { Detected } else { Prevented };
        if !bound.gated_hosts().is_empty() {
            self.limit(builtin::AMBIGUOUS_REQUEST, Prevented);
            self.qualify(builtin::DEFAULT_HTTP, best, FRONTED);
        }
        if bound.secrets.iter().any(|secret| !secret.allow_others) {
            self.limit(builtin::OTHER_CREDENTIALS, best);
        }
    }

    fn note_gaps_of_lsm(&mut self) {
        const GAPS: &str = "Under any rule on files, two changes are only recorded: making a btrfs \
            subvolume with a denied name in an allowed folder, and changing the times or extended \
            attributes of a file that another mount shows under an allowed name.";
        const UNMOUNTED: &str = "Acts on a mount that the host has detached have no whole path. They \
            are not refused, and make the run inconclusive.";
        const SOCKETS: &str = "A unix socket is judged by the path at which its listener sees it, \
            which may be a container's.";
        self.qualify(DEFAULT_WRITE, Prevented, GAPS);
        self.qualify(DEFAULT_WRITE, Prevented, UNMOUNTED);
        self.qualify(DEFAULT_CONNECT, Prevented, SOCKETS);
    }

    /// An `unless_allowed` rule holds as the `default-*` rules do that it stands in for.
    fn limit_fallbacks(&mut self, bound: &Bound) {
        for rule in &bound.fallbacks {
            let parts = [
                (DEFAULT_READ, !rule.read.is_empty()),
                (DEFAULT_WRITE, has_paths(rule)),
                (DEFAULT_CONNECT, has_sockets(rule)),
            ];
            for (default, _) in parts.into_iter().filter(|&(_, applies)| applies) {
                self.limit(&rule.id, self.coverage[default]);
            }
        }
    }
}

/// What the rules on host names lack, which is the same in every kind of session.
pub fn assess_names(bound: &Bound) -> Assessment {
    let mut all = Assessment::default();
    bound.denies.iter().for_each(|rule| names::assess(bound, rule, &mut all));
    all
}

/// Whether some forbidden change to a file is only recorded.
pub fn has_unheld_files(bound: &Bound, coverage: &BTreeMap<String, Coverage>) -> bool {
    let is_unheld = |id: &str| coverage.get(id) == Some(&Detected);
    is_unheld(DEFAULT_WRITE) || bound.denies.iter().any(|it| has_paths(it) && is_unheld(&it.id))
}

/// arm64 has no `open`, `chmod` or `unlink`, and its programs do the same with other calls.
fn absent_syscalls(rule: &BoundRule) -> Option<Caveat> {
    let absent = rule.syscalls.iter().filter(|name| on_this_processor(name).is_none());
    let absent: Vec<_> = absent.map(|name| format!("`{name}`")).collect();
    (!absent.is_empty() && &*rule.id != builtin::SYSCALLS).then(|| Caveat {
        rule: rule.id.to_string(),
        text: format!(
            "This processor has no syscall {}. Programs do the same with another call here, which \
             is refused only if the rule names that too.",
            absent.join(" or ")
        ),
    })
}

pub(crate) fn has_paths(rule: &BoundRule) -> bool {
    !rule.read.is_empty() || !rule.write.is_empty()
}

pub(crate) fn has_sockets(rule: &BoundRule) -> bool {
    !rule.unix.is_empty() || !rule.abstract_names.is_empty()
}
