//! The calls that matter only for some requests and options, as `fence_common::calls` lists them.

use super::descriptors::set_close_on_exec;
use super::machine::Machine;
use super::record::Origin;
use super::syntax::{self, Names, TracedCall};
use super::syscalls::Syscall;
use fence_common::calls;

const FIONCLEX: u32 = 0x5450;
const FIOCLEX: u32 = 0x5451;
const REQUESTS: &Names = &[
    ("TIOCSTI", 0x5412),
    ("TIOCLINUX", 0x541c),
    ("FIONCLEX", FIONCLEX as u64),
    ("FIOCLEX", FIOCLEX as u64),
    ("FS_IOC_SETFLAGS", 0x4008_6602),
    ("FS_IOC_FSSETXATTR", 0x401c_5820),
    ("FS_IOC_SETVERSION", 0x4008_7602),
    ("FS_IOC_ENABLE_VERITY", 0x4080_6685),
    ("FS_IOC_SET_ENCRYPTION_POLICY", 0x800c_6613),
    ("BTRFS_IOC_SNAP_CREATE", 0x5000_9401),
    ("BTRFS_IOC_SNAP_CREATE_V2", 0x5000_9417),
    ("BTRFS_IOC_SNAP_DESTROY", 0x5000_940f),
    ("BTRFS_IOC_SNAP_DESTROY_V2", 0x5000_943f),
    ("BTRFS_IOC_SUBVOL_CREATE", 0x5000_940e),
    ("BTRFS_IOC_SUBVOL_CREATE_V2", 0x5000_9418),
    ("BTRFS_IOC_SUBVOL_SETFLAGS", 0x4008_941a),
];
const LEVELS: &Names = &[("SOL_IP", 0), ("IPPROTO_IP", 0), ("SOL_IPV6", 41), ("IPPROTO_IPV6", 41)];
const OPTIONS: &Names =
    &[("IP_OPTIONS", 4), ("IPV6_2292RTHDR", 5), ("IPV6_2292PKTOPTIONS", 6), ("IPV6_RTHDR", 57)];

impl Machine<'_, '_> {
    pub fn ioctl(&mut self, origin: &Origin, call: &TracedCall, syscall: Syscall) {
        let Some(request) = syntax::constant(call.args[1], REQUESTS) else { return };
        match request as u32 {
            request if calls::is_refused_ioctl(request) => self.dangerous(origin, syscall),
            request @ (FIONCLEX | FIOCLEX) => {
                set_close_on_exec(&origin.task, call, request == FIOCLEX)
            }
            // A new subvolume is judged as a change to its folder.
            request
                if calls::CHANGING_IOCTLS.contains(&request)
                    || calls::subvolume_name_offset(request).is_some() =>
            {
                self.change_by_fd(origin, call.fd(0))
            }
            _ => {}
        }
    }

    pub fn set_option(&mut self, origin: &Origin, call: &TracedCall, syscall: Syscall) {
        if let Some(level) = syntax::constant(call.args[1], LEVELS)
            && let Some(name) = syntax::constant(call.args[2], OPTIONS)
            && calls::is_routing_option(level as u32, name as u32)
            && syntax::number(call.args[4]) != Some(0)
        {
            self.dangerous(origin, syscall);
        }
    }
}
