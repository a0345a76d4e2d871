//! One session's recent changes, and those that the pipeline has yet to reach, by time and by name.

use super::super::root::Root;
use super::change::{Change, Effect, Moment, Operand, Spelling, hashes};
use super::question::{Answer, Doubt, MAX_STEPS, Named, Question, answer, needs_name};
use super::trace::{Entry, Tracer};
use crate::kernel::clock;
use fence_model::Time;
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound::Excluded;

/// How many changes are kept once the pipeline has passed them.
const MAX_PAST: usize = 4096;
const MAX_LOOKS: usize = 1024;
/// A change shows in the file system before its call returns and is recorded. A look is reviewed
/// against the changes that are recorded within this many nanoseconds of it.
const REVIEW_SPAN: u64 = 100_000_000;

/// A folder that is missing for this many nanoseconds, with no record of why, was not removed by
/// the session. It may have been a symlink.
const EXPLANATION_SPAN: u64 = 1_000_000_000;
const MAX_MISSING: usize = 4096;

const EARLIEST: Moment = Moment { time: 0, pid: 0 };
const LATEST: Moment = Moment { time: u64::MAX, pid: u32::MAX };

/// An answer that rests on how the file system looked.
pub struct Look {
    pub question: Question,
    pub answer: Answer,
    /// In nanoseconds since boot.
    pub at: u64,
}

/// What a change has against a look.
enum Objection {
    Wrong,
    /// It may stand after all, once the change's own place is known.
    Unproved(Box<Look>),
}

/// The changes of one sort, by the hash of each name that they change.
#[derive(Default)]
pub struct Index(BTreeSet<(u64, Moment)>);

impl Index {
    pub fn first_after(&self, names: &[u64], after: Moment) -> Option<Moment> {
        let between = |&name| self.0.range((Excluded((name, after)), Excluded((name, LATEST))));
        names.iter().filter_map(|name| between(name).next()).map(|&(_, moment)| moment).min()
    }

    fn last_before(&self, names: &[u64], before: Moment) -> Option<Moment> {
        let between = |&name| self.0.range((name, EARLIEST)..(name, before));
        names.iter().filter_map(|name| between(name).next_back()).map(|&(_, moment)| moment).max()
    }
}

#[derive(Default)]
pub struct History {
    changes: BTreeMap<Moment, Change>,
    /// The changes that can make, move or remove a symlink.
    pub links: Index,
    /// Those that make or remove a folder.
    pub folders: Index,
    found: Index,
    /// Oldest first.
    past: VecDeque<Moment>,
    /// The latest change that is no longer kept.
    forgotten: Option<Moment>,
    looks: VecDeque<Look>,
    /// The changes that the looks have not been reviewed against.
    news: Vec<Moment>,
    /// By the change that raised them.
    objections: FxHashMap<Moment, Vec<Objection>>,
    /// What calls went through and is gone: the first such call, and when it was found missing.
    missing: BTreeMap<Vec<u8>, (Moment, Time, u64)>,
}

impl History {
    pub fn change(&self, moment: Moment) -> Option<&Change> {
        self.changes.get(&moment)
    }

    /// The last thing that was done to, or seen at, any of these names.
    pub fn last_before(&self, names: &[u64], before: Moment) -> Option<Moment> {
        let indexes = [&self.links, &self.folders, &self.found];
        indexes.into_iter().filter_map(|index| index.last_before(names, before)).max()
    }

    fn index_of(&mut self, change: &Change) -> &mut BTreeSet<(u64, Moment)> {
        match change.effect {
            Effect::MakeFolder | Effect::RemoveFolder => &mut self.folders.0,
            Effect::Found(_) => &mut self.found.0,
            _ => &mut self.links.0,
        }
    }

    fn add(&mut self, moment: Moment, change: Change) {
        self.index_of(&change).extend(change.names().map(|name| (name, moment)));
        self.changes.insert(moment, change);
    }

    pub fn hear(&mut self, news: super::News) {
        for (moment, change) in news {
            if change.bears_on_links() {
                self.news.push(moment);
            }
            self.add(moment, change);
        }
    }

    /// The kernel's own walk shows that `path` is no symlink.
    pub fn add_file(&mut self, moment: Moment, path: &[u8]) {
        self.add_found(moment, path, Entry::NoLink);
    }

    /// Notes what was at `path` just before `moment`.
    fn add_found(&mut self, moment: Moment, path: &[u8], entry: Entry) {
        let mut moment = moment.just_before();
        while self.changes.contains_key(&moment) {
            moment.pid += 1;
        }
        let target = Operand::from(Spelling { text: path.to_vec(), walked: 0 });
        target.place.replace(Some(path.to_vec()));
        self.add(moment, Change { effect: Effect::Found(entry), target, source: None });
        self.pass(moment);
    }

    /// Takes the pipeline's names for the change at `moment`. True if they, or a look, may be wrong.
    pub fn settle(&mut self, root: &Root, moment: Moment, names: [Option<&Named>; 2]) -> bool {
        let Some(change) = self.changes.get(&moment) else { return false };
        let is_misplaced = change.may_have_moved_its_folder();
        for (operand, named) in std::iter::once(&change.target).chain(&change.source).zip(names) {
            let sure = named.filter(|named| named.doubt != Doubt::Folder && !is_misplaced);
            operand.place.replace(sure.map(|named| named.path.clone()));
        }
        let objections = self.objections.remove(&moment).unwrap_or_default();
        let casts_doubt = objections.into_iter().any(|objection| match objection {
            Objection::Unproved(look) if self.reaches_back_to(look.question.moment) => {
                // Changes to its own names may have come meanwhile, so only proof will do.
                let new = self.ask_again(root, &look.question, |_| true);
                new.path != look.answer.named.path
                    || new.doubt == Doubt::Folder
                    || (new.doubt == Doubt::Last && look.question.minds_last)
            }
            _ => true,
        });
        self.pass(moment);
        casts_doubt || is_misplaced
    }

    /// Whether no change since `moment` has been forgotten.
    fn reaches_back_to(&self, moment: Moment) -> bool {
        self.forgotten.is_none_or(|latest| latest < moment)
    }

    fn pass(&mut self, moment: Moment) {
        self.past.push_back(moment);
        if self.past.len() > MAX_PAST
            && let Some(oldest) = self.past.pop_front()
            && let Some(change) = self.changes.remove(&oldest)
        {
            self.forgotten = self.forgotten.max(Some(oldest));
            let index = self.index_of(&change);
            change.names().for_each(|name| _ = index.remove(&(name, oldest)));
        }
    }

    pub fn has_news_of(&self, names: &[u64]) -> bool {
        let mut news = self.news.iter().filter_map(|moment| self.changes.get(moment));
        news.any(|change| change.names().any(|name| names.contains(&name)))
    }

    pub fn remember(&mut self, mut look: Look) {
        for (path, text) in look.answer.links.drain(..) {
            self.add_found(look.question.moment, &path, Entry::Link(text));
        }
        if needs_name(look.question.errno) && look.answer.named.doubt != Doubt::Folder {
            self.miss(look.answer.missed_folders.drain(..), &look.question, look.at);
            while self.looks.len() >= MAX_LOOKS {
                self.looks.pop_front();
            }
            self.looks.push_back(look);
        }
    }

    fn miss(&mut self, folders: impl IntoIterator<Item = Vec<u8>>, question: &Question, at: u64) {
        for path in folders {
            self.missing.entry(path).or_insert((question.moment, question.time, at));
        }
    }

    /// The missing folders that no change has explained by `now`, which is since boot.
    pub fn unexplained(&mut self, root: &Root, now: u64) -> Vec<Vec<u8>> {
        let mut missing = std::mem::take(&mut self.missing);
        missing.retain(|path, &mut (moment, time, _)| {
            let tracer = Tracer::new(self, root, time, Vec::new(), MAX_STEPS);
            root.as_owner(|| tracer.later(path, moment, true).0) != Some(Entry::Folder)
        });
        let is_crowded = missing.len() > MAX_MISSING;
        let is_due = |_: &_, (.., at): &mut (_, _, u64)| is_crowded || *at + EXPLANATION_SPAN < now;
        let due = missing.extract_if(.., is_due).map(|(path, _)| path).collect();
        self.missing = missing;
        due
    }

    pub fn has_missing(&self) -> bool {
        !self.missing.is_empty()
    }

    /// Asks again, once, each recent question that a newly recorded change bears on.
    pub fn review_looks(&mut self, root: &Root) {
        for moment in std::mem::take(&mut self.news) {
            let Some(change) = self.changes.get(&moment) else { continue };
            let (names, moves): (Vec<_>, _) = (change.names().collect(), change.moves());
            let is_stale = |look: &mut Look| look.at + REVIEW_SPAN < moment.time;
            while self.looks.pop_front_if(is_stale).is_some() {}
            let is_concerned = |look: &Look| {
                look.question.moment < moment
                    && look.answer.names.iter().any(|name| names.contains(name))
            };
            if !self.looks.iter().any(is_concerned) {
                continue;
            }
            let (concerned, others): (VecDeque<_>, _) =
                self.looks.drain(..).partition(is_concerned);
            self.looks = others;
            for look in concerned {
                if let Some(objection) = self.review(root, look, if moves { &names } else { &[] }) {
                    self.objections.entry(moment).or_default().push(objection);
                }
            }
        }
    }

    /// What a change has against a look, if anything. `moved` has the names that the change moves.
    fn review(&mut self, root: &Root, look: Look, moved: &[u64]) -> Option<Objection> {
        // The look saw the other folders for what they were, whoever has removed them since.
        let was_moved = |folder: &Vec<u8>| hashes(folder).iter().any(|name| moved.contains(name));
        let new = self.ask_again(root, &look.question, was_moved);
        let is_wrong = match new.doubt {
            Doubt::None => new.path != look.answer.named.path,
            Doubt::Folder => return Some(Objection::Unproved(Box::new(look))),
            // An entry that was seen had not been unlinked yet, but may have been replaced.
            Doubt::Last => {
                look.question.minds_last && (!moved.is_empty() || look.answer.missed_last)
            }
        };
        is_wrong.then_some(Objection::Wrong)
    }

    /// A suspect folder that this answer misses needs an explanation.
    fn ask_again(
        &mut self,
        root: &Root,
        question: &Question,
        is_suspect: impl Fn(&Vec<u8>) -> bool,
    ) -> Named {
        let Answer { named, missed_folders, .. } = answer(self, root, question);
        if named.doubt != Doubt::Folder {
            self.miss(missed_folders.into_iter().filter(is_suspect), question, clock::now());
        }
        named
    }
}

/// Orders of records that a real session reaches only by a race.
#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    struct Scene {
        folder: tempfile::TempDir,
        root: Root,
        history: History,
    }

    fn at(time: u64) -> Moment {
        Moment { time, pid: 1 }
    }

    impl Scene {
        /// The daemon has named a call on `t/f`, and is sure of it.
        fn after_a_look(follows: bool) -> Self {
            let (folder, root) = (tempfile::tempdir().unwrap(), Root::of_attached());
            let mut scene = Self { folder, root, history: History::default() };
            fs::create_dir(scene.path("t")).unwrap();
            fs::write(scene.path("t/f"), "").unwrap();
            let (spelling, time) = (scene.spelling("t/f"), Time::now());
            let question =
                Question { spelling, follows, minds_last: true, moment: at(10), time, errno: 0 };
            let answer = answer(&scene.history, &scene.root, &question);
            assert_eq!(answer.named.doubt, Doubt::None);
            scene.history.remember(Look { question, answer, at: 11 });
            scene
        }

        fn path(&self, rest: &str) -> String {
            format!("{}/{rest}", self.folder.path().canonicalize().unwrap().display())
        }

        fn spelling(&self, rest: &str) -> Spelling {
            Spelling { text: self.path(rest).into(), walked: self.path("").len() - 1 }
        }

        fn hear(&mut self, time: u64, effect: Effect, target: &str, source: Option<&str>) {
            let target = self.spelling(target).into();
            let source = source.map(|source| self.spelling(source).into());
            self.history.hear(vec![(at(time), Change { effect, target, source })]);
            self.history.review_looks(&self.root);
        }

        /// Whether the change casts doubt, once it is known to have been at `target`.
        fn settle(&mut self, time: u64, target: &str) -> bool {
            let named = Named::sure(self.path(target).into());
            self.history.settle(&self.root, at(time), [Some(&named), None])
        }

        /// Another file called `t` goes, in folders that are gone too.
        fn hear_of_a_namesake(&mut self) {
            self.hear(20, Effect::Unlink, "u/t/bin/t", None);
            assert!(matches!(self.history.objections[&at(20)][..], [Objection::Unproved(_)]));
        }

        fn assert_misses(&mut self, rest: &str) {
            let missing = self.history.unexplained(&self.root, u64::MAX);
            assert_eq!(missing, [self.path(rest).into_bytes()]);
        }
    }

    #[test]
    fn a_look_stands_once_a_change_is_known_to_be_elsewhere() {
        let mut scene = Scene::after_a_look(true);
        scene.hear_of_a_namesake();
        assert!(!scene.settle(20, "u/t/bin/t"));
        assert!(!scene.history.has_missing());
    }

    #[test]
    fn a_look_falls_if_its_file_was_replaced_while_it_waited() {
        let mut scene = Scene::after_a_look(true);
        scene.hear_of_a_namesake();
        scene.hear(30, Effect::Rename { may_replace: true }, "t/f", Some("g"));
        assert!(scene.settle(20, "u/t/bin/t"));
    }

    #[test]
    fn a_folder_that_goes_while_a_look_waits_needs_an_explanation() {
        let mut scene = Scene::after_a_look(false);
        scene.hear_of_a_namesake();
        fs::remove_dir_all(scene.path("t")).unwrap();
        assert!(!scene.settle(20, "u/t/bin/t"));
        scene.assert_misses("t");
    }

    #[test]
    fn a_folder_that_was_seen_and_not_moved_needs_no_explanation() {
        for (effect, target, source) in
            [(Effect::Unlink, "t", None), (Effect::Rename { may_replace: true }, "f", Some("g"))]
        {
            let mut scene = Scene::after_a_look(true);
            fs::create_dir(scene.path("u")).unwrap();
            fs::remove_dir_all(scene.path("t")).unwrap();
            scene.hear(20, effect, &format!("u/{target}"), source);
            assert!(scene.history.looks.is_empty(), "it was reviewed");
            assert!(!scene.history.has_missing() && scene.history.objections.is_empty());
        }
    }

    #[test]
    fn a_folder_that_was_swapped_out_and_is_gone_needs_an_explanation() {
        let mut scene = Scene::after_a_look(false);
        scene.hear(20, Effect::Exchange, "t", Some("d"));
        scene.assert_misses("t");
    }
}
