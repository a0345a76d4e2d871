//! Reading strace logs.
//!
//! Lines are stitched into calls, calls wait until their process's parent is known, and a model
//! of the traced processes turns them into acts for the judge.

mod address;
mod descriptors;
mod dispatch;
mod dns;
mod exec;
mod files;
mod line;
mod lineage;
mod links;
mod machine;
mod network;
mod peers;
mod record;
mod requests;
mod socket;
mod split;
mod stitch;
mod syntax;
mod syscalls;
mod tasks;

pub use split::read_split;

use super::Gap;
use super::input::Lines;
use super::output::Output;
use anyhow::{Result, ensure};
use fence_policy::Compiled;
use line::{Line, Pid};
use lineage::Lineage;
use machine::Machine;
use stitch::{Item, Stitcher, UNNAMED};
use syscalls::SyscallNames;

/// A file with no call in this much of it is no log.
const MAX_BYTES_BEFORE_CALL: usize = 16 << 20;

pub fn read_whole(mut lines: Lines, output: &mut Output) -> Result<()> {
    let (policy, table) = prepare(output)?;
    let names = [lines.name().to_owned()];
    let mut lineage = Lineage::new(Machine::new(&policy, &names, output));
    let mut stitcher = Stitcher::new(&table, UNNAMED, 0, 0);
    let mut without_call = 0;
    while without_call < MAX_BYTES_BEFORE_CALL && lines.advance()? {
        feed(&lines, &mut stitcher, &mut |item| lineage.take(item));
        lineage.machine.recorder.check()?;
        if stitcher.style.calls == 0 {
            without_call += lines.text().len() + 1;
        }
    }
    ensure!(stitcher.style.calls > 0, not_a_log(&names[0]));
    let strays = stitcher.finish(&mut |item| lineage.take(item));
    let mut machine = lineage.finish();
    machine.recorder.note_end(&lines, &strays);
    if !stitcher.style.has_pids {
        let forks = std::mem::take(&mut machine.forks);
        machine.recorder.gaps().add_tally(Gap::Unfollowed, &names[0], &forks);
    }
    machine.finish()
}

/// Whether the line is strace's, and has no pid in front.
pub fn names_no_process(text: &[u8]) -> bool {
    Line::parse(text).is_some_and(|line| line.pid == Pid::Absent)
}

pub fn is_straces(text: &[u8]) -> bool {
    Line::parse(text).is_some() || line::without_notice(text).is_some()
}

fn prepare(output: &mut Output) -> Result<(Compiled, SyscallNames)> {
    let policy = match output.options.host_links {
        true => output.compile((None, None), None, &fence_policy::host::HostSymlinks)?,
        false => output.compile((None, None), None, &links::UsualSymlinks)?,
    };
    let ruled = || policy.bound().denies.iter().flat_map(|rule| &rule.syscalls);
    let table = SyscallNames::new(|name| ruled().any(|ruled| ruled == name));
    Ok((policy, table))
}

fn feed(lines: &Lines, stitcher: &mut Stitcher, out: &mut impl FnMut(Item)) {
    match lines.has_ending() {
        true => stitcher.feed(lines.number(), lines.text(), out),
        false => stitcher.feed_last(lines.number(), lines.text(), out),
    }
}

fn not_a_log(name: &str) -> String {
    format!("{name} is not an strace log or a fence recording: it shows no system call")
}
