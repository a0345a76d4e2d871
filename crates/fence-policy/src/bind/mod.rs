//! Giving a policy's variables their values and resolving its links.

mod redact;
mod scratch;

use super::bound::{Bound, BoundRule, Excuse};
use super::builtin;
use super::language::{Policy, Rule, Secret};
use super::pattern::{
    Anchors, CommandPattern, Glob, HttpPattern, PathPattern, PeerPattern, Program, WrittenCommand,
    WrittenExcuse, WrittenPath, WrittenPeer, WrittenProgram, XDG_FOLDERS, escape, gated_hosts,
};
use super::requests::{BoundSecret, USUAL_HEADERS};
use super::symlinks::{NoSymlinks, Symlinks, resolve};
use anyhow::{Context as _, Result, anyhow, ensure};
use fence_model::Mode;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::RefCell;
use std::collections::BTreeMap;

const PROGRAM_FOLDERS: [&str; 5] = ["/usr/local/bin", "/usr/bin", "/usr/sbin", "/bin", "/sbin"];
/// Each of these is many programs, so a name that links to it does not stand for it.
const MULTI_CALL: [&str; 3] = ["busybox", "toybox", "coreutils"];

/// What a policy needs to know of its session.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Context {
    pub workdir: String,
    pub home: String,
    pub mode: Mode,
    /// What `$GITDIR` stands for.
    pub git_dirs: Vec<String>,
    /// fence's own files, which the session can neither read nor connect to.
    pub hidden: Vec<String>,
    /// Files that the session cannot write, such as its policy.
    pub read_only: Vec<String>,
    pub attached: bool,
    /// Those of [`path_variables`].
    pub variables: BTreeMap<String, String>,
}

fn has_draft(bound: &Bound, path: &str) -> bool {
    let path = path.as_bytes();
    let mut denying = bound.denies.iter().filter(|rule| rule.names_write(path));
    let is_shipped = |rule: &BoundRule| {
        *rule.id == *builtin::GIT_HOOKS && rule.stops(bound.mode) && !rule.names_read(path)
    };
    denying.next().is_some_and(is_shipped)
        && denying.next().is_none()
        && bound.kept().any(|entry| entry.matches(path))
}

/// Of a session's variables, those that its rules depend on.
pub fn path_variables<'a>(
    all: impl IntoIterator<Item = (&'a String, &'a String)>,
) -> BTreeMap<String, String> {
    let matters = |name: &str| name == "PATH" || XDG_FOLDERS.iter().any(|(it, _)| *it == name);
    let own = all.into_iter().filter(|(name, _)| matters(name));
    own.map(|(name, value)| (name.clone(), value.clone())).collect()
}

impl Policy {
    pub fn bind(&self, context: &Context, links: &impl Symlinks) -> Result<Bound> {
        let links = Settled { links, seen: RefCell::default() };
        let absolute = |what: &str, path: &str| {
            ensure!(path.starts_with('/'), "the {what} `{path}` is not an absolute path");
            links.resolve(path, true)
        };
        let workdir = absolute("work folder", &context.workdir)?;
        let home = absolute("home", &context.home)?;
        let anchors = Anchors::new(&home, &workdir, context);
        let folders = PROGRAM_FOLDERS.iter().map(|folder| links.resolve(folder, true));
        let program_folders = distinct(folders.collect::<Result<_>>()?);
        let binder = Binder { links, anchors, program_folders };

        let escaped = |paths: &[String]| paths.iter().map(|path| escape(path)).collect();
        let built_in =
            builtin::rules(escaped(&context.hidden), escaped(&context.read_only), context.attached);
        let (mut denies, mut fallbacks) = (Vec::new(), Vec::new());
        for rule in built_in.iter().chain(&self.denies) {
            let bound = binder.rule(rule).with_context(|| format!("in the rule `{}`", rule.id))?;
            if rule.unless_allowed { &mut fallbacks } else { &mut denies }.push(bound);
        }
        fallbacks.sort_by_key(|rule| rule.action);

        let connect = binder.peers(&self.allow.connect, Spelling::Target)?;
        let http = requests(&self.allow.http)?;
        let listed_hosts = distinct(http.iter().map(|it| it.host.clone()).collect());
        let mut bound = Bound {
            mode: context.mode,
            private: builtin::private_folders(&workdir, &home),
            read: binder.paths(&self.allow.read, Spelling::Target)?,
            quiet_retries: self.quiet_retries,
            sudo: self.sudo && !context.attached,
            exec: binder.commands(&self.allow.exec, Spelling::Target)?,
            listen: binder.peers(&self.allow.listen, Spelling::Target)?.network,
            connect: [connect.network, listed_hosts.clone()].concat(),
            secrets: self.secrets.iter().map(secret).collect::<Result<_>>()?,
            listed_hosts,
            http,
            unix: connect.paths,
            any_unix: connect.any_unix,
            any_abstract: connect.any_unix || !connect.abstract_names.is_empty(),
            abstract_names: connect.abstract_names,
            connect_self: connect.own,
            denies,
            fallbacks,
            workdir: workdir.clone(),
            home: home.clone(),
            ..Bound::default()
        };
        binder.add_writes(self, context, &mut bound)?;
        if context.attached {
            ensure!(
                !self.has_request_rules() && self.secrets.is_empty(),
                "the policy has `http` entries or a secret, which need a session that fence starts: \
                 an attached one has its variables already, and trusts no gateway"
            );
            // Such a rule would hold nothing.
            let only_redacts = |it: &Rule| {
                [&it.read, &it.write, &it.exec, &it.connect, &it.listen, &it.syscall]
                    .iter()
                    .all(|list| list.is_empty())
            };
            bound
                .denies
                .retain(|rule| !self.denies.iter().any(|it| it.id == *rule.id && only_redacts(it)));
        } else {
            binder.add_redactions(self, &mut bound)?;
            let settings = context.git_dirs.iter().map(|folder| format!("{folder}/config"));
            bound.git_settings = settings.filter(|path| has_draft(&bound, path)).collect();
        }
        bound.denies.sort_by_key(|rule| rule.action);
        Ok(bound)
    }
}

/// The links that mean the same inside a session as outside, each read once.
struct Settled<'a, L> {
    links: &'a L,
    seen: RefCell<FxHashMap<Vec<u8>, Option<Vec<u8>>>>,
}

impl<L: Symlinks> Symlinks for Settled<'_, L> {
    fn read_link(&self, path: &[u8]) -> Option<Vec<u8>> {
        if path.starts_with(b"/proc/") || is_open_path(path) {
            return None;
        }
        if let Some(known) = self.seen.borrow().get(path) {
            return known.clone();
        }
        let target = self.links.read_link(path);
        self.seen.borrow_mut().insert(path.to_vec(), target.clone());
        target
    }
}

impl<L: Symlinks> Settled<'_, L> {
    fn resolve(&self, path: &str, follow_last: bool) -> Result<String> {
        String::from_utf8(resolve(self, path.as_bytes(), follow_last))
            .map_err(|_| anyhow!("`{path}` leads through a link to a name that is not UTF-8"))
    }
}

fn is_open_path(path: &[u8]) -> bool {
    builtin::OPEN_PATHS.iter().any(|open| open.as_bytes() == path)
}

/// Which names a pattern that is written through a link stands for.
#[derive(Clone, Copy, PartialEq)]
enum Spelling {
    Target,
    /// The link too, so that it cannot be replaced.
    All,
}

#[derive(Default)]
struct Peers {
    network: Vec<PeerPattern>,
    paths: Vec<PathPattern>,
    abstract_names: Vec<Glob>,
    any_unix: bool,
    own: bool,
}

struct Binder<'a, L> {
    links: Settled<'a, L>,
    anchors: Anchors<'a>,
    program_folders: Vec<String>,
}

impl<L: Symlinks> Binder<'_, L> {
    fn rule(&self, rule: &Rule) -> Result<BoundRule> {
        // An exception applies to each of the rule's lists in whose syntax it is written.
        let except = |lists: &[&Vec<String>], fits: fn(&str) -> bool| -> Vec<String> {
            let applies = lists.iter().any(|list| !list.is_empty());
            rule.except.iter().filter(|entry| applies && fits(entry)).cloned().collect()
        };
        let paths = except(&[&rule.read, &rule.write], |e| WrittenPath::parse(e).is_ok());
        let commands = except(&[&rule.exec], |e| WrittenCommand::parse(e).is_ok());
        let peers = except(&[&rule.connect, &rule.listen], |e| WrittenPeer::parse(e).is_ok());
        let (connect, peers) = (self.denied_peers(&rule.connect)?, self.denied_peers(&peers)?);
        Ok(BoundRule {
            id: rule.id.as_str().into(),
            action: rule.action,
            always: rule.always,
            quiet_probes: rule.quiet_probes,
            reason: rule.reason.clone(),
            read: self.paths(&rule.read, Spelling::All)?,
            write: self.paths(&rule.write, Spelling::All)?,
            exec: self.commands(&rule.exec, Spelling::All)?,
            connect: connect.network,
            listen: self.peers(&rule.listen, Spelling::All)?.network,
            unix: connect.paths,
            abstract_names: connect.abstract_names,
            http: requests(&rule.http)?,
            except_http: requests(&except(&[&rule.http], |e| HttpPattern::parse(e).is_ok()))?,
            syscalls: rule.syscall.clone(),
            except_paths: self.paths(&paths, Spelling::All)?,
            except_exec: self.commands(&commands, Spelling::All)?,
            except_peers: peers.network,
            except_unix: peers.paths,
            except_abstract: peers.abstract_names,
            quiet_for: rule.quiet_for.iter().map(|e| self.excuse(e)).collect::<Result<_>>()?,
        })
    }

    fn paths(&self, entries: &[String], spelling: Spelling) -> Result<Vec<PathPattern>> {
        let mut patterns = Vec::new();
        for entry in entries {
            patterns.extend(self.path(&WrittenPath::parse(entry)?, spelling)?);
        }
        Ok(distinct(patterns))
    }

    fn path(&self, written: &WrittenPath, spelling: Spelling) -> Result<Vec<PathPattern>> {
        let mut patterns = Vec::new();
        for pattern in written.expand(&self.anchors) {
            let target = self.links.resolve(pattern.prefix(), true)?;
            if let Some(below) = target.strip_prefix("/proc/self/") {
                // The kernel names these files by the process's number.
                let rest = pattern.rest().unwrap_or_default();
                for folder in ["/proc/[0-9]*", "/proc/[0-9]*/task/*"] {
                    let numbered =
                        WrittenPath::parse(&format!("{folder}/{}/{rest}", escape(below)));
                    patterns.extend(numbered?.expand(&self.anchors));
                }
            }
            if target == pattern.prefix() {
                patterns.push(pattern);
                continue;
            }
            let mut spellings = Vec::new();
            if spelling == Spelling::All {
                if !pattern.prefix().split('/').any(|name| name == "..") {
                    spellings.push(String::from_utf8(resolve(&NoSymlinks, pattern.stem(), false))?);
                }
                spellings.push(self.links.resolve(pattern.prefix(), false)?);
            }
            // A history file is often a link to /dev/null, which must not be denied with it.
            if !is_open_path(target.as_bytes()) {
                spellings.push(target);
            }
            patterns.extend(distinct(spellings).into_iter().map(|path| pattern.with_prefix(path)));
        }
        Ok(patterns)
    }

    fn commands(&self, entries: &[String], spelling: Spelling) -> Result<Vec<CommandPattern>> {
        let command = |entry: &String| {
            let written = WrittenCommand::parse(entry)?;
            let programs = self.programs(&written.programs, spelling)?;
            Ok(CommandPattern { programs, words: written.words(&self.anchors)? })
        };
        entries.iter().map(command).collect()
    }

    fn programs(&self, written: &[WrittenProgram], spelling: Spelling) -> Result<Vec<Program>> {
        let mut programs = Vec::new();
        for program in written {
            let paths = match program {
                WrittenProgram::Path(path) => self.path(path, spelling)?,
                WrittenProgram::Name(name) => {
                    programs.push(Program::Name(name.clone()));
                    name.literal().map(|name| self.installed_as(&name)).unwrap_or_default()
                }
            };
            programs.extend(paths.into_iter().map(Program::Path));
        }
        Ok(programs)
    }

    /// The files of another name that `name` is a link to, as `sh` is to `dash`.
    fn installed_as(&self, name: &str) -> Vec<PathPattern> {
        let target = |folder: &String| {
            let target = self.links.resolve(&format!("{folder}/{name}"), true).ok()?;
            let (_, file) = target.rsplit_once('/')?;
            // Debian has /usr/bin/X11 as a link to its own folder.
            let is_program = !self.program_folders.contains(&target) && !file.is_empty();
            (is_program && file != name && !MULTI_CALL.contains(&file))
                .then(|| PathPattern::literal(&target))
        };
        self.program_folders.iter().filter_map(target).collect()
    }

    fn excuse(&self, entry: &str) -> Result<Excuse> {
        let written = WrittenExcuse::parse(entry)?;
        let mut paths = Vec::new();
        for path in &written.paths {
            paths.extend(self.path(path, Spelling::All)?);
        }
        // Paths that all expand to nothing must not turn into "for any path".
        let programs = match paths.is_empty() && !written.paths.is_empty() {
            true => Vec::new(),
            false => self.programs(&written.programs, Spelling::Target)?,
        };
        Ok(Excuse { programs, paths })
    }

    fn peers(&self, entries: &[String], spelling: Spelling) -> Result<Peers> {
        let mut peers = Peers::default();
        for entry in entries {
            match WrittenPeer::parse(entry)? {
                WrittenPeer::Own => peers.own = true,
                WrittenPeer::AnyUnix => peers.any_unix = true,
                WrittenPeer::Network(patterns) => peers.network.extend(patterns),
                WrittenPeer::UnixPath(path) => peers.paths.extend(self.path(&path, spelling)?),
                WrittenPeer::Abstract(name) => peers.abstract_names.push(name),
            }
        }
        Ok(peers)
    }

    fn denied_peers(&self, entries: &[String]) -> Result<Peers> {
        let mut peers = self.peers(entries, Spelling::All)?;
        if peers.any_unix {
            peers.paths.push(PathPattern::literal("/"));
            peers.abstract_names.push(Glob::text("@*")?);
        }
        Ok(peers)
    }
}

fn requests(entries: &[String]) -> Result<Vec<HttpPattern>> {
    Ok(entries.iter().map(|it| HttpPattern::parse(it)).collect::<Result<Vec<_>>>()?.concat())
}

fn secret(Secret { env, hosts, headers, allow_others }: &Secret) -> Result<BoundSecret> {
    let hosts = hosts.iter().map(|it| gated_hosts(it, 443)).collect::<Result<Vec<_>>>()?.concat();
    let headers = match headers.is_empty() {
        true => USUAL_HEADERS.map(String::from).into(),
        false => headers.iter().map(|it| it.to_ascii_lowercase()).collect(),
    };
    Ok(BoundSecret { env: env.clone(), hosts, headers, allow_others: *allow_others })
}

fn distinct<T: Eq + std::hash::Hash>(mut items: Vec<T>) -> Vec<T> {
    let mut seen = FxHashSet::default();
    let is_first: Vec<bool> = items.iter().map(|item| seen.insert(item)).collect();
    let mut is_first = is_first.into_iter();
    items.retain(|_| is_first.next() == Some(true));
    items
}
