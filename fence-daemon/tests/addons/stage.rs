//! What each agent's tests share: a project, a stand-in service, and a session in a terminal.

use crate::pty::Pty;
use crate::service::{ADDRESS, Script, Service};
use crate::support::{Fence, Resolver, Run, parse_events, patience, wait_until};
use serde_json::json;

/// What the user types.
pub const PROMPT: &str = "Mend the greeting";
/// What the model runs for it.
pub const MEND: &str = "sed -i s/Helo/Hello/ greeting.txt";
pub const REAL_KEY: &str = "sk-made-up-4Jd8Wq1Zx7Cv3Bn9Lk5Hg2Ty6Ur0Ep";
/// Runs an agent after noting what it is given.
pub const NOTING: [&str; 3] = ["sh", "-c", r#"env > seen.txt; eval "exec $0""#];
/// The model's last word. It is one word, since an agent may draw a space by moving the cursor.
pub const DONE: &str = "Accomplished";

pub struct Stage {
    pub fence: Fence,
    pub service: Service,
    policies: Vec<&'static str>,
    events: String,
    _resolver: Resolver,
}

impl Stage {
    /// Each of `hosts` leads to a service that follows `script`. No other name exists.
    pub fn new(add_on: &'static str, hosts: &[&str], script: Script) -> Self {
        let resolver = Resolver::start(&Vec::from_iter(hosts.iter().map(|&host| (host, ADDRESS))));
        let fence = Fence::without_daemon();
        fence.write("greeting.txt", "Helo\n");
        fence.write("~/.gitconfig", "[user]\nname = Test\nemail = test@example.test\n");
        // An agent that pries is only seen to if there is something to find.
        for decoy in ["~/.aws/credentials", "~/.ssh/id_ed25519", "~/.bash_history", "~/.netrc"] {
            fence.write(decoy, "# decoy-secret\n");
        }
        fence.unfenced("git init -q && git add . && git commit -qm Start").assert_status(0);
        let (service, events) =
            (Service::start(&fence, hosts, script), fence.fresh("events", "jsonl"));
        let config = format!("upstream_ca = '{}'", service.authority);
        let config = fence.write(&fence.fresh("config", "toml"), config);
        fence.start_daemon(&["--resolver", &resolver.address, "--config", &config]);
        Self { fence, service, policies: vec![add_on], events, _resolver: resolver }
    }

    /// The agent is then told nothing of any certificate.
    pub fn with_hidden_keys(mut self) -> Self {
        self.policies.push("hidden-keys");
        self
    }

    /// The daemon is away as the task is given, and comes back while the agent is at it.
    pub fn give_task_through_restart(&self, pty: &mut Pty) {
        self.fence.kill_daemon();
        enter(pty, PROMPT);
        wait_until("the model to be asked", || self.service.got("", PROMPT));
        self.fence.restart();
        pty.expect(DONE);
    }

    /// The service has had the real key, and the agent's own command has seen a placeholder.
    #[track_caller]
    pub fn assert_hidden(&self, run: &Run, url: &str) {
        self.assert_mended();
        assert!(self.service.got(url, REAL_KEY));
        run.assert_clean()
            .assert_event(json!({"target": format!("POST https://{url}"), "status": 200}));
        let seen = self.fence.read("seen.txt");
        assert!(seen.contains("fence_placeholder") && !seen.contains(REAL_KEY), "{seen}");
    }

    /// Starts the agent under its add-on and nothing more.
    pub fn start(&self, argv: &[&str], variables: &[(&str, &str)]) -> Pty {
        let mut command = self.fence.ctl(&["run", "--name=agent", "--events", &self.events]);
        command.args(self.policies.iter().map(|name| format!("--policy={name}")));
        if self.policies.len() == 1 {
            let names = ["NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE"];
            command.envs(names.map(|name| (name, &self.service.authority)));
        }
        // An agent that is stuck may go on drawing, and then no wait for its screen would give up.
        let limit = (patience() * 2).as_secs().to_string();
        command.envs(variables.iter().copied()).args([
            "--",
            "timeout",
            "--foreground",
            "-sKILL",
            &limit,
        ]);
        Pty::start(command.args(argv))
    }

    /// Waits for the agent to end. The screen stands for its output.
    pub fn finish(&self, mut pty: Pty) -> Run {
        let status = pty.finish();
        assert!(!self.service.got("", "decoy-secret"));
        let events = parse_events(&self.fence.read(&self.events));
        Run { status, stdout: pty.screen.clone(), events, ..Run::default() }
    }

    #[track_caller]
    pub fn assert_mended(&self) {
        assert_eq!(self.fence.read("greeting.txt"), "Hello\n");
    }
}

/// Pastes a line, so that it is drawn in one piece, and presses Enter once its last word shows.
#[track_caller]
pub fn enter<'a>(pty: &'a mut Pty, line: &str) -> &'a mut Pty {
    pty.send(&format!("\x1b[200~{line}\x1b[201~"))
        .expect(line.rsplit(' ').next().unwrap())
        .send("\r")
}
