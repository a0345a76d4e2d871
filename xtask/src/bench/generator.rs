//! Loads that no ordinary program makes. A copy of xtask runs them, from the work folder.

use super::site::file_name;
use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags};
use rustix::process::WaitOptions;
use std::ffi::CString;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// Below the home folder. The rest of a probe's name is the time at which it was made.
pub const PROBE_PREFIX: &str = "/.ssh/probe-";
/// Files are closed together, so that most of the time goes to what fence watches.
const OPEN_AT_ONCE: usize = 50;
/// A session's /tmp is its own, and in memory. Two cores would contend for one tree's files.
const FLOOD_TREES: [&str; 2] = ["/tmp/tree0", "/tmp/tree1"];
const PROBE_PERIOD: Duration = Duration::from_millis(10);

#[derive(clap::Subcommand)]
pub enum Generator {
    /// Open each file of the tree, in a new process for each pass, and print the seconds it took
    Opens {
        files: u64,
        passes: u64,
        /// Opens a second [default: as many as it can]
        #[arg(long)]
        rate: Option<f64>,
        /// Meanwhile try a forbidden path at intervals, and print how often
        #[arg(long)]
        probe: bool,
        /// Make two trees in /tmp, and run a pass in each at a time: one core cannot open files on a
        /// disk fast enough for a flood
        #[arg(long)]
        flood: bool,
    },
    /// Make a trivial syscall many times, and print the nanoseconds that one took
    Syscalls { count: u32 },
    /// Make trouble until standard input ends
    Trouble { kind: super::trouble::Trouble },
}

impl Generator {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Opens { files, passes, rate, probe, flood } => {
                let trees = if flood { &FLOOD_TREES[..] } else { &["tree"] };
                if flood {
                    trees.iter().try_for_each(|tree| make_tree(tree, files))?;
                }
                let done = AtomicBool::new(!probe);
                std::thread::scope(|scope| {
                    let prober = scope.spawn(|| probe_until(&done));
                    let took = open_in_passes(files, passes, rate, trees);
                    done.store(true, Ordering::Relaxed);
                    let probes = prober.join().expect("the prober does not panic")?;
                    println!("{} {probes}", took?.as_secs_f64());
                    Ok(())
                })
            }
            Self::Trouble { kind } => kind.make(),
            Self::Syscalls { count } => {
                let began = Instant::now();
                for _ in 0..count {
                    // SAFETY: getppid takes no argument and cannot fail.
                    unsafe { libc::getppid() };
                }
                println!("{}", began.elapsed().as_nanos() as f64 / f64::from(count));
                Ok(())
            }
        }
    }
}

/// The seconds and the number of probes, from what [`Generator::Opens`] prints.
pub fn parse_opens(printed: &str) -> Result<(f64, u64)> {
    let (seconds, probes) = printed.trim().split_once(' ').context("the load printed no result")?;
    Ok((seconds.parse()?, probes.parse()?))
}

/// One clock for the prober and for whoever receives its violations.
pub fn monotonic_nanos() -> i64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    now.tv_sec * 1_000_000_000 + now.tv_nsec
}

/// No process opens a file twice, so no event is a repeat that could be folded.
fn open_in_passes(files: u64, passes: u64, rate: Option<f64>, trees: &[&str]) -> Result<Duration> {
    let (mut batches, at_once) = (Vec::new(), trees.len() as u64);
    for first in (0..files).step_by(OPEN_AT_ONCE) {
        let paths = Vec::from_iter((first..files).take(OPEN_AT_ONCE).map(file_name));
        let (folder, _) = paths[0].split_once('/').context("a file has no folder")?;
        let names = paths.iter().map(|path| CString::new(&path[folder.len() + 1..]));
        batches.push((CString::new(folder)?, names.collect::<Result<_, _>>()?));
    }
    let trees = trees.iter().map(File::open).collect::<Result<Vec<_>, _>>()?;
    let began = Instant::now();
    for pass in 0..passes {
        if pass >= at_once {
            finish_a_pass()?;
        }
        if let Some(rate) = rate {
            let due = Duration::from_secs_f64((pass * files) as f64 / rate);
            std::thread::sleep(due.saturating_sub(began.elapsed()));
        }
        // SAFETY: the child only opens, closes and exits, so it needs no lock of another thread's.
        let child = unsafe { libc::fork() };
        ensure!(child >= 0, "cannot fork: {}", std::io::Error::last_os_error());
        if child == 0 {
            open_all_and_exit(&trees[(pass % at_once) as usize], &batches);
        }
    }
    (0..at_once.min(passes)).try_for_each(|_| finish_a_pass())?;
    Ok(began.elapsed())
}

fn finish_a_pass() -> Result<()> {
    let ended = rustix::process::wait(WaitOptions::empty())?;
    ensure!(ended.and_then(|(_, how)| how.exit_status()) == Some(0), "an open failed");
    Ok(())
}

fn make_tree(tree: &str, files: u64) -> Result<()> {
    for path in (0..files).map(|number| Path::new(tree).join(file_name(number))) {
        if File::create(&path).is_err() {
            std::fs::create_dir_all(path.parent().context("a file has no folder")?)?;
            File::create(&path)?;
        }
    }
    Ok(())
}

/// Calls libc directly: xtask is built without optimisation, and wrappers would then cost too much.
fn open_all_and_exit(tree: &File, batches: &[(CString, Vec<CString>)]) -> ! {
    let (mut status, tree) = (0, tree.as_raw_fd());
    for (folder, names) in batches {
        // SAFETY: `folder` ends in a zero byte.
        status |= unsafe { libc::fchdir(tree) | libc::chdir(folder.as_ptr()) };
        for name in names {
            // SAFETY: so does `name`.
            status |= (unsafe { libc::open(name.as_ptr(), libc::O_RDONLY) } < 0) as i32;
        }
        // SAFETY: this process uses none of those descriptors again.
        unsafe { libc::syscall(libc::SYS_close_range, tree + 1, u32::MAX, 0) };
    }
    // SAFETY: `_exit` runs no handler of the parent's.
    unsafe { libc::_exit(status) }
}

fn probe_until(done: &AtomicBool) -> Result<u64> {
    let (home, mut probes) = (std::env::var("HOME")?, 0);
    while !done.load(Ordering::Relaxed) {
        let path = format!("{home}{PROBE_PREFIX}{}", monotonic_nanos());
        let opened = rustix::fs::open(path, OFlags::RDONLY, Mode::empty());
        ensure!(opened.is_err(), "a probe was let through");
        probes += 1;
        std::thread::sleep(PROBE_PERIOD);
    }
    Ok(probes)
}
