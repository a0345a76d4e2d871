//! The hints of a command's refusals, merged.

use fence_model::{Entries, Event, Kind};
use fence_policy::quoted;
use std::collections::BTreeMap;

const MAX_ENTRIES: usize = 10;

#[derive(Default)]
pub struct Hints {
    /// By the policy's key.
    lines: BTreeMap<String, Vec<String>>,
    /// Those with a warning stay as they are, so that none is pasted with the rest unawares.
    warned: Vec<String>,
}

impl Hints {
    pub fn add(&mut self, event: &Event) {
        let details = event.details();
        // No policy lifts a revoke.
        let (Some(hint), None) = (&details.hint, details.revoked) else { return };
        if self.lines.values().flatten().count() + self.warned.len() >= MAX_ENTRIES {
            return;
        } else if details.warning.is_some() {
            return self.warned.extend((!self.warned.contains(hint)).then(|| hint.clone()));
        }
        for (key, list) in hint.lines().filter_map(|line| line.split_once(" = ")) {
            let parsed = format!("list = {list}").parse::<toml::Table>().unwrap_or_default();
            let entries = parsed.get("list").and_then(toml::Value::as_array).into_iter().flatten();
            for entry in entries.filter_map(toml::Value::as_str) {
                let known = self.lines.entry(key.into()).or_default();
                known.extend((!known.iter().any(|it| it == entry)).then(|| entry.into()));
            }
        }
    }

    /// What to tell the user.
    pub fn lines(&self) -> Vec<String> {
        let (mut lines, mut options) = (Vec::new(), Entries::default());
        for (key, entries) in &self.lines {
            let list = Vec::from_iter(entries.iter().map(|entry| quoted(entry))).join(", ");
            lines.push(format!("to allow it, put in a policy: {key} = [{list}]"));
            if let Some(&kind) = Kind::ALL.iter().find(|kind| *key == format!("allow.{kind}")) {
                entries.iter().for_each(|entry| _ = options.add(kind, entry));
            }
        }
        // An entry alone does nothing for an act that a deny rule names.
        if !options.is_empty() && self.lines.keys().all(|key| key.starts_with("allow.")) {
            lines.push(format!("or start with {}", options.options("--allow-")));
        }
        let warned = self.warned.iter().flat_map(|hint| hint.lines());
        lines.extend(warned.map(|line| format!("only if you mean it, put in a policy: {line}")));
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn told(hints: &[&str]) -> Vec<String> {
        let mut merged = Hints::default();
        for hint in hints {
            let mut event = Event::default();
            event.details_mut().hint = Some(hint.to_string());
            event.details_mut().warning = hint.split_once("warning: ").map(|it| it.1.into());
            merged.add(&event);
        }
        merged.lines()
    }

    #[test]
    fn a_revoked_act_gets_no_advice_on_policy() {
        let (mut merged, mut event) = (Hints::default(), Event::default());
        event.details_mut().hint = Some(r#"allow.read = ["~/notes"]"#.into());
        event.details_mut().revoked = Some(1);
        merged.add(&event);
        assert_eq!(merged.lines(), [""; 0]);
    }

    #[test]
    fn like_hints_merge_and_one_with_a_warning_stands_apart() {
        let lines = told(&[
            r#"allow.connect = ["a.test:443"] # the port is a guess"#,
            r#"allow.write = ["$WORKDIR/a = b"]"#,
            r#"allow.connect = ["unix:/run/docker.sock"] # warning: all of it"#,
            r#"allow.connect = ["b.test:80"]"#,
            r#"allow.connect = ["a.test:443"]"#,
        ]);
        let expected = [
            r#"to allow it, put in a policy: allow.connect = ["a.test:443", "b.test:80"]"#,
            r#"to allow it, put in a policy: allow.write = ["$WORKDIR/a = b"]"#,
            "or start with --allow-connect a.test:443 --allow-connect b.test:80 --allow-write '$WORKDIR/a = b'",
            r#"only if you mean it, put in a policy: allow.connect = ["unix:/run/docker.sock"] # warning: all of it"#,
        ];
        assert_eq!(lines, expected);
    }
}
