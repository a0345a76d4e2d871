//! A set of fields that an event must have.

use super::Folders;
use anyhow::{Context, Result, bail, ensure};
use fence_model::{Event, Kind, Outcome, Verdict};
use globset::{GlobBuilder, GlobSet};
use serde_json::Value;
use toml::Table;

const GLOBS: &[&str] = &["target", "from", "exe", "host", "cwd", "home"];
const TEXTS: &[&str] = &["op", "result", "rule", "reason", "hint", "warning", "session", "time"];
const NUMBERS: &[&str] = &[
    "count", "status", "command", "call", "parent", "pid", "ppid", "seq", "v", "granted", "revoked",
];
const FLAGS: &[&str] = &["truncated", "unresolved", "escaped", "own"];
const OTHERS: &[&str] = &["kind", "verdict", "outcome", "argv", "labels"];

enum Wanted {
    Equal(Value),
    Flag(bool),
    Labels(Value),
    Glob { literal: String, globs: GlobSet },
}

pub struct Matcher {
    /// As it was written.
    pub text: String,
    fields: Vec<(String, Wanted)>,
}

impl Matcher {
    /// A field or word that no event can have is an error: under `never` it would always pass.
    pub fn new(fields: &Table, folders: &Folders) -> Result<Self> {
        let text = toml::Value::Table(fields.clone()).to_string();
        let field = |(key, value): (&String, _)| Ok((key.clone(), wanted(key, value, folders)?));
        let fields = fields.iter().map(field).collect::<Result<_>>();
        Ok(Self { fields: fields.with_context(|| format!("in {text}"))?, text })
    }

    /// `event` is an [`Event`] as JSON.
    pub fn matches(&self, event: &Value) -> bool {
        self.fields.iter().all(|(key, wanted)| wanted.matches(&event[key]))
    }

    /// Whether it is about the same thing as the event, if not a match.
    pub fn is_near(&self, event: &Value) -> bool {
        let subjects = self.fields.iter().filter(|(key, _)| key == "target" || key == "rule");
        subjects.into_iter().any(|(key, wanted)| wanted.matches(&event[key]))
    }

    pub fn fields_of(event: &Event) -> Value {
        serde_json::to_value(event).unwrap_or_default()
    }
}

impl Wanted {
    fn matches(&self, actual: &Value) -> bool {
        match self {
            Self::Equal(value) => value == actual,
            Self::Flag(flag) => actual.as_bool().unwrap_or(false) == *flag,
            Self::Labels(labels) => {
                labels.as_object().into_iter().flatten().all(|(key, value)| actual[key] == *value)
            }
            Self::Glob { literal, globs } => {
                actual.as_str().is_some_and(|text| text == literal || globs.is_match(text))
            }
        }
    }
}

fn wanted(key: &str, value: &toml::Value, folders: &Folders) -> Result<Wanted> {
    let value = serde_json::to_value(value)?;
    let text = || value.as_str().with_context(|| format!("`{key}` takes a string"));
    match key {
        "kind" => check_word(key, text()?, Kind::ALL)?,
        "verdict" => check_word(key, text()?, Verdict::ALL)?,
        "outcome" => check_word(key, text()?, Outcome::ALL)?,
        "argv" => {
            let is_list = value.as_array().is_some_and(|list| list.iter().all(Value::is_string));
            ensure!(is_list, "`argv` takes a list of strings");
        }
        "labels" => {
            ensure!(value.is_object(), "`labels` takes a table");
            return Ok(Wanted::Labels(value));
        }
        _ if GLOBS.contains(&key) => return glob(text()?, folders),
        _ if TEXTS.contains(&key) => drop(text()?),
        _ if NUMBERS.contains(&key) => ensure!(value.is_i64(), "`{key}` takes a whole number"),
        _ if FLAGS.contains(&key) => {
            return value
                .as_bool()
                .map(Wanted::Flag)
                .with_context(|| format!("`{key}` takes true or false"));
        }
        _ => {
            let known = [GLOBS, TEXTS, NUMBERS, FLAGS, OTHERS].concat();
            bail!("events have no field `{key}`{}", fence_policy::suggestion(key, known))
        }
    }
    Ok(Wanted::Equal(value))
}

fn check_word(key: &str, word: &str, known: &[impl ToString]) -> Result<()> {
    let known: Vec<_> = known.iter().map(ToString::to_string).collect();
    ensure!(known.iter().any(|known| known == word), "`{key}` is one of {}", known.join(", "));
    Ok(())
}

/// As in a policy, `*` stays within a name and a path stands for all below it too. A pattern that
/// is not anchored like a path, such as `*.env`, has no folders to stay within.
fn glob(text: &str, folders: &Folders) -> Result<Wanted> {
    let (scheme, path) = text.strip_prefix("unix:").map_or(("", text), |path| ("unix:", path));
    let (folder, rest) = folders.split(path);
    let is_path = !folder.is_empty() || rest.starts_with('/') || rest.starts_with("**/");
    let pattern = match rest.strip_prefix('[').and_then(|address| address.split_once("]:")) {
        Some((address, port)) => format!(r"\[{address}\]:{port}"),
        None => format!("{scheme}{}{rest}", globset::escape(folder)),
    };
    let below =
        is_path.then(|| format!("{}/**", pattern.trim_end_matches("/**").trim_end_matches('/')));
    let mut globs = GlobSet::builder();
    for pattern in below.iter().chain([&pattern]) {
        globs.add(GlobBuilder::new(pattern).literal_separator(is_path).build()?);
    }
    Ok(Wanted::Glob { literal: [scheme, folder, rest].concat(), globs: globs.build()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn targets_match_as_a_policy_would_have_them() {
        for (pattern, target, expected) in [
            ("~/.ssh", "/home/.ssh/id", true),
            ("~/.ssh", "/home/.ssh_old", false),
            ("$WORKDIR/*.c", "/work/a.c", true),
            ("$WORKDIR/*.c", "/work/src/a.c", false),
            ("**/.env", "/work/src/.env", true),
            ("*.env", "/work/src/.env", true),
            ("127.0.0.1:*", "127.0.0.1:80", true),
            ("[::1]:*", "[::1]:80", true),
            ("unix:~/*.sock", "unix:/home/a.sock", true),
        ] {
            let wanted = glob(pattern, &Folders::example()).unwrap();
            assert_eq!(wanted.matches(&target.into()), expected, "{pattern} on {target}");
        }
    }
}
