//! What an attach rule adds to the start of a container.

use super::daemon::{Daemon, wait_until};
use super::site::{Site, millis, output, timed};
use super::stats::Sample;
use super::table::Figure;
use crate::setup;
use anyhow::{Context, Result, ensure};
use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

const TARGET_RATIO: f64 = 1.10;
const HOST: &str = include_str!("../../../fence-daemon/tests/containers/host.sh");
const JOIN: &str = r#"echo $$ > "$0/cgroup.procs"; exec "$@""#;

/// The tests' host for containers, with dockerd running.
struct Engine<'a> {
    site: &'a Site,
    cgroup: PathBuf,
    processes: Vec<Child>,
}

impl<'a> Engine<'a> {
    fn start(site: &'a Site) -> Result<Self> {
        let root = output(Command::new("findmnt").args(["-nf", "-t", "cgroup2", "-o", "TARGET"]))?;
        let cgroup = PathBuf::from(root.trim()).join(format!("fence-bench-{}", std::process::id()));
        let (tools, scratch) = (setup::tools().join("containers"), site.path("docker"));
        [&cgroup, &scratch].into_iter().try_for_each(fs::create_dir)?;
        let mut engine = Self { site, cgroup, processes: Vec::new() };
        let mut holder = site.command("sh");
        holder.args(["-c", JOIN]).arg(&engine.cgroup).args(["unshare", "--mount", "--cgroup"]);
        holder.args(["sh", "-c", HOST, "host.sh"]).args([tools.join("root"), scratch]);
        let holder =
            engine.processes.push_mut(holder.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
        std::io::Read::read_exact(holder.stdout.as_mut().context("it has no pipe")?, &mut [0])?;
        let mut dockerd = engine.command(&["dockerd", "--host", &engine.address()]);
        dockerd.args([
            "--iptables=false",
            "--bridge=none",
            "--ip-forward=false",
            "--oom-score-adjust=0",
        ]);
        dockerd.args(["--exec-opt", "native.cgroupdriver=cgroupfs"]).stderr(Stdio::null());
        engine.processes.push(dockerd.spawn()?);
        wait_until("dockerd answers", || {
            Ok(output(&mut engine.command(&["docker", "ps"])).is_ok())
        })?;
        output(engine.command(&["docker", "import"]).arg(tools.join("busybox.tar")).arg("box"))?;
        Ok(engine)
    }

    fn address(&self) -> String {
        format!("unix://{}", self.site.path("docker.sock").display())
    }

    fn command(&self, argv: &[&str]) -> Command {
        let mut command = self.site.command("sh");
        command.args(["-c", JOIN]).arg(self.cgroup.join("engine"));
        command.args([
            "nsenter",
            "--mount",
            "--cgroup",
            &format!("--target={}", self.processes[0].id()),
        ]);
        command.args(argv).env("PATH", "/usr/sbin:/usr/bin").env("DOCKER_HOST", self.address());
        command
    }

    /// The median time, after one untimed run.
    fn run_true(&self, times: usize) -> Result<f64> {
        let run =
            |_| timed(|| output(&mut self.command(&["docker", "run", "--rm", "box", "true"])));
        let runs: Vec<_> = (0..=times).map(run).collect::<Result<_>>()?;
        Ok(runs[1..].iter().map(|(_, time)| millis(*time)).collect::<Sample>().median())
    }
}

impl Drop for Engine<'_> {
    fn drop(&mut self) {
        let _ = fs::write(self.cgroup.join("cgroup.kill"), "1");
        self.processes.iter_mut().for_each(|process| drop(process.wait()));
        let _ = wait_until("its cgroup is gone", || {
            let remove = ["-depth", "-type", "d", "-exec", "rmdir", "{}", "+"];
            Ok(output(Command::new("find").arg(&self.cgroup).args(remove)).is_ok())
        });
    }
}

pub fn measure(site: &Site) -> Result<Vec<Figure>> {
    let (engine, times) = (Engine::start(site)?, site.size(9, 1));
    let (address, cgroup) = (engine.address(), engine.cgroup.display());
    let config = format!(
        "containers = ['{address}']\n[[attach]]\ncgroup = '{cgroup}/docker/*'\npolicy = 'container'"
    );
    let (mut bare, mut ratios) = (Vec::new(), Vec::new());
    for _ in 0..site.size(9, 1) {
        let alone = engine.run_true(times)?;
        let daemon = Daemon::with_config(site, &config)?;
        ratios.push(engine.run_true(times)? / alone);
        bare.push(alone);
        let sessions = daemon.get("/v1/sessions?label=container_image=box")?["sessions"].take();
        ensure!(
            sessions.as_array().map(Vec::len) == Some(times + 1),
            "a container has no tagged session"
        );
        daemon.last_session()?.check_whole_and_clean(4)?;
    }
    let (bare, ratios) = (Sample::from_iter(bare), Sample::from_iter(ratios));
    Ok(vec![Figure {
        what: "`docker run true` under an attach rule, with tags".into(),
        result: format!("{}, on {:.0} ms", ratios.show(2, "×"), bare.median()),
        target: "1.10×",
        met: ratios.median() <= TARGET_RATIO,
    }])
}
