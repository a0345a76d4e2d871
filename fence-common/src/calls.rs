//! The calls that matter only for some of their arguments. The agent's seccomp filter and the
//! programs go by the same lists.

/// fence has reviewed what each syscall up to this number can do. Later ones get `ENOSYS`.
pub const LAST_REVIEWED: u32 = 469;

/// The flags with which `clone` makes a namespace.
pub const NEW_NAMESPACES: u32 = 0x7e02_0000;

/// Requests that type into a terminal: `TIOCSTI` and `TIOCLINUX`.
pub const TYPING_IOCTLS: [u32; 2] = [0x5412, 0x541c];

/// Requests that copy or remove a whole subvolume, with the denied files in it: btrfs's
/// `SNAP_CREATE` and `SNAP_DESTROY`, each in two versions, and bcachefs's `SUBVOLUME_CREATE` and
/// `SUBVOLUME_DESTROY`.
pub const SNAPSHOT_IOCTLS: [u32; 6] =
    [0x5000_9401, 0x5000_9417, 0x5000_940f, 0x5000_943f, 0x4020_bc10, 0x4020_bc11];

/// Requests that change a file through a descriptor that need not be open for writing:
/// `FS_IOC_SETFLAGS`, `FSSETXATTR`, `SETVERSION`, `ENABLE_VERITY` and `SET_ENCRYPTION_POLICY`, and
/// btrfs's `SUBVOL_SETFLAGS`.
pub const CHANGING_IOCTLS: [u32; 6] =
    [0x4008_6602, 0x401c_5820, 0x4008_7602, 0x4080_6685, 0x800c_6613, 0x4008_941a];

/// btrfs's `SUBVOL_CREATE` in both versions, and where the new folder's name lies in the argument.
pub const SUBVOLUME_IOCTLS: [(u32, u32); 2] = [(0x5000_940e, 8), (0x5000_9418, 56)];

/// The levels and names of options that send packets by way of another address than the one that
/// was judged: `IP_OPTIONS`, `IPV6_2292RTHDR`, `IPV6_2292PKTOPTIONS` and `IPV6_RTHDR`.
pub const ROUTING_OPTIONS: [(u32, u32); 4] = [(0, 4), (41, 5), (41, 6), (41, 57)];

/// Unix, IPv4, IPv6 and netlink. Others, such as SMC, RDS and TIPC, reach the network without
/// passing the cgroup hooks.
pub const WATCHED_FAMILIES: [u32; 4] = [1, 2, 10, 16];
pub const AF_PACKET: u32 = 17;
pub const SOCK_PACKET: u32 = 10;
pub const AF_VSOCK: u32 = 40;

/// As `contains`, which the programs cannot call.
#[inline(always)]
pub fn is_among<const N: usize>(list: [u32; N], value: u32) -> bool {
    list.into_iter().fold(false, |found, entry| found | (entry == value))
}

#[inline(always)]
pub fn is_refused_ioctl(request: u32) -> bool {
    is_among(TYPING_IOCTLS, request) || is_among(SNAPSHOT_IOCTLS, request)
}

/// Where in its argument a request names the folder that it makes.
#[inline(always)]
pub fn subvolume_name_offset(request: u32) -> Option<u32> {
    match SUBVOLUME_IOCTLS {
        [(known, offset), _] | [_, (known, offset)] if known == request => Some(offset),
        _ => None,
    }
}

#[inline(always)]
pub fn is_routing_option(level: u32, name: u32) -> bool {
    ROUTING_OPTIONS.into_iter().fold(false, |found, option| found | (option == (level, name)))
}
