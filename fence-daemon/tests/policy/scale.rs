//! Large policies compile, and hostile ones are refused.

use crate::world::{LinkTable, World, context};
use fence_daemon::policy::{Compiled, Policy};

#[test]
fn five_thousand_rules_each_hold() {
    let entry = |n: usize| match n % 5 {
        0 => (format!("read = '/data/{n}/secret'"), format!("read /data/{n}/secret/x")),
        1 => (format!("write = '**/name-{n}'"), format!("write /work/a/name-{n}")),
        2 => (format!("read = '~/p{n}/*.key'"), format!("read ~/p{n}/a.key")),
        3 => (format!("exec = 'tool{n} run --word{n}'"), format!("exec tool{n} --word{n} run")),
        _ => {
            let address = format!("10.{}.{}.1:80", n / 256, n % 256);
            (format!("connect = '{address}'"), format!("connect {address}"))
        }
    };
    let rule = |n| format!("[[deny]]\nid = 'r{n}'\n{}\n", entry(n).0);
    let world =
        World::new(&format!("extends = 'default'\n{}", (0..5000).map(rule).collect::<String>()));
    for n in (0..5000).step_by(97).chain(4995..5000) {
        world.expect(&format!("r{n}"), &[&entry(n).1]);
    }
    world.expect("allow", &["write /work/a/name-5001", "exec tool3 run", "read /data/1/secret"]);
}

#[test]
fn patterns_that_would_need_too_many_states_are_refused() {
    let text = format!("[[deny]]\nid = 'x'\nread = '/**a{}'", "?".repeat(40));
    let bound = Policy::from_text("p", &text).unwrap().bind(&context(), &LinkTable(&[])).unwrap();
    assert!(format!("{:#}", Compiled::new(bound).unwrap_err()).contains("use fewer patterns"));
}

#[test]
fn entries_and_nesting_have_limits() {
    for (text, words) in [
        (format!("[allow]\nread = '/{}'", "a".repeat(20_000)), "longer than"),
        (format!("[allow]\nexec = 'x{}'", " a|b".repeat(11)), "combine in more than"),
        (format!("[allow]\nread = '/{}'", "*a".repeat(8000)), "more than 128 `*`"),
        (format!("extends = {}", "[".repeat(100_000)), "not valid TOML"),
    ] {
        let error = Policy::from_text("p", &text).unwrap_err().to_string();
        assert!(error.contains(words) && error.len() < 400, "{error}");
    }
}

#[test]
fn a_pipe_cannot_be_extended() {
    let folder = tempfile::tempdir().unwrap();
    let (pipe, file) = (folder.path().join("pipe.toml"), folder.path().join("own.toml"));
    rustix::fs::mkfifoat(rustix::fs::CWD, pipe, rustix::fs::Mode::RUSR).unwrap();
    std::fs::write(&file, "extends = './pipe.toml'").unwrap();
    let error = fence_policy::host::load_policy(file.to_str().unwrap()).unwrap_err();
    assert!(format!("{error:#}").contains("not a regular file"), "{error:#}");
}
