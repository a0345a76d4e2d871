//! How soon a change to a live session's policy is in force. The answer comes only once it is.

use super::daemon::Daemon;
use super::site::{Site, millis, timed};
use super::stats::Sample;
use super::table::Figure;
use super::tool_calls::post;
use anyhow::{Result, ensure};
use serde_json::{Value, json};
use std::os::unix::net::UnixStream;

const TARGET_MILLIS: f64 = 20.0;

pub fn measure(site: &Site) -> Result<Vec<Figure>> {
    let daemon = Daemon::start(site)?;
    let (id, connection) = (daemon.start_session()?, UnixStream::connect(daemon.socket())?);
    let ask = |route: &str, body: Value| {
        let route = format!("/v1/sessions/{id}/{route}");
        let (answer, took) = timed(|| post(&connection, &route, &body.to_string()))?;
        anyhow::Ok((serde_json::from_str::<Value>(&answer)?, millis(took)))
    };
    ask("calls", json!({"argv": ["sleep", "600"]}))?;
    let folders = tempfile::tempdir_in("/var/tmp")?;
    let mut times: [Vec<f64>; 5] = Default::default();
    for round in 0..site.size(40, 2) {
        let (host, folder) =
            (format!("host-{round}.test:443"), folders.path().join(round.to_string()));
        std::fs::create_dir(&folder)?;
        let touch = || ask("exec", json!({"argv": ["touch", folder.join("file")]}));
        times[0].push(ask("exec", json!({"argv": ["true"]}))?.1);
        times[1].push(ask("grants", json!({"connect": host}))?.1);
        times[2].push(ask("grants", json!({"connect": host, "revoke": true}))?.1);
        times[3].push(ask("grants", json!({"write": folder}))?.1);
        ensure!(touch()?.0["exit_code"] == 0, "the grant has had no effect");
        times[4].push(ask("grants", json!({"write": folder, "revoke": true}))?.1);
        ensure!(touch()?.0["exit_code"] != 0, "the revoke has had no effect");
    }
    let [call, changes @ ..] = times.map(Sample::from_iter);
    let figure = |(what, took): (&str, Sample)| Figure {
        what: format!("{what}, beside a call of `true`"),
        result: format!("{}, beside {:.1} ms", took.show(1, " ms"), call.median()),
        target: "20 ms",
        met: took.median() <= TARGET_MILLIS,
    };
    let names =
        ["a host is granted", "a host is revoked", "a folder is granted", "a folder is revoked"];
    Ok(names.into_iter().zip(changes).map(figure).collect())
}
