//! Reading one policy file. Every error names the file and the line.

use super::builtin;
use super::language::{Action, Allow, Limits, Rule, Secret, Syntax, suggestion};
use anyhow::{Error, Result, anyhow, ensure};
use fence_model::Mode;
use fence_model::{size, text};
use std::fmt::Display;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// A rule's id, and the entries to lift from it.
type Exceptions = (Spanned<String>, Vec<Spanned<String>>);

pub const VERSION: u64 = 1;
const TOP_KEYS: &[&str] = &[
    "version",
    "extends",
    "drop",
    "except",
    "mode",
    "hide_accounts",
    "sudo",
    "quiet_retries",
    "allow",
    "deny",
    "secret",
    "limits",
];
const RULE_SETTINGS: &[&str] =
    &["id", "reason", "action", "always", "unless_allowed", "quiet_probes"];
const MAX_ID_BYTES: usize = 64;
const MAX_QUOTED_CHARS: usize = 120;

type Value<'a> = Spanned<DeValue<'a>>;

/// What one file says, or several once they are merged.
#[derive(Default)]
pub struct Layer {
    pub extends: Vec<Spanned<String>>,
    pub drop: Vec<Spanned<String>>,
    /// Further exceptions to rules, by their ids.
    pub except: Vec<(Spanned<String>, Vec<Spanned<String>>)>,
    pub mode: Option<Mode>,
    pub hide_accounts: Option<bool>,
    pub sudo: Option<bool>,
    pub quiet_retries: Option<bool>,
    pub limits: Limits,
    pub temp_limit: Option<u64>,
    pub scratch_limit: Option<u64>,
    pub allow: Allow,
    pub denies: Vec<Spanned<Rule>>,
    pub secrets: Vec<Secret>,
}

pub struct File {
    name: String,
    text: String,
}

impl File {
    pub fn new(name: &str, text: &str) -> Self {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        Self { name: name.to_owned(), text }
    }

    pub fn error<T>(&self, at: &Spanned<T>, problem: impl Display) -> Error {
        self.error_at(at.span().start, problem)
    }

    fn error_at(&self, offset: usize, problem: impl Display) -> Error {
        let line = self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
        anyhow!("{}:{line}: {problem}", self.name)
    }

    fn line_at(&self, offset: usize) -> &str {
        let before = &self.text[..self.text.floor_char_boundary(offset)];
        let start = before.rfind('\n').map_or(0, |at| at + 1);
        self.text[start..].lines().next().unwrap_or_default()
    }

    pub fn parse(&self) -> Result<Layer> {
        let top = DeTable::parse(&self.text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            let line = shortened(self.line_at(offset).trim_ascii()).replace('\u{a0}', "\\u{a0}");
            let problem = error.message().trim();
            self.error_at(offset, format_args!("not valid TOML: {problem}, in `{line}`"))
        })?;
        let top = top.get_ref();
        ensure!(!top.is_empty(), "{}:1: the policy is empty; start with `version = 1`", self.name);
        // First, since a later version's keys would otherwise be reported as mistakes.
        if let Some(version) = top.get("version")
            && whole_number(version) != Some(VERSION)
        {
            return Err(self.error(version, "this release reads only `version = 1`, unquoted"));
        }
        self.check_keys(top, "at the top level", TOP_KEYS)?;
        let mut layer = Layer::default();
        for (key, value) in top {
            match key.get_ref().as_ref() {
                "extends" => layer.extends = self.list("extends", Syntax::Text, value)?,
                "drop" => layer.drop = self.list("drop", Syntax::Text, value)?,
                "except" => layer.except = self.exceptions(value)?,
                "mode" => layer.mode = Some(self.choice("mode", value, Mode::ALL, Mode::as_str)?),
                "hide_accounts" => layer.hide_accounts = Some(self.flag("hide_accounts", value)?),
                "quiet_retries" => layer.quiet_retries = Some(self.flag("quiet_retries", value)?),
                "sudo" => layer.sudo = Some(self.flag("sudo", value)?),
                "allow" => layer.allow = self.allow(value)?,
                "limits" => self.limits(value, &mut layer)?,
                "deny" => {
                    let rules = value.get_ref().as_array().ok_or_else(|| {
                        self.error(key, "start each deny rule with `[[deny]]`, in double brackets")
                    })?;
                    layer.denies = rules.iter().map(|r| self.rule(r)).collect::<Result<_>>()?;
                }
                "secret" => {
                    let secrets = value.get_ref().as_array().ok_or_else(|| {
                        self.error(key, "start each secret with `[[secret]]`, in double brackets")
                    })?;
                    layer.secrets =
                        secrets.iter().map(|it| self.secret(it)).collect::<Result<_>>()?;
                }
                _ => {}
            }
        }
        Ok(layer)
    }

    fn exceptions(&self, value: &Value) -> Result<Vec<Exceptions>> {
        let table = value.get_ref().as_table().ok_or_else(|| {
            self.error(
                value,
                "`except` belongs in a `[[deny]]`, or names its rule: `except.ID = [...]`",
            )
        })?;
        let lift = |(id, entries): (&Spanned<toml::de::DeString>, _)| {
            let entries = self.list("except", Syntax::Text, entries)?;
            Ok((Spanned::new(id.span(), id.get_ref().to_string()), entries))
        };
        table.iter().map(lift).collect()
    }

    fn allow(&self, value: &Value) -> Result<Allow> {
        let mut allow = Allow::default();
        let table = self.table("[allow]", value, &allow.lists().map(|(key, ..)| key))?;
        self.fill(table, allow.lists())?;
        Ok(allow)
    }

    fn rule(&self, value: &Value) -> Result<Spanned<Rule>> {
        let mut rule = Rule::default();
        let keys = [RULE_SETTINGS, &rule.lists().map(|(key, ..)| key)].concat();
        let table = self.table("[[deny]]", value, &keys)?;
        let id = table.get("id").ok_or_else(|| self.error(value, "a deny rule needs an `id`"))?;
        rule.id = self.id(id)?;
        self.fill(table, rule.lists())?;
        for (key, value) in table {
            match key.get_ref().as_ref() {
                "reason" => rule.reason = Some(self.string("reason", value)?.to_owned()),
                "action" => {
                    rule.action = self.choice("action", value, &Action::ALL, Action::as_str)?
                }
                "always" => rule.always = self.flag("always", value)?,
                "unless_allowed" => rule.unless_allowed = self.flag("unless_allowed", value)?,
                "quiet_probes" => rule.quiet_probes = self.flag("quiet_probes", value)?,
                _ => {}
            }
        }
        let targets = [
            &rule.read,
            &rule.write,
            &rule.exec,
            &rule.connect,
            &rule.listen,
            &rule.http,
            &rule.redact,
        ];
        if targets.iter().all(|list| list.is_empty()) && rule.syscall.is_empty() {
            let problem =
                "needs one of `read`, `write`, `exec`, `connect`, `listen`, `http` or `syscall`";
            return Err(self.error(id, format_args!("the rule `{}` {problem}", rule.id)));
        }
        if rule.unless_allowed && (rule.always || !rule.syscall.is_empty()) {
            return Err(self.error(id, "`unless_allowed` cannot go with `always` or `syscall`"));
        }
        if rule.unless_allowed && !rule.redact.is_empty() {
            return Err(self.error(id, "`unless_allowed` cannot go with `redact`"));
        }
        if let Some(value) = table.get("except") {
            for entry in self.list("except", Syntax::Text, value)? {
                let checked = rule.check_exception(entry.get_ref());
                checked.map_err(|problem| self.bad_entry("except", &entry, problem))?;
            }
        }
        Ok(Spanned::new(id.span(), rule))
    }

    fn secret(&self, value: &Value) -> Result<Secret> {
        let table =
            self.table("[[secret]]", value, &["env", "hosts", "headers", "allow_others"])?;
        let (mut secret, mut names) = (Secret::default(), Vec::new());
        let lists = [
            ("env", Syntax::Name, &mut names),
            ("hosts", Syntax::Host, &mut secret.hosts),
            ("headers", Syntax::Header, &mut secret.headers),
        ];
        self.fill(table, lists)?;
        let ([env], [_, ..]) = (&names[..], &secret.hosts[..]) else {
            return Err(self.error(value, "a secret needs one variable as `env`, and its `hosts`"));
        };
        if let Some(headers) = table.get("headers").filter(|_| secret.headers.is_empty()) {
            return Err(self.error(headers, "`headers` is empty; leave it out for the usual ones"));
        }
        let allow_others = table.get("allow_others").map(|it| self.flag("allow_others", it));
        Ok(Secret {
            env: env.clone(),
            allow_others: allow_others.transpose()? == Some(true),
            ..secret
        })
    }

    fn id(&self, value: &Value) -> Result<String> {
        let id = self.string("id", value)?;
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        if id.is_empty() || id.len() > MAX_ID_BYTES || !id.bytes().all(is_plain) {
            let problem = format!("an id is 1 to {MAX_ID_BYTES} letters, digits, `-`, `_` or `.`");
            return Err(self.error(value, problem));
        }
        if builtin::is_reserved(id) {
            return Err(self.error(value, format_args!("`{id}` is the id of a built-in rule")));
        }
        Ok(id.to_owned())
    }

    fn limits(&self, value: &Value, layer: &mut Layer) -> Result<()> {
        let table =
            self.table("[limits]", value, &["memory", "pids", "cpus", "temp", "scratch"])?;
        let Layer { limits, temp_limit, scratch_limit, .. } = layer;
        for (key, limit) in
            [("memory", &mut limits.memory), ("temp", temp_limit), ("scratch", scratch_limit)]
        {
            let Some(value) = table.get(key) else { continue };
            let bytes = value
                .get_ref()
                .as_str()
                .map_or_else(|| whole_number(value), |text| size::parse(text).ok());
            let problem =
                format!("`{key}` must be a size of 1 MiB or more, such as \"4GiB\" or \"512MB\"");
            let bytes = bytes.filter(|bytes| (1 << 20..1 << 62).contains(bytes));
            *limit = Some(bytes.ok_or_else(|| self.error(value, problem))?);
        }
        if let Some(value) = table.get("pids") {
            let pids = whole_number(value).filter(|pids| (1..=4_194_304).contains(pids));
            let problem = "`pids` must be a whole number from 1 to 4194304";
            limits.pids = Some(pids.ok_or_else(|| self.error(value, problem))?);
        }
        if let Some(value) = table.get("cpus") {
            let cpus = match value.get_ref().as_float() {
                Some(float) => float.as_str().parse().ok(),
                None => whole_number(value).map(|cpus| cpus as f64),
            };
            let cpus = cpus.filter(|cpus| (0.01..=65_536.0).contains(cpus));
            let problem = "`cpus` must be a number from 0.01 to 65536";
            limits.cpus = Some(cpus.ok_or_else(|| self.error(value, problem))?);
        }
        Ok(())
    }

    fn table<'a>(&self, name: &str, value: &'a Value, keys: &[&str]) -> Result<&'a DeTable<'a>> {
        let table = value.get_ref().as_table();
        let table = table.ok_or_else(|| self.wrong_type(name, "a table", value))?;
        self.check_keys(table, &format!("in {name}"), keys)?;
        Ok(table)
    }

    fn check_keys(&self, table: &DeTable, place: &str, valid: &[&str]) -> Result<()> {
        let unknown = table.keys().filter(|key| !valid.contains(&key.get_ref().as_ref()));
        let Some(key) = unknown.min_by_key(|key| key.span().start) else { return Ok(()) };
        let name = key.get_ref().as_ref();
        let advice = if name == "except" {
            "; it belongs in a `[[deny]]`, or as `except.ID` before any table".to_owned()
        } else if TOP_KEYS.contains(&name) {
            "; it belongs at the top of the file, before any table".to_owned()
        } else if valid == TOP_KEYS && Allow::default().lists().iter().any(|list| list.0 == name) {
            "; it belongs under `[allow]` or `[[deny]]`".to_owned()
        } else {
            suggestion(name, valid.iter().copied())
        };
        Err(self.error(key, format_args!("unknown key `{}` {place}{advice}", shortened(name))))
    }

    fn fill<'a>(
        &self,
        table: &DeTable,
        lists: impl IntoIterator<Item = (&'static str, Syntax, &'a mut Vec<String>)>,
    ) -> Result<()> {
        for (key, syntax, list) in lists {
            if let Some(value) = table.get(key) {
                list.extend(self.list(key, syntax, value)?.into_iter().map(Spanned::into_inner));
            }
        }
        Ok(())
    }

    fn list(&self, key: &str, syntax: Syntax, value: &Value) -> Result<Vec<Spanned<String>>> {
        let entry = |value: &Value| {
            let text = value.get_ref().as_str();
            let text = text.ok_or_else(|| self.wrong_type(key, "a list of strings", value))?;
            let entry = Spanned::new(value.span(), text.to_owned());
            syntax.check(text).map_err(|problem| self.bad_entry(key, &entry, problem))?;
            Ok(entry)
        };
        match value.get_ref().as_array() {
            Some(entries) => entries.iter().map(entry).collect(),
            None => Ok(vec![entry(value)?]),
        }
    }

    fn string<'a>(&self, key: &str, value: &'a Value) -> Result<&'a str> {
        value.get_ref().as_str().ok_or_else(|| self.wrong_type(key, "a string", value))
    }

    fn flag(&self, key: &str, value: &Value) -> Result<bool> {
        value.get_ref().as_bool().ok_or_else(|| self.wrong_type(key, "true or false", value))
    }

    fn choice<T: Copy>(
        &self,
        key: &str,
        value: &Value,
        all: &[T],
        word: fn(T) -> &'static str,
    ) -> Result<T> {
        let given = self.string(key, value)?;
        all.iter().copied().find(|&one| word(one) == given).ok_or_else(|| {
            let words: Vec<_> = all.iter().copied().map(word).collect();
            let (listed, nearest) = (words.join(", "), suggestion(given, words));
            let given = shortened(given);
            self.error(value, format_args!("`{key}` is one of {listed}, not `{given}`{nearest}"))
        })
    }

    fn wrong_type(&self, key: &str, wanted: &str, value: &Value) -> Error {
        let found = value.get_ref().type_str();
        self.error(value, format_args!("`{key}` must be {wanted}, but has the type {found}"))
    }

    pub fn bad_entry(&self, key: &str, entry: &Spanned<String>, problem: Error) -> Error {
        let text = shortened(entry.get_ref());
        self.error(entry, format_args!("bad `{key}` entry `{text}`: {problem:#}"))
    }
}

fn shortened(quoted: &str) -> String {
    text::shortened(quoted, MAX_QUOTED_CHARS)
}

fn whole_number(value: &Value) -> Option<u64> {
    let integer = value.get_ref().as_integer()?;
    u64::from_str_radix(integer.as_str(), integer.radix()).ok()
}
