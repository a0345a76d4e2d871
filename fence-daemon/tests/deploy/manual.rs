use crate::support::{Fence, finish};

#[test]
fn every_command_has_a_man_page() {
    let fence = Fence::without_daemon();
    fence.fencectl(&["manual", &fence.work]).assert_status(0);
    let help = fence.fencectl(&["--help"]).stdout;
    let list = help.split_once("Commands:\n").unwrap().1.split("\n\n").next().unwrap();
    let names = list.lines().filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let names: Vec<_> = names.filter(|name| !["", "help"].contains(name)).collect();
    assert!(names.contains(&"run"), "{help}");
    for name in names {
        assert!(fence.exists(&format!("man/man1/fencectl-{name}.1")), "{name} has no page");
        let own = fence.fencectl(&[name, "-h"]).stdout;
        let summary = own.lines().next().unwrap();
        assert!(list.contains(&summary[..summary.len().min(60)]), "{name}: {summary}");
    }
    assert!(fence.read("man/man1/fencectl-run.1").contains(r"\-\-policy"));
    assert!(fence.read("man/man8/fence-daemon.8").contains(r"\-\-state\-dir"));
}

#[test]
fn bash_completes_an_option() {
    let fence = Fence::without_daemon();
    fence.fencectl(&["manual", &fence.work]).assert_status(0);
    let script = r#"source bash-completion/completions/fencectl
        COMP_WORDS=(fencectl run --pol) COMP_CWORD=2
        _fencectl fencectl --pol run
        echo "${COMPREPLY[@]}""#;
    finish(fence.command("bash").args(["-c", script])).assert_stdout("--policy\n");
}
