//! Memory, and CPU at rest.

use super::daemon::Daemon;
use super::site::{Site, output};
use super::table::Figure;
use anyhow::{Context, Result, ensure};
use std::time::Duration;

const TARGET_IDLE_MB: f64 = 30.0;
const TARGET_IDLE_PERCENT: f64 = 0.1;
const TARGET_BUSY_MB: f64 = 150.0;
const TARGET_SUPERVISOR_MB: f64 = 3.0;

pub fn idle(site: &Site) -> Result<Vec<Figure>> {
    let daemon = Daemon::start(site)?;
    output(&mut daemon.fencectl(&["run", "--quiet", "--", "true"]))?;
    daemon.last_session()?.check_whole_and_clean(1)?;
    let (rest, before) = (Duration::from_secs(site.size(15, 1)), daemon.cpu_time()?);
    std::thread::sleep(rest);
    let percent = 100.0 * (daemon.cpu_time()? - before).div_duration_f64(rest);
    let (resident, shown) = memory(&daemon)?;
    Ok(vec![
        Figure {
            what: "the idle daemon's memory, after one session".into(),
            result: shown,
            target: "30 MB",
            met: resident < TARGET_IDLE_MB,
        },
        Figure {
            what: "the idle daemon's CPU".into(),
            result: format!("{percent:.3}% of a core"),
            target: "0.1%",
            met: percent < TARGET_IDLE_PERCENT,
        },
    ])
}

pub fn sessions(site: &Site) -> Result<Vec<Figure>> {
    let (daemon, count) = (Daemon::start(site)?, site.size(200, 5));
    for _ in 0..count {
        let id = daemon.start_session()?;
        output(&mut daemon.fencectl(&["exec", &id, "--", "ls", "/usr"]))?;
        daemon.last_session()?.check_whole_and_clean(1)?;
    }
    let (resident, shown) = memory(&daemon)?;
    let supervisors = other_processes(&daemon)?;
    ensure!(supervisors.len() >= count, "found {} of {count} supervisors", supervisors.len());
    let of_each = |field| -> Result<f64> {
        let sizes = supervisors.iter().map(|&pid| megabytes(pid, "smaps_rollup", field));
        Ok(sizes.sum::<Result<f64>>()? / count as f64)
    };
    let (share, whole) = (of_each("Pss")?, of_each("Rss")?);
    Ok(vec![
        Figure {
            what: format!("the daemon's memory, with {count} live sessions"),
            result: shown,
            target: "150 MB",
            met: resident < TARGET_BUSY_MB,
        },
        Figure {
            what: "one supervisor among them".into(),
            result: format!("{share:.1} MB as its share; {whole:.1} MB with all shared pages"),
            target: "3 MB",
            met: share < TARGET_SUPERVISOR_MB,
        },
    ])
}

/// Resident megabytes, and the same in words.
fn memory(daemon: &Daemon) -> Result<(f64, String)> {
    let resident = megabytes(daemon.pid(), "status", "VmRSS")?;
    let heap = megabytes(daemon.pid(), "status", "RssAnon")?;
    Ok((resident, format!("{resident:.1} MB resident, {heap:.1} MB of it anonymous")))
}

/// Reads a line such as `VmRSS: 100 kB` from one of a process's files in /proc.
pub fn megabytes(pid: u32, file: &str, field: &str) -> Result<f64> {
    let text = std::fs::read_to_string(format!("/proc/{pid}/{file}"))?;
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    let value = value.with_context(|| format!("no {field} in /proc/{pid}/{file}"))?;
    Ok(value.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0 / 1e6)
}

/// All that runs in the benchmark's network namespace, but for the benchmark and the daemon.
pub fn other_processes(daemon: &Daemon) -> Result<Vec<u32>> {
    let network = |pid: u32| std::fs::read_link(format!("/proc/{pid}/ns/net")).ok();
    let known = [std::process::id(), daemon.pid()];
    let pids = std::fs::read_dir("/proc")?.flatten();
    let pids = pids.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    Ok(pids.filter(|pid| !known.contains(pid) && network(*pid) == network(known[0])).collect())
}
