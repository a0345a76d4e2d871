//! What a tool call costs over the API, and what a large file costs the daemon.

use super::daemon::Daemon;
use super::site::{Site, millis, output, timed};
use super::stats::Sample;
use super::table::Figure;
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

const PAUSE: Duration = Duration::from_millis(5);
const TARGET_MILLIS: f64 = 2.0;
const TARGET_MEGABYTES: f64 = 50.0;

pub fn call(site: &Site) -> Result<Vec<Figure>> {
    let daemon = Daemon::start(site)?;
    let id = daemon.start_session()?;
    let route = format!("/v1/sessions/{id}/exec");
    // As an HTTP library does, it keeps its connection.
    let connection = UnixStream::connect(daemon.socket())?;
    let fenced = |body: &str| {
        let (answer, took) = timed(|| post(&connection, &route, body))?;
        ensure!(serde_json::from_str::<Value>(&answer)?["exit_code"] == 0, "{answer}");
        Ok(millis(took))
    };
    let measure = |what: &str, body: &str, pause, target| {
        // In runs, so that what fence does after a call slows its own next call, and no bare spawn.
        let run = |once: &dyn Fn() -> Result<f64>| {
            let times = (0..site.size(40, 4)).map(|_| {
                std::thread::sleep(pause);
                once()
            });
            anyhow::Ok(times.collect::<Result<Sample>>()?.median())
        };
        let bare = || Ok(millis(timed(|| output(&mut site.command("/usr/bin/true")))?.1));
        let round = |_| Ok((run(&bare)?, run(&|| fenced(body))?));
        let rounds = (0..site.size(21, 1)).map(round).collect::<Result<Vec<_>>>()?;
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
        measure("a call of `true` over the API", program, Duration::ZERO, "2 ms more")?,
        measure("the same after a pause of 5 ms", program, PAUSE, "none")?,
        measure("the same in the lasting shell", line, Duration::ZERO, "none")?,
    ])
}

pub fn post(mut connection: &UnixStream, route: &str, body: &str) -> Result<String> {
    let head =
        format!("POST {route} HTTP/1.1\r\nhost: fence\r\ncontent-length: {}\r\n\r\n", body.len());
    connection.write_all((head + body).as_bytes())?;
    let (mut answer, mut head) = (BufReader::new(connection), String::new());
    while !head.ends_with("\r\n\r\n") {
        ensure!(answer.read_line(&mut head)? > 0, "no answer to {route}");
    }
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
    Ok(std::io::read_to_string(answer.take(length.context("the answer has no length")?.parse()?))?)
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
