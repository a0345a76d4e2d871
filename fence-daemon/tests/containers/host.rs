//! A machine for containers, in namespaces of a test's own, with a daemon beside it.

use crate::common::Talker;
use crate::support::*;
use serde_json::{Value, json};
use std::os::unix::net::UnixStream;
use std::process::Command;

/// A shell that runs each line that it is sent, and answers with the status.
const OBEY: &str = r#"while read -r line; do eval "$line" >&2; echo $?; done"#;
const JOIN: &str = r#"echo $$ > "$0/cgroup.procs"; exec "$@""#;
const DOCKERD: &str = "dockerd --iptables=false --ip6tables=false --bridge=none --ip-forward=false \
    --ip-masq=false --userland-proxy=false --oom-score-adjust=0 --exec-opt native.cgroupdriver=cgroupfs";

/// Its parts end in this order.
pub struct Host {
    engines: Vec<Talker>,
    holder: Talker,
    pub cgroups: Cgroup,
    pub fence: Fence,
}

impl Host {
    /// With no daemon and no engine yet.
    pub fn new() -> Self {
        let (fence, cgroups) = (Fence::without_daemon(), Cgroup::new());
        let mut holder = fence.command("sh");
        holder
            .args(["-c", JOIN])
            .arg(&cgroups.0)
            .args(["unshare", "--mount", "--cgroup", "sh", "-c"]);
        holder.args([
            include_str!("host.sh"),
            "host.sh",
            &format!("{}/root", container_tools()),
            &fence.root,
        ]);
        let mut holder = Talker::spawn(&mut holder);
        assert_eq!(holder.hear(), "ready");
        Self { engines: Vec::new(), holder, cgroups, fence }
    }

    /// With the image `box`.
    pub fn with_docker(options: &str) -> Self {
        let mut host = Self::new();
        host.start_dockerd(options);
        host.ok(&format!("docker import {}/busybox.tar box", container_tools()));
        host
    }

    /// With the image `box`.
    pub fn with_podman() -> Self {
        let mut host = Self::new();
        host.ok(&format!("podman import --quiet {}/busybox.tar box", container_tools()));
        host.start_engine(
            "podman",
            &format!("podman system service --time=0 unix://{}", host.socket("podman")),
        );
        host
    }

    pub fn start_dockerd(&mut self, options: &str) {
        self.start_engine(
            "docker",
            &format!("{DOCKERD} --host unix://{} {options}", self.socket("docker")),
        );
    }

    fn start_engine(&mut self, name: &str, line: &str) {
        let log = format!("{}/{name}.log", self.fence.root);
        self.engines.push(Talker::spawn(&mut self.command(&format!("exec {line} > {log} 2>&1"))));
        wait_until("the engine to listen", || {
            let ended = self.engines.last_mut().unwrap().child.try_wait().unwrap();
            assert!(ended.is_none(), "{}", self.fence.read(&log));
            UnixStream::connect(self.socket(name)).is_ok()
        });
    }

    pub fn socket(&self, engine: &str) -> String {
        format!("{}/{engine}.sock", self.fence.root)
    }

    /// The config's line that names the engines which have been started.
    pub fn engines(&self) -> String {
        let sockets = ["docker", "podman"].map(|engine| self.socket(engine)).into_iter();
        let started = sockets.filter(|it| self.fence.exists(it)).map(|it| format!("unix:{it}"));
        format!("containers = {:?}\n", started.collect::<Vec<_>>())
    }

    /// An attach rule for every container, with these further keys.
    pub fn rule(&self, keys: &str) -> String {
        let policy = if keys.contains("policy =") { "" } else { "policy = 'container'" };
        format!("[[attach]]\ncgroup = '{}/*/*'\n{policy}\n{keys}\n", self.cgroups.name())
    }

    pub fn start_daemon(&self, config: &str) {
        self.fence.start_daemon(&[
            "--config",
            &self.fence.write(&self.fence.fresh("config", "toml"), config),
        ]);
    }

    /// Starts the daemon with the engines and one rule.
    pub fn watch(&self, keys: &str) {
        self.start_daemon(&(self.engines() + &self.rule(keys)));
    }

    /// Writes a policy that extends `container`, and gives its path.
    pub fn policy(&self, text: &str) -> String {
        self.fence.whole_policy(&format!("version = 1\nextends = 'container'\n{text}"))
    }

    pub fn command(&self, script: &str) -> Command {
        let mut command = self.fence.command("sh");
        command.args(["-c", JOIN]).arg(self.cgroups.0.join("engine"));
        command.args([
            "nsenter",
            "--mount",
            "--cgroup",
            &format!("--target={}", self.holder.child.id()),
        ]);
        command.args([
            "env",
            "-C",
            &self.fence.work,
            "PATH=/usr/sbin:/usr/bin",
            "sh",
            "-c",
            script,
        ]);
        command.env("DOCKER_HOST", format!("unix://{}", self.socket("docker")));
        command
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> Run {
        finish(&mut self.command(script))
    }

    /// The output of a script that must succeed.
    #[track_caller]
    pub fn ok(&self, script: &str) -> String {
        self.sh(script).assert_status(0).stdout.trim().to_owned()
    }

    /// Runs a script in a new container of `box`. `engine` is a command line such as `docker run`.
    #[track_caller]
    pub fn run(&self, engine: &str, script: &str) -> Run {
        let known = self.sessions().len();
        let run = self.sh(&format!("{engine} --rm box sh -c {}", quoted(script)));
        let sessions = self.sessions();
        assert!(sessions.len() > known, "it has no session: {run:?}");
        Run { events: self.events_at_end(&sessions[0]), ..run }
    }

    /// A shell in a container. `line` ends with the container or the image.
    pub fn shell(&self, line: &str) -> Talker {
        let mut shell =
            Talker::spawn(&mut self.command(&format!("exec {line} sh -c {}", quoted(OBEY))));
        assert_eq!(shell.obey("true"), 0);
        shell
    }

    /// Newest first.
    pub fn sessions(&self) -> Vec<Value> {
        self.fence.get("/v1/sessions").ok()["sessions"].as_array().unwrap().clone()
    }

    #[track_caller]
    pub fn newest(&self) -> String {
        self.sessions()[0]["id"].as_str().unwrap().to_owned()
    }

    pub fn events_at_end(&self, session: &Value) -> Vec<fence_daemon::model::Event> {
        let id = session["id"].as_str().unwrap();
        self.fence.wait_for_end(id);
        self.fence.record(&format!("session={id}"))
    }

    /// Every session has ended with no violation, loss or warning. Gives how many there were.
    #[track_caller]
    pub fn assert_all_clean(&self) -> usize {
        let sessions = self.sessions();
        for session in &sessions {
            let events = self.events_at_end(session);
            let session = self.fence.describe(session["id"].as_str().unwrap());
            let notable = events
                .iter()
                .filter(|it| it.is_violation() || it.unresolved || it.op == "coverage");
            assert_eq!(notable.collect::<Vec<_>>(), Vec::<&fence_daemon::model::Event>::new());
            assert_eq!(
                (&session["conclusion"], &session["warnings"]),
                (&json!("clean"), &Value::Null)
            );
        }
        sessions.len()
    }

    /// Makes a bundle that runs `argv` in the cgroup `oci/NAME`, and gives its folder.
    pub fn bundle(&self, name: &str, argv: &[&str], edit: impl FnOnce(&mut Value)) -> String {
        let folder = self.fence.mkdir(name);
        let image = format!("{}/busybox.tar", container_tools());
        self.ok(&format!("cd {folder} && mkdir rootfs && tar -xf {image} -C rootfs && runc spec"));
        let file = format!("{folder}/config.json");
        let mut config: Value = serde_json::from_str(&self.fence.read(&file)).unwrap();
        config["process"].as_object_mut().unwrap().remove("rlimits");
        config["linux"].as_object_mut().unwrap().remove("resources");
        (config["process"]["terminal"], config["root"]["readonly"]) = (false.into(), false.into());
        (config["process"]["args"], config["linux"]["cgroupsPath"]) =
            (json!(argv), format!("/oci/{name}").into());
        edit(&mut config);
        self.fence.write(&file, config.to_string());
        folder
    }
}

pub fn quoted(text: &str) -> String {
    shlex::try_quote(text).unwrap().into()
}
