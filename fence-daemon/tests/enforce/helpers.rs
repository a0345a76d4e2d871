//! fence's own processes in a session hold only what docs/processes.md says, and keep a log.

use crate::support::{Fence, User, wait_for, wait_until};
use rustix::thread::CapabilitySet as Caps;
use std::collections::BTreeMap;
use std::fs;
use std::process::Stdio;

pub type Status = BTreeMap<String, String>;

/// The pid and `/proc/PID/status` of the process of this name beside the session's agent.
pub fn helper(fence: &Fence, session: &str, name: &str) -> Option<(String, Status)> {
    let shown = fence.fencectl(&["show", session, "--json"]).json();
    let procs =
        fs::read_to_string(format!("{}/../supervisor/cgroup.procs", shown["cgroup"].as_str()?));
    procs.ok()?.lines().find_map(|pid| {
        let text = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let fields = text.lines().filter_map(|line| line.split_once(":\t"));
        let status: Status = fields.map(|(key, value)| (key.into(), value.into())).collect();
        (status["Name"] == name).then(|| (pid.to_owned(), status))
    })
}

fn capabilities(status: &Status, set: &str) -> Caps {
    Caps::from_bits_retain(u64::from_str_radix(&status[set], 16).unwrap())
}

fn filters(status: &Status) -> u32 {
    status["Seccomp_filters"].parse().unwrap()
}

fn open_files(pid: &str) -> Vec<String> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    entries
        .filter_map(|entry| Some(fs::read_link(entry.path()).ok()?.display().to_string()))
        .collect()
}

#[test]
fn each_helper_has_only_its_capabilities_and_a_filter() {
    let fence = Fence::start();
    let session = fence.session(&[]);
    let script = "getent hosts a.invalid; cat";
    let mut command = fence.ctl(&["exec", "-q", &session, "--", "sh", "-c", script]);
    let mut command = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();

    let (_, supervisor) = helper(&fence, &session, "fence-session").unwrap();
    let own = fs::read_to_string("/proc/thread-self/status").unwrap();
    assert!(!own.contains(&format!("Seccomp_filters:\t{}\n", filters(&supervisor))));
    // Each of these adds a filter to the supervisor's as its last step.
    let [monitor, resolver] = ["fence-command", "fence-resolver"].map(|name| {
        let is_filtered = |(_, status): &(_, Status)| filters(status) == filters(&supervisor) + 1;
        wait_for(name, || helper(&fence, &session, name).filter(is_filtered))
    });

    let needed = Caps::SYS_ADMIN
        | Caps::DAC_OVERRIDE
        | Caps::SETUID
        | Caps::SETGID
        | Caps::CHOWN
        | Caps::FOWNER
        | Caps::SYS_RESOURCE
        | Caps::SYS_NICE
        | Caps::KILL;
    let needed = needed & rustix::thread::capabilities(None).unwrap().permitted;
    for (status, held) in [
        (&supervisor, needed),
        (&monitor.1, Caps::KILL | Caps::DAC_OVERRIDE),
        (&resolver.1, Caps::empty()),
    ] {
        let sets =
            ["CapPrm", "CapEff", "CapInh", "CapAmb", "CapBnd"].map(|set| capabilities(status, set));
        let none = Caps::empty();
        assert_eq!(sets, [held, held, none, none, none], "{}", status["Name"]);
        assert_eq!(status["NoNewPrivs"], "1");
    }
    assert!(!resolver.1["Uid"].split('\t').any(|uid| uid == "0"), "{resolver:?}");
    for (pid, _) in [&monitor, &resolver] {
        let mut files = open_files(pid);
        let is_its_own = |file: &str| {
            file.ends_with(".log") || (*pid == resolver.0 && file.ends_with("/grants.jsonl"))
        };
        files.retain(|file| file.starts_with('/') && file != "/dev/null" && !is_its_own(file));
        assert_eq!(files, [""; 0], "it holds the supervisor's folders");
    }

    drop(command.stdin.take());
    assert!(command.wait().unwrap().success());
}

#[test]
fn what_a_supervisor_logs_reaches_the_daemons_log_as_text() {
    let fence = Fence::start_as(User::Nobody);
    let folder = fence.mkdir("~/settings");
    let session = fence.session(&["--allow-write", &format!("{folder}/tool*")]);
    // The session has a stand-in for the folder, which it can still write.
    fence.unfenced("chmod 555 ~/settings").assert_status(0);
    fence.exec(&session, r#"echo x > ~/settings/"$(printf 'tool\033[2J')""#).assert_status(0);

    let line = format!(r"cannot save the session's change to {folder}/tool\u{{1b}}[2J");
    assert!(
        fence.read(&format!("{}/sessions/{session}/supervisor.log", fence.state)).contains(&line)
    );
    fence.fencectl(&["stop", &session]).assert_status(0);
    wait_until("the line in the daemon's log", || fence.daemon_log().contains(&line));
}

#[test]
fn a_timeout_kills_every_descendant_whatever_the_mode_of_proc() {
    let fence = Fence::start();
    let session = fence.session(&[]);
    let script = "chmod 0 /proc; setsid sh -c 'sleep 20; touch survived' & sleep 60";
    let run = fence.fencectl(&["exec", "-q", "--timeout=1s", &session, "--", "sh", "-c", script]);
    assert_eq!((run.status, fence.exists("survived")), (124, false));
}
