//! `cargo xtask deps`: holds each crate to what its place in docs/architecture.md lets it use.

use crate::shell::{Run, root};
use crate::{cargo, setup};
use anyhow::{Result, ensure};
use std::collections::BTreeSet;
use std::process::Command;

const RUNTIME: &[&str] = &["tokio", "mio"];
const HTTP: &[&str] = &["hyper", "http", "axum", "tower"];
const STORE: &[&str] = &["rusqlite", "libsqlite3-sys"];
const EBPF: &[&str] = &["aya", "aya-obj"];
const KERNEL: &[&str] = &["rustix", "landlock", "seccompiler", "procfs", "fence-sandbox"];

struct Rule {
    name: &'static str,
    /// Its only direct dependencies, where each new one deserves a look.
    direct: Option<&'static str>,
    /// What it must not reach by any path.
    forbidden: &'static [&'static [&'static str]],
}

const RULES: [Rule; 6] = [
    Rule { name: "fence-model", direct: None, forbidden: &[RUNTIME, HTTP, STORE, EBPF, KERNEL] },
    Rule {
        name: "fence-policy",
        direct: Some(
            "anyhow bytemuck fence-common fence-model libc memchr rustc-hash serde strsim syscalls toml",
        ),
        forbidden: &[RUNTIME, HTTP, STORE, EBPF, KERNEL],
    },
    Rule {
        name: "fence-sandbox",
        direct: Some(
            "anyhow base64 bytemuck env_logger fence-common fence-model fence-policy landlock libc log \
             procfs rustc-hash rustix seccompiler serde serde_json sha1 syscalls tar",
        ),
        forbidden: &[RUNTIME, HTTP, STORE, EBPF, &["fence-gateway", "hickory-proto"]],
    },
    Rule {
        name: "fence-gateway",
        direct: Some(
            "anyhow base64 bytes fence-common fence-model fence-policy futures-util h2 hickory-proto http \
             hyper hyper-util libc memchr parking_lot percent-encoding rcgen rustix rustls tokio tokio-rustls tower",
        ),
        forbidden: &[STORE, EBPF, &["fence-sandbox"]],
    },
    Rule { name: "fence-cli", direct: None, forbidden: &[STORE, EBPF] },
    Rule { name: "fence-viewer", direct: None, forbidden: &[RUNTIME, HTTP, STORE, EBPF, KERNEL] },
];

const TARGETS: [&str; 2] = ["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"];

pub fn run() -> Result<()> {
    let mut problems = Vec::new();
    for rule in &RULES {
        let tree = ["tree", "--locked", "--edges=normal", "--prefix=depth", "--no-dedupe"];
        let mut command = cargo::command();
        command.args(tree).args(["--all-features", "--package", rule.name]);
        let tree = command.args(TARGETS.map(|target| format!("--target={target}"))).read()?;
        problems.extend(rule.problems(&tree));
        let all: BTreeSet<_> = crates(&tree).map(|(_, name)| name).collect();
        println!("{}: {} crates below it", rule.name, all.len() - 1);
    }
    ensure!(
        problems.is_empty(),
        "see xtask/src/deps.rs:\n  {}",
        Vec::from_iter(problems).join("\n  ")
    );
    let mut deny = Command::new(setup::cargo_deny()?);
    deny.args(["--locked", "--workspace", "check", "licenses", "bans", "sources"])
        .current_dir(root())
        .run()
}

/// The depth and name in each line of `cargo tree --prefix=depth`.
fn crates(tree: &str) -> impl Iterator<Item = (&str, &str)> {
    let words = tree.lines().filter_map(|line| line.split(' ').next());
    words.map(|word| word.split_at(word.find(|c: char| !c.is_ascii_digit()).unwrap_or(0)))
}

impl Rule {
    fn problems(&self, tree: &str) -> BTreeSet<String> {
        let problem = |(depth, name): (&str, &str)| {
            let is_listed =
                self.direct.is_none_or(|list| list.split_whitespace().any(|it| it == name));
            if depth != "0" && self.forbidden.concat().contains(&name) {
                Some(format!("{} must not depend on {name}", self.name))
            } else {
                (depth == "1" && !is_listed)
                    .then(|| format!("{} has a new dependency, {name}", self.name))
            }
        };
        crates(tree).filter_map(problem).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_dependency_and_a_forbidden_one_below_it_are_both_named() {
        let sandbox = RULES.iter().find(|rule| rule.name == "fence-sandbox").unwrap();
        assert!(sandbox.problems("0fence-sandbox v1\n1serde v1\n2serde_core v1").is_empty());
        let problems = sandbox.problems("0fence-sandbox v1\n1regex v1\n2a v1\n12tokio v1");
        let expected =
            ["fence-sandbox has a new dependency, regex", "fence-sandbox must not depend on tokio"];
        assert_eq!(Vec::from_iter(problems), expected);
    }
}
