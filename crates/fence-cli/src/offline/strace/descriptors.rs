//! The calls that copy descriptors, close them or change their flags.

use super::machine::Machine;
use super::record::Origin;
use super::syntax::{self, Names, TracedCall};
use super::tasks::Task;

impl Machine<'_, '_> {
    pub fn duplicate(&mut self, origin: &Origin, call: &TracedCall, closes_on_exec: bool) {
        let opened = call.fd(0).and_then(|fd| origin.task.opened(fd.number));
        self.keep(origin, call, opened, closes_on_exec);
    }

    pub fn fcntl(&mut self, origin: &Origin, call: &TracedCall) {
        const COMMANDS: &Names = &[("F_DUPFD", 0), ("F_SETFD", 2), ("F_DUPFD_CLOEXEC", 1030)];
        match syntax::constant(call.args[1], COMMANDS) {
            Some(2) => {
                let closes = syntax::flags(call.args[2], &[("FD_CLOEXEC", 1)]) & 1 != 0;
                set_close_on_exec(&origin.task, call, closes);
            }
            Some(command @ (0 | 1030)) => self.duplicate(origin, call, command != 0),
            _ => {}
        }
    }
}

pub fn set_close_on_exec(task: &Task, call: &TracedCall, closes: bool) {
    let mut descriptors = task.descriptors.borrow_mut();
    if let Some(descriptor) = call.fd(0).and_then(|fd| descriptors.get_mut(&fd.number)) {
        descriptor.closes_on_exec = closes;
    }
}

pub fn close_range(task: &Task, call: &TracedCall) {
    // The last is often `~0U`, which is no number.
    let bound = |index: usize| syntax::number(call.args[index]).map_or(u32::MAX, |n| n as u32);
    let range = bound(0)..=bound(1);
    let on_exec = syntax::flags(call.args[2], &[("CLOSE_RANGE_CLOEXEC", 4)]) & 4 != 0;
    task.descriptors.borrow_mut().retain(|&fd, descriptor| {
        let is_within = range.contains(&(fd as u32));
        descriptor.closes_on_exec |= is_within;
        on_exec || !is_within
    });
}
