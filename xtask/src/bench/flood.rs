//! A flood of distinct events, and how soon a violation gets through it.

use super::daemon::{Counts, Daemon, wait_until};
use super::footprint::megabytes;
use super::generator::{PROBE_PREFIX, monotonic_nanos, parse_opens};
use super::site::{Site, output, timed};
use super::stats::{Sample, figure};
use super::table::Figure;
use anyhow::{Context, Result, ensure};
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::sync::mpsc;

const TARGET_RATE: u64 = 600_000;
/// This much leaves a little of two cores idle.
pub const STEADY_RATE: u64 = 300_000;
/// The time runs until the session has ended, which takes a moment after its last open.
const END_ALLOWANCE_SECONDS: f64 = 0.5;
const QUICK_RATE: u64 = 5000;
const TARGET_LATENCY_MS: f64 = 5.0;

pub struct Flood {
    pub opens: u64,
    pub probes: u64,
    /// From before the session started until its last event was stored.
    pub seconds: f64,
    pub session: Counts,
}

/// Runs one session that makes `opens` distinct opens, with a violation now and then.
pub fn pour(site: &Site, daemon: &Daemon, opens: u64, rate: u64) -> Result<Flood> {
    let files = site.tree()?;
    let passes = opens.div_ceil(files);
    let mut run = daemon.fencectl(&["run", "--quiet", "--", "./xtask", "bench-load", "opens"]);
    run.args([files, passes].map(|number| number.to_string()));
    run.args(["--flood", "--probe", "--rate", &site.size(rate, QUICK_RATE).to_string()]);
    let ((printed, session), took) = timed(|| Ok((output(&mut run)?, daemon.last_session()?)))?;
    let (_, probes) = parse_opens(&printed)?;
    Ok(Flood { opens: passes * files, probes, seconds: took.as_secs_f64(), session })
}

pub fn throughput(site: &Site) -> Result<Vec<Figure>> {
    Ok(vec![at_rate(site, TARGET_RATE)?.remove(0), backlog(site)?])
}

/// The daemon's own pace: it is stopped while the load runs, and then has both cores.
fn backlog(site: &Site) -> Result<Figure> {
    let (files, passes) = (site.size(20_000, 1000), site.size(50, 2));
    let daemon = Daemon::with_config(site, "ring_size = '256MiB'")?;
    let load = format!("./xtask bench-load opens {files} {passes} --flood");
    let script = format!("echo; read _; {load}; read _; true");
    let mut run = daemon.fencectl(&["run", "--quiet", "--", "sh", "-c", &script]);
    let mut run = run.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (mut input, output) = run.stdin.take().zip(run.stdout.take()).context("it has no pipes")?;
    let mut lines = BufReader::new(output).lines();
    lines.next().context("the session did not start")??;
    daemon.while_stopped(|| {
        input.write_all(b"\n")?;
        parse_opens(&lines.next().context("the load failed")??)
    })?;
    let (session, took) = timed(|| daemon.last_session())?;
    drop(input);
    run.wait()?;
    session.check_whole_and_clean(files * passes)?;
    let rate = (files * passes) as f64 / took.as_secs_f64();
    Ok(Figure {
        what: format!("{} distinct opens that wait in the ring", figure(files * passes)),
        result: format!(
            "stored at {} a second, 0 lost",
            figure((rate / 1e4).round() as u64 * 10_000)
        ),
        target: "600,000 a second",
        met: rate >= TARGET_RATE as f64,
    })
}

pub fn latency(site: &Site) -> Result<Vec<Figure>> {
    at_rate(site, STEADY_RATE)
}

fn at_rate(site: &Site, rate: u64) -> Result<Vec<Figure>> {
    let rate = site.size(rate, QUICK_RATE);
    site.tree()?;
    let daemon = Daemon::start(site)?;
    let delays = Delays::follow(&daemon, "")?;

    let (planned, cpu_before) = (site.size(30, 2), daemon.cpu_time()?);
    let Flood { opens, probes, seconds, session } = pour(site, &daemon, planned * rate, rate)?;
    let cpu = (daemon.cpu_time()? - cpu_before).as_secs_f64();
    let Counts { events, violations, missing, .. } = session;
    ensure!(events + missing >= opens, "{events} stored and {missing} missing, of {opens} made");
    ensure!(missing > 0 || violations == probes, "{violations} violations for {probes} probes");

    let delays = delays.of(violations)?;
    let stored = Figure {
        what: format!("{} distinct opens a second, for {planned} s", figure(rate)),
        result: format!(
            "stored in {seconds:.1} s, {} lost; the daemon took {:.2} µs of CPU an event, and \
             {:.0} MB at most",
            figure(missing),
            cpu * 1e6 / opens as f64,
            megabytes(daemon.pid(), "status", "VmHWM")?,
        ),
        target: "keeps pace, none lost",
        met: missing == 0 && seconds <= planned as f64 + END_ALLOWANCE_SECONDS,
    };
    let latency = Figure {
        what: "a violation reaches a subscriber, during that flood".into(),
        result: format!(
            "{:.1} ms at the 99th percentile; median {:.1} ms, worst {:.1} ms, of {}",
            delays.quantile(0.99),
            delays.median(),
            delays.quantile(1.0),
            figure(violations),
        ),
        target: "5 ms",
        met: violations == probes && delays.quantile(0.99) <= TARGET_LATENCY_MS,
    };
    Ok(vec![stored, latency])
}

/// How long probes take to reach a subscriber, in milliseconds.
pub struct Delays(mpsc::Receiver<f64>);

impl Delays {
    /// `filter` is added to the stream's query.
    pub fn follow(daemon: &Daemon, filter: &str) -> Result<Self> {
        let stream =
            daemon.request("GET", &format!("/v1/events/stream?verdict=violation{filter}"))?;
        let (tell, told) = mpsc::channel();
        // It ends when the daemon does.
        std::thread::spawn(move || {
            let mut delays =
                stream.lines().map_while(Result::ok).filter_map(|line| delay_of(&line));
            delays.try_for_each(|delay| tell.send(delay))
        });
        Ok(Self(told))
    }

    pub fn of(self, violations: u64) -> Result<Sample> {
        let mut delays = Vec::new();
        wait_until("every violation has arrived", || {
            delays.extend(self.0.try_iter());
            Ok(delays.len() as u64 >= violations)
        })?;
        ensure!(!delays.is_empty(), "no violation arrived");
        Ok(Sample::from_iter(delays))
    }
}

/// The milliseconds since the probe that this line of the stream tells of.
fn delay_of(line: &str) -> Option<f64> {
    let now = monotonic_nanos();
    let (_, rest) = line.split_once(PROBE_PREFIX)?;
    let made: i64 = rest.split_once('"')?.0.parse().ok()?;
    Some((now - made) as f64 / 1e6)
}
