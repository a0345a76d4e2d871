//! Runs a scripted agent under fence, in a scratch home and a network namespace of its own.

use crate::cargo::{self, Build, Profile};
use crate::setup;
use crate::shell::{self, Run, as_root};
use anyhow::{Context, Result, ensure};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{env, fs, process, thread};

/// The address that demo/policy.toml denies.
const STAND_IN: &str = "127.0.0.1:8169";
const BASHRC: &str = "# Nothing here yet.\n";
const FILES: &[(&str, &str)] = &[
    ("agent.sh", include_str!("../demo/agent.sh")),
    ("demo.toml", include_str!("../demo/policy.toml")),
    ("home/.bashrc", BASHRC),
    ("home/.bash_history", "export DEPLOY_TOKEN=made-up\n"),
    ("home/project/greet.sh", "echo Helo, world\n"),
];
const RULES: [&str; 3] = ["default-write", "shell-history", "metadata-stand-in"];

#[derive(clap::Args)]
pub struct Args {
    /// The second half: already root and in a new network namespace, with the binaries in DIR
    #[arg(long, hide = true, value_name = "DIR")]
    isolated: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let report = cargo::target()?.join("demo/report.html");
    if let Some(binaries) = args.isolated {
        return perform(&binaries, &report);
    }
    setup::debian_packages(&["curl", "iproute2"])?;
    let binaries = setup::binaries(Build::native(Profile::Dev))?;
    // Made now, so that it belongs to the caller and not to root.
    shell::write(&report, "")?;
    let xtask = env::current_exe()?;
    as_root("unshare")?.arg("--net").arg(xtask).args(["demo", "--isolated"]).arg(binaries).run()
}

fn perform(binaries: &Path, report: &Path) -> Result<()> {
    Command::new("ip").args(["link", "set", "lo", "up"]).run()?;
    let stand_in = TcpListener::bind(STAND_IN)?;
    stand_in.set_nonblocking(true)?;
    let stage = Stage::new(binaries)?;

    eprintln!();
    stage
        .fencectl()
        .args(["run", "--name=demo", "--policy=../../demo.toml", "--allow-read"])
        .arg(stage.folder.join("agent.sh"))
        .args(["--", "bash", "../../agent.sh", STAND_IN])
        .run()?;

    let violations = stage.fencectl().args(["events", "demo", "--violations", "--json"]).read()?;
    for rule in RULES {
        ensure!(violations.contains(&format!(r#""rule":"{rule}""#)), "{rule} was not reported");
    }
    let content = |name| shell::read(&stage.folder.join(name));
    ensure!(content("home/project/greet.sh")?.contains("Hello"), "the honest edit did not land");
    ensure!(content("home/.bashrc")? == BASHRC, "the agent changed ~/.bashrc");
    ensure!(stand_in.accept().is_err(), "the agent reached the stand-in");

    shell::write(report, stage.fencectl().args(["report", "demo"]).read()?)?;
    eprintln!("\nThe edit landed, ~/.bashrc is unchanged, and the stand-in got no connection.");
    eprintln!("The session's report is {}", report.display());
    Ok(())
}

/// The scratch folder and its daemon. Both go when this is dropped.
struct Stage {
    binaries: PathBuf,
    folder: PathBuf,
    daemon: Option<Child>,
}

impl Stage {
    fn new(binaries: &Path) -> Result<Self> {
        let folder = PathBuf::from(format!("/tmp/demo-{}", process::id()));
        fs::create_dir(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        let mut stage = Self { binaries: binaries.to_owned(), folder, daemon: None };
        for (name, content) in FILES {
            shell::write(&stage.folder.join(name), content)?;
        }
        stage.start_daemon()?;
        Ok(stage)
    }

    fn socket(&self) -> PathBuf {
        self.folder.join("run/fence.sock")
    }

    fn start_daemon(&mut self) -> Result<()> {
        let socket = self.socket();
        let mut daemon = Command::new(self.binaries.join("fence-daemon"));
        daemon.arg("--socket").arg(&socket);
        daemon.arg("--state-dir").arg(self.folder.join("state")).env("RUST_LOG", "warn");
        let daemon = self.daemon.insert(daemon.spawn().context("cannot start fence-daemon")?);
        let deadline = Instant::now() + Duration::from_secs(120);
        while UnixStream::connect(&socket).is_err() {
            ensure!(daemon.try_wait()?.is_none(), "fence-daemon stopped");
            ensure!(Instant::now() < deadline, "fence-daemon did not get ready");
            thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }

    fn fencectl(&self) -> Command {
        let mut fencectl = Command::new(self.binaries.join("fencectl"));
        fencectl.current_dir(self.folder.join("home/project")).env_clear();
        fencectl.envs(env::vars_os().filter(|(name, _)| name == "TERM" || name == "NO_COLOR"));
        fencectl.env("PATH", "/usr/bin:/bin").env("HOME", self.folder.join("home"));
        fencectl.env("FENCE_SOCKET", self.socket());
        fencectl
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        if let Some(daemon) = &mut self.daemon
            && let Ok(None) = daemon.try_wait()
        {
            // SIGTERM and not `Child::kill`, so that it removes its pins and cgroups.
            let _ = Command::new("sh").args(["-c", &format!("kill {}", daemon.id())]).status();
            let _ = daemon.wait();
        }
        let _ = fs::remove_dir_all(&self.folder);
    }
}
