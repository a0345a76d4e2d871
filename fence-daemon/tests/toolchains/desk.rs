//! A user who has the tools on PATH, and runs a job with fence and without.

use crate::machine::with_own_etc;
use crate::support::{Fence, NOBODY, Run, User, finish};
use rustix::mount::{MountFlags, mount};
use std::collections::BTreeMap;
use std::fs;
use std::ops::Deref;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

/// The made-up secret in every settings file.
pub const SECRET: &str = "decoy-7f3a";

/// These turn off the tools' calls to their makers.
const STAY_LOCAL: &[(&str, &str)] = &[
    ("CHECKPOINT_DISABLE", "1"),
    ("DENO_NO_UPDATE_CHECK", "1"),
    ("DOTNET_CLI_TELEMETRY_OPTOUT", "1"),
    ("DOTNET_CLI_WORKLOAD_UPDATE_NOTIFY_DISABLE", "true"),
    ("DO_NOT_TRACK", "1"),
    ("UV_PYTHON_DOWNLOADS", "never"),
];

/// A path that `install.sh` has made.
#[track_caller]
pub fn tool(below: &str) -> String {
    crate::support::installed(&format!("toolchains/{below}"))
}

pub struct Desk {
    fence: Fence,
    variables: BTreeMap<&'static str, String>,
}

/// Runs `test` with its own `/etc`, `/run` and `/tmp`, so that a bare run leaves nothing behind.
pub fn at_desk(test: impl FnOnce(&mut Desk) + Send) {
    with_own_etc(|| {
        mount("tmpfs", "/tmp", "tmpfs", MountFlags::empty(), None).unwrap();
        let fence = Fence::start_as(User::Nobody);
        // Java takes the home from the account, whatever HOME says.
        let accounts = fs::read_to_string("/etc/passwd").unwrap();
        let others = accounts.lines().filter(|line| !line.starts_with("nobody:"));
        let own = format!("nobody:x:{NOBODY}:{NOBODY}::{}:/bin/sh\n", fence.home);
        fs::write("/etc/passwd", Vec::from_iter(others.chain([&*own])).join("\n")).unwrap();

        let conda = tool("conda");
        let mut desk = Desk { fence, variables: [("PATH", "/usr/bin:/bin".into())].into() };
        desk.add_to_path(&format!("{conda}/bin"));
        desk.set("JAVA_HOME", &format!("{conda}/lib/jvm"));
        STAY_LOCAL.iter().for_each(|(name, value)| desk.set(name, value));
        let reach = desk.bare(&format!("ls {conda}"));
        assert!(reach.status == 0, "the user nobody cannot reach the tools: {}", reach.stderr);
        test(&mut desk);
    });
}

impl Deref for Desk {
    type Target = Fence;

    fn deref(&self) -> &Fence {
        &self.fence
    }
}

impl Desk {
    pub fn set(&mut self, name: &'static str, value: &str) {
        self.variables.insert(name, value.into());
    }

    pub fn add_to_path(&mut self, folder: &str) {
        self.set("PATH", &format!("{folder}:{}", self.variables["PATH"]));
    }

    /// The script, to be run without fence.
    pub fn shell(&self, script: &str) -> Command {
        let mut command = self.command("sh");
        command.args(["-ec", script]).envs(&self.variables).uid(NOBODY).gid(NOBODY);
        command
    }

    #[track_caller]
    pub fn bare(&self, script: &str) -> Run {
        finish(&mut self.shell(script))
    }

    #[track_caller]
    pub fn fenced(&self, options: &[&str], script: &str) -> Run {
        self.run_by(options, &["sh", "-ec", script], |it| finish(it.envs(&self.variables)))
    }

    /// A clean session that prints `output`, and changes the home only below the `kept` folders.
    #[track_caller]
    pub fn tidy(&self, options: &[&str], kept: &[&str], script: &str, output: &str) -> Run {
        let before = self.home_but(kept);
        let run = self.fenced(options, script);
        run.assert_clean().assert_stdout(output);
        let after = self.home_but(kept);
        let names = before.keys().chain(after.keys());
        let changed = Vec::from_iter(names.filter(|it| before.get(*it) != after.get(*it)));
        assert!(changed.is_empty(), "the session changed {changed:#?}");
        run
    }

    /// Does the job in a [tidy](Self::tidy) session, then bare, and then in a session that finds
    /// what the bare run left in the home. Each starts with the same work folder. Returns the first.
    #[track_caller]
    pub fn beside_bare(&self, options: &[&str], kept: &[&str], script: &str, output: &str) -> Run {
        let restore = self.save(&self.work);
        let first = self.tidy(options, kept, script, output);
        restore();
        self.bare(script).assert_status(0).assert_stdout(output);
        restore();
        self.tidy(options, kept, script, output);
        first
    }

    /// Returns what puts the folder back as it is now.
    pub fn save<'a>(&'a self, folder: &'a str) -> impl Fn() + 'a {
        let copy = |from: &str, to: &str| {
            finish(self.command("cp").current_dir("/").args(["-a", from, to])).assert_status(0);
        };
        let saved = self.fresh("saved", "d");
        copy(folder, &saved);
        move || {
            fs::remove_dir_all(folder).unwrap();
            copy(&saved, folder);
        }
    }

    /// Each entry of the home, with its content if it is a file.
    fn home_but(&self, kept: &[&str]) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
        let kept = Vec::from_iter(kept.iter().map(|it| PathBuf::from(self.path(it))));
        let paths = walkdir::WalkDir::new(&self.home).into_iter().map(|it| it.unwrap().into_path());
        paths
            .filter(|path| !kept.iter().any(|it| path.starts_with(it) || it.starts_with(path)))
            .map(|path| (path.clone(), fs::read(path).ok()))
            .collect()
    }
}
