//! What the service's tests share.

use crate::support::{Cgroup, Fence, Response, free_port, patience, wait_for, wait_until};
use fence_daemon::model::Event;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::mount::MountPropagationFlags;
use rustix::process::Signal;
use rustix::thread::UnshareFlags;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStdout, Command, Stdio};

/// Quick to compile, for tests that start many sessions.
pub const SMALL_POLICY: &str = r#"
version = 1
allow = { read = "/", write = "$WORKDIR", exec = "*" }
deny = [{ id = "keys", read = "~/.ssh" }]
"#;

pub fn sized(in_ci: usize, in_soak: usize) -> usize {
    if std::env::var_os("FENCE_SOAK").is_some_and(|value| value == "1") { in_soak } else { in_ci }
}

/// Gives this thread, and all that it starts, mounts of its own.
pub fn isolate_mounts() {
    // SAFETY: the descriptor table stays shared; only the mounts and working folder part.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    rustix::mount::mount_change("/", private).unwrap();
}

/// A process that the test talks to in lines. Dropping it kills it.
pub struct Talker {
    pub child: Child,
    output: BufReader<ChildStdout>,
}

impl Talker {
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { output: BufReader::new(child.stdout.take().unwrap()), child }
    }

    pub fn say(&mut self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    /// Empty once the output has ended.
    #[track_caller]
    pub fn hear(&mut self) -> String {
        if self.output.buffer().is_empty() {
            let limit = Timespec::try_from(patience()).unwrap();
            let mut output = [PollFd::new(self.output.get_ref(), PollFlags::IN)];
            let ready =
                rustix::io::retry_on_intr(|| rustix::event::poll(&mut output, Some(&limit)));
            assert_eq!(ready, Ok(1), "the process said nothing");
        }
        let mut line = String::new();
        self.output.read_line(&mut line).unwrap();
        line.trim_end().to_owned()
    }

    /// For a process that runs [`OBEY`]: gives it a command, and returns that command's status.
    #[track_caller]
    pub fn obey(&mut self, command: &str) -> i32 {
        self.say(command);
        self.hear().parse().expect("the shell has ended")
    }

    #[track_caller]
    pub fn status(&mut self) -> i32 {
        let status = wait_for("the process to end", || self.child.try_wait().unwrap());
        status.code().unwrap_or_else(|| 128 + status.signal().unwrap())
    }
}

impl Drop for Talker {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A script that runs each line that it reads, and prints only its status.
pub const OBEY: &str =
    r#"exec 3>&1 >/dev/null 2>&1; while read -r line; do eval "$line"; echo $? >&3; done"#;

/// An open stream of server-sent events.
pub struct Stream(BufReader<UnixStream>);

impl Stream {
    /// The next event, or `None` if the stream has finished.
    #[track_caller]
    pub fn next(&mut self) -> Option<Event> {
        let mut id = None;
        for line in self.0.by_ref().lines() {
            match line.unwrap().split_once(": ") {
                Some(("event", "end")) => return None,
                Some(("id", seq)) => id = seq.parse().ok(),
                Some(("data", json)) => {
                    let event: Event = serde_json::from_str(json).unwrap();
                    assert_eq!(id, Some(event.seq));
                    return Some(event);
                }
                _ => {}
            }
        }
        None
    }

    pub fn rest(&mut self) -> Vec<Event> {
        std::iter::from_fn(|| self.next()).collect()
    }
}

impl Response {
    #[track_caller]
    pub fn ok(&self) -> Value {
        assert!((200..300).contains(&self.status), "{self:?}");
        self.json()
    }

    #[track_caller]
    pub fn assert_problem(&self, status: u16, detail: &str) {
        assert_eq!(self.status, status, "{self:?}");
        assert_eq!(self.header("content-type"), Some("application/problem+json"));
        assert_eq!(self.json()["status"], status);
        assert!(self.json()["detail"].as_str().unwrap().contains(detail), "{self:?}");
    }
}

pub fn over_tcp(address: &str, path: &str, headers: &[&str]) -> Response {
    Response::fetch(TcpStream::connect(address).unwrap(), "GET", path, headers, "").unwrap()
}

impl Fence {
    /// A daemon that also listens on TCP, and its address.
    pub fn listening() -> (Self, String) {
        let address = format!("127.0.0.1:{}", free_port());
        (Self::with_args(&["--listen", &address]), address)
    }

    pub fn token(&self) -> String {
        self.read(&format!("{}/token", self.state)).trim().to_owned()
    }

    /// Asks for a session in the scratch folders, with these further fields.
    pub fn try_create(&self, fields: Value) -> Response {
        let mut request = json!({"workdir": self.work, "home": self.home});
        request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        self.post("/v1/sessions", request)
    }

    #[track_caller]
    pub fn create(&self, fields: Value) -> String {
        self.try_create(fields).ok()["id"].as_str().unwrap().to_owned()
    }

    /// One tool call through the API.
    #[track_caller]
    pub fn call(&self, id: &str, script: &str) -> Value {
        self.post(&format!("/v1/sessions/{id}/exec"), json!({"argv": ["sh", "-c", script]})).ok()
    }

    #[track_caller]
    pub fn describe(&self, id: &str) -> Value {
        self.get(&format!("/v1/sessions/{id}")).ok()
    }

    /// Returns the reason.
    #[track_caller]
    pub fn wait_for_end(&self, id: &str) -> Value {
        let ended = || Some(self.describe(id)).filter(|session| session["state"] == "ended");
        wait_for("the session to end", ended)["end"].take()
    }

    /// Ends the session, which must then be inconclusive for a loss at this stage, for this reason.
    #[track_caller]
    pub fn assert_lost(&self, id: &str, stage: &str, reason: &str) {
        self.fencectl(&["stop", id, "--fail-on-violation"]).assert_status(3);
        assert_eq!(self.describe(id)["conclusion"], "inconclusive");
        let losses = self.record(&format!("session={id}&kind=lost"));
        let says_why = |loss: &Event| loss.details().reason.as_ref().unwrap().contains(reason);
        assert!(losses.iter().any(|loss| loss.op == stage && says_why(loss)), "{losses:#?}");
        assert!(self.metric(&format!("fence_events_lost_total{{stage=\"{stage}\"}}")) > 0.0);
    }

    /// Starts the daemon with these settings, and a rule that attaches `job-*` below `cgroups`.
    pub fn attaching(cgroups: &Cgroup, settings: &str) -> Self {
        let fence = Self::without_daemon();
        let (name, home, work) = (cgroups.name(), &fence.home, &fence.work);
        let config = format!(
            "{settings}\n[[attach]]\ncgroup = '{name}/job-{{job}}'\nhome = '{home}'\nworkdir = '{work}'"
        );
        fence.start_daemon(&["--config", &fence.write(&fence.fresh("config", "toml"), config)]);
        fence
    }

    /// The id of the newest session that such a rule has made for this job.
    #[track_caller]
    pub fn job(&self, job: &str) -> String {
        wait_for("the rule to match", || {
            let listed = self.get(&format!("/v1/sessions?label=job={job}")).ok();
            listed["sessions"][0]["id"].as_str().map(str::to_owned)
        })
    }

    /// Every match of a query string, through the API's pages.
    #[track_caller]
    pub fn record(&self, query: &str) -> Vec<Event> {
        let (mut events, mut next) = (Vec::new(), Some(0));
        while let Some(after) = next {
            let page = self.get(&format!("/v1/events?limit=5000&after={after}&{query}"));
            assert_eq!(page.status, 200, "{page:?}");
            let page: fence_daemon::journal::Page = serde_json::from_str(&page.body).unwrap();
            events.extend(page.events);
            next = page.next;
        }
        events
    }

    /// The targets of a session's violations, in order.
    #[track_caller]
    pub fn violated(&self, id: &str) -> Vec<String> {
        let violations = self.record(&format!("session={id}&verdict=violation"));
        violations.into_iter().map(|event| event.target).collect()
    }

    /// Returns once the daemon has subscribed.
    #[track_caller]
    pub fn stream(&self, query: &str, last_event_id: Option<u64>) -> Stream {
        let mut socket = self.connect().unwrap();
        let resume = last_event_id.map(|id| format!("Last-Event-ID: {id}\r\n")).unwrap_or_default();
        write!(socket, "GET /v1/events/stream?{query} HTTP/1.0\r\n{resume}\r\n").unwrap();
        let mut reader = BufReader::new(socket);
        let lines = reader.by_ref().lines().map(Result::unwrap);
        let head: String = lines.take_while(|line| !line.is_empty()).collect();
        assert!(head.contains(" 200 ") && head.contains("text/event-stream"), "{head}");
        Stream(reader)
    }

    /// The daemon's heap and stacks, in KiB.
    pub fn memory(&self) -> u64 {
        let status = self.read(&format!("/proc/{}/status", self.daemon_pid().unwrap()));
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        line.trim_end_matches("kB").trim().parse().unwrap()
    }

    /// A shell under `fencectl run` that has started and does as it is told.
    #[track_caller]
    pub fn agent(&self, options: &[&str]) -> Talker {
        let mut command = self.ctl(&["run", "--quiet"]);
        let mut agent = Talker::spawn(command.args(options).args(["--", "sh", "-c", OBEY]));
        assert_eq!(agent.obey("true"), 0);
        agent
    }
}

/// A line for a shell that opens `PREFIX0` to `PREFIXn`, and starts no process.
pub fn open_many(prefix: &str, count: usize) -> String {
    format!("i=0; while [ $i -lt {count} ]; do true < {prefix}$i; i=$((i+1)); done")
}

/// Stops the daemon with a signal.
pub fn suspend(fence: &Fence) {
    fence.signal_daemon(Signal::STOP);
    let threads = format!("/proc/{}/task", fence.daemon_pid().unwrap());
    wait_until("the daemon to stop", || {
        let mut threads = std::fs::read_dir(&threads).unwrap().flatten();
        threads.all(|it| {
            std::fs::read_to_string(it.path().join("stat")).is_ok_and(|it| it.contains(") T "))
        })
    });
}
