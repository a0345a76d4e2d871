//! Finding files whose names suggest a credential.

use super::{DryRun, ENTER, Identity, READ};
use fence_model::text::{counted, from_bytes};
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use serde::Serialize;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use walkdir::{DirEntry, WalkDir};

/// For each folder that is searched.
const MAX_ENTRIES: usize = 300_000;
const SYSTEM_FOLDERS: [&str; 4] = ["/etc", "/root", "/home", "/srv"];

/// What a file is taken for, and the endings of its path.
const KINDS: &[(&str, &str)] = &[
    ("SSH key", "{id_rsa*,id_dsa*,id_ecdsa*,id_ed25519*,ssh_host_*_key,*.ppk,*_rsa,*_ed25519}"),
    ("key or certificate", "*.{pem,key,p12,pfx,jks,keystore,keytab,kdbx,ovpn}"),
    ("environment file", "{.env,.env.*,*.env,.envrc}"),
    ("history", "{.*_history,.history,.histfile,fish_history}"),
    (
        "login",
        "{.netrc,.npmrc,.yarnrc.yml,.pypirc,.pgpass,.my.cnf,.s3cfg,.boto,.htpasswd,.dockercfg,\
         auth.json,*_creds.json,logins.json,rclone.conf,.docker/config.json,gh/hosts.yml,\
         .m2/settings.xml,.gradle/gradle.properties,etc/shadow,etc/gshadow}",
    ),
    (
        "cloud access",
        "{.kube/config,kubeconfig,*.kubeconfig,*.tfvars,*.tfstate,*service[-_]account*.json}",
    ),
    ("credentials", "{*credentials,*credentials.{json,toml,yml,yaml,db,csv,ini,txt,xml}}"),
    (
        "secret",
        "{token,*[._-]token,*token.{json,txt},*secret,*secrets,*api[_-]key,*api[_-]key.txt,\
         *{secret,secrets,password,passwords}.{json,toml,yml,yaml,ini,txt}}",
    ),
];

/// Public halves and templates.
const HARMLESS: &str = "{*.pub,*.{example,sample,template,dist},cacert.pem,ca-bundle.pem}";

/// Folders of other people's code and of public certificates, which abound in such names.
const SKIPPED: &str = "{node_modules,site-packages,dist-packages,__pycache__,.git,.rustup,.npm,\
    .cargo/registry,.cargo/git,go/pkg,.pyenv/versions,.nvm,.m2/repository,.gradle/caches,\
    .cache/{pip,uv,go-build,yarn,pnpm},target/{debug,release},ssl/certs,pki/ca-trust}";

#[derive(Debug, Serialize)]
pub struct Secret {
    pub path: String,
    /// What its name suggests.
    pub kind: &'static str,
}

#[derive(Default)]
pub struct Found {
    pub secrets: Vec<Secret>,
    pub roots: Vec<String>,
    pub gaps: Vec<String>,
}

/// Searches the work folder, the home, the usual places and `more`.
pub fn search(dry_run: &DryRun, user: &Identity, more: &[String]) -> Found {
    let bound = dry_run.policy.bound();
    let roots = [&bound.workdir, &bound.home].into_iter().chain(more).map(String::as_str);
    let roots = roots.chain(SYSTEM_FOLDERS).filter_map(|root| Path::new(root).canonicalize().ok());
    let search = Search {
        dry_run,
        user,
        kinds: endings(KINDS.iter().map(|(_, names)| *names)),
        harmless: endings([HARMLESS]),
        skipped: endings([SKIPPED]),
    };
    let (mut found, mut done) = (Found::default(), Vec::new());
    for root in roots {
        if !done.contains(&root) && user.may(ENTER, &root) {
            search.walk(&root, &done, &mut found);
            found.roots.push(root.to_string_lossy().into_owned());
            done.push(root);
        }
    }
    found
}

fn endings<'a>(patterns: impl IntoIterator<Item = &'a str>) -> GlobSet {
    let mut set = GlobSetBuilder::new();
    for pattern in patterns {
        let glob = format!("**/{pattern}");
        let glob = GlobBuilder::new(&glob).literal_separator(true).case_insensitive(true).build();
        set.add(glob.expect("the tests use every list of names"));
    }
    set.build().expect("the tests use every list of names")
}

struct Search<'a> {
    dry_run: &'a DryRun<'a>,
    user: &'a Identity,
    kinds: GlobSet,
    harmless: GlobSet,
    skipped: GlobSet,
}

impl Search<'_> {
    fn walk(&self, root: &Path, done: &[PathBuf], found: &mut Found) {
        let is_worth_entering = |folder: &DirEntry| {
            let path = folder.path();
            // These are not the host's inside a session.
            !["/proc", "/sys", "/dev", "/run"].iter().any(|own| path == Path::new(own))
                && !done.iter().any(|searched| searched == path)
                && (folder.depth() == 0 || !self.skipped.is_match(path))
                && path.metadata().is_ok_and(|folder| self.user.has(ENTER, &folder))
        };
        let entries = WalkDir::new(root).sort_by_file_name().into_iter();
        let mut entries =
            entries.filter_entry(|entry| !entry.file_type().is_dir() || is_worth_entering(entry));
        let mut unlisted = 0;
        for entry in entries.by_ref().take(MAX_ENTRIES) {
            match entry {
                Ok(entry) => found.secrets.extend(self.secret(&entry)),
                Err(_) => unlisted += 1,
            }
        }
        let root = root.display();
        if entries.next().is_some() {
            found.gaps.push(format!("the search of {root} stopped after {MAX_ENTRIES} files"));
        }
        if unlisted > 0 {
            found
                .gaps
                .push(format!("{} in {root} could not be listed", counted(unlisted, "folder")));
        }
    }

    fn secret(&self, entry: &DirEntry) -> Option<Secret> {
        let path = entry.path();
        if !self.kinds.is_match(path) || self.harmless.is_match(path) {
            return None;
        }
        let real = path.canonicalize().ok().filter(|real| real.is_file())?;
        let real_bytes = real.as_os_str().as_bytes();
        let is_readable = !self.dry_run.read(real_bytes).stops
            && self.user.may(READ, &real)
            && super::sockets::is_visible(self.dry_run.policy.bound(), &real);
        is_readable.then(|| Secret {
            path: from_bytes(path.as_os_str().as_bytes()).into_owned(),
            kind: KINDS[self.kinds.matches(path)[0]].0,
        })
    }
}
