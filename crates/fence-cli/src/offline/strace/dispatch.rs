//! Handing each call of a log to the part of the model that it concerns.

use super::descriptors::close_range;
use super::machine::{CLOSE_ON_EXEC, Machine};
use super::record::Origin;
use super::stitch::{Item, Mark, UNNAMED, What};
use super::syntax::{self, TracedCall, Values};
use super::syscalls::Syscall;
use super::tasks::{Opened, Sharing, Task};
use crate::offline::Gap;
use anyhow::Result;
use fence_policy::judge::Act;
use fence_policy::syscalls::{Form, Role};
use std::rc::Rc;

impl Machine<'_, '_> {
    pub fn take(&mut self, Item { mark, what, text }: Item) {
        match what {
            What::Call(syscall) => {
                if let Some(task) = self.tasks.find(mark.tid).cloned() {
                    self.call(task, mark, syscall, text);
                }
            }
            What::Gap(gap) => self.recorder.gap(gap, mark),
            What::Exited if mark.tid != UNNAMED => {
                self.recorder.exit(mark.tid, mark);
                self.tasks.remove(mark.tid);
            }
            What::Superseded { by: tid } => self.tasks.remove(tid),
            What::ChildEnded { child } if child != UNNAMED => {
                self.recorder.exit(child, mark);
                self.tasks.mark_exiting(child);
            }
            What::ForeignAbi => {
                if let Some(task) = self.tasks.find(mark.tid).cloned() {
                    let origin = Origin { task, mark, op: "foreign-abi", errno: Some(0) };
                    self.recorder.record(&origin, Act::ForeignAbi);
                }
            }
            What::Exited => {
                let pid = self.tasks.find(mark.tid).map(|task| task.process.pid.get());
                pid.into_iter().for_each(|pid| self.recorder.exit(pid, mark));
            }
            What::ChildEnded { .. } | What::Attached => {}
        }
    }

    pub fn finish(mut self) -> Result<()> {
        while self.settle_oldest() {}
        self.recorder.check()
    }

    fn call(&mut self, task: Rc<Task>, mark: Mark, syscall: Syscall, text: &[u8]) {
        if !syscall.is_ruled && self.is_settled_early(&task, mark, syscall, text) {
            return;
        }
        let call = &TracedCall::parse(text);
        let origin = &Origin::new(task, mark, syscall.name, call);
        if syscall.is_ruled {
            self.recorder.record(origin, Act::Syscall { name: syscall.name });
            if self.is_settled_early(&origin.task, mark, syscall, text) {
                return;
            }
        }
        match syscall.role {
            Role::Open(form) => self.open(origin, call, form),
            Role::OpenHow => self.open(origin, call, Form::At),
            Role::Creat => self.create(origin, call),
            Role::Change(form, change, follow) => self.change(origin, call, form, change, follow),
            Role::ChangeByFd => self.change_by_fd(origin, call.fd(0)),
            Role::Rename(form) => self.rename(origin, call, form),
            Role::Link(form) => self.link(origin, call, form),
            Role::Symlink(form) => self.symlink(origin, call, form),
            Role::Chdir | Role::Fchdir | Role::Getcwd => self.move_to(origin, call, syscall.role),
            Role::Exec(form) => self.exec(origin, call, form),
            Role::Fork => self.fork(origin, call, syscall),
            Role::Unshare if call.succeeded() => {
                let flags = syntax::flags(call.args[0], Sharing::FLAGS);
                self.tasks.unshare(mark.tid, Sharing(!flags));
            }
            Role::CloseRange if call.succeeded() => close_range(&origin.task, call),
            Role::Dup => {
                let flags = syntax::flags(call.args[2], &[("O_CLOEXEC", CLOSE_ON_EXEC)]);
                self.duplicate(origin, call, flags != 0);
            }
            Role::Fcntl => self.fcntl(origin, call),
            Role::Ioctl => self.ioctl(origin, call, syscall),
            Role::MakeFd => self.keep(origin, call, Some(Opened::Nameless), false),
            Role::Pipe if call.succeeded() => {
                for fd in
                    Values::within(call.args[0]).into_iter().flatten().filter_map(syntax::number)
                {
                    origin.task.set(fd as i32, Some(Opened::Nameless), false);
                }
            }
            Role::Socket => self.socket(origin, call, syscall),
            Role::Connect => self.connect(origin, call),
            Role::Bind => self.bind(origin, call),
            Role::Listen => self.listen(origin, call),
            Role::GetName => self.learn_name(origin, call),
            Role::GetOption => self.learn_error(origin, call),
            Role::SetOption => self.set_option(origin, call, syscall),
            Role::SendTo => self.send(origin, call, call.args[4], call.args[1]),
            Role::Write => self.send(origin, call, b"", call.args[1]),
            Role::SendMessage => self.send_message(origin, call, call.args[1]),
            Role::SendMessages => self.send_messages(origin, call),
            Role::Receive => self.receive(call),
            Role::Ring if call.errno() == 0 => self.recorder.gap(Gap::IoUring, mark),
            Role::Remap if call.errno() == 0 => self.recorder.gap(Gap::Remapped, mark),
            _ => {}
        }
    }

    /// Deals with the commonest calls by their first argument alone.
    fn is_settled_early(&mut self, task: &Task, mark: Mark, syscall: Syscall, text: &[u8]) -> bool {
        let text = syntax::unnamed(text);
        let (fd, length) = syntax::digits(text, 10);
        let fd =
            if text.starts_with(b"0x") { syntax::number(text).unwrap_or(-1) } else { fd as i64 };
        match syscall.role {
            Role::Close if length > 0 => {
                self.shows_descriptors = true;
                if text[length..].starts_with(b"<anon_inode:[io_uring]") {
                    self.recorder.gap(Gap::IoUring, mark);
                }
                let closed = task.descriptors.borrow_mut().remove(&(fd as i32));
                if let Some(Opened::Socket(socket)) = closed.map(|closed| closed.opened)
                    && Rc::strong_count(&socket) == 1
                {
                    self.settle(&socket);
                }
            }
            Role::Write | Role::Receive => {
                self.shows_writes |= syscall.role == Role::Write || syscall.name == "read";
                let socket = self.socket_at(task, fd as i32);
                return socket.is_none_or(|socket| !self.network.awaits_traffic(&socket));
            }
            Role::Exit => self.tasks.mark_exiting(mark.tid),
            _ => return false,
        }
        true
    }

    fn fork(&mut self, origin: &Origin, call: &TracedCall, syscall: Syscall) {
        let sharing = Sharing::of(call);
        if sharing.has(Sharing::NAMESPACES) && call.errno() != libc::ENOSYS {
            self.dangerous(origin, syscall);
        }
        if let Some(child) = call.child() {
            self.forks.add("", origin.mark.line, 1);
            if !self.is_child_started {
                self.tasks.fork(origin.mark.tid, child, sharing);
            }
        }
    }
}
