//! Which entry lets a program write a file. Many save by way of a lock or a temp file beside it.

use super::path_entry;
use crate::judge::{Act, Attempt, Change};
use crate::pattern::{Anchors, WrittenPath};
use crate::{Bound, Context, PathPattern};

/// What follows a file's own name in that of its stand-in.
const SUFFIXES: [&str; 7] = [".lock", ".tmp", ".temp", ".new", ".part", ".bak", "-journal"];
const RANDOM_LETTERS: usize = 6;

/// With the pattern that it stands for. `None` where no mount could make it writable.
pub fn write_entry(bound: &Bound, attempt: &Attempt, path: &[u8]) -> Option<(String, PathPattern)> {
    let is_kernels = [&b"/proc/"[..], b"/sys/"].iter().any(|it| path.starts_with(it));
    let slash = memchr::memrchr(b'/', path).filter(|_| !is_kernels)?;
    let (folder, name) = (&path[..slash.max(1)], String::from_utf8_lossy(&path[slash + 1..]));
    // A file that is allowed by its own name is a mount point, which cannot be removed or replaced.
    let is_entry =
        matches!(attempt.act, Act::Write { change: Change::Remove | Change::Rename, .. });
    let entry = match stem(&name, attempt.exe) {
        Some("") => path_entry(bound, folder),
        Some(stem) if name.is_ascii() => path_entry(bound, &path[..=slash + stem.len()]) + "*",
        _ if is_entry => path_entry(bound, path) + "*",
        _ => path_entry(bound, path),
    };
    let context = Context::default();
    let anchors = Anchors::new(&bound.home, &bound.workdir, &context);
    let pattern = WrittenPath::parse(&entry).ok()?.expand(&anchors).pop()?;
    // Nothing is staged in the root folder.
    (pattern.rest().is_none() || slash > 0).then_some((entry, pattern))
}

/// For a name that is made up for the occasion: that of the file which it stands for, or else "".
fn stem<'a>(name: &'a str, exe: &[u8]) -> Option<&'a str> {
    let bare = name.trim_start_matches(['.', '_']);
    let has_tmp = ["tmp", "temp"].iter().filter_map(|it| bare.strip_prefix(it)).any(|rest| {
        let rest = rest.trim_start_matches(['.', '-', '_']);
        rest.len() >= RANDOM_LETTERS && (!rest.contains('.') && !rest.starts_with("late"))
    });
    let is_seds =
        exe.ends_with(b"/sed") && name.starts_with("sed") && name.len() == 3 + RANDOM_LETTERS;
    let is_vims = name == "4913" || (name.starts_with('.') && name.ends_with(".swp"));
    if has_tmp || is_seds || is_vims {
        return Some("");
    }
    let marked = SUFFIXES.iter().filter_map(|suffix| {
        let (stem, rest) = name.rsplit_once(suffix)?;
        (!rest.starts_with(|it: char| it.is_ascii_lowercase())).then_some(stem)
    });
    if let Some(stem) = marked.min_by_key(|stem| stem.len()) {
        return Some(if looks_random(stem) { "" } else { stem });
    }
    match name.rsplit_once('.') {
        _ if !looks_random(name) => None,
        Some((stem, _)) if !name.starts_with('.') => Some(stem),
        _ => Some(""),
    }
}

/// Whether its end switches between capitals, small letters and digits as no word does.
fn looks_random(name: &str) -> bool {
    let Some(end) = name.as_bytes().last_chunk::<RANDOM_LETTERS>() else { return false };
    let class = |byte: u8| (byte.is_ascii_uppercase(), byte.is_ascii_digit());
    end.iter().all(u8::is_ascii_alphanumeric)
        && end.windows(2).filter(|pair| class(pair[0]) != class(pair[1])).count() >= 3
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_passing_name_is_told_from_a_files_own() {
        for (name, wanted) in [
            (".gitconfig.lock", Some(".gitconfig")),
            (".claude.json.tmp.4242.17", Some(".claude.json")),
            ("notes.txt.Xy3aB9", Some("notes.txt")),
            ("sedabcdef", Some("")),
            ("tmp_k2jd8aq", Some("")),
            (".tmpA1b2C3", Some("")),
            (".notes.txt.swp", Some("")),
            ("README.md", None),
            ("templates", None),
            ("page.template", None),
            ("myFile", None),
            ("report2024", None),
        ] {
            assert_eq!(stem(name, b"/usr/bin/sed"), wanted, "{name}");
        }
    }
}
