//! `extends` and `drop`, with real files.

use fence_daemon::host::load_policy;
use fence_daemon::model::Mode;
use fence_daemon::policy::Policy;
use std::fs;

/// Loads the first of these files.
fn load(files: &[(&str, &[u8])]) -> Result<Policy, String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let loaded = load_policy(folder.path().join(files[0].0).to_str().unwrap());
    loaded.map(|loaded| loaded.policy).map_err(|error| format!("{error:#}"))
}

fn ids(policy: &Policy) -> Vec<&str> {
    policy.denies.iter().map(|rule| rule.id.as_str()).collect()
}

#[track_caller]
fn assert_error(files: &[(&str, &[u8])], words: &[&str]) {
    let error = load(files).unwrap_err();
    assert!(words.iter().all(|word| error.contains(word)), "{error}");
}

const BASE: &[u8] = b"mode = 'kill'\n[allow]\nread = '/a'\n[limits]\npids = 9\ncpus = 1\n\
                      [[deny]]\nid = 'one'\nread = '/1'\n[[deny]]\nid = 'two'\nread = '/2'";

#[test]
fn lists_add_up_and_a_later_setting_replaces_an_earlier_one() {
    let top = b"extends = 'sub/mid.toml'\n[allow]\nread = ['/c', '/a']\n[limits]\npids = 5";
    let mid = b"extends = ['base.toml']\n[allow]\nread = '/b'";
    let policy =
        load(&[("top.toml", top), ("sub/mid.toml", mid), ("sub/base.toml", BASE)]).unwrap();
    assert_eq!(policy.allow.read, ["/a", "/b", "/c"]);
    assert_eq!(
        (policy.mode, policy.limits.pids, policy.limits.cpus),
        (Mode::Kill, Some(5), Some(1.0))
    );
    assert_eq!(ids(&policy), ["one", "two"]);
}

#[test]
fn without_extends_a_policy_starts_from_nothing() {
    assert_eq!(load(&[("p.toml", b"version = 1")]).unwrap(), Policy::default());
}

#[test]
fn drop_removes_an_inherited_rule_which_can_then_be_written_anew() {
    let top = b"extends = 'base.toml'\ndrop = ['one']\n[[deny]]\nid = 'one'\nread = '/new'";
    let policy = load(&[("top.toml", top), ("base.toml", BASE)]).unwrap();
    assert_eq!(ids(&policy), ["two", "one"]);
    assert_eq!(policy.denies[1].read, ["/new"]);
}

#[test]
fn a_policy_that_is_reached_twice_counts_once() {
    let (top, mid) = (b"extends = ['mid.toml', 'base.toml']", b"extends = 'base.toml'");
    let policy = load(&[("top.toml", top), ("mid.toml", mid), ("base.toml", BASE)]).unwrap();
    assert_eq!(ids(&policy), ["one", "two"]);
}

#[test]
fn an_add_on_brings_default_unless_another_whole_policy_is_there() {
    let alone = Policy::from_text("p", "extends = 'codex'").unwrap();
    assert!(ids(&alone).contains(&"credentials") && !ids(&alone).contains(&"codex-login"));
    assert_eq!(alone, Policy::from_text("p", "extends = ['default', 'codex']").unwrap());
    let strict = Policy::from_text("p", "extends = ['strict', 'codex']").unwrap();
    assert!(!strict.allow.exec.contains(&"*".to_owned()));
}

#[test]
fn mistakes_in_extends_and_drop_name_the_file_and_line() {
    assert_error(&[("p.toml", b"\nextends = 'defualt'")], &["p.toml:2", "mean `default`?"]);
    assert_error(&[("p.toml", b"extends = 'gone.toml'")], &["p.toml:1", "gone.toml", "No such"]);
    assert_error(&[("p.toml", b"extends = 'q.toml'"), ("q.toml", b"\n\nx = 1")], &["q.toml:3"]);
    let cycle = [("p.toml", &b"extends = 'q.toml'"[..]), ("q.toml", b"extends = './p.toml'")];
    assert_error(&cycle, &["q.toml:1", "cycle"]);
    let typo = b"extends = 'default'\ndrop = 'shell_history'";
    assert_error(&[("p.toml", typo)], &["p.toml:2", "mean `shell-history`?"]);
    let copy = include_bytes!("../../../policies/aider.toml");
    assert_error(&[("p.toml", copy)], &["p.toml:3", "add-on", "extends = \"default\""]);
    load(&[("p.toml", &[b"extends = 'default'\n", &copy[..]].concat())]).unwrap();
    assert_error(&[("p.toml", b"drop = 'fence-protected'")], &["built in"]);
    let clash = b"extends = 'default'\n[[deny]]\nid = 'credentials'\nread = '/x'";
    assert_error(&[("p.toml", clash)], &["p.toml:3", "drop = [\"credentials\"]"]);
}

#[test]
fn a_file_in_another_encoding_says_so() {
    assert_error(&[("p.toml", b"\xff\xfev\0")], &["UTF-16"]);
    assert_error(&[("p.toml", b"version = 1\n# caf\xe9")], &["line 2", "UTF-8"]);
}

#[test]
fn a_file_without_end_is_refused() {
    assert!(format!("{:#}", load_policy("/dev/zero").unwrap_err()).contains("larger than"));
}

#[test]
fn nesting_has_a_limit() {
    let file = |n| (format!("{n}.toml"), format!("extends = '{}.toml'", n + 1));
    let files: Vec<_> = (0..40).map(file).collect();
    let files: Vec<_> = files.iter().map(|(name, text)| (&**name, text.as_bytes())).collect();
    assert_error(&files, &["nested more than 16 deep"]);
}
