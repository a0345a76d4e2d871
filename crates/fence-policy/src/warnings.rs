//! Things that a valid policy says, but that its author is unlikely to mean.

use super::coverage::reachable_by_address;
use super::language::Policy;
use super::pattern::{PeerPattern, WrittenPeer};

impl Policy {
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        let remedy = "add entries under `[allow]`, or `extends = [\"default\"]`";
        if self.allow.exec.is_empty() {
            warnings.push(format!("no command is allowed, so nothing can run; {remedy}"));
        } else if self.allow.read.is_empty() {
            warnings.push(format!("programs cannot be read, so nothing can run; {remedy}"));
        }
        let allow = &self.allow;
        let allowed = [&allow.read, &allow.write, &allow.exec, &allow.connect, &allow.listen];
        for rule in self.denies.iter().filter(|rule| rule.is_refusal()) {
            let denied = [&rule.read, &rule.write, &rule.exec, &rule.connect, &rule.listen];
            let pairs = allowed.into_iter().zip(denied).chain([
                (&allow.write, &rule.read),
                (&allow.scratch, &rule.read),
                (&allow.scratch, &rule.write),
            ]);
            let both =
                pairs.flat_map(|(allowed, denied)| denied.iter().filter(|e| allowed.contains(e)));
            warnings.extend(both.filter(|entry| !rule.except.contains(entry)).map(|entry| {
                let id = &rule.id;
                format!(
                    "allowing `{entry}` has no effect: the rule `{id}` denies it, and a deny wins"
                )
            }));
        }
        let is_defaults = |it: &&String| {
            crate::extend::parsed("default")
                .is_some_and(|default| default.allow.scratch.contains(it))
        };
        let globs = allow
            .scratch
            .iter()
            .filter(|it| it.contains(['*', '?', '[']))
            .filter(|it| !is_defaults(it));
        warnings.extend(globs.map(|entry| {
            format!("the scratch entry `{entry}` covers only what exists when a session starts; a folder that is made later within a `write` entry is kept")
        }));
        let listed =
            allow.http.iter().flat_map(|it| crate::HttpPattern::parse(it).unwrap_or_default());
        let (listed, open) = (Vec::from_iter(listed.map(|it| it.host)), peers(&allow.connect));
        warnings.extend(open.iter().filter(|it| listed.contains(it)).map(|host| {
            format!(
                "`{host}` is in `connect`, but takes only the requests that `http` lists for it"
            )
        }));
        for rule in self.denies.iter().filter(|rule| !rule.unless_allowed) {
            if let Some((name, open)) = reachable_by_address(&peers(&rule.connect), &open) {
                warnings.push(format!(
                    "the rule `{}` holds `{name}` only at its lookup: `{open}` is allowed, so a \
                     program that knows the address can connect; deny the addresses too, or allow \
                     hosts by name",
                    rule.id
                ));
            }
        }
        warnings
    }
}

/// The addresses and names among `entries`, which the parser has checked.
fn peers(entries: &[String]) -> Vec<PeerPattern> {
    let network = |entry: &String| match WrittenPeer::parse(entry) {
        Ok(WrittenPeer::Network(patterns)) => patterns,
        _ => Vec::new(),
    };
    entries.iter().flat_map(network).collect()
}
