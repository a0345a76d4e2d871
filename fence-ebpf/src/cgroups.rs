//! Attach rules: a cgroup that matches one is a session before any process can be in it.

use crate::kernel::{self, Cgroup};
use crate::maps::{self, SESSIONS};
use crate::overflows;
use crate::records::{Priority, Small};
use crate::scratch::{MAX_STRING, Scratch};
use crate::session::{self, PolicyTable, Session};
use crate::verifier::{below, repeat};
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use fence_common::attached::{PATH_HASH_START, followed_key, hash_path_byte};
use fence_common::automaton::{KernelAction, MatchResult};
use fence_common::maps::{FullTable, MAX_ATTACH_RULES, template_key};
use fence_common::record::Subject;

const NO_RULE: u32 = u32::MAX;

#[btf_tracepoint(function = "cgroup_mkdir")]
pub fn fence_mkdir(context: BtfTracePointContext) -> u32 {
    let _ = on_mkdir(Cgroup(context.arg(0)), context.arg(1));
    0
}

#[inline(always)]
fn on_mkdir(cgroup: Cgroup, path: u64) -> Option<()> {
    let control = maps::control().filter(|_| !crate::sidecar::is_daemon())?;
    let key = cgroup.id().filter(|_| session::my_turn())?;
    let Some(mut scratch) = Scratch::claim() else {
        // The daemon looks at a cgroup that has a count, and attaches it if it matches.
        overflows::count(key, FullTable::Sessions);
        return None;
    };
    let scratch = &mut *scratch;
    scratch.begin(key, 0, Subject::ADOPTED);
    scratch.length += kernel::copy_string(scratch.at(scratch.length), MAX_STRING, path)?;
    scratch.header.detail = NO_RULE;
    repeat(control.attach_rule_count, |rule| {
        let matcher = control.attach_rules[below::<MAX_ATTACH_RULES>(rule)];
        if MatchResult(scratch.match_part(PolicyTable(matcher.table), matcher.root)).read()
            == KernelAction::Allow
        {
            scratch.header.detail = rule;
        }
        scratch.header.detail == NO_RULE
    });
    scratch.end_part::<0>();
    let followed = followed_key(scratch.hash_of_first_part());
    let is_followed = SESSIONS.get(&followed).is_some();
    let template = if is_followed { followed } else { template_key(scratch.header.detail) };
    let is_held = SESSIONS.put(&key, SESSIONS.get(&template)?);
    if !is_held {
        overflows::count(key, FullTable::Sessions);
    }
    // If the ring is full too, the daemon finds the cgroup by its counts.
    scratch.send(&mut Session::by_key(if is_held { key } else { template })?, Priority::Now);
    None
}

impl Scratch {
    #[inline(always)]
    fn hash_of_first_part(&mut self) -> u64 {
        self.arguments[0] = PATH_HASH_START;
        repeat(self.header.parts[0], |index| {
            let byte = self.byte(u32::from(self.header.body) + index);
            self.arguments[0] = hash_path_byte(self.arguments[0], byte);
            true
        });
        self.arguments[0]
    }
}

#[btf_tracepoint(function = "cgroup_rmdir")]
pub fn fence_rmdir(context: BtfTracePointContext) -> u32 {
    if let Some(mut session) = Cgroup(context.arg(0)).id().and_then(Session::by_key)
        && session::my_turn()
    {
        Small::send(&mut session, 0, Subject::REMOVED, Priority::Now, |_| {});
    }
    0
}
