//! One test's scratch folders, and commands run in them.

use super::{Run, binary, finish, isolate_network, parse_events};
use fence_daemon::model::Event;
use parking_lot::Mutex;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, lchown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU32, Ordering};

/// The uid and gid of the non-root test user.
pub const NOBODY: u32 = 65534;

/// Only the system's own tools, so that a test does not depend on who runs it.
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum User {
    Root,
    Nobody,
}

/// A daemon with its own state, home and work folder. Paths are strings, for use in scripts.
///
/// Dropping it ends its sessions, stops the daemon and fails the test if anything is left.
pub struct Fence {
    /// Holds all the others.
    pub root: String,
    pub state: String,
    pub socket: String,
    pub home: String,
    pub work: String,
    /// A folder that anyone can write, but not from a session.
    pub outside: String,
    /// Whom `sh`, `run` and `unfenced` run as.
    pub user: User,
    pub(super) daemon: Mutex<Option<Child>>,
    pub(super) daemon_args: Mutex<Vec<String>>,
    /// The folder of another build's programs, if those are in use.
    build: Mutex<Option<PathBuf>>,
    files: AtomicU32,
    _scratch: tempfile::TempDir,
}

impl Fence {
    pub fn start() -> Self {
        Self::with_args(&[])
    }

    /// With further arguments for the daemon.
    pub fn with_args(arguments: &[&str]) -> Self {
        let fence = Self::without_daemon();
        fence.start_daemon(arguments);
        fence
    }

    /// With this text as the daemon's config file.
    pub fn with_config(text: &str) -> Self {
        let fence = Self::without_daemon();
        fence.start_daemon(&["--config", &fence.write(&fence.fresh("config", "toml"), text)]);
        fence
    }

    /// For a test of what stands in for BPF LSM.
    pub fn without_lsm() -> Self {
        Self::with_config("bpf_lsm = 'off'")
    }

    /// Whether new sessions get the BPF LSM layer. That depends on the kernel.
    pub fn has_lsm(&self) -> bool {
        self.get("/metrics").body.contains(r#"bpf_lsm="on""#)
    }

    /// With a home and work folder that belong to `user`, and commands that run as it.
    pub fn start_as(user: User) -> Self {
        let mut fence = Self::start();
        fence.set_user(user);
        fence
    }

    /// Only the folders and the network namespace. A daemon that `fencectl` starts by itself is
    /// stopped at the end like any other.
    pub fn without_daemon() -> Self {
        // Not in /tmp, of which a session has its own.
        Self::in_folder(tempfile::Builder::new().prefix("fence-").tempdir_in("/var/tmp").unwrap())
    }

    /// Like [`Self::without_daemon`], in a folder that the caller has chosen.
    pub fn in_folder(scratch: tempfile::TempDir) -> Self {
        isolate_network();
        let root = scratch.path().canonicalize().unwrap().into_os_string().into_string().unwrap();
        let folder = |name: &str, mode| {
            let path = format!("{root}{name}");
            fs::create_dir_all(&path).unwrap();
            fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
            path
        };
        Self {
            state: folder("/state", 0o755),
            socket: folder("/run", 0o755) + "/fence.sock",
            home: folder("/home", 0o777),
            work: folder("/work", 0o777),
            outside: folder("/outside", 0o777),
            root: folder("", 0o755),
            user: User::Root,
            daemon: Mutex::default(),
            daemon_args: Mutex::default(),
            build: Mutex::default(),
            files: AtomicU32::default(),
            _scratch: scratch,
        }
    }

    /// From now on, starts the programs in this folder, or with `None` those under test.
    pub fn use_build(&self, folder: Option<PathBuf>) {
        *self.build.lock() = folder;
    }

    pub(super) fn program(&self, name: &str) -> PathBuf {
        self.build.lock().as_ref().map_or_else(|| binary(name), |folder| folder.join(name))
    }

    /// Hands the home, the work folder and the outside folder to `user`.
    pub fn set_user(&mut self, user: User) {
        self.user = user;
        for folder in [&self.home, &self.work, &self.outside] {
            for entry in walkdir::WalkDir::new(folder) {
                self.hand_over(entry.unwrap().path());
            }
        }
    }

    fn hand_over(&self, path: &Path) {
        let id = Some(if self.user == User::Nobody { NOBODY } else { 0 });
        lchown(path, id, id).unwrap();
    }

    /// The absolute form of `~/NAME`, of a name in the work folder, or of an absolute path.
    pub fn path(&self, name: &str) -> String {
        match name.strip_prefix('~') {
            Some(below) => format!("{}{below}", self.home),
            None if name.starts_with('/') => name.to_owned(),
            None => format!("{}/{name}", self.work),
        }
    }

    /// Makes a folder and its parents, and returns its path. Names are as for [`Self::path`].
    pub fn mkdir(&self, name: &str) -> String {
        let path = self.path(name);
        assert!(path.starts_with(&self.root), "{path} is outside the scratch folder");
        let absent: Vec<_> = Path::new(&path).ancestors().take_while(|p| !p.exists()).collect();
        fs::create_dir_all(&path).unwrap();
        absent.into_iter().for_each(|folder| self.hand_over(folder));
        path
    }

    /// Writes a file, with its folders, and returns its path. One that starts with `#!` can be run.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        self.mkdir(path.rsplit_once('/').unwrap().0);
        fs::write(&path, &content).unwrap();
        let mode = if content.as_ref().starts_with(b"#!") { 0o755 } else { 0o644 };
        fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
        self.hand_over(Path::new(&path));
        path
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        let path = self.path(name);
        fs::read_to_string(&path).unwrap_or_else(|error| panic!("cannot read {path}: {error}"))
    }

    pub fn exists(&self, name: &str) -> bool {
        fs::symlink_metadata(self.path(name)).is_ok()
    }

    /// A path beside the work folder that nothing has used yet.
    pub fn fresh(&self, stem: &str, extension: &str) -> String {
        format!("{}/{stem}-{}.{extension}", self.root, self.files.fetch_add(1, Ordering::Relaxed))
    }

    /// Writes a policy that extends `default` with `text`, and returns its path.
    pub fn policy(&self, text: &str) -> String {
        self.whole_policy(&format!("version = 1\nextends = [\"default\"]\n{text}"))
    }

    /// A policy that gives any other a root of its own.
    pub fn bare_machine(&self) -> String {
        self.whole_policy("version = 1\nsudo = true\n[allow]\nscratch = '/'")
    }

    /// Writes `text` as a policy file, and returns its path.
    pub fn whole_policy(&self, text: &str) -> String {
        self.write(&self.fresh("policy", "toml"), text)
    }

    /// Any program, as root, in the work folder, with a small fixed environment.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().current_dir(&self.work);
        command.envs([
            ("PATH", PATH),
            ("HOME", &self.home),
            ("LANG", "C.UTF-8"),
            ("TERM", "xterm"),
        ]);
        command
    }

    /// `fencectl` as root, aimed at this daemon.
    pub fn ctl(&self, arguments: &[&str]) -> Command {
        self.aim(self.command(self.program("fencectl")), arguments)
    }

    /// `fencectl` called by the non-root user. The daemon's config must let that user in.
    pub fn ctl_as_nobody(&self, arguments: &[&str]) -> Command {
        // The build folder may be in a home that others cannot enter.
        let (original, copy) = (binary("fencectl"), format!("{}/fencectl", self.root));
        if !self.exists(&copy) && fs::hard_link(&original, &copy).is_err() {
            finish(self.command("cp").arg(original).arg(&copy)).assert_status(0);
        }
        let mut command = self.aim(self.command(copy), arguments);
        command.uid(NOBODY).gid(NOBODY);
        command
    }

    fn aim(&self, mut command: Command, arguments: &[&str]) -> Command {
        command.env("FENCE_SOCKET", &self.socket).env("FENCE_STATE_DIR", &self.state);
        command.envs(std::env::var("FENCE_TIMEOUT").map(|time| ("FENCE_TIMEOUT", time)));
        command.args(arguments);
        command
    }

    /// Runs `fencectl` to its end.
    #[track_caller]
    pub fn fencectl(&self, arguments: &[&str]) -> Run {
        finish(&mut self.ctl(arguments))
    }

    /// Runs a shell script under `default`.
    #[track_caller]
    pub fn sh(&self, script: &str) -> Run {
        self.sh_with(&[], script)
    }

    /// Runs a shell script with options for `fencectl run`.
    #[track_caller]
    pub fn sh_with(&self, options: &[&str], script: &str) -> Run {
        self.run(options, &["sh", "-c", script])
    }

    #[track_caller]
    pub fn run(&self, options: &[&str], argv: &[&str]) -> Run {
        self.run_by(options, argv, finish)
    }

    /// Like [`Self::run`], for a caller that sets the input or environment and then runs it.
    #[track_caller]
    pub fn run_by(
        &self,
        options: &[&str],
        argv: &[&str],
        drive: impl FnOnce(&mut Command) -> Run,
    ) -> Run {
        let events = self.fresh("events", "jsonl");
        let mut command = self.ctl(&["run", "--events", &events]);
        let run = drive(command.args(self.session_options(options)).arg("--").args(argv));
        Run { events: parse_events(&fs::read_to_string(events).unwrap_or_default()), ..run }
    }

    fn session_options(&self, given: &[&str]) -> Vec<String> {
        let mut options = match self.user {
            User::Root => Vec::new(),
            User::Nobody => vec!["--user=nobody".into(), format!("--home={}", self.home)],
        };
        options.extend(given.iter().map(|option| option.to_string()));
        // `cargo xtask machine-test` sets it.
        if std::env::var_os("FENCE_ON_MACHINE").is_some() {
            let has_policy = given.iter().any(|option| option.starts_with("--policy"));
            let policy = if has_policy { self.bare_machine() } else { "machine".into() };
            options.push(format!("--policy={policy}"));
        }
        options
    }

    /// Runs a shell script as [`Self::sh`] does, without fence.
    #[track_caller]
    pub fn unfenced(&self, script: &str) -> Run {
        let mut command = self.command("sh");
        if self.user == User::Nobody {
            command.uid(NOBODY).gid(NOBODY);
        }
        finish(command.args(["-c", script]))
    }

    /// Starts a long-lived session and returns its id.
    #[track_caller]
    pub fn session(&self, options: &[&str]) -> String {
        let run = finish(self.ctl(&["start"]).args(self.session_options(options)));
        run.assert_status(0).stdout.trim().to_owned()
    }

    /// Runs a shell script in a long-lived session. The events are all of the session's so far.
    #[track_caller]
    pub fn exec(&self, session: &str, script: &str) -> Run {
        let run = self.fencectl(&["exec", session, "--", "sh", "-c", script]);
        Run { events: self.events(session), ..run }
    }

    #[track_caller]
    pub fn events(&self, session: &str) -> Vec<Event> {
        parse_events(&self.fencectl(&["events", session, "--json"]).assert_status(0).stdout)
    }
}
