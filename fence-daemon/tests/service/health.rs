//! `/readyz` and the metrics say when the daemon can take on no more.

use crate::support::{Fence, Stopped, wait_until};

#[test]
fn a_stuck_pipeline_or_journal_shows_until_it_goes_on() {
    let fence = Fence::start();
    for thread in ["pipeline", "journal"] {
        let stopped = Stopped::thread(&fence, thread);
        fence.get("/readyz").assert_problem(503, "pipeline is stuck");
        assert_eq!(fence.metric("fence_pipeline_healthy"), 0.0);
        drop(stopped);
        wait_until("the daemon to be ready", || fence.is_ready());
        assert_eq!(fence.metric("fence_pipeline_healthy"), 1.0);
    }
}

#[test]
fn a_session_that_has_ended_is_not_active_while_it_is_cleaned_up() {
    let fence = Fence::start();
    let script = "cd /opt && seq 2000 | xargs touch";
    let run = ["run", "--name=job", "--policy=machine", "--", "sh", "-c", script];
    fence.fencectl(&run).assert_status(0);
    assert_eq!(fence.describe("job")["state"], "ended");
    assert_eq!(fence.metric("fence_sessions_active"), 0.0);
}
