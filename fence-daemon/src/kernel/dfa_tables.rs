//! Allocating room for every live session's DFA table: in `CELLS`, an array, and once that is full in
//! `PAGES`, which is slower to read but takes memory only as it is used.

use super::session_maps::{Plain, found};
use super::sys::Mapping;
use anyhow::{Context, Result};
use aya::maps::{HashMap, MapData};
use fence_common::automaton::MAX_CELLS;
use fence_common::maps::{MAX_PAGES, PAGE_CELLS, Page};
use rustix::mm::ProtFlags;
use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

const END: u32 = MAX_CELLS + MAX_PAGES * PAGE_CELLS;
/// Larger tables keep to the first half of the pages, so that they cannot crowd out these.
const MAX_SMALL_CELLS: u32 = 16_384;
const END_FOR_LARGE: u32 = MAX_CELLS + MAX_PAGES / 2 * PAGE_CELLS;

/// A range of cells, which is free again once this is dropped.
#[derive(Debug)]
pub struct Lease {
    pub start: u32,
    pub length: u32,
}

pub struct DfaTables {
    cells: OwnedFd,
    pages: HashMap<MapData, u32, Plain<Page>>,
    in_cells: Allocator,
    in_pages: Allocator,
}

impl DfaTables {
    pub fn new(cells: OwnedFd, pages: HashMap<MapData, u32, Plain<Page>>) -> Self {
        let (in_cells, in_pages) = (Allocator::new(0, 1), Allocator::new(MAX_CELLS, PAGE_CELLS));
        Self { cells, pages, in_cells, in_pages }
    }

    /// For a table that an earlier daemon wrote.
    pub fn claim(&mut self, start: u32, length: u32) -> Arc<Lease> {
        if start < MAX_CELLS { &mut self.in_cells } else { &mut self.in_pages }.claim(start, length)
    }

    pub fn write(&mut self, cells: &[u32]) -> Result<Arc<Lease>> {
        let length = cells.len() as u32;
        self.in_cells.forget_free();
        if let Some(lease) = self.in_cells.take(length, MAX_CELLS) {
            return self.write_cells(lease.start, cells).map(|()| lease);
        }
        self.remove_free_pages()?;
        let end = if length <= MAX_SMALL_CELLS { END } else { END_FOR_LARGE };
        let lease = self.in_pages.take(length, end).context(
            "the kernel's table of policies is full; end some sessions, or use smaller policies",
        )?;
        for (number, part) in pages_of(lease.start, length).zip(cells.chunks(PAGE_CELLS as usize)) {
            let mut page = Plain([0; _]);
            page.0[..part.len()].copy_from_slice(part);
            self.pages
                .insert(number, page, 0)
                .context("the kernel has no memory for the policy")?;
        }
        Ok(lease)
    }

    fn write_cells(&self, start: u32, cells: &[u32]) -> Result<()> {
        let (bytes, first): (&[u8], _) = (bytemuck::cast_slice(cells), start as usize * 4);
        let lead = first % rustix::param::page_size();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let mapping = Mapping::new(&self.cells, first - lead, lead + bytes.len(), access)
            .context("cannot map the kernel's table of policies")?;
        // SAFETY: the destination is mapped, and no program reads a range that was free.
        unsafe { mapping.at(lead, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    pub fn remove_free_pages(&mut self) -> Result<()> {
        let free = self.in_pages.forget_free();
        self.remove_pages(free.into_iter().flat_map(|(start, length)| pages_of(start, length)))
    }

    /// Those that an earlier daemon did not live to remove.
    pub fn remove_unclaimed_pages(&mut self) -> Result<()> {
        let mut all: Vec<_> = self.pages.keys().collect::<Result<_, _>>()?;
        all.retain(|&number| !self.in_pages.holds(MAX_CELLS + number * PAGE_CELLS));
        self.remove_pages(all.into_iter())
    }

    fn remove_pages(&mut self, mut numbers: impl Iterator<Item = u32>) -> Result<()> {
        let removed = numbers.try_for_each(|number| found(self.pages.remove(&number)).map(drop));
        removed.context("cannot remove a policy from the kernel")
    }

    /// From 0 to 1.
    pub fn fill(&self) -> f64 {
        f64::from(self.in_cells.used() + self.in_pages.used()) / f64::from(END)
    }
}

fn pages_of(start: u32, length: u32) -> Range<u32> {
    let first = (start - MAX_CELLS) / PAGE_CELLS;
    first..first + length.div_ceil(PAGE_CELLS)
}

struct Allocator {
    first: u32,
    /// Each range takes a whole number of these.
    unit: u32,
    /// By start, with their lengths.
    leases: BTreeMap<u32, (u32, Weak<Lease>)>,
    /// Next fit, so that a range is not reused while a program may still be reading it.
    next: u32,
}

impl Allocator {
    fn new(first: u32, unit: u32) -> Self {
        Self { first, unit, leases: BTreeMap::new(), next: first }
    }

    fn claim(&mut self, start: u32, length: u32) -> Arc<Lease> {
        self.leases.get(&start).and_then(|(_, lease)| lease.upgrade()).unwrap_or_else(|| {
            let (lease, taken) =
                (Arc::new(Lease { start, length }), length.next_multiple_of(self.unit));
            self.leases.insert(start, (taken, Arc::downgrade(&lease)));
            self.next = start + taken;
            lease
        })
    }

    /// Gives the starts and lengths of the ranges that have come free.
    fn forget_free(&mut self) -> Vec<(u32, u32)> {
        let free = self.leases.extract_if(.., |_, (_, lease)| lease.strong_count() == 0);
        free.map(|(start, (length, _))| (start, length)).collect()
    }

    fn take(&mut self, length: u32, end: u32) -> Option<Arc<Lease>> {
        let gap = |from| Some(self.gap(from, length)).filter(|start| start + length <= end);
        let start = gap(self.next).or_else(|| gap(self.first))?;
        Some(self.claim(start, length))
    }

    fn gap(&self, mut start: u32, length: u32) -> u32 {
        for (&other, (other_length, _)) in &self.leases {
            if other >= start + length {
                break;
            }
            start = start.max(other + other_length);
        }
        start
    }

    fn holds(&self, cell: u32) -> bool {
        self.leases.range(..=cell).next_back().is_some_and(|(start, it)| cell < start + it.0)
    }

    fn used(&self) -> u32 {
        self.leases.values().filter(|(_, lease)| lease.strong_count() > 0).map(|it| it.0).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stretch_is_reused_only_when_free_and_only_after_the_rest() {
        let mut allocator = Allocator::new(1000, 10);
        let inherited = allocator.claim(1100, 95);
        let mut take = |length| {
            allocator.forget_free();
            allocator.take(length, 1400)
        };
        assert_eq!(take(100).unwrap().start, 1200);
        let held = [91, 100, 100].map(|length| take(length).unwrap());
        assert_eq!(held.each_ref().map(|lease| lease.start), [1300, 1000, 1200]);
        assert!(take(1).is_none());
        drop(inherited);
        assert_eq!(take(100).unwrap().start, 1100);
    }
}
