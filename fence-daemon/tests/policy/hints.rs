//! Hints, pasted as a user would.

use crate::random::{self, Try};
use crate::world::{LinkTable, WORK, World, context};
use fence_daemon::policy::{Compiled, Policy};
use proptest::collection::vec;
use proptest::prelude::*;
use std::cell::Cell;

/// The policy that extends `base` with `hint`.
#[track_caller]
fn pasted(base: &str, hint: &str) -> World {
    let folder = tempfile::tempdir().unwrap();
    let [base_file, own] = ["base.toml", "own.toml"].map(|name| folder.path().join(name));
    std::fs::write(&base_file, base).unwrap();
    std::fs::write(&own, format!("version = 1\nextends = ['base.toml']\n{hint}\n")).unwrap();
    let loaded = fence_policy::host::load_policy(own.to_str().unwrap());
    let policy: Policy = loaded.unwrap_or_else(|error| panic!("{hint}: {error:#}")).policy;
    let context = fence_daemon::policy::Context { mode: policy.mode, ..context() };
    World(Compiled::new(policy.bind(&context, &LinkTable(&[])).unwrap()).unwrap())
}

fn act_of(attempt: &Try) -> String {
    match attempt {
        Try::Read(path) => format!("read {WORK}/{path}"),
        Try::Write(path) => format!("write {WORK}/{path}"),
        Try::Exec(name, arguments) => [&["exec", name], &arguments[..]].concat().join(" "),
        Try::Connect(peer) => format!("connect {peer}"),
    }
}

/// Whether to allow the one must allow the other too.
fn goes_with(one: &Try, other: &Try) -> bool {
    match (one, other) {
        (Try::Read(top) | Try::Write(top), Try::Read(path) | Try::Write(path)) => {
            std::path::Path::new(path).starts_with(top)
        }
        (Try::Exec(one, _), Try::Exec(other, _)) => one == other,
        (Try::Connect(one), Try::Connect(other)) => one == other,
        _ => false,
    }
}

#[test]
fn a_pasted_hint_allows_its_act_and_leaves_its_siblings_denied() {
    let (hinted, lifted, siblings) = (Cell::new(0), Cell::new(0), Cell::new(0));
    let cases = (random::policy(), vec(random::attempt(1), 24));
    let outcome = random::runner(120).run(&cases, |(mut draft, attempts)| {
        draft.allow.read.push("/usr".into());
        let (text, world) = (draft.to_toml(), World::new(&draft.to_toml()));
        let is_denied = |world: &World, act: &Try| world.rule(&act_of(act)).starts_with('r');
        for attempt in &attempts[..8] {
            let act = act_of(attempt);
            let Some(hint) = world.ask(&act).hint else {
                prop_assert!(!world.rule(&act).starts_with("default-"), "{}\n{}", act, text);
                continue;
            };
            let after = pasted(&text, &hint);
            prop_assert_eq!(after.rule(&act), "allow", "{}\n{}\n{}", act, hint, text);
            for other in
                attempts.iter().filter(|it| is_denied(&world, it) && !goes_with(attempt, it))
            {
                prop_assert!(is_denied(&after, other), "{:?} by {}\n{}", other, hint, text);
                siblings.set(siblings.get() + 1);
            }
            hinted.set(hinted.get() + 1);
            lifted.set(lifted.get() + u32::from(hint.contains("except.")));
        }
        Ok(())
    });
    outcome.unwrap();
    assert!(
        hinted.get() > 500 && lifted.get() > 50 && siblings.get() > 500,
        "{hinted:?} {lifted:?} {siblings:?}"
    );
}

#[test]
fn odd_names_make_valid_hints() {
    let acts = ["write ~/a*[b]", "read /x\"y", "connect 192.0.2.1:80", "unix /run/s", "unix @s"];
    let more = ["lookup a.example", "listen [::]:80", "exec /usr/bin/a|b", "read /a\n[[deny]]#"];
    let base = "[allow]\nread = '/usr'";
    for act in acts.into_iter().chain(more) {
        pasted(base, &World::new(base).ask(act).hint.unwrap()).expect("allow", &[act]);
    }
}

#[test]
fn the_shipped_rules_get_the_narrowest_hint_a_warning_or_none() {
    let base = "extends = 'default'";
    let world = World::new(base);
    let hint = |act| world.ask(act).hint.unwrap_or_default();
    let after = pasted(base, &hint("read ~/.aws/credentials"));
    after
        .expect("allow", &["read ~/.aws/credentials"])
        .expect("credentials", &["read ~/.ssh/id_rsa"]);
    assert_eq!(hint("connect a.test -> 192.0.2.1:8081"), r#"allow.connect = ["a.test:8081"]"#);
    for act in ["exec sudo id", "syscall mount"] {
        assert_eq!(hint(act), "", "{act}");
    }
    let dangerous = [
        "unix /tmp/tmux-0/default",
        "unix /run/docker.sock",
        "write ~/.bashrc",
        "read ~/.ssh/id_rsa",
    ];
    for act in dangerous {
        assert!(hint(act).contains("# warning: "), "{act}: {}", hint(act));
    }
}
