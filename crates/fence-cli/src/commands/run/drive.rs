//! Standing in for the command: its signals, its suspension, its terminal and its exit.

use super::console::Console;
use super::relay::Relays;
use super::terminal::{CallerTerminal, Mirror};
use anyhow::{Context, Result};
use fence_sandbox::client::{Progress, Running, SupervisorClient};
use fence_sandbox::process::{self, Signals};
use fence_sandbox::protocol::Call;
use libc::{
    SIGALRM, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, SIGWINCH,
};
use rustix::event::{PollFd, PollFlags};
use rustix::process::Signal;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

const FORWARDED: [i32; 10] =
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGTSTP, SIGCONT, SIGWINCH];

/// Holds signals back for a command that is about to start.
pub struct Driver(Signals);

pub struct DrivenCommand {
    running: Running,
    socket: PathBuf,
    signals: Signals,
    relays: Relays,
    mirror: Option<Mirror>,
    console: Arc<Console>,
    /// We were asked to suspend, and have asked the command.
    is_suspending: bool,
}

impl Driver {
    /// Comes before any thread is started, since threads inherit the mask.
    pub fn new() -> Result<Self> {
        process::block_only(&FORWARDED)?;
        Ok(Self(Signals::new(&FORWARDED)?))
    }

    pub fn start(
        self,
        control: SupervisorClient,
        socket: &Path,
        call: Call,
    ) -> Result<DrivenCommand> {
        let terminal =
            CallerTerminal::find().and_then(|found| Some((found.describe().ok()?, found)));
        let wanted = terminal.as_ref().map(|(wanted, _)| wanted.clone());
        let mut relays = Relays::new()?;
        let streams =
            relays.streams(wanted.as_ref().map_or([false; 3], |wanted| wanted.streams))?;
        let call = Call { terminal: wanted, ..call };
        let mut running = control.call(call, streams.each_ref().map(AsFd::as_fd))?;

        let (console, mut mirror) = (Arc::new(Console::default()), None);
        if let Some(((wanted, caller), master)) = terminal.zip(running.terminal.take()) {
            let (master, screen, output) =
                (Arc::new(master), console.clone(), caller.output.clone());
            console.share_with(caller.streams[2].then(|| master.clone()));
            let show = move |bytes: &[u8]| {
                screen.show(output.as_fd(), bytes);
                Ok(())
            };
            relays.copy(master.clone(), show).context("cannot relay the terminal")?;
            mirror = Some(Mirror::new(caller, &wanted, master, console.clone()));
        }
        let (socket, signals) = (socket.to_owned(), self.0);
        Ok(DrivenCommand {
            running,
            socket,
            signals,
            relays,
            mirror,
            console,
            is_suspending: false,
        })
    }
}

impl DrivenCommand {
    pub fn number(&self) -> u32 {
        self.running.call
    }

    pub fn console(&self) -> Arc<Console> {
        self.console.clone()
    }

    /// Gives the exit status, once all output is delivered and the terminal is as it was.
    pub fn finish(mut self) -> Result<i32> {
        let status = self.follow()?;
        if self.mirror.as_ref().is_none_or(|mirror| !mirror.is_raw()) {
            // Signals must end us again, in case the reader of our output has stalled.
            self.signals.stop_holding()?;
        }
        let (open, failure) = self.relays.finish();
        drop(self.mirror);
        self.signals.stop_holding()?;
        self.console.share_with(None);
        self.running.notices().iter().for_each(|notice| self.console.say(notice));
        if !open.is_empty() {
            let open: Vec<_> = open.iter().map(|fd| fd.as_fd()).collect();
            let _ = SupervisorClient::connect(&self.socket)
                .and_then(|mut control| control.drain(&open));
        }
        let Some(error) = failure else { return Ok(status) };
        self.console.say(&format!("cannot write the command's output: {error}"));
        Ok(status.max(1))
    }

    fn follow(&mut self) -> Result<i32> {
        loop {
            self.mirror.iter_mut().for_each(Mirror::pump);
            let (keys, patience) = self.mirror.as_ref().map_or((None, None), Mirror::interest);
            let fds = [self.running.as_fd(), self.signals.0.as_fd()];
            let mut fds = Vec::from(fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
            fds.extend(keys);
            process::poll_until(&mut fds, patience.map(|patience| Instant::now() + patience))?;
            let has_news = !fds[0].revents().is_empty();
            while let Some(signal) = self.signals.take() {
                self.is_suspending |= signal == SIGTSTP;
                match &self.mirror {
                    // Its terminal signals it, if the size has changed.
                    Some(mirror) if signal == SIGWINCH => mirror.resize(),
                    _ => self.running.signal(signal),
                }
            }
            match has_news.then(|| self.running.progress()).transpose()? {
                Some(Progress::Exited(status)) => return Ok(status),
                Some(Progress::Stopped(_)) => self.suspend()?,
                None => {}
            }
        }
    }

    /// Suspends us as the command was, so that the caller's shell takes the terminal back.
    fn suspend(&mut self) -> Result<()> {
        let had_the_keys = self.mirror.as_ref().is_some_and(Mirror::is_raw);
        if !std::mem::take(&mut self.is_suspending) && !had_the_keys {
            // It was stopped from within the session, and nobody outside would resume us.
            return Ok(());
        }
        self.mirror.iter_mut().for_each(Mirror::release);
        process::block_only(&FORWARDED.into_iter().filter(|&s| s != SIGTSTP).collect::<Vec<_>>())?;
        match had_the_keys {
            // Ctrl-Z would have reached the script that called us, too.
            true => rustix::process::kill_current_process_group(Signal::TSTP)?,
            false => rustix::process::kill_process(rustix::process::getpid(), Signal::TSTP)?,
        }
        process::block_only(&FORWARDED)?;
        if let Some(mirror) = &mut self.mirror {
            mirror.pump();
            mirror.resize();
        }
        self.running.signal(SIGCONT);
        Ok(())
    }
}
