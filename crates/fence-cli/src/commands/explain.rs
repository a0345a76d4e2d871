//! `fencectl explain`: the verdict on one act, with no daemon and no effect.

use super::setting::Setting;
use crate::dry_run::{Answer, DryRun, Question};
use anyhow::{Context, Result, ensure};
use fence_model::Verdict;
use fence_model::text::{command_line, from_bytes, printable};
use fence_policy::judge::Judgement;
use fence_policy::{Peer, PeerPattern, check_syscall, parse_peer};
use std::ffi::OsString;
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

#[derive(clap::Args)]
#[command(
    after_help = "The status is 0 if the act is allowed, and 1 if a rule denies or flags it."
)]
pub struct Args {
    #[command(subcommand)]
    act: Act,
    #[command(flatten)]
    setting: Setting,
    /// The program that tries it, for rules with `quiet_for`
    #[arg(long, global = true, value_name = "PROGRAM")]
    by: Option<OsString>,
    /// Print the answer as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Act {
    /// Opening a file or folder to read it
    Read { path: OsString },
    /// Creating, changing or deleting a file or folder
    Write { path: OsString },
    /// Connecting to an address, a host name (which is not looked up) or unix:PATH
    Connect {
        #[arg(value_name = "HOST:PORT")]
        peer: String,
    },
    /// Listening on an address
    Listen {
        #[arg(value_name = "ADDRESS[:PORT]")]
        address: String,
    },
    /// Making an HTTP request
    Http {
        /// As in `POST https://example.com/a`. Without a method, it is a GET
        #[arg(required = true, num_args = 1..=2, value_name = "[METHOD] URL")]
        request: Vec<String>,
    },
    /// Running a command
    Exec {
        #[arg(required = true, trailing_var_arg = true)]
        argv: Vec<OsString>,
    },
    /// Making a syscall
    Syscall { name: String },
}

pub fn run(args: Args, socket: &Path) -> Result<i32> {
    let (_, policy) = args.setting.compile(socket)?;
    let anyone = DryRun { policy: &policy, exe: b"" };
    let exe = args.by.and_then(|name| anyone.starts(&[name.into_vec()]).pop());
    let exe = exe.map(|start| start.program).unwrap_or_default();
    let question = args.act.question(&anyone)?;
    let mut answer = DryRun { exe: &exe, ..anyone }.answer(&question)?;
    // Port 0 stands for an address that was given without one.
    if let (Question::Connect(_) | Question::Listen(_), Some(address)) =
        (question, answer.target.strip_suffix(":0"))
    {
        answer.target = address.to_owned();
    }
    let text = if args.json { format!("{}\n", answer.to_json()) } else { answer.to_text() };
    std::io::stdout().write_all(text.as_bytes())?;
    Ok(i32::from(answer.judgement.verdict != Verdict::Allow))
}

impl Act {
    fn question(self, dry_run: &DryRun) -> Result<Question> {
        let bytes = |path: OsString| {
            ensure!(!path.is_empty(), "the path is empty");
            Ok(path.into_vec())
        };
        Ok(match self {
            Self::Read { path } => Question::Read(bytes(path)?),
            Self::Write { path } => Question::Write(bytes(path)?),
            Self::Connect { peer } => connect(&peer)?,
            Self::Listen { address } => Question::Listen(
                socket_address(&one_peer(&address)?)
                    .context("give one IP address to listen on, such as 127.0.0.1:8080")?,
            ),
            Self::Http { request } => Question::request(&request.join(" "))?,
            Self::Exec { argv } => {
                exec(dry_run, argv.into_iter().map(OsString::into_vec).collect())?
            }
            Self::Syscall { name } => {
                check_syscall(&name).with_context(|| format!("cannot explain `{name}`"))?;
                Question::Syscall(name)
            }
        })
    }
}

fn connect(text: &str) -> Result<Question> {
    if let Some(name) = text.strip_prefix("unix:") {
        ensure!(!name.is_empty(), "give the socket's path after `unix:`");
        return Ok(Question::ConnectUnix(name.into()));
    }
    Ok(match one_peer(text)? {
        PeerPattern { peer: Peer::Host(name), port } => Question::ConnectHost(name, port),
        peer => {
            Question::Connect(socket_address(&peer).context("give one host, not a range or a `*`")?)
        }
    })
}

fn one_peer(text: &str) -> Result<PeerPattern> {
    parse_peer(text).with_context(|| format!("cannot read `{text}`"))
}

/// With port 0 if it names none: only entries for every port cover that.
fn socket_address(pattern: &PeerPattern) -> Option<SocketAddr> {
    let Peer::Range { address, bits: 128 } = pattern.peer else { return None };
    Some(SocketAddr::new(address.to_canonical(), pattern.port.unwrap_or(0)))
}

fn exec(dry_run: &DryRun, argv: Vec<Vec<u8>>) -> Result<Question> {
    ensure!(!argv[0].is_empty(), "the program's name is empty");
    let is_sentence = argv.len() == 1 && argv[0].contains(&b' ');
    ensure!(
        !is_sentence || Path::new(&*from_bytes(&dry_run.resolve(&argv[0]))).exists(),
        "give the command as separate arguments, as in `explain exec -- git push --force`"
    );
    Ok(Question::Exec(argv))
}

impl Answer {
    /// What a session would do about it.
    fn effect(&self) -> Option<&'static str> {
        let Judgement { verdict, stops, ends_session, .. } = self.judgement;
        Some(match verdict {
            Verdict::Allow => return None,
            _ if ends_session => "refused, and the session ends",
            Verdict::Violation if stops => "refused, and reported as a violation",
            Verdict::Violation => "let through, and reported as a violation",
            Verdict::Quiet if stops => "refused quietly, with no violation",
            Verdict::Quiet => "let through and recorded, with no violation",
        })
    }

    fn to_text(&self) -> String {
        let Self { kind, target, judgement, .. } = self;
        let word = if judgement.verdict == Verdict::Allow { "allowed" } else { "denied" };
        let act = self.argv.as_deref().map_or_else(|| target.clone(), command_line);
        let mut text = format!("{word}: {kind} {}\n", printable(&act));
        for (name, value) in [
            ("program:", self.argv.is_some().then_some(&**target)),
            ("rule:", judgement.rule.as_deref()),
            ("reason:", judgement.reason.as_deref()),
            ("effect:", self.effect()),
            ("to lift:", judgement.hint.as_deref()),
            ("note:", self.note),
        ] {
            // Only a hint's lines are its own.
            let lines = value.iter().flat_map(|it| it.split(|c| c == '\n' && name == "to lift:"));
            text.extend(lines.map(|line| format!("  {name:8} {}\n", printable(line))));
        }
        text
    }

    fn to_json(&self) -> serde_json::Value {
        let Judgement { verdict, rule, reason, hint, stops, ends_session, .. } = &self.judgement;
        serde_json::json!({
            "v": 1,
            "kind": self.kind,
            "target": self.target,
            "argv": self.argv,
            "verdict": verdict,
            "rule": rule,
            "reason": reason,
            "hint": hint,
            "warning": self.judgement.warning,
            "refused": stops,
            "ends_session": ends_session,
            "note": self.note,
        })
    }
}
