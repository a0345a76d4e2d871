//! `fence-daemon sidecar`: gives an attached session a resolver in one of its network namespaces,
//! and a container its masks. It says how that went, and leaves; the resolver stays.

use crate::confine::container::{self, Laid};
use crate::host_handles::open_folder;
use crate::name_server::NameServer;
use crate::process::Signals;
use crate::{log_file, privileges, process};
use anyhow::{Context, Result, ensure};
use fence_model::Time;
use fence_policy::Bound;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::process::Signal;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

/// Has a resolver open the names of `/etc/hosts` that a grant has allowed. An older one ignores it.
pub const NEW_GRANT: Signal = Signal::URG;
const MAX_SETTINGS_BYTES: u64 = 1 << 20;
/// Docker's name server for a container's own network, which knows the other containers.
const EMBEDDED_DNS: &str = "127.0.0.11";

/// A process, and the inodes of its namespaces, by which a reused pid is told.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub pid: u32,
    pub network: u64,
    pub mounts: u64,
}

impl Target {
    pub fn of(pid: u32) -> io::Result<Self> {
        let inode = |kind| std::fs::metadata(format!("/proc/{pid}/ns/{kind}")).map(|it| it.ino());
        Ok(Self { pid, network: inode("net")?, mounts: inode("mnt")? })
    }

    pub(crate) fn namespace(&self, kind: &str, inode: u64) -> Result<File> {
        let namespace = File::open(format!("/proc/{}/ns/{kind}", self.pid))?;
        ensure!(namespace.metadata()?.ino() == inode, "the process has left its namespace");
        Ok(namespace)
    }

    pub(crate) fn root(&self) -> Result<OwnedFd> {
        open_folder(format!("/proc/{}/root", self.pid).as_ref())
    }
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub target: Target,
    pub bound: Bound,
    pub resolver: Option<ResolverJob>,
    pub mounts: Option<MountJob>,
}

#[derive(Serialize, Deserialize)]
pub struct ResolverJob {
    pub key: u64,
    pub cgroup: PathBuf,
    /// The session's.
    pub folder: PathBuf,
    /// In place of the session's name servers.
    pub upstream: Option<SocketAddr>,
    /// A container's settings that changed after this may be the agent's work. `None` if the network
    /// namespace may be.
    pub trusted_until: Option<Time>,
}

#[derive(Serialize, Deserialize)]
pub enum MountJob {
    Lay,
    Lift(Vec<Laid>),
}

/// Each part fails by itself.
#[derive(Default, Serialize, Deserialize)]
pub struct Done {
    pub resolver: Option<Result<Serving, String>>,
    pub laid: Vec<Laid>,
    pub unlaid: Option<String>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Serving {
    pub pid: u32,
    /// 0 if the namespace's loopback is down.
    pub port: u16,
}

/// How a session resolves names without fence.
pub struct NameSettings {
    pub resolv_conf: String,
    pub hosts: String,
    pub upstream: Option<SocketAddr>,
}

pub type OpenResolver = fn(&ResolverJob, &Bound, NameSettings) -> io::Result<Box<dyn NameServer>>;

/// Reads a [`Job`] on stdin, prints a `Result<Done, String>`, both as JSON, and exits.
pub fn main(open: OpenResolver) -> ! {
    let report = work(open).map_err(|error| format!("{error:#}"));
    let printed = writeln!(io::stdout(), "{}", serde_json::json!(report));
    process::exit(i32::from(report.is_err() || printed.is_err()))
}

fn work(open: OpenResolver) -> Result<Done> {
    ensure!(process::has_one_thread()?, "a sidecar must be started before any thread is");
    // SAFETY: there is no other thread, and `main` never returns to whoever opened them.
    unsafe { process::close_all_but(&[]) }?;
    log_file::install();
    let job: Job = serde_json::from_str(&io::read_to_string(io::stdin())?)?;
    let serve = |own| start_resolver(&job, own, open).map_err(|error| format!("{error:#}"));
    let (resolver, mut laid) = (job.resolver.as_ref().map(serve), Vec::new());
    let mounted = match &job.mounts {
        Some(MountJob::Lay) => container::lay(&job.target, &job.bound, &mut laid),
        Some(MountJob::Lift(earlier)) => container::lift(&job.target, earlier),
        None => Ok(()),
    };
    Ok(Done { resolver, laid, unlaid: mounted.err().map(|error| format!("{error:#}")) })
}

fn start_resolver(job: &Job, own: &ResolverJob, open: OpenResolver) -> Result<Serving> {
    let (settings, asks_host) = name_settings(&job.target, own)?;
    let host = File::open("/proc/self/ns/net")?;
    let join = |namespace: &File| {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
            .context("cannot enter the network namespace")
    };
    join(&job.target.namespace("net", job.target.network)?)?;
    let server = open(own, &job.bound, settings)?;
    if asks_host {
        join(&host)?;
    }
    let port = server.port();
    if port == 0 {
        return Ok(Serving { pid: 0, port });
    }
    let (cgroup, (mut reader, mut writer)) = (open_folder(&own.cgroup)?, io::pipe()?);
    // SAFETY: it had one thread at the start, and has started none.
    let Some(pid) = (unsafe { process::fork_into(cgroup.as_fd(), 0) })? else {
        // Only this cgroup's messages are listened to.
        server.before_command();
        let news = match become_resolver(&*server, own, &writer) {
            Ok(news) => news,
            Err(error) => process::exit(write!(writer, "{error:#}").map_or(2, |()| 1)),
        };
        drop((writer.write_all(b"+"), writer));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while process::poll_until(&mut [PollFd::new(&news.0, PollFlags::IN)], None).is_ok()
                {
                    news.take().inspect(|_| server.before_command());
                }
            });
            if let Err(error) = server.serve() {
                log::warn!("the resolver cannot answer lookups: {error}");
            }
            process::exit(1)
        })
    };
    drop(writer);
    let mut answer = String::new();
    reader.read_to_string(&mut answer)?;
    ensure!(answer == "+", "the resolver cannot give up its privileges: {answer}");
    Ok(Serving { pid: pid.as_raw_pid() as u32, port })
}

fn become_resolver(
    server: &dyn NameServer,
    own: &ResolverJob,
    report: &io::PipeWriter,
) -> Result<Signals> {
    rustix::process::setsid()?;
    rustix::thread::set_name(c"fence-resolver")?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    let log = File::options().create(true).append(true).open(own.folder.join(log_file::NAME));
    rustix::stdio::dup2_stderr(log.unwrap_or(null))?;
    // SAFETY: the child uses nothing else of its parent's, and exits without dropping it.
    unsafe { process::close_all_but(&[server.descriptors(), vec![report.as_fd()]].concat()) }?;
    process::block_only(&[NEW_GRANT.as_raw()])?;
    let news = Signals::new(&[NEW_GRANT.as_raw()])?;
    privileges::forbid_gaining()?;
    privileges::restrict_resolver().map(|()| news)
}

/// An agent that could choose its name server, or a line of `hosts`, could have any address opened.
/// So a container's file counts only if it is older than the agent, and the host's servers are asked
/// from the host's network, which the flag stands for.
fn name_settings(target: &Target, own: &ResolverJob) -> Result<(NameSettings, bool)> {
    let (root, host) = (target.root()?, Target::of(std::process::id())?);
    let until = own.trusted_until.filter(|_| target.mounts != host.mounts);
    let theirs = |path| settled(&root, path, until?);
    let or_the_hosts = |theirs: Option<String>, path: &str| match (theirs, std::fs::read(path)) {
        (Some(text), _) => Ok(text),
        (_, Err(error)) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        (_, read) => anyhow::Ok(String::from_utf8_lossy(&read.context(path.to_owned())?).into()),
    };
    let resolv_conf = theirs("/etc/resolv.conf");
    let is_embedded = |line: &str| line.split_whitespace().eq(["nameserver", EMBEDDED_DNS]);
    let has_embedded = target.network != host.network
        && resolv_conf.iter().flat_map(|it| it.lines()).any(is_embedded);
    let upstream = own.upstream.filter(|_| !has_embedded);
    let asks_host = upstream.is_some() || resolv_conf.is_none();
    // The resolver answers for the session's own name.
    let uts = File::open(format!("/proc/{}/ns/uts", target.pid))?;
    move_into_link_name_space(uts.as_fd(), Some(LinkNameSpaceType::HostNameAndNISDomainName))?;
    let hosts = or_the_hosts(theirs("/etc/hosts"), "/etc/hosts")?;
    let resolv_conf = or_the_hosts(resolv_conf, "/etc/resolv.conf")?;
    Ok((NameSettings { hosts, upstream, resolv_conf }, asks_host))
}

/// A plain file's text, if it has not changed since `until`.
fn settled(root: &OwnedFd, path: &str, until: Time) -> Option<String> {
    let within = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    let handle = rustix::fs::openat2(root, path, OFlags::PATH, Mode::empty(), within).ok()?;
    let is_settled = |file: &File| {
        let changed = |it: &std::fs::Metadata| it.ctime() * 1_000_000_000 + it.ctime_nsec();
        file.metadata().is_ok_and(|it| it.is_file() && changed(&it) < until.0)
    };
    let handle = Some(File::from(handle)).filter(is_settled)?;
    let file =
        File::open(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&handle))).ok()?;
    let mut text = Vec::new();
    (&file).take(MAX_SETTINGS_BYTES).read_to_end(&mut text).ok()?;
    is_settled(&file).then(|| String::from_utf8_lossy(&text).into())
}
