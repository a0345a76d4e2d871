//! Reading a program's commands and flags from its `-h`, which every build has.

use super::names::Names;
use crate::support::finish;
use regex::Regex;
use std::process::Command;

pub fn names(program: &str, start: &dyn Fn() -> Command) -> Names {
    let (mut names, mut commands) = (Names::new(), vec![Vec::<String>::new()]);
    // As in `-p, --policy <NAME>`.
    let flag = Regex::new(r"^(?:(-\w), )?(--[\w-]+)(?:\.\.\.)?( <)?").unwrap();
    let note = Regex::new(r"\[(env|possible values): ([^\]=]+)").unwrap();
    while let Some(words) = commands.pop() {
        let command = [&[program.to_owned()], &words[..]].concat().join(" ");
        let help = finish(start().args(&words).arg("-h"));
        let mut operands = 0;
        for (heading, entry) in entries(&help.assert_status(0).stdout) {
            let first = entry.split(' ').next().unwrap();
            let name = if heading == "Commands:" {
                if first != "help" {
                    commands.push([&words[..], &[first.to_owned()]].concat());
                }
                continue;
            } else if heading == "Arguments:" {
                operands += 1;
                let name = format!("{command} operand {operands}");
                names.extend(first.starts_with('[').then(|| format!("{name} is optional")));
                names.extend(first.ends_with("...").then(|| format!("{name} repeats")));
                name
            } else if let Some(found) = flag.captures(&entry) {
                let value = if found.get(3).is_some() { " VALUE" } else { "" };
                let name = format!("{command} {}{value}", &found[2]);
                names.extend(found.get(1).map(|short| format!("{name} is {}", short.as_str())));
                name
            } else {
                continue;
            };
            for (_, [kind, values]) in note.captures_iter(&entry).map(|found| found.extract()) {
                let verb = if kind == "env" { "reads" } else { "takes" };
                names.extend(values.split(", ").map(|value| format!("{name} {verb} {value}")));
            }
            names.insert(name);
        }
        names.insert(command);
    }
    names
}

/// Each entry under its heading, on one line.
fn entries(help: &str) -> Vec<(&str, String)> {
    /// A long flag with no short one starts here. Wrapped text starts further in.
    const DEEPEST_ENTRY: usize = 6;
    let (mut heading, mut entries) = ("", Vec::<(&str, String)>::new());
    for line in help.lines().filter(|line| !line.trim().is_empty()) {
        let text = line.trim_start();
        match (line.len() - text.len(), entries.last_mut()) {
            (0, _) => heading = line,
            (..=DEEPEST_ENTRY, _) | (_, None) => entries.push((heading, text.to_owned())),
            (_, Some((_, entry))) => *entry += &format!(" {text}"),
        }
    }
    entries
}
