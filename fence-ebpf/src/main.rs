//! fence's eBPF programs. They see every task on the machine, and leave at once for any that is
//! outside a session.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch, core_intrinsics)]
#![allow(
    internal_features,
    reason = "BPF has atomic adds, but core offers them only as intrinsics"
)]

mod cgroups;
mod commands;
mod connections;
mod exec;
mod files;
mod folders;
mod gateway;
mod grants;
mod inet;
mod kernel;
mod lookup;
mod lsm;
mod maps;
mod messages;
mod overflows;
mod packets;
mod paths;
mod pool;
mod processes;
mod records;
mod runtime;
mod scratch;
mod session;
mod shares;
mod sidecar;
mod stage;
mod syscalls;
mod tracepoints;
mod unix;
mod verifier;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses an endless loop, so a program that can panic does not load.
    loop {}
}
