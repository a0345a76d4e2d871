//! A model of the traced processes. `dispatch` moves it on by one call at a time.

use super::links::MadeSymlinks;
use super::peers::Network;
use super::record::{Origin, Recorder};
use super::syntax::TracedCall;
use super::syscalls::Syscall;
use super::tasks::{Opened, Tasks};
use crate::offline::output::Output;
use crate::offline::{Gap, Tally};
use fence_policy::Compiled;
use fence_policy::judge::Act;
use fence_policy::syscalls::Role;

pub const CLOSE_ON_EXEC: u64 = 0x8_0000;

pub struct Machine<'a, 'o> {
    pub recorder: Recorder<'a, 'o>,
    pub tasks: Tasks,
    pub links: MadeSymlinks,
    pub network: Network,
    /// The forks that made a child.
    pub forks: Tally,
    /// The child of the fork at hand is running already.
    pub is_child_started: bool,
    /// The calls of different tasks come in the order in which they were made.
    pub is_ordered: bool,
    /// The log shows descriptors being closed, so it probably shows them being copied too.
    pub shows_descriptors: bool,
    /// The log shows plain reads or writes, so a connected socket cannot send unseen.
    pub shows_writes: bool,
    /// The task that last opened a file, if that was for writing.
    pub last_writer: Option<u32>,
}

impl<'a, 'o> Machine<'a, 'o> {
    pub fn new(policy: &'a Compiled, names: &'a [String], output: &'a mut Output<'o>) -> Self {
        Self {
            links: MadeSymlinks::new(output.options.host_links),
            recorder: Recorder::new(policy, names, output),
            tasks: Tasks::new(policy.bound().workdir.as_bytes()),
            network: Network::default(),
            forks: Tally::default(),
            is_child_started: false,
            is_ordered: true,
            shows_descriptors: false,
            shows_writes: false,
            last_writer: None,
        }
    }

    /// Notes the descriptor that the call returned.
    pub fn keep(
        &mut self,
        origin: &Origin,
        call: &TracedCall,
        opened: Option<Opened>,
        closes: bool,
    ) {
        if call.returned_fd().is_some_and(|fd| !origin.task.set(fd.number, opened, closes)) {
            self.recorder.gap(Gap::Overflow, origin.mark);
        }
    }

    /// Records a call that is refused only for some arguments, unless a rule has named it already.
    pub fn dangerous(&mut self, origin: &Origin, syscall: Syscall) {
        if !syscall.is_ruled {
            let name = if syscall.role == Role::Fork { "clone" } else { syscall.name };
            self.recorder.record(origin, Act::Syscall { name });
        }
    }
}
