//! What a throwaway machine adds to the start of a session.

use super::daemon::Daemon;
use super::site::{Site, millis, output, timed};
use super::stats::Sample;
use super::table::Figure;
use anyhow::Result;

const TARGET_MILLIS: f64 = 50.0;

pub fn measure(site: &Site) -> Result<Vec<Figure>> {
    let daemon = Daemon::start(site)?;
    let start = |policy| {
        let mut run = daemon.fencectl(&["run", "--quiet", "--policy", policy, "--", "true"]);
        let (_, took) = timed(|| output(&mut run))?;
        daemon.last_session()?.check_whole_and_clean(1)?;
        anyhow::Ok(millis(took))
    };
    let round = |_| Ok((start("default")?, start("machine")?));
    // The first only fills the caches.
    let rounds = &(0..=site.size(21, 1)).map(round).collect::<Result<Vec<_>>>()?[1..];
    let default: Sample = rounds.iter().map(|(default, _)| *default).collect();
    let added: Sample = rounds.iter().map(|(default, machine)| machine - default).collect();
    Ok(vec![Figure {
        what: "`true` under `machine`, beside `default`".into(),
        result: format!("{}, on {:.0} ms", added.show(0, " ms more"), default.median()),
        target: "50 ms more",
        met: added.median() <= TARGET_MILLIS,
    }])
}
