//! The files of `strace -ff`, one for each process or thread, read as one log.
//!
//! A child's file is opened where its parent forks. With times in the lines, the open files are
//! merged by time. Without, the child is read to its end before its parent goes on.

use super::line::{Body, Line};
use super::machine::Machine;
use super::stitch::{Item, Stitcher, What};
use super::syntax::TracedCall;
use super::syscalls::{Syscall, SyscallNames};
use super::tasks::Sharing;
use crate::offline::input::Lines;
use crate::offline::output::Output;
use crate::offline::{Gap, Progress};
use anyhow::{Result, ensure};
use fence_policy::syscalls::Role;
use rustc_hash::FxHashSet;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

struct Reader<'t> {
    tid: u32,
    lines: Lines,
    stitcher: Stitcher<'t>,
}

struct Merge<'t> {
    table: &'t SyscallNames,
    progress: Arc<Progress>,
    /// Each with its place among the log's files.
    unopened: BTreeMap<u32, (usize, &'t PathBuf)>,
    /// Each at a line that has not been taken, by that line's time and then youngest first.
    open: BTreeMap<(i64, Reverse<usize>), Reader<'t>>,
    calls: u64,
}

pub fn read_split(files: &BTreeMap<u32, PathBuf>, output: &mut Output) -> Result<()> {
    // Every thread that runs at one time has its file open. If this fails, the opening will say so.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    let (policy, table) = super::prepare(output)?;
    let names: Vec<String> = files.values().map(|path| path.to_string_lossy().into()).collect();
    let children = children(files)?;
    let mut merge = Merge {
        table: &table,
        progress: output.options.progress.clone(),
        unopened: files
            .iter()
            .enumerate()
            .map(|(index, (&tid, path))| (tid, (index, path)))
            .collect(),
        open: BTreeMap::new(),
        calls: 0,
    };
    let mut machine = Machine::new(&policy, &names, output);
    let (first, others): (Vec<u32>, Vec<u32>) =
        files.keys().partition(|tid| !children.contains(tid));
    for tid in first.into_iter().chain(others) {
        if merge.unopened.contains_key(&tid) {
            machine.tasks.adopt(tid);
            merge.start(tid, 0, &mut machine)?;
            merge.run(&mut machine)?;
        }
    }
    ensure!(merge.calls > 0, super::not_a_log(&names[0]));
    machine.finish()
}

/// The processes that some file names as its child. Pids wrap, so the lowest need not be the first.
fn children(files: &BTreeMap<u32, PathBuf>) -> Result<FxHashSet<u32>> {
    let mut children = FxHashSet::default();
    for path in files.values() {
        let mut lines = Lines::open(path, &Arc::default())?;
        while lines.advance()? {
            let child = match Line::parse(lines.text()).map(|line| line.body) {
                Some(Body::Call { name: b"clone" | b"clone3" | b"fork" | b"vfork", rest }) => {
                    TracedCall::parse(rest).child()
                }
                Some(Body::ChildEnded { child }) => Some(child),
                _ => None,
            };
            children.extend(child.filter(|child| files.contains_key(child)));
        }
    }
    Ok(children)
}

impl Merge<'_> {
    fn start(&mut self, tid: u32, since: i64, machine: &mut Machine) -> Result<()> {
        let Some((index, path)) = self.unopened.remove(&tid) else { return Ok(()) };
        let mut lines = Lines::open(path, &self.progress)?;
        if !lines.advance()? {
            machine.tasks.remove(tid);
            return Ok(());
        }
        let stitcher = Stitcher::new(self.table, tid, index, since);
        let time = stitcher.time_of(lines.text());
        machine.is_ordered &= time.is_some();
        let age = Reverse(usize::MAX - self.unopened.len());
        self.open.insert((time.unwrap_or(0), age), Reader { tid, lines, stitcher });
        Ok(())
    }

    fn run(&mut self, machine: &mut Machine) -> Result<()> {
        while let Some((mut place, mut reader)) = self.open.pop_first() {
            loop {
                let mut born = Vec::new();
                let out = &mut |item: Item| born.extend(self.take(item, machine));
                super::feed(&reader.lines, &mut reader.stitcher, out);
                machine.recorder.check()?;
                for (child, time) in born {
                    self.start(child, time, machine)?;
                }
                if !reader.lines.advance()? {
                    let strays = reader.stitcher.finish(&mut |item| machine.take(item));
                    machine.recorder.note_end(&reader.lines, &strays);
                    machine.tasks.remove(reader.tid);
                    self.calls += reader.stitcher.style.calls;
                    break;
                }
                if machine.is_ordered {
                    place.0 = reader.stitcher.time_of(reader.lines.text()).unwrap_or(place.0);
                }
                if self.open.first_key_value().is_some_and(|(first, _)| *first < place) {
                    self.open.insert(place, reader);
                    break;
                }
            }
        }
        Ok(())
    }

    /// Returns the child whose file is to be opened, and the time of its start.
    fn take(&self, item: Item, machine: &mut Machine) -> Option<(u32, i64)> {
        let Item { mark, what, text } = item;
        let child = match what {
            What::Call(Syscall { role: Role::Fork, .. }) => TracedCall::parse(text).child(),
            // Where forks are not traced, this is the first that is heard of a child.
            What::ChildEnded { child } if self.unopened.contains_key(&child) => {
                machine.tasks.fork(mark.tid, child, Sharing::default());
                return Some((child, mark.time));
            }
            // A task lasts as long as its file: with coarse times, its end can seem to come early.
            What::ChildEnded { .. } | What::Exited | What::Superseded { .. } => return None,
            What::Call(Syscall { role: Role::Exit, is_ruled: false, .. }) => return None,
            _ => None,
        };
        machine.take(item);
        let child = child?;
        if !self.unopened.contains_key(&child) {
            machine.recorder.gap(Gap::Unfollowed, mark);
        }
        Some((child, mark.time))
    }
}
