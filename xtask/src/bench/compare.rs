//! Times one load bare, under fence, under strace and under bubblewrap, in turn.

use super::daemon::Daemon;
use super::loads::{Job, Load, Target};
use super::site::{Site, millis, output, timed};
use super::stats::Sample;
use super::table::{LoadRow, yes_or_no};
use anyhow::{Result, ensure};
use std::process::Command;
use std::time::{Duration, Instant};

/// strace can take thirty times as long as the rest. It sits out once it has used this much.
const STRACE_TIME: Duration = Duration::from_secs(8);

#[derive(Clone, Copy, PartialEq)]
enum Runner {
    Bare,
    Fence,
    Bubblewrap,
    Strace,
}

/// Milliseconds, by [`Runner`].
type Round = [Option<f64>; 4];

pub fn measure(site: &Site, load: &Load) -> Result<LoadRow> {
    let job = (load.prepare)(site)?;
    let daemon = Daemon::start(site)?;
    let run = |runner| timed(|| output(&mut command(runner, &job, site, &daemon)));
    // Untimed, to fill the caches.
    let (expected, _) = run(Runner::Bare)?;
    run(Runner::Fence)?;

    let (mut rounds, mut daemon_cpu, mut in_strace) = (Vec::new(), Vec::new(), Duration::ZERO);
    let mut order = [Runner::Bare, Runner::Fence, Runner::Bubblewrap];
    for _ in 0..site.size(load.rounds, 1) {
        let mut round = Round::default();
        let strace = (in_strace < STRACE_TIME).then_some(Runner::Strace);
        for runner in order.into_iter().chain(strace) {
            let (cpu_before, began) = (daemon.cpu_time()?, Instant::now());
            let (printed, took) = run(runner)?;
            ensure!(printed == expected, "the load printed something else than in a bare run");
            round[runner as usize] = Some(millis(took));
            match runner {
                Runner::Fence => {
                    daemon.last_session()?.check_whole_and_clean(job.least_events)?;
                    daemon_cpu.push(millis(daemon.cpu_time()? - cpu_before));
                }
                Runner::Strace => in_strace += began.elapsed(),
                Runner::Bare | Runner::Bubblewrap => {}
            }
        }
        rounds.push(round);
        // So that none always runs in the wake of the same other.
        order.rotate_left(1);
    }
    Ok(row(job.title, load.target, &rounds, &Sample::from_iter(daemon_cpu)))
}

fn command(runner: Runner, job: &Job, site: &Site, daemon: &Daemon) -> Command {
    let mut argv = job.argv.iter();
    let mut command = match runner {
        Runner::Bare => site.command(argv.next().expect("a job names a program")),
        Runner::Fence => daemon.fencectl(&["run", "--quiet", "--"]),
        Runner::Strace => {
            let mut strace = site.command("strace");
            strace.args(["-f", "--seccomp-bpf", "-e", "trace=%file,%process,%network", "-o"]);
            strace.arg(site.path("strace.log"));
            strace
        }
        Runner::Bubblewrap => {
            let mut bwrap = site.command("bwrap");
            bwrap.args(["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]);
            bwrap.args(["--tmpfs", "/tmp", "--unshare-pid", "--unshare-ipc"]);
            for folder in [site.work(), site.home().join(".npm")] {
                bwrap.arg("--bind").args([&folder, &folder]);
            }
            bwrap
        }
    };
    command.args(argv);
    command
}

/// Each run is set against the bare run of its own round, which cancels slow drift.
fn row(title: String, target: Target, rounds: &[Round], daemon_cpu: &Sample) -> LoadRow {
    let cost = |runner: Runner| -> Sample {
        let against_bare = |round: &Round| {
            let (took, bare) = (round[runner as usize]?, round[Runner::Bare as usize]?);
            Some(if let Target::Bubblewrap = target { took - bare } else { took / bare })
        };
        rounds.iter().filter_map(against_bare).collect()
    };
    let shown = |runner| match target {
        Target::Bubblewrap => cost(runner).show(1, " ms more"),
        Target::Ratio(_) | Target::Unset => cost(runner).show(2, "×"),
    };
    let met = |most| yes_or_no(cost(Runner::Fence).median() <= most);
    let (target, met) = match target {
        Target::Bubblewrap => ("bubblewrap's".into(), met(cost(Runner::Bubblewrap).median())),
        Target::Ratio(most) => (format!("{most:.2}×"), met(most)),
        Target::Unset => ("none".into(), String::new()),
    };
    let bare: Sample = rounds.iter().filter_map(|round| round[Runner::Bare as usize]).collect();
    [
        title,
        format!("{:.1} ms", bare.median()),
        shown(Runner::Fence),
        format!("{:.1} ms", daemon_cpu.median()),
        shown(Runner::Strace),
        shown(Runner::Bubblewrap),
        target,
        met,
    ]
}
