//! The users of a session's own machine, as its `/etc/passwd` and `/etc/group` have them.

use crate::spec::{Account, Spec};
use anyhow::{Context, Result};
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;

const MAX_FILE_BYTES: u64 = 16 << 20;

/// Whether this name or uid is the session's own user.
pub fn is_own(spec: &Spec, user: &str) -> bool {
    user == spec.account.name || user.parse() == Ok(spec.account.uid)
}

/// An account and its home. Not through NSS, whose modules the session's root can replace.
pub fn find(spec: &Spec, user: &str) -> Result<(Account, String)> {
    let read = |path: &str| {
        let mut text = Vec::new();
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
        let read = file.and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut text));
        read.with_context(|| format!("cannot read {path}"))?;
        anyhow::Ok(String::from_utf8_lossy(&text).into_owned())
    };
    let Account { uid, gid, groups, .. } = &spec.account;
    let (users, groups) =
        crate::as_user(*uid, *gid, groups, || (read("/etc/passwd"), read("/etc/group")))?;
    parse(&users?, &groups?, user).with_context(|| format!("there is no user `{user}`"))
}

fn parse(users: &str, groups: &str, wanted: &str) -> Option<(Account, String)> {
    // To the calls that set ids, this one means "no change".
    let id = |text: &str| text.parse().ok().filter(|id| *id != u32::MAX);
    let entry = |field: usize| rows(users).find(|row| row.len() == 7 && row[field] == wanted);
    let row = entry(0).or_else(|| entry(2))?;
    let (name, uid, gid) = (row[0], id(row[2])?, id(row[3])?);
    let has_member = |row: &Vec<&str>| row.len() == 4 && row[3].split(',').any(|it| it == name);
    let others = rows(groups).filter(has_member).filter_map(|row| id(row[2]));
    let groups = std::iter::once(gid).chain(others).collect();
    Some((Account { name: name.into(), uid, gid, groups }, row[5].into()))
}

fn rows(text: &str) -> impl Iterator<Item = Vec<&str>> {
    text.lines().map(|line| line.split(':').collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_is_found_by_name_before_number_and_has_its_groups() {
        let users = "# note\nann:x:7:8::/home/ann:/bin/sh\n7:x:9:9::/seven:\nodd:x:4294967295:1:::";
        let find = |name| {
            let (account, home) = parse(users, "a:x:20:bo,ann\nb:x:21:anne\nbad", name)?;
            Some((account.uid, account.groups, home))
        };
        assert_eq!(find("ann"), Some((7, vec![8, 20], "/home/ann".into())));
        assert_eq!(find("7"), Some((9, vec![9], "/seven".into())));
        assert_eq!(find("9"), find("7"));
        assert_eq!([find("odd"), find("an"), find("")], [None, None, None]);
    }
}
