//! What a tool call costs over the API, and what a large file costs the daemon.

use super::daemon::Daemon;
use super::site::{Site, millis, output, timed};
use super::stats::Sample;
use super::table::Figure;
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::time::Duration;

const PAUSE: Duration = Duration::from_millis(5);
const TARGET_MILLIS: f64 = 2.0;
const TARGET_MEGABYTES: f64 = 50.0;

pub fn call(site: &Site) -> Result<Vec<Figure>> {
    let daemon = Daemon::start(site)?;
    let id = daemon.start_session()?;
    let route = format!("/v1/sessions/{id}/exec");
    let fenced = |body: &str| {
        let (answer, took) =
            timed(|| Ok(std::io::read_to_string(daemon.send("POST", &route, body)?)?))?;
        ensure!(serde_json::from_str::<Value>(&answer)?["exit_code"] == 0, "{answer}");
        Ok(millis(took))
    };
    let measure = |what: &str, body: &str, target| {
        // With a pause, what fence does after a call cannot slow the bare spawn, or the next call.
        let round = |_| {
            std::thread::sleep(PAUSE);
            let (_, bare) = timed(|| output(&mut site.command("/usr/bin/true")))?;
            std::thread::sleep(PAUSE);
            Ok((millis(bare), fenced(body)?))
        };
        let rounds = (0..site.size(500, 10)).map(round).collect::<Result<Vec<_>>>()?;
        daemon.counts(&id)?.check_whole_and_clean(rounds.len() as u64)?;
        let bare: Sample = rounds.iter().map(|(bare, _)| *bare).collect();
        let added: Sample = rounds.iter().map(|(bare, fenced)| fenced - bare).collect();
        anyhow::Ok(Figure {
            what: format!("{what}, beside a bare spawn"),
            result: format!("{}, on {:.1} ms", added.show(1, " ms more"), bare.median()),
            met: target == "none" || added.median() <= TARGET_MILLIS,
            target,
        })
    };
    let (program, line) = (r#"{"argv": ["/usr/bin/true"]}"#, r#"{"line": "/usr/bin/true"}"#);
    Ok(vec![
        measure("a call of `true` over the API", program, "2 ms more")?,
        measure("the same in the lasting shell", line, "none")?,
    ])
}

pub fn files(site: &Site) -> Result<Vec<Figure>> {
    let (size, daemon) = (site.size("1G", "16M"), Daemon::start(site)?);
    let [source, back] = ["source", "back"].map(|name| site.path(name).display().to_string());
    let sh = |script: String| output(site.command("sh").args(["-c", &script]));
    sh(format!("head -c{size} /dev/urandom >{source}"))?;
    let id = daemon.start_session()?;
    // Loading the programs takes more for a moment, so the peak is counted from here.
    std::fs::write(format!("/proc/{}/clear_refs", daemon.pid()), "5")?;
    let inside = format!("{id}:large");
    let ((), bare) =
        timed(|| sh(format!("cat {source} | cat >large; cat large | cat >{back}")).map(drop))?;
    sh(format!("rm large {back}"))?;
    let copy = |from, to| output(&mut daemon.fencectl(&["cp", from, to]));
    let (_, took) = timed(|| copy(&source, &inside).and_then(|_| copy(&inside, &back)))?;
    sh(format!("cmp {source} {back} && rm {source} {back} large"))?;
    daemon.counts(&id)?.check_whole_and_clean(2)?;
    let status = std::fs::read_to_string(format!("/proc/{}/status", daemon.pid()))?;
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    let peak = peak.context("the daemon has no VmHWM")?.parse::<f64>()? * 1024.0 / 1e6;
    let ratio = took.as_secs_f64() / bare.as_secs_f64();
    Ok(vec![Figure {
        what: format!("a file of {size}iB in and out with `fencectl cp`"),
        result: format!(
            "the daemon's peak is {peak:.0} MB resident; {ratio:.1}× the time of two copies through a pipe"
        ),
        target: "50 MB",
        met: peak < TARGET_MEGABYTES,
    }])
}
