//! The one place that reads kernel structs and calls helpers about the current task.
//!
//! Addresses are plain numbers. A read that faults gives zero, which no caller takes as an allow.

use aya_ebpf::helpers::generated as helper;
use core::mem::MaybeUninit;
use fence_common::automaton::Endpoint;
use fence_common::offsets::{CAST_CALL, Offsets, PREEMPT_CALLS};

#[unsafe(no_mangle)]
static OFFSETS: MaybeUninit<Offsets> = MaybeUninit::zeroed();

/// Where a field lies. The daemon fills `OFFSETS` in, so the compiler must not assume zero.
macro_rules! offset {
    ($($field:tt)+) => {
        // SAFETY: the static is initialised, and the place is within it.
        u64::from(unsafe { (&raw const (*OFFSETS.as_ptr()).$($field)+).read_volatile() })
    };
}

/// A dentry holds at least this many bytes up to the end of its name.
pub const SHORT_NAME: usize = 32;

pub const AF_UNIX: u16 = 1;
pub const AF_INET: u16 = 2;
pub const AF_INET6: u16 = 10;

pub const EPERM: u16 = 1;
pub const EACCES: u16 = 13;
pub const EBUSY: u16 = 16;
pub const EXDEV: u16 = 18;
pub const EROFS: u16 = 30;
pub const ECONNREFUSED: u16 = 111;

/// Types for which any bits are a value.
pub trait Plain: Copy {}
impl Plain for u8 {}
impl Plain for u16 {}
impl Plain for u32 {}
impl Plain for u64 {}
impl Plain for Path {}
impl<T: Plain, const N: usize> Plain for [T; N] {}

#[inline(always)]
pub fn read<T: Plain>(address: u64) -> T {
    if let Some(direct) = readable(address).filter(|_| align_of::<T>() > 1) {
        // SAFETY: the kernel guards this load, and no `Plain` that is not bytes exceeds two words.
        return unsafe { direct.cast::<T>().read_volatile() };
    }
    let mut value = MaybeUninit::<T>::uninit();
    copy(value.as_mut_ptr().cast(), size_of::<T>(), address);
    // SAFETY: the helper fills the value, with zeroes if it fails.
    unsafe { value.assume_init() }
}

/// `address` as a pointer from which two words may be loaded. `None` before Linux 6.2.
#[inline(always)]
fn readable(address: u64) -> Option<*const u64> {
    // SAFETY: this is how every helper is called; the daemon replaces the number.
    let cast: extern "C" fn(u64, u64) -> *const u64 =
        unsafe { core::mem::transmute(CAST_CALL as usize) };
    let words_type = offset!(words_type);
    (words_type != 0).then(|| cast(address, words_type))
}

/// Copies the `SHORT_NAME` bytes before `name_end` to just before `end`, or else gives false.
#[inline(always)]
pub fn copy_short_name(end: *mut u8, name_end: u64) -> bool {
    for back in [16, SHORT_NAME] {
        let Some(words) = readable(name_end.wrapping_sub(back as u64)) else { return false };
        // SAFETY: as in `read`.
        let words = unsafe { words.cast::<[u64; 2]>().read_volatile() };
        // SAFETY: the verifier checks the destination, and allows it to be unaligned.
        unsafe { end.wrapping_sub(back).cast::<[u64; 2]>().write_volatile(words) };
    }
    true
}

#[inline(always)]
pub fn read_user<T: Plain>(address: u64) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    copy_user(value.as_mut_ptr().cast(), size_of::<T>(), address);
    // SAFETY: the helper fills the value, with zeroes if it fails.
    unsafe { value.assume_init() }
}

/// The verifier checks the destination of this and the next three.
#[inline(always)]
pub fn copy(to: *mut u8, length: usize, from: u64) {
    // SAFETY: see above.
    unsafe { helper::bpf_probe_read_kernel(to.cast(), length as u32, from as _) };
}

#[inline(always)]
pub fn copy_user(to: *mut u8, length: usize, from: u64) -> bool {
    // SAFETY: see above.
    unsafe { helper::bpf_probe_read_user(to.cast(), length as u32, from as _) == 0 }
}

/// The string's length without its zero byte.
#[inline(always)]
pub fn copy_string(to: *mut u8, capacity: usize, from: u64) -> Option<u32> {
    // SAFETY: see above.
    let copied =
        unsafe { helper::bpf_probe_read_kernel_str(to.cast(), capacity as u32, from as _) };
    (copied > 0).then(|| copied as u32 - 1)
}

#[inline(always)]
pub fn copy_user_string(to: *mut u8, capacity: usize, from: u64) -> Option<u32> {
    // SAFETY: see above.
    let copied = unsafe { helper::bpf_probe_read_user_str(to.cast(), capacity as u32, from as _) };
    (copied > 0).then(|| copied as u32 - 1)
}

/// Copies between map values by the helper, which is far faster than a loop over bytes.
#[inline(always)]
pub fn assign<T>(to: &mut T, from: &T) {
    copy(core::ptr::from_mut(to).cast(), size_of::<T>(), core::ptr::from_ref(from) as u64);
}

/// Zeroes a map value: the helper does so when its source is unreadable.
#[inline(always)]
pub fn clear<T>(value: &mut T) {
    copy(core::ptr::from_mut(value).cast(), size_of::<T>(), 0);
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes nothing.
    unsafe { helper::bpf_ktime_get_boot_ns() }
}

#[inline(always)]
pub fn cpu() -> u32 {
    // SAFETY: the helper takes nothing.
    unsafe { helper::bpf_get_smp_processor_id() }
}

#[inline(always)]
pub fn pid() -> u32 {
    (aya_ebpf::helpers::bpf_get_current_pid_tgid() >> 32) as u32
}

#[inline(always)]
pub fn thread_id() -> u32 {
    aya_ebpf::helpers::bpf_get_current_pid_tgid() as u32
}

#[inline(always)]
pub fn cgroup_id() -> u64 {
    // SAFETY: the helper takes nothing.
    unsafe { helper::bpf_get_current_cgroup_id() }
}

/// 0 if the current cgroup is not that deep.
#[inline(always)]
pub fn ancestor_cgroup_id(level: u32) -> u64 {
    // SAFETY: the helper checks the level.
    unsafe { helper::bpf_get_current_ancestor_cgroup_id(level as i32) }
}

/// Sends SIGKILL to the current process, which then never returns to user space.
#[inline(always)]
pub fn kill_current() -> bool {
    // SAFETY: the helper checks the signal.
    unsafe { helper::bpf_send_signal(9) == 0 }
}

/// Keeps other tasks off this CPU until it is dropped. It does nothing before Linux 6.10.
pub struct Unpreempted(());

impl Unpreempted {
    #[inline(always)]
    pub fn begin() -> Self {
        Self::call::<0>();
        Self(())
    }

    #[inline(always)]
    fn call<const WHICH: usize>() {
        // SAFETY: this is how every helper is called; the daemon replaces the number.
        let call: extern "C" fn() = unsafe { core::mem::transmute(PREEMPT_CALLS[WHICH] as usize) };
        call();
    }
}

impl Drop for Unpreempted {
    #[inline(always)]
    fn drop(&mut self) {
        Self::call::<1>();
    }
}

/// Whether the hook `inode_setattr` has a further argument first, as it does from Linux 6.9.
#[inline(always)]
pub fn setattr_has_idmap() -> bool {
    offset!(setattr_arguments) == 3
}

/// Whether the `struct iattr` at this address comes from `utimes` or its like.
#[inline(always)]
pub fn sets_times(attributes: u64) -> bool {
    const ATTR_TIMES_SET_OR_TOUCH: u32 = 3 << 16;
    read::<u32>(attributes + offset!(attributes_valid)) & ATTR_TIMES_SET_OR_TOUCH != 0
}

/// Whether the current call came through a 32-bit ABI. Every syscall pays for this, so it is a
/// plain load through a typed pointer; the verifier knows the offset as a constant.
#[inline(always)]
pub fn in_compat_call() -> bool {
    // SAFETY: the helper takes nothing.
    let task = unsafe { helper::bpf_get_current_task_btf() }.cast::<u8>();
    let word = task.wrapping_add(offset!(task_compat) as usize).cast::<u32>();
    // SAFETY: the verifier checks the load against the type of `task_struct`.
    u64::from(unsafe { word.read_volatile() }) & offset!(compat_bit) != 0
}

/// The registers of a syscall, by the typed pointer that the tracepoint passes.
#[derive(Clone, Copy)]
pub struct Registers(pub *const u8);

impl Registers {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the second helper takes what the first gives.
        Self(unsafe { helper::bpf_task_pt_regs(helper::bpf_get_current_task_btf()) } as _)
    }

    #[inline(always)]
    fn load<T>(self, offset: u64) -> T {
        // SAFETY: the verifier checks the load against the type of `pt_regs`.
        unsafe { self.0.wrapping_add(offset as usize).cast::<T>().read_volatile() }
    }

    #[inline(always)]
    pub fn number(self) -> u32 {
        self.load(offset!(register_number))
    }

    #[inline(always)]
    pub fn result(self) -> i64 {
        self.load(offset!(register_result))
    }

    #[inline(always)]
    pub fn argument<const N: usize>(self) -> u64 {
        self.load(offset!(register_arguments[N]))
    }
}

/// What a tracepoint has written for a perf event's program.
#[derive(Clone, Copy)]
pub struct PerfEntry(pub u64);

impl PerfEntry {
    /// Of `sched_process_exec`: the address of the name that was given to exec.
    #[inline(always)]
    pub fn exec_filename(self) -> u64 {
        self.0 + u64::from(read::<u16>(self.0 + offset!(exec_filename_place)))
    }

    /// Of `task_newtask`, as is the next.
    #[inline(always)]
    pub fn new_thread_id(self) -> u32 {
        read(self.0 + offset!(new_task_id))
    }

    #[inline(always)]
    pub fn joins_process(self) -> bool {
        const CLONE_THREAD: u64 = 0x1_0000;
        read::<u64>(self.0 + offset!(new_task_flags)) & CLONE_THREAD != 0
    }
}

/// A `struct path`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Path {
    vfsmount: u64,
    pub dentry: Dentry,
}

impl Path {
    /// Another file of the same mount.
    #[inline(always)]
    pub fn with(self, dentry: Dentry) -> Self {
        Self { dentry, ..self }
    }

    #[inline(always)]
    pub fn mount(self) -> Mount {
        Mount(self.vfsmount.wrapping_sub(offset!(mount_public)))
    }
}

macro_rules! handles {
    ($($name:ident),+) => {$(
        #[repr(transparent)]
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub struct $name(pub u64);
    )+};
}
handles!(Task, Memory, File, Dentry, Mount, Sock, Pid, Cgroup);

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper takes nothing.
        Self(unsafe { helper::bpf_get_current_task() })
    }

    #[inline(always)]
    pub fn pid(self) -> u32 {
        read(self.0 + offset!(task_tgid))
    }

    #[inline(always)]
    pub fn parent(self) -> Self {
        Self(read(self.0 + offset!(task_parent)))
    }

    #[inline(always)]
    pub fn memory(self) -> Memory {
        Memory(read(self.0 + offset!(task_mm)))
    }

    #[inline(always)]
    pub fn root(self) -> Path {
        read(read::<u64>(self.0 + offset!(task_fs)) + offset!(fs_root))
    }

    #[inline(always)]
    pub fn folder(self) -> Path {
        read(read::<u64>(self.0 + offset!(task_fs)) + offset!(fs_pwd))
    }

    #[inline(always)]
    pub fn file(self, descriptor: u32) -> Option<File> {
        let table: u64 = read(read::<u64>(self.0 + offset!(task_files)) + offset!(files_table));
        if descriptor >= read(table + offset!(table_size)) {
            return None;
        }
        let file = read(read::<u64>(table + offset!(table_files)) + u64::from(descriptor) * 8);
        (file != 0).then_some(File(file))
    }

    /// The wait status of the whole process, if this exiting thread was its last.
    #[inline(always)]
    pub fn final_status(self) -> Option<u32> {
        let signal: u64 = read(self.0 + offset!(task_signal));
        (read::<u32>(signal + offset!(signal_live)) == 0)
            .then(|| read(signal + offset!(signal_exit_code)))
    }

    #[inline(always)]
    pub fn is_dumping_core(self) -> bool {
        const PF_DUMPCORE: u32 = 0x200;
        read::<u32>(self.0 + offset!(task_flags)) & PF_DUMPCORE != 0
    }

    #[inline(always)]
    pub fn has_borrowed_credentials(self) -> bool {
        read::<u64>(self.0 + offset!(task_cred)) != read::<u64>(self.0 + offset!(task_real_cred))
    }

    /// Differs for each exec, even under a thread id that has been used before.
    #[inline(always)]
    pub fn exec_identity(self) -> [u64; 2] {
        [read(self.0 + offset!(task_start)), read(self.0 + offset!(task_execs))]
    }

    #[inline(always)]
    pub fn pid_struct(self) -> Pid {
        Pid(read(self.0 + offset!(task_pid)))
    }
}

impl Pid {
    const UPID_SIZE: u64 = 16;

    #[inline(always)]
    pub fn host_number(self) -> u32 {
        read(self.0 + offset!(pid_numbers))
    }

    /// The address of its innermost PID namespace.
    #[inline(always)]
    pub fn namespace(self) -> u64 {
        let level: u32 = read(self.0 + offset!(pid_level));
        read(self.0 + offset!(pid_numbers) + u64::from(level) * Self::UPID_SIZE + 8)
    }
}

impl Memory {
    #[inline(always)]
    pub fn exe(self) -> File {
        File(read(self.0 + offset!(mm_exe)))
    }

    #[inline(always)]
    pub fn code_start(self) -> u64 {
        read(self.0 + offset!(mm_code))
    }

    /// The start and end of the arguments, in user memory.
    #[inline(always)]
    pub fn arguments(self) -> (u64, u64) {
        (read(self.0 + offset!(mm_arg_start)), read(self.0 + offset!(mm_arg_end)))
    }
}

/// The address of the name that was given to exec, from a `struct linux_binprm`.
#[inline(always)]
pub fn exec_filename(binprm: u64) -> u64 {
    read(binprm + offset!(binprm_filename))
}

impl File {
    pub const MODE_WRITE: u32 = 1 << 1;
    pub const MODE_PATH: u32 = 1 << 14;
    pub const MODE_CREATED: u32 = 1 << 20;

    #[inline(always)]
    pub fn path(self) -> Path {
        read(self.0 + offset!(file_path))
    }

    #[inline(always)]
    pub fn mode(self) -> u32 {
        read(self.0 + offset!(file_mode))
    }

    #[inline(always)]
    pub fn flags(self) -> u32 {
        read(self.0 + offset!(file_flags))
    }

    #[inline(always)]
    pub fn is_for_exec(self) -> bool {
        const FMODE_EXEC: u32 = 0x20;
        self.flags() & FMODE_EXEC != 0
    }

    #[inline(always)]
    pub fn inode_number(self) -> u64 {
        read(read::<u64>(self.0 + offset!(file_inode)) + offset!(inode_number))
    }

    /// Only for a file that is known to be a socket.
    #[inline(always)]
    pub fn sock(self) -> Sock {
        Sock::of_socket(read(self.0 + offset!(file_private)))
    }
}

impl Dentry {
    #[inline(always)]
    pub fn parent(self) -> Self {
        Self(read(self.0 + offset!(dentry_parent)))
    }

    /// The name's address and length.
    #[inline(always)]
    pub fn name(self) -> (u64, u32) {
        let [hash_and_length, address]: [u64; 2] = read(self.0 + offset!(dentry_name));
        (address, (hash_and_length >> 32) as u32)
    }

    #[inline(always)]
    pub fn children(self) -> List {
        List::at(self.0 + offset!(dentry_children))
    }

    #[inline(always)]
    pub fn listed_at(node: u64) -> Self {
        Self(node - offset!(dentry_sibling))
    }

    /// The address of its `super_block`.
    #[inline(always)]
    pub fn file_system(self) -> u64 {
        read(self.0 + offset!(dentry_super))
    }

    /// The type of the file that a lookup of its name would find, as in `st_mode`; else 0.
    #[inline(always)]
    pub fn file_type(self) -> u16 {
        const S_IFMT: u16 = 0o170_000;
        let inode: u64 = read(self.0 + offset!(dentry_inode));
        let is_found = inode != 0 && read::<u64>(self.0 + offset!(dentry_hashed)) != 0;
        if is_found { read::<u16>(inode + offset!(inode_mode)) & S_IFMT } else { 0 }
    }
}

/// A place in a `list_head` or an `hlist`, both of which start with the pointer to the next node.
#[repr(C)]
pub struct List {
    head: u64,
    node: u64,
}

impl List {
    #[inline(always)]
    fn at(head: u64) -> Self {
        Self { head, node: head }
    }

    #[inline(always)]
    pub fn advance(&mut self) -> Option<u64> {
        self.node = read(self.node);
        (self.node != 0 && self.node != self.head).then_some(self.node)
    }
}

impl Mount {
    #[inline(always)]
    pub fn root(self) -> Dentry {
        Dentry(read(self.0 + offset!(mount_root)))
    }

    #[inline(always)]
    pub fn parent(self) -> Self {
        Self(read(self.0 + offset!(mount_parent)))
    }

    #[inline(always)]
    pub fn is_detached(self) -> bool {
        read::<u64>(self.0 + offset!(mount_namespace)) == 0
    }

    #[inline(always)]
    pub fn point(self) -> Dentry {
        Dentry(read(self.0 + offset!(mount_point)))
    }

    #[inline(always)]
    pub fn children(self) -> List {
        List::at(self.0 + offset!(mount_children))
    }

    #[inline(always)]
    pub fn listed_at(node: u64) -> Self {
        Self(node - offset!(mount_sibling))
    }

    #[inline(always)]
    pub fn next_sibling(self) -> Option<Self> {
        let mut siblings =
            List { node: self.0 + offset!(mount_sibling), ..self.parent().children() };
        siblings.advance().map(Self::listed_at)
    }

    /// One that is in no namespace: for pipes, for message queues, or an overlay's own view of a layer.
    #[inline(always)]
    pub fn is_internal(self) -> bool {
        const MNT_NS_INTERNAL: u64 = -22i64 as u64;
        read::<u64>(self.0 + offset!(mount_namespace)) == MNT_NS_INTERNAL
    }

    #[inline(always)]
    pub fn path_of(self, dentry: Dentry) -> Path {
        Path { vfsmount: self.0 + offset!(mount_public), dentry }
    }
}

impl Sock {
    /// From the address of a `struct socket`.
    #[inline(always)]
    pub fn of_socket(socket: u64) -> Self {
        Self(read(socket + offset!(socket_sock)))
    }

    #[inline(always)]
    pub fn has_unix_address(self) -> bool {
        read::<u64>(self.0 + offset!(unix_address)) != 0
    }

    #[inline(always)]
    pub fn family(self) -> u16 {
        read(self.0 + offset!(sock_family))
    }

    /// The address that an IP socket is bound to.
    #[inline(always)]
    pub fn local(self) -> Endpoint {
        let port = read::<u16>(self.0 + offset!(sock_port)).to_be_bytes();
        if self.family() == AF_INET6 {
            return Endpoint { address: read(self.0 + offset!(sock_address6)), port };
        }
        let [a, b, c, d]: [u8; 4] = read(self.0 + offset!(sock_address4));
        Endpoint { address: [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, a, b, c, d], port }
    }

    /// The process that listened, for a connected unix stream; else 0.
    #[inline(always)]
    pub fn peer_pid(self) -> Pid {
        Pid(read(self.0 + offset!(sock_peer_pid)))
    }

    #[inline(always)]
    pub fn cgroup(self) -> Cgroup {
        Cgroup(read(self.0 + offset!(sock_cgroup)))
    }

    #[inline(always)]
    pub fn unix_peer(self) -> Self {
        Self(read(self.0 + offset!(unix_peer)))
    }

    /// Its dentry is 0 for an abstract socket.
    #[inline(always)]
    pub fn unix_path(self) -> Path {
        read(self.0 + offset!(unix_path))
    }

    /// The address and length of its `sockaddr_un`.
    #[inline(always)]
    pub fn unix_address(self) -> (u64, u32) {
        let address: u64 = read(self.0 + offset!(unix_address));
        (address + offset!(unix_address_name), read(address + offset!(unix_address_length)))
    }
}

impl Cgroup {
    /// `None` outside the v2 hierarchy.
    #[inline(always)]
    pub fn id(self) -> Option<u64> {
        let hierarchy: u32 =
            read(read::<u64>(self.0 + offset!(cgroup_root)) + offset!(cgroup_root_hierarchy));
        (hierarchy == 0)
            .then(|| read(read::<u64>(self.0 + offset!(cgroup_node)) + offset!(node_id)))
    }
}
