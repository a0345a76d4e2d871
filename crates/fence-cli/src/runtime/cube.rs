//! Sets of a syscall's arguments, in the one form that seccomp profiles can combine: some bits of
//! each argument have a given value. The kernel reads only the low half of those that fence tests.

/// For each argument, a mask and the value of those bits.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cube(pub [(u32, u32); 6]);

impl Cube {
    pub const ALL: Self = Self([(0, 0); 6]);

    pub fn with_bits(mut self, index: usize, mask: u32, value: u32) -> Self {
        let (own_mask, own_value) = self.0[index];
        self.0[index] = (own_mask | mask, own_value & !mask | value & mask);
        self
    }

    pub fn with(self, index: usize, value: u32) -> Self {
        self.with_bits(index, u32::MAX, value)
    }

    /// Those in which an argument lies in `first..end`.
    pub fn range(index: usize, mut first: u64, end: u64) -> Vec<Self> {
        let (end, mut cubes) = (end.min(1 << 32), Vec::new());
        while first < end {
            let size = 1 << first.trailing_zeros().min((end - first).ilog2());
            cubes.push(Self::ALL.with_bits(index, !(size - 1u64) as u32, first as u32));
            first += size;
        }
        cubes
    }

    pub fn and(self, other: Self) -> Option<Self> {
        other.0.into_iter().enumerate().try_fold(self, |both, (index, (mask, value))| {
            let (own_mask, own_value) = both.0[index];
            ((own_value ^ value) & own_mask & mask == 0).then(|| both.with_bits(index, mask, value))
        })
    }

    pub fn without(mut self, other: Self) -> Vec<Self> {
        if self.and(other).is_none() {
            return vec![self];
        }
        let mut rest = Vec::new();
        for (index, (mask, value)) in other.0.into_iter().enumerate() {
            let open = mask & !self.0[index].0;
            for bit in (0..u32::BITS).rev().map(|bit| 1 << bit).filter(|bit| open & bit != 0) {
                rest.push(self.with_bits(index, bit, !value));
                self = self.with_bits(index, bit, value);
            }
        }
        rest
    }
}

pub fn complement(cubes: &[Cube]) -> Vec<Cube> {
    let cut = |rest: Vec<Cube>, &cube| rest.into_iter().flat_map(|it| it.without(cube)).collect();
    cubes.iter().fold(vec![Cube::ALL], cut)
}

pub fn intersection(one: &[Cube], other: &[Cube]) -> Vec<Cube> {
    one.iter().flat_map(|one| other.iter().filter_map(|&other| one.and(other))).collect()
}
