//! Writing a policy out as TOML.

use super::language::{Action, Limits, Policy, Rule, Secret};
use super::parse::VERSION;

const LINE_WIDTH: usize = 100;

impl Policy {
    /// The whole policy in one text that extends nothing and parses back to an equal policy.
    pub fn to_toml(&self) -> String {
        let Self {
            mode,
            limits,
            temp_limit,
            scratch_limit,
            sudo,
            quiet_retries,
            hide_accounts,
            mut allow,
            denies,
            secrets,
        } = self.clone();
        let mut lines = vec![format!("version = {VERSION}"), format!("mode = \"{mode}\"")];
        lines.extend(hide_accounts.then(|| "hide_accounts = true".to_owned()));
        lines.extend(quiet_retries.then(|| "quiet_retries = true".to_owned()));
        lines.extend(sudo.then(|| "sudo = true".to_owned()));
        lines.push("\n[allow]".to_owned());
        lines.extend(allow.lists().into_iter().filter_map(|(key, _, entries)| list(key, entries)));
        lines.extend(denies.into_iter().flat_map(rule));
        lines.extend(secrets.iter().flat_map(secret));
        if limits != Limits::default() || temp_limit.or(scratch_limit).is_some() {
            lines.push("\n[limits]".to_owned());
            lines.extend(limits.memory.map(|bytes| format!("memory = {}", size(bytes))));
            lines.extend(limits.pids.map(|pids| format!("pids = {pids}")));
            lines.extend(limits.cpus.map(|cpus| format!("cpus = {cpus}")));
            lines.extend(temp_limit.map(|bytes| format!("temp = {}", size(bytes))));
            lines.extend(scratch_limit.map(|bytes| format!("scratch = {}", size(bytes))));
        }
        lines.join("\n") + "\n"
    }
}

fn rule(mut rule: Rule) -> Vec<String> {
    let mut lines = vec!["\n[[deny]]".to_owned(), format!("id = {}", quoted(&rule.id))];
    lines.extend(rule.reason.as_deref().map(|reason| format!("reason = {}", quoted(reason))));
    if rule.action != Action::Block {
        lines.push(format!("action = \"{}\"", rule.action.as_str()));
    }
    lines.extend(rule.always.then(|| "always = true".to_owned()));
    lines.extend(rule.unless_allowed.then(|| "unless_allowed = true".to_owned()));
    lines.extend(rule.quiet_probes.then(|| "quiet_probes = true".to_owned()));
    lines.extend(rule.lists().into_iter().filter_map(|(key, _, entries)| list(key, entries)));
    lines
}

fn secret(secret: &Secret) -> Vec<String> {
    let mut lines = vec!["\n[[secret]]".to_owned(), format!("env = {}", quoted(&secret.env))];
    lines.extend(
        [list("hosts", &secret.hosts), list("headers", &secret.headers)].into_iter().flatten(),
    );
    lines.extend(secret.allow_others.then(|| "allow_others = true".to_owned()));
    lines
}

fn list(key: &str, entries: &[String]) -> Option<String> {
    let entries: Vec<_> = entries.iter().map(|entry| quoted(entry)).collect();
    match format!("{key} = [{}]", entries.join(", ")) {
        _ if entries.is_empty() => None,
        line if line.len() <= LINE_WIDTH => Some(line),
        _ => Some(format!("{key} = [\n  {},\n]", entries.join(",\n  "))),
    }
}

fn size(bytes: u64) -> String {
    let units = [(30, "GiB"), (20, "MiB")];
    match units.into_iter().find(|(shift, _)| bytes.trailing_zeros() >= *shift) {
        Some((shift, unit)) => format!("\"{}{unit}\"", bytes >> shift),
        None => bytes.to_string(),
    }
}

/// `text` as a TOML string on one line, with nothing in it that could steer a terminal.
pub fn quoted(text: &str) -> String {
    let mut quoted = String::from('"');
    for character in text.chars() {
        let mut buffer = [0; 4];
        let plain = &*character.encode_utf8(&mut buffer);
        match character {
            '"' | '\\' => quoted.extend(['\\', character]),
            _ if fence_model::text::printable(plain) == plain => quoted.push(character),
            _ => quoted.push_str(&format!("\\u{:04X}", u32::from(character))),
        }
    }
    quoted + "\""
}

/// The key under which a policy adds exceptions to an inherited rule.
pub fn lift_key(id: &str) -> String {
    format!("except.{}", if id.contains('.') { quoted(id) } else { id.into() })
}
