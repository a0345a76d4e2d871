//! Allocating ranges of `CELLS`, the array that holds every live session's DFA table.

use super::sys::Mapping;
use anyhow::{Context, Result};
use fence_common::automaton::MAX_CELLS;
use rustix::mm::ProtFlags;
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

/// A range of the array, which is free again once this is dropped.
#[derive(Debug)]
pub struct Lease {
    pub start: u32,
    pub length: u32,
}

pub struct DfaTables {
    map: OwnedFd,
    allocator: Allocator,
}

impl DfaTables {
    pub fn new(map: OwnedFd) -> Self {
        Self { map, allocator: Allocator::default() }
    }

    /// For a table that an earlier daemon wrote.
    pub fn claim(&mut self, start: u32, length: u32) -> Arc<Lease> {
        self.allocator.claim(start, length)
    }

    pub fn write(&mut self, cells: &[u32]) -> Result<Arc<Lease>> {
        let lease = self.allocator.take(cells.len() as u32).context(
            "the kernel's table of policies is full; end some sessions, or use smaller policies",
        )?;
        let (bytes, first): (&[u8], _) = (bytemuck::cast_slice(cells), lease.start as usize * 4);
        let lead = first % rustix::param::page_size();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let mapping = Mapping::new(&self.map, first - lead, lead + bytes.len(), access)
            .context("cannot map the kernel's table of policies")?;
        // SAFETY: the destination is mapped, and no program reads a range that was free.
        unsafe { mapping.at(lead, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(lease)
    }
}

#[derive(Default)]
struct Allocator {
    leases: BTreeMap<u32, Weak<Lease>>,
    /// Next fit, so that a range is not reused while a program may still be reading it.
    next: u32,
}

impl Allocator {
    fn claim(&mut self, start: u32, length: u32) -> Arc<Lease> {
        self.leases.get(&start).and_then(Weak::upgrade).unwrap_or_else(|| {
            let lease = Arc::new(Lease { start, length });
            self.leases.insert(start, Arc::downgrade(&lease));
            self.next = start + length;
            lease
        })
    }

    fn take(&mut self, length: u32) -> Option<Arc<Lease>> {
        self.leases.retain(|_, lease| lease.strong_count() > 0);
        let start = self.gap(self.next, length).or_else(|| self.gap(0, length))?;
        Some(self.claim(start, length))
    }

    fn gap(&self, mut start: u32, length: u32) -> Option<u32> {
        for lease in self.leases.values().filter_map(Weak::upgrade) {
            if lease.start >= start + length {
                break;
            }
            start = start.max(lease.start + lease.length);
        }
        (start + length <= MAX_CELLS).then_some(start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stretch_is_reused_only_when_free_and_only_after_the_rest() {
        let (mut allocator, quarter) = (Allocator::default(), MAX_CELLS / 4);
        let inherited = allocator.claim(quarter, quarter);
        let first = allocator.take(quarter).unwrap();
        assert_eq!(first.start, 2 * quarter);
        drop(first);
        let held = [(); 3].map(|()| allocator.take(quarter).unwrap());
        assert_eq!(held.each_ref().map(|lease| lease.start), [3 * quarter, 0, 2 * quarter]);
        assert!(allocator.take(1).is_none());
        drop(inherited);
        assert_eq!(allocator.take(quarter).unwrap().start, quarter);
    }
}
