//! `fencectl cp`.

use crate::site::Site;
use crate::support::{Run, finish, finish_with_input};

const TREE: &str = "mkdir -p ../outside/tree/empty ../outside/tree/$(printf %0150d 1); cd ../outside/tree
    head -c9M /dev/urandom >large; echo x >\"$(printf 'odd\\377\\n name')\"; echo >run; chmod 555 run
    touch -d 2020-01-01 run; ln -s /etc/passwd link; ln -s absent loose";

impl Site {
    /// `S:` stands for the session.
    fn cp(&self, from: &str, to: &str) -> Run {
        let place = |it: &str| it.replace("S:", &format!("{}:", self.id));
        finish(self.fence.ctl(&["cp", &place(from), &place(to)]).current_dir(&self.fence.outside))
    }
}

#[test]
fn a_folder_comes_back_as_it_went_in() {
    let site = Site::start();
    site.fence.unfenced(TREE).assert_status(0);
    site.cp("tree", "S:/tmp").assert_status(0);
    site.cp("tree", "S:/tmp").assert_status(0);
    site.cp("S:/tmp/tree", "back").assert_status(0);
    site.cp("tree/.", "S:").assert_status(0);
    site.cp("S:/tmp/tree/.", "back").assert_status(0);
    let same = "diff -r --no-dereference ../outside/tree ../outside/back && diff -r --no-dereference . ../outside/tree
        date -r ../outside/back/run +%Y; test -x ../outside/back/run";
    site.fence.unfenced(same).assert_stdout("2020\n").assert_status(0);
    assert_eq!(site.conclusion(), "clean");
}

#[test]
fn a_file_goes_to_its_name_into_a_folder_or_through_a_pipe() {
    let site = Site::start();
    site.fence.write("../outside/a", "text");
    site.fence.mkdir("d");
    for (to, lands) in [("S:b", "b"), ("S:d", "d/a"), ("S:new/", "new/a"), ("S:", "a")] {
        site.cp("a", to).assert_status(0);
        assert_eq!(site.fence.read(lands), "text");
    }
    let piped = &mut site.fence.ctl(&["cp", "-", &format!("{}:piped", site.id)]);
    finish_with_input(piped, "in").assert_status(0);
    site.cp("S:piped", "-").assert_stdout("in");
    site.cp("S:piped", ".").assert_status(0);
    assert_eq!(site.fence.read("../outside/piped"), "in");
    site.cp("S:d", "-").assert_status(0).assert_stdout_has("ustar");
    site.cp("a", "b").assert_status(2).assert_stderr_has("ID:PATH");
    site.cp("absent", "S:").assert_status(2).assert_stderr_has("cannot read absent on this side");
    site.cp("S:absent", "c").assert_status(2).assert_stderr_has("No such file");
    site.cp("S:~/.bash_history", "c").assert_status(1).assert_stderr_has("[shell-history]");
    site.cp("a", "S:/etc").assert_status(1).assert_stderr_has("/etc/a [default-write]");
    assert!(!site.fence.exists("../outside/c"));
}

#[test]
fn a_denied_file_is_left_out_of_a_folder_and_is_no_violation() {
    let site = Site::prepared(|fence| {
        fence.write("~/.aws/credentials", "decoy");
        fence.write("~/notes", "fine");
        serde_json::json!({})
    });
    site.cp("S:~", "home")
        .assert_status(0)
        .assert_stderr_has("left out")
        .assert_stderr_has(".bash_history");
    finish(site.fence.command("grep").args(["-rhE", "fine|decoy", "../outside/home"]))
        .assert_stdout("fine\n");
    assert_eq!(site.conclusion(), "clean");
}

#[test]
fn nothing_is_written_through_a_link_from_an_earlier_copy() {
    let site = Site::start();
    let victim = site.fence.write("~/victim/file", "old");
    site.sh(&format!("mkdir d; ln -s {victim} d/file; ln -s ~/victim d/folder; cp /bin/true d/suid; chmod 4755 d/suid"));
    site.cp("S:d", "copy").assert_status(0);
    site.fence.unfenced("test -u ../outside/copy/suid").assert_status(1);
    site.sh("rm d/file d/folder; mkdir d/folder; echo new | tee d/file d/folder/file");
    site.cp("S:d/.", "copy").assert_status(2).assert_stderr_has("a link is in its place");
    site.cp("S:d/file", "copy/folder/file").assert_status(2).assert_stderr_has("link");
    assert_eq!(
        (site.fence.read(&victim), site.fence.read("../outside/copy/file")),
        ("old".into(), "new\n".into())
    );
}
