//! The one block of memory through which the daemon steers all the programs.

use super::sys::Mapping;
use fence_common::maps::{self, AttachMatcher, SyscallSpec};
use rustix::mm::ProtFlags;
use std::mem::offset_of;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

pub struct ControlMap(Mapping);

impl ControlMap {
    pub(super) fn map(map: impl AsFd) -> std::io::Result<Self> {
        Mapping::new(map, 0, size_of::<maps::Control>(), ProtFlags::READ | ProtFlags::WRITE)
            .map(Self)
    }

    pub(super) fn generation(&self) -> &AtomicU32 {
        self.0.atomic(offset_of!(maps::Control, generation))
    }

    pub(super) fn handover(&self) -> &AtomicU32 {
        self.0.atomic(offset_of!(maps::Control, handover))
    }

    /// Has the next record of any kind wake the reader.
    pub fn set_reader_asleep(&self, asleep: bool) {
        let flag: &AtomicU32 = self.0.atomic(offset_of!(maps::Control, reader_asleep));
        flag.store(asleep.into(), SeqCst);
    }

    /// Grows whenever any session loses a record.
    pub fn losses(&self) -> u64 {
        self.0.atomic::<AtomicU64>(offset_of!(maps::Control, losses)).load(SeqCst)
    }

    /// Leaves the marks of [`Self::name_syscall`], which recovered sessions rely on.
    pub(super) fn set_syscalls(&self, calls: &[SyscallSpec]) {
        for (number, call) in calls.iter().enumerate() {
            let bytes = bytemuck::bytes_of(call).iter().enumerate();
            for (at, &byte) in bytes.filter(|&(at, _)| at != offset_of!(SyscallSpec, named)) {
                self.syscall_byte(number, at).store(byte, SeqCst);
            }
        }
    }

    /// Has the programs look at a syscall that a policy names.
    pub(super) fn name_syscall(&self, number: usize) {
        self.syscall_byte(number, offset_of!(SyscallSpec, named)).store(1, SeqCst);
    }

    fn syscall_byte(&self, number: usize, at: usize) -> &AtomicU8 {
        self.0.atomic(offset_of!(maps::Control, calls) + number * size_of::<SyscallSpec>() + at)
    }

    pub(super) fn set_attach_rules(&self, matchers: &[AttachMatcher]) {
        for (rule, &matcher) in matchers.iter().enumerate() {
            let at = offset_of!(maps::Control, attach_rules) + rule * size_of::<AttachMatcher>();
            self.0.atomic::<AtomicU64>(at).store(bytemuck::cast(matcher), SeqCst);
        }
        let count: &AtomicU32 = self.0.atomic(offset_of!(maps::Control, attach_rule_count));
        count.store(matchers.len() as u32, SeqCst);
    }
}
