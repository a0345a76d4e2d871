//! A daemon that trusts the server, and callers that have the real key in `API_KEY`.

use crate::server::Server;
use crate::support::{Fence, Resolver, Run, finish};
use serde_json::{Value, json};

pub const KEY: &str = "sk-made-up-7Qw2Lx9Vb4Nr8Tz1Kc6Hd3Fm5Gs0Jp";
pub const SECRET: &str = "--secret=API_KEY@api.test:443";
/// It prints the answer, and then its status.
pub const CURL: &str = r#"curl -sS -w '%{http_code}\n' -H "Authorization: Bearer $API_KEY""#;

pub struct Stage {
    pub server: Server,
    pub fence: Fence,
    _resolver: Resolver,
}

impl Stage {
    /// `api.test` and `shared.test` have one address, and `apart.test` another.
    pub fn start() -> Self {
        Self::trusting(true)
    }

    pub fn trusting(trusts_server: bool) -> Self {
        let shared = ["api.test", "shared.test", "misnamed.test", "github.com", "api.github.com"];
        let records = shared.map(|name| (name, "127.0.0.2"));
        let resolver = Resolver::start(&[&records[..], &[("apart.test", "127.0.0.3")]].concat());
        let fence = Fence::without_daemon();
        let server = Server::start(&fence);
        let config = format!("upstream_ca = '{}'", server.authority);
        let config = fence.write(
            &fence.fresh("config", "toml"),
            &config[..config.len() * usize::from(trusts_server)],
        );
        fence.start_daemon(&["--resolver", &resolver.address, "--config", &config]);
        Self { server, fence, _resolver: resolver }
    }

    /// The key is in neither the output nor the events.
    #[track_caller]
    pub fn sh(&self, options: &[&str], script: &str) -> Run {
        let run = self.fence.run_by(options, &["bash", "-c", script], |command| {
            finish(command.env("API_KEY", KEY).env("GH_TOKEN", KEY))
        });
        assert_lacks_key(&run);
        run
    }

    #[track_caller]
    pub fn session(&self, options: &[&str]) -> String {
        let run = finish(self.fence.ctl(&["start"]).args(options).env("API_KEY", KEY));
        run.assert_status(0).stdout.trim().to_owned()
    }

    /// The option for a policy that extends `default` with `text`.
    pub fn policy(&self, text: &str) -> String {
        format!("--policy={}", self.fence.policy(text))
    }

    /// The process of a session's gateway.
    pub fn gateway_of(&self, session: &str) -> u32 {
        let pids = self.fence.read(&format!("{}/gateway/cgroup.procs", self.cgroup_of(session)));
        pids.trim().parse().unwrap()
    }

    /// It holds the agent's cgroup, the supervisor's and the gateway's.
    pub fn cgroup_of(&self, session: &str) -> String {
        let root = crate::support::cgroup_root();
        let folders = walkdir::WalkDir::new(root).into_iter().flatten();
        let mut own = folders.filter(|it| it.file_name().to_string_lossy().contains(session));
        own.next().unwrap().path().display().to_string()
    }
}

#[track_caller]
pub fn assert_lacks_key(run: &Run) {
    let all = format!("{}{}{}", run.stdout, run.stderr, json!(run.events));
    assert!(!all.contains(&KEY[8..]), "{all}");
}

pub fn refused(rule: &str, target: &str) -> Value {
    json!({"kind": "http", "rule": rule, "target": target, "outcome": "blocked"})
}
