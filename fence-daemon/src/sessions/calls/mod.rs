//! A session's calls through the API: those that are waited for, those in the background, and
//! transfers of files.

mod background;
mod order;
mod transfer;
mod verdict;

pub(super) use background::FOLDER;
pub(crate) use background::Output;
pub(crate) use transfer::Transferring;

use super::live::Live;
use super::{Registry, unavailable};
use crate::service::Refusal;
use fence_model::{ExecReply, ExecRequest, Session, State};
use fence_sandbox::capture::Capture;
use fence_sandbox::client::SupervisorClient;
use fence_sandbox::protocol::Declined;
use order::Order;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

/// Any method may block.
#[derive(Clone)]
pub(crate) struct Calls {
    registry: Arc<Registry>,
    /// As it was found.
    session: Arc<Session>,
    /// `None` once nothing of it is left.
    live: Option<Arc<Live>>,
}

impl Calls {
    pub(crate) fn new(registry: Arc<Registry>, session: Session) -> Result<Self, Refusal> {
        if session.attached {
            let why =
                format!("session {} is attached, so fence cannot start commands in it", session.id);
            return Err(Refusal::Conflict(why));
        }
        Ok(Self { live: registry.by_id(&session.id).ok(), registry, session: session.into() })
    }

    /// The command is killed if `cancelled` turns readable.
    pub(crate) fn exec(
        &self,
        request: ExecRequest,
        cancelled: Option<BorrowedFd>,
    ) -> Result<ExecReply, Refusal> {
        if request.open_stdin {
            return Err(Refusal::Invalid("`open_stdin` is for a call in the background".into()));
        }
        let (live, baseline) = (self.ready()?, self.baseline());
        let Order { call, input, style } = Order::of(request)?;
        let capture = Capture { input: &input, limit: style.limit, cancelled, watch: &|_| {} };
        let done = capture.run(&live.control_socket(), call).map_err(|it| self.refusal(it))?;
        let reply = self.judge(done.call, &baseline, &done.outcome)?;
        Ok(style.complete(reply, done.outputs))
    }

    fn alive(&self) -> Result<&Live, Refusal> {
        let live = self.live.as_deref().filter(|live| !live.has_ended());
        live.ok_or_else(|| Refusal::Conflict(format!("session `{}` has ended", self.name())))
    }

    /// The session, if it can start a call.
    fn ready(&self) -> Result<&Live, Refusal> {
        let live = self.alive()?;
        if live.session.lock().state == State::Frozen {
            return Err(Refusal::Conflict(format!("session {} is frozen; thaw it first", live.id)));
        }
        Ok(live)
    }

    fn name(&self) -> &str {
        self.session.name.as_ref().unwrap_or(&self.session.id)
    }

    /// Puts one request to the supervisor.
    fn ask<T>(
        &self,
        request: impl FnOnce(&mut SupervisorClient) -> anyhow::Result<T>,
    ) -> Result<T, Refusal> {
        self.alive()?.control().and_then(|mut it| request(&mut it)).map_err(|it| self.refusal(it))
    }

    fn refusal(&self, error: anyhow::Error) -> Refusal {
        match error.downcast() {
            Ok(Declined::Invalid(why)) => Refusal::Invalid(why),
            Ok(Declined::Conflict(why) | Declined::Busy { why, .. }) => Refusal::Conflict(why),
            Ok(Declined::NotFound(why)) => Refusal::NotFound(why),
            Err(error) if self.live.as_ref().is_none_or(|live| live.is_ending()) => {
                Refusal::Conflict(format!("{error:#}"))
            }
            Err(error) => unavailable(error),
        }
    }
}
