//! Tasks, their memory and their cgroups.

use super::{Cgroup, File, Memory, OFFSETS, Path, Pid, Task, helper, read};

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

    /// npm names itself after its command, as in `npm exec`.
    #[inline(always)]
    pub fn is_npm(self) -> bool {
        read::<u32>(self.0 + offset!(task_name)) == u32::from_ne_bytes(*b"npm ")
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
        [read(self.0 + offset!(task_start)), self.execs()]
    }

    /// Grows with each exec, and a child starts from its parent's.
    #[inline(always)]
    pub fn execs(self) -> u64 {
        read(self.0 + offset!(task_execs))
    }

    /// The namespace's inode.
    #[inline(always)]
    pub fn network_namespace(self) -> u32 {
        let all: u64 = read(self.0 + offset!(task_namespaces));
        read(read::<u64>(all + offset!(namespaces_network)) + offset!(network_inode))
    }

    #[inline(always)]
    pub fn cgroup(self) -> Cgroup {
        Cgroup(read(read::<u64>(self.0 + offset!(task_cgroups)) + offset!(cgroups_unified)))
    }

    #[inline(always)]
    pub fn pid_struct(self) -> Pid {
        Pid(read(self.0 + offset!(task_pid)))
    }
}

impl Pid {
    const UPID_SIZE: u64 = 16;

    #[inline(always)]
    fn innermost(self) -> u64 {
        let level: u32 = read(self.0 + offset!(pid_level));
        self.0 + offset!(pid_numbers) + u64::from(level) * Self::UPID_SIZE
    }

    /// The address of its innermost PID namespace.
    #[inline(always)]
    pub fn namespace(self) -> u64 {
        read(self.innermost() + 8)
    }

    /// Its number in that namespace.
    #[inline(always)]
    pub fn own_number(self) -> u32 {
        read(self.innermost())
    }

    /// Every read from it gives 0 if the task is gone.
    #[inline(always)]
    pub fn task(self) -> Task {
        Task(read::<u64>(self.0 + offset!(pid_tasks)).wrapping_sub(offset!(task_pid_links)))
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

impl Cgroup {
    /// Whether it is the cgroup with this id, or lies a few levels below that.
    #[inline(never)]
    pub fn is_within(mut self, id: u64) -> bool {
        for _ in 0..8 {
            if self.0 == 0
                || read::<u64>(read::<u64>(self.0 + offset!(cgroup_node)) + offset!(node_id)) == id
            {
                return self.0 != 0;
            }
            self.0 = read(self.0 + offset!(cgroup_parent));
        }
        false
    }

    /// `None` outside the v2 hierarchy.
    #[inline(always)]
    pub fn id(self) -> Option<u64> {
        let hierarchy: u32 =
            read(read::<u64>(self.0 + offset!(cgroup_root)) + offset!(cgroup_root_hierarchy));
        (hierarchy == 0)
            .then(|| read(read::<u64>(self.0 + offset!(cgroup_node)) + offset!(node_id)))
    }
}
