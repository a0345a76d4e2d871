//! Running one call with its input given and its output gathered, for the API and for MCP.

use crate::client::{Progress, Running, SupervisorClient, once_shell_is_free};
use crate::excerpt::Excerpt;
use crate::protocol::{Call, Outcome, TIMED_OUT};
use anyhow::{Result, ensure};
use fence_model::ExecReply;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::pipe::PipeFlags;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Instant;

pub struct Capture<'a> {
    pub input: &'a [u8],
    /// The bytes to keep of each output.
    pub limit: usize,
    /// The command is killed if this turns readable.
    pub cancelled: Option<BorrowedFd<'a>>,
    /// Gets each piece of output as it comes.
    pub watch: &'a dyn Fn(&[u8]),
}

pub struct Captured {
    pub call: u32,
    pub outcome: Outcome,
    pub outputs: [Excerpt; 2],
}

impl Capture<'_> {
    pub fn run(mut self, socket: &Path, call: Call) -> Result<Captured> {
        let deadline = call.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let (mut running, [stdin, stdout, stderr]) = start(socket, call)?;
        let mut stdin = Some(stdin);
        let mut outputs = [stdout, stderr]
            .map(|pipe| Output { pipe: Some(pipe), excerpt: Excerpt::new(self.limit) });
        loop {
            match stdin.as_ref().map(|pipe| rustix::io::write(pipe, self.input)) {
                Some(Ok(written)) if written < self.input.len() => {
                    self.input = &self.input[written..]
                }
                Some(Err(Errno::AGAIN)) => {}
                _ => stdin = None,
            }
            let progress = self.wait(&mut running, stdin.as_ref(), &outputs)?;
            outputs.iter_mut().for_each(|output| output.read(self.watch));
            if let Some(Progress::Exited(_)) = progress {
                break;
            }
        }

        // Its background jobs may write on. If the session has ended, there are none.
        let open: Vec<_> =
            outputs.iter().filter_map(|output| Some(output.pipe.as_ref()?.as_fd())).collect();
        if !open.is_empty() {
            let _ = SupervisorClient::connect(socket).and_then(|mut client| client.drain(&open));
        }
        let mut outcome = running.outcome().clone();
        // A supervisor of an earlier release does not say.
        outcome.timed_out |= outcome.status == TIMED_OUT && crate::process::has_passed(deadline);
        Ok(Captured { call: running.call, outcome, outputs: outputs.map(|it| it.excerpt) })
    }

    /// Waits until a pipe is ready or the supervisor has something to say.
    fn wait(
        &self,
        running: &mut Running,
        stdin: Option<&OwnedFd>,
        outputs: &[Output],
    ) -> Result<Option<Progress>> {
        let mut sources = vec![PollFd::new(running, PollFlags::IN)];
        sources.extend(self.cancelled.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
        sources.extend(stdin.map(|pipe| PollFd::new(pipe, PollFlags::OUT)));
        let pipes = outputs.iter().flat_map(|output| &output.pipe);
        sources.extend(pipes.map(|pipe| PollFd::new(pipe, PollFlags::IN)));
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut sources, None))?;
        let is_wanted = self.cancelled.is_none() || sources[1].revents().is_empty();
        ensure!(is_wanted, "the call was cancelled");
        let has_reply = !sources[0].revents().is_empty();
        has_reply.then(|| running.progress()).transpose()
    }
}

/// Starts a call on new pipes, and gives our ends of its stdin, stdout and stderr. None blocks.
pub fn start(socket: &Path, call: Call) -> Result<(Running, [OwnedFd; 3])> {
    let (theirs, ours) = pipes()?;
    let (call, streams) =
        (Call { takes_outcome: true, ..call }, theirs.each_ref().map(AsFd::as_fd));
    Ok((
        once_shell_is_free(|| SupervisorClient::connect(socket)?.call(call.clone(), streams))?,
        ours,
    ))
}

/// A command's three streams, and their other ends.
pub(crate) fn pipes() -> rustix::io::Result<([OwnedFd; 3], [OwnedFd; 3])> {
    let pipe = || rustix::pipe::pipe_with(PipeFlags::CLOEXEC);
    let ((its_stdin, stdin), (stdout, its_stdout), (stderr, its_stderr)) =
        (pipe()?, pipe()?, pipe()?);
    let ours = [stdin, stdout, stderr];
    ours.iter().try_for_each(|ours| rustix::io::ioctl_fionbio(ours, true))?;
    Ok(([its_stdin, its_stdout, its_stderr], ours))
}

impl Outcome {
    /// An answer that still lacks the output, and all that the record says.
    pub fn reply(&self, call: u32) -> ExecReply {
        ExecReply {
            call,
            exit_code: self.status,
            timed_out: self.timed_out,
            cancelled: self.cancelled,
            start_error: self.start_error.clone(),
            notices: self.start_error.iter().chain(&self.notices).cloned().collect(),
            ..ExecReply::default()
        }
    }
}

/// Gives `reply` its stdout and stderr, as text.
pub fn add_text(reply: &mut ExecReply, outputs: [Excerpt; 2]) {
    let [stdout, stderr] = outputs.map(Excerpt::into_text);
    (reply.stdout_omitted, reply.stderr_omitted) = (stdout.omitted, stderr.omitted);
    reply.truncated |= stdout.omitted + stderr.omitted > 0;
    reply.invalid_utf8 = stdout.is_lossy || stderr.is_lossy;
    (reply.stdout, reply.stderr) = (stdout.text, stderr.text);
}

struct Output {
    /// `None` once it has ended.
    pipe: Option<OwnedFd>,
    excerpt: Excerpt,
}

impl Output {
    /// Reads what is there now, up to the size of the largest pipe, since a writer may never pause.
    fn read(&mut self, watch: &dyn Fn(&[u8])) {
        let mut chunk = [0; 16 << 10];
        for _ in 0..64 {
            match self.pipe.as_ref().map(|pipe| rustix::io::read(pipe, &mut chunk)) {
                Some(Ok(length @ 1..)) => {
                    self.excerpt.push(&chunk[..length]);
                    watch(&chunk[..length]);
                }
                Some(Err(Errno::AGAIN | Errno::INTR)) => return,
                _ => return self.pipe = None,
            }
        }
    }
}
