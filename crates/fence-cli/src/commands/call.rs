//! What the daemon's record says of one call, for `exec` and `mcp`.

use crate::client::Client;
use anyhow::{Result, ensure};
use fence_model::exit_status::KILLED;
use fence_model::{CallTally, Conclusion, Query, Session, State, Suspects};
use fence_sandbox::client::SupervisorClient;
use std::path::Path;
use std::time::{Duration, Instant};

/// How long the daemon may take to notice that a supervisor has gone.
const END_PATIENCE: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(10);

/// What fence did quietly among the events that `filter` selects. Nothing, if they cannot be read.
pub fn suspects(client: &Client, filter: &str) -> Suspects {
    const PAGE_EVENTS: usize = 1000;
    let (mut suspects, mut next) = (Suspects::default(), Some(0));
    while let Some(after) = next
        && let Ok(page) = client.page(&format!("{filter}&verdict=quiet&after={after}"), PAGE_EVENTS)
    {
        page.events.iter().for_each(|event| suspects.add(event));
        next = page.next;
    }
    suspects
}

/// A session as it was before a call.
pub struct Baseline {
    pub session: Session,
    /// Whatever `session` has not counted comes after this `seq`.
    seq: u64,
}

impl Baseline {
    pub fn take(client: &Client, id_or_name: &str) -> Result<Self> {
        let seq = client.sync_for(&(&Query::of_session(id_or_name)).into())?;
        Ok(Self { seq, session: client.session(id_or_name)? })
    }

    /// The session once the call has exited with `status`.
    pub fn session_after(&self, client: &Client, status: i32) -> Result<Session> {
        // A supervisor that dies takes its calls with it, before the session is known to be broken.
        let must_end = status == KILLED && !self.supervisor_answers();
        let deadline = Instant::now() + END_PATIENCE;
        loop {
            let session = client.session(&self.session.id)?;
            if !must_end || session.state == State::Ended {
                return Ok(session);
            }
            ensure!(Instant::now() < deadline, "the session's supervisor does not answer");
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    fn supervisor_answers(&self) -> bool {
        let ask = |socket| SupervisorClient::connect(Path::new(socket))?.drain(&[]);
        self.session.control.as_ref().is_some_and(|socket| ask(socket).is_ok())
    }

    /// What the session has counted since, without the violations of other calls.
    pub fn tally(&self, client: &Client, call: u32, after: &Session) -> CallTally {
        let counted = CallTally::new(call, &self.session, after);
        if counted.conclusion() != Conclusion::Violated {
            return counted;
        }
        let mut tally = counted.clone();
        let read = ["verdict=violation", "kind=lost"].iter().try_for_each(|which| {
            let filter = format!("session={}&after={}&{which}", after.id, self.seq);
            client.each_event(&filter, |event| {
                tally.attribute(&event);
                Ok(())
            })
        });
        // What cannot be read stays this call's.
        if read.is_ok() { tally } else { counted }
    }
}
