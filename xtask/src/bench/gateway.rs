//! What a session's gateway adds to curl's requests to nginx, over TLS on loopback.

use super::daemon::{Daemon, wait_until};
use super::footprint::{megabytes, other_processes};
use super::site::{Site, output};
use super::stats::Sample;
use super::table::Figure;
use anyhow::{Context, Result, ensure};
use std::process::{Child, Command};

const TARGET_MILLIS: f64 = 0.5;
const TARGET_SHARE: f64 = 0.5;
const TARGET_MB: f64 = 10.0;
const KEY: &str = "made-up-key-0123456789abcdefghijklmnop";
const CERTIFICATE: &str = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 \
    -subj /CN=bench -addext subjectAltName=IP:127.0.0.2 -addext basicConstraints=CA:FALSE \
    -keyout key.pem -out own.pem";

struct Nginx(Child);

impl Nginx {
    fn start(site: &Site, bytes: u64) -> Result<Self> {
        let folder = site.work().display().to_string();
        output(site.command("openssl").args(CERTIFICATE.split_whitespace()))?;
        std::fs::File::create(site.work().join("large"))?.set_len(bytes)?;
        let config = format!(
            "daemon off; master_process off; pid {folder}/pid; events {{}}
             http {{ access_log off; keepalive_requests 1000000; server {{
               listen 127.0.0.2:443 ssl http2; root {folder};
               ssl_certificate own.pem; ssl_certificate_key key.pem; ssl_protocols TLSv1.3;
               location /small {{ if ($http_x_api_key != {KEY}) {{ return 401; }} return 200 ok; }}
             }} }}"
        );
        std::fs::write(site.work().join("nginx.conf"), config)?;
        let mut nginx = site.command("nginx");
        let nginx = nginx.args(["-e", "stderr", "-c", &format!("{folder}/nginx.conf")]).spawn();
        let nginx = Self(nginx.context("cannot run nginx")?);
        wait_until("nginx listens", || Ok(std::net::TcpStream::connect("127.0.0.2:443").is_ok()))?;
        Ok(nginx)
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// The median of curl's own times for each URL, in milliseconds. `shell` takes a script.
fn curl(mut shell: Command, options: &str) -> Result<f64> {
    let script = format!(
        "curl -sS -H x-api-key:$API_KEY -o /dev/null -w '%{{http_code}} %{{time_total}}\\n' {options}"
    );
    let printed = output(shell.arg(script))?;
    let time = |line: &str| {
        Ok(line.strip_prefix("200 ").context("a request has failed")?.parse::<f64>()? * 1000.0)
    };
    Ok(printed.lines().map(time).collect::<Result<Sample>>()?.median())
}

pub fn measure(site: &Site) -> Result<Vec<Figure>> {
    let bytes = site.size(512 << 20, 8 << 20);
    let _nginx = Nginx::start(site, bytes)?;
    let own = site.work().join("own.pem");
    let daemon = Daemon::with_config(site, &format!("upstream_ca = {own:?}"))?;
    let mut start = daemon.fencectl(&["start", "--timeout=10m", "--secret=API_KEY@127.0.0.2:443"]);
    let id = output(start.env("API_KEY", KEY))?;
    // Each round's time without fence, and then with it.
    let rounds = |options: String| {
        let round = |_| {
            let mut bare = site.command("sh");
            bare.env("API_KEY", KEY).env("CURL_CA_BUNDLE", &own).arg("-c");
            let fenced = daemon.fencectl(&["exec", id.trim(), "--", "sh", "-c"]);
            Ok((curl(bare, &options)?, curl(fenced, &options)?))
        };
        (0..site.size(7, 1)).map(round).collect::<Result<Vec<_>>>()
    };
    let mut figures = Vec::new();
    for (version, option) in [("HTTP/1.1", "--http1.1"), ("HTTP/2", "--http2")] {
        let times = rounds(format!("{option} 'https://127.0.0.2/small?[1-1000]'"))?;
        let direct = Sample::from_iter(times.iter().map(|it| it.0)).median();
        let added = Sample::from_iter(times.iter().map(|(direct, gated)| gated - direct));
        figures.push(Figure {
            what: format!("a request with a secret, on a kept connection of {version}"),
            result: format!("{}, on {direct:.2} ms", added.show(2, " ms more")),
            target: "0.5 ms more",
            met: added.median() < TARGET_MILLIS,
        });
        let times = rounds(format!("{option} https://127.0.0.2/large"))?;
        let direct = Sample::from_iter(times.iter().map(|it| bytes as f64 / 1000.0 / it.0));
        let share = Sample::from_iter(times.iter().map(|(direct, gated)| direct / gated));
        figures.push(Figure {
            what: format!("the speed of a download from that host, over {version}"),
            result: format!("{}, of {:.0} MB/s", share.show(2, "×"), direct.median()),
            target: "0.5×",
            met: share.median() >= TARGET_SHARE,
        });
    }
    daemon.counts(id.trim())?.check_whole_and_clean(2000)?;

    let name = |pid| std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
    let gateways = || {
        let others = other_processes(&daemon)?.into_iter();
        anyhow::Ok(Vec::from_iter(others.filter(|&pid| name(pid) == "fence-gateway\n")))
    };
    daemon.start_session()?;
    let found = gateways()?;
    ensure!(found.len() == 1, "two sessions, one with a secret, have {} gateways", found.len());
    let (peak, share) =
        (megabytes(found[0], "status", "VmHWM")?, megabytes(found[0], "smaps_rollup", "Pss")?);
    figures.push(Figure {
        what: "the gateway's memory, after all that".into(),
        result: format!("{share:.1} MB as its share; at most {peak:.1} MB with all shared pages"),
        target: "10 MB",
        met: share < TARGET_MB,
    });
    Ok(figures)
}
