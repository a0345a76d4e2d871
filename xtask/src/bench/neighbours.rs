//! What one session's trouble costs two quiet ones: a clean one, and one with violations.

use super::daemon::Daemon;
use super::flood::Delays;
use super::footprint::megabytes;
use super::generator::parse_opens;
use super::site::{Site, output};
use super::stats::figure;
use super::table::Figure;
use super::trouble::{HUNG_MOUNT, Trouble};
use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::thread::UnshareFlags;
use std::ffi::CString;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};

const OPENS_A_SECOND: u64 = 10_000;
const STALLED_CLIENTS: usize = 500;
const TARGET_LATENCY_MS: f64 = 100.0;

pub fn measure(site: &Site) -> Result<Vec<Figure>> {
    site.tree()?;
    std::fs::create_dir_all(site.home().join(".ssh"))?;
    std::fs::write(site.home().join(".ssh/key"), "made up")?;
    Trouble::value_variants().iter().map(|&trouble| beside(site, trouble)).collect()
}

fn beside(site: &Site, trouble: Trouble) -> Result<Figure> {
    let mount = (trouble == Trouble::HungMount).then(|| HungMount::new(site)).transpose()?;
    let daemon = Daemon::start(site)?;
    let load = |name: &str| {
        let mut run = daemon.fencectl(&["run", "--quiet", "--name", name, "--", "./xtask"]);
        run.arg("bench-load").stdout(Stdio::piped());
        run
    };
    let name = trouble.to_possible_value().context("it has no name")?;
    let mut troubled = load("troubled");
    troubled.args(["trouble", name.get_name()]).stdin(Stdio::piped()).stderr(Stdio::null());
    let mut troubled = troubled.spawn()?;
    let said = troubled.stdout.take().and_then(|out| BufReader::new(out).lines().next());
    ensure!(said.transpose()?.is_some(), "{} did not start", trouble.describe());
    let clients = if trouble == Trouble::StalledClients { STALLED_CLIENTS } else { 0 };
    let clients: Vec<_> = (0..clients).map(|_| stall(&daemon)).collect::<Result<_>>()?;

    let probing = daemon.start_session()?;
    let delays = Delays::follow(&daemon, &format!("&session={probing}"))?;
    let (files, passes) = (1000, site.size(80, 10));
    let work = |run: &mut Command| {
        run.arg("opens").args([files, passes].map(|it: u64| it.to_string()));
        run.args(["--rate", &OPENS_A_SECOND.to_string()]);
    };
    let mut probes = daemon.fencectl(&["exec", "--quiet", &probing, "--", "./xtask", "bench-load"]);
    let mut clean = load("clean");
    [&mut probes, &mut clean].into_iter().for_each(work);
    let clean = clean.spawn()?;
    let (_, probes) = parse_opens(&output(probes.arg("--probe"))?)?;
    ensure!(clean.wait_with_output()?.status.success(), "the clean neighbour failed");
    let (clean, probing) = (daemon.counts("clean")?, daemon.counts(&probing)?);
    let delays = delays.of(probing.violations)?;
    let memory = megabytes(daemon.pid(), "status", "VmHWM")?;

    drop((clients, mount, troubled.stdin.take()));
    troubled.wait()?;
    let own = daemon.counts("troubled")?;
    let missing = clean.missing + probing.missing + probes.abs_diff(probing.violations);
    ensure!(clean.events + clean.missing >= files * passes, "the clean neighbour lacks events");
    Ok(Figure {
        what: format!("beside {}", trouble.describe()),
        result: format!(
            "{:.1} ms at the 99th percentile, {} lost; the daemon took {memory:.0} MB at most. The \
             troubled session has {} events and {} violations, and lost {}",
            delays.quantile(0.99),
            figure(missing),
            figure(own.events),
            figure(own.violations),
            figure(own.lost),
        ),
        target: "100 ms, none lost",
        met: missing + clean.violations == 0 && delays.quantile(0.99) <= TARGET_LATENCY_MS,
    })
}

fn stall(daemon: &Daemon) -> Result<UnixStream> {
    let mut client = UnixStream::connect(daemon.socket())?;
    client.write_all(b"GET /v1/events?session=troubled&limit=10000 HTTP/1.0\r\n\r\n")?;
    Ok(client)
}

/// A FUSE mount with no server, which only this thread and what it starts can see.
struct HungMount {
    path: PathBuf,
    _device: File,
}

impl HungMount {
    fn new(site: &Site) -> Result<Self> {
        // SAFETY: the descriptor table stays shared; only the mounts and working folder part.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
        let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        rustix::mount::mount_change("/", private)?;
        let path = site.work().join(HUNG_MOUNT);
        std::fs::create_dir(&path)?;
        let device = File::options().read(true).write(true).open("/dev/fuse")?;
        let options = format!("fd={},rootmode=40755,user_id=0,group_id=0", device.as_raw_fd());
        let options = CString::new(options + ",allow_other")?;
        rustix::mount::mount("hung", &path, "fuse", MountFlags::empty(), &*options)?;
        Ok(Self { path, _device: device })
    }
}

impl Drop for HungMount {
    fn drop(&mut self) {
        let _ = rustix::mount::unmount(&self.path, UnmountFlags::DETACH);
    }
}
