//! A daemon with an empty store, started for one measure.

use super::site::{Site, output};
use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(120);
const LOOK_AGAIN: Duration = Duration::from_millis(20);

pub struct Daemon<'a> {
    site: &'a Site,
    process: Child,
    folder: tempfile::TempDir,
}

impl<'a> Daemon<'a> {
    pub fn start(site: &'a Site) -> Result<Self> {
        Self::with_config(site, "version = 1\n")
    }

    pub fn with_config(site: &'a Site, config: &str) -> Result<Self> {
        let folder = tempfile::tempdir_in(site.path(""))?;
        let log = folder.path().join("log");
        let mut command = site.binary("fence-daemon");
        command.arg("--socket").arg(folder.path().join("run/socket"));
        command.arg("--state-dir").arg(folder.path().join("state"));
        // Its own config, so that the machine's has no say.
        std::fs::write(folder.path().join("config.toml"), config)?;
        command.arg("--config").arg(folder.path().join("config.toml"));
        command.stderr(std::fs::File::create(&log)?);
        let process = command.spawn().context("cannot run fence-daemon")?;
        let mut daemon = Self { site, process, folder };
        wait_until("the daemon is ready", || match daemon.process.try_wait()? {
            Some(status) => bail!("the daemon left, {status}: {}", std::fs::read_to_string(&log)?),
            None => Ok(daemon.request("GET", "/readyz").is_ok()),
        })?;
        Ok(daemon)
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.path().join("run/socket")
    }

    pub fn fencectl(&self, arguments: &[&str]) -> Command {
        let mut command = self.site.binary("fencectl");
        command.env("FENCE_SOCKET", self.socket()).args(arguments);
        command
    }

    /// Starts a long-lived session, which ends by itself if the benchmark is interrupted.
    pub fn start_session(&self) -> Result<String> {
        Ok(output(&mut self.fencectl(&["start", "--timeout=10m"]))?.trim().to_owned())
    }

    /// The body of a successful answer.
    pub fn request(&self, method: &str, route: &str) -> Result<BufReader<UnixStream>> {
        let mut stream = UnixStream::connect(self.socket())?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(format!("{method} {route} HTTP/1.0\r\n\r\n").as_bytes())?;
        let mut answer = BufReader::with_capacity(1 << 16, stream);
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            ensure!(answer.read_line(&mut head)? > 0, "no answer to {route}");
        }
        let status = head.lines().next().unwrap_or_default();
        ensure!(status.contains(" 200 "), "{route}: {status}");
        Ok(answer)
    }

    pub fn get(&self, route: &str) -> Result<Value> {
        Ok(serde_json::from_reader(self.request("GET", route)?)?)
    }

    /// The counts of the newest session, once all its events are stored.
    pub fn last_session(&self) -> Result<Counts> {
        let list = self.get("/v1/sessions?limit=1")?;
        let id = list["sessions"][0]["id"].as_str().context("the daemon lists no session")?;
        self.counts(id)
    }

    pub fn counts(&self, id: &str) -> Result<Counts> {
        let session = self.get(&format!("/v1/sessions/{id}"))?;
        let count = |name: &str| session[name].as_u64().with_context(|| format!("no `{name}`"));
        Ok(Counts {
            id: id.to_owned(),
            events: count("events")?,
            violations: count("violations")?,
            lost: count("lost")?,
            missing: count("lost")? + count("unresolved")? + count("expired")?,
        })
    }

    pub fn while_stopped<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        kill_process(Pid::from_child(&self.process), Signal::STOP)?;
        let result = work();
        kill_process(Pid::from_child(&self.process), Signal::CONT)?;
        result
    }

    /// Waits until the daemon holds no link to an eBPF program.
    pub fn wait_until_detached(&self) -> Result<()> {
        wait_until("the programs are detached", || {
            let descriptors = std::fs::read_dir(format!("/proc/{}/fdinfo", self.pid()))?.flatten();
            let mut held =
                descriptors.filter_map(|entry| std::fs::read_to_string(entry.path()).ok());
            Ok(!held.any(|facts| facts.contains("link_type:")))
        })
    }

    /// User and system time, of threads that have ended too.
    pub fn cpu_time(&self) -> Result<Duration> {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: `clock` is a valid place for the result.
        let found = unsafe { libc::clock_getcpuclockid(self.pid() as i32, &mut clock) } == 0;
        // SAFETY: `time` is a valid place for the result.
        ensure!(found && unsafe { libc::clock_gettime(clock, &mut time) } == 0, "the daemon left");
        Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    }
}

impl Drop for Daemon<'_> {
    /// Sessions outlive their daemon, so they are ended first.
    fn drop(&mut self) {
        let list = self.get("/v1/sessions?state=running").unwrap_or_default();
        for id in list["sessions"].as_array().into_iter().flatten().flat_map(|s| s["id"].as_str()) {
            let _ = self.request("POST", &format!("/v1/sessions/{id}/kill"));
        }
        if let Ok(None) = self.process.try_wait() {
            let _ = kill_process(Pid::from_child(&self.process), Signal::TERM);
            let _ = self.process.wait();
        }
    }
}

pub struct Counts {
    pub id: String,
    pub events: u64,
    pub violations: u64,
    pub lost: u64,
    /// Lost, unresolved or expired.
    pub missing: u64,
}

impl Counts {
    /// A time bought by recording less is no result.
    pub fn check_whole_and_clean(&self, least_events: u64) -> Result<()> {
        let Self { events, violations, missing, .. } = self;
        ensure!(*missing == 0, "{missing} events are missing from the record");
        ensure!(*violations == 0, "the load made {violations} violations");
        ensure!(
            *events >= least_events,
            "{events} events were recorded, of {least_events} or more"
        );
        Ok(())
    }
}

pub fn wait_until(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    let began = Instant::now();
    while !holds()? {
        ensure!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(LOOK_AGAIN);
    }
    Ok(())
}
