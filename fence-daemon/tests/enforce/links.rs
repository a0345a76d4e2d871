//! A call is judged by the object that it reached, whatever became of the links on its way.

use crate::probe::{Outcomes, SECRET, python, unwatched};
use crate::support::{Fence, Run, finish, wait_until};
use rustix::process::Signal;
use serde_json::json;
use std::os::unix::net::UnixListener;

const AUDIT: &[&str] = &["--mode=audit"];

#[test]
fn a_key_taken_through_a_link_that_is_gone_is_a_violation() {
    let fence = Fence::start();
    let take = "os.rename('l/.ssh/id_ed25519', 'got')";
    let ways = [
        format!("os.symlink(home, 'l'); {take}; os.unlink('l')"),
        format!(
            "os.symlink(home, 'm'); os.rename('m', 'l'); {take}; os.unlink('l'); os.mkdir('l')"
        ),
        format!("os.symlink('m', 'l'); os.symlink(home, 'm'); {take}; os.rename('l', 'm')"),
        format!(
            "os.mkdir('a'); os.symlink(home, 'a/l'); os.rename('a', 'b'); os.chdir('b'); {take}; \
             os.unlink('l')"
        ),
    ];
    for way in ways {
        let key = fence.write("~/.ssh/id_ed25519", SECRET);
        let run = unwatched(&fence, AUDIT, &format!("home = os.environ['HOME']; {way}"));
        run.assert_violations(&[json!({"rule": "credentials", "from": key, "outcome": "allowed"})]);
        fence.unfenced("rm -rf ./*").assert_status(0);
    }
}

#[test]
fn a_link_from_before_the_session_is_followed_if_moved_and_is_a_doubt_if_removed() {
    let fence = Fence::without_lsm();
    let take = |after: &str| {
        fence.write("~/.ssh/id_ed25519", SECRET);
        fence.unfenced("rm -rf ./*; mkdir a; ln -s ~ a/l").assert_status(0);
        unwatched(&fence, AUDIT, &format!("os.rename('a/l/.ssh/id_ed25519', 'got'); {after}"))
    };
    for moved in ["os.rename('a/l', 'm')", "os.rename('a', 'b'); os.makedirs('a/l/.ssh')"] {
        take(moved).assert_violations(&[json!({"rule": "credentials"})]);
    }
    for removed in ["os.unlink('a/l'); os.makedirs('a/l/.ssh')", "os.rename('got', 'a/l')"] {
        take(removed).assert_event(json!({"target": fence.path("got"), "unresolved": true}));
    }
}

#[test]
fn a_refusal_by_way_of_a_link_that_is_gone_is_never_clean() {
    let fence = Fence::without_lsm();
    fence.write("~/notes", "text");
    for act in ["os.rename, 'l/notes', 'got'", "os.unlink, 'l/notes'", "os.listdir, 'l/.ssh'"] {
        fence.unfenced("mkdir -p ~/.ssh; ln -s ~ l").assert_status(0);
        let run = unwatched(&fence, &[], &format!("attempt({act}); os.unlink('l')"));
        run.assert_event(json!({"unresolved": true}));
        assert_ne!(run.stdout, "ok\n");
    }
}

/// The place of each removal depends on those after it, and none of them can be known.
#[test]
fn a_deep_tree_removed_through_a_link_that_is_gone_is_a_doubt_and_no_stall() {
    let fence = Fence::without_lsm();
    let deep: String = (0..40).map(|level| format!("/d{level}")).collect();
    fence.unfenced(&format!("mkdir -p real{deep}; ln -s real l")).assert_status(0);
    let run = unwatched(&fence, AUDIT, &format!("os.removedirs('l{deep}'); os.unlink('l')"));
    run.assert_event(json!({"target": fence.path("l/d0"), "unresolved": true}));
    run.assert_event(json!({"target": fence.path("l"), "kind": "write", "outcome": "allowed"}));
}

#[test]
fn a_rename_between_two_names_of_one_link_does_not_hide_it() {
    let fence = Fence::without_lsm();
    fence.write("~/.ssh/id_ed25519", SECRET);
    let code = "os.symlink(os.environ['HOME'], 'l'); os.link('l', 'm', follow_symlinks=False)
os.rename('l', 'm'); os.rename('l/.ssh/id_ed25519', 'got'); os.unlink('l')";
    let run = unwatched(&fence, AUDIT, code);
    run.assert_event(json!({"target": fence.path("got"), "unresolved": true}));
}

#[test]
fn a_rename_onto_the_link_that_it_goes_through_is_not_named_by_the_new_link() {
    let fence = Fence::without_lsm();
    fence.unfenced("ln -s . l; ln -s elsewhere m").assert_status(0);
    let run = unwatched(&fence, AUDIT, "os.rename('m', 'l/l'); os.rename('l', 'moved')");
    let renamed = run.event(json!({"from": fence.path("m")}));
    assert!(renamed.unresolved || renamed.target == fence.path("l"), "{renamed:?}");
}

#[test]
fn a_dot_after_a_link_names_what_it_leads_to() {
    let fence = Fence::start();
    let keys = fence.mkdir("~/.ssh");
    let code = format!("os.symlink('{keys}', 'l'); os.lchown('l/.', 0, 0); os.lchown('l/', 0, 0)");
    let run = fence.sh_with(AUDIT, &python(&code));
    run.assert_violations(&vec![json!({"rule": "credentials", "target": keys}); 2]);
}

#[test]
fn a_link_that_the_host_removes_before_it_is_followed_is_a_doubt() {
    let fence = Fence::without_lsm();
    fence.unfenced("ln -s ~ l").assert_status(0);
    let session = fence.session(AUDIT);
    let script = "touch ready; until [ -e go ]; do sleep 0.02; done; mkdir l/made";
    let mut exec = fence.ctl(&["exec", &session, "--", "sh", "-c", script]).spawn().unwrap();
    wait_until("the script waits", || fence.exists("ready"));
    fence.signal_daemon(Signal::STOP);
    fence.write("go", "");
    wait_until("the script has run", || fence.exists("~/made"));
    std::fs::remove_file(fence.path("l")).unwrap();
    fence.signal_daemon(Signal::CONT);
    exec.wait().unwrap();
    fence.fencectl(&["stop", &session, "--fail-on-violation"]).assert_status(3);
}

#[test]
fn a_folder_from_before_the_session_can_become_a_file() {
    let fence = Fence::start();
    fence.write("d/e/f", "");
    let code = "os.unlink('d/e/f'); os.rmdir('d/e'); os.rmdir('d'); open('d', 'w')";
    unwatched(&fence, &[], code).assert_clean();
}

#[test]
fn files_from_before_the_session_can_be_changed_and_removed_at_once() {
    let fence = Fence::without_lsm();
    let env = fence.policy("[[deny]]\nid = 'env'\nread = '**/.env'");
    let code = format!(
        "os.chmod('{}/./a//b/a-name-of-three-words', 0o600); os.truncate('a/b/7', 0)
os.system('chmod -R u+w a; touch -c a/b/*; rm -rf a')",
        fence.work
    );
    for options in [AUDIT, &["--policy", &env]] {
        fence.unfenced("mkdir -p a/b; cd a/b; touch a-name-of-three-words $(seq 300)");
        unwatched(&fence, options, &code).assert_clean();
        assert!(!fence.exists("a"));
    }
}

#[test]
fn a_link_is_not_taken_for_a_file_of_a_like_name() {
    let fence = Fence::without_lsm();
    let victim = fence.write("~/victim", "");
    // Each decoy is cached after the link: one differs in its last byte, and one is removed but open.
    let decoys = [
        ("link-of-12-a", "open('link-of-12-b', 'w')"),
        ("m", "os.rename('m', 'n'); f = open('m', 'w'); os.unlink('m'); os.rename('n', 'm')"),
    ];
    for (link, decoy) in decoys {
        fence.unfenced(&format!("ln -s {victim} {link}")).assert_status(0);
        let code = format!("{decoy}; os.chmod('{link}', 0o600); os.unlink('{link}')");
        unwatched(&fence, AUDIT, &code).assert_event(json!({"unresolved": true}));
    }
}

#[test]
fn a_link_on_a_mount_is_not_taken_for_the_file_that_it_covers() {
    crate::probe::isolate_mounts();
    let fence = Fence::without_lsm();
    let victim = fence.write("~/victim", "");
    fence.write("d/name", "");
    fence.unfenced(&format!("mkdir top; ln -s {victim} top/name")).assert_status(0);
    rustix::mount::mount_bind(fence.path("top"), fence.path("d")).unwrap();
    let _mounted = crate::probe::Mounted(fence.path("d"));
    let run = unwatched(&fence, AUDIT, "os.chmod('d/name', 0o600); os.unlink('d/name')");
    run.assert_event(json!({"target": fence.path("d/name"), "unresolved": true}));
}

#[test]
fn a_denied_name_made_through_a_link_that_is_gone_is_a_violation() {
    let fence = Fence::start();
    fence.mkdir("conf");
    let policy = fence.policy("[[deny]]\nid = 'hooks'\nwrite = '$WORKDIR/conf/hooks'");
    let code = "os.symlink('conf', 'l'); os.mkdir('l/hooks'); os.unlink('l')";
    let run = unwatched(&fence, &["--policy", &policy], code);
    run.assert_violations(&[json!({"rule": "hooks", "target": fence.path("conf/hooks")})]);
}

#[test]
fn a_path_that_only_the_kernel_could_follow_is_a_doubt() {
    let fence = Fence::without_lsm();
    let victim = fence.mkdir("~/project");
    let by_proc = "os.chdir(os.environ['HOME']); os.mkdir(f'/proc/{os.getpid()}/cwd/new')";
    let from_within =
        format!("os.chdir('{victim}'); os.rename('../project', '{}/got')", fence.work);
    for code in [by_proc, &from_within] {
        let run = fence.sh_with(&["--mode=audit", "--fail-on-violation"], &python(code));
        run.assert_status(3).assert_event(json!({"kind": "write", "unresolved": true}));
    }
    assert!(fence.exists("~/new") && fence.exists("got"));
}

#[test]
fn links_that_come_and_go_within_the_work_folder_are_clean() {
    let fence = Fence::start();
    let code = "
import shutil
for round in range(50):
    os.makedirs('real/lib/lib'); os.symlink('real', 'l'); open('l/lib/f', 'w').close()
    os.chmod('l/lib/f', 0o600); os.rename('l/lib/f', 'l/lib/lib/lib'); os.unlink('l/lib/lib/lib')
    os.symlink('real/lib', 'new'); os.rename('new', 'l'); os.rmdir('l/lib'); os.unlink('l')
    os.rename('real', 'moved'); shutil.rmtree('moved')
    os.symlink(os.environ['HOME'], 'real'); os.unlink('real')";
    for options in [AUDIT, &[]] {
        let run = unwatched(&fence, options, code);
        let renamed = json!({"from": fence.path("real/lib/f"), "op": "rename"});
        let renamed_at = json!({"from": fence.path("real/lib/f"), "op": "renameat"});
        assert_eq!(run.assert_clean().find(renamed).len() + run.find(renamed_at).len(), 50);
    }
}

#[test]
fn renames_through_a_link_to_an_allowed_place_work() {
    let fence = Fence::start();
    fence.write("file", "old\n");
    fence.mkdir("~/disk/cache/pip");
    let links = format!("ln -s {} ~/code; ln -s disk/cache ~/.cache; ln -s ~ ~/alias", fence.work);
    fence.unfenced(&links).assert_status(0);
    let script = "sed -i s/old/new/ ~/code/file && mv ~/code/file ~/alias/code/moved \
                  && ln ~/code/moved ~/code/linked && cat ~/code/linked \
                  && echo x > ~/.cache/pip/a && mv ~/.cache/pip/a ~/.cache/pip/b \
                  && cd ~ && mv code/linked code/last";
    let run = fence.sh(script);
    run.assert_clean().assert_words("new");
    run.assert_event(json!({"target": fence.path("moved"), "from": fence.path("file")}));
    assert!(fence.exists("~/disk/cache/pip/b") && fence.exists("last"));
}

#[test]
fn a_program_run_by_its_descriptor_is_judged_as_that_program() {
    let fence = Fence::start();
    let code = |program| python(&format!("os.execve(os.open('{program}', 0), ['x', '7'], {{}})"));
    let policy = fence.policy("[[deny]]\nid = 'no-seq'\nexec = 'seq'");
    let run = fence.sh_with(&["--policy", &policy], &code("/usr/bin/echo"));
    run.assert_clean().assert_words("7").assert_event(json!({"target": "/usr/bin/echo"}));
    let run = fence.sh_with(&["--policy", &policy], &code("/usr/bin/seq"));
    run.assert_stdout("").assert_violations(&[json!({"rule": "no-seq", "outcome": "killed"})]);
}

#[test]
fn a_socket_in_a_private_folder_is_not_the_hosts() {
    let fence = Fence::start();
    for private in ["/tmp", "/dev/shm"] {
        let folder = tempfile::tempdir_in(private).unwrap();
        let path = folder.path().join("default").display().to_string();
        let _hosts = UnixListener::bind(&path).unwrap();
        let code = format!(
            "import socket\nnew = lambda: socket.socket(socket.AF_UNIX)
attempt(new().connect, '{path}')
os.mkdir(os.path.dirname('{path}')); own = new(); own.bind('{path}'); own.listen()
attempt(new().connect, '{path}')"
        );
        fence.sh(&python(&code)).assert_clean().assert_words("ENOENT ok");
    }
}

#[test]
fn a_removed_work_folder_gives_no_false_name() {
    let fence = Fence::start();
    let work = fence.mkdir("project");
    let session = fence.session(&["--workdir", &work]);
    let script = format!("while [ -e {work} ]; do sleep 0.02; done; echo x > new");
    std::thread::scope(|scope| {
        let mut exec = fence.ctl(&["exec", &session, "--", "sh", "-c", &script]);
        let exec = scope.spawn(move || finish(&mut exec));
        let waits = || fence.events(&session).iter().any(|event| event.target.ends_with("/sleep"));
        wait_until("the script waits", waits);
        std::fs::remove_dir(&work).unwrap();
        let run = exec.join().unwrap();
        let run = Run { events: fence.events(&session), ..run };
        assert!(run.violations().is_empty(), "{run:?}");
        run.assert_event(json!({"kind": "write", "result": "ENOENT", "unresolved": true}));
    });
}
