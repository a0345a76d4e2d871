//! Where the fields of kernel structs lie. rustc emits no CO-RE relocations, so the daemon reads
//! these from the running kernel's BTF and hands them to the programs as a constant.

use bytemuck::{Pod, Zeroable};

/// The number of no helper. The daemon turns each call of it into one of `bpf_rdonly_cast`, which
/// aya cannot link. That lets a program load from any address, without a helper's cost.
pub const CAST_CALL: u32 = 0x0ca5_7ed0;
/// Likewise for `bpf_preempt_disable` and `bpf_preempt_enable`.
pub const PREEMPT_CALLS: [u32; 2] = [CAST_CALL + 1, CAST_CALL + 2];

macro_rules! offsets {
    ($($field:ident = $structure:literal $member:literal,)+) => {
        #[repr(C)]
        #[derive(Clone, Copy, Debug, Pod, Zeroable)]
        pub struct Offsets {
            $(pub $field: u32,)+
            /// The syscall's number, result and six arguments in `pt_regs`.
            pub register_number: u32,
            pub register_result: u32,
            pub register_arguments: [u32; 6],
            /// The word in `task_struct`, and the bit of it, that mark a call from a 32-bit ABI.
            pub task_compat: u32,
            pub compat_bit: u32,
            /// The list of a dentry's children, and its place in its parent's. Linux 6.8 renamed them.
            pub dentry_children: u32,
            pub dentry_sibling: u32,
            /// How many arguments the hook `inode_setattr` has.
            pub setattr_arguments: u32,
            /// The BTF id of a struct that starts with two words, or 0 if [`CAST_CALL`] is unusable.
            pub words_type: u32,
        }

        impl Offsets {
            /// Fills each field that is the same on all architectures from `find(struct, member)`.
            pub fn with_portable<E>(
                mut self,
                mut find: impl FnMut(&str, &str) -> Result<u32, E>,
            ) -> Result<Self, E> {
                $(self.$field = find($structure, $member)?;)+
                Ok(self)
            }
        }
    };
}

offsets! {
    task_tgid = "task_struct" "tgid",
    task_parent = "task_struct" "real_parent",
    task_name = "task_struct" "comm",
    task_files = "task_struct" "files",
    task_fs = "task_struct" "fs",
    task_mm = "task_struct" "mm",
    task_signal = "task_struct" "signal",
    task_pid = "task_struct" "thread_pid",
    task_flags = "task_struct" "flags",
    task_cred = "task_struct" "cred",
    task_real_cred = "task_struct" "real_cred",
    task_start = "task_struct" "start_time",
    task_execs = "task_struct" "self_exec_id",
    task_namespaces = "task_struct" "nsproxy",
    task_cgroups = "task_struct" "cgroups",
    task_pid_links = "task_struct" "pid_links",
    namespaces_network = "nsproxy" "net_ns",
    network_devices = "net" "dev_base_head",
    device_list = "net_device" "dev_list",
    device_ip4 = "net_device" "ip_ptr",
    device_ip6 = "net_device" "ip6_ptr",
    ip4_addresses = "in_device" "ifa_list",
    ip6_addresses = "inet6_dev" "addr_list",
    address4_next = "in_ifaddr" "ifa_next",
    address4 = "in_ifaddr" "ifa_local",
    address6_list = "inet6_ifaddr" "if_list",
    address6 = "inet6_ifaddr" "addr",
    sock_network = "sock_common" "skc_net",
    network_inode = "net" "ns.inum",
    cgroups_unified = "css_set" "dfl_cgrp",
    cgroup_parent = "cgroup" "self.parent",
    pid_tasks = "pid" "tasks",
    exec_filename_place = "trace_event_raw_sched_process_exec" "__data_loc_filename",
    new_task_id = "trace_event_raw_task_newtask" "pid",
    new_task_flags = "trace_event_raw_task_newtask" "clone_flags",
    signal_live = "signal_struct" "live",
    signal_exit_code = "signal_struct" "group_exit_code",
    pid_level = "pid" "level",
    pid_numbers = "pid" "numbers",
    mm_exe = "mm_struct" "exe_file",
    mm_code = "mm_struct" "start_code",
    mm_arg_start = "mm_struct" "arg_start",
    mm_arg_end = "mm_struct" "arg_end",
    binprm_filename = "linux_binprm" "filename",
    files_table = "files_struct" "fdt",
    table_size = "fdtable" "max_fds",
    table_files = "fdtable" "fd",
    file_path = "file" "f_path",
    file_mode = "file" "f_mode",
    file_flags = "file" "f_flags",
    attributes_valid = "iattr" "ia_valid",
    file_inode = "file" "f_inode",
    file_private = "file" "private_data",
    inode_mode = "inode" "i_mode",
    inode_number = "inode" "i_ino",
    fs_root = "fs_struct" "root",
    fs_pwd = "fs_struct" "pwd",
    dentry_parent = "dentry" "d_parent",
    dentry_name = "dentry" "d_name",
    dentry_super = "dentry" "d_sb",
    dentry_inode = "dentry" "d_inode",
    dentry_hashed = "dentry" "d_hash.pprev",
    mount_children = "mount" "mnt_mounts",
    mount_sibling = "mount" "mnt_child",
    mount_public = "mount" "mnt",
    mount_root = "mount" "mnt.mnt_root",
    mount_parent = "mount" "mnt_parent",
    mount_point = "mount" "mnt_mountpoint",
    mount_namespace = "mount" "mnt_ns",
    socket_sock = "socket" "sk",
    sock_family = "sock_common" "skc_family",
    sock_state = "sock_common" "skc_state",
    sock_cookie = "sock_common" "skc_cookie",
    sock_port = "sock_common" "skc_num",
    sock_address4 = "sock_common" "skc_rcv_saddr",
    sock_address6 = "sock_common" "skc_v6_rcv_saddr",
    sock_peer_pid = "sock" "sk_peer_pid",
    sock_cgroup = "sock" "sk_cgrp_data.cgroup",
    unix_peer = "unix_sock" "peer",
    unix_path = "unix_sock" "path",
    unix_address = "unix_sock" "addr",
    unix_address_length = "unix_address" "len",
    unix_address_name = "unix_address" "name",
    cgroup_node = "cgroup" "kn",
    cgroup_root = "cgroup" "root",
    cgroup_root_hierarchy = "cgroup_root" "hierarchy_id",
    node_id = "kernfs_node" "id",
}
