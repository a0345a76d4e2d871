//! Starting a transfer of files, and learning how it went.

use super::Calls;
use super::verdict::Baseline;
use crate::service::Refusal;
use crate::sessions::{invalid, request};
use fence_model::ExecReply;
use fence_sandbox::capture;
use fence_sandbox::client::Running;
use fence_sandbox::protocol::{Call, Work};
use fence_sandbox::transfer::Transfer;
use std::os::fd::OwnedFd;

const MAX_PATH_BYTES: usize = 4095;

/// Dropping it calls the transfer off.
pub(crate) struct Transferring {
    calls: Calls,
    baseline: Baseline,
    running: Running,
}

impl Calls {
    /// Also gives the pipes to its stdin and from its stdout.
    pub(crate) fn transfer(
        &self,
        transfer: Transfer,
        user: Option<String>,
    ) -> Result<(Transferring, OwnedFd, OwnedFd), Refusal> {
        if transfer.path.contains('\0') || transfer.path.len() > MAX_PATH_BYTES {
            let why = format!("`path` can hold no zero byte, and {MAX_PATH_BYTES} bytes at most");
            return Err(Refusal::Invalid(why));
        }
        user.iter().try_for_each(|user| request::check_name("`user`", user)).map_err(invalid)?;
        let (live, baseline) = (self.ready()?, self.baseline());
        let call = Call { work: Work::Transfer(transfer), user, ..Call::default() };
        let (running, [stdin, stdout, _]) =
            capture::start(&live.control_socket(), call).map_err(|error| self.refusal(error))?;
        Ok((Transferring { calls: self.clone(), baseline, running }, stdin, stdout))
    }
}

impl Transferring {
    pub fn call(&self) -> u32 {
        self.running.call
    }

    /// Once its stdout has ended. Also gives the errno and the words of its failure, if it knew them.
    pub fn finish(mut self) -> Result<(ExecReply, Option<(i32, String)>), Refusal> {
        self.running.wait().map_err(|error| self.calls.refusal(error))?;
        let outcome = self.running.outcome();
        Ok((self.calls.judge(self.call(), &self.baseline, outcome)?, outcome.failure.clone()))
    }
}
