//! Folding the paths that a run used into few entries.

use fence_policy::judge::path_entry;
use fence_policy::{Compiled, Facts};
use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

/// This many entries in one folder become the folder.
const MIN_SIBLINGS: usize = 3;
/// Unrelated programs keep their files in these, so they are never allowed whole.
const SHARED_FOLDERS: &str = "/boot /dev /etc /home /lib /lib64 /media /mnt /opt /proc /root /run /srv \
    /sys /usr /usr/lib /usr/local /usr/local/lib /usr/local/share /usr/share /var /var/cache /var/lib \
    /var/log /var/tmp ~/.cache ~/.config ~/.local ~/.local/lib ~/.local/share ~/.local/state";

#[derive(Default)]
pub struct Paths {
    /// Each entry, and whether the run made it and took it away again.
    entries: BTreeMap<String, bool>,
    /// The folders above them that may be allowed whole.
    foldable: BTreeSet<String>,
    /// The shared folders that the run made, and the other folders that it made.
    made_shared: BTreeSet<String>,
    made: BTreeSet<String>,
}

impl Paths {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn add_folder(&mut self, policy: &Compiled, path: &[u8]) {
        let entry = path_entry(policy.bound(), path);
        if is_shared(&entry) {
            self.made_shared.insert(entry);
            return;
        }
        self.add(policy, path, false);
        self.made.extend(self.entries.contains_key(&entry).then_some(entry));
    }

    /// With `goes`, the path was removed or renamed.
    pub fn add(&mut self, policy: &Compiled, path: &[u8], goes: bool) {
        let entry = path_entry(policy.bound(), path);
        if ancestors(&entry).any(|folder| self.entries.contains_key(folder)) {
            return;
        }
        for end in memchr::memrchr_iter(b'/', path).filter(|&end| end > 0) {
            let folder = path_entry(policy.bound(), &path[..end]);
            if !is_foldable(policy, &path[..end], &folder) || !self.foldable.insert(folder) {
                break;
            }
        }
        self.entries.entry(entry).and_modify(|is_passing| *is_passing = goes).or_insert(false);
    }

    pub fn fold(mut self) -> BTreeSet<String> {
        // A session finds the folders above an entry that ends in `/` made. So a run that made
        // `~/.config` only on its way to `~/.config/tool` does not need all of the first.
        let is_on_the_way =
            |shared: &str, entry: &String| ancestors(entry).any(|above| above == shared);
        for shared in &self.made_shared {
            if !self.made.iter().any(|made| is_on_the_way(shared, made)) {
                self.entries.insert(shared.clone(), false);
            }
        }
        let (made, made_shared) = (take(&mut self.made), take(&mut self.made_shared));
        let mark = |entry: String| {
            // Making these in a home can be routine, and so go unseen here.
            let is_of_home = |above: &str| above.starts_with("~/") && is_shared(above);
            let needs_its_way =
                ancestors(&entry).any(|above| is_of_home(above) || made_shared.contains(above));
            let is_folder = made.contains(&entry) || made_shared.contains(&entry);
            if needs_its_way && is_folder { entry + "/" } else { entry }
        };
        self.fold_siblings().into_iter().map(mark).collect()
    }

    fn fold_siblings(self) -> BTreeSet<String> {
        let widen = |(entry, is_passing): (String, bool)| {
            let (folder, name) = entry.rsplit_once('/').unwrap_or(("", &entry));
            match fixed_start(name).filter(|_| is_passing) {
                Some(_) if self.foldable.contains(folder) => folder.to_owned(),
                Some(start) if start.len() >= 3 => format!("{folder}/{start}*"),
                _ => entry,
            }
        };
        let mut entries: BTreeSet<String> = self.entries.into_iter().map(widen).collect();
        loop {
            let is_covered =
                |entry: &&String| ancestors(entry).any(|above| entries.contains(above));
            entries = entries.iter().filter(|entry| !is_covered(entry)).cloned().collect();
            let mut siblings = BTreeMap::<&str, usize>::new();
            for folder in entries.iter().filter_map(|entry| ancestors(entry).next()) {
                *siblings.entry(folder).or_default() += 1;
            }
            siblings
                .retain(|folder, count| *count >= MIN_SIBLINGS && self.foldable.contains(*folder));
            if siblings.is_empty() {
                return entries;
            }
            let folders: Vec<String> = siblings.into_keys().map(Into::into).collect();
            entries.extend(folders);
        }
    }
}

/// The nearest first.
fn ancestors(entry: &str) -> impl Iterator<Item = &str> {
    entry.rmatch_indices('/').map(|(end, _)| &entry[..end]).filter(|folder| !folder.is_empty())
}

pub fn is_shared(entry: &str) -> bool {
    ["/", "~"].into_iter().chain(SHARED_FOLDERS.split(' ')).any(|shared| shared == entry)
}

/// A folder that a tool fills for itself, and can do without the next time.
pub fn is_cache(entry: &str) -> bool {
    let is_folder = entry.ends_with('/') || entry.ends_with("cache");
    let names_cache = |name: &str| ["cache", "caches", ".cache"].contains(&name);
    is_folder
        && (entry.starts_with("~/.") || entry.starts_with("/var/"))
        && entry.split('/').any(names_cache)
}

fn is_foldable(policy: &Compiled, folder: &[u8], entry: &str) -> bool {
    let bound = policy.bound();
    let holds =
        |path: &String| matches!(path.as_bytes().strip_prefix(folder), Some([] | [b'/', ..]));
    let is_a_home = entry.rsplit_once('/').is_some_and(|(above, _)| above == "/home");
    let has_programs = entry.ends_with("/bin") || entry.ends_with("/sbin");
    // A folder cannot be renamed if a deny rule names something in it.
    let holds_denied = Facts::from(policy.match_path(folder)).is_rename_denied();
    !(holds(&bound.workdir)
        || holds(&bound.home)
        || is_a_home
        || has_programs
        || holds_denied
        || is_shared(entry))
}

/// If a passing file's name looks made up for the occasion, the part that the next run will share.
fn fixed_start(name: &str) -> Option<&str> {
    const RANDOM_LETTERS: usize = 6;
    let after_tmp = name.find("tmp").map(|at| at + 3).filter(|&end| end < name.len());
    let random = name.len().checked_sub(RANDOM_LETTERS).filter(|&start| {
        let end = name.get(start..).unwrap_or_default();
        end.chars().all(|c| c.is_ascii_alphanumeric())
            && end.contains(|c: char| !c.is_ascii_lowercase())
    });
    let end =
        [after_tmp, random, name.find(|c: char| c.is_ascii_digit())].into_iter().flatten().min()?;
    Some(name[..end].trim_end_matches('\\'))
}
