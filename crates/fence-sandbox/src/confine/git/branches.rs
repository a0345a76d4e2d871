//! Carrying a draft's changes to branches over to git's settings, and nothing else.
//!
//! An agent wrote the draft, so only lines of a few exact forms pass. None can name a program.

use std::collections::{BTreeMap, BTreeSet};

pub struct Merged {
    pub text: String,
    /// The draft had other changes too.
    pub has_dropped: bool,
}

/// Each line, with the branch whose section it is in.
fn lines(text: &str) -> impl Iterator<Item = (Option<&str>, &str)> {
    text.lines().scan(None, |branch, line| {
        if line.trim_start().starts_with('[') {
            let name = line.trim().strip_prefix("[branch \"").and_then(|it| it.strip_suffix("\"]"));
            *branch = name.filter(|name| is_plain(name));
        }
        Some((*branch, line))
    })
}

fn is_plain(word: &str) -> bool {
    !word.is_empty() && !word.contains(|it: char| it.is_control() || " \"\\".contains(it))
}

/// The settings of each branch, and under `None` all the others.
fn sections(text: &str) -> BTreeMap<Option<&str>, Vec<&str>> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for (branch, line) in lines(text).map(|(branch, line)| (branch, line.trim())) {
        if !line.is_empty() && (branch.is_none() || !line.starts_with('[')) {
            all.entry(branch).or_default().push(line);
        }
    }
    all
}

fn is_harmless(line: &str, host: &str) -> bool {
    let Some((key, value)) = line.split_once(" = ") else { return false };
    // git quotes a value that has a `#` or `;` in it.
    let value = value.strip_prefix('"').and_then(|it| it.strip_suffix('"')).unwrap_or(value);
    let is_remote = || host.lines().any(|it| it.trim() == format!("[remote \"{value}\"]"));
    is_plain(value)
        && match &*key.to_ascii_lowercase() {
            // Any other name is a path, and a push there would run its hooks.
            "remote" | "pushremote" => value == "." || is_remote(),
            "merge" => value.starts_with("refs/"),
            "rebase" => ["true", "false", "merges", "interactive"].contains(&value),
            _ => false,
        }
}

/// The draft began as `base`. The host's file has since become `host`.
pub fn merge(base: &str, draft: &str, host: &str) -> Merged {
    let (old, new) = (sections(base), sections(draft));
    let differs = |branch: &Option<&str>| old.get(branch) != new.get(branch);
    let changed: BTreeSet<_> =
        old.keys().chain(new.keys()).filter(|it| differs(it)).flatten().collect();
    let mut merged = Merged { text: host.into(), has_dropped: differs(&None) };
    if changed.is_empty() {
        return merged;
    }
    // A branch that is renamed takes the user's own settings along.
    let own = old.iter().filter(|(branch, _)| branch.is_some()).flat_map(|(_, lines)| lines);
    let own: BTreeSet<_> = own.filter(|line| !line.ends_with('\\')).collect();
    let others = lines(host).filter(|(branch, _)| branch.is_none_or(|it| !changed.contains(&it)));
    merged.text = others.flat_map(|(_, line)| [line, "\n"]).collect();
    for branch in changed {
        let settings = new.get(&Some(*branch)).into_iter().flatten();
        let (kept, dropped): (Vec<&&str>, Vec<_>) =
            settings.partition(|line| own.contains(line) || is_harmless(line, host));
        merged.has_dropped |= !dropped.is_empty();
        merged.text.extend((!kept.is_empty()).then(|| format!("[branch \"{branch}\"]\n")));
        merged.text.extend(kept.into_iter().map(|line| format!("\t{line}\n")));
    }
    merged
}

#[cfg(test)]
mod tests {
    use super::*;

    const CORE: &str = "[core]\n\tbare = false\n[remote \"origin\"]\n\turl = /a\n";

    #[test]
    fn a_renamed_branch_keeps_its_settings_beside_the_hosts_own_change() {
        let with =
            |name: &str| format!("[branch \"{name}\"]\n\tremote = origin\n\tnote = \"a b\"\n");
        let (base, more) = (format!("{CORE}{}", with("old")), "[user]\n\tname = A\n");
        let merged = merge(&base, &format!("{CORE}{}", with("new")), &format!("{base}{more}"));
        assert_eq!(
            (merged.text, merged.has_dropped),
            (format!("{CORE}{more}{}", with("new")), false)
        );
    }

    #[test]
    fn nothing_that_could_run_a_program_passes() {
        for added in [
            "[core]\npager = x",
            "[branch \"a\"] pager = x",
            "[branch \"a\"][core]\nmerge = refs/a",
            "[branch \"a\\\"]\nmerge = refs/a",
            "[branch \"a\"]\nremote = planted",
            "[branch \"a\"]\nmergeOptions = -sx",
            "[branch \"a\"]\nmerge = refs/a\\",
            "[branch \"a\"]\nmerge = refs/a\r[core]pager=x",
        ] {
            let merged = merge(CORE, &format!("{CORE}{added}\n"), CORE);
            assert!(merged.text == CORE && merged.has_dropped, "{added}");
        }
    }
}
