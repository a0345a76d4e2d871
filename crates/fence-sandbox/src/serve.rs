//! The supervisor's loop: callers, children, the clock, and the end of the session.

use super::amending::Amending;
use super::calls::{Caller, Calls};
use super::confine::{Confinement, made};
use super::host_handles::HostHandles;
use super::name_server::{self, HostSettings, NameServer};
use super::process::{self, Signals};
use super::protocol::{Call, Channel, Declined, KILLED, Reply, Request, TIMED_OUT};
use super::publisher::Publisher;
use super::spec::Spec;
use super::status::{FaultKind, Status};
use super::{rescue, streams};
use anyhow::{Result, bail, ensure};
use fence_model::{End, Reach};
use fence_policy::Step;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, WaitOptions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

/// How long a session made for one command waits for it.
const FIRST_CALL_TIME: Duration = Duration::from_secs(60);
/// A process stuck in the kernel must not keep callers waiting for ever.
const KILL_TIME: Duration = Duration::from_secs(30);
/// After the end the daemon needs the session's root, to resolve the last events. It then kills us.
const LINGER_TIME: Duration = Duration::from_secs(24 * 3600);
/// How long the resolver may take over the last lookups.
const DRAIN_TIME: Duration = Duration::from_secs(3);
/// How long the daemon may take to put a change in the log, once the mounts have it.
const COMMIT_TIME: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS: usize = 1024;
const MAX_DRAINS: usize = 1024;
/// A resolver that has died this often would only die again.
const MAX_RESOLVER_DEATHS: u32 = 16;

pub struct Supervisor {
    spec: Spec,
    host: HostHandles,
    confinement: Confinement,
    amending: Amending,
    /// The session's gateway ends when this is closed.
    lifeline: Option<OwnedFd>,
    resolver: Box<dyn NameServer>,
    /// The process that answers lookups, once there has been one.
    resolver_pid: Option<Pid>,
    resolver_deaths: u32,
    name_settings: HostSettings,
    /// For the callers whose commands the end cuts short.
    last_words: Vec<String>,
    /// A helper could not be started safely, so the session must end.
    is_broken: bool,
    /// The daemon records the session, so commands may start.
    is_recorded: bool,
    publisher: Publisher,
    signals: Signals,
    callers: Vec<Connection>,
    calls: Calls,
    /// The programs' links, which keep the rules in force while the daemon is away.
    held: Vec<OwnedFd>,
    drains: Vec<OwnedFd>,
    since: Instant,
    end: Option<End>,
}

struct Connection {
    channel: Channel,
    is_root: bool,
    watches: bool,
    /// The session ends when it hangs up.
    is_tied: bool,
}

impl Supervisor {
    pub fn new(
        spec: Spec,
        host: HostHandles,
        resolver: Box<dyn NameServer>,
        confinement: Confinement,
        amending: Amending,
        lifeline: Option<OwnedFd>,
    ) -> Result<Self> {
        let publisher = Publisher::new(&confinement);
        let name_settings = HostSettings::new(&host);
        Ok(Self {
            spec,
            host,
            confinement,
            amending,
            lifeline,
            resolver,
            resolver_pid: None,
            resolver_deaths: 0,
            name_settings,
            last_words: Vec::new(),
            is_broken: false,
            is_recorded: false,
            publisher,
            signals: Signals::new(&[libc::SIGCHLD, libc::SIGTERM])?,
            callers: Vec::new(),
            calls: Calls::default(),
            held: Vec::new(),
            drains: Vec::new(),
            since: Instant::now(),
            end: None,
        })
    }

    pub fn status(&self) -> &Status {
        self.publisher.status()
    }

    pub fn serve(mut self) -> ! {
        let error = loop {
            if let Err(error) = self.turn() {
                break error;
            }
        };
        log::error!("the supervisor cannot go on, so the session ends: {error}");
        self.finish(End::Broken);
        process::exit(1)
    }

    /// In place of serving. That caller is the daemon, which then says why the session did not start.
    pub fn refuse_first_caller(self, why: anyhow::Error) {
        log::error!("{why:#}");
        let listener = &mut [PollFd::new(&self.host.listener, PollFlags::IN)];
        let _ = process::poll_until(listener, Some(Instant::now() + FIRST_CALL_TIME));
        let caller = self.host.listener.accept();
        // The daemon kills us once it has heard, so the cache folders go first.
        drop(self.confinement);
        if let Ok((stream, _)) = caller {
            refuse(&Channel::new(stream), why);
        }
    }

    /// When the session, or after its end this process, runs out of time, and as what.
    fn deadline(&self) -> Option<(Instant, End)> {
        let awaits_call = self.spec.single_command && self.calls.started == 0;
        let limits = match self.end {
            Some(end) => [Some((LINGER_TIME, end)), None],
            None => [
                self.spec.timeout.map(|timeout| (timeout, End::Timeout)),
                awaits_call.then_some((FIRST_CALL_TIME, End::Stopped)),
            ],
        };
        let (limit, end) = limits.into_iter().flatten().min()?;
        Some((self.since.checked_add(limit)?, end))
    }

    fn turn(&mut self) -> io::Result<()> {
        self.publisher.publish(&self.host);
        if self.end.is_none() {
            self.calls.tend_standby((&self.spec, &self.confinement, &self.host));
        }
        let ready = self.wait()?;
        let is_ready = |fd: &dyn AsFd| ready.contains(&fd.as_fd().as_raw_fd());
        if self.confinement.watch_fd().is_some_and(|fd| is_ready(&fd)) {
            self.confinement.refresh_masks();
            self.publisher.note_masks(&self.confinement);
        }
        self.publisher.listen(is_ready);
        self.drains.retain(|fd| !is_ready(fd) || streams::discard(fd.as_fd()));
        if self.end.is_none() {
            self.hold_scratch_to_its_bound();
            self.follow_name_settings();
            if self.amending.is_due() {
                self.follow_grants();
            }
        }
        let is_asked = self.resolver.sockets().into_iter().any(|fd| is_ready(&fd));
        if is_asked && self.end.is_none() {
            // SAFETY: any other thread of the supervisor's is waiting, and holds no lock.
            self.resolver_pid = Some(unsafe { name_server::spawn(&*self.resolver) }?);
        }
        if self.calls.read_reports(is_ready) {
            self.collect_commands();
        }
        while let Some((signal, sender)) = self.signals.take_with_sender() {
            match (signal, self.end) {
                (libc::SIGCHLD, _) => self.collect_commands(),
                // Only a process inside has a pid here. With `sudo`, it may signal us.
                _ if sender != 0 => {}
                (_, None) => self.finish(End::Stopped),
                (_, Some(_)) => process::exit(0),
            }
        }
        for fd in &ready {
            let has_fd = |caller: &Connection| caller.channel.as_fd().as_raw_fd() == *fd;
            if let Some(place) = self.callers.iter().position(has_fd) {
                let caller = self.callers.swap_remove(place);
                self.handle_request(caller);
            }
        }
        if is_ready(&self.host.listener) {
            self.accept()?;
        }
        match self.deadline().filter(|&(deadline, _)| deadline <= Instant::now()) {
            Some(_) if self.end.is_some() => process::exit(0),
            Some((_, end)) => self.finish(end),
            None => {}
        }
        Ok(())
    }

    fn hold_scratch_to_its_bound(&mut self) {
        if let Some(limit) = self.confinement.scratch_overrun() {
            let why = format!(
                "the session's scratch trees hold over {} MiB, so it is ended; `scratch` under [limits] raises that",
                limit >> 20
            );
            self.publisher.note_fault(FaultKind::Dropped, why.clone());
            self.last_words.push(why);
            self.finish(End::Broken);
        }
    }

    fn amend(&mut self, pending: Option<Step>) -> Result<Reach> {
        let amended = self.amending.follow(pending, &mut self.spec, &mut self.confinement);
        if !matches!(amended, Ok(None)) {
            self.calls.dismiss_standby();
            self.publisher.note_masks(&self.confinement);
        }
        Ok(amended?.unwrap_or_default())
    }

    /// The eBPF programs hold the rules that it fails to.
    fn follow_grants(&mut self) {
        if let Err(error) = self.amend(None) {
            self.confinement.note_unamended(&format!("{error:#}"));
            self.publisher.note_masks(&self.confinement);
        }
    }

    /// A command that started before the kernel has the change would be killed for using it.
    fn prepare(&mut self, caller: &Channel, step: Step) -> Result<()> {
        let prepared = self.amend(Some(step));
        if let Ok(reach) = prepared
            && caller.send(&Reply::Amended(reach), &[]).is_ok()
        {
            let fds = &mut [PollFd::new(caller, PollFlags::IN)];
            let _ = process::poll_until(fds, Some(Instant::now() + COMMIT_TIME));
        }
        self.follow_grants();
        prepared.map(drop).map_err(|error| Declined::Conflict(format!("{error:#}")).into())
    }

    /// The resolver can open no file, so it is started anew when the host's have changed.
    fn follow_name_settings(&mut self) {
        let Some(settings) = self.name_settings.changed(&self.host) else { return };
        self.resolver.take_settings(&settings);
        if let Some(pid) = self.resolver_pid {
            self.drain_lookups();
            let _ = rustix::process::kill_process(pid, rustix::process::Signal::KILL);
            self.resolver_pid = None;
        }
    }

    fn wait(&self) -> io::Result<Vec<RawFd>> {
        let is_live = self.end.is_none();
        let mut fds: Vec<PollFd> = [self.signals.0.as_fd(), self.host.listener.as_fd()]
            .into_iter()
            .chain(self.confinement.watch_fd().filter(|_| is_live))
            .chain(
                self.resolver
                    .sockets()
                    .into_iter()
                    .filter(|_| is_live && self.resolver_pid.is_none()),
            )
            .chain(self.callers.iter().map(|caller| caller.channel.as_fd()))
            .chain(self.drains.iter().map(AsFd::as_fd))
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .chain(self.publisher.poll_fds())
            .chain(self.calls.poll_fds())
            .collect();
        let chores =
            [self.confinement.next_look(), self.resolver_pid.map(|_| self.name_settings.next_look)];
        let chores = chores
            .into_iter()
            .chain([self.calls.next_look(), self.amending.next_look()])
            .flatten()
            .filter(|_| is_live);
        process::poll_until(
            &mut fds,
            self.deadline().map(|(deadline, _)| deadline).into_iter().chain(chores).min(),
        )?;
        let ready = fds.iter().filter(|fd| !fd.revents().is_empty());
        Ok(ready.map(|fd| fd.as_fd().as_raw_fd()).collect())
    }

    fn accept(&mut self) -> io::Result<()> {
        let accepted = self.host.listener.accept().inspect_err(|error| {
            if error.kind() != ErrorKind::WouldBlock {
                log::warn!("cannot accept a caller: {error}");
            }
        });
        let Ok((stream, _)) = accepted else { return Ok(()) };
        stream.set_nonblocking(true)?;
        let admitted = self.admit(&stream);
        let channel = Channel::new(stream);
        match admitted {
            Ok(is_root) => {
                self.callers.push(Connection { channel, is_root, watches: false, is_tied: false })
            }
            Err(error) => refuse(&channel, error),
        }
        Ok(())
    }

    /// Whether the peer is root.
    fn admit(&self, stream: &UnixStream) -> Result<bool> {
        let peer = peer_of(stream)?;
        // Only a process outside our PID namespace has no pid in it.
        ensure!(peer.pid == 0, "a session cannot be driven from inside");
        ensure!(peer.uid == 0 || peer.uid == self.spec.owner, "the session is another user's");
        // Root has room of its own, so that it can always end the session.
        let room = if peer.uid == 0 { 2 * MAX_CONNECTIONS } else { MAX_CONNECTIONS };
        let used = self.callers.len() + self.calls.count();
        ensure!(used < room, "the session already has {used} commands and callers");
        Ok(peer.uid == 0)
    }

    fn handle_request(&mut self, mut caller: Connection) {
        let answer = match caller.channel.receive() {
            Ok((Request::Call(call) | Request::ExtendedCall(call), descriptors)) => {
                let is_tied = caller.is_tied;
                let mut caller = Some(Caller { channel: caller.channel, is_root: caller.is_root });
                return match (self.start(&mut caller, &call, descriptors), caller) {
                    (Err(_), _) if is_tied => self.finish(End::Stopped),
                    (Err(error), Some(caller)) => refuse(&caller.channel, error),
                    _ => {}
                };
            }
            Ok((Request::Follow, _)) if caller.is_root => {
                return self.publisher.add_follower(caller.channel);
            }
            Ok((request, descriptors)) => self.answer(&mut caller, request, descriptors),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error.into()),
        };
        match answer {
            Ok(Some(reply)) if caller.channel.send(&reply, &[]).is_err() => {}
            Ok(_) => self.callers.push(caller),
            Err(_) if caller.is_tied => self.finish(End::Stopped),
            Err(error) => refuse(&caller.channel, error),
        }
    }

    fn answer(
        &mut self,
        caller: &mut Connection,
        request: Request,
        descriptors: Vec<OwnedFd>,
    ) -> Result<Option<Reply>> {
        match request {
            Request::Watch => caller.watches = true,
            Request::Tie => {
                caller.is_tied = true;
                return Ok(Some(Reply::Done));
            }
            Request::End(end) => self.finish(end),
            Request::Hold => {
                ensure!(caller.is_root, "only root may have descriptors held");
                self.held = if self.end.is_none() { descriptors } else { Vec::new() };
                self.is_recorded = true;
                return Ok(Some(Reply::Done));
            }
            Request::Drain => {
                self.drain(descriptors);
                return Ok(Some(Reply::Done));
            }
            Request::Cancel(call) => return self.calls.cancel(call).map(|()| Some(Reply::Done)),
            Request::Input(call) => {
                let pipe = Vec::from_iter(self.calls.input(call)?.as_ref().map(AsFd::as_fd));
                return Ok(caller.channel.send(&Reply::Done, &pipe).map(|()| None)?);
            }
            Request::CloseInput(call) => {
                *self.calls.input(call)? = None;
                return Ok(Some(Reply::Done));
            }
            Request::Amend(step) if self.end.is_none() => {
                ensure!(caller.is_root, "only root may change a session's policy");
                if let Some(step) = step {
                    return self.prepare(&caller.channel, *step).map(|()| None);
                }
                self.follow_grants();
                self.resolver.before_command();
                self.publisher.publish(&self.host);
                return Ok(Some(Reply::Done));
            }
            Request::Amend(_) => bail!(Declined::Conflict("the session has ended".into())),
            Request::Follow | Request::Acknowledge(_) => bail!("only root may follow a session"),
            Request::Call(_) | Request::ExtendedCall(_) | Request::Signal(_) => {
                bail!("no command runs on this connection")
            }
        }
        Ok(self.end.map(Reply::Ended))
    }

    fn drain(&mut self, pipes: Vec<OwnedFd>) {
        let room = MAX_DRAINS - self.drains.len();
        self.drains.extend(pipes.into_iter().filter(streams::make_drainable).take(room));
    }

    fn start(
        &mut self,
        caller: &mut Option<Caller>,
        call: &Call,
        descriptors: Vec<OwnedFd>,
    ) -> Result<()> {
        if let Some(end) = self.end {
            bail!("the session has ended ({end})");
        }
        ensure!(self.is_recorded, "the session is still starting");
        let is_secret = |name: &&String| call.env.iter().any(|(given, _)| given == name.as_str());
        if let Some(name) = self.spec.secret_names.iter().find(is_secret) {
            let why =
                format!("${name} is a secret, so it can be passed in only as the session starts");
            bail!(Declined::Invalid(why));
        }
        self.follow_grants();
        self.resolver.before_command();
        let in_monitor = || {
            self.callers.clear();
            self.drains.clear();
            self.held.clear();
            self.publisher.drop_followers();
        };
        let session = (&self.spec, &self.confinement, &self.host);
        self.calls.start(session, caller, (call, descriptors), in_monitor)
    }

    /// Reaps what has exited. False when no child is left.
    fn reap(&mut self) -> bool {
        loop {
            let (pid, status) = match rustix::process::wait(WaitOptions::NOHANG) {
                Ok(Some(exited)) => exited,
                none => return none.is_ok(),
            };
            if self.resolver_pid.take_if(|resolver_pid| *resolver_pid == pid).is_some() {
                self.note_resolver_exit(process::exit_status(status));
            }
            let killed = self.end.is_none().then(|| process::exit_status(status));
            self.calls.note_exit(pid, status.exit_status().or(killed));
        }
    }

    /// The next lookup starts another resolver.
    fn note_resolver_exit(&mut self, status: i32) {
        if self.end.is_some() && status == KILLED {
            return;
        }
        self.resolver_deaths += 1;
        self.is_broken |=
            status == name_server::CANNOT_START || self.resolver_deaths >= MAX_RESOLVER_DEATHS;
        let why = format!("the resolver died with status {status}, so a lookup may be missing");
        self.publisher.note_fault(FaultKind::Resolver, why);
    }

    fn has_unread_lookups(&self) -> bool {
        let sockets = self.resolver.sockets();
        let mut fds: Vec<_> = sockets.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        rustix::event::poll(&mut fds, Some(&Timespec::default())) != Ok(0)
    }

    /// A command may send a lookup and exit without waiting for the answer.
    fn drain_lookups(&mut self) {
        if self.resolver_pid.is_none() && self.has_unread_lookups() {
            // SAFETY: any other thread of the supervisor's is waiting, and holds no lock.
            self.resolver_pid = unsafe { name_server::spawn(&*self.resolver) }.ok();
        }
        if self.resolver_pid.is_some()
            && let Err(error) = self.resolver.await_earlier_lookups(DRAIN_TIME)
        {
            let why = format!("cannot hear from the resolver, so a lookup may be missing: {error}");
            self.publisher.note_fault(FaultKind::Resolver, why);
        }
    }

    /// Once the resolver is gone for good.
    fn note_unread_lookups(&mut self) {
        if self.has_unread_lookups() {
            let why = "the session ended before the resolver had read its last lookup";
            self.publisher.note_fault(FaultKind::Resolver, why.into());
        }
    }

    fn collect_commands(&mut self) {
        self.reap();
        if self.is_broken {
            return self.finish(End::Broken);
        }
        if self.spec.single_command && self.calls.done().any(|number| number == 1) {
            return self.finish(End::Exited);
        }
        if self.calls.done().next().is_some() {
            let changed = self.confinement.changed_files();
            rescue::guard(&self.spec, &self.host, changed, || self.confinement.sync_back());
            let notices = self.note_copy_back();
            self.publisher.await_stored_losses(&self.host);
            let pipes = self.calls.conclude(&notices, None);
            self.drain(pipes);
        }
    }

    /// Gives the lines to tell a caller.
    fn note_copy_back(&mut self) -> Vec<String> {
        let conflicts = self.publisher.note_conflicts(self.confinement.take_conflicts());
        let undone = self.publisher.note_undone(self.confinement.take_undone());
        [conflicts, undone, self.publisher.note_unsaved(self.confinement.unsaved())].concat()
    }

    /// Ends the session. No step's failure stops the later ones.
    fn finish(&mut self, end: End) {
        if self.end.is_some() {
            return;
        }
        // A resolver that is dead already did not die of what follows.
        self.reap();
        if matches!(end, End::Exited | End::Stopped) {
            self.drain_lookups();
        }
        (self.end, self.since) = (Some(end), Instant::now());
        let deadline = Some(self.since + KILL_TIME);
        // SAFETY: it has no precondition. From PID 1 it reaches only the rest of the namespace.
        unsafe { libc::kill(-1, libc::SIGKILL) };
        logged("kill the session's cgroup", self.host.kill_agents());
        self.lifeline = None;
        while self.reap() && !process::has_passed(deadline) {
            let _ =
                process::poll_until(&mut [PollFd::new(&self.signals.0, PollFlags::IN)], deadline);
            self.signals.take();
        }
        logged("wait for the session's processes", self.host.await_empty_cgroup(deadline));
        let changed = self.confinement.changed_files();
        rescue::guard(&self.spec, &self.host, changed, || self.confinement.finish());
        let (mut notices, unsaved) = (self.note_copy_back(), self.confinement.unsaved());
        let copies = rescue::keep(&self.spec, &self.host, self.confinement.unsaved_files());
        let copies = copies.map(|copies| copies.to_string());
        notices.extend(self.publisher.note_dropped(unsaved.len(), copies));
        notices.append(&mut self.last_words);
        if self.confinement.is_tidy() {
            self.host.remove(made::FILE_NAME);
        }
        self.note_unread_lookups();
        self.publisher.publish(&self.host);
        // An end beside an old status would pass for a whole record.
        if self.publisher.is_saved() {
            logged("record how the session ended", self.host.record(end));
        }
        self.held.clear();
        self.drains.clear();
        let cut_short = if end == End::Timeout { TIMED_OUT } else { KILLED };
        self.calls.conclude(&notices, Some((cut_short, &format!("the session has ended ({end})"))));
        // Last, since the daemon kills us once it has heard.
        self.publisher.note_end(end);
        self.publisher.publish(&self.host);
        for watcher in self.callers.iter().filter(|caller| caller.watches) {
            let _ = watcher.channel.send(&Reply::Ended(end), &[]);
        }
    }
}

fn logged(step: &str, result: io::Result<()>) {
    if let Err(error) = result {
        log::warn!("cannot {step}: {error}");
    }
}

fn refuse(channel: &Channel, error: anyhow::Error) {
    let refused = |error| Reply::Refused(format!("{error:#}"));
    let _ = channel.send(&error.downcast::<Declined>().map_or_else(refused, Reply::Declined), &[]);
}

/// rustix cannot give a peer whose pid is 0.
fn peer_of(stream: &UnixStream) -> io::Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let (fd, mut size) = (stream.as_raw_fd(), size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the buffer has the size that is passed.
    let result = unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut size)
    };
    if result == 0 { Ok(peer) } else { Err(io::Error::last_os_error()) }
}
