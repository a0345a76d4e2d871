//! The files in `/etc` of which a session sees its own version.

use crate::spec::{Account, Spec};
use crate::trust::SYSTEM_BUNDLES;
use anyhow::{Context, Result};
use fence_common::message::RESOLVER_ADDRESS;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

const FIRST_PERSON: u32 = 1000;
const NOBODY: u32 = 65534;

pub struct Replacement {
    /// With its links resolved, as rules name it.
    pub path: PathBuf,
    pub text: String,
}

pub fn replacements(spec: &Spec) -> Result<Vec<Replacement>> {
    // Without `search`, the C library would take a suffix from the machine's name.
    let resolver = format!("nameserver {}\nsearch .\n", Ipv4Addr::from(RESOLVER_ADDRESS));
    let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let mut all = Vec::new();
    all.extend(replace("/etc/resolv.conf", |_| resolver.clone())?);
    all.extend(replace("/etc/hosts", |text| own_names(text, &machine))?);
    all.extend(replace("/etc/nsswitch.conf", lookup_order)?);
    for path in SYSTEM_BUNDLES.iter().filter(|path| Path::new(path).is_file()) {
        let Some(own) = &spec.gateway_ca else { break };
        let bundle = replace(path, |text| format!("{text}\n{own}"))?;
        all.extend(bundle.filter(|new| all.iter().all(|it: &Replacement| it.path != new.path)));
    }
    if spec.hide_accounts {
        for path in ["/etc/passwd", "/etc/passwd-"] {
            all.extend(replace(path, |text| accounts(text, &spec.account, &spec.bound.home))?);
        }
    }
    Ok(all)
}

fn replace(path: &str, rewrite: impl Fn(&str) -> String) -> Result<Option<Replacement>> {
    let Ok(target) = Path::new(path).canonicalize() else {
        let is_dangling = Path::new(path).is_symlink();
        return Ok(is_dangling.then(|| Replacement { path: path.into(), text: rewrite("") }));
    };
    let text = std::fs::read(&target).with_context(|| format!("cannot read {path}"))?;
    let own = rewrite(&String::from_utf8_lossy(&text));
    Ok((own.as_bytes() != text).then_some(Replacement { path: target, text: own }))
}

/// Other names must reach the resolver, which answers for them and opens their addresses.
fn own_names(host: &str, machine: &str) -> String {
    let is_own = |name: &&str| {
        let first = name.split('.').next();
        name.starts_with("ip6-") || first == Some("localhost") || first == machine.split('.').next()
    };
    let keep = |line: &str| {
        let mut words = line.split('#').next()?.split_whitespace();
        let address = words.next()?;
        let names: Vec<_> = words.filter(is_own).collect();
        (!names.is_empty()).then(|| format!("{address}\t{}\n", names.join(" ")))
    };
    host.lines().filter_map(keep).collect()
}

/// Services such as systemd-resolved and mDNS would answer in the resolver's place.
fn lookup_order(host: &str) -> String {
    let rewrite = |line| match line {
        _ if !str::starts_with(line, "hosts:") => line,
        _ if line.split_whitespace().eq(["hosts:", "files", "dns"]) => line,
        _ if line.contains("myhostname") => "hosts: files myhostname dns",
        _ => "hosts: files dns",
    };
    host.lines().flat_map(|line| [rewrite(line), "\n"]).collect()
}

/// System accounts and the session's user, who is added if a directory service holds the entry.
fn accounts(host: &str, user: &Account, home: &str) -> String {
    let uid = |line: &str| line.split(':').nth(2)?.parse::<u32>().ok();
    let is_kept = |line: &&str| {
        uid(line).is_some_and(|id| id < FIRST_PERSON || id == NOBODY || id == user.uid)
    };
    let mut text: String = host.lines().filter(is_kept).flat_map(|line| [line, "\n"]).collect();
    if !text.lines().any(|line| uid(line) == Some(user.uid)) {
        let field = |value: &str| value.replace([':', '\n'], "_");
        let (name, home) = (field(&user.name), field(home));
        text += &format!("{name}:x:{}:{}::{home}:/bin/sh\n", user.uid, user.gid);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_people_are_left_out_and_the_user_is_always_there() {
        let host = "root:x:0:0::/root:/bin/sh\na:x:1000:1000::/a:/bin/sh\nb:x:1001:1::/b:/bin/sh\n";
        let names = |uid| {
            let user = Account { name: "remote".into(), uid, ..Account::default() };
            let text = accounts(host, &user, "/home/remote");
            text.lines().map(|line| line.split(':').next().unwrap()).collect::<Vec<_>>().join(" ")
        };
        assert_eq!([names(0), names(1001), names(5000)], ["root", "root b", "root remote"]);
    }

    #[test]
    fn only_the_machines_own_names_are_kept() {
        let host = "127.0.0.1 localhost db # vm\n10.0.0.2 vm.test vm\n10.0.0.3 api\n";
        assert_eq!(own_names(host, "vm"), "127.0.0.1\tlocalhost\n10.0.0.2\tvm.test vm\n");
    }

    #[test]
    fn lookups_reach_the_resolver() {
        let host = "passwd: files\nhosts: resolve [!UNAVAIL=return] files dns\n";
        assert_eq!(lookup_order(host), "passwd: files\nhosts: files dns\n");
    }
}
