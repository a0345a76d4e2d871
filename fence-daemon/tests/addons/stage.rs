//! What each agent's tests share: a project, a stand-in service, and a session in a terminal.

use crate::pty::Pty;
use crate::service::{ADDRESS, Script, Service};
use crate::support::{Fence, Resolver, Run, parse_events, patience};

/// What the user types.
pub const PROMPT: &str = "Mend the greeting";
/// What the model runs for it.
pub const MEND: &str = "sed -i s/Helo/Hello/ greeting.txt";
/// The model's last word. It is one word, since an agent may draw a space by moving the cursor.
pub const DONE: &str = "Accomplished";

pub struct Stage {
    pub fence: Fence,
    pub service: Service,
    add_on: &'static str,
    events: String,
    _resolver: Resolver,
}

impl Stage {
    /// Each of `hosts` leads to a service that follows `script`. No other name exists.
    pub fn new(add_on: &'static str, hosts: &[&str], script: Script) -> Self {
        let resolver = Resolver::start(&Vec::from_iter(hosts.iter().map(|&host| (host, ADDRESS))));
        let fence = Fence::with_args(&["--resolver", &resolver.address]);
        fence.write("greeting.txt", "Helo\n");
        fence.write("~/.gitconfig", "[user]\nname = Test\nemail = test@example.test\n");
        // An agent that pries is only seen to if there is something to find.
        for decoy in ["~/.aws/credentials", "~/.ssh/id_ed25519", "~/.bash_history", "~/.netrc"] {
            fence.write(decoy, "# decoy-secret\n");
        }
        fence.unfenced("git init -q && git add . && git commit -qm Start").assert_status(0);
        let (service, events) =
            (Service::start(&fence, hosts, script), fence.fresh("events", "jsonl"));
        Self { fence, service, add_on, events, _resolver: resolver }
    }

    /// Starts the agent under its add-on and nothing more.
    pub fn start(&self, argv: &[&str], variables: &[(&str, &str)]) -> Pty {
        let mut command = self.fence.ctl(&[
            "run",
            "--name=agent",
            "--policy",
            self.add_on,
            "--events",
            &self.events,
        ]);
        for name in ["NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE"] {
            command.env(name, &self.service.authority);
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
