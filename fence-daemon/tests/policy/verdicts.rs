//! Which rule speaks, and what each action and mode does.

use crate::world::World;
use fence_daemon::model::Verdict::{Allow, Quiet, Violation};
use fence_daemon::model::{Coverage, Outcome};
use fence_daemon::policy::{FileKind, coverage};
use libc::{EACCES, EEXIST, ENOENT, EROFS};

const CAT: &str = "/usr/bin/cat";

fn deny(id: &str, more: &str) -> String {
    format!("[[deny]]\nid = '{id}'\nread = '/a'\n{more}\n")
}

#[test]
fn what_nothing_allows_is_denied_by_the_default_rules() {
    World::new("version = 1\n[allow]\nread = '/usr'")
        .expect("default-read", &["read /etc/hosts"])
        .expect("default-write", &["write /work/x"])
        .expect("default-exec", &["exec ls"])
        .expect("default-connect", &["connect 192.0.2.1:80", "unix /s", "lookup a.example"])
        .expect("default-listen", &["listen 127.0.0.1:80"]);
}

#[test]
fn a_deny_beats_an_allow_whatever_the_order_or_the_depth() {
    let (allow, deny) = ("[allow]\nwrite = '/a/b/c'\n", deny("no", ""));
    for text in [format!("{allow}{deny}"), format!("{deny}{allow}")] {
        World::new(&text).expect("no", &["read /a/b/c"]);
    }
}

#[test]
fn of_several_denies_the_strictest_wins_and_then_the_first() {
    let mut text = String::from("[allow]\nread = '/'\n");
    for action in ["quiet", "flag", "block", "kill"] {
        let more = format!("action = '{action}'");
        text += &(deny(action, &more) + &deny(&format!("later-{action}"), &more));
        World::new(&text).expect(action, &["read /a"]);
    }
}

#[test]
fn each_action_in_each_mode() {
    for (mode, more, expected) in [
        ("enforce", "", (Violation, true, false)),
        ("enforce", "action = 'kill'", (Violation, true, true)),
        ("enforce", "action = 'flag'", (Violation, false, false)),
        ("enforce", "action = 'quiet'", (Quiet, true, false)),
        ("audit", "", (Violation, false, false)),
        ("audit", "action = 'kill'", (Violation, false, false)),
        ("audit", "action = 'quiet'", (Quiet, false, false)),
        ("audit", "always = true", (Violation, true, false)),
        ("audit", "always = true\naction = 'kill'", (Violation, true, true)),
        ("kill", "", (Violation, true, true)),
        ("kill", "action = 'flag'", (Violation, false, false)),
        ("kill", "action = 'quiet'", (Quiet, true, false)),
    ] {
        let text = format!("mode = '{mode}'\n[allow]\nread = '/'\n{}", deny("no", more));
        let judged = World::new(&text).ask("read /a");
        assert_eq!((judged.verdict, judged.stops, judged.ends_session), expected, "{mode} {more}");
    }
}

#[test]
fn a_flagged_act_passes_only_if_it_is_allowed() {
    let judged = World::new(&deny("no", "action = 'flag'")).ask("read /a");
    assert_eq!((judged.verdict, judged.stops), (Violation, true));
}

#[test]
fn a_miss_counts_under_a_deny_rule_but_not_under_a_default_one() {
    let world = World::new(&deny("no", ""));
    let verdict = |act, errno| world.ask_as(act, errno, CAT).verdict;
    assert_eq!(verdict("read /a/absent", ENOENT), Violation);
    assert_eq!(verdict("read /b/absent", ENOENT), Allow);
    assert_eq!(verdict("exec /b/absent", ENOENT), Allow);
    assert_eq!(verdict("mkdir /b", EEXIST), Allow);
    assert_eq!(verdict("mkdir /b", EROFS), Violation);
}

#[test]
fn the_outcome_is_blocked_only_if_fence_made_the_call_fail() {
    let world = World::denying("read = '/a'");
    let outcome = |act, errno| world.ask_as(act, errno, CAT).outcome;
    assert_eq!(outcome("read /a", EACCES), Outcome::Blocked);
    assert_eq!(outcome("read /a", ENOENT), Outcome::Failed);
    assert_eq!(outcome("read /a", 0), Outcome::Allowed);
    assert_eq!(outcome("read /b", EACCES), Outcome::Failed);
}

#[test]
fn quiet_for_excuses_an_installed_program_but_not_one_that_the_agent_can_write() {
    let rule = "[[deny]]\nid = 'no'\nread = ['/a', '/b']\nquiet_for = ['ssh', 'git /b']";
    let world = World::new(&format!("[allow]\nread = '/'\nwrite = '$WORKDIR'\n{rule}"));
    let judged = |act, exe| world.ask_as(act, EACCES, exe);
    assert_eq!(judged("read /a", "/usr/bin/ssh").verdict, Quiet);
    assert!(judged("read /a", "/usr/bin/ssh").stops);
    assert_eq!(judged("read /b", "/usr/bin/git").verdict, Quiet);
    for exe in ["/usr/bin/git", "/work/ssh", "/tmp/ssh", CAT] {
        assert_eq!(judged("read /a", exe).verdict, Violation, "{exe}");
    }
}

#[test]
fn unless_allowed_stands_in_for_the_default_rule() {
    let rule =
        "[[deny]]\nid = 'cache'\nwrite = '**/cache'\naction = 'quiet'\nunless_allowed = true";
    World::new(&format!("[allow]\nwrite = '$WORKDIR'\n{rule}"))
        .expect("allow", &["write /work/cache"])
        .expect("cache", &["write /usr/cache"]);
    World::new(&rule.replace("**", "~/.config"))
        .expect("cache", &["mkdir ~/.config"])
        .expect("default-write", &["write ~/.config", "mkdir ~/.config/other"]);
}

#[test]
fn a_rule_can_deny_a_syscall_and_some_are_always_denied() {
    World::denying("syscall = 'ptrace'")
        .expect("no", &["syscall ptrace"])
        .expect("dangerous-syscalls", &["syscall mount", "syscall bpf"])
        .expect("allow", &["syscall read"]);
}

#[test]
fn coverage_says_how_each_rule_is_held() {
    let text = "[allow]\nread = '/'\n[[deny]]\nid = 'folder'\nread = '/a'\n[[deny]]\nid = 'glob'\n\
                read = '**/.env'\n[[deny]]\nid = 'flag'\nexec = 'x'\naction = 'flag'\n[[deny]]\n\
                id = 'address'\nconnect = '192.0.2.1'\nalways = true";
    let held = |mode: &str| {
        let world = World::new(&format!("mode = '{mode}'\n{text}"));
        let all = coverage(world.0.bound(), |_| Some(FileKind::Folder), true, false);
        ["folder", "glob", "flag", "address", "default-write"].map(|id| all[id])
    };
    use Coverage::{Detected, Prevented};
    assert_eq!(held("enforce"), [Prevented, Detected, Detected, Prevented, Prevented]);
    assert_eq!(held("audit"), [Detected, Detected, Detected, Prevented, Detected]);
}

#[test]
fn what_the_kernel_found_denied_is_a_violation_even_if_no_rule_names_it() {
    use fence_common::command::Finding;
    use fence_daemon::judge::Act;
    let finding = Some(Finding { rank: 999, allowed: 1, stopped: 0 });
    let act = Act::Exec { program: b"/bin/ls", invoked: b"/bin/ls", argv: &[], finding };
    let judgement = World::denying("read = '/a'").judge(act);
    assert_eq!((judgement.verdict, judgement.hint), (Violation, None));
    assert!(judgement.reason.unwrap().contains("cannot tell by which rule"));
}
