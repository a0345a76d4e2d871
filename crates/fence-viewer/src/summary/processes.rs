//! Who started whom, as far as the events tell.

use super::budget::{clip, clip_arguments};
use fence_model::{Event, Kind};
use rustc_hash::FxHashMap;
use serde::Serialize;
use std::sync::{Arc, OnceLock};

/// A log may show no exits. Past this many processes, ancestry starts afresh.
const MAX_LIVE: usize = 100_000;
const MAX_CHAIN: usize = 16;

#[derive(Default)]
pub struct Processes {
    live: FxHashMap<u32, Arc<Process>>,
}

/// One program run by one process. It outlives its exit while a descendant or a finding holds it.
pub struct Process {
    pid: u32,
    /// Empty for a parent that has had no event of its own yet, such as a subshell.
    known: OnceLock<Known>,
}

struct Known {
    exe: Arc<str>,
    argv: Option<Vec<String>>,
    parent: Option<Arc<Process>>,
}

/// From the oldest ancestor to the process itself.
#[derive(Serialize)]
pub struct Chain {
    links: Vec<Link>,
    /// There were older ancestors.
    cut: bool,
}

#[derive(Serialize)]
struct Link {
    pid: u32,
    exe: String,
    argv: Option<Vec<String>>,
}

impl Processes {
    /// The process behind `event`.
    pub fn observe(&mut self, event: &Event) -> Option<Arc<Process>> {
        if event.pid == 0 || matches!(event.kind, Kind::Command | Kind::Session | Kind::Lost) {
            return None;
        }
        if self.live.len() >= MAX_LIVE {
            self.live.clear();
        }
        let mut process = self.entry(event.pid);
        let starts_program = event.kind == Kind::Exec && event.result == "ok";
        if starts_program || process.known.get().is_none() {
            let parent = match process.known.get() {
                Some(before) => before.parent.clone(),
                None => {
                    (event.ppid != 0 && event.ppid != event.pid).then(|| self.entry(event.ppid))
                }
            };
            let argv = event.details().argv.as_deref().filter(|_| starts_program);
            let exe = if starts_program { event.target.as_str().into() } else { event.exe.clone() };
            let known = Known { exe, argv: argv.map(clip_arguments), parent };
            if let Err(known) = process.known.set(known) {
                process = Arc::new(Process { pid: event.pid, known: known.into() });
                self.live.insert(event.pid, process.clone());
            }
        }
        if event.kind == Kind::Exit {
            self.live.remove(&event.pid);
        }
        Some(process)
    }

    fn entry(&mut self, pid: u32) -> Arc<Process> {
        let unknown = || Arc::new(Process { pid, known: OnceLock::new() });
        self.live.entry(pid).or_insert_with(unknown).clone()
    }
}

impl Process {
    pub fn chain(&self) -> Chain {
        let ancestors =
            std::iter::successors(Some(self), |process| process.known.get()?.parent.as_deref());
        let mut links: Vec<_> = ancestors.map_while(Self::link).take(MAX_CHAIN + 1).collect();
        let cut = links.len() > MAX_CHAIN;
        links.truncate(MAX_CHAIN);
        links.reverse();
        Chain { links, cut }
    }

    fn link(&self) -> Option<Link> {
        let known = self.known.get()?;
        Some(Link { pid: self.pid, exe: clip(&known.exe), argv: known.argv.clone() })
    }
}

impl Drop for Process {
    /// A loop, since an agent can make a line of descent longer than the stack is deep.
    fn drop(&mut self) {
        let mut next = self.known.take().and_then(|known| known.parent);
        while let Some(mut parent) = next.and_then(Arc::into_inner) {
            next = parent.known.take().and_then(|known| known.parent);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn event(kind: Kind, pid: u32, ppid: u32, exe: &str) -> Event {
        Event { kind, pid, ppid, exe: exe.into(), target: exe.into(), ..Event::default() }
    }

    fn programs(process: &Process) -> Vec<String> {
        process.chain().links.into_iter().map(|link| link.exe).collect()
    }

    #[test]
    fn a_silent_subshell_joins_the_chain_once_it_exits() {
        let mut processes = Processes::default();
        processes.observe(&event(Kind::Exec, 2, 1, "/bin/sh"));
        let cat = processes.observe(&event(Kind::Exec, 4, 3, "/bin/cat")).unwrap();
        processes.observe(&event(Kind::Exit, 3, 2, "/bin/sh"));
        assert_eq!(programs(&cat), ["/bin/sh", "/bin/sh", "/bin/cat"]);
    }

    #[test]
    fn a_reused_pid_does_not_rewrite_an_earlier_chain() {
        let mut processes = Processes::default();
        processes.observe(&event(Kind::Exec, 2, 1, "/bin/make"));
        let cat = processes.observe(&event(Kind::Exec, 3, 2, "/bin/cat")).unwrap();
        processes.observe(&event(Kind::Exit, 2, 1, "/bin/make"));
        processes.observe(&event(Kind::Exec, 2, 1, "/bin/other"));
        assert_eq!(programs(&cat), ["/bin/make", "/bin/cat"]);
    }

    #[test]
    fn a_very_long_line_of_descent_is_cut_and_freed() {
        let mut processes = Processes::default();
        let forks = (2..90_000).map(|pid| processes.observe(&event(Kind::Read, pid, pid - 1, "x")));
        let youngest = forks.fold(None, |_, process| process).unwrap();
        drop(processes);
        assert!(youngest.chain().cut);
        assert_eq!(programs(&youngest).len(), MAX_CHAIN);
    }
}
