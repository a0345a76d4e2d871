//! Reading a large record back.

use super::daemon::Daemon;
use super::flood::{Flood, STEADY_RATE, pour};
use super::site::{Site, millis, output, timed};
use super::stats::{Sample, figure};
use super::table::Figure;
use anyhow::{Result, ensure};
use std::io::Read;
use std::path::Path;

const PAGE_EVENTS: u64 = 1000;
const TARGET_PAGE_MS: f64 = 50.0;
const TARGET_REPORT_BYTES: usize = 10_000_000;
const TARGET_PRINTING_MS: f64 = 1500.0;
const TARGET_OPENING_MS: f64 = 2000.0;

/// A session of at least `events` stored events, with violations spread among them.
fn fill(site: &Site, daemon: &Daemon, events: u64) -> Result<Flood> {
    let flood = pour(site, daemon, events, STEADY_RATE)?;
    let (stored, missing) = (flood.session.events, flood.session.missing);
    ensure!(missing == 0 && stored >= events, "{stored} events were stored; {missing} are missing");
    Ok(flood)
}

pub fn page(site: &Site) -> Result<Vec<Figure>> {
    let daemon = Daemon::start(site)?;
    let events = site.size(10_000_000, 5000);
    let Flood { session, probes, .. } = fill(site, &daemon, events)?;
    let route = format!("/v1/events?session={}&verdict=violation&limit={PAGE_EVENTS}", session.id);
    let expected = probes.min(PAGE_EVENTS);
    let read_page = |_| {
        let mut body = Vec::new();
        let (_, took) = timed(|| Ok(daemon.request("GET", &route)?.read_to_end(&mut body)?))?;
        let page: serde_json::Value = serde_json::from_slice(&body)?;
        let found = page["events"].as_array().map_or(0, Vec::len) as u64;
        ensure!(found == expected, "the page holds {found} violations, not {expected}");
        Ok(millis(took))
    };
    let times: Sample = (0..21).map(read_page).collect::<Result<_>>()?;
    Ok(vec![Figure {
        what: format!("a page of {} violations among {} events", figure(expected), figure(events)),
        result: format!("{}; worst {:.1} ms", times.show(1, " ms"), times.quantile(1.0)),
        target: "50 ms",
        met: times.median() <= TARGET_PAGE_MS,
    }])
}

pub fn report(site: &Site) -> Result<Vec<Figure>> {
    let daemon = Daemon::start(site)?;
    let events = site.size(1_000_000, 5000);
    let id = fill(site, &daemon, events)?.session.id;
    let (html, printing) = timed(|| output(&mut daemon.fencectl(&["report", &id])))?;
    let file = site.path("report.html");
    std::fs::write(&file, &html)?;
    // Untimed, to fill the caches.
    open(site, &file)?;
    let times: Sample = (0..site.size(3, 1)).map(|_| open(site, &file)).collect::<Result<_>>()?;
    Ok(vec![Figure {
        what: format!("the report of {} events", figure(events)),
        result: format!(
            "{:.1} MB, printed in {:.1} s; Chromium shows it in {}",
            html.len() as f64 / 1e6,
            printing.as_secs_f64(),
            times.show(0, " ms"),
        ),
        target: "10 MB, 1.5 s to print, 2 s to show",
        met: html.len() < TARGET_REPORT_BYTES
            && millis(printing) <= TARGET_PRINTING_MS
            && times.median() <= TARGET_OPENING_MS,
    }])
}

/// The milliseconds that it takes beyond those of a blank page, which are the browser's own.
fn open(site: &Site, report: &Path) -> Result<f64> {
    let show = |page: &Path| {
        let flags = ["--headless", "--no-sandbox", "--disable-gpu", "--dump-dom"];
        timed(|| output(site.command("chromium").args(flags).arg(page)))
    };
    let ((_, blank), (page, took)) = (show("about:blank".as_ref())?, show(report)?);
    ensure!(page.contains(r#"<div class="verdict bad">"#), "the report shows no verdict");
    Ok(millis(took.saturating_sub(blank)))
}
