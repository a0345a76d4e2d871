//! Running one call with its input given and its output gathered, for the API and for MCP.

use crate::client::{Progress, Running, SupervisorClient};
use crate::protocol::Call;
use anyhow::{Result, ensure};
use fence_model::ExecReply;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::pipe::PipeFlags;
use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

/// How many bytes are kept from the start of each output stream, and from its end.
#[derive(Clone, Copy)]
pub struct OutputLimits {
    pub head: usize,
    pub tail: usize,
}

/// Gives the call's number too. The command is killed if `cancelled` turns readable.
pub fn run(
    socket: &Path,
    call: Call,
    mut input: &[u8],
    limits: OutputLimits,
    cancelled: Option<BorrowedFd>,
) -> Result<(u32, ExecReply)> {
    let pipe = || rustix::pipe::pipe_with(PipeFlags::CLOEXEC);
    let ((its_stdin, stdin), (stdout, its_stdout), (stderr, its_stderr)) =
        (pipe()?, pipe()?, pipe()?);
    let its_streams = [&its_stdin, &its_stdout, &its_stderr].map(AsFd::as_fd);
    let mut running = SupervisorClient::connect(socket)?.call(call, its_streams)?;
    drop((its_stdin, its_stdout, its_stderr));
    [&stdin, &stdout, &stderr].iter().try_for_each(|ours| rustix::io::ioctl_fionbio(ours, true))?;

    let mut stdin = Some(stdin);
    let mut outputs = [stdout, stderr].map(|pipe| Output::new(pipe, limits));
    let exit_code = loop {
        match stdin.as_ref().map(|pipe| rustix::io::write(pipe, input)) {
            Some(Ok(written)) if written < input.len() => input = &input[written..],
            Some(Err(Errno::AGAIN)) => {}
            _ => stdin = None,
        }
        let progress = wait(&mut running, cancelled, stdin.as_ref(), &outputs)?;
        outputs.iter_mut().for_each(Output::read);
        if let Some(Progress::Exited(status)) = progress {
            break status;
        }
    };

    // Its background jobs may write on. If the session has ended, there are none.
    let open: Vec<_> =
        outputs.iter().filter_map(|output| Some(output.pipe.as_ref()?.as_fd())).collect();
    if !open.is_empty() {
        let _ = SupervisorClient::connect(socket).and_then(|mut client| client.drain(&open));
    }
    let truncated = outputs.iter().any(|output| output.skipped > 0);
    let [stdout, mut stderr] = outputs.map(Output::into_text);
    for notice in running.notices() {
        let parting = if stderr.is_empty() || stderr.ends_with('\n') { "" } else { "\n" };
        stderr += &format!("{parting}fence: {notice}\n");
    }
    Ok((running.call, ExecReply { exit_code, stdout, stderr, truncated, ..ExecReply::default() }))
}

/// Waits until a pipe is ready or the supervisor has something to say.
fn wait(
    running: &mut Running,
    cancelled: Option<BorrowedFd>,
    stdin: Option<&OwnedFd>,
    outputs: &[Output],
) -> Result<Option<Progress>> {
    let mut sources = vec![PollFd::new(running, PollFlags::IN)];
    sources.extend(cancelled.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
    sources.extend(stdin.map(|pipe| PollFd::new(pipe, PollFlags::OUT)));
    let pipes = outputs.iter().flat_map(|output| &output.pipe);
    sources.extend(pipes.map(|pipe| PollFd::new(pipe, PollFlags::IN)));
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut sources, None))?;
    ensure!(cancelled.is_none() || sources[1].revents().is_empty(), "the call was cancelled");
    let has_reply = !sources[0].revents().is_empty();
    has_reply.then(|| running.progress()).transpose()
}

struct Output {
    /// `None` once it has ended.
    pipe: Option<OwnedFd>,
    limits: OutputLimits,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    skipped: usize,
}

impl Output {
    fn new(pipe: OwnedFd, limits: OutputLimits) -> Self {
        Self { pipe: Some(pipe), limits, head: Vec::new(), tail: VecDeque::new(), skipped: 0 }
    }

    /// Reads what is there now, up to the size of the largest pipe, since a writer may never pause.
    fn read(&mut self) {
        let mut chunk = [0; 16 << 10];
        for _ in 0..64 {
            match self.pipe.as_ref().map(|pipe| rustix::io::read(pipe, &mut chunk)) {
                Some(Ok(length @ 1..)) => self.keep(&chunk[..length]),
                Some(Err(Errno::AGAIN | Errno::INTR)) => return,
                _ => return self.pipe = None,
            }
        }
    }

    fn keep(&mut self, bytes: &[u8]) {
        let (head, rest) = bytes.split_at(bytes.len().min(self.limits.head - self.head.len()));
        self.head.extend(head);
        self.tail.extend(rest);
        self.skipped += self.tail.drain(..self.tail.len().saturating_sub(self.limits.tail)).len();
    }

    fn into_text(self) -> String {
        let Self { mut head, tail, skipped, .. } = self;
        if skipped > 0 && !tail.is_empty() {
            head.extend(format!("\n[fence: {skipped} bytes left out]\n").bytes());
        }
        head.extend(tail);
        String::from_utf8_lossy(&head).into_owned()
    }
}
