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
