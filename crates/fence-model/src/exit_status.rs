//! The exit statuses that are fence's own.

/// `fencectl`: the arguments, the policy or the input cannot be used.
pub const UNUSABLE: i32 = 2;
/// `fencectl`: no violation was seen, but one may have been missed.
pub const INCONCLUSIVE: i32 = 3;
/// `fence-daemon`: another daemon is using its state folder or socket.
pub const ALREADY_RUNNING: i32 = 75;

/// A command ran out of time.
pub const TIMED_OUT: i32 = 124;
/// fence could not do its part, so the command did not start.
pub const NOT_STARTED: i32 = 125;
pub const NOT_RUNNABLE: i32 = 126;
pub const NOT_FOUND: i32 = 127;
/// As a shell gives it for SIGKILL.
pub const KILLED: i32 = 137;
