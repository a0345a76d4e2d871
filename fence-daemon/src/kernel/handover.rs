//! Putting this build's programs in force, in place of whatever an earlier daemon left.

use super::control::ControlMap;
use super::hooks::Tracepoints;
use super::perf::unpreempted;
use super::pins::Pins;
use super::programs::Generation;
use super::{session_maps, sys, syscalls};
use anyhow::{Context, Result, ensure};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// Long enough for each event that the old programs have seen to pass the new ones too.
const HANDOVER_PAUSE: Duration = Duration::from_millis(25);

/// The last is the generation that was replaced, and how often the kernel had skipped it.
type TakenOver = (Generation, ControlMap, Option<(u32, u64)>);

/// Every step leaves one generation in force, so the daemon may die at any of them.
pub fn take_over(
    pins: &Pins,
    cgroup_root: &Path,
    ring_size: u32,
    wants_lsm: bool,
) -> Result<TakenOver> {
    pins.check_layouts()?;
    let open_control = || ControlMap::map(sys::open_pin(&pins.map("CONTROL"))?);
    let mut in_force = 0;
    if pins.map("CONTROL").try_exists()? {
        let control = open_control().context("cannot map the earlier programs' settings")?;
        control.handover().store(0, SeqCst);
        in_force = control.generation().load(SeqCst);
    }
    // Such a session's coverage rests on the layer.
    let needs_lsm = in_force != 0 && unpreempted(|| session_maps::any_has_lsm(pins))?;
    let with_lsm = wants_lsm || needs_lsm;
    let (build, mut earlier) = (own_build(with_lsm)?, Generation::all(pins)?);
    let next = earlier.iter().map(|old| old.number).fold(in_force, u32::max) + 1;
    let own = match earlier.iter().position(|old| old.number == in_force && old.build == build) {
        Some(place) => {
            if with_lsm && !earlier[place].has_lsm() {
                log::warn!(
                    "sessions get no BPF LSM layer: the kernel refused it when the running programs \
                     were loaded; a restart with no session tries again"
                );
            }
            earlier.swap_remove(place)
        }
        None => Generation::load(pins, next, build, ring_size, with_lsm)?,
    };
    ensure!(
        own.has_lsm() || !needs_lsm,
        "running sessions have the BPF LSM layer, and the kernel refuses this build's; start the \
         build that they have, and stop that once they have ended"
    );
    let control = open_control().context("cannot map the programs' settings")?;
    control.set_syscalls(&syscalls::table());
    own.attach(cgroup_root)?;
    if in_force != 0 && in_force != own.number {
        session_maps::clear(pins, "HANDLED")?;
        control.handover().store(own.number, SeqCst);
        std::thread::sleep(HANDOVER_PAUSE);
        control.generation().store(own.number, SeqCst);
        std::thread::sleep(HANDOVER_PAUSE);
        control.handover().store(0, SeqCst);
    }
    control.generation().store(own.number, SeqCst);
    let replaced = earlier.iter().find(|old| old.number == in_force);
    let replaced = replaced.map(|old| misses_of(&old.tracers()?)).transpose()?;
    earlier.into_iter().try_for_each(Generation::remove)?;
    Ok((own, control, replaced.map(|misses| (in_force, misses))))
}

pub fn misses_of(tracers: &[OwnedFd]) -> Result<u64> {
    let misses: std::io::Result<u64> = tracers.iter().map(sys::recursion_misses).sum();
    misses.context("cannot tell whether the kernel has skipped the programs")
}

/// Differs for each installed copy of the daemon, and for each choice of its programs.
fn own_build(with_lsm: bool) -> Result<String> {
    let file = std::fs::metadata("/proc/self/exe").context("cannot find the daemon's own file")?;
    let choice =
        Tracepoints::of_this_kernel().as_str().to_owned() + if with_lsm { "-lsm" } else { "" };
    Ok(format!("{:x}-{:x}-{:x}-{choice}", file.ino(), file.mtime(), file.mtime_nsec()))
}
