//! Matching an opened file's path, without matching its folder again if that was the last one.
//!
//! What is kept depends on nothing but the folder's name and the table, so no rename or mount can
//! make it stale.

use crate::kernel;
use crate::scratch::{MAX_FOLDER, Scratch};
use crate::session::Session;
use crate::stage::Stage;
use crate::verifier::{below, repeat};
use fence_common::automaton::{self, MatchResult};

const WORD: u32 = 8;

impl Scratch {
    /// The match result on the part being filled, which is the path just walked.
    #[inline(never)]
    pub fn match_walked(&mut self, session: &Session) -> MatchResult {
        let stage = Stage::of(session.key);
        let ((table, root), generation) = (stage.paths(session), stage.generation());
        let length = (self.length - self.part_start).wrapping_sub(self.walk.last_name);
        if !(WORD..MAX_FOLDER as u32).contains(&length) {
            return MatchResult(self.match_part(table, root));
        }
        let last = &self.last_folder;
        if (last.session, last.table, last.length) != (session.key, table.0, length)
            || last.generation != generation
            || self.is_another_folder()
        {
            self.match_bytes(table, root, self.part_start, length);
            let name = self.at(self.part_start) as u64;
            let last = &mut self.last_folder;
            (last.session, last.table, last.length) = (session.key, table.0, length);
            (last.state, last.generation) = (self.matching.state, generation);
            kernel::copy(last.name.as_mut_ptr(), below::<MAX_FOLDER>(length), name);
        }
        let state = self.last_folder.state;
        MatchResult(match automaton::is_settled(state) {
            true => automaton::value(&table, state),
            false => self.match_bytes(table, state, self.part_start + length, self.walk.last_name),
        })
    }

    /// For a folder as long as the last. It compares by words, of which the last may overlap.
    #[inline(always)]
    fn is_another_folder(&mut self) -> bool {
        self.last_folder.differs = 0;
        repeat(self.last_folder.length.div_ceil(WORD), |index| {
            let at = (index * WORD).min(self.last_folder.length - WORD);
            let new = self.at(self.part_start + at);
            let old = self.last_folder.name.as_ptr().wrapping_add(below::<MAX_FOLDER>(at));
            // SAFETY: the verifier checks the place, and allows it to be unaligned.
            let [new, old] =
                [new.cast_const(), old].map(|word| unsafe { word.cast::<u64>().read_volatile() });
            self.last_folder.differs = u32::from(new != old);
            new == old
        });
        self.last_folder.differs != 0
    }
}
