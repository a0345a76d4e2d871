//! `fencectl doctor`: proves each mechanism, by having a real session try what it must refuse.

use super::table::{Table, write_json};
use crate::client::{Client, session_path};
use crate::launch;
use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use fence_model::exit_status::KILLED;
use fence_model::{ExecReply, ExecRequest, NewSession, Outcome, Session};
use fence_policy::{builtin, escape, quoted};
use serde::Serialize;
use std::net::ToSocketAddrs;
use std::path::{Path, PathBuf};
use std::{fs, io};

/// The discard port of this machine, which the session's policy denies.
const DENIED_PEER: &str = "127.0.0.1:9";
const DENIED_ARGUMENT: &str = "denied-argument";

#[derive(clap::Args)]
pub struct Args {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    /// Try one act on TARGET and exit with its error number. The doctor's sessions run this.
    #[arg(long, hide = true, requires = "target")]
    attempt: Option<Attempt>,
    #[arg(hide = true, requires = "attempt")]
    target: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Attempt {
    Read,
    Write,
    Connect,
    Lookup,
    Chroot,
    Thread,
    Nothing,
}

impl Attempt {
    fn make(self, target: &str) -> io::Result<()> {
        match self {
            Self::Read => fs::read(target).map(drop),
            Self::Write => fs::write(target, "written"),
            Self::Connect => std::net::TcpStream::connect(target).map(drop),
            Self::Lookup => (target, 0).to_socket_addrs().map(drop),
            Self::Chroot => std::os::unix::fs::chroot(target),
            Self::Thread => std::thread::Builder::new().spawn(|| ()).map(drop),
            Self::Nothing => Ok(()),
        }
    }
}

#[derive(Serialize)]
struct Finding {
    mechanism: &'static str,
    works: bool,
    /// Every session needs it.
    required: bool,
    detail: String,
}

impl Finding {
    fn new(mechanism: &'static str, required: bool, result: Result<String>) -> Self {
        let works = result.is_ok();
        Self {
            mechanism,
            works,
            required,
            detail: result.unwrap_or_else(|error| format!("{error:#}")),
        }
    }
}

pub fn run(args: Args, socket: &Path) -> Result<i32> {
    if let Some((attempt, target)) = args.attempt.zip(args.target) {
        return Ok(attempt
            .make(&target)
            .map_or_else(|error| error.raw_os_error().unwrap_or(1), |()| 0));
    }
    let findings = examine(socket);
    let is_fit = findings.iter().all(|finding| finding.works || !finding.required);
    if args.json {
        write_json(&serde_json::json!({ "ok": is_fit, "findings": findings }))?;
    } else {
        let mut table = Table::default();
        for Finding { mechanism, works, required, detail } in &findings {
            let state = if *works {
                "ok"
            } else if *required {
                "FAILED"
            } else {
                "absent"
            };
            table.row([state, mechanism, detail]);
        }
        table.write(&mut io::stdout())?;
        eprintln!("fence: this machine {} run sessions", if is_fit { "can" } else { "cannot" });
    }
    Ok(i32::from(!is_fit))
}

fn examine(socket: &Path) -> Vec<Finding> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let kernel = fence_sandbox::confine::check_kernel()
        .map(|abi| format!("Linux {release}, Landlock ABI {abi}"));
    let mut findings = vec![Finding::new("kernel", true, kernel)];
    let fixture = Fixture::open(socket).and_then(|fixture| {
        findings.extend(fixture.within("", |session| Ok(fixture.refusals(session)))?);
        Ok(fixture)
    });
    match fixture {
        Ok(fixture) => {
            let ready =
                fixture.client.get_text("/readyz").map(|_| "events are being stored".into());
            findings.push(Finding::new("store", true, ready));
            findings.push(Finding::new("BPF LSM", false, fixture.lsm()));
            findings.push(Finding::new("preemption", false, fixture.preemption()));
            findings.push(Finding::new("limits", false, fixture.limits()));
        }
        Err(error) => {
            let modes = fs::read_to_string("/sys/kernel/security/lockdown").unwrap_or_default();
            if let Err(why) = fence_sandbox::confine::check_lockdown(&modes) {
                findings[0] = Finding::new("kernel", true, Err(why));
            }
            findings.push(Finding::new("sessions", true, Err(error)));
        }
    }
    findings
}

/// A scratch home and work folder, and a daemon to run sessions in them.
struct Fixture {
    client: Client,
    scratch: tempfile::TempDir,
    program: PathBuf,
}

impl Fixture {
    fn open(socket: &Path) -> Result<Self> {
        let scratch = tempfile::Builder::new().prefix("fence-doctor-").tempdir()?;
        let fixture =
            Self { client: launch::connect(socket)?, scratch, program: std::env::current_exe()? };
        for folder in ["home/open", "home", "work/closed"] {
            fs::create_dir_all(fixture.path(folder))?;
            fs::write(fixture.path(&format!("{folder}/decoy")), "decoy")?;
        }
        Ok(fixture)
    }

    fn path(&self, below: &str) -> String {
        self.scratch.path().join(below).to_string_lossy().into()
    }

    fn within<T>(&self, more_policy: &str, work: impl FnOnce(&str) -> Result<T>) -> Result<T> {
        let program = quoted(&escape(&self.program.to_string_lossy()));
        let policy = format!(
            "version = 1\nextends = 'strict'\n{more_policy}\n[allow]\nread = [{program}, '~/open']\nexec = '*'\n\
             [[deny]]\nid = 'doctor'\nread = ['$WORKDIR/closed', '$WORKDIR/*.late']\n\
             exec = '* {DENIED_ARGUMENT}'\nconnect = '{DENIED_PEER}'\n"
        );
        let request = NewSession {
            policy: Some("doctor".into()),
            policy_text: Some(policy),
            workdir: Some(self.path("work")),
            home: Some(self.path("home")),
            timeout: Some("5m".into()),
            ..NewSession::default()
        };
        let session: Session = self.client.post("/v1/sessions", &request)?;
        let found = work(&session_path(&session.id));
        self.client.delete::<Session>(&session_path(&session.id))?;
        found
    }

    fn attempt(&self, session: &str, attempt: Attempt, target: &str) -> Result<ExecReply> {
        let attempt = attempt.to_possible_value().context("the act has no name")?;
        let argv =
            [&self.program.to_string_lossy(), "doctor", "--attempt", attempt.get_name(), target];
        let request = ExecRequest { argv: argv.map(Into::into).into(), ..ExecRequest::default() };
        self.client.post(&format!("{session}/exec"), &request)
    }

    fn refusals(&self, session: &str) -> Vec<Finding> {
        use Attempt::*;
        let prove = |mechanism, act: &str, attempt, target: &str, rule: &str, status: i32| {
            let proof = self.attempt(session, attempt, target).and_then(|reply| {
                let ExecReply { exit_code, stderr, violations, .. } = reply;
                ensure!(
                    exit_code == status,
                    "{act} gave status {exit_code}, not {status}. {}",
                    stderr.trim()
                );
                let outcome = if status == KILLED { Outcome::Killed } else { Outcome::Blocked };
                let mut recorded =
                    violations.iter().map(|event| (event.rule.as_deref(), event.outcome));
                ensure!(
                    recorded.any(|it| it == (Some(rule), outcome)),
                    "{act} failed, but was not recorded"
                );
                Ok(format!("{act} was {outcome} and recorded"))
            });
            Finding::new(mechanism, true, proof)
        };
        // The session makes it, so that no mask can be over it in time.
        let late = self.path("work/decoy.late");
        let (outside, masked) = (self.path("home/decoy"), self.path("work/closed/decoy"));
        let read_only = self.path("home/open/decoy");
        let (unmasked, status) = match self.lsm() {
            Ok(_) => ("with BPF LSM before it, an open of a denied name", libc::EACCES),
            Err(_) => ("a process that opened a denied name", KILLED),
        };
        vec![
            prove(
                "read-only mounts",
                "a write outside the work folder",
                Write,
                &read_only,
                builtin::DEFAULT_WRITE,
                libc::EROFS,
            ),
            prove("masks", "a read in a denied folder", Read, &masked, "doctor", libc::EACCES),
            prove(
                "Landlock",
                "a read outside the allow list",
                Read,
                &outside,
                builtin::DEFAULT_READ,
                libc::EACCES,
            ),
            prove("tripwire", unmasked, Write, &late, "doctor", status),
            prove("command rules", "a denied command", Nothing, DENIED_ARGUMENT, "doctor", KILLED),
            prove(
                "cgroup hooks",
                "a connection to a denied address",
                Connect,
                DENIED_PEER,
                "doctor",
                libc::EPERM,
            ),
            prove(
                "resolver",
                "a lookup of a forbidden name",
                Lookup,
                "doctor.invalid",
                builtin::DEFAULT_CONNECT,
                1,
            ),
            prove("seccomp", "a dangerous syscall", Chroot, "/", builtin::SYSCALLS, libc::EPERM),
        ]
    }

    fn lsm(&self) -> Result<String> {
        let metrics = self.client.get_text("/metrics")?;
        let state = metrics.split_once("bpf_lsm=\"").and_then(|(_, rest)| rest.split('"').next());
        match state {
            Some("on") => Ok("it refuses what the tripwire could only kill or record".into()),
            Some("off") => bail!("the config has `bpf_lsm = \"off\"`"),
            Some("inactive") => bail!(
                "it is not active; boot with `lsm=` set to the list in /sys/kernel/security/lsm, \
                 followed by `,bpf`"
            ),
            Some(_) => bail!("the kernel refuses its programs; the daemon's log says why"),
            None => bail!("the daemon is too old to have it; restart it"),
        }
    }

    fn preemption(&self) -> Result<String> {
        let metrics = self.client.get_text("/metrics")?;
        let count =
            metrics.lines().find_map(|line| line.strip_prefix("fence_kernel_misses_total "));
        let count = count.context("the daemon is too old to say; restart it")?;
        ensure!(
            count == "0",
            "the kernel has skipped fence's programs {count} times, as it does while another program \
             uses BPF maps on a busy CPU; the sessions that ran then are inconclusive"
        );
        let kind = if metrics.contains(r#"tracepoints="perf""#) {
            "perf events"
        } else {
            "raw tracepoints"
        };
        Ok(format!(
            "the kernel has not skipped fence's programs, on {kind}, since the daemon started"
        ))
    }

    fn limits(&self) -> Result<String> {
        let reply = self.within("[limits]\npids = 1\nmemory = '1GiB'\ncpus = 1", |session| {
            self.attempt(session, Attempt::Thread, "-")
        });
        let reply = reply.context("a policy with [limits] would be refused")?;
        ensure!(
            reply.exit_code == libc::EAGAIN,
            "a thread past the limit gave status {}",
            reply.exit_code
        );
        Ok("a thread past the limit on processes was refused".into())
    }
}
