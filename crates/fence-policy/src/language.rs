//! A policy as it is written, after `extends` and `drop` have been applied.

use super::pattern::{
    Glob, HttpPattern, WrittenCommand, WrittenExcuse, WrittenPath, WrittenPeer, gated_hosts,
};
use anyhow::{Context, Result, bail, ensure};
use fence_model::{Kind, Mode};
use serde::{Deserialize, Serialize};

const MAX_ENTRY_BYTES: usize = 16 * 1024;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    pub mode: Mode,
    pub limits: Limits,
    /// `temp` under `[limits]`: the bytes that a session's temp folders may hold together.
    pub temp_limit: Option<u64>,
    /// `scratch` under `[limits]`: likewise for its scratch trees.
    pub scratch_limit: Option<u64>,
    /// The session's user may become root, and root has a container's capabilities.
    pub sudo: bool,
    /// A refused read that a process repeats at once is one violation.
    pub quiet_retries: bool,
    /// The session's `/etc/passwd` shows only system accounts and its own user.
    pub hide_accounts: bool,
    pub allow: Allow,
    pub denies: Vec<Rule>,
    pub secrets: Vec<Secret>,
}

/// One `[[secret]]` table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Secret {
    pub env: String,
    pub hosts: Vec<String>,
    /// With none, the usual ones.
    pub headers: Vec<String>,
    /// A request to these hosts may carry another credential.
    pub allow_others: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    /// In bytes.
    pub memory: Option<u64>,
    pub pids: Option<u64>,
    pub cpus: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Allow {
    pub read: Vec<String>,
    pub write: Vec<String>,
    pub scratch: Vec<String>,
    pub exec: Vec<String>,
    pub connect: Vec<String>,
    pub listen: Vec<String>,
    pub http: Vec<String>,
    pub env: Vec<String>,
}

/// One `[[deny]]` table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    pub id: String,
    pub reason: Option<String>,
    pub action: Action,
    pub always: bool,
    /// It applies only to acts that no allow entry covers, in place of a `default-*` rule.
    pub unless_allowed: bool,
    /// A tool's own look for a file that is absent is no violation.
    pub quiet_probes: bool,
    pub read: Vec<String>,
    pub write: Vec<String>,
    pub exec: Vec<String>,
    pub connect: Vec<String>,
    pub listen: Vec<String>,
    pub http: Vec<String>,
    pub syscall: Vec<String>,
    pub except: Vec<String>,
    pub quiet_for: Vec<String>,
    /// Settings files, which a session sees without their secrets.
    pub redact: Vec<String>,
}

/// What a deny rule does. Of several rules that match, the least in this order is reported.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Kill,
    #[default]
    Block,
    Flag,
    Quiet,
}

impl Action {
    pub const ALL: [Self; 4] = [Self::Block, Self::Kill, Self::Flag, Self::Quiet];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Kill => "kill",
            Self::Block => "block",
            Self::Flag => "flag",
            Self::Quiet => "quiet",
        }
    }
}

impl Policy {
    /// Adds one entry to an allow list.
    pub fn allow(&mut self, kind: Kind, entry: &str) -> Result<()> {
        let (list, syntax) = match kind {
            Kind::Read => (&mut self.allow.read, Syntax::Path),
            Kind::Write => (&mut self.allow.write, Syntax::Path),
            Kind::Exec => (&mut self.allow.exec, Syntax::Command),
            Kind::Connect => (&mut self.allow.connect, Syntax::Peer),
            Kind::Listen => (&mut self.allow.listen, Syntax::Address),
            Kind::Http => (&mut self.allow.http, Syntax::Request),
            _ => bail!("a policy has no allow list for `{kind}`"),
        };
        syntax.check(entry).with_context(|| format!("cannot allow {kind} `{entry}`"))?;
        if !list.iter().any(|listed| listed == entry) {
            list.push(entry.to_owned());
        }
        Ok(())
    }

    /// Takes `NAME@HOST:PORT`: binds that variable to the host, and allows the host.
    pub fn add_secret(&mut self, text: &str) -> Result<()> {
        let read = || {
            let (env, host) = text.split_once('@').context("write NAME@HOST or NAME@HOST:PORT")?;
            Syntax::Name.check(env)?;
            anyhow::Ok((env, host, gated_hosts(host, 443)?))
        };
        // The text may be a key that was given in place of its name.
        let (env, host, peers) = read().context("cannot bind the secret")?;
        peers.iter().try_for_each(|peer| self.allow(Kind::Connect, &peer.to_string()))?;
        let is_bound = |it: &Secret| {
            let mut hosts = it.hosts.iter().filter_map(|host| gated_hosts(host, 443).ok());
            it.env == env && hosts.any(|bound| bound == peers)
        };
        if !self.secrets.iter().any(is_bound) {
            self.secrets.push(Secret {
                env: env.into(),
                hosts: vec![host.into()],
                ..Secret::default()
            });
        }
        Ok(())
    }

    /// Whether only a gateway can hold some of its rules.
    pub fn has_request_rules(&self) -> bool {
        !self.allow.http.is_empty() || self.denies.iter().any(|rule| !rule.http.is_empty())
    }

    /// Whether `allow.env` names this variable.
    pub fn passes_env(&self, name: &str) -> bool {
        let names = |entry: &String| Glob::text(entry).is_ok_and(|g| g.matches(name.as_bytes()));
        self.allow.env.iter().any(names)
    }
}

impl Allow {
    /// Each list with its key and the syntax of its entries.
    pub(super) fn lists(&mut self) -> [(&'static str, Syntax, &mut Vec<String>); 8] {
        [
            ("read", Syntax::Path, &mut self.read),
            ("write", Syntax::Path, &mut self.write),
            ("scratch", Syntax::Path, &mut self.scratch),
            ("exec", Syntax::Command, &mut self.exec),
            ("connect", Syntax::Peer, &mut self.connect),
            ("listen", Syntax::Address, &mut self.listen),
            ("http", Syntax::Request, &mut self.http),
            ("env", Syntax::Variable, &mut self.env),
        ]
    }
}

impl Rule {
    /// It refuses what it names even if an allow entry covers that.
    pub(super) fn is_refusal(&self) -> bool {
        self.action != Action::Flag && !self.unless_allowed
    }

    /// Each list with its key and the syntax of its entries.
    pub(super) fn lists(&mut self) -> [(&'static str, Syntax, &mut Vec<String>); 10] {
        [
            ("read", Syntax::Path, &mut self.read),
            ("write", Syntax::Path, &mut self.write),
            ("exec", Syntax::Command, &mut self.exec),
            ("connect", Syntax::DeniedPeer, &mut self.connect),
            ("listen", Syntax::Address, &mut self.listen),
            ("http", Syntax::Request, &mut self.http),
            ("syscall", Syntax::Syscall, &mut self.syscall),
            ("except", Syntax::Text, &mut self.except),
            ("quiet_for", Syntax::Excuse, &mut self.quiet_for),
            ("redact", Syntax::File, &mut self.redact),
        ]
    }

    /// An exception is written like the entries of any list that the rule has.
    pub(super) fn check_exception(&self, entry: &str) -> Result<()> {
        let mut problem = None;
        for (list, syntax) in [
            (&self.read, Syntax::Path),
            (&self.write, Syntax::Path),
            (&self.connect, Syntax::DeniedPeer),
            (&self.listen, Syntax::Address),
            (&self.http, Syntax::Request),
            (&self.exec, Syntax::Command),
        ] {
            match syntax.check(entry) {
                _ if list.is_empty() => {}
                Ok(()) if syntax == Syntax::DeniedPeer => return self.check_excepted_name(entry),
                Ok(()) => return Ok(()),
                Err(error) => problem = problem.or(Some(error)),
            }
        }
        Err(problem.context("a rule on syscalls alone can have no exception")?)
    }

    fn check_excepted_name(&self, entry: &str) -> Result<()> {
        let is_name = |entry: &str| WrittenPeer::parse(entry).is_ok_and(|peer| peer.has_name());
        ensure!(
            !is_name(entry) || self.connect.iter().any(|denied| is_name(denied)),
            "a denied address stays closed under any name: except an address, or allow only the name"
        );
        Ok(())
    }
}

/// How the entries of a list are written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Syntax {
    Text,
    Path,
    File,
    Command,
    Excuse,
    Peer,
    DeniedPeer,
    Address,
    Syscall,
    Variable,
    Request,
    /// Those of a secret.
    Name,
    Host,
    Header,
}

impl Syntax {
    pub(super) fn check(self, entry: &str) -> Result<()> {
        ensure!(!entry.is_empty(), "it is empty");
        ensure!(entry.len() <= MAX_ENTRY_BYTES, "it is longer than {MAX_ENTRY_BYTES} bytes");
        ensure!(!entry.contains('\0'), "it holds a zero byte");
        match self {
            Self::Text => {}
            Self::Path => drop(WrittenPath::parse(entry)?),
            Self::File => {
                ensure!(WrittenPath::parse(entry)?.is_literal(), "name one file, with no wildcard")
            }
            Self::Command => drop(WrittenCommand::parse(entry)?),
            Self::Excuse => drop(WrittenExcuse::parse(entry)?),
            Self::Peer => drop(WrittenPeer::parse(entry)?),
            Self::DeniedPeer => ensure!(
                !matches!(WrittenPeer::parse(entry)?, WrittenPeer::Own),
                "`self` can only be allowed; a deny rule names addresses, hosts or sockets"
            ),
            Self::Address => {
                let peer = WrittenPeer::parse(entry)?;
                ensure!(
                    matches!(peer, WrittenPeer::Network(_)) && !peer.has_name(),
                    "`listen` takes an IP address, a range or `*`, with or without a port"
                );
            }
            Self::Request => drop(HttpPattern::parse(entry)?),
            Self::Name => ensure!(
                entry.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_'),
                "give one variable's name, in letters, digits and `_`"
            ),
            Self::Host => drop(gated_hosts(entry, 443)?),
            Self::Header => {
                const THE_PROTOCOLS: [&str; 5] =
                    ["host", "content-length", "transfer-encoding", "connection", "upgrade"];
                let is_name =
                    entry.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it));
                ensure!(is_name, "give a header's name, such as `x-api-key`");
                ensure!(
                    !THE_PROTOCOLS.contains(&&*entry.to_ascii_lowercase()),
                    "it holds no credential"
                );
            }
            Self::Syscall => check_syscall(entry)?,
            Self::Variable => {
                ensure!(
                    !entry.contains('='),
                    "give only the variable's name; `--env` sets a value"
                );
                Glob::text(entry)?;
            }
        }
        Ok(())
    }
}

pub fn check_syscall(name: &str) -> Result<()> {
    use ::syscalls::{aarch64, x86_64};
    if name.parse::<x86_64::Sysno>().is_ok() || name.parse::<aarch64::Sysno>().is_ok() {
        return Ok(());
    }
    let known = x86_64::Sysno::iter().map(|call| call.name());
    bail!("there is no such syscall{}", suggestion(name, known))
}

/// `; did you mean ...?` with the nearest of `valid`, or nothing if there is none.
pub fn suggestion<'a>(wrong: &str, valid: impl IntoIterator<Item = &'a str>) -> String {
    let wrong: String = wrong.chars().take(64).flat_map(char::to_lowercase).collect();
    let similarity = |word: &&str| {
        let similarity = strsim::jaro_winkler(&wrong, word)
            + strsim::normalized_damerau_levenshtein(&wrong, word);
        (similarity * 1000.0) as u32
    };
    let nearest = valid.into_iter().max_by_key(similarity);
    nearest.map(|word| format!("; did you mean `{word}`?")).unwrap_or_default()
}
