//! Judging an act that nobody has tried, as a session on this machine would see it.

mod question;

pub(crate) use question::{Answer, Question};

use fence_model::Verdict;
use fence_policy::host::HostSymlinks;
use fence_policy::judge::{Act, Attempt, Change, Judgement, PeerKind, judge};
use fence_policy::{Compiled, Symlinks, resolve};
use std::ffi::OsStr;
use std::io::Read;
use std::net::{Ipv6Addr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;

/// Stands for the address of a name that is not looked up. Its range is for discarded traffic.
const UNKNOWN_ADDRESS: Ipv6Addr = Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, 0);
/// The kernel's limits on a `#!` line and on scripts whose interpreter is a script.
const MAX_SHEBANG_BYTES: u64 = 256;
const MAX_INTERPRETERS: usize = 5;

pub struct DryRun<'a> {
    pub policy: &'a Compiled,
    /// The resolved program that would try it, which `quiet_for` may excuse.
    pub exe: &'a [u8],
}

/// One program that a command starts.
pub struct Start {
    /// The file that runs: for a script, its interpreter.
    pub program: Vec<u8>,
    invoked: Vec<u8>,
    argv: Vec<Vec<u8>>,
}

impl Symlinks for DryRun<'_> {
    fn read_link(&self, path: &[u8]) -> Option<Vec<u8>> {
        match path {
            b"/proc/self/root" => Some(b"/".into()),
            b"/proc/self/cwd" => Some(self.policy.bound().workdir.clone().into()),
            // These would lead to this process's own files, not the session's.
            b"/proc/self" | b"/dev/fd" | b"/dev/stdin" | b"/dev/stdout" | b"/dev/stderr" => None,
            _ if path.starts_with(b"/proc/self/") => None,
            _ => HostSymlinks.read_link(path),
        }
    }
}

impl DryRun<'_> {
    /// The file that `written` names from the work folder. It may start with `~` or `$WORKDIR`.
    pub fn resolve(&self, written: &[u8]) -> Vec<u8> {
        resolve(self, &self.absolute(written), true)
    }

    fn absolute(&self, written: &[u8]) -> Vec<u8> {
        match self.expand(written) {
            path if path.starts_with(b"/") => path,
            path => [self.policy.bound().workdir.as_bytes(), b"/", &path].concat(),
        }
    }

    fn expand(&self, written: &[u8]) -> Vec<u8> {
        let (first, rest) =
            written.split_at(memchr::memchr(b'/', written).unwrap_or(written.len()));
        let first = match first {
            b"~" | b"$HOME" => self.policy.bound().home.as_bytes(),
            b"$WORKDIR" => self.policy.bound().workdir.as_bytes(),
            other => other,
        };
        [first, rest].concat()
    }

    pub fn judge(&self, act: Act) -> Judgement {
        // A session would read a settings file's copy.
        let enforced = matches!(act, Act::Read { .. });
        judge(self.policy, &Attempt { act, errno: 0, killed: false, enforced, exe: self.exe })
    }

    pub fn read(&self, path: &[u8]) -> Judgement {
        self.judge(Act::Read { path })
    }

    pub fn write(&self, path: &[u8]) -> Judgement {
        self.judge(Act::Write { path, from: None, change: Change::Open })
    }

    /// For a peer that is not the session's own.
    pub fn connect(&self, peer: SocketAddr, host: Option<&str>) -> Judgement {
        self.judge(Act::Connect { peer, host, standing: PeerKind::Stranger, sent: true })
    }

    pub fn connect_unix(&self, name: &[u8]) -> Judgement {
        self.judge(Act::ConnectUnix { name, standing: PeerKind::Stranger })
    }

    /// By the name alone: its addresses are not known without a lookup.
    pub fn connect_host(&self, name: &str, port: Option<u16>) -> Judgement {
        port.map(|port| self.connect((UNKNOWN_ADDRESS, port).into(), Some(name)))
            .filter(|judgement| judgement.verdict != Verdict::Allow)
            .unwrap_or_else(|| self.judge(Act::Lookup { name }))
    }

    pub fn exec(&self, Start { program, invoked, argv }: &Start) -> Judgement {
        self.judge(Act::Exec { program, invoked, argv, finding: None })
    }

    /// The program that a command starts and, after `#!/usr/bin/env`, the one that `env` starts.
    /// `argv` must not be empty. A program that is not installed is taken to be in /usr/bin.
    pub fn starts(&self, argv: &[Vec<u8>]) -> Vec<Start> {
        let mut argv: Vec<_> = argv.iter().map(|argument| self.expand(argument)).collect();
        let mut starts = Vec::new();
        while starts.len() < MAX_INTERPRETERS {
            let mut file = self.search(&argv[0]);
            let (invoked, mut is_script) = (resolve(self, &self.absolute(&file), false), false);
            for _ in 0..MAX_INTERPRETERS {
                let Some(interpreter) = shebang(&self.resolve(&file)) else { break };
                let script = std::mem::replace(&mut file, interpreter[0].clone());
                argv.splice(..1, interpreter.into_iter().chain([script]));
                is_script = true;
            }
            starts.push(Start { program: self.resolve(&file), invoked, argv: argv.clone() });
            if !is_script || !file.ends_with(b"/env") || argv[1].starts_with(b"-") {
                break;
            }
            argv.remove(0);
        }
        starts
    }

    fn search(&self, name: &[u8]) -> Vec<u8> {
        if name.contains(&b'/') {
            return name.to_vec();
        }
        let is_program = |path: &Vec<u8>| {
            let file = std::fs::metadata(OsStr::from_bytes(&self.absolute(path)));
            file.is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
        };
        let folders = std::env::var_os("PATH").unwrap_or_default();
        let folders = folders.as_bytes().split(|&byte| byte == b':').filter(|f| !f.is_empty());
        let found = folders.map(|folder| [folder, b"/", name].concat()).find(is_program);
        found.unwrap_or_else(|| [b"/usr/bin/", name].concat())
    }
}

/// A script's interpreter, and its one argument if it has any.
fn shebang(path: &[u8]) -> Option<Vec<Vec<u8>>> {
    let path = OsStr::from_bytes(path);
    std::fs::metadata(path).ok().filter(|file| file.is_file())?;
    let mut start = Vec::new();
    std::fs::File::open(path).ok()?.take(MAX_SHEBANG_BYTES).read_to_end(&mut start).ok()?;
    let line = start.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?.trim_ascii();
    let words = line.splitn(2, u8::is_ascii_whitespace).map(|word| word.trim_ascii().to_vec());
    (!line.is_empty()).then(|| words.collect())
}
