//! Reading a ring buffer.
//!
//! aya's reader frees each record as it goes. This one frees a record only once it is stored, so
//! that a daemon which is killed loses nothing.

use super::sys::{self, Mapping};
use anyhow::{Context, Result};
use fence_common::record::MAX_RECORD;
use rustix::mm::ProtFlags;
use rustix::param::page_size;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

const FRAME_BYTES: usize = 8;
const BUSY: u32 = 1 << 31;
const DISCARDED: u32 = 1 << 30;
const WINDOW_BYTES: usize = 1 << 20;

pub struct Ring {
    map: OwnedFd,
    id: u32,
    size: usize,
    freed: Freed,
    written: Mapping,
    /// How far it has been read. Positions only grow.
    position: u64,
    /// The part that is mapped, and the position at which that starts.
    window: Option<(Mapping, u64)>,
}

/// How far the kernel may overwrite a ring.
#[derive(Clone)]
pub struct Freed(Arc<Mapping>);

impl Freed {
    pub fn advance_to(&self, position: u64) {
        self.0.atomic::<AtomicU64>(0).fetch_max(position, Ordering::Release);
    }

    fn position(&self) -> u64 {
        self.0.atomic::<AtomicU64>(0).load(Ordering::Acquire)
    }
}

impl Ring {
    pub(super) fn open(pin: &Path) -> Result<Self> {
        let (map, page) = (sys::open_pin(pin)?, page_size());
        let info = aya::maps::MapInfo::from_pin(pin)?;
        let freed = Freed(Mapping::new(&map, 0, page, ProtFlags::READ | ProtFlags::WRITE)?.into());
        Ok(Self {
            id: info.id(),
            size: info.max_entries() as usize,
            written: Mapping::new(&map, page, page, ProtFlags::READ)?,
            position: freed.position(),
            window: None,
            freed,
            map,
        })
    }

    /// Tells it from every other ring since the machine booted.
    pub fn id(&self) -> u32 {
        self.id
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// How far it has been written.
    pub fn end(&self) -> u64 {
        self.written.atomic::<AtomicU64>(0).load(Ordering::SeqCst)
    }

    pub fn freed(&self) -> Freed {
        self.freed.clone()
    }

    /// From 0 to 1.
    pub fn fill(&self) -> f64 {
        let freed = self.freed.position();
        (self.end() - freed) as f64 / self.size as f64
    }

    /// Passes over what an earlier daemon stored but did not live to free.
    pub fn resume_at(&mut self, position: u64) {
        if (self.position..=self.end()).contains(&position) {
            self.position = position;
            self.freed.advance_to(position);
        }
    }

    /// The next record before `end`, which stays the next until [`Self::skip`].
    pub fn peek(&mut self, end: u64) -> Result<Option<&[u8]>> {
        while self.position < end {
            let (window, at) = self.window().context("cannot map a ring buffer")?;
            let frame = window.atomic::<AtomicU32>(at).load(Ordering::Acquire);
            let length = (frame & !(BUSY | DISCARDED)) as usize;
            if frame & BUSY != 0 {
                // A program on another CPU is filling it in.
                std::thread::yield_now();
            } else if frame & DISCARDED != 0 {
                self.skip(length);
            } else {
                let start = window.at(at + FRAME_BYTES, length);
                // SAFETY: the kernel leaves a record alone until it is freed, and the window
                // cannot move while `self` is borrowed.
                return Ok(Some(unsafe { std::slice::from_raw_parts(start, length) }));
            }
        }
        Ok(None)
    }

    /// How far it can be read without waiting for a record that is still being filled in.
    pub fn finished_end(&mut self) -> Result<u64> {
        let (start, end) = (self.position, self.end());
        let mut walk = || {
            while self.position < end {
                let (window, at) = self.window()?;
                let frame = window.atomic::<AtomicU32>(at).load(Ordering::Acquire);
                if frame & BUSY != 0 {
                    break;
                }
                self.skip((frame & !DISCARDED) as usize);
            }
            Ok(self.position)
        };
        let finished = walk();
        self.position = start;
        finished
    }

    pub fn skip(&mut self, length: usize) {
        self.position += Self::space_for(length) as u64;
    }

    /// What a record of this length takes of a ring.
    pub(crate) fn space_for(length: usize) -> usize {
        (FRAME_BYTES + length).next_multiple_of(FRAME_BYTES)
    }

    /// A mapping that holds the whole of the next record, and where in it that starts.
    fn window(&mut self) -> std::io::Result<(&Mapping, usize)> {
        let stride = WINDOW_BYTES.min(self.size);
        let start = self.position & !(stride as u64 - 1);
        let window = match self.window.take() {
            Some((window, mapped)) if mapped == start => window,
            _ => {
                // The kernel lays the data out twice, so that a record can run past the end.
                let offset = 2 * page_size() + (start as usize & (self.size - 1));
                let length = stride + (2 * MAX_RECORD).min(self.size);
                Mapping::new(&self.map, offset, length, ProtFlags::READ)?
            }
        };
        Ok((&self.window.insert((window, start)).0, (self.position - start) as usize))
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.map.as_fd()
    }
}
