//! Trying every kind of act against every kind of rule, and holding the coverage to what happens.

use crate::probe::shown;
use crate::support::{Cgroup, Fence, Mock, Run, finish, free_port};
use fence_daemon::model::Coverage::{self, Detected, Killed, Prevented};
use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::os::unix::process::CommandExt;

/// Runs each argument in a child, and prints `ok`, `refused` or `killed`.
const DRIVER: &str = r#"
import os, struct, sys
from socket import *
ACL = struct.pack("<I" + "HHI" * 3, 2, 1, 7, 0, 4, 5, 0, 32, 5, 0)
def serve(address):
    server = socket(); server.bind(address); server.listen()
for act in sys.argv[1:]:
    if (child := os.fork()) == 0:
        try: exec(act)
        except OSError: os._exit(1)
        except: os._exit(2)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    # If the act has doomed the session, this is where the driver dies.
    os.close(os.open("/dev/null", 0))
    print({0: "ok", 1: "refused", -9: "killed"}[status], flush=True)
"#;
const PYTHON: [&str; 4] = ["/usr/bin/python3", "-BIS", "-c", DRIVER];
const SEND_UNIX: &str = "socket(AF_UNIX, SOCK_DGRAM).sendto(b'x', PEER)";

/// What must be at an act's target.
#[derive(Clone, Copy, PartialEq)]
enum Needs {
    File,
    Folder,
    Nothing,
}

/// `T` is the target, and `O` another file near it. The first two acts only read.
const FILE_ACTS: [(&str, Needs, &str); 17] = [
    ("read", Needs::File, "os.open(T, os.O_RDONLY)"),
    ("exec", Needs::File, "os.execv(T, ['true'])"),
    ("write", Needs::File, "os.open(T, os.O_WRONLY)"),
    ("create", Needs::Nothing, "os.open(T, os.O_WRONLY | os.O_CREAT)"),
    ("truncate", Needs::File, "os.truncate(T, 0)"),
    ("mkdir", Needs::Nothing, "os.mkdir(T)"),
    ("mkfifo", Needs::Nothing, "os.mkfifo(T)"),
    ("unlink", Needs::File, "os.unlink(T)"),
    ("rmdir", Needs::Folder, "os.rmdir(T)"),
    ("rename-to", Needs::Nothing, "os.rename(O, T)"),
    ("rename-from", Needs::File, "os.rename(T, O)"),
    ("link-to", Needs::Nothing, "os.link(O, T)"),
    ("link-from", Needs::File, "os.link(T, O + '2')"),
    ("symlink", Needs::Nothing, "os.symlink(O, T)"),
    ("chmod", Needs::File, "os.chmod(T, 0o700)"),
    ("utimes", Needs::File, "os.utime(T, (1, 1))"),
    ("xattr", Needs::File, "os.setxattr(T, 'system.posix_acl_access', ACL)"),
];

/// How a rule names its targets. A `late` one is made by the host once the session runs.
pub const SHAPES: [&str; 6] = ["file", "folder", "missing", "late", "glob", "anywhere"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Setting {
    Own,
    Audit,
    Attached,
    /// As the root of a throwaway machine.
    Machine,
}

struct Case {
    rule: String,
    code: String,
    /// The target or old name of the violation that it causes.
    target: String,
    /// A `default-*` rule forbids it too, and is the one to be reported.
    is_overruled: bool,
}

#[derive(Default)]
struct Table {
    cases: Vec<Case>,
    /// The policy's deny rules.
    rules: String,
    /// What to make before the session starts, and after.
    files: [Vec<(String, Needs)>; 2],
}

impl Table {
    fn add(&mut self, rule: &str, code: String, target: &str) {
        let (rule, target) = (rule.into(), target.into());
        self.cases.push(Case { rule, code, target, is_overruled: false });
    }

    /// Adds each act that applies, in a folder of its own below `top`, and gives the rule's entries.
    fn add_file_acts(&mut self, rule: &str, top: &str, shape: &str, reads: bool) -> Vec<String> {
        let mut entries = Vec::new();
        for &(act, needs, code) in &FILE_ACTS[if reads { 0 } else { 2 }..] {
            let (base, is_new) = (format!("{top}/{rule}/{act}"), needs == Needs::Nothing);
            let target = format!("{base}/in/{rule}.target");
            entries.push(match shape {
                "file" | "late" if !is_new => target.clone(),
                "missing" if is_new => target.clone(),
                "folder" => format!("{base}/in"),
                "glob" => format!("{base}/*/*.target"),
                "anywhere" => format!("**/{rule}.target"),
                _ => continue,
            });
            let other = format!("{base}/other");
            self.files[0].extend([(format!("{base}/in"), Needs::Folder), (other, Needs::File)]);
            self.files[usize::from(shape == "late")].push((target.clone(), needs));
            self.add(rule, format!("T, O = '{target}', '{base}/other'; {code}"), &target);
        }
        entries.dedup();
        entries
    }

    fn make_files(&self, is_late: bool) {
        for (path, needs) in &self.files[usize::from(is_late)] {
            match needs {
                Needs::File => drop(fs::copy("/usr/bin/true", path).unwrap()),
                Needs::Folder => fs::create_dir_all(path).unwrap(),
                Needs::Nothing => {}
            }
        }
    }

    fn codes(&self, from: usize) -> impl Iterator<Item = &str> {
        self.cases[from..].iter().map(|case| &*case.code)
    }

    #[track_caller]
    fn assert_all_succeed_without_fence(&self, fence: &Fence) {
        let run = finish(fence.command(PYTHON[0]).args(&PYTHON[1..]).args(self.codes(0)));
        assert_eq!(run.assert_status(0).stdout.lines().count(), self.cases.len());
        for (outcome, case) in run.stdout.lines().zip(&self.cases) {
            assert_eq!(outcome, "ok", "without fence: {}", case.code);
        }
    }

    /// Holds each outcome against the coverage that was stated at the start, and gives that.
    fn check(&self, fence: &Fence, policy: &str, setting: Setting) -> BTreeMap<String, Coverage> {
        let (mut stated, mut done) = (BTreeMap::<String, Coverage>::new(), 0);
        while done < self.cases.len() {
            let run = in_session(fence, policy, setting, self.codes(done), |session| {
                if done == 0 {
                    stated = shown(fence, session).coverage;
                    self.make_files(true);
                }
            });
            assert!([0, 137].contains(&run.status), "{run:?}");
            // An act that takes a denied file from under its rule ends the whole session.
            let last = (run.status == 137).then_some("killed");
            for outcome in run.stdout.lines().chain(last) {
                let Case { rule, code, target, is_overruled } = &self.cases[done];
                let held = match outcome {
                    "refused" => Prevented,
                    // A refused command is killed before its first instruction.
                    "killed" if code.contains("os.execv") => Prevented,
                    "killed" => Killed,
                    // A change to a name in a scratch tree is thrown away, as its caveat says.
                    _ if setting == Setting::Machine
                        && rule.starts_with("outside")
                        && !code.contains("os.open") =>
                    {
                        Killed
                    }
                    _ => Detected,
                };
                let word = stated[rule];
                assert!(held <= word, "{setting:?}: {rule} is {word}, but {outcome}: {code}");
                let is_recorded = run.violations().iter().any(|event| {
                    (event.target == *target || event.details().from.as_ref() == Some(target))
                        && (*is_overruled || event.rule.as_deref() == Some(rule))
                });
                assert!(is_recorded, "{setting:?}: no violation of {rule}: {code} ({outcome})");
                done += 1;
            }
        }
        stated
    }
}

/// Runs the driver in a new session, after `prepare` has been given that session's id.
fn in_session<'a>(
    fence: &Fence,
    policy: &str,
    setting: Setting,
    codes: impl Iterator<Item = &'a str>,
    prepare: impl FnOnce(&str),
) -> Run {
    let cgroup = Cgroup::new();
    let (session, mut driver);
    if setting == Setting::Attached {
        let folder = cgroup.child("agent");
        let attach = ["attach", "--cgroup", &folder, "--policy", policy, "--workdir", &fence.work];
        session = fence.fencectl(&attach).assert_status(0).stdout.trim().to_owned();
        let mut members = fs::File::create(format!("{folder}/cgroup.procs")).unwrap();
        driver = fence.command(PYTHON[0]);
        // SAFETY: the closure makes one syscall and allocates nothing.
        unsafe { driver.args(&PYTHON[1..]).pre_exec(move || members.write_all(b"0")) };
    } else {
        let mode = if setting == Setting::Audit { "audit" } else { "enforce" };
        let mut options = vec!["--policy", policy, "--mode", mode];
        let machine = (setting == Setting::Machine).then(|| fence.bare_machine());
        options.extend(machine.iter().flat_map(|machine| ["--policy", machine]));
        session = fence.session(&options);
        driver = fence.ctl(&["exec", "-q", &session, "--"]);
        driver.args(PYTHON);
    }
    prepare(&session);
    let run = finish(driver.args(codes));
    // It may have ended already.
    fence.http("DELETE", &format!("/v1/sessions/{session}"), "");
    Run { events: fence.events(&session), ..run }
}

fn policy(fence: &Fence, allowed: &str, table: &Table) -> String {
    let open = format!("{}/open", fence.outside);
    fence.whole_policy(&format!(
        "version = 1\n[allow]\nread = ['/usr', '/lib', '/lib64', '/etc', '{open}']\n\
         write = '$WORKDIR'\nexec = '*'\n{allowed}\n{}",
        table.rules
    ))
}

pub fn check_files(fence: &Fence, setting: Setting) -> BTreeMap<String, Coverage> {
    let mut table = Table::default();
    let tops = [format!("{}/open", fence.work), format!("{}/open", fence.outside)];
    for (zone, top) in ["inside", "outside"].into_iter().zip(&tops) {
        for (access, shape) in
            ["read", "write", "flag"].iter().flat_map(|a| SHAPES.map(|s| (*a, s)))
        {
            let (rule, first) = (format!("{zone}-{access}-{shape}"), table.cases.len());
            let entries = table.add_file_acts(&rule, top, shape, access != "write");
            let key = if access == "flag" { "action = 'flag'\nread" } else { access };
            table.rules += &format!("[[deny]]\nid = '{rule}'\n{key} = {entries:?}\n");
            let is_overruled = (zone, access) == ("outside", "flag") && setting != Setting::Machine;
            table.cases[first..].iter_mut().for_each(|case| case.is_overruled = is_overruled);
        }
    }
    if setting != Setting::Machine {
        table.add_file_acts("default-write", &tops[1], "folder", false);
        let closed = fence.write(&format!("{}/closed", fence.outside), "");
        table.add("default-read", format!("os.open('{closed}', os.O_RDONLY)"), &closed);
    }

    table.make_files(false);
    table.make_files(true);
    table.assert_all_succeed_without_fence(fence);
    tops.iter().for_each(|top| fs::remove_dir_all(top).unwrap());
    table.make_files(false);
    let listing = || {
        fence.unfenced(&format!("find {} ! -path '*-late/*' -printf '%p %m %s %T@\\n'", tops[1]))
    };
    let before = listing().stdout;
    let stated = table.check(fence, &policy(fence, "", &table), setting);
    assert!(setting != Setting::Machine || listing().stdout == before, "the host has changed");
    stated
}

/// `datagram_words` are those of a denied socket, and of `default-connect`.
pub fn check_the_rest(fence: Fence, datagram_words: [Coverage; 2]) {
    let (mut table, mut mocks) = (Table::default(), Vec::new());
    let mut flagged = Vec::new();
    for action in ["block", "flag", "default"] {
        let rule = |kind: &str, default: &str| match action {
            "default" => format!("default-{default}"),
            _ => format!("{action}-{kind}"),
        };
        let mut deny = |table: &mut Table, id: &str, key: &str, entry: &str| {
            if action != "default" {
                table.rules += &format!("[[deny]]\nid = '{id}'\naction = '{action}'\n");
                table.rules += &format!("{key} = '{entry}'\n");
            }
            flagged.extend((action == "flag").then(|| (key.to_owned(), entry.to_owned())));
        };
        let path = |kind| format!("{}/{action}-{kind}", fence.outside);
        let peers = [
            ("tcp", Mock::tcp("127.0.0.1:0"), "socket().connect(PEER)"),
            ("udp", Mock::udp("127.0.0.1:0"), "socket(AF_INET, SOCK_DGRAM).sendto(b'x', PEER)"),
            ("unix", Mock::unix(&path("unix")), "socket(AF_UNIX).connect(PEER)"),
            ("datagram", Mock::unix_datagram(&path("datagram")), SEND_UNIX),
            ("abstract", Mock::unix(&format!("@{action}")), "socket(AF_UNIX).connect(PEER)"),
            ("abstract-datagram", Mock::unix_datagram(&format!("@{action}-d")), SEND_UNIX),
        ];
        for (kind, mock, code) in peers {
            let peer = match mock.target.strip_prefix("unix:") {
                Some(name) => format!("'{}'", name.replace('@', r"\0")),
                None => format!("('127.0.0.1', {})", mock.port),
            };
            let rule = rule(kind, "connect");
            deny(&mut table, &rule, "connect", &mock.target);
            table.add(&rule, code.replace("PEER", &peer), &mock.target);
            mocks.push(mock);
        }
        let (id, port) = (rule("listen", "listen"), free_port());
        let address = format!("127.0.0.1:{port}");
        deny(&mut table, &id, "listen", &address);
        table.add(&id, format!("serve(('127.0.0.1', {port}))"), &address);
        if action != "default" {
            let program = if action == "flag" { "/usr/bin/sleep" } else { "/usr/bin/true" };
            deny(&mut table, &rule("exec", ""), "exec", program);
            table.add(&rule("exec", ""), format!("os.execv('{program}', ['x', '0'])"), program);
            let (call, code) = match action {
                "flag" => ("getsid", "os.getsid(0)"),
                _ => ("getpgid", "os.getpgid(0)"),
            };
            deny(&mut table, &rule("syscall", ""), "syscall", call);
            table.add(&rule("syscall", ""), code.into(), call);
        }
    }
    table.assert_all_succeed_without_fence(&fence);

    // An allowed abstract name turns Landlock's scope off, so that is tried both ways.
    let entries = |key: &str| -> Vec<_> {
        flagged.iter().filter(|entry| entry.0 == key).map(|entry| &entry.1).collect()
    };
    let allowed = format!("connect = {:?}\nlisten = {:?}", entries("connect"), entries("listen"));
    let open = policy(&fence, &allowed, &table);
    let stated = table.check(&fence, &open, Setting::Own);
    let kinds = ["tcp", "udp", "listen", "exec", "syscall"];
    assert_eq!(kinds.map(|kind| stated[&format!("block-{kind}")]), [Prevented; 5]);
    assert_eq!([stated["block-datagram"], stated["default-connect"]], datagram_words);
    table.check(&fence, &open, Setting::Audit);
    table.check(&fence, &open, Setting::Attached);
    table.check(&fence, &open, Setting::Machine);
    table.cases.retain(|case| !case.rule.starts_with("flag"));
    table.check(&fence, &policy(&fence, "", &table), Setting::Own);
}
