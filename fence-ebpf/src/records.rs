//! Putting records in the rings, and counting those that do not fit.

use crate::maps::{BULK, CONTROL, PROCESSES, URGENT};
use crate::session::Session;
use crate::verifier::{below, opaque};
use crate::{kernel, shares};
use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::maps::ring_buf::{RingBuf, RingBufEntry};
use fence_common::automaton::{Endpoint, KernelAction};
use fence_common::maps::{Name, Process};
use fence_common::record::{Header, MAX_RECORD, RecordFlags, Subject};

const BACKLOG_BYTES: u64 = 32 << 10;
const OVER_SHARE: u64 = 0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Priority {
    /// May wait, and may be lost in a flood.
    Ordinary,
    /// May wait, but a flood of ordinary records cannot crowd it out.
    Kept,
    /// Wakes the daemon, unless that has a backlog and so comes back by itself.
    Now,
    /// Always wakes it.
    AtOnce,
}

impl Priority {
    #[inline(always)]
    pub fn of(action: KernelAction) -> Self {
        if action == KernelAction::Allow { Self::Ordinary } else { Self::Now }
    }

    /// Once woken, the reader comes back by itself for as long as records keep coming.
    #[inline(always)]
    fn wakeup(self, held: u64) -> u64 {
        let asleep = CONTROL.get_ptr_mut(0).is_some_and(|control| {
            // SAFETY: an array's values live as long as the map.
            let flag = unsafe { &raw mut (*control).reader_asleep };
            // SAFETY: as above. The daemon sets the flag, so the accesses are volatile.
            let asleep = unsafe { flag.read_volatile() } != 0;
            if asleep {
                // SAFETY: as above.
                unsafe { flag.write_volatile(0) };
            }
            asleep
        });
        let wakes = asleep || self == Self::AtOnce || (self == Self::Now && held < BACKLOG_BYTES);
        if wakes { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP }.into()
    }

    #[inline(always)]
    fn ring(self) -> &'static RingBuf {
        if self == Self::Ordinary { &BULK } else { &URGENT }
    }
}

/// The flags with which to submit a record, or `OVER_SHARE`. The key comes by value, since the
/// verifier of stock 7.3 refuses a lookup by one on a caller's stack.
#[inline(never)]
fn admit(session: u64, length: u32, priority: Priority) -> u64 {
    let held = priority.ring().query(BPF_RB_AVAIL_DATA.into());
    let number = u32::from(priority == Priority::Ordinary);
    let is_admitted = shares::admits(session, priority.ring(), number, held, length);
    opaque(if is_admitted { priority.wakeup(held) } else { OVER_SHARE })
}

#[inline(always)]
pub fn describe(
    header: &mut Header,
    session: u64,
    pid: u32,
    process: Option<&Process>,
    subject: Subject,
) {
    *header = Header {
        time: kernel::now(),
        session,
        pid,
        parent: 0,
        command: 0,
        call: 0,
        subject,
        flags: RecordFlags::NONE,
        syscall: u16::MAX,
        errno: 0,
        exe_length: 0,
        body: 0,
        detail: 0,
        parts: [0; 3],
        padding: 0,
    };
    if let Some(process) = process {
        header.parent = process.parent;
        header.command = process.command;
        header.call = process.call;
        header.exe_length = process.exe.length as u16;
    }
}

/// # Safety
/// `MAX_RECORD` bytes must be readable at `record`.
#[inline(never)]
pub unsafe fn send(session: &mut Session, record: *const Header, length: u32, priority: Priority) {
    let wakeup = admit(session.key, length, priority);
    if wakeup == OVER_SHARE {
        return session.count_lost_record();
    }
    let length = below::<MAX_RECORD>(length);
    // SAFETY: the caller has that many bytes.
    let bytes = unsafe { core::slice::from_raw_parts(record.cast::<u8>(), length) };
    let sent = match priority {
        Priority::Ordinary => BULK.output::<[u8]>(bytes, wakeup),
        _ => URGENT.output::<[u8]>(bytes, wakeup),
    };
    if sent.is_err() {
        session.count_lost_record();
    }
}

/// A record of fixed size, built in the ring itself by programs that have no scratch memory.
#[repr(C)]
pub struct Small {
    pub header: Header,
    exe: [u8; Name::CAPACITY],
    peer: Endpoint,
    host: [u8; Name::CAPACITY],
}

impl Small {
    /// Sends a record about `pid`, after `fill` has added to it.
    #[inline(always)]
    pub fn send(
        session: &mut Session,
        pid: u32,
        subject: Subject,
        priority: Priority,
        fill: impl FnOnce(&mut Self),
    ) {
        let wakeup = admit(session.key, size_of::<Self>() as u32, priority);
        if wakeup == OVER_SHARE {
            return session.count_lost_record();
        }
        let reserved: Option<RingBufEntry<Self>> = match priority {
            Priority::Ordinary => BULK.reserve(0),
            _ => URGENT.reserve(0),
        };
        let Some(mut entry) = reserved else { return session.count_lost_record() };
        // SAFETY: any bits are a value, and the reader looks only at the fields that are set.
        let record = unsafe { entry.assume_init_mut() };
        let process = PROCESSES.get(&pid);
        describe(&mut record.header, session.key, pid, process, subject);
        record.header.body = core::mem::offset_of!(Self, peer) as u16;
        if let Some(process) = process {
            kernel::assign(&mut record.exe, &process.exe.bytes);
        }
        fill(record);
        entry.submit(wakeup);
    }

    #[inline(always)]
    pub fn set_peer(&mut self, peer: &Endpoint, host: Option<&Name>) {
        kernel::assign(&mut self.peer, peer);
        self.header.parts[0] = size_of::<Endpoint>() as u32;
        if let Some(host) = host {
            kernel::assign(&mut self.host, &host.bytes);
            self.header.parts[1] = host.length;
        }
    }
}
