//! Starting programs.

use super::files::Operand;
use super::machine::Machine;
use super::record::Origin;
use super::syntax::{self, Extent, TracedCall, Values};
use super::tasks::{Opened, Sharing};
use crate::offline::Gap;
use fence_policy::judge::Act;
use fence_policy::syscalls::Form;

/// An argument list, as far as strace printed it.
#[derive(Default)]
struct Arguments {
    /// Each one that is cut ends in `...`, as in the log.
    shown: Vec<Vec<u8>>,
    /// The places of those.
    cut: Vec<usize>,
}

impl Arguments {
    const MARK: &[u8] = b"...";

    fn parse(list: &[u8]) -> Self {
        let mut arguments = Self::default();
        match Values::within(list) {
            Some(values) => values.for_each(|value| arguments.push(value)),
            None if list == b"NULL" => {}
            None => arguments.push(list),
        }
        arguments
    }

    fn push(&mut self, value: &[u8]) {
        let mut argument = Vec::new();
        let extent = syntax::string(value, &mut argument);
        if extent.is_none() && self.shown.is_empty() {
            // What is left out is more than the program's name.
            self.shown.push(Vec::new());
        }
        if extent != Some(Extent::Whole) {
            argument.extend_from_slice(Self::MARK);
            self.cut.push(self.shown.len());
        }
        self.shown.push(argument);
    }

    /// What is known of the cut ones, without the program's name.
    fn starts(&self) -> Vec<&[u8]> {
        let cut = self.cut.iter().filter(|&&at| at > 0).map(|&at| &self.shown[at]);
        cut.map(|shown| &shown[..shown.len() - Self::MARK.len()]).collect()
    }
}

impl Machine<'_, '_> {
    pub fn exec(&mut self, origin: &Origin, call: &TracedCall, form: Form) {
        let operand = Operand::at(call, 0, form);
        let opened = operand.base.and_then(|fd| origin.task.opened(fd.number));
        let is_nameless = operand.is_descriptor() && matches!(opened, Some(Opened::Nameless));
        let program = match is_nameless {
            true => Some(b"/memfd:".to_vec()),
            false => self.locate(origin, operand, true),
        };
        let invoked = program
            .as_ref()
            .filter(|_| !is_nameless)
            .and_then(|_| self.locate(origin, operand, false));
        if call.errno() == 0 {
            let exe = self.recorder.ruled(program.as_deref().unwrap_or_default());
            origin.task.process.exe.replace(exe.into());
            self.tasks.unshare(origin.mark.tid, Sharing(libc::CLONE_FS as u64));
            if let Some(task) = self.tasks.find(origin.mark.tid) {
                task.descriptors.borrow_mut().retain(|_, descriptor| !descriptor.closes_on_exec);
            }
        }
        let Some(program) = program.as_deref() else { return };
        let invoked = invoked.as_deref().unwrap_or(program);
        let arguments = Arguments::parse(call.args[form.width()]);
        let act = Act::Exec { program, invoked, argv: &arguments.shown, finding: None };
        let judgement = self.recorder.judge(origin, act);
        let is_cut = !arguments.cut.is_empty();
        let is_violation =
            self.recorder.record_as(origin, act, judgement, |e| e.truncated = is_cut);
        if is_cut
            && !is_violation
            && call.errno() == 0
            && self.may_be_denied([program, invoked], &arguments)
        {
            self.recorder.gap(Gap::CutArguments, origin.mark);
        }
    }

    /// Whether a rule that does not name the command as it is shown could name the whole of it.
    fn may_be_denied(&self, names: [&[u8]; 2], arguments: &Arguments) -> bool {
        let (shown, starts) = (arguments.shown.get(1..).unwrap_or_default(), arguments.starts());
        let patterns = || self.recorder.policy.bound().denies.iter().flat_map(|rule| &rule.exec);
        names.into_iter().map(|name| self.recorder.ruled(name)).any(|name| {
            patterns().any(|p| p.may_match(&name, shown, &starts) && !p.matches(&name, shown))
        })
    }
}
