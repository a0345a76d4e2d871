//! Asking what one call's string led to.

use super::super::root::Root;
use super::change::{Moment, Spelling, hashes};
use super::history::History;
use super::trace::Tracer;
use fence_model::Time;

/// How many changes one answer may look at.
pub const MAX_STEPS: u32 = 100_000;
/// The same for a call that found nothing. Programs make very many, and doubt about them is harmless.
const MAX_STEPS_OF_A_MISS: u32 = 200;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doubt {
    #[default]
    None,
    /// The last name is gone, and may have been a symlink, which the call would have followed.
    Last,
    /// A name on the way may have been a symlink.
    Folder,
}

#[derive(Clone, Debug)]
pub struct Named {
    /// If in doubt, as if no unknown name was a symlink.
    pub path: Vec<u8>,
    pub doubt: Doubt,
}

impl Named {
    pub fn sure(path: Vec<u8>) -> Self {
        Self { path, doubt: Doubt::None }
    }
}

pub struct Question {
    pub spelling: Spelling,
    /// The call follows a symlink in the last name.
    pub follows: bool,
    /// [`Doubt::Last`] matters to the session.
    pub minds_last: bool,
    pub moment: Moment,
    pub time: Time,
    pub errno: i32,
}

/// Whether a call with this result must be named for the run to be clean: it succeeded, or a mount
/// was in its way. Other refusals are checked against what is there now.
pub fn needs_name(errno: i32) -> bool {
    matches!(errno, 0 | libc::EXDEV | libc::EBUSY)
}

impl Question {
    /// The answer, if the kernel walked every name that could be a symlink.
    pub fn without_lookup(&self) -> Option<Named> {
        self.spelling.is_walked(self.follows).then(|| Named::sure(self.spelling.lexical()))
    }
}

pub struct Answer {
    pub named: Named,
    /// A change to any other name cannot alter the answer.
    pub names: Vec<u64>,
    /// The symlinks that were read from the file system, and their texts.
    pub links: Vec<(Vec<u8>, Vec<u8>)>,
    /// The last name was missing, and no recorded change says why.
    pub missed_last: bool,
    /// The names on the way that were missing likewise, and are taken to have been folders.
    pub missed_folders: Vec<Vec<u8>>,
}

impl From<Named> for Answer {
    fn from(named: Named) -> Self {
        let (names, links, missed_folders) = Default::default();
        Self { named, names, links, missed_last: false, missed_folders }
    }
}

pub fn answer(history: &History, root: &Root, question: &Question) -> Answer {
    let Question { spelling, follows, moment, time, errno, .. } = question;
    let mut names = hashes(&spelling.text);
    names.truncate(names.len().saturating_sub(usize::from(!follows)));
    // What has gone since may have been a symlink, unless the call did not find it either.
    let may_be_missing = matches!(*errno, libc::ENOENT | libc::ENOTDIR);
    if history.links.first_after(&names, moment.just_before()).is_none()
        && root.has_no_link(&spelling.text, *follows, may_be_missing)
    {
        return Answer { names, ..Named::sure(spelling.lexical()).into() };
    }
    let steps = if may_be_missing { MAX_STEPS_OF_A_MISS } else { MAX_STEPS };
    let tracer = Tracer::new(history, root, *time, names, steps);
    let walked = root.as_owner(|| tracer.walk(spelling, *moment, *follows));
    let unknown = || Named { path: spelling.lexical(), doubt: Doubt::Folder }.into();
    walked.map_or_else(unknown, |answer| Answer { names: tracer.into_names(), ..answer })
}
