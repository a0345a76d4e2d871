//! Finds the commands in an strace log, which does not number them: each `sh -c` string is one.

use fence_common::command::is_shell;
use fence_model::{Event, Kind, Time};
use rustc_hash::FxHashMap;

/// A log may show no exits. Past this many processes, attribution starts afresh.
const MAX_PROCESSES: usize = 100_000;

#[derive(Default)]
pub struct ShellStrings {
    /// Each pid's parent and command. Another parent shows that the pid was used again.
    of_process: FxHashMap<u32, (u32, u32)>,
    /// When each command last did something.
    last_seen: Vec<Time>,
}

impl ShellStrings {
    /// Gives `event` its command. If it starts one, returns the event that says so.
    pub fn attribute(&mut self, event: &mut Event) -> Option<Event> {
        let own = self.of_process.get(&event.pid).filter(|(parent, _)| *parent == event.ppid);
        let inherited = own.or(self.of_process.get(&event.ppid)).map(|&(_, command)| command);
        let text = shell_string(event).map(str::to_owned);
        if text.is_some() {
            self.last_seen.push(event.time);
        }
        let number = if text.is_some() { self.last_seen.len() as u32 } else { inherited? };
        if self.of_process.len() >= MAX_PROCESSES {
            self.of_process.clear();
        }
        self.of_process.insert(event.pid, (event.ppid, number));
        self.last_seen[number as usize - 1] = event.time;
        event.command = Some(number);
        let mut start = Event { target: text?, ..step("start", number, event.time) };
        start.details_mut().parent = inherited;
        Some(start)
    }

    pub fn note_exit(&mut self, exit: &Event) {
        if let Some((_, number)) = self.of_process.get(&exit.pid) {
            self.last_seen[*number as usize - 1] = exit.time;
        }
    }

    /// Each command is taken to end with its last event or exit.
    pub fn ends(self) -> impl Iterator<Item = Event> {
        self.last_seen.into_iter().zip(1..).map(|(time, number)| step("end", number, time))
    }
}

fn step(op: &'static str, number: u32, time: Time) -> Event {
    Event { kind: Kind::Command, op: op.into(), command: Some(number), time, ..Event::default() }
}

fn shell_string(event: &Event) -> Option<&str> {
    if event.kind != Kind::Exec || event.result != "ok" || !is_shell(event.target.as_bytes()) {
        return None;
    }
    let words = event.details().argv.as_deref()?.get(1..)?;
    let options = words.iter().take_while(|word| word.starts_with('-')).count();
    let takes_string = |option: &String| !option.starts_with("--") && option.contains('c');
    words[..options].iter().any(takes_string).then_some(words.get(options)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_belongs_to_the_nearest_shell_string_above_it() {
        let mut strings = ShellStrings::default();
        let mut exec = |pid, ppid, line: &str| {
            let argv: Vec<_> = line.split(' ').map(String::from).collect();
            let target = format!("/bin/{}", argv[0]);
            let mut event = Event { kind: Kind::Exec, pid, ppid, target, ..Event::default() };
            event.details_mut().argv = Some(argv);
            let text = strings.attribute(&mut event).map(|start| start.target);
            (event.command, text)
        };
        assert_eq!(exec(2, 1, "bash --norc script -c x"), (None, None));
        assert_eq!(exec(3, 2, "bash -lc make"), (Some(1), Some("make".into())));
        assert_eq!(exec(4, 3, "cc -c main.c"), (Some(1), None));
        assert_eq!(exec(5, 4, "sh -c -- ld"), (Some(2), Some("ld".into())));
        assert_eq!(exec(4, 2, "ls"), (None, None));
    }
}
