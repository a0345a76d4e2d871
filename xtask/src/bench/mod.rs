//! `cargo xtask bench`: what fence costs, as Markdown tables. docs/performance.md has the method.

mod calls;
mod check;
mod compare;
mod daemon;
mod docker;
mod flood;
mod footprint;
mod gateway;
mod generator;
mod grants;
mod loads;
mod machine;
mod neighbours;
mod record;
mod site;
mod stats;
mod table;
mod tool_calls;
mod trouble;

pub use generator::Generator;

use crate::cargo::{Build, Profile};
use crate::setup;
use crate::shell::{self, Run};
use anyhow::{Result, ensure};
use clap::ValueEnum;
use site::Site;
use std::env;
use std::path::PathBuf;
use table::Tables;

const PACKAGES: &[&str] = &[
    "bubblewrap",
    "chromium",
    "curl",
    "gcc",
    "git",
    "iproute2",
    "libc6-dev",
    "nginx-light",
    "nodejs",
    "npm",
    "openssl",
    "strace",
    "time",
];

#[derive(clap::Args)]
pub struct Args {
    /// What to measure [default: everything]
    #[arg(value_enum)]
    measures: Vec<Measure>,
    /// Small sizes and few rounds: shows that the measures work, and gives no figure worth keeping
    #[arg(long)]
    quick: bool,
    /// A folder with ready `fence-daemon` and `fencectl` [default: build them for release]
    #[arg(long, env = "FENCE_BIN_DIR", value_name = "DIR")]
    bin_dir: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Measure {
    /// Start a session and run `true`
    Start,
    /// How much later a session starts under `machine` than under `default`
    Machine,
    /// A call of `true` over the API
    Call,
    /// A large file into a session and out again
    Files,
    /// How soon a grant or a revoke is in force
    Grants,
    /// What the gateway adds to a request and to a download, and its memory
    Gateway,
    /// Compile C files
    Compile,
    /// `grep -r` over many small files
    Grep,
    /// Run `true` many times
    Execs,
    /// Commit, clone, pack and install, all locally
    GitNpm,
    /// What an attach rule adds to `docker run true`
    Docker,
    /// Store a flood of distinct events
    Flood,
    /// How soon a violation reaches a subscriber during a flood of half that rate
    Latency,
    /// What each kind of trouble in one session costs the others
    Neighbours,
    /// Read a page of violations from a large store
    Page,
    /// Print and open the report of a large session
    Report,
    /// What a syscall costs outside every session
    Outside,
    /// What an open costs under a large policy
    Rules,
    /// The idle daemon's memory and CPU
    Idle,
    /// The daemon's memory with many sessions
    Sessions,
    /// A supervisor's memory
    Supervisor,
    /// How fast `check` reads strace logs, and in how much memory
    Check,
}

pub fn run(Args { measures, quick, bin_dir }: Args) -> Result<()> {
    let binaries = bin_dir.map_or_else(|| setup::binaries(Build::native(Profile::Release)), Ok)?;
    setup::debian_packages(PACKAGES)?;
    if measures.is_empty() || measures.contains(&Measure::Docker) {
        setup::container_tools()?;
    }
    if !shell::is_root() {
        let mut again = shell::as_root("env")?;
        again.arg(format!("PATH={}:/usr/sbin:/sbin", env::var("PATH")?)).arg(env::current_exe()?);
        again.arg("bench").arg("--bin-dir").arg(binaries).args(quick.then_some("--quick"));
        return again.args(measures.iter().map(Measure::to_string)).run();
    }
    let site = Site::new(&binaries, quick)?;
    let chosen = if measures.is_empty() { Measure::value_variants() } else { &measures };
    let any = |some: &[Measure]| some.iter().any(|measure| chosen.contains(measure));
    let mut tables = Tables::default();

    for load in loads::ALL.iter().filter(|load| any(&[load.measure])) {
        tables.add_load(load.measure, || compare::measure(&site, load));
    }
    let groups: [(&[Measure], table::Measurement); 16] = [
        (&[Measure::Call], tool_calls::call),
        (&[Measure::Files], tool_calls::files),
        (&[Measure::Grants], grants::measure),
        (&[Measure::Gateway], gateway::measure),
        (&[Measure::Machine], machine::measure),
        (&[Measure::Docker], docker::measure),
        (&[Measure::Flood], flood::throughput),
        (&[Measure::Latency], flood::latency),
        (&[Measure::Neighbours], neighbours::measure),
        (&[Measure::Page], record::page),
        (&[Measure::Report], record::report),
        (&[Measure::Outside], calls::outside),
        (&[Measure::Rules], calls::rules),
        (&[Measure::Idle], footprint::idle),
        (&[Measure::Sessions, Measure::Supervisor], footprint::sessions),
        (&[Measure::Check], check::measure),
    ];
    for (group, measure) in groups.into_iter().filter(|(group, _)| any(group)) {
        tables.add_figures(group[0], || measure(&site));
    }

    println!("{}\n{tables}", site.describe()?);
    ensure!(tables.failures == 0, "{} of the measures could not be taken", tables.failures);
    Ok(())
}

impl std::fmt::Display for Measure {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(self.to_possible_value().ok_or(std::fmt::Error)?.get_name())
    }
}
